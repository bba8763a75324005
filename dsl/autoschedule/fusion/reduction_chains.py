"""A chain of small reductions, such as a squeeze-and-excitation block at batch 1, as one kernel.

    mean[c] = sum(x[p, c], p) / pixels
    hidden[h] = relu(sum(down[h, c] * mean[c], c))
    gate[c] = sigmoid(sum(up[c, h] * hidden[h], h))

One compute unit gets through such a stage in less time than a dispatch takes. So each workgroup of the last stage,
which is the root, recomputes the earlier ones in shared memory.
"""

from __future__ import annotations

from pumice.runtime.format.program import CHUNK_BYTES

from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import Dataflow, FusedNest
from ..choices import Decision
from ..machine import LOAD_COST
from ..templates.context import SchedulingContext
from ..templates.loops import LoopVar, StageLoops
from ..templates.normalizations import is_statistic
from ..templates.row_reductions import MAX_UNROLLED_ROUNDS

_THREADS = 512
_MAX_ROW_BYTES = 1024  # A root with longer rows is bound by memory, and needs more workgroups than it would get here.
_MAX_PRODUCERS = 2
_REGISTERS_PER_LANE = 4  # For each element that a thread has in flight.
_MIN_REGISTERS_TO_LOAD_EARLY = 128


def match_reduction_chain(context: SchedulingContext, root: FusedNest, flow: Dataflow) -> list[FusedNest]:
    """The producers that the root's kernel takes in, if there are any."""
    sizes, machine, weights = context.sizes, context.machine, root.accesses.largest_read
    if not context.model.has_cheap_barriers or not _is_fixed_reduction(root) or weights is None:
        return []
    # Each thread of the root takes about one vector. With more threads than this, some units would run the chain twice.
    row_bytes = sizes.count(root.reduction_axes) * weights.itemsize
    threads = sizes.count(root.pure_axes) * min(ceil_power(row_bytes / CHUNK_BYTES), machine.subgroup_threads)
    if row_bytes > _MAX_ROW_BYTES or threads > _workgroup_threads(context) * machine.compute_units:
        return []
    members = [root]
    for member in members:
        for producer in filter(None, map(flow.fusable.get, member.producers)):
            is_private = set(flow.readers[producer.output]) <= set(members) and producer not in (*members, *flow.heads)
            if is_private and _is_small(context, producer) and _fits(context, root, [*members[1:], producer]):
                members.append(producer)
    producers = members[1:]
    # A tuning record that names the root's own decisions was measured with separate kernels.
    choose, is_new = context.graph.choices.choose, not context.is_tuned(root)
    if not producers or not choose(root.output.name, Decision.CHAIN_REDUCTIONS, is_new, (True, False)):
        return []
    for producer in producers:
        producer.fused_into = root
    if context.layouts.is_free_constant(weights.func):
        context.layouts.make_contiguous(weights, max(root.reduction_axes, key=sizes.extent))
    return producers


def _is_fixed_reduction(nest: FusedNest) -> bool:
    is_plain = nest.is_reduction and not (nest.nested or nest.contraction or nest.output.fold)
    return is_plain and bool(nest.pure_axes) and all(map(fixed_extent, nest.axes))


def _is_small(context: SchedulingContext, nest: FusedNest) -> bool:
    cost = context.sizes.count(nest.axes) * (nest.operations + LOAD_COST)
    return is_statistic(nest) and _is_fixed_reduction(nest) and cost <= context.model.dispatch_cost_per_unit


def _fits(context: SchedulingContext, root: FusedNest, producers: list[FusedNest]) -> bool:
    """At worst, every thread of every stage passes its partial results through shared memory to be merged."""
    shared_bytes = sum(context.sizes.bytes(each.output) for each in producers)
    for nest in (root, *producers):
        contiguous = context.streamed_axis(nest)
        results = context.vector_width(nest, contiguous) if contiguous and not contiguous.reduction else 1
        result_bytes = sum(max(dtype.itemsize, 4) for dtype in nest.stage.function.dtypes)
        shared_bytes += _workgroup_threads(context) * results * result_bytes
    arrays = {func for each in (root, *producers) for func in each.producers} - {each.output for each in producers}
    has_room = shared_bytes <= context.target.max_shared_bytes and context.can_bind({root.output, *arrays})
    return has_room and len(producers) <= _MAX_PRODUCERS


def _workgroup_threads(context: SchedulingContext) -> int:
    return min(_THREADS, context.machine.max_threads)


def schedule_reduction_chain(context: SchedulingContext, root: FusedNest, producers: list[FusedNest]) -> None:
    loops = context.loops(root)
    block = _bind_stage(context, root, loops, is_root=True)
    if context.model.registers(context.target.subgroup_size) >= _MIN_REGISTERS_TO_LOAD_EARLY:
        loops.stage.load_early()
    for nest in producers:
        _bind_stage(context, nest, context.loops(nest), is_root=False)
        context.schedule[nest.output.source].compute_at(loops.stage, block.var).store_in("shared")


def _bind_stage(context: SchedulingContext, nest: FusedNest, loops: StageLoops, is_root: bool) -> LoopVar:
    """Neighbouring threads share each result. Returns the loop over the groups of results that a workgroup takes.

    A producer spreads all its results over the workgroup at once. The root can have many workgroups, and so gives each
    result up to a whole subgroup.
    """
    threads, contiguous = _workgroup_threads(context), context.streamed_axis(nest)
    pure = loops.over(sorted(context.layouts.output_axes(nest), key=lambda axis: axis is contiguous))
    reduction = loops.over(context.reduction_order(nest))
    along = reduction if contiguous and contiguous.reduction else pure
    width = context.vector_width(nest, contiguous) if contiguous else 1
    along[-1], lanes = loops.split_lanes(along[-1], width)
    results, steps = loops.fuse(pure, "results"), loops.fuse(reduction, "steps")
    wanted = max(floor_power(threads / results.extent), context.machine.subgroup_threads if is_root else 1)
    sharers = min(wanted, ceil_power(steps.extent), threads)
    group, result = loops.split(results, threads // sharers, "result", "group")
    rounds, sharer = loops.split(steps, sharers, "sharer", "round")
    # The rounds run in equal bursts, whose loads are in flight together.
    room = ceil_div(context.model.registers(context.target.subgroup_size), _REGISTERS_PER_LANE * width)
    bursts = ceil_div(rounds.extent, min(room, MAX_UNROLLED_ROUNDS))
    serial, unrolled = loops.split_if_needed(rounds, ceil_div(rounds.extent, bursts), "burst")
    loops.bind([group] if is_root else [], [result, sharer], serial, unrolled, lanes)
    return group
