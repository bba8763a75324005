"""Softmax and the norms."""

from __future__ import annotations

from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.joining import padded
from ...nn.ops.reductions import argmax, moments, reduce_over
from ...nn.promotion import convert, map_elements, to_dtype, widen
from ...nn.sizes import replaced
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of, type_of
from ..table import Flag, defines, reads
from .axes import checked_axis
from .elementwise import binary
from .shapes import flatten

# Statistics are computed in f32, or in f64 for a tensor of that type.
StashType = Literal[1]


def _hardmax(x: Tensor, axis: int) -> Tensor:
    first = argmax(x, axis)
    return define(x.shape, lambda i: convert(first[replaced(i, axis)] == i[axis], x.dtype))


def _register_softmax(op_type: str, definition: Any) -> None:
    @reads(op_type, since=13)
    def along_axis(graph: GraphBuilder, x: TensorValue, *, axis: int = -1) -> Any:
        return graph.apply(definition, x, checked_axis(axis, len(x.shape)))

    @reads(op_type)
    def from_axis_on(graph: GraphBuilder, x: TensorValue, *, axis: int = 1) -> Any:
        if checked_axis(axis, len(x.shape)) == len(x.shape) - 1:
            return along_axis(graph, x)
        return graph.reshape(along_axis(graph, flatten(graph, x, axis=axis)), shape_of(x))


_register_softmax("Softmax", "softmax.int")
_register_softmax("LogSoftmax", "log_softmax.int")
_register_softmax("Hardmax", _hardmax)


def _per_channel(graph: GraphBuilder, x: TensorValue, *parameters: TensorValue) -> list[TensorValue]:
    channels = shape_of(x)[checked_axis(1, len(x.shape))]
    for each in parameters:
        graph.shaped_as(each, [channels], "a parameter")
    return list(parameters)


def _updated_statistics(x: Tensor, mean: Tensor, variance: Tensor, momentum: float) -> list[Tensor]:
    current = moments(x, [axis for axis in range(x.ndim) if axis != 1])

    def blended(old: pu.Expr, new: pu.Expr) -> pu.Expr:
        return convert(widen(old) * momentum + new * (1 - momentum), old.dtype)

    return [map_elements(blended, old, new) for old, new in zip((mean, variance), current)]


@reads("BatchNormalization", since=7)
def batch_norm(
    graph: GraphBuilder,
    x: TensorValue,
    *parameters: TensorValue,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Flag = 0,
) -> Any:
    scale, bias, mean, variance = _per_channel(graph, x, *parameters)
    if not training_mode:
        return graph.apply("batch_norm", x, scale, bias, mean, variance, eps=epsilon)
    result = graph.apply("batch_norm", x, scale, bias, None, None, True, eps=epsilon)
    return result, *graph.apply(_updated_statistics, x, mean, variance, momentum)


@reads("InstanceNormalization")
def instance_norm(
    graph: GraphBuilder, x: TensorValue, scale: TensorValue, bias: TensorValue, *, epsilon: float = 1e-5
) -> Any:
    return graph.apply("instance_norm", x, *_per_channel(graph, x, scale, bias), None, None, True, 0.0, epsilon)


@reads("GroupNormalization", since=21)
def group_norm(
    graph: GraphBuilder,
    x: TensorValue,
    *parameters: TensorValue,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Any:
    scale, bias = _per_channel(graph, x, *parameters)
    x = graph.with_fixed_axes(x, [1])
    if num_groups < 1 or x.shape[1] % num_groups:
        raise pu.ArgumentError(f"{x.shape[1]} channels don't divide into {num_groups} groups")
    return graph.apply("group_norm", x, num_groups, scale, bias, epsilon)


def _normalized(graph: GraphBuilder, name: str, x: TensorValue, axis: int, epsilon: float, *parameters: Any) -> Any:
    """The norm of this name, with its scale and any bias. They needn't have the shape of the normalised axes."""
    shape = shape_of(x)[checked_axis(axis, len(x.shape)) :]
    if all(each is None or shape_of(each) == shape for each in parameters):
        return graph.apply(name, x, shape, *parameters, eps=epsilon)
    result = graph.apply(name, x, shape, eps=epsilon)
    for step, each in zip(("mul.Tensor", "add.Tensor"), parameters):
        result = binary(graph, step, result, graph.aligned_to(each, shape_of(x))) if each else result
    return result


def _statistics(x: Tensor, axis: int, epsilon: float) -> list[Tensor]:
    mean, variance = moments(x, range(axis, x.ndim), keepdim=True)
    return [to_dtype(mean, pu.f32), map_elements(lambda v: convert(pu.rsqrt(v + epsilon), pu.f32), variance)]


@reads("LayerNormalization")
def layer_norm(
    graph: GraphBuilder,
    x: TensorValue,
    scale: TensorValue,
    bias: TensorValue | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Any:
    result = _normalized(graph, "layer_norm", x, axis, epsilon, scale, bias)
    if not any(graph.wanted_outputs[1:]):
        return result
    return result, *graph.apply(_statistics, x, checked_axis(axis, len(x.shape)), epsilon)


@reads("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(
    graph: GraphBuilder,
    x: TensorValue,
    scale: TensorValue,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Any:
    return graph.cast(_normalized(graph, "rms_norm", x, axis, epsilon, scale), type_of(scale))


@defines("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    along = checked_axis(axis, x.ndim)
    total = reduce_over(x.shape, [along], pu.sum, lambda i: pu.abs(widen(x[i])) ** p, True, "total")
    norm = total if p == 1 else map_elements(pu.sqrt, total, role="norm")
    return map_elements(lambda v, length: convert(pu.select(length == 0, 0, widen(v) / length), x.dtype), x, norm)


@defines("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size < 1 or x.ndim < 2:
        raise pu.ArgumentError("it needs a positive size, and an input that has channels")
    source, k = padded(x, [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]), pu.RVar("k", size)

    def squares(i: Index) -> pu.Expr:
        return pu.sum(widen(source[replaced(i, 1, i[1] + k)]) ** 2, k)

    total = define(x.shape, squares, "squares")
    return map_elements(lambda v, near: convert(widen(v) / (bias + alpha / size * near) ** beta, x.dtype), x, total)
