"""Reductions that threads share: along rows, and in two kernels where one would leave the device idle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...lower.analysis.fields import Axis
from ..analysis.loop_nests import Work
from ..machine import ceil_div, ceil_power, floor_power
from .column_reductions import MOST_UNROLLED_ROUNDS, choose_parts, down_columns, in_chunks
from .context import Context
from .loops import Loop, Loops, total
from .pointwise import schedule_map
from .thread_tiles import is_window, spread_axes

_SHORT_ROW = 16
_QUICK = 256  # operations that a thread does in less time than a barrier takes


@dataclass(frozen=True)
class RowShape:
    """A workgroup takes `rows` rows. Each has `threads` threads, which take `lanes` neighbours at a time."""

    rows: int
    threads: int
    lanes: int


def row_axis(context: Context, work: Work) -> Axis | None:
    """The reduction axis along which most of the data is contiguous, if threads should share it."""
    read = context.main_read(work)
    if (
        not work.reduces
        or read is None
        or context.sizes.count(work.steps) < _SHORT_ROW
        or context.machine.row_threads == 1
    ):
        return None
    axis, sizes = context.layouts.along(read, work), context.sizes
    sharers = sizes.count(each for each in work.pure if each.var not in read.free)
    if sharers >= 16 and sizes.count(work.pure) >= 4 * context.machine.busy_threads:
        return None  # threads are plentiful, and each does better to share its reads among several points
    return axis if axis is not None and axis.reduction else None


def _sharing_points(
    context: Context, work: Work, loops: Loops, axes: list[Axis], free: list[Axis]
) -> tuple[list[Loop], list[Loop]]:
    """The loops of `axes`, and one split off a `free` one, for points that share reads and so go to one thread."""
    sizes, read, pure = context.sizes, context.main_read(work), loops.each(axes)
    sharers = [axis for axis in free if read is not None and axis.var not in read.free and sizes.extent(axis) > 1]
    if not sharers or work.operations > 100:
        return pure, []
    axis = min(sharers, key=sizes.extent)
    spare = sizes.count(work.axes) // (16 * context.machine.busy_threads)
    count = sizes.extent(axis) if sizes.extent(axis) <= 4 else 4
    count = context.choose(work, "points", count if count <= spare else 1, [n for n in (1, 2, count) if n <= count])
    if count == 1:
        return pure, []
    pure[axes.index(axis)], inner = loops.split(loops[axis], count, "point")
    return pure, [inner]


def ordered_steps(context: Context, work: Work) -> list[Axis]:
    read = context.main_read(work)
    return work.steps if read is None else context.layouts.sorted_axes(read.value[0], read.args, work, work.steps)


def row_shape(context: Context, work: Work, rows: int, length: int, lanes: int) -> RowShape:
    machine = context.machine
    while lanes > 1 and length < 8 * lanes:
        lanes //= 2
    vectors = ceil_div(length, lanes)
    most = min(ceil_power(vectors), machine.row_threads)
    # Up to a subgroup needs no barrier. More are used to keep each thread's share short, or to fill the device.
    wanted = max(32, ceil_power(vectors / 4), floor_power(machine.busy_threads / 2 / rows) if vectors > 96 else 1)
    best = min(most, wanted, 256 if rows >= context.target.compute_units else 1024)
    threads = context.choose(work, "row threads", best, [n for n in (best // 4, best // 2, 2 * best) if 1 < n <= most])
    together = min(machine.threads // threads, floor_power(rows / context.target.compute_units))
    return RowShape(
        min(max(together, (context.target.subgroup_size or 32) // threads, 1), machine.most_threads // threads),
        threads,
        lanes,
    )


def spread_along_row(
    loops: Loops, along: Sequence[Loop], shape: RowShape
) -> tuple[Loop, list[Loop], list[Loop], list[Loop]]:
    """A row's loops as threads, then rounds, those of the rounds to unroll, and lanes."""
    outer, lane = loops.split_lanes(along[-1], shape.lanes)
    rounds, thread = loops.split(loops.fuse([*along[:-1], outer], "along"), shape.threads, "thread", "round")
    if rounds.is_fixed and rounds.extent <= MOST_UNROLLED_ROUNDS:
        return thread, [rounds], [rounds], lane
    rounds, burst = loops.split(rounds, 4, "burst")
    return thread, [rounds, burst], [burst], lane


