"""Constants, ranges and random tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import pumice as pu
from onnx import TensorProto

from ...nn.importer.graph import TensorValue
from ...nn.ops.normalization import softmax
from ...nn.ops.random_numbers import multinomial, rand, randn
from ...nn.promotion import compute_type, convert, map_elements, pointwise, to_dtype
from ...nn.scope import current_scope, within
from ...nn.sizes import Extent
from ...nn.tensor import Tensor, define
from ..builder import DataDependence, GraphBuilder, shape_of, type_of
from ..sizes import Number, larger
from ..table import defines, reads
from ..tensors import element_type
from .axes import require_rank
from .elementwise import binary
from .shapes import sizes_of_shape


@reads("Constant")
def constant(
    graph: GraphBuilder,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Any:
    for numbers, dtype in (value_float, pu.f32), (value_floats, pu.f32), (value_int, pu.i64), (value_ints, pu.i64):
        if numbers is not None:
            return graph.constant(numbers, dtype)
    if value is None and sparse_value is None:
        raise pu.FormatError("it has no value")
    return value or sparse_value


@reads("ConstantOfShape")
def constant_of_shape(graph: GraphBuilder, shape: TensorValue, *, value: Any = None) -> Any:
    filling = graph.constant(0, pu.f32) if value is None else value
    if not isinstance(filling, TensorValue):
        raise pu.UnsupportedError("its value has 4 bits")
    return graph.apply("expand", graph.reshape(filling, []), sizes_of_shape(graph, shape))


@defines("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x.shape, [2], "its input")
    result = x.dtype if dtype is None else element_type(dtype)
    return define(x.shape, lambda i: convert(i[1] - i[0] == k, result))


def rounded_quotient(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    """`a / b`, rounded as a CPU rounds it. A device's own division isn't, and a tie or a count can turn on that.

    One step of Newton's method mends it. The remainder is exact, because each product has halves of 12 bits.
    """
    if a.dtype is not pu.f32:
        return a / b

    def halves(x: pu.Expr) -> tuple[pu.Expr, pu.Expr]:
        high = pu.bitcast(pu.f32, pu.bitcast(pu.u32, x) & 0xFFFFF000)
        return high, x - high

    first = a / b
    (q_high, q_low), (b_high, b_low) = halves(first), halves(b)
    better = first + (a - q_high * b_high - q_high * b_low - q_low * b_high - q_low * b_low) / b
    return pu.select(pu.isfinite(better), better, first)


def _float_count(span: Tensor, delta: Tensor) -> Tensor:
    return map_elements(lambda a, b: pu.cast(pu.i64, pu.ceil(rounded_quotient(a, b))), span, delta)


def _counted(start: Tensor, delta: Tensor, count: Extent) -> Tensor:
    working = compute_type(start.dtype)
    first, step = convert(start[()], working), convert(delta[()], working)
    return define([count], lambda i: convert(first + convert(i[0], working) * step, start.dtype))


@reads("Range")
def range_(
    graph: GraphBuilder, start: TensorValue, limit: TensorValue, delta: TensorValue, *, stash_type: int = 1
) -> Any:
    """Floats of 16 bits are always counted in f32, which is at least as exact as any `stash_type` asks for."""
    start, limit, delta = (graph.reshape(each, []) for each in (start, limit, delta))
    working = compute_type(type_of(start)) if start.dtype.is_float else pu.i64
    first, last, step = (graph.cast(each, working) for each in (start, limit, delta))
    if working.is_float:
        span = binary(graph, "sub.Tensor", last, first)
        count = graph.cast(graph.apply("ceil", binary(graph, "div.Tensor", span, step, None)), pu.i64)
        if graph.followed_sizes(count) is None:
            count = graph.apply(_float_count, span, step)
    else:
        count = graph.apply("neg", binary(graph, "div.Tensor", binary(graph, "sub.Tensor", first, last), step, "floor"))
    length = larger(graph.size(count), 0)
    if not working.is_float and start.array is not None and delta.array is not None:
        begin, stride = int(start.array), int(delta.array)  # The values can then be index arithmetic.
        return graph.apply("arange.start_step", begin, begin + length * stride, stride or 1, type_of(start))
    return graph.apply(_counted, start, delta, length)


def _drawn(
    seed: Tensor,
    stream: int,
    draw: Callable[..., Tensor],
    shape: Sequence[Extent],
    dtype: pu.DType,
    scale: float,
    shift: float,
) -> Tensor:
    with within(replace(current_scope(), new_stream=lambda: (seed[()], stream))):
        return pointwise(lambda v: v * scale + shift, draw(shape, dtype))


def _random(
    graph: GraphBuilder, draw: Any, shape: Sequence[Number], dtype: pu.DType, scale: float, shift: float
) -> Any:
    if graph.is_in_subgraph:
        raise DataDependence("it draws random numbers inside a branch or a loop")
    if not dtype.is_float or dtype is pu.f64:
        raise pu.UnsupportedError(f"it can't draw random numbers of the type {dtype}")
    return graph.apply(_drawn, graph.seed, next(graph.streams), draw, shape, dtype, scale, shift)


# These refuse the attribute `seed`, because a model that sets it expects another runtime's numbers.
@reads("RandomNormal")
def random_normal(
    graph: GraphBuilder, *, shape: Sequence[int], dtype: int = TensorProto.FLOAT, mean: float = 0.0, scale: float = 1.0
) -> Any:
    return _random(graph, randn, shape, element_type(dtype), scale, mean)


@reads("RandomNormalLike")
def random_normal_like(
    graph: GraphBuilder, x: TensorValue, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0
) -> Any:
    return _random(graph, randn, shape_of(x), element_type(dtype) if dtype else type_of(x), scale, mean)


@reads("RandomUniform")
def random_uniform(
    graph: GraphBuilder, *, shape: Sequence[int], dtype: int = TensorProto.FLOAT, low: float = 0.0, high: float = 1.0
) -> Any:
    return _random(graph, rand, shape, element_type(dtype), high - low, low)


@reads("RandomUniformLike")
def random_uniform_like(
    graph: GraphBuilder, x: TensorValue, *, dtype: int = 0, low: float = 0.0, high: float = 1.0
) -> Any:
    return _random(graph, rand, shape_of(x), element_type(dtype) if dtype else type_of(x), high - low, low)


@reads("Bernoulli")
def bernoulli(graph: GraphBuilder, chances: TensorValue, *, dtype: int = 0) -> TensorValue:
    """The standard's function has its comparison the wrong way round."""
    hits = binary(graph, "lt.Tensor", random_uniform_like(graph, chances), chances)
    return graph.cast(hits, element_type(dtype) if dtype else type_of(chances))


def _categories(seed: Tensor, stream: int, logits: Tensor, count: int) -> Tensor:
    with within(replace(current_scope(), new_stream=lambda: (seed[()], stream))):
        return multinomial(softmax(to_dtype(logits, pu.f32), -1), count, replacement=True)


@reads("Multinomial")
def draw_categories(
    graph: GraphBuilder, logits: TensorValue, *, dtype: Literal[6, 7] = 6, sample_size: int = 1
) -> TensorValue:
    """The types 6 and 7 are int32 and int64."""
    require_rank(logits.shape, [2], "its input")
    if graph.is_in_subgraph:
        raise DataDependence("it draws random numbers inside a branch or a loop")
    drawn = graph.apply(_categories, graph.seed, next(graph.streams), logits, sample_size)
    return graph.cast(drawn, element_type(dtype))
