"""The fold template: runs a whole fold as a loop inside the kernel that reads its result, a persistent kernel.

Otherwise the host would dispatch kernels for every step. The fold needs independent axes, along which its points never
read each other:

    z[y, x] = z[y, x] ** 2 + c[y, x]              y and x are independent, so a thread keeps its state in registers
    h[b, j] = tanh(sum(h[b, k] * w[k, j], k))     only b is, so a workgroup keeps its row of h in shared memory
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ...frontend.directives import StageSchedule
from ...frontend.variables import Var
from ...ir.node import Node
from ...lower.analysis.algorithm import Axis, FoldLoop, Function
from ...lower.analysis.stacks import changed_row
from ...tiling.integers import round_up
from ..analysis.estimates import fixed_extent
from ..analysis.graph import is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from .context import SchedulingContext
from .loops import trip_count

# For each dimension of each Func in a fold, the consumer's independent axis that indexes it, or None if it is mixed.
AxisMap = dict[tuple[Function, int], Axis | None]

_MAX_VALUES_PER_THREAD = 48
_MAX_VALUES_PER_CPU_THREAD = 1536  # There, values beyond the registers are in the cache, and barriers are slow.
_CPU_LANES = 8
_MAX_STACKED_ROWS = 64
_MAX_REPEATED_STEPS = 256  # The steps of reductions that a point may take, although its neighbours take the same ones.
# If a step has more operations than this, and there are few workgroups, a dispatch for each step is quicker.
_MAX_STEP_OPERATIONS = 1 << 19


@dataclass(frozen=True)
class FoldKernel:
    members: list[FusedNest]
    independent_axes: list[Axis]
    is_in_registers: bool
    takes_rows: bool  # Whether each thread of a CPU takes a whole row.


def match_fold(context: SchedulingContext, consumer: FusedNest, flow: Dataflow) -> FoldKernel | None:
    """Takes in all the nests of a fold, if this is a pure definition and the only one that reads that fold."""
    output = consumer.output
    folds = {func.fold for func in consumer.producers if func.fold and func.fold not in output.folds}
    if len(folds) != 1 or consumer.stage.number or output.is_state or len(output.stages) > 1 or not consumer.axes:
        return None
    (fold,) = folds
    if fold.outer != output.folds:
        return None
    funcs = [func for func in context.graph.fold_members[fold] if func in flow.writers]
    members = [nest for func in funcs for nest in flow.writers[func]]
    readers = {nest for func in funcs for nest in flow.readers.get(func, ())}
    if readers - {consumer, *members} or any(map(is_external, funcs)) or any(nest.fused_into for nest in members):
        return None

    # Every axis is assumed to be independent, and those that prove not to be are dropped until the rest agree.
    independent = list(consumer.axes)
    while isinstance(axis_map := _map_axes(fold, consumer, members, independent), set):
        if not axis_map:
            return None
        independent = [axis for axis in independent if axis not in axis_map]
    if any((func, d) not in axis_map for func in funcs for d in range(len(func.region))):
        return None  # The consumer doesn't depend on some Func of the fold.
    if any(_is_long_stack(state) for state in fold.next_values):
        return None
    repeating = _axes_that_repeat_work(context, members, independent, axis_map) if context.target.is_cpu else set()
    if repeating:
        independent = [axis for axis in independent if axis not in repeating]
        axis_map = {place: axis if axis in independent else None for place, axis in axis_map.items()}
    if not independent and not fixed_extent(consumer.axes[0]):
        return None

    values = {
        func: prod(max(span.extent.hi, 1) for d, span in enumerate(func.region) if axis_map[func, d] is None)
        for func in funcs
    }
    most = _MAX_VALUES_PER_CPU_THREAD if repeating else _MAX_VALUES_PER_THREAD
    kernel = FoldKernel(members, independent, sum(values.values()) <= most, bool(repeating))
    if not kernel.is_in_registers and not _suits_shared_memory(context, kernel, values):
        return None
    for nest in members:
        nest.fused_into = consumer
    return kernel


def _is_long_stack(state: Function) -> bool:
    """Inside a kernel, each step visits every row of a stack. The host's loop visits only the one that changes."""
    row = changed_row(state)
    return row is not None and state.region[row.dimension].extent.hi > _MAX_STACKED_ROWS


def _axes_that_repeat_work(
    context: SchedulingContext, members: list[FusedNest], independent: list[Axis], axis_map: AxisMap
) -> set[Axis]:
    """The axes whose points would each repeat one long reduction, as a head's columns would attention's scores."""
    repeating = set()
    for nest in (nest for nest in members if nest.is_reduction):
        mapped = [axis_map[nest.output, d] for d in range(len(nest.output.region))]
        own = [axis for axis in nest.pure_axes if axis.dimension is None or mapped[axis.dimension] is None]
        lacking = [axis for axis in independent if axis not in mapped]
        if any(mapped) and context.sizes.count([*own, *nest.reduction_axes]) > _MAX_REPEATED_STEPS:
            repeating |= {axis for axis in lacking if fixed_extent(axis)}
    return repeating


