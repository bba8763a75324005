"""Gathers, scatters, and operators whose result is as long as the data says."""

from __future__ import annotations

import math
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.indexing import gather, index
from ...nn.ops.scattering import scatter, scattered
from ...nn.promotion import convert, map_elements
from ...nn.registry import operator
from ...nn.sizes import Extent, fixed, replaced
from ...nn.tensor import Index, Tensor, checked_indices, define, index_vars, reduction_vars, require
from ..builder import GraphBuilder, shape_of
from ..table import Flag, defines, reads
from .axes import checked_axis, require_rank
from .shapes import run_of

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("onnx::take")
def _take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return index(x, [*[None] * axis, indices])


def _require_indices(indices: TensorValue | Tensor) -> None:
    if indices.dtype not in (pu.i32, pu.i64):
        raise pu.FormatError(f"its indices are {indices}, but must be int32 or int64")


@reads("Gather")
def take(graph: GraphBuilder, x: TensorValue, indices: TensorValue, *, axis: int = 0) -> Any:
    _require_indices(indices)
    axis = checked_axis(axis, len(x.shape))
    if not indices.shape and (known := graph.followed_sizes(indices)):
        extent = shape_of(x)[axis]
        place = known[0] if graph.facts.is_at_most(0, known[0]) else known[0] + extent
        if not graph.facts.is_at_most(0, place) or graph.facts.is_at_most(extent, place):
            hint = graph.facts.hint
            raise pu.ArgumentError(f"the index {hint(known[0])} is out of range for an axis of size {hint(extent)}")
        return graph.apply("select.int", x, axis, place)
    return graph.apply("onnx::take", x, axis, indices)


def _from_start(indices: Tensor, extent: Extent) -> Tensor:
    _require_indices(indices)
    return map_elements(lambda place: pu.select(place < 0, place + extent, place), indices, role="places")


