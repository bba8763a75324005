"""Row reductions: the reduced axis is the contiguous one, so a group of threads shares each row.

    total[i] = sum(a[i, k], k)

    total.update(0).split(k, k, lane, 4).split(k, round, thread, 256).reorder(i, thread, round, lane)
         .gpu_blocks(i).gpu_threads(thread).vectorize(lane)

In each round, the threads load one contiguous stretch of the row. Lowering then combines their sums, with subgroup
shuffles and shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...lower.analysis.algorithm import Axis
from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from ..machine import LOAD_COST
from .context import SchedulingContext
from .loops import LoopVar, StageLoops, trip_count

MIN_ROW_LENGTH = 16
MAX_UNROLLED_ROUNDS = 8
_MAX_BURST = 4
_HEAVY_OPERATIONS = 96  # In one step. Drawing a random number takes more.
_MAX_LOADS_UNSPLIT = 64  # If each thread would do more loads, and the device is idle, a second kernel pays.


@dataclass(frozen=True)
class RowShape:
    """A workgroup takes `rows` rows. Each row has `threads` threads, which load `lanes` neighbours at a time."""

    rows: int
    threads: int
    lanes: int
    burst: int = _MAX_BURST  # How many rounds of a long row are unrolled, so that their loads are in flight together.


class RowLoops(NamedTuple):
    thread: LoopVar
    rounds: list[LoopVar]
    unrolled: list[LoopVar]
    lanes: list[LoopVar]


def row_reduction_axis(context: SchedulingContext, nest: FusedNest) -> Axis | None:
    """The reduction axis along which the largest read is contiguous, if threads should share it."""
    sizes, machine, read = context.sizes, context.machine, nest.accesses.largest_read
    if not nest.is_reduction or read is None or machine.max_reduction_threads == 1:
        return None
    if sizes.count(nest.reduction_axes) < MIN_ROW_LENGTH:
        return None
    if read.reuse(nest.pure_axes) >= 16 and sizes.count(nest.pure_axes) >= 4 * machine.busy_threads:
        return None  # Threads are plentiful, and each does better to reuse its loads for several results.
    axis = context.layouts.contiguous_axis(read)
    return axis if axis is not None and axis.reduction else None


def choose_row_shape(context: SchedulingContext, nest: FusedNest, rows: int, length: int, lanes: int) -> RowShape:
    """A row gets at least one subgroup, since its threads need no barrier.

    It gets more to keep each thread to about four vectors, or to fill the device when there are few rows.
    """
    machine = context.machine
    while lanes > 1 and length < 8 * lanes:
        lanes //= 2
    vectors = ceil_div(length, lanes)
    most = min(ceil_power(vectors), machine.max_reduction_threads)
    to_fill_device = floor_power(machine.busy_threads / 2 / rows) if vectors > 96 else 1
    wanted = max(machine.subgroup_threads, ceil_power(vectors / 4), to_fill_device)
    best = min(most, wanted, 256 if rows >= machine.compute_units else 1024)
    options = [n for n in (best // 4, best // 2, 2 * best) if 1 < n <= most]
    threads = context.choose(nest, Decision.THREADS_PER_ROW, best, options)

    # Short rows share a workgroup, so long as every compute unit still gets one and no subgroup is left half empty.
    together = min(machine.workgroup_threads // threads, floor_power(rows / machine.compute_units))
    together = max(together, machine.subgroup_threads // threads, 1)
    burst = min(floor_power(context.model.registers(context.target.subgroup_size) / (4 * lanes)), _MAX_BURST)
    return RowShape(min(together, machine.max_threads // threads), threads, lanes, burst)


def choose_splits(context: SchedulingContext, nest: FusedNest, workgroups: int, loads: int) -> int:
    """Into how many parts to split a reduction that has so many workgroups, and so many loads for each thread."""
    wanted = 8 * context.machine.compute_units // workgroups
    is_long = loads > (_MAX_LOADS_UNSPLIT // 3 if wanted >= 64 else _MAX_LOADS_UNSPLIT)
    best = min(wanted, loads // 8) if is_long and wanted >= 4 else 1
    options = [n for n in (1, best // 2, best * 2, best * 4) if 1 <= n <= loads // 2]
    return context.choose(nest, Decision.SPLITS, best, options)


def split_row(loops: StageLoops, along: Sequence[LoopVar], shape: RowShape) -> RowLoops:
    outer, lanes = loops.split_lanes(along[-1], shape.lanes)
    rounds, thread = loops.split(loops.fuse([*along[:-1], outer], "along"), shape.threads, "thread", "round")
    if rounds.is_fixed and rounds.extent <= MAX_UNROLLED_ROUNDS:
        return RowLoops(thread, [], [rounds], lanes)
    rounds, unrolled = loops.split(rounds, shape.burst, "burst")
    return RowLoops(thread, [rounds], [unrolled], lanes)


def schedule_row_reduction(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, pure: list[LoopVar], per_thread: list[LoopVar],
    reduction: list[LoopVar], shape: RowShape,
) -> None:  # fmt: skip
    """`per_thread` are the pure loops that each thread runs in full."""
    loads = ceil_div(trip_count(reduction), shape.threads * shape.lanes)
    workgroups = ceil_div(trip_count(pure), shape.rows)
    if nest.operations >= _HEAVY_OPERATIONS and 4 * workgroups <= context.machine.compute_units:
        loads *= nest.operations // LOAD_COST  # A few compute units are bound by this arithmetic, and not by memory.
    splits = choose_splits(context, nest, workgroups, loads)
    if splits == 1:
        return _bind_rows(loops, pure, per_thread, reduction, shape)

    # The workgroups of a row are interleaved, as in a grid-stride loop, so that any length is divided evenly.
    outer, lanes = reduction[-1:], list[LoopVar]()
    if reduction[-1].extent > shape.lanes:
        outer, lanes = loops.split_if_needed(reduction[-1], shape.lanes, "lane")
    stretches, thread = loops.split(loops.fuse([*reduction[:-1], *outer], "along"), min(shape.threads, 256), "thread")
    rounds, split = loops.split(stretches, splits, "piece", "round")
    partial, part = loops.rfactor(split)
    rounds, unrolled = partial.split(rounds, shape.burst, "burst")
    context.schedule[partial.source].compute_root()
    partial.bind([*pure, part], [thread], [rounds], [unrolled, *per_thread], lanes)
    merging_threads = min(ceil_power(splits), 256, context.machine.max_reduction_threads)
    return _bind_rows(loops, pure, per_thread, [split], RowShape(1, merging_threads, 1))


def _bind_rows(
    loops: StageLoops, pure: list[LoopVar], per_thread: list[LoopVar], reduction: list[LoopVar], shape: RowShape
) -> None:
    blocks, rows = loops.split_if_needed(loops.fuse(pure, "rows"), shape.rows, "row") if pure else ([], [])
    row = split_row(loops, reduction, shape)
    blocks = blocks or [loop for loop in loops.current if loop.is_trivial and not loop.reduction]
    loops.bind(blocks, [*rows, row.thread], row.rounds, [*row.unrolled, *per_thread], row.lanes)
