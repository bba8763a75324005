"""The pointwise template: each thread computes a small tile of points on its own, with any reduction as a serial loop.

    out[y, x] = a[y, x] + b[y, x]

    out.split(x, x, lane, 4).fuse(y, x, point).split(point, block, thread, 128)
       .gpu_blocks(block).gpu_threads(thread).vectorize(lane)

A workgroup is normally a run of threads, as here. Where neighbouring rows share reads, it is a rectangle of threads, so
that the cache serves those reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...lower.analysis.algorithm import Axis
from ...tiling.integers import ceil_div, floor_power
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from ..fusion.nested_reductions import has_nested_in_reduction, schedule_nested
from ..machine import LOAD_COST
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .thread_tiles import ThreadTile, choose_thread_tile, is_unrolled_window, split_off_channels

_RECTANGLES = ((4, 32), (8, 32), (8, 16), (2, 64), (16, 16), (16, 8))
_MAX_UNROLL_FACTOR = 8
_PATCH_WIDTH = 8


@dataclass(frozen=True)
class PointwiseShape:
    axes: list[Axis]  # The axes that are spread over threads, in the order of memory.
    thread_tile: ThreadTile
    # With a row axis, `workgroup` is the threads along that axis and along the innermost. Without, it is their number.
    row_axis: Axis | None
    workgroup: tuple[int, ...]

    @property
    def workgroup_tile(self) -> dict[Axis, int]:
        """The points that a rectangular workgroup computes along each axis."""
        assert self.row_axis is not None
        sides = zip((self.row_axis, self.axes[-1]), self.workgroup)
        return self.thread_tile | {axis: threads * self.thread_tile.get(axis, 1) for axis, threads in sides}


def schedule_pointwise(context: SchedulingContext, nest: FusedNest) -> None:
    if nest.pure_axes:
        bind_pointwise(context, nest, context.loops(nest), choose_shape(context, nest))


def choose_shape(
    context: SchedulingContext, nest: FusedNest, stencil_rows: Axis | None = None, max_rows: int = 4, max_lanes: int = 8
) -> PointwiseShape:
    """With `stencil_rows`, the shape is for a kernel that stages its producers over that axis and the innermost."""
    (axes, _), machine, extent = split_off_channels(context, nest), context.machine, context.sizes.extent
    tile, row_axis = choose_thread_tile(context, nest, stencil_rows, max_rows, max_lanes)
    threads_per_row = ceil_div(extent(axes[-1]), tile.get(axes[-1], 1))

    if row_axis is not None and (stencil_rows or (threads_per_row >= 24 and extent(row_axis) >= 4 * tile[row_axis])):
        is_transpose = context.streamed_axis(nest) is row_axis
        height, width = (8, 16) if stencil_rows else (16, 8) if is_transpose else (4, 32)
        width = min(width, machine.max_threads)
        best = min(height, machine.max_threads // width), width
        decision = Decision.STENCIL_WORKGROUP_SHAPE if stencil_rows else Decision.WORKGROUP_SHAPE
        options = [shape for shape in _RECTANGLES if prod(shape) <= machine.max_threads]
        return PointwiseShape(axes, tile, row_axis, context.choose(nest, decision, best, options))

    if nest.has_while_loop and len(axes) > 1 and min(map(extent, axes[-2:])) >= 64:
        # A subgroup waits for its longest loop. The points of a compact patch differ less than those of a line.
        best = max(machine.workgroup_threads // _PATCH_WIDTH, 1), min(_PATCH_WIDTH, machine.max_threads)
        options = [shape for shape in _RECTANGLES if prod(shape) <= machine.max_threads]
        return PointwiseShape(axes, tile, axes[-2], context.choose(nest, Decision.WORKGROUP_SHAPE, best, options))

    # A rectangle saves each thread a division, but wastes threads at the end of each row. Only the tuner tries it.
    is_wide = len(axes) > 1 and threads_per_row >= 64 and extent(axes[-2]) >= 16 and machine.max_threads >= 128
    if is_wide and axes[-2] not in tile and context.choose(nest, Decision.RECTANGULAR_WORKGROUP, False, (True,)):
        return PointwiseShape(axes, tile, axes[-2], (4, 32))

    size, all_threads = machine.workgroup_threads, prod(ceil_div(extent(axis), tile.get(axis, 1)) for axis in axes)
    # Smaller workgroups reach more compute units.
    while size > machine.min_workgroup_threads and all_threads < size * machine.compute_units:
        size //= 2
    size = context.choose(
        nest, Decision.WORKGROUP_THREADS, size, [n for n in (64, 128, 256) if n <= machine.max_threads]
    )
    return PointwiseShape(axes, tile, None, (size,))


def bind_pointwise(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, shape: PointwiseShape, may_unroll: bool = True
) -> tuple[LoopVar, list[LoopVar]]:
    """Writes the directives. Returns the innermost loop over workgroups and the reduction loops, to place producers at.

    The reduction loops stay as they are written unless it `may_unroll` them.
    """
    innermost, tile = shape.axes[-1], shape.thread_tile
    outer, inner = _split_tiles(loops, shape.axes, tile, (innermost, shape.row_axis))
    reduction, unrolled = loops.over(nest.reduction_axes), list[LoopVar]()
    if may_unroll and not has_nested_in_reduction(nest):
        reduction, unrolled = unroll_reduction(context, nest, loops, prod(tile.values()))
    if shape.row_axis is None:
        blocks, threads = loops.spread_over_threads(list(outer.values()), shape.workgroup[0])
    else:
        block_y, thread_y = loops.split(outer.pop(shape.row_axis), shape.workgroup[0], "thread_y")
        block_x, thread_x = loops.split(outer.pop(innermost), shape.workgroup[1], "thread_x")
        blocks, threads = [*outer.values(), block_y, block_x], [thread_y, thread_x]
    # A thread's pixels and their channels are contiguous, and so they make one vector.
    lanes = [inner.pop(innermost)] if innermost in inner else []
    lanes += loops.over(axis for axis in tile if axis not in shape.axes)
    loops.bind(blocks, threads, reduction, [*unrolled, *inner.values()], [loops.fuse(lanes, "run")] if lanes else [])
    schedule_nested(context.schedule, nest, loops.stage, threads[-1].var, reduction[-1].var if reduction else None)
    return blocks[-1], reduction


def _split_tiles(
    loops: StageLoops, axes: Sequence[Axis], tile: ThreadTile, thread_axes: Sequence[Axis | None]
) -> tuple[dict[Axis, LoopVar], dict[Axis, LoopVar]]:
    """The loops over tiles, and the loops inside a tile. Each of `thread_axes` has an outer loop, however short."""
    outer: dict[Axis, LoopVar] = {}
    inner: dict[Axis, LoopVar] = {}
    for axis in axes:
        name, size = "lane" if axis is axes[-1] else f"{axis.name}_inner", tile.get(axis, 1)
        if axis in thread_axes and size > 1:
            outer[axis], inner[axis] = loops.split(loops[axis], size, name)
        else:
            outer_part, inner_part = loops.split_if_needed(loops[axis], size, name)
            outer.update((axis, loop) for loop in outer_part)
            inner.update((axis, loop) for loop in inner_part)
    return outer, inner


def unroll_reduction(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, points: int
) -> tuple[list[LoopVar], list[LoopVar]]:
    """Returns the reduction loops of a thread that has this many points, and those among them to unroll.

    A window is unrolled completely. A longer loop is unrolled by a few iterations, to have several loads in flight.
    """
    reduction = loops.over(nest.reduction_axes)
    if not reduction or not context.model.unrolls_reductions:
        return reduction, []
    if is_unrolled_window(nest):
        return reduction, reduction
    last, body_size = reduction[-1], points * (nest.operations + LOAD_COST * len(nest.loop_reads) + 1)
    most = min(context.model.max_unrolled_operations // (4 * body_size), _MAX_UNROLL_FACTOR)
    factor = last.extent if last.is_fixed and last.extent <= most else floor_power(min(most, ceil_div(last.extent, 2)))
    outer, inner = loops.split_if_needed(last, factor, "step")
    return [*reduction[:-1], *outer, *inner], inner
