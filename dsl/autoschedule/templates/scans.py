"""The scan template, for a Func whose updates run serially along short lines: a scan's blocks, or a grid's columns.

    sums[block, i] = x[block * 64 + i]
    sums[block, r] += sums[block, r - 1]

One thread must take each line, and in device memory neighbouring threads would then touch addresses a line apart. So a
workgroup keeps several lines in shared memory for all of the Func's definitions, and then copies them out. That makes
one kernel and one coalesced pass over memory, however the updates jump about.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...frontend.variables import Var
from ...ir.node import Op
from ...tiling.integers import floor_power
from ..analysis.estimates import point_bytes
from ..analysis.graph import is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from ..choices import Decision
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .pointwise import unroll_reduction

_MIN_LINES = 8
_MAX_LINE_LENGTH = 1 << 12


@dataclass(frozen=True)
class ScanKernel:
    nests: Sequence[FusedNest]  # One for each definition of the Func.
    line_dimension: int  # The dimension that counts lines.
    lines_per_workgroup: int


def match_scan(context: SchedulingContext, last: FusedNest, flow: Dataflow) -> ScanKernel | None:
    """If `last` is the last definition of a Func that suits this template, it takes in the others."""
    func, nests, machine = last.output, flow.writers[last.output], context.machine
    if not context.model.has_fast_shared_memory or last is not nests[-1] or is_external(func) or func.fold:
        return None
    if len(nests) < 2 or len(nests) != len(func.stages) or any(nest.is_reduction for nest in nests):
        return None
    if not flow.heads.isdisjoint(nests):
        return None
    shape, parallel = context.sizes.shape(func), _parallel_dimensions(nests)
    line_dimension = max([d for d in parallel if shape[d] > 4], default=None)
    if line_dimension is None or context.layouts.is_reordered(func):
        return None
    if all(d in parallel for d in range(line_dimension, len(shape))):
        return None  # Neighbouring lines are neighbours in memory, so the threads coalesce as they are.
    along_line = {d: span.extent for d, span in enumerate(func.region) if d not in parallel or d > line_dimension}
    if any(n.hi > _MAX_LINE_LENGTH or (d in parallel and n.op is not Op.CONST) for d, n in along_line.items()):
        return None

    line_bytes = prod(extent.hi + 1 for extent in along_line.values()) * point_bytes(func)
    fitting = floor_power(context.target.max_shared_bytes * 3 // 4 // max(line_bytes, 1))
    if fitting < _MIN_LINES:
        return None
    all_lines = prod(shape[d] for d in parallel if d <= line_dimension)
    to_fill_device = max(floor_power(all_lines / (2 * machine.compute_units)), _MIN_LINES)
    most = machine.workgroup_threads // (4 if _has_long_update(context, last) else 2)
    best = min(fitting, most, to_fill_device, floor_power(shape[line_dimension]))
    options = [n for n in (best // 2, 2 * best, best // 4) if 4 <= n <= min(fitting, machine.workgroup_threads)]
    for nest in nests:
        nest.fused_into = last
    return ScanKernel(nests, line_dimension, context.choose(last, Decision.LINES_PER_WORKGROUP, best, options))


def _parallel_dimensions(nests: Sequence[FusedNest]) -> list[int]:
    """The dimensions that every definition indexes with a pure Var, so that their points never meet."""
    dimensions = range(len(nests[0].output.region))
    return [d for d in dimensions if all(any(axis.dimension == d for axis in nest.axes) for nest in nests)]


def _has_long_update(context: SchedulingContext, last: FusedNest) -> bool:
    """Whether the update takes much longer than moving the lines does."""
    return context.sizes.count(last.axes) > 2 * context.sizes.points(last.output)


def schedule_scan(context: SchedulingContext, kernel: ScanKernel) -> None:
    func, line_dimension = kernel.nests[0].output, kernel.line_dimension
    copy, block = _schedule_copy_out(context, kernel)
    # With the lines innermost and padded, threads meet in no bank, wherever along its line each of them is.
    line, *along_line = map(Var, func.axis_names[line_dimension:])
    shared = context.schedule[func.source].compute_at(copy.stage, block.var).store_in("shared")
    shared.reorder_storage(*along_line, line).pad_storage(line, 1)
    for nest in kernel.nests:
        loops = context.loops(nest)
        # The thread that has a line also takes a few trailing channels, so that it computes each index only once.
        channels = [axis for axis in nest.pure_axes if (axis.dimension or 0) > line_dimension]
        if not nest.reduction_axes or context.sizes.count(channels) > 4:
            channels = []
        inner = [loops.split(loops[axis], context.sizes.extent(axis), "part")[1] for axis in channels]
        serial, unrolled = unroll_reduction(context, nest, loops, context.sizes.count(channels))
        loops.bind([], loops.over(nest.pure_axes), serial, [*unrolled, *inner])
    context.graph.choices.subjects[copy.source.name] = context.tuning_key(kernel.nests[-1])


def _schedule_copy_out(context: SchedulingContext, kernel: ScanKernel) -> tuple[StageLoops, LoopVar]:
    """Adds the stage that copies the lines to device memory. Returns its loops, and its loop over groups of lines."""
    func, line_dimension = kernel.nests[0].output, kernel.line_dimension
    copy = context.schedule.stage(func.source, name=f"{func.name}_stored")
    dimensions = [LoopVar(name, extent, False) for name, extent in zip(func.axis_names, context.sizes.shape(func))]
    loops = StageLoops(context.schedule, copy, 0, dimensions)
    outer = [d for d in _parallel_dimensions(kernel.nests) if d < line_dimension]
    along_line = []
    for d, (loop, span) in enumerate(zip(dimensions, func.region)):
        if d not in outer and d != line_dimension:
            # With a constant length, bounds inference can see that a workgroup touches only its own lines.
            is_constant = span.extent.op is Op.CONST
            along_line.append(loop if is_constant else loops.split(loop, max(span.extent.hi, 1), "place")[1])
    block, line = loops.split(dimensions[line_dimension], kernel.lines_per_workgroup, "line")
    # Threads beyond one for each line are idle during the updates. They only help to move the lines quickly.
    threads = max(kernel.lines_per_workgroup, 32) * (1 if _has_long_update(context, kernel.nests[-1]) else 2)
    threads = min(threads, context.machine.workgroup_threads)
    rounds, thread = loops.split(loops.fuse([line, *along_line], "held"), threads, "thread", "round")
    loops.stage.compute_root()
    rounds, unrolled = loops.split(rounds, min(rounds.extent, 4), "burst")
    loops.bind([*[dimensions[d] for d in outer], block], [thread], [rounds], [unrolled])
    return loops, block
