"""Pools, whose margins may differ at the two ends of an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.joining import padded
from ...nn.ops.reductions import reduce_over
from ...nn.ops.windows import Window
from ...nn.promotion import convert, pointwise, to_dtype, widen
from ...nn.sizes import flat_index, unflat_index
from ...nn.sizes import larger as larger_extent
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of
from ..sizes import ceil_div, floor_div, smaller
from ..table import Flag, defines, reads
from .axes import checked_axis, require_length
from .indexing import scatter_elements
from .windows import AutoPad, Geometry, Numbers


class _Windows:
    """The windows of a pool over `x`. `layout` is what `_layout` gives."""

    def __init__(self, x: Tensor, layout: Sequence[Any]) -> None:
        kernel, strides, dilations, self.margins, counts = layout
        self.x, self.window, self.shape = x, Window(kernel, strides, dilations), (*x.shape[:2], *counts)

    def reduced(self, reducer: Any, outside: float, role: str) -> Tensor:
        """Applies `reducer` to each window. What lies beyond `x` has the value `outside`."""
        axes = zip(self.shape[2:], self.x.shape[2:], self.margins, self.window.stride, self.window.reach)
        margins = [(before, larger_extent((m - 1) * s + r - before - n, 0)) for m, n, (before, _), s, r in axes]
        source, taps = padded(self.x, margins, outside), self.window.taps()
        return define(self.shape, lambda i: reducer(widen(source[(*i[:2], *self.window.at(i[2:], taps))]), taps), role)

    def taps_inside(self, i: Index, counts_margins: bool) -> Any:
        """How many taps of a window lie in `x`, or in `x` with its margins."""
        total: Any = 1
        for axis, (position, (before, after)) in enumerate(zip(i[2:], self.margins)):
            extent, step = self.x.shape[2 + axis], self.window.dilation[axis]
            low, high = (-before, extent + after) if counts_margins else (0, extent)
            start = position * self.window.stride[axis] - before
            first, stop = (pu.clamp(-((start - end) // step), 0, self.window.size[axis]) for end in (low, high))
            total = total * (stop - first)
        return total


def _layout(graph: GraphBuilder, x: TensorValue, window: Geometry, rounds_up: bool) -> list[Any]:
    counts = []
    for n, (before, after), stride, reach in zip(shape_of(x)[2:], window.margins, window.strides, window.reach):
        room = n + before + after - reach
        # A last, partial window counts only if it starts before the far margin.
        count = smaller(ceil_div(room, stride) + 1, ceil_div(n + before, stride))
        counts.append(count if rounds_up else floor_div(room, stride) + 1)
    return [window.kernel, window.strides, window.dilations, window.margins, counts]


def _largest(x: Tensor, layout: Sequence[Any]) -> Tensor:
    return to_dtype(
        _Windows(x, layout).reduced(pu.max_over, -math.inf if x.dtype.is_float else x.dtype.min, "largest"), x.dtype
    )


def _places_of_largest(x: Tensor, largest: Tensor, layout: Sequence[Any], is_column_major: bool) -> Tensor:
    """The first position of each maximum, as a flat index into the whole of `x`."""
    pool, extents = _Windows(x, layout), x.shape[2:]
    taps = pool.window.taps()

    def first_place(i: Index) -> pu.Expr:
        at = [position - before for position, (before, _) in zip(pool.window.at(i[2:], taps), pool.margins)]
        safe = [pu.clamp(position, 0, extent - 1) for position, extent in zip(at, extents)]
        value = widen(x[(*i[:2], *safe)])
        is_hit = reduce(and_, [a == b for a, b in zip(at, safe)], (value == widen(largest[i])) | pu.isnan(value))
        return pu.min_over(pu.select(is_hit, flat_index(safe, extents), pu.i32.max), taps)

    places = define(pool.shape, first_place, "place")

    def element(i: Index) -> pu.Expr:
        place = flat_index(unflat_index(places[i], extents)[::-1], extents[::-1]) if is_column_major else places[i]
        return pu.cast(pu.i64, flat_index(i[:2], x.shape[:2]) * math.prod(extents) + place)

    return define(pool.shape, element)


@reads("MaxPool")
def max_pool(
    graph: GraphBuilder,
    x: TensorValue,
    *,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Numbers = (),
    pads: Numbers = (),
    storage_order: Flag = 0,
    strides: Numbers = (),
) -> Any:
    layout = _layout(graph, x, Geometry.of(x, kernel_shape, strides, dilations, pads, auto_pad), bool(ceil_mode))
    largest = graph.apply(_largest, x, layout)
    if not any(graph.wanted_outputs[1:]):
        return largest
    return largest, graph.apply(_places_of_largest, x, largest, layout, bool(storage_order))


def _average(x: Tensor, layout: Sequence[Any], counts_margins: bool, are_whole: bool) -> Tensor:
    pool = _Windows(x, layout)
    total = pool.reduced(pu.sum, 0, "total")

    def element(i: Index) -> pu.Expr:
        count = math.prod(pool.window.size) if are_whole else pool.taps_inside(i, counts_margins)
        return convert(total[i] / convert(count, total.dtype), x.dtype)

    return define(pool.shape, element)


@reads("AveragePool")
def average_pool(
    graph: GraphBuilder,
    x: TensorValue,
    *,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    window = Geometry.of(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(window.dilations) > 1:
        raise pu.UnsupportedError("runtimes disagree on what ceil_mode with count_include_pad and dilations divides by")
    are_whole = not ceil_mode and (count_include_pad or all(each == (0, 0) for each in window.margins))
    return graph.apply(
        _average, x, _layout(graph, x, window, bool(ceil_mode)), bool(count_include_pad), bool(are_whole)
    )


def _norms(x: Tensor, layout: Sequence[Any], p: int) -> Tensor:
    total = _Windows(x, layout).reduced(lambda value, taps: pu.sum(pu.abs(value) ** p, taps), 0, "total")
    return to_dtype(pointwise(lambda value: value ** (1 / p), total), x.dtype)


@reads("LpPool", since=2)
def lp_pool(
    graph: GraphBuilder,
    x: TensorValue,
    *,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Numbers = (),
    p: int = 2,
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    if p < 1:
        raise pu.FormatError(f"its p is {p}")
    window = Geometry.of(x, kernel_shape, strides, dilations, pads, auto_pad)
    return graph.apply(_norms, x, _layout(graph, x, window, bool(ceil_mode)), p)


def _spatial_axes(x: TensorValue) -> list[int]:
    return list(range(checked_axis(2, len(x.shape)), len(x.shape)))


@reads("GlobalAveragePool")
def global_average_pool(graph: GraphBuilder, x: TensorValue) -> Any:
    return graph.apply("mean.dim", x, _spatial_axes(x), True)


@reads("GlobalMaxPool")
def global_max_pool(graph: GraphBuilder, x: TensorValue) -> Any:
    return graph.apply("amax", x, _spatial_axes(x), True)


@defines("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    if p < 1:
        raise pu.FormatError(f"its p is {p}")
    total = reduce_over(x.shape, range(2, x.ndim), pu.sum, lambda i: pu.abs(widen(x[i])) ** p, True, "total")
    return to_dtype(pointwise(lambda value: value ** (1 / p), total), x.dtype)


@reads("MaxUnpool")
def max_unpool(
    graph: GraphBuilder,
    x: TensorValue,
    places: TensorValue,
    output_shape: TensorValue | None = None,
    *,
    kernel_shape: Numbers,
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    window = Geometry.of(x, kernel_shape, strides, (), pads, "NOTSET")
    axes = zip(shape_of(x)[2:], window.strides, window.kernel, window.margins)
    shape = [*shape_of(x)[:2], *[(n - 1) * stride + size - sum(margin) for n, stride, size, margin in axes]]
    if output_shape:
        shape = graph.sizes(output_shape)
        require_length(shape, len(x.shape), "output_shape")
    places = graph.shaped_as(places, shape_of(x), "its indices")
    flat = [graph.reshape(each, [math.prod(shape_of(x))]) for each in (places, x)]
    return graph.reshape(scatter_elements(graph, graph.apply("full", [math.prod(shape)], 0, x.dtype), *flat), shape)
