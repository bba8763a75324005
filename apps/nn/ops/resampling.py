"""Resizing and grid sampling in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pumice as pu

from ..promotion import compute_type, convert, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, exact_ratio, is_fixed, larger, same
from ..tensor import Index, Tensor, define
from .filtering import CUBIC, LINEAR, resize_by_tables

Scales = Sequence[float | None]
# The positions to read along one axis, each with a function that weighs the value there.
Taps = list[tuple[Any, Callable[[pu.Expr], pu.Expr]]]
_BILINEAR, _NEAREST, _BICUBIC = 0, 1, 2
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_SMALL_IMAGE = 128  # the greatest sum of a result's height and width


def interpolated(read: Callable[[Index], pu.Expr], axes: Sequence[Taps], chosen: Index = ()) -> pu.Expr:
    """The weighted sum over every combination of one tap from each axis."""
    if not axes:
        return read(chosen)
    first, *others = [weigh(interpolated(read, axes[1:], (*chosen, position))) for position, weigh in axes[0]]
    return sum(others, first)


def _ratio(a: Extent, b: Extent, dtype: pu.DType = pu.f32) -> pu.Expr:
    """a / b, correctly rounded. A device's own division isn't, and a nearest neighbour can turn on the last bit."""
    if is_fixed(a, b):
        return pu.cast(dtype, a / max(b, 1))
    if dtype is pu.f64:
        return pu.cast(dtype, a) / pu.cast(dtype, b)
    # Long division in two steps gives 32 fraction bits, or 60 for a ratio below 1, which is always more than f32
    # keeps. The last bit is set if anything remains, so that the conversion never mistakes the quotient for a tie.
    scaled, divisor, is_small = pu.cast(pu.i64, a) << 32, pu.cast(pu.i64, b), a < b
    more_bits = pu.cast(pu.i64, pu.select(is_small, 28, 0))
    rest = (scaled % divisor) << more_bits
    quotient = (scaled // divisor) << more_bits | rest // divisor | pu.cast(pu.i64, rest % divisor != 0)
    return pu.cast(dtype, quotient) * pu.select(is_small, 2.0**-60, 2.0**-32)


def _nearest(i: pu.Expr, extent: Extent, count: Extent, scale: float | None, offset: float) -> Any:
    """The input position that output `i` copies. `offset` is 0 for "nearest", and 0.5 for "nearest-exact".

    PyTorch computes it in f32. Where that comes to a plain division, we use integers, which the compiler can analyse.
    """
    if is_fixed(extent, count) and extent and count:
        step = np.float32(1 / scale if scale else extent / count)
        positions = np.arange(count)
        table = np.minimum(np.floor((positions + offset).astype(np.float32) * step), extent - 1)
        if count % extent == 0 and (table == positions // (count // extent)).all():
            return i if count == extent else i // (count // extent)
    if scale in (2, 4, 8):
        return pu.minimum(i // int(scale), extent - 1)
    source = (pu.cast(pu.f32, i) + offset) * (1 / scale if scale else _ratio(extent, count))
    return pu.clamp(pu.cast(pu.i32, source), 0, extent - 1)


def _nearest_in_image(i: pu.Expr, extent: Extent, count: Extent, scale: float | None, is_small: Any) -> Any:
    """PyTorch has a kernel for small images, which disregards the factor along an axis that it keeps or doubles.

    For example, 3 rows scaled by 1.25 are still 3 rows. That kernel gives rows 0, 1 and 2, and the other 0, 0 and 1.
    """
    disregards = is_small & ((count == extent) | (count == 2 * extent))
    if is_fixed(disregards):
        return _nearest(i, extent, count, None if disregards else scale, 0.0)
    scaled = _nearest(i, extent, count, scale, 0.0)
    if scale is None or (is_fixed(extent, count) and count not in (extent, 2 * extent)) or scale % 1 == 0:
        return scaled
    return pu.select(disregards, pu.minimum(pu.select(count == extent, i, i // 2), extent - 1), scaled)


def _resize_nearest(x: Tensor, counts: Sequence[Extent], scales: Scales, offset: float) -> Tensor:
    if len(counts) == 2 and not offset:
        nearest = partial(_nearest_in_image, is_small=sum(counts) <= _SMALL_IMAGE)
    else:
        nearest = partial(_nearest, offset=offset)

    def element(i: Index) -> pu.Expr:
        return x[(*i[:2], *map(nearest, i[2:], x.shape[2:], counts, scales))]

    return define((*x.shape[:2], *counts), element)


def _source_position(
    i: pu.Expr, extent: Extent, count: Extent, scale: float | None, corners: bool, dtype: pu.DType
) -> pu.Expr:
    if corners:
        return pu.cast(dtype, i) * _ratio(extent - 1, larger(count - 1, 1), dtype)
    return (pu.cast(dtype, i) + 0.5) * (1 / scale if scale else _ratio(extent, count, dtype)) - 0.5


def _linear_taps(
    i: pu.Expr, extent: Extent, count: Extent, scale: float | None, corners: bool, dtype: pu.DType
) -> Taps:
    if same(extent, count):
        return [(i, lambda value: value)]
    source = pu.maximum(_source_position(i, extent, count, scale, corners, dtype), 0)
    reach: Any = 1
    if not is_fixed(extent, count):
        # An axis that keeps its length is copied, whatever the factor, and a NaN in it doesn't spread.
        source, reach = pu.select(extent == count, i, source), pu.select(extent == count, 0, 1)
    low = pu.clamp(pu.cast(pu.i32, source), 0, extent - 1)
    high, weight = pu.minimum(low + reach, extent - 1), pu.clamp(source - low, 0, 1)
    return [(low, lambda value: value * (1 - weight)), (high, lambda value: value * weight)]


def _resize_linear(x: Tensor, counts: Sequence[Extent], scales: Scales, align_corners: bool) -> Tensor:
    if x.dtype is pu.u8 and len(counts) == 2:
        return resize_by_tables(x, counts, scales, align_corners, LINEAR, antialias=False)
    if not x.dtype.is_float:
        raise pu.UnsupportedError("linear resizing needs a float type")

    def element(i: Index) -> pu.Expr:
        axes = zip(i[2:], x.shape[2:], counts, scales)
        taps = [_linear_taps(*axis, align_corners, compute_type(x.dtype)) for axis in axes]
        return convert(interpolated(lambda at: widen(x[(*i[:2], *at)]), taps), x.dtype)

    return define((*x.shape[:2], *counts), element)


def _cubic_weight(distance: pu.Expr) -> pu.Expr:
    """Keys' kernel with a slope of -3/4, up to a distance of 2."""
    d = pu.abs(distance)
    return pu.select(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)


