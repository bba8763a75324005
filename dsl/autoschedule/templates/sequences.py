"""The template for an associative reduction whose operation may not commute, so that its steps must keep their order.

Each thread gets a run of consecutive steps, and so does each workgroup:

    total.update(0).split(k, k, run, 16).split(k, k, sharer, 128).gpu_blocks(y).gpu_threads(sharer)
"""

from __future__ import annotations

from ...tiling.integers import ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from .context import SchedulingContext
from .loops import LoopVar, StageLoops, trip_count

_STEPS_IN_A_RUN = 16


def schedule_in_order(context: SchedulingContext, nest: FusedNest) -> None:
    loops, machine = context.loops(nest), context.machine
    # Even a loop of one step has its place in the order, so none is left out.
    pure, along = loops.over(nest.pure_axes), loops.fuse(loops.over(nest.reduction_axes), "along", with_trivial=True)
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
