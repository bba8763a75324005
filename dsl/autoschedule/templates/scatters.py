"""The scatter template, for an update whose iterations choose the point that they change.

    counts[image[ry, rx]] += 1

Integers are added with atomics, first into a private histogram in each workgroup's shared memory if the bins fit. Float
atomics would add in a different order on each run. So for floats in a few bins, each thread gets a private copy of the
whole result in device memory, and a second kernel merges the copies. Other sums, assignments and searches use
`deterministic()`. A true recurrence stays a serial loop.
"""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.format.program import MAX_EXTENT

from ...frontend.directives import StageSchedule
from ...lower.plan.scatters import has_exact_atomics, why_not_deterministic
from ...tiling.integers import ceil_div, floor_power
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from .context import SchedulingContext
from .loops import LoopVar, trip_count
from .pointwise import schedule_pointwise

_MIN_ITERATIONS = 128  # Fewer are quicker in a serial loop.
_MAX_CONTENDED_BINS = 256  # Atomics on so few points mostly wait for each other.
_POINTS_PER_SERIAL_STEP = 1 << 13  # The device passes over so many in the time of one dependent step through memory.
_STEPS_PER_THREAD = 4  # If there are plenty. A thread then has several loads in flight, and fewer workgroups start.
_MAX_SHARED_STEPS = 16
_MOST_ROWS = 2
_OPERATIONS_PER_ATOMIC = 48  # For encoding its term, and comparing its address with others.
_MAX_ROW_PER_THREAD = 32
_MAX_PRIVATE_POINTS = 1 << 22  # In all private copies together.


