"""The window template, for a large filter with weights for each channel, as in a depthwise convolution.

    out[y, x, c] = sum(image[y + ky, x + kx, c] * weights[ky, kx, c], ky, kx)

Neighbouring threads take neighbouring channels. Each takes a long strip along `x` of very few channels, and unrolls one
row of the window. A strip of 14 points then makes 98 products from 20 elements and 7 weights, where single points
would load two values for each product. The threads of a workgroup go on along `y`, so the cache serves the other rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...lower.analysis.algorithm import Axis
from ...tiling.integers import ceil_div
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from .context import SchedulingContext

_MIN_TAPS, _MAX_ROW, _MAX_TAP_OPERATIONS = 10, 16, 16
_MIN_STRIP, _MAX_STRIP = 4, 14
_WORD_BYTES = 4


@dataclass(frozen=True)
class SlidingWindow:
    row: Axis  # The reduction axis along a row of the window.
    slide: Axis  # The pure axis along which that row slides.
    strip: int
    lanes: int


def match_window(context: SchedulingContext, nest: FusedNest) -> SlidingWindow | None:
    sizes, model, reads = context.sizes, context.model, nest.accesses.loop_reads
    taps = [axis for axis in nest.reduction_axes if fixed_extent(axis) != 1]
    if len(taps) < 2 or sizes.count(taps) < _MIN_TAPS or nest.operations > _MAX_TAP_OPERATIONS or not nest.pure_axes:
        return None
    row, (*others, channel) = taps[-1], context.layouts.output_axes(nest)
    indices = [index for read in reads for index in read.indices if row.var in index.free]
    slide = next((axis for axis in others if any(axis.var in index.free for index in indices)), None)
    if slide is None or (fixed_extent(row) or _MAX_ROW + 1) > _MAX_ROW or not model.unrolls_reductions:
        return None
    if any(context.layouts.contiguous_axis(read) is not channel for read in reads):
        return None
    lanes = min(context.vector_width(nest, channel), max(_WORD_BYTES // min(read.itemsize for read in reads), 1))

    def fits(strip: int) -> bool:
        fills_device = sizes.count(nest.pure_axes) >= strip * lanes * context.machine.busy_threads
        loads = nest.accesses.loads({row: sizes.extent(row), slide: strip, channel: lanes})
        is_compact = strip * lanes * sizes.extent(row) * nest.operations <= model.max_unrolled_operations
        return fills_device and is_compact and loads <= model.max_loads_per_thread

    # Strips of equal length leave the least over at the end of a line.
    length = sizes.extent(slide)
    strips = dict.fromkeys(ceil_div(length, ceil_div(length, most)) for most in range(_MAX_STRIP, _MIN_STRIP - 1, -1))
    if not (fitting := [strip for strip in strips if strip >= _MIN_STRIP and fits(strip)]):
        return None
    return SlidingWindow(row, slide, context.choose(nest, Decision.WINDOW_STRIP, fitting[0], fitting), lanes)


def schedule_window(context: SchedulingContext, nest: FusedNest, window: SlidingWindow) -> None:
    loops, (*others, channel) = context.loops(nest), context.layouts.output_axes(nest)
    place = others.index(window.slide)
    before, after = loops.over(others[:place]), loops.over(others[place + 1 :])
    strips, point = loops.split(loops[window.slide], window.strip, "point_of_strip")
    channels, lanes = loops.split_lanes(loops[channel], window.lanes)
    reduction = loops.over(nest.reduction_axes)
    spread = [*before[:-1], strips, *before[-1:], *after, channels]
    blocks, threads = loops.spread_over_threads(spread, context.machine.workgroup_threads)
    loops.bind(blocks, threads, reduction, [*reduction[nest.reduction_axes.index(window.row) :], point], lanes)