def _suits_shared_memory(context: SchedulingContext, kernel: FoldKernel, values: dict[Function, int]) -> bool:
    sizes, workgroups = context.sizes, context.sizes.count(kernel.independent_axes)
    size = sum(round_up(count * dtype.itemsize, 16) for func, count in values.items() for dtype in func.dtypes)
    step_operations = sum(sizes.count(nest.axes) * (nest.operations + 1) for nest in kernel.members) / workgroups
    # A workgroup for each row of a matrix product would read the whole of the other operand, and use no tiles.
    is_parallel = workgroups >= context.machine.compute_units and not any(nest.contraction for nest in kernel.members)
    is_quick = step_operations <= _MAX_STEP_OPERATIONS or is_parallel
    return is_quick and size <= context.target.max_shared_bytes // 2


def _map_axes(
    fold: FoldLoop, consumer: FusedNest, members: list[FusedNest], independent: list[Axis]
) -> AxisMap | set[Axis]:
    """Follows the consumer's `independent` axes through every read in the fold, to the dimensions that they index.

    In the example of `h` above, the consumer's read `h[b, j]` maps the dimensions of h to b and j. The step then reads
    `h[b, k]`, which maps the second to None. That is a conflict, and so j is not independent.

    Returns the map if there is no conflict. Otherwise it returns the axes to drop, or an empty set if none would help.
    """
    axis_map: AxisMap = {}
    pending, seen = [consumer], {consumer}
    while pending:
        nest = pending.pop()
        axis_of: dict[Node, Axis | None] = {axis.var: axis for axis in independent}
        if nest is not consumer:
            if {axis.var for axis in nest.axes if axis.dimension is not None} != set(nest.indices):
                return set()
            axis_of = {index: axis for d, index in enumerate(nest.indices) if (axis := axis_map[nest.output, d])}
        pure, own = {axis.var for axis in nest.pure_axes}, nest.stage.function
        self_reads = [call for call in nest.stage.calls if call.callee is own and call.args != nest.stage.indices]
        for call in (*nest.reads, *self_reads):
            func = nest.output if call.callee is own else call.callee
            if fold not in func.folds:
                continue
            for d, index in enumerate(call.args):
                used = {axis for var, axis in axis_of.items() if var in index.free and axis}
                if index not in pure and not pure.isdisjoint(index.free):
                    return used  # A shifted read would need a wider region of the state at each earlier step.
                mapped = axis_map.setdefault((func, d), axis_of.get(index))
                if mapped is not axis_of.get(index):
                    return used if mapped is None else used | {mapped}
            writers = [each for each in members if each.output is func and each not in seen]
            seen.update(writers)
            pending += writers
    return axis_map


def schedule_fold(context: SchedulingContext, consumer: FusedNest, kernel: FoldKernel) -> None:
    loops, machine, schedule = context.loops(consumer), context.machine, context.schedule
    outer = loops.over(axis for axis in context.layouts.output_axes(consumer) if axis in kernel.independent_axes)
    if not outer:  # The states still need a loop to be computed at, so one of a single iteration is made.
        first = loops[consumer.axes[0]]
        outer = [loops.split(first, first.extent, "point", "whole")[0]]
    inner = [loop for loop in loops.current if loop not in outer]
    if kernel.is_in_registers and kernel.takes_rows:
        # A workgroup stays within one batch, so its threads read the same operands, which then need no gathers.
        blocks, threads = loops.spread_over_threads(outer[-1:], _CPU_LANES)
    elif kernel.is_in_registers:
        size = machine.workgroup_threads
        if trip_count(outer) < size * machine.compute_units:
            size = min(machine.min_workgroup_threads, size)
        blocks, threads = loops.spread_over_threads(outer, size)
    else:
        blocks, threads = outer, []
    loops.bind(blocks, threads, inner)

    funcs = list(dict.fromkeys(nest.output for nest in kernel.members))
    in_step: dict[FoldLoop | None, tuple[StageSchedule, Var]] = {
        func.fold: (schedule[func.source], Var(func.fold.axis.name))
        for func in reversed(funcs)
        if func.fold and func.is_state
    }
    in_step[consumer.output.fold] = loops.stage, (threads or blocks)[-1].var
    for func in funcs:
        assert func.fold is not None
        stage = schedule[func.source].compute_at(*in_step[func.fold.parent if func.is_state else func.fold])
        stage.store_in("register" if kernel.is_in_registers else "shared")