@defines("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_rank(indices.shape, [x.ndim], "its indices")
    return gather(x, axis, _from_start(indices, x.shape[checked_axis(axis, x.ndim)]))


def _coordinates(x: Tensor, indices: Tensor, first: int) -> Any:
    """A function from an index of the leading axes of `indices` to the checked coordinates that its last axis holds."""
    _require_indices(indices)
    count = fixed(indices.shape[-1], "the last axis of its indices")
    if first + count > x.ndim:
        raise pu.ArgumentError(f"its indices have {count} coordinates, for {x.ndim - first} axes")

    def column(n: int) -> Tensor:
        if indices.data is not None:  # Constants are checked now, and not by a kernel.
            return Tensor.constant(indices.data[..., n], "column")
        return define(indices.shape[:-1], lambda i: indices[(*i, n)], "column")

    columns = [*map(column, range(count))]
    safe = [checked_indices(column, extent, wrap=True) for column, extent in zip(columns, x.shape[first:])]
    return lambda i: [made_safe(column[i]) for made_safe, column in zip(safe, columns)]


def _gather_nd(x: Tensor, indices: Tensor, batch: int) -> Tensor:
    lead, shape = indices.ndim - 1, (*indices.shape[:-1], *x.shape[batch + indices.shape[-1] :])
    if indices.is_empty:
        return define(shape, lambda _: convert(0, x.dtype))
    at = _coordinates(x, indices, batch)
    return define(shape, lambda i: x[(*i[:batch], *at(i[:lead]), *i[lead:])])


@reads("GatherND")
def gather_nd(graph: GraphBuilder, x: TensorValue, indices: TensorValue, *, batch_dims: int = 0) -> Any:
    checked_axis(abs(batch_dims), min(len(x.shape), len(indices.shape)))
    for own, other in zip(shape_of(x)[:batch_dims], shape_of(indices)):
        graph.facts.require_equal(own, other, "the batch sizes of its inputs")
    return graph.apply(_gather_nd, x, graph.with_fixed_axes(indices, [-1]), batch_dims)


def _reduction(name: str, x: TensorValue) -> str | None:
    if name == "mean" and not x.dtype.is_float:
        raise pu.UnsupportedError("the standard doesn't say how a mean of integers is rounded")
    return _REDUCTIONS[name]


def _scatter_elements(x: Tensor, axis: int, indices: Tensor, updates: Tensor, how: str | None) -> Tensor:
    return scatter(x, axis, _from_start(indices, x.shape[axis]), updates, how)


@reads("ScatterElements Scatter")
def scatter_elements(
    graph: GraphBuilder,
    x: TensorValue,
    indices: TensorValue,
    updates: TensorValue,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Any:
    require_rank(indices.shape, [len(x.shape)], "its indices")
    updates = graph.shaped_as(updates, shape_of(indices), "its updates")
    return graph.apply(
        _scatter_elements, x, checked_axis(axis, len(x.shape)), indices, updates, _reduction(reduction, x)
    )


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, how: str | None) -> Tensor:
    if updates.is_empty:
        return x
    over, rest = reduction_vars(indices.shape[:-1]), index_vars(x.ndim)[indices.shape[-1] :]
    return scattered(x, (*_coordinates(x, indices, 0)(over), *rest), updates[(*over, *rest)], how)


@reads("ScatterND")
def scatter_nd(
    graph: GraphBuilder, x: TensorValue, indices: TensorValue, updates: TensorValue, *, reduction: Reduction = "none"
) -> Any:
    indices = graph.with_fixed_axes(indices, [checked_axis(-1, len(indices.shape))])
    updates = graph.shaped_as(updates, [*shape_of(indices)[:-1], *shape_of(x)[indices.shape[-1] :]], "its updates")
    return graph.apply(_scatter_nd, x, indices, updates, _reduction(reduction, x))


def _written_into_cache(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, is_circular: bool) -> Tensor:
    room, length = cache.shape[axis], update.shape[axis]
    if starts is not None:
        last = pu.i32.max if is_circular else room - length
        require(starts.shape, lambda i: (starts[i] >= 0) & (starts[i] <= last), "An update doesn't fit in its cache")

    def element(i: Index) -> pu.Expr:
        place = i[axis] if starts is None else i[axis] - pu.cast(pu.i32, starts[i[0]])
        place = place % room if is_circular else place
        new = update[replaced(i, axis, pu.clamp(place, 0, length - 1))]
        return pu.select((place >= 0) & (place < length), new, cache[i])

    return cache if update.is_empty else define(cache.shape, element)


@reads("TensorScatter")
def tensor_scatter(
    graph: GraphBuilder,
    cache: TensorValue,
    update: TensorValue,
    starts: TensorValue | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    shape = shape_of(cache)
    require_rank(update.shape, [len(shape)], "its update")
    axis = checked_axis(axis, len(shape))
    update = graph.shaped_as(update, replaced(shape, axis, shape_of(update)[axis]), "its update")
    if not graph.facts.is_at_most(shape_of(update)[axis], shape[axis]):
        raise pu.ArgumentError("its update is longer than its cache")
    starts = starts and graph.shaped_as(starts, shape[:1], "its indices")
    return graph.apply(_written_into_cache, cache, update, starts, axis, mode == "circular")


def _one_hot(indices: Tensor, values: Tensor, depth: Extent, axis: int) -> Tensor:
    def element(i: Index) -> pu.Expr:
        place = convert(indices[replaced(i, axis)], pu.i64)
        return pu.select((place == i[axis]) | (place == i[axis] - depth), values[1], values[0])

    return define((*indices.shape[:axis], depth, *indices.shape[axis:]), element)


@reads("OneHot", since=11)
def one_hot(
    graph: GraphBuilder, indices: TensorValue, depth: TensorValue, values: TensorValue, *, axis: int = -1
) -> Any:
    values, count = graph.shaped_as(values, [2], "its values"), graph.size(graph.cast(depth, pu.i64))
    return graph.apply(_one_hot, indices, values, count, checked_axis(axis, len(indices.shape) + 1))


def reversed_rows(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    steps = x.shape[time_axis]
    require(lengths.shape, lambda i: (lengths[i] >= 0) & (lengths[i] <= steps), "A sequence's length is out of range")

    def element(i: Index) -> pu.Expr:
        mirrored = pu.cast(pu.i32, lengths[i[batch_axis]]) - 1 - i[time_axis]
        return x[replaced(i, time_axis, pu.clamp(pu.select(mirrored >= 0, mirrored, i[time_axis]), 0, steps - 1))]

    return define(x.shape, element)


@reads("ReverseSequence")
def reverse_sequence(
    graph: GraphBuilder,
    x: TensorValue,
    lengths: TensorValue,
    *,
    batch_axis: Flag = 1,
    time_axis: Flag = 0,
) -> Any:
    checked_axis(1, len(x.shape))
    lengths = graph.shaped_as(lengths, [shape_of(x)[batch_axis]], "its lengths")
    return graph.apply(reversed_rows, x, lengths, batch_axis, time_axis)


def set_places(graph: GraphBuilder, mask: TensorValue) -> Any:
    """The indices of the elements that aren't zero, one in each row. The host reads back how many there are."""
    return graph.apply("nonzero_static", mask, graph.size(graph.apply("count_nonzero", mask)))


@reads("NonZero")
def non_zero(graph: GraphBuilder, x: TensorValue) -> TensorValue:
    return graph.permute(set_places(graph, x), [1, 0])


@reads("Compress")
def compress(graph: GraphBuilder, x: TensorValue, condition: TensorValue, *, axis: int | None = None) -> Any:
    require_rank(condition.shape, [1], "its condition")
    if axis is None:
        x, axis = graph.reshape(x, [math.prod(shape_of(x))]), 0
    extent = shape_of(x)[checked_axis(axis, len(x.shape))]
    if not graph.facts.is_at_most(shape_of(condition)[0], extent):
        condition = run_of(graph, condition, 0, 0, extent)
    return take(graph, x, graph.apply("select.int", set_places(graph, condition), 1, 0), axis=axis)


@reads("TopK", since=10)
def top_k(
    graph: GraphBuilder, x: TensorValue, k: TensorValue, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1
) -> Any:
    axis, count = checked_axis(axis, len(x.shape)), graph.size(k)
    if not graph.facts.is_at_most(count, extent := shape_of(x)[axis]):
        raise pu.ArgumentError(f"k is {graph.facts.hint(count)}, but the axis has the size {graph.facts.hint(extent)}")
    return tuple(graph.apply("topk", x, count, axis, bool(largest), bool(sorted)))