def _cubic_sum(positions: Sequence[pu.Expr], read: Callable[[list[pu.Expr]], pu.Expr]) -> pu.Expr:
    """Bicubic interpolation over the four whole positions around each of `positions`. `read` gets them as floats."""
    taps = [pu.RVar(f"k{axis}", 4, start=-1) for axis in range(len(positions))]
    wholes = [pu.floor(position) + tap for position, tap in zip(positions, taps)]
    return pu.sum(math.prod([_cubic_weight(w - p) for w, p in zip(wholes, positions)], start=read(wholes)), taps)


def _resize_cubic(x: Tensor, counts: Sequence[Extent], scales: Scales, align_corners: bool) -> Tensor:
    if not x.dtype.is_float:
        return resize_by_tables(x, counts, scales, align_corners, CUBIC, antialias=False)
    dtype = compute_type(x.dtype)

    def total(i: Index) -> pu.Expr:
        def read(at: list[pu.Expr]) -> pu.Expr:
            return widen(x[(*i[:2], *[pu.clamp(pu.cast(pu.i32, p), 0, n - 1) for p, n in zip(at, x.shape[2:])])])

        axes = zip(i[2:], x.shape[2:], counts, scales)
        return _cubic_sum([_source_position(*axis, align_corners, dtype) for axis in axes], read)

    return to_dtype(define((*x.shape[:2], *counts), total, "total"), x.dtype)


def _scaled_extent(extent: Extent, scale: float) -> Extent:
    if is_fixed(extent):
        return int(extent * scale)
    if (ratio := exact_ratio(scale)) is None:
        raise pu.UnsupportedError(f"a dynamic axis can't be scaled by {scale}; give the size instead")
    numerator, denominator = ratio
    return extent * numerator // denominator


