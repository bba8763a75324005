"""Reductions, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.joining import padded
from ...nn.ops.reductions import reduce_over
from ...nn.ops.running import cumprod, cumsum
from ...nn.ops.views import flip
from ...nn.promotion import compute_type, convert, float_type, map_elements
from ...nn.tensor import Index, Tensor, define
from ..builder import GraphBuilder, shape_of, type_of
from ..table import Flag, reads
from .axes import checked_axis

Reducing = Callable[[GraphBuilder, TensorValue, list[int], bool], Any]


def _summed(x: Tensor, axes: Sequence[int], keep: bool, term: Any, finish: Any) -> Tensor:
    """finish(sum(term(x))), where `finish` needs floats even if `x` has integers."""
    working = compute_type(x.dtype)
    total = reduce_over(x.shape, axes, pu.sum, lambda i: term(convert(x[i], working)), keep, "total")
    return map_elements(lambda v: convert(finish(convert(v, float_type(working))) if finish else v, x.dtype), total)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    working = compute_type(float_type(x.dtype))
    largest = reduce_over(x.shape, axes, pu.max_over, lambda i: convert(x[i], working), True, "largest")
    shift = map_elements(lambda v: pu.select(pu.isfinite(v), v, 0), largest, role="shift")
    total = reduce_over(x.shape, axes, pu.sum, lambda i: pu.exp(x[i] - shift.broadcast_at(i, x.shape)), True, "total")
    kept = [axis for axis in range(x.ndim) if keep or axis not in axes]

    def element(i: Index) -> pu.Expr:
        at = [0 if axis in axes else i[kept.index(axis)] for axis in range(x.ndim)]
        return convert(pu.log(total[at]) + shift[at], x.dtype)

    return define([total.shape[axis] for axis in kept], element)


def _square(v: pu.Expr) -> pu.Expr:
    return v * v


def _named(name: str, of_bools: str = "", is_typed: bool = False) -> Reducing:
    def reduced(graph: GraphBuilder, x: TensorValue, axes: list[int], keep: bool) -> Any:
        dtype = [type_of(x)] if is_typed else []
        return graph.apply(of_bools if x.dtype is pu.bool_ and of_bools else name, x, axes, keep, *dtype) if axes else x

    return reduced


def _composed(term: Any, finish: Any) -> Reducing:
    return lambda graph, x, axes, keep: graph.apply(_summed, x, axes, keep, term, finish)


def _register(op_type: str, reduced: Reducing) -> None:
    @reads(op_type)
    def by_attribute(graph: GraphBuilder, x: TensorValue, *, axes: Sequence[int] = (), keepdims: Flag = 1) -> Any:
        rank = len(x.shape)
        return reduced(graph, x, sorted({checked_axis(axis, rank) for axis in axes or range(rank)}), bool(keepdims))

    @reads(op_type, since=13 if op_type == "ReduceSum" else 18)
    def by_input(
        graph: GraphBuilder,
        x: TensorValue,
        axes: TensorValue | None = None,
        *,
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Any:
        named = graph.integers(axes) if axes else []
        if noop_with_empty_axes and not named:
            return reduced(graph, x, [], True)
        return by_attribute(graph, x, axes=named, keepdims=keepdims)


_register("ReduceSum", _named("sum.dim_IntList", is_typed=True))
_register("ReduceProd", _named("prod.dim_int", is_typed=True))
_register("ReduceMean", _named("mean.dim"))
_register("ReduceMax", _named("amax", "any.dims"))
_register("ReduceMin", _named("amin", "all.dims"))
_register("ReduceL1", _composed(pu.abs, None))
_register("ReduceL2", _composed(_square, pu.sqrt))
_register("ReduceSumSquare", _composed(_square, None))
_register("ReduceLogSum", _composed(pu.Expr.__pos__, pu.log))
_register("ReduceLogSumExp", lambda graph, x, axes, keep: graph.apply(_log_sum_exp, x, axes, keep))


def _register_search(op_type: str, name: str) -> None:
    @reads(op_type)
    def search(
        graph: GraphBuilder, x: TensorValue, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
    ) -> Any:
        axis = checked_axis(axis, len(x.shape))
        if graph.facts.is_equal(shape_of(x)[axis], 0):
            raise pu.ArgumentError("it searches an empty axis")
        if not select_last_index:
            return graph.apply(name, x, axis, bool(keepdims))
        from_end = graph.apply(name, graph.apply("flip", x, [axis]), axis, bool(keepdims))
        return graph.apply("rsub.Scalar", from_end, shape_of(x)[axis] - 1)


_register_search("ArgMax", "argmax")
_register_search("ArgMin", "argmin")


def _running(x: Tensor, scan: Any, identity: int, axis: int, is_exclusive: bool, is_reversed: bool) -> Tensor:
    terms = flip(x, [axis]) if is_reversed else x
    if is_exclusive:
        terms = padded(terms, [(1, -1), *[(0, 0)] * (x.ndim - axis - 1)], identity)
    totals: Tensor = scan(terms, axis, x.dtype)
    return flip(totals, [axis]) if is_reversed else totals


def _register_running(op_type: str, scan: Any, identity: int) -> None:
    @reads(op_type)
    def running(
        graph: GraphBuilder, x: TensorValue, axis: TensorValue, *, exclusive: Flag = 0, reverse: Flag = 0
    ) -> Any:
        along = checked_axis(graph.integer(axis), len(x.shape))
        return graph.apply(_running, x, scan, identity, along, bool(exclusive), bool(reverse))


_register_running("CumSum", cumsum, 0)
_register_running("CumProd", cumprod, 1)
