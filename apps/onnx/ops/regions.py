"""Operators that sample an image at places that data gives, and Col2Im, which puts patches back into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.patches import summed_patches
from ...nn.ops.products import matrix_product, with_bias
from ...nn.ops.resampling import interpolated
from ...nn.ops.views import reshape
from ...nn.ops.windows import Window
from ...nn.promotion import compute_type, convert, widen
from ...nn.sizes import Extent, larger, product, unflat_index
from ...nn.tensor import Index, Tensor, checked_indices, define, require, splat
from ..builder import GraphBuilder, shape_of
from ..sizes import Number, floor_div
from ..table import reads
from .axes import require_length, require_rank
from .windows import Geometry, Numbers

_ALLOWED_SAMPLES = 1 << 12  # in one bin of RoiAlign, however small the image is


def _edge_taps(position: pu.Expr, extent: Extent) -> list[tuple[pu.Expr, pu.Expr]]:
    """Linear interpolation in which the edge reaches one pixel further, and anything beyond that is 0."""
    inside = pu.clamp(position, 0, pu.cast(position.dtype, extent - 1))
    below, counts = pu.floor(inside), pu.cast(position.dtype, (position >= -1) & (position <= extent))
    taps = (0, 1 - (inside - below)), (1, inside - below)
    return [(pu.clamp(pu.cast(pu.i32, below) + n, 0, extent - 1), weight * counts) for n, weight in taps]


def _aligned(
    x: Tensor, rois: Tensor, images: Tensor, bins: Sequence[int], scale: float, ratio: int, shift: float, is_max: bool
) -> Tensor:
    shape = (rois.shape[0], x.shape[1], *bins)
    if rois.is_empty or x.is_empty:
        return splat(shape, 0, x.dtype)
    image = checked_indices(images, x.shape[0])

    def span(roi: Any, axis: int) -> tuple[pu.Expr, pu.Expr]:
        """Where a region starts, and how long it is. Its coordinates are given with x first."""
        start, end = (widen(rois[roi, corner + 1 - axis]) * scale - shift for corner in (0, 2))
        return start, end - start if shift else pu.maximum(end - start, 1)

    def samples_along(i: Index) -> pu.Expr:
        """`//` is exact, where a device's quotient might lie just above a whole number."""
        rounded_up = [-(-span(i[0], axis)[1] // bins[axis]) for axis in range(2)]
        return pu.clamp(pu.cast(pu.i32, pu.mux(i[1], rounded_up)), 0, 1 << 15)

    grid = splat((shape[0], 2), ratio, pu.i32) if ratio else define((shape[0], 2), samples_along, "grid")
    most = larger(product(2 * n // count + 2 for n, count in zip(x.shape[2:], bins)), _ALLOWED_SAMPLES)
    if not ratio:
        require(shape[:1], lambda i: grid[i[0], 0] * grid[i[0], 1] <= most, "A region is far larger than its image")

    def element(i: Index) -> pu.Expr:
        roi, channel, *position = i
        counts = [grid[roi, 0], grid[roi, 1]]
        k = pu.RVar("k", ratio * ratio) if ratio else pu.RVar("k", counts[0] * counts[1], max=most)
        taps = []
        for axis, sample in enumerate((k // counts[1], k % counts[1])):
            start, length = span(roi, axis)
            size = length / bins[axis]
            at = start + position[axis] * size + (convert(sample, size.dtype) + 0.5) * size / counts[axis]
            taps.append(_edge_taps(at, x.shape[2 + axis]))
        terms = [
            a * b * widen(x[image(images[roi]), channel, row, column]) for row, a in taps[0] for column, b in taps[1]
        ]
        return pu.max_over(pu.maximum(*terms), k) if is_max else pu.sum(sum(terms[1:], terms[0]), k)

    total = define(shape, element, "total")

    def finished(i: Index) -> pu.Expr:
        count = grid[i[0], 0] * grid[i[0], 1]
        return convert(pu.select(count > 0, total[i] if is_max else total[i] / count, 0), x.dtype)

    return define(shape, finished)


def _register_roi_align(since: int, default: Any) -> None:
    @reads("RoiAlign", since)
    def roi_align(
        graph: GraphBuilder,
        x: TensorValue,
        rois: TensorValue,
        images: TensorValue,
        *,
        coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = default,
        mode: Literal["avg", "max"] = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Any:
        require_rank(x.shape, [4], "its input")
        require_rank(images.shape, [1], "its batch indices")
        if min(output_height, output_width) < 1 or sampling_ratio < 0:
            raise pu.FormatError("its output's sizes must be positive, and its sampling ratio not negative")
        rois = graph.shaped_as(rois, [*shape_of(images), 4], "its regions")
        bins, shift = [output_height, output_width], 0.5 if coordinate_transformation_mode == "half_pixel" else 0.0
        return graph.apply(_aligned, x, rois, images, bins, spatial_scale, sampling_ratio, shift, mode == "max")


_register_roi_align(10, "output_half_pixel")
_register_roi_align(16, "half_pixel")


def _rounded_quotient(length: pu.Expr, count: int) -> pu.Expr:
    """The f32 nearest to `length / count`. It decides the edges of bins, and a device's own quotient is inexact."""
    whole = pu.cast(pu.u64, length)
    shift = pu.clz((whole << 24) // count) - 16  # leaves 24 significant bits
    rounded = ((whole << pu.cast(pu.u64, shift)) + count // 2) // count
    return pu.cast(pu.f32, rounded) * pu.bitcast(pu.f32, 127 - pu.cast(pu.i32, shift) << 23)


def _max_of_regions(x: Tensor, rois: Tensor, bins: Sequence[int], scale: float) -> Tensor:
    shape = (rois.shape[0], x.shape[1], *bins)
    if rois.is_empty or x.is_empty:
        return splat(shape, 0, x.dtype)
    images = define(shape[:1], lambda i: pu.cast(pu.i32, rois[i[0], 0]), "images")
    image = checked_indices(images, x.shape[0])

    def edges(axis: int, is_end: bool) -> Tensor:
        def element(i: Index) -> pu.Expr:
            scaled = [pu.clamp(widen(rois[i[0], corner - axis]) * scale, -(2.0**22), 2.0**22) for corner in (2, 4)]
            first, last = (pu.cast(pu.i32, each + pu.copysign(0.5, each)) for each in scaled)
            size = _rounded_quotient(pu.maximum(last - first + 1, 1), bins[axis])
            offset = pu.ceil((i[1] + 1) * size) if is_end else pu.floor(i[1] * size)
            return pu.clamp(first + pu.cast(pu.i32, offset), 0, x.shape[2 + axis])

        return define((shape[0], bins[axis]), element, "edges")

    starts, ends = ([edges(axis, is_end) for axis in range(2)] for is_end in (False, True))

    def lengths(i: Index) -> list[pu.Expr]:
        return [pu.maximum(ends[axis][i[0], i[2 + axis]] - starts[axis][i[0], i[2 + axis]], 0) for axis in range(2)]

    def element(i: Index) -> pu.Expr:
        axes = zip(("row", "column"), lengths(i), starts, i[2:], x.shape[2:])
        over = [pu.RVar(name, length, start[i[0], at], max=extent) for name, length, start, at, extent in axes]
        return pu.max_over(widen(x[(image(images[i[0]]), i[1], *over)]), over)

    highest = define(shape, element, "highest")
    return define(shape, lambda i: convert(pu.select(pu.minimum(*lengths(i)) > 0, highest[i], 0), x.dtype))


@reads("MaxRoiPool")
def max_roi_pool(
    graph: GraphBuilder, x: TensorValue, rois: TensorValue, *, pooled_shape: Numbers, spatial_scale: float = 1.0
) -> Any:
    require_rank(x.shape, [4], "its input")
    require_rank(rois.shape, [2], "its regions")
    require_length(pooled_shape, 2, "pooled_shape")
    if not all(0 < count < 1 << 16 for count in pooled_shape):
        raise pu.FormatError("its pooled sizes must be from 1 to 65,535")
    rois = graph.shaped_as(rois, [shape_of(rois)[0], 5], "its regions")
    return graph.apply(_max_of_regions, x, rois, pooled_shape, spatial_scale)


def _window_counts(extents: Sequence[Number], geometry: Geometry) -> list[Number]:
    axes = zip(extents, geometry.margins, geometry.reach, geometry.strides)
    return [floor_div(extent + before + after - reach, stride) + 1 for extent, (before, after), reach, stride in axes]


def _tap_or_zero(pixel: pu.Expr, weight: pu.Expr, extent: Extent) -> Any:
    return pu.clamp(pixel, 0, extent - 1), lambda value: pu.select((pixel >= 0) & (pixel < extent), weight * value, 0)


def _deformed(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    steps: Sequence[Sequence[int]],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """Samples a column for each output position, and multiplies those by the weights, as im2col does.

    `steps` has the stride, the dilation and the leading margin of each axis.
    """
    (batch, channels), (filters, _, *kernel), counts = x.shape[:2], weight.shape, offsets.shape[2:]
    rank, taps, working = len(kernel), product(kernel), compute_type(x.dtype)

    def sample(i: Index) -> pu.Expr:
        image, channel, tap, *position = i
        shared = channel // (channels // offset_groups) * taps + tap
        axes = []
        for axis, (at, k, (stride, dilation, margin)) in enumerate(zip(position, unflat_index(tap, kernel), steps)):
            moved = widen(offsets[(image, shared * rank + axis, *position)])
            place, extent = convert(at * stride + k * dilation - margin, working) + moved, x.shape[2 + axis]
            below, share = pu.cast(pu.i32, pu.clamp(pu.floor(place), -2, 2.0**30)), place - pu.floor(place)
            axes.append([_tap_or_zero(below, 1 - share, extent), _tap_or_zero(below + 1, share, extent)])
        value = interpolated(lambda at: widen(x[(image, channel, *at)]), axes)
        return convert(value if mask is None else value * widen(mask[(image, shared, *position)]), x.dtype)

    depth = channels // groups * taps
    columns = reshape(
        define((batch, channels, taps, *counts), sample, "columns"), (batch, groups, depth, product(counts))
    )
    total = reshape(
        matrix_product(reshape(weight, (groups, filters // groups, depth)), columns), (batch, filters, *counts)
    )
    return with_bias(total, None if bias is None else reshape(bias, (filters, *[1] * rank)), x.dtype)


@reads("DeformConv")
def deformable_convolution(
    graph: GraphBuilder,
    x: TensorValue,
    weight: TensorValue,
    offsets: TensorValue,
    bias: TensorValue | None = None,
    mask: TensorValue | None = None,
    *,
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    offset_group: int = 1,
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    weight = graph.with_fixed_axes(weight)
    geometry = Geometry.of(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    x, (filters, depth, *kernel) = graph.with_fixed_axes(x, [1]), weight.shape
    if min(group, offset_group) < 1 or x.shape[1] != depth * group or filters % group or x.shape[1] % offset_group:
        raise pu.ArgumentError(f"its weights {weight} and its groups don't suit an input of {x.shape[1]} channels")
    if kernel_shape and list(kernel_shape) != kernel:
        raise pu.FormatError(f"its kernel_shape is {list(kernel_shape)}, but its weights are {weight}")
    batch, counts, taps = shape_of(x)[0], _window_counts(shape_of(x)[2:], geometry), offset_group * math.prod(kernel)
    offsets = graph.shaped_as(offsets, [batch, taps * len(kernel), *counts], "its offsets")
    mask = mask and graph.shaped_as(mask, [batch, taps, *counts], "its mask")
    bias = bias and graph.shaped_as(bias, [filters], "its bias")
    steps = [*zip(geometry.strides, geometry.dilations, [before for before, _ in geometry.margins])]
    return graph.apply(_deformed, x, weight, offsets, bias, mask, steps, group, offset_group)


@reads("Col2Im")
def columns_to_image(
    graph: GraphBuilder,
    columns: TensorValue,
    image_shape: TensorValue,
    block_shape: TensorValue,
    *,
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    require_rank(columns.shape, [3], "its input")
    extents, kernel, columns = (
        graph.sizes(image_shape),
        graph.integers(block_shape),
        graph.with_fixed_axes(columns, [1]),
    )
    image = TensorValue(columns.name, columns.dtype, (1,) * (2 + len(extents)))
    geometry = Geometry.of(image, kernel, strides, dilations, pads, "NOTSET")
    counts, (batch, rows, _) = _window_counts(extents, geometry), shape_of(columns)
    if rows % math.prod(kernel) or not all(graph.facts.is_at_most(1, count) for count in counts):
        raise pu.ArgumentError(f"blocks of the shape {kernel} don't fit its image, or its {rows} rows")
    columns = graph.shaped_as(columns, [batch, rows, math.prod(counts)], "its input")
    window, margins = Window(kernel, geometry.strides, geometry.dilations), [before for before, _ in geometry.margins]
    return graph.apply(partial(summed_patches, window=window, margins=margins), columns, extents, counts)