def schedule_reduction(context: Context, work: Work) -> None:
    sizes, machine, is_cpu = context.sizes, context.machine, context.target.is_cpu
    points, length = sizes.count(work.pure), sizes.count(work.steps)
    along = row_axis(context, work)
    pixel = spread_axes(context, work)[1]
    is_busy = points >= machine.busy_threads * (1 if is_cpu or length < 64 else 4) * (
        sizes.extent(pixel) if pixel else 1
    )
    is_quick = length < _SHORT_ROW and length * work.operations <= _QUICK
    if is_quick or (along is None and (is_busy or is_window(work) or (is_cpu and length < 4096))):
        return schedule_map(context, work)
    loops, axes = context.loops(work), context.layouts.pure_axes(work)
    steps = loops.each(ordered_steps(context, work))
    if along is None and is_cpu:
        return in_chunks(context, loops, loops.each(axes), steps)
    if along is not None or not axes:
        shape = row_shape(context, work, points, length, context.widest_vector(work, along) if along else 1)
        return _along_rows(context, work, loops, *_sharing_points(context, work, loops, axes, axes), steps, shape)
    read = context.main_read(work)
    lead = context.layouts.along(read, work) if read is not None else None
    lanes = min(context.widest_vector(work, lead), 4) if lead is not None and points * length >= 1 << 16 else 1
    if pixel is not None and lead in (None, pixel):
        lead, lanes = pixel, sizes.extent(pixel)
    axes = sorted(axes, key=lambda axis: axis is lead)
    pure, own = _sharing_points(context, work, loops, axes, axes[:-1] if lanes > 1 else axes)
    return down_columns(context, work, loops, pure, own, steps, lanes)


def _along_rows(
    context: Context, work: Work, loops: Loops, pure: list[Loop], own: list[Loop], steps: list[Loop], shape: RowShape
) -> None:
    loads = ceil_div(total(steps), shape.threads * shape.lanes)
    parts = choose_parts(context, work, ceil_div(total(pure), shape.rows), loads)
    if parts == 1:
        return _bind_rows(loops, pure, own, steps, shape)
    shape = RowShape(1, min(shape.threads, 256), shape.lanes)
    # Workgroups take turns along the row, so that any length is divided evenly.
    outer, lane = loops.peel(steps[-1], shape.lanes, "lane") if steps[-1].extent > shape.lanes else ([steps[-1]], [])
    pieces, thread = loops.split(loops.fuse([*steps[:-1], *outer], "along"), shape.threads, "thread")
    rounds, piece = loops.split(pieces, parts, "piece", "round")
    partial, part = loops.rfactor(piece)
    rounds, burst = partial.split(rounds, 4, "burst")
    partial.schedule[partial.source].compute_root()
    partial.arrange([*pure, part], [thread], [rounds, burst], [burst, *own], lane)
    threads = min(ceil_power(parts), 256, context.machine.row_threads)
    return _bind_rows(loops, pure, own, [piece], RowShape(1, threads, 1))


def _bind_rows(loops: Loops, pure: list[Loop], own: list[Loop], steps: list[Loop], shape: RowShape) -> None:
    blocks, rows = loops.peel(loops.fuse(pure, "rows"), shape.rows, "row") if pure else ([], [])
    thread, rounds, unrolled, lane = spread_along_row(loops, steps, shape)
    if not blocks:
        blocks = [loop for loop in loops.current if loop.is_single and not loop.reduction]
    loops.arrange(blocks, [*rows, thread], rounds, [*unrolled, *own], lane)