def schedule_scatter(context: SchedulingContext, nest: FusedNest) -> None:
    sizes, func, reducer = context.sizes, nest.stage.function, nest.stage.reducer
    iterations = sizes.count(nest.reduction_axes)
    if iterations < _MIN_ITERATIONS or sizes.count(nest.pure_axes) >= context.machine.busy_threads:
        return schedule_pointwise(context, nest)
    bins = _bin_loops(nest) if reducer is not None and reducer.ops is not None else None
    if has_exact_atomics(nest.stage) and all(dtype.bits == 32 for dtype in func.dtypes):
        is_contended = bins and iterations >= 64 * trip_count(bins)
        if bins and is_contended and context.model.has_fast_shared_memory and _fits_shared_memory(context, nest, bins):
            return _privatize_in_shared_memory(context, nest, bins)
        return _spread_steps(context, nest, StageSchedule.atomic)
    has_passes = has_exact_atomics(nest.stage) or _gains_from_passes(context, nest)
    if bins is not None and (trip_count(bins) <= _MAX_CONTENDED_BINS or not has_passes):
        balanced = floor_power((iterations / 4) ** 0.5 * 4)  # Filling the copies then takes as long as merging them.
        copies = min(balanced, _MAX_PRIVATE_POINTS // sizes.points(func), iterations // trip_count(bins))
        if copies >= 4:
            return _privatize_in_device_memory(context, nest, bins, copies)
    if has_passes:
        return _spread_steps(context, nest, StageSchedule.deterministic)
    return schedule_pointwise(context, nest)


def _gains_from_passes(context: SchedulingContext, nest: FusedNest) -> bool:
    """Whether `deterministic()` is legal, and its passes over every point cost less than the serial loop would."""
    sizes, points = context.sizes, context.sizes.points(nest.stage.function)
    has_wide_rows = sizes.count(nest.pure_axes) >= context.machine.subgroup_threads
    if nest.stage.function.updated_input and has_wide_rows and 4 * sizes.count(nest.axes) <= points:
        return False  # It writes a few rows of a cache, and should cost those whatever the cache's size.
    return (
        why_not_deterministic(nest.stage) is None
        and points <= _POINTS_PER_SERIAL_STEP * sizes.count(nest.reduction_axes)
        and sizes.count(nest.pure_axes) <= max(context.machine.busy_threads // 4, 1)
        and points * 8 <= context.target.max_buffer_bytes
        and sizes.count(nest.axes) <= MAX_EXTENT
    )


def _bin_loops(nest: FusedNest) -> list[LoopVar] | None:
    """The loops over the scattered dimensions that `rfactor` would give the merge, or None if it can't be used."""
    func, pure_dimensions = nest.stage.function, {axis.dimension for axis in nest.pure_axes}
    scattered = {d: span.extent for d, span in enumerate(func.region) if d not in pure_dimensions}
    names = [axis.name for axis in nest.pure_axes] + [func.axis_names[d] for d in scattered]
    if None in pure_dimensions or len(set(names)) < len(names) or func.fold:
        return None
    if not all(extent.lo == extent.hi > 0 for extent in scattered.values()):
        return None
    return [LoopVar(func.axis_names[d], extent.hi, True) for d, extent in scattered.items()]


def _fits_shared_memory(context: SchedulingContext, nest: FusedNest, bins: list[LoopVar]) -> bool:
    return trip_count(bins) * 4 * len(nest.output.dtypes) <= context.target.max_shared_bytes // 2


def _spread_steps(context: SchedulingContext, nest: FusedNest, allow: Callable[[StageSchedule], object]) -> None:
    """Spreads the steps over the whole device, which the directive `allow` makes legal."""
    loops = context.loops(nest)
    allow(loops.stage)
    reduction, pure = loops.over(context.reduction_order(nest)), loops.over(context.layouts.output_axes(nest))
    # Neighbouring threads go along the pure axes, unless each step's neighbour in memory is the next step.
    is_along_steps = any(axis.var in index.free for axis in nest.reduction_axes for index in nest.indices[-1:])
    is_plentiful = context.sizes.count(nest.axes) >= 8 * _STEPS_PER_THREAD * context.machine.busy_threads
    # One thread takes the few steps that share their loads, such as an interpolation's taps and an image's planes.
    reads = [index for call in nest.reads if call.callee is not nest.stage.function for index in call.args]
    taps = loops.over(axis for axis in nest.reduction_axes if all(axis.var not in index.free for index in reads))
    shared = [*pure, *taps] if is_along_steps else taps
    is_few = all(loop.is_fixed for loop in shared) and trip_count(shared) <= _MAX_SHARED_STEPS
    rounds = shared if is_plentiful and is_few and taps and len(taps) < len(reduction) else []
    if rounds and len(reduction) > len(taps) + 1:
        # The taps of neighbouring rows often meet, and lowering makes one atomic of those that do.
        row = [loop for loop in reduction if loop not in taps][-2]
        most = context.model.max_unrolled_operations // (_OPERATIONS_PER_ATOMIC * trip_count(rounds))
        best = floor_power(min(most, _MOST_ROWS, row.extent))
        if (count := context.choose(nest, Decision.THREAD_ROWS, best, (1, 2 * best))) > 1:
            reduction[reduction.index(row)], inner = loops.split(row, count, "row")
            rounds.insert(len(rounds) - len(taps), inner)
    reduction, pure = ([loop for loop in each if loop not in rounds] for each in (reduction, pure))
    width = min(floor_power(pure[-1].extent), 32) if pure and not is_along_steps else 1
    outer, column = loops.split_if_needed(loops.fuse(pure, "columns"), width, "column") if pure else ([], [])
    height = max(context.machine.workgroup_threads // width, 1)
    block, thread = loops.split(loops.fuse(reduction, "steps"), height, "thread", "block")
    if is_plentiful and not rounds:
        block, unrolled = loops.split(block, _STEPS_PER_THREAD, "round")
        rounds = [unrolled]
    loops.bind([*outer, block], [thread, *column], unrolled=rounds)


def _privatize_in_shared_memory(context: SchedulingContext, nest: FusedNest, bins: list[LoopVar]) -> None:
    """Each workgroup counts its part of the data in shared memory, and then adds its counts to the result."""
    loops, axes = context.loops(nest), context.reduction_order(nest)
    reduction, pure = loops.over(axes), loops.over(nest.pure_axes)
    threads, lanes = min(256, context.machine.max_threads), min(context.vector_width(nest, axes[-1]), 4)
    # If each iteration updates a short row, as in k-means, one thread does all of it and computes the bin only once.
    row: list[LoopVar] = []
    ends_in_row = pure and pure[-1].is_fixed and nest.pure_axes[-1].dimension == len(nest.indices) - 1
    if ends_in_row and pure[-1].extent <= _MAX_ROW_PER_THREAD and _fits_shared_memory(context, nest, [*bins, pure[-1]]):
        row, lanes = [pure.pop()], 1
    counters = [*bins, *row]

    # Each workgroup should count several times as much as it then has to merge.
    most = max(trip_count([*reduction, *row]) // max(4 * trip_count(counters), threads * lanes), 1)
    best = min(ceil_div(4 * context.machine.compute_units, trip_count(pure)), most)
    splits = context.choose(nest, Decision.SPLITS, best, [n for n in (best // 2, best * 2) if 1 <= n <= most])
    outer, lane = loops.split_lanes(reduction[-1], lanes)
    stretches, thread = loops.split(loops.fuse([*reduction[:-1], outer], "along"), threads, "thread")
    rounds, split = loops.split(stretches, splits, "piece", "round")
    partial, _ = loops.rfactor(split)
    partial.stage.atomic()
    partial.bind([], [thread], [rounds], [], lane or row)

    loops.current += bins
    loops.stage.atomic()
    merge_rounds, merge_thread = loops.split(loops.fuse(counters, "bins"), threads, "adder", "turn")
    loops.bind([*pure, split], [merge_thread], [merge_rounds])
    context.schedule[partial.source].compute_at(loops.stage, split.var).store_in("shared")


def _privatize_in_device_memory(context: SchedulingContext, nest: FusedNest, bins: list[LoopVar], copies: int) -> None:
    loops, threads = context.loops(nest), context.machine.workgroup_threads
    reduction, pure = loops.over(context.reduction_order(nest)), loops.over(nest.pure_axes)
    rounds, split = loops.split(loops.fuse(reduction, "steps"), copies, "piece", "round")
    partial, part = loops.rfactor_to_kernel(split)
    partial.bind(*partial.spread_over_threads([*pure, part], min(threads, 32)), [rounds])

    loops.current += bins
    rounds, merge_thread = loops.split(split, max(threads // 4, 1), "merger")
    blocks, columns = loops.spread_over_threads([*pure, *bins], min(4, threads)) if pure or bins else ([], [])
    loops.bind(blocks, [merge_thread, *columns], [rounds])
