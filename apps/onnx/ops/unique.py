"""Unique. A stable sort makes equal slices neighbours, and the host reads back how many runs of them there are."""

from __future__ import annotations

import math
from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.indexing import index_select
from ...nn.ops.running import cumsum
from ...nn.ops.scattering import scatter
from ...nn.ops.sorting import is_less, merge_order, sort
from ...nn.promotion import to_dtype
from ...nn.sizes import product, replaced, same, unflat_index
from ...nn.tensor import Index, Tensor, define, splat
from ..builder import GraphBuilder, shape_of
from ..table import Flag, reads
from .axes import checked_axis
from .indexing import set_places


def _runs(x: Tensor, axis: int) -> list[Tensor]:
    """The lexicographic order of the slices along the axis, and which places in that order begin a run."""
    count, rest = x.shape[axis], replaced(x.shape, axis)
    width = product(rest)
    if x.is_empty:
        return [define([count], lambda i: pu.cast(pu.i64, i[0])), define([count], lambda i: i[0] == 0)]

    def element(number: pu.Expr, place: Any) -> pu.Expr:
        inner = unflat_index(pu.clamp(place, 0, width - 1), rest)
        return x[(*inner[:axis], pu.clamp(pu.cast(pu.i32, number), 0, count - 1), *inner[axis:])]

    def precedes(a: pu.Expr, b: pu.Expr) -> pu.Expr:
        def is_tied(place: pu.Expr) -> Any:
            left, right = element(a, place), element(b, place)
            return (place < width - 1) & ~is_less(left, right) & ~is_less(right, left)

        decisive = 0 if same(width, 1) else pu.while_loop(is_tied, lambda place: place + 1, 0, width)
        return is_less(element(a, decisive), element(b, decisive))

    if x.ndim == 1:
        order = sort(x)[1]
    else:
        order = to_dtype(merge_order((), count, count, lambda _, a, b: precedes(a, b)), pu.i64)
    return [
        order,
        define([count], lambda i: (i[0] == 0) | precedes(order[pu.maximum(i[0] - 1, 0)], order[i]), "starts"),
    ]


def _moved(places: Tensor, values: Tensor) -> Tensor:
    """Each value at its place, where the places are a permutation."""
    return scatter(splat(values.shape, 0, pu.i64), 0, places, values)


def _results(x: Tensor, axis: int, order: Tensor, starts: Tensor, places: Tensor, is_sorted: bool) -> list[Tensor]:
    """`places` has a row for each run, with the place at which it begins."""
    count = places.shape[0]

    def length(i: Index) -> pu.Expr:
        return pu.select(i[0] + 1 < count, places[pu.minimum(i[0] + 1, count - 1), 0], order.shape[0]) - places[i[0], 0]

    if places.is_empty:
        return [x, *[splat([0], 0, pu.i64)] * 3]
    firsts, lengths = index_select(order, 0, define([count], lambda i: places[i[0], 0])), define([count], length)
    begun = cumsum(starts, 0)
    ranks = define(begun.shape, lambda i: begun[i] - 1, "ranks")
    if not is_sorted:
        seen = cumsum(_moved(order, to_dtype(starts, pu.i64)), 0)  # how many different slices there are so far
        renumbered = index_select(define(seen.shape, lambda i: seen[i] - 1, "earlier"), 0, firsts)
        firsts, lengths = _moved(renumbered, firsts), _moved(renumbered, lengths)
        ranks = index_select(renumbered, 0, ranks)
    return [index_select(x, axis, firsts), firsts, _moved(order, ranks), lengths]


@reads("Unique")
def unique(graph: GraphBuilder, x: TensorValue, *, axis: int | None = None, sorted: Flag = 1) -> Any:
    if axis is None:
        x, axis = graph.reshape(x, [math.prod(shape_of(x))]), 0
    axis = checked_axis(axis, len(x.shape))
    order, starts = graph.apply(_runs, x, axis)
    return tuple(graph.apply(_results, x, axis, order, starts, set_places(graph, starts), bool(sorted)))
