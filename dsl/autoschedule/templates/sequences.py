"""Templates for reductions whose loops can't be regrouped freely: ragged ones, and those that must keep their order.

A ragged RVar's loop can end early only if it stays a loop of its own, so a few threads stride along it:

    total.update(0).split(k, k, thread, 8).split(y, y, row, 16).gpu_blocks(y).gpu_threads(row, thread)

An operation that may not commute gives each thread a run of consecutive steps instead, and so does each workgroup.
"""

from __future__ import annotations

from itertools import takewhile

from ...lower.analysis.algorithm import Axis, ragged_axes, ragged_bounds
from ...lower.plan.scatters import has_exact_atomics
from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from .context import SchedulingContext
from .loops import LoopVar, StageLoops, trip_count

_STEPS_IN_A_RUN = 16
_UNROLLED_STEPS = 8


def schedule_ragged(context: SchedulingContext, nest: FusedNest) -> None:
    loops, sizes = context.loops(nest), context.sizes
    ragged = ragged_axes(nest.stage)
    is_atomic = not nest.may_regroup and has_exact_atomics(nest.stage)
    if is_atomic:
        loops.stage.atomic()
    # An extent may depend on the axes before its own, so only the leading ones can be spread over the grid.
    leading = takewhile(lambda axis: axis not in ragged, nest.stage.axes)
    spread = [axis for axis in leading if is_atomic or not axis.reduction]
    pure = loops.over(axis for axis in spread if not axis.reduction)
    scattered = loops.over(axis for axis in spread if axis.reduction)
    reduction, last = loops.over(axis for axis in nest.stage.axes if axis not in spread), nest.stage.axes[-1]
    can_share = last in ragged and (nest.may_regroup or is_atomic or not last.reduction)
    threads = _threads_along(context, nest, last, sizes.count(spread)) if can_share else 1
    sharing: list[LoopVar] = []
    if threads > 1:
        reduction[-1], thread = loops.split(reduction[-1], threads, "thread")
        sharing = [thread]
    reduction[-1], burst = loops.split(reduction[-1], _UNROLLED_STEPS, "burst")
    rows = min(max(context.machine.workgroup_threads // threads, 1), ceil_power(sizes.count(spread)))
    blocks, together = loops.spread_over_threads(scattered or pure, rows) if spread else ([], [])
    loops.bind(blocks, [*together, *sharing], reduction, [burst])


def _threads_along(context: SchedulingContext, nest: FusedNest, axis: Axis, results: int) -> int:
    """The rows are taken to divide the largest array that they step through between them."""
    sizes, machine = context.sizes, context.machine
    lengths = [sizes.points(read.callee) for read in nest.loop_reads if axis.var in read.free]
    counts = [count for _, count in ragged_bounds(nest.stage)]
    rows = sizes.count(each for each in nest.stage.axes if any(each.var in count.free for count in counts))
    typical = min(ceil_div(max(lengths, default=0), rows), sizes.extent(axis))
    if results > rows and results >= machine.busy_threads:
        return 1  # Neighbouring threads then share a row, and read neighbouring elements of the other operand.
    wanted = max(min(ceil_power(typical), machine.subgroup_threads), floor_power(machine.busy_threads / results))
    return min(wanted, machine.max_reduction_threads, ceil_power(sizes.extent(axis)), machine.workgroup_threads)


def schedule_in_order(context: SchedulingContext, nest: FusedNest) -> None:
    loops, machine = context.loops(nest), context.machine
    pure, along = loops.over(nest.pure_axes), loops.fuse(loops.over(nest.reduction_axes), "along")
    helpers = machine.busy_threads // trip_count(pure)
    pieces = min(helpers // machine.workgroup_threads, along.extent // (machine.workgroup_threads * _STEPS_IN_A_RUN))
    if pieces > 1:
        piece, steps = loops.split(along, ceil_power(along.extent / pieces), "step", "piece")
        partial, part = loops.rfactor_to_kernel(piece)
        _bind_runs(context, partial, [*pure, part], steps, machine.workgroup_threads)
        along = piece
    _bind_runs(context, loops, pure, along, helpers)


def _bind_runs(context: SchedulingContext, loops: StageLoops, pure: list[LoopVar], along: LoopVar, most: int) -> None:
    machine = context.machine
    limits = most, along.extent / _STEPS_IN_A_RUN, machine.workgroup_threads, machine.max_reduction_threads
    threads, serial, sharing = floor_power(min(limits)), [along], list[LoopVar]()
    if threads > 1:
        runs, step = loops.split(along, _STEPS_IN_A_RUN, "run")
        rounds, thread = loops.split(runs, threads, "sharer")
        serial, sharing = [rounds, step], [thread]
    rows = max(machine.workgroup_threads // threads, 1)
    blocks, together = loops.spread_over_threads(pure, rows) if pure else ([], [])
    loops.bind(blocks, [*together, *sharing], serial)
