"""Running sums, products and extremes along an axis, as parallel scans."""

from __future__ import annotations

import operator as python
from collections.abc import Callable
from typing import Any

import pumice as pu

from ..promotion import compute_type, convert, to_dtype
from ..registry import operator
from ..sizes import axis_of
from ..tensor import Tensor, define, index_vars, new_func, splat
from .reductions import as_number


def _running(x: Tensor, dim: int, dtype: pu.DType | None, step: Callable[[Any, Any], Any]) -> Tensor:
    result = dtype or (x.dtype if x.dtype.is_float else pu.i64)
    if not x.ndim or x.is_empty:
        return to_dtype(x, result)
    working = pu.i32 if pu.bool_ in (x.dtype, result) and not result.is_float else compute_type(result)
    terms = define(x.shape, lambda i: convert(convert(x[i], result), working), "terms")
    return to_dtype(Tensor(pu.scan(terms.source, axis_of(dim, x.ndim), step)), result)


@operator("cumsum.default")
def cumsum(x: Tensor, dim: int, dtype: pu.DType | None = None) -> Tensor:
    return _running(x, dim, dtype, python.add)


@operator("cumprod.default")
def cumprod(x: Tensor, dim: int, dtype: pu.DType | None = None) -> Tensor:
    return _running(x, dim, dtype, python.mul)


def _log_of_sum(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    # The difference of two equal infinities would be NaN.
    return pu.maximum(a, b) + pu.log1p(pu.exp(pu.select(a == b, 0, -pu.abs(a - b))))


@operator("logcumsumexp.default")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _running(x, dim, None, _log_of_sum)


def _running_extreme(x: Tensor, dim: int, equals_or_beats: Callable[[Any, Any], Any]) -> tuple[Tensor, Tensor]:
    """The running maximum or minimum, and the last position at which it occurred. NaN beats every number."""
    if not x.ndim or x.is_empty:
        return x, splat(x.shape, 0, pu.i64)
    entries, i, axis = new_func(x.shape, "entries"), index_vars(x.ndim), axis_of(dim, x.ndim)
    entries[i] = as_number(x[i]), i[axis]

    def better(earlier: Any, later: Any) -> Any:
        return pu.select(pu.isnan(later[0]) | equals_or_beats(later[0], earlier[0]), later, earlier)

    best = pu.scan(entries, axis, better)
    return define(x.shape, lambda i: convert(best[i][0], x.dtype)), define(
        x.shape, lambda i: pu.cast(pu.i64, best[i][1])
    )


operator("cummax.default")(lambda x, dim: _running_extreme(x, dim, python.ge))
operator("cummin.default")(lambda x, dim: _running_extreme(x, dim, python.le))