def _register_resize(name: str, resize: Callable[[Tensor, Sequence[Extent], Scales, bool], Tensor]) -> None:
    @operator(name)
    def upsample(
        x: Tensor,
        output_size: Sequence[Extent] | None,
        align_corners: bool = False,
        scale_factors: Sequence[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        named = [scales] if x.ndim == 3 else [scales_d, scales_h, scales_w][5 - x.ndim :]
        counts = output_size or [*map(_scaled_extent, x.shape[2:], scale_factors or ())]
        return resize(x, counts, scale_factors or named, align_corners)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register_resize(f"upsample_{_linear}{_rank}d", _resize_linear)
    _register_resize(f"upsample_nearest{_rank}d", lambda x, counts, scales, _: _resize_nearest(x, counts, scales, 0.0))
    _register_resize(f"_upsample_nearest_exact{_rank}d", lambda x, n, scales, _: _resize_nearest(x, n, scales, 0.5))
_register_resize("_upsample_bilinear2d_aa", partial(resize_by_tables, radius=LINEAR, antialias=True))
_register_resize("_upsample_bicubic2d_aa", partial(resize_by_tables, radius=CUBIC, antialias=True))
_register_resize("upsample_bicubic2d", _resize_cubic)


def _grid_span(extent: Extent, dtype: pu.DType, align_corners: bool) -> tuple[pu.Expr, float]:
    """How many pixels the coordinates from -1 to 1 cover, and where they start."""
    return (convert(extent, dtype) - 1, 0.0) if align_corners else (convert(extent, dtype), -0.5)


def _in_pixels(coordinate: pu.Expr, extent: Extent, align_corners: bool) -> pu.Expr:
    span, start = _grid_span(extent, coordinate.dtype, align_corners)
    return (coordinate + 1) * (span * 0.5) + start


def _padded(position: pu.Expr, extent: Extent, padding_mode: int, align_corners: bool) -> pu.Expr:
    """Brings a position back inside the image, in the way that the padding mode says."""
    span, start = _grid_span(extent, position.dtype, align_corners)
    if padding_mode == _REFLECTION:
        phase = pu.fmod(pu.abs(position - start), 2 * span)
        position = pu.select(span > 0, pu.minimum(phase, 2 * span - phase) + start, 0)
    return position if padding_mode == _ZEROS else pu.clamp(position, 0, convert(extent, position.dtype) - 1)


def _grid_taps(position: pu.Expr, extent: Extent, mode: int) -> Taps:
    def tap(whole: pu.Expr, weight: pu.Expr | None) -> tuple[Any, Callable[[pu.Expr], pu.Expr]]:
        inside = (whole >= 0) & (whole < extent)
        safe = pu.clamp(pu.cast(pu.i32, whole), 0, extent - 1)
        return (
            safe,
            lambda value: pu.select(inside, value, 0) if weight is None else pu.select(inside, value, 0) * weight,
        )

    if mode == _NEAREST:
        return [tap(pu.rint(position), None)]
    low = pu.floor(position)
    return [tap(low, 1 - (position - low)), tap(low + 1, position - low)]


@operator("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    if interpolation_mode not in (_BILINEAR, _NEAREST, _BICUBIC):
        raise pu.UnsupportedError(f"there is no interpolation mode {interpolation_mode}")

    def sample(i: Index, positions: Sequence[pu.Expr], mode: int) -> pu.Expr:
        taps = [_grid_taps(_padded(p, n, padding_mode, align_corners), n, mode) for p, n in zip(positions, x.shape[2:])]
        return interpolated(lambda at: widen(x[(*i[:2], *at)]), taps)

    def element(i: Index) -> pu.Expr:
        # The grid lists x first, and the image's axes end with x.
        coordinates = [widen(grid[(i[0], *i[2:], axis)]) for axis in reversed(range(x.ndim - 2))]
        positions = [_in_pixels(c, n, align_corners) for c, n in zip(coordinates, x.shape[2:])]
        if interpolation_mode == _BICUBIC:
            return convert(_cubic_sum(positions, lambda wholes: sample(i, wholes, _NEAREST)), x.dtype)
        return convert(sample(i, positions, interpolation_mode), x.dtype)

    return define((*x.shape[:2], *grid.shape[1:-1]), element)
