"""Resizing and sampling.

Every mode of `Resize` reads output `i` at the position `(slope * i + offset) / divisor`, for three integers. So the
positions are computed exactly, and a nearest neighbour never turns on how a device rounds. Axes are resized in turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any, Literal

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]

from ...nn.importer.graph import TensorValue
from ...nn.promotion import compute_type, convert, float_type, map_elements
from ...nn.sizes import Extent, replaced, same
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of, type_of
from ..sizes import Number, floor_div, larger, normal
from ..table import Flag, reads
from .axes import checked_axes, require_length, require_rank

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_LARGEST_DENOMINATOR = 1 << 20
_LONGEST_TESTED = 1 << 22


def _fraction(number: float) -> Fraction:
    """The simplest fraction that an f32 stands for, such as 1/3 for 0.33333334."""
    if not math.isfinite(number):
        raise pu.ArgumentError(f"a scale or a bound is {number}")
    tried = [Fraction(number).limit_denominator(1 << bits) for bits in range(0, _LARGEST_DENOMINATOR.bit_length(), 2)]
    return next((each for each in tried if np.float32(each) == np.float32(number)), tried[-1])


@cache
def _exact_up_to(scale: float) -> int:
    """Up to this size, multiplying by the scale's fraction gives what ONNX Runtime's product of f32s does."""
    sizes, ratio = np.arange(_LONGEST_TESTED), _fraction(scale)
    differs = (sizes.astype(np.float32) * np.float32(scale)).astype(
        np.int64
    ) != sizes * ratio.numerator // ratio.denominator
    return int(differs.argmax()) - 1 if differs.any() else _LONGEST_TESTED - 1


def _scaled_size(graph: GraphBuilder, extent: Number, scale: float) -> Number:
    ratio = _fraction(scale)
    if isinstance(extent, int) or not (ratio == scale or graph.facts.is_at_most(extent, _exact_up_to(scale))):
        return int(np.float32(graph.facts.fixed(extent)) * np.float32(scale))
    return floor_div(extent * ratio.numerator, ratio.denominator)


def _line(
    graph: GraphBuilder, how: str, n: Number, count: Number, scale: Any, bounds: Sequence[Fraction]
) -> list[Number]:
    """The slope, offset and divisor for an axis of size `n` that becomes `count`."""
    p, q = scale
    match how:
        case "asymmetric":
            terms = [q, 0, p]
        case "tf_half_pixel_for_nn":
            terms = [2 * q, q, 2 * p]
        case "half_pixel_symmetric":
            terms = [2 * q, q - p + n * p - count * q, 2 * p]
        case "align_corners":
            terms = [n - 1, 0, larger(count - 1, 1)]
        case "tf_crop_and_resize":
            unit = math.lcm(*[each.denominator for each in bounds])
            start, end = (int(each * unit) * (n - 1) for each in bounds)
            is_single = graph.facts.is_equal(count, 1)
            terms = [0, start + end, 2 * unit] if is_single else [end - start, start * (count - 1), unit * (count - 1)]
        case "pytorch_half_pixel" if graph.facts.is_equal(count, 1):
            terms = [0, 0, 1]
        case _:
            terms = [2 * q, q - p, 2 * p]
    common = math.gcd(*terms) if all(isinstance(normal(each), int) for each in terms) else 1
    return [floor_div(each, common) for each in terms]


def _numerator(i: pu.Expr, line: Sequence[Extent], is_wide: bool) -> tuple[Any, Any]:
    """The position of output `i`, as a numerator and a divisor."""
    slope, offset, divisor = line
    if is_wide:
        return pu.cast(pu.i64, i) * slope + offset, divisor
    scaled = i if same(slope, 1) else i * slope
    return scaled if same(offset, 0) else scaled + offset, divisor


def _nearest(x: Tensor, axis: int, count: Extent, line: Sequence[Extent], is_wide: bool, rounding: str) -> Tensor:
    def element(i: Index) -> pu.Expr:
        top, divisor = _numerator(i[axis], line, is_wide)
        lift = {"ceil": divisor - 1, "round_prefer_ceil": divisor // 2, "round_prefer_floor": (divisor - 1) // 2}
        place = pu.cast(pu.i32, (top + lift[rounding] if rounding in lift else top) // divisor)
        return x[replaced(i, axis, pu.clamp(place, 0, x.shape[axis] - 1))]

    return define(replaced(x.shape, axis, count), element, f"axis{axis}")


def _weight(distance: pu.Expr, cubic_slope: float | None) -> pu.Expr:
    """A tent, or Keys' cubic with this slope at distance 1."""
    d, a = pu.abs(distance), cubic_slope
    if a is None:
        return pu.maximum(1 - d, 0)
    return pu.select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, pu.select(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _filtered(
    x: Tensor,
    axis: int,
    count: Extent,
    line: Sequence[Extent],
    is_wide: bool,
    cubic_slope: float | None,
    narrowing: float,
    excludes_outside: bool,
) -> Tensor:
    """`narrowing` is below 1 for antialiasing, and makes the filter that much wider."""
    extent, radius = x.shape[axis], math.ceil((1 if cubic_slope is None else 2) / narrowing)

    def element(i: Index) -> pu.Expr:
        top, divisor = _numerator(i[axis], line, is_wide)
        below, fraction = pu.cast(pu.i32, top // divisor), convert(top % divisor, x.dtype) / convert(divisor, x.dtype)

        def weight(k: Any) -> pu.Expr:
            found = _weight((k - fraction) * narrowing, cubic_slope)
            return pu.select((below + k >= 0) & (below + k < extent), found, 0) if excludes_outside else found

        def total(term: Any) -> Any:
            if radius == 1:
                return term(0) + term(1)
            k = pu.RVar("k", 2 * radius, start=1 - radius)
            return pu.sum(term(k), k)

        result: pu.Expr = total(lambda k: weight(k) * x[replaced(i, axis, pu.clamp(below + k, 0, extent - 1))])
        return result / total(weight) if excludes_outside or narrowing < 1 else result

    return define(replaced(x.shape, axis, count), element, f"axis{axis}")


def _extrapolated(x: Tensor, lines: Sequence[Sequence[Any]], value: float) -> Tensor:
    def element(i: Index) -> pu.Expr:
        result = x[i]
        for axis, extent, line in lines:
            top, divisor = _numerator(i[axis], line, True)
            is_inside = (top >= 0) & (top <= pu.cast(pu.i64, extent - 1) * divisor)
            result = pu.select(is_inside, result, convert(value, x.dtype))
        return result

    return define(x.shape, element)


def _rounded_to(x: Tensor, dtype: pu.DType) -> Tensor:
    return map_elements(lambda v: convert(v, dtype) if dtype.is_float else pu.saturating_cast(dtype, pu.rint(v)), x)


def _targets(
    graph: GraphBuilder, extents: list[Number], scales: TensorValue | None, sizes: TensorValue | None, policy: str
) -> list[tuple[Number, Any]]:
    """For each axis, its new size, and its scale as a numerator and a denominator."""
    scales, sizes = (None if each is None or each.shape == (0,) else each for each in (scales, sizes))
    if scales and not sizes:
        factors = graph.numbers(scales)
        require_length(factors, len(extents), "scales")
        if not all(_fraction(each) > 0 for each in factors):
            raise pu.ArgumentError(f"its scales {factors} must be positive")
        return [(_scaled_size(graph, n, s), _fraction(s).as_integer_ratio()) for n, s in zip(extents, factors)]
    if scales or not sizes:
        raise pu.FormatError("it needs either scales or sizes")
    counts = graph.sizes(sizes)
    require_length(counts, len(extents), "sizes")
    if any(graph.facts.is_at_most(each, 0) for each in (*counts, *extents)):
        raise pu.ArgumentError("the sizes that it resizes from and to must be positive")
    if policy == "stretch":
        return [(m, sympy.fraction(sympy.cancel(sympy.sympify(m) / n))) for m, n in zip(counts, extents)]
    fixed = [*map(graph.facts.fixed, extents)]
    ratio = (min if policy == "not_larger" else max)(map(Fraction, map(graph.facts.fixed, counts), fixed))
    return [(int(n * ratio + Fraction(1, 2)), ratio.as_integer_ratio()) for n in fixed]


@reads("Resize", since=11)
def resize(
    graph: GraphBuilder,
    x: TensorValue,
    roi: TensorValue | None = None,
    scales: TensorValue | None = None,
    sizes: TensorValue | None = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Any:
    facts, dtype, how = graph.facts, type_of(x), coordinate_transformation_mode
    named = checked_axes(axes or range(len(x.shape)), len(x.shape))
    extents = [shape_of(x)[axis] for axis in named]
    corners = [Fraction(0)] * len(named) + [Fraction(1)] * len(named)
    if how == "tf_crop_and_resize" and roi:
        corners = [*map(_fraction, graph.numbers(roi))]
        require_length(corners, 2 * len(named), "roi")
    result, lines = x if mode == "nearest" else graph.cast(x, compute_type(float_type(dtype))), []
    for n, (count, scale) in enumerate(_targets(graph, extents, scales, sizes, keep_aspect_ratio_policy)):
        axis, extent, bounds = named[n], extents[n], corners[n :: len(named)]
        if scale[0] == scale[1] and bounds == [0, 1]:
            continue
        line = _line(graph, how, extent, count, [*map(normal, scale)], bounds)
        largest = larger(line[0], -line[0]) * count + larger(line[1], -line[1]) + line[2]
        is_wide = not facts.is_at_most(largest, pu.i32.max)
        lines.append((axis, extent, line))
        if mode == "nearest":
            result = graph.apply(_nearest, result, axis, count, line, is_wide, nearest_mode)
        else:
            narrowing = min(facts.fixed(normal(scale[0])) / facts.fixed(normal(scale[1])), 1.0) if antialias else 1.0
            slope = cubic_coeff_a if mode == "cubic" else None
            result = graph.apply(_filtered, result, axis, count, line, is_wide, slope, narrowing, bool(exclude_outside))
    if how == "tf_crop_and_resize":
        result = graph.apply(_extrapolated, result, lines, extrapolation_value)
    return result if result.dtype is dtype else graph.apply(_rounded_to, result, dtype)


@reads("Resize", since=10)
@reads("Upsample", since=9)
def upsample(
    graph: GraphBuilder, x: TensorValue, scales: TensorValue, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Any:
    if mode == "nearest" and min(graph.numbers(scales), default=1) < 1:
        raise pu.UnsupportedError("before opset 11, the standard doesn't say which neighbour is nearest when shrinking")
    return resize(graph, x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")


@reads("GridSample")
def grid_sample(
    graph: GraphBuilder,
    x: TensorValue,
    grid: TensorValue,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Any:
    require_rank(x.shape, [3, 4, 5], "its input")
    require_rank(grid.shape, [len(x.shape)], "its grid")
    if not x.dtype.is_float and mode != "nearest":
        raise pu.UnsupportedError("it can interpolate only floats")
    grid = graph.shaped_as(grid, [shape_of(x)[0], *shape_of(grid)[1:-1], len(x.shape) - 2], "its grid")
    interpolation = ["linear", "nearest", "cubic"].index(mode.removeprefix("bi"))
    padding = ["zeros", "border", "reflection"].index(padding_mode)
    return graph.apply("grid_sampler", x, grid, interpolation, padding, bool(align_corners))
