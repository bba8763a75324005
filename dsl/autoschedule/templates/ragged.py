"""The template for an update with a ragged RVar, whose extent depends on data.

That RVar's loop can end early only if it stays a loop of its own. A few threads stride along each row, with several
loads in flight. Nothing tells how the lengths are distributed, so a row that turns out long goes to the workgroup:

    total.update(0).split(k, k, sharer, 8).split(k, k, burst, 4).split(y, block, row, 32)
         .gpu_blocks(block).gpu_threads(row, sharer).unroll(burst).balance(k, 4)
"""

from __future__ import annotations

from itertools import takewhile

from ...ir.expressions import calls_in
from ...lower.analysis.algorithm import Axis, ragged_axes, ragged_bounds
from ...lower.plan.scatters import has_exact_atomics, why_not_deterministic
from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from ..machine import LOAD_COST
from .context import SchedulingContext
from .loops import LoopVar, StageLoops, trip_count
from .row_reductions import RowShape, split_row

_MOST_UNROLLED_STEPS = 4
_UNROLLED_OPERATIONS = 256
_MANY_ROWS = 256  # A sum over fewer needs no second kernel.
_ROUNDS_ALONE = 4  # A row's own threads take up to this many times the typical row's rounds.


def schedule_ragged(context: SchedulingContext, nest: FusedNest) -> None:
    loops, sizes, machine, ragged = context.loops(nest), context.sizes, context.machine, ragged_axes(nest.stage)
    is_scatter = _allow_scatter(context, nest, loops)
    commutes = nest.may_regroup and nest.stage.reducer is not None and nest.stage.reducer.commutes
    # An extent may depend on the axes before its own, so only the leading ones can be spread over the grid.
    leading = list(takewhile(lambda axis: axis not in ragged, nest.stage.axes))
    summed = [axis for axis in leading if axis.reduction]
    sums_rows = commutes and sizes.count(summed) >= _MANY_ROWS and sizes.count(nest.pure_axes) < machine.busy_threads
    spread = [axis for axis in leading if is_scatter or sums_rows or not axis.reduction]
    serial_axes = [axis for axis in nest.stage.axes if axis not in spread]
    first, last = serial_axes[0], serial_axes[-1]
    counts = [count for _, count in ragged_bounds(nest.stage)]
    row_axes = [axis for axis in nest.stage.axes if any(axis.var in count.free for count in counts)]

    # Where results share a row, as the columns of a dense operand do, neighbouring threads take neighbouring ones.
    column_axes = [axis for axis in context.layouts.output_axes(nest) if axis in spread and axis not in row_axes]
    rows = loops.over(summed if summed and summed[0] in spread else [a for a in spread if a not in column_axes])
    blocks, columns = list[LoopVar](), list[LoopVar]()
    if column_axes and not sums_rows and (not rows or _is_contiguous_along(context, nest, column_axes[-1])):
        width = min(machine.subgroup_threads if rows else machine.workgroup_threads, machine.max_threads)
        blocks, columns = loops.spread_over_threads(loops.over(column_axes), width)

    burst_length = min(_MOST_UNROLLED_STEPS, floor_power(_UNROLLED_OPERATIONS / (nest.operations + LOAD_COST)))
    sharers = 1
    if last in ragged and (nest.may_regroup or is_scatter or not last.reduction):
        typical = _typical_length(context, nest, last, sizes.count(row_axes))
        wanted = 1 if columns else min(ceil_power(typical / burst_length), machine.subgroup_threads)
        wanted = max(wanted, floor_power(machine.busy_threads / sizes.count(spread)))
        room = max(machine.workgroup_threads // trip_count(columns), 1)
        sharers = min(wanted, machine.max_reduction_threads, ceil_power(sizes.extent(last)), room)
    # Threads that keep their steps in order meet in every round, so a workgroup can then take only one row.
    is_in_order = nest.may_regroup and not commutes
    if is_in_order and sharers < machine.subgroup_threads:
        sharers = 1
    row_threads = list[LoopVar]()
    if rows:
        size = min(2 * machine.workgroup_threads, machine.max_threads)  # A larger workgroup is quicker on a long row.
        together = min(max(size // (sharers * trip_count(columns)), 1), ceil_power(trip_count(rows)))
        row_blocks, row_threads = loops.spread_over_threads(rows, 1 if is_in_order and sharers > 1 else together)
        if sums_rows:
            loops, row_blocks[0] = _with_partial_results(context, nest, loops, row_blocks[0])
        blocks += row_blocks
    serial, sharing = loops.over(serial_axes), list[LoopVar]()
    if sharers > 1:
        serial[-1], sharer = loops.split(serial[-1], sharers, "sharer")
        sharing = [sharer]
    serial[-1], burst = loops.split(serial[-1], burst_length, "burst")
    loops.bind(blocks, [*row_threads, *sharing, *columns], serial, [burst])

    may_balance = first in ragged and (commutes or is_scatter or not any(axis.reduction for axis in serial_axes))
    if may_balance and trip_count(row_threads) > 1 and context.model.has_cheap_barriers:
        steps = _typical_length(context, nest, first, sizes.count(axis for axis in row_axes if axis in spread))
        rounds = _ROUNDS_ALONE * ceil_div(steps, sharers * burst_length if first is last else 1)
        if not serial[0].is_fixed or serial[0].extent > 2 * rounds:
            loops.stage.balance(serial[0].var, min(rounds, 1 << 24))


def _with_partial_results(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, block: LoopVar
) -> tuple[StageLoops, LoopVar]:
    """Gives each workgroup's rows a partial result, and schedules the merge. Returns what `rfactor` does."""
    partial = loops.rfactor_to_kernel(block)
    threads = min(ceil_power(block.extent), context.machine.max_reduction_threads)
    row = split_row(loops, [block], RowShape(1, threads, 1))
    loops.bind(loops.over(nest.pure_axes), [row.thread], row.rounds, row.unrolled)
    return partial


def _allow_scatter(context: SchedulingContext, nest: FusedNest, loops: StageLoops) -> bool:
    """Lets the steps of a scatter run in parallel, if they can and need to. Returns whether it did."""
    stage, sizes = nest.stage, context.sizes
    if nest.may_regroup or not nest.reduction_axes:
        return False
    if has_exact_atomics(stage):
        loops.stage.atomic()
        return True
    threads = sizes.count(axis for axis in nest.pure_axes if axis not in ragged_axes(stage))
    fits = sizes.points(stage.function) * 8 <= context.target.max_buffer_bytes
    if why_not_deterministic(stage) or not fits or 4 * threads > max(context.machine.busy_threads, 4):
        return False
    loops.stage.deterministic()
    return True


def _is_contiguous_along(context: SchedulingContext, nest: FusedNest, axis: Axis) -> bool:
    accesses = (*nest.accesses.loop_reads, nest.accesses.write)
    return any(context.layouts.is_contiguous(access, axis) for access in accesses)


def _typical_length(context: SchedulingContext, nest: FusedNest, axis: Axis, rows: int) -> int:
    """The rows are taken to divide between them the longest dimension that they step along."""
    sizes = context.sizes
    lengths = [
        extent
        for access in (*nest.accesses.loop_reads, nest.accesses.write)
        for extent, index in zip(sizes.shape(access.func), access.indices)
        if axis.var in index.free and not any(axis.var in call.free for call in calls_in((index,)))
    ]
    return max(min(ceil_div(max(lengths, default=0), rows), sizes.extent(axis)), 1)
