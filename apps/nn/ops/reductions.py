"""Reductions over axes. Each is a small Func of its own, followed by elementwise work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

from ..promotion import compute_type, convert, map_elements, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, axes_of, flat_index, larger, product
from ..tensor import Index, Scalar, Tensor, define, reduction_vars

Dims = int | Sequence[int] | None
Reducer = Callable[[pu.Expr, Sequence[pu.RVar]], Any]


def reduce_over(
    shape: Sequence[Extent],
    axes: Sequence[int],
    reducer: Reducer,
    term: Callable[[Index], pu.Expr],
    keepdim: bool = False,
    role: str = "",
) -> Tensor:
    """Reduces `term`, a function of an index into `shape`, along `axes`."""
    over = reduction_vars([shape[axis] for axis in axes] or [1])
    kept = [axis for axis in range(len(shape)) if keepdim or axis not in axes]

    def element(index: Index) -> Any:
        at = dict(zip(kept, index)) | dict(zip(axes, over))
        return reducer(term(tuple(at[axis] for axis in range(len(shape)))), over)

    return define([1 if axis in axes else shape[axis] for axis in kept], element, role)


def outside(index: Index, axes: Sequence[int]) -> Index:
    """`index` without its entries along `axes`, which is where a reduction along them keeps its result."""
    return tuple(position for axis, position in enumerate(index) if axis not in axes)


def _count(x: Tensor, axes: Sequence[int]) -> Extent:
    return product(x.shape[axis] for axis in axes)


def _accumulated(x: Tensor, reducer: Reducer, dim: Dims, keepdim: bool, dtype: pu.DType | None) -> Tensor:
    result = dtype or (x.dtype if x.dtype.is_float else pu.i64)
    # Fewer than 2**31 bools can't overflow an i32, which is far cheaper than an i64.
    working = pu.i32 if pu.bool_ in (x.dtype, result) and not result.is_float else compute_type(result)
    axes = axes_of(dim, x.ndim)
    total = reduce_over(x.shape, axes, reducer, lambda i: convert(convert(x[i], result), working), keepdim, "total")
    return to_dtype(total, result)


@operator("sum.default", "sum.dim_IntList")
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: pu.DType | None = None) -> Tensor:
    return _accumulated(x, pu.sum, dim, keepdim, dtype)


@operator("prod.default", "prod.dim_int")
def prod(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: pu.DType | None = None) -> Tensor:
    return _accumulated(x, pu.prod, dim, keepdim, dtype)


@operator("mean.default", "mean.dim")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: pu.DType | None = None) -> Tensor:
    result, axes = dtype or x.dtype, axes_of(dim, x.ndim)
    total = reduce_over(x.shape, axes, pu.sum, lambda i: convert(x[i], compute_type(result)), keepdim, "total")
    return map_elements(lambda value: convert(value / convert(_count(x, axes), value.dtype), result), total)


def as_number(value: pu.Expr) -> pu.Expr:
    return pu.cast(pu.i32, value) if value.dtype is pu.bool_ else widen(value)


def _extreme(x: Tensor, reducer: Reducer, dim: Dims, keepdim: bool) -> Tensor:
    found = reduce_over(x.shape, axes_of(dim, x.ndim), reducer, lambda i: as_number(x[i]), keepdim, "extreme")
    return to_dtype(found, x.dtype)


def _position(x: Tensor, search: Reducer, dim: int | None, keepdim: bool) -> Tensor:
    def flat(term: pu.Expr, over: Sequence[pu.RVar]) -> pu.Expr:
        found = search(term, over)
        return pu.cast(pu.i64, flat_index(found, x.shape) if isinstance(found, tuple) else found)

    return reduce_over(x.shape, axes_of(dim, x.ndim), flat, lambda i: as_number(x[i]), keepdim, "position")


@operator("amax", "max.default")
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(x, pu.max_over, dim, keepdim)


@operator("amin", "min.default")
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _extreme(x, pu.min_over, dim, keepdim)


@operator("argmax")
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(x, pu.argmax, dim, keepdim)


@operator("argmin")
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position(x, pu.argmin, dim, keepdim)


operator("max.dim")(lambda x, dim, keepdim=False: (amax(x, dim, keepdim), argmax(x, dim, keepdim)))
operator("min.dim")(lambda x, dim, keepdim=False: (amin(x, dim, keepdim), argmin(x, dim, keepdim)))


def _any_or_all(x: Tensor, dim: Dims, keepdim: bool, wanted: bool) -> Tensor:
    """Whether any element is true, or with `wanted` false, whether none is false."""
    axes = [] if isinstance(dim, Sequence) and not dim else axes_of(dim, x.ndim)

    def matches(i: Index) -> pu.Expr:
        truth = convert(x[i], pu.bool_)
        return pu.cast(pu.i32, truth if wanted else ~truth)

    found = reduce_over(x.shape, axes, pu.max_over, matches, keepdim, "found")
    result = pu.u8 if x.dtype is pu.u8 else pu.bool_
    return map_elements(lambda flag: convert(flag > 0 if wanted else flag <= 0, result), found)


@operator("any.default", "any.dim", "any.dims")
def any_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _any_or_all(x, dim, keepdim, True)


@operator("all.default", "all.dim", "all.dims")
def all_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _any_or_all(x, dim, keepdim, False)


def moments(x: Tensor, axes: Sequence[int], correction: Scalar = 0, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in at least f32.

    The variance takes a second pass over the deviations, since a difference of sums cancels if the mean is large.
    """
    count = convert(_count(x, axes), compute_type(x.dtype))
    total = reduce_over(x.shape, axes, pu.sum, lambda i: widen(x[i]), keepdim, "total")
    average = map_elements(lambda value: value / count, total, role="mean")

    def squared_deviation(i: Index) -> pu.Expr:
        at = [0 if axis in axes else position for axis, position in enumerate(i)] if keepdim else outside(i, axes)
        deviation = widen(x[i]) - average[at]
        return deviation * deviation

    squares = reduce_over(x.shape, axes, pu.sum, squared_deviation, keepdim, "squares")
    degrees_of_freedom = convert(larger(_count(x, axes) - correction, 0), count.dtype)
    return average, map_elements(lambda value: value / degrees_of_freedom, squares, role="variance")


def _register_dispersion(name: str, finish: Callable[[pu.Expr], pu.Expr]) -> None:
    def with_mean(
        x: Tensor, dim: Dims = None, unbiased: bool = True, correction: Scalar | None = None, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        average, variance = moments(
            x, axes_of(dim, x.ndim), int(unbiased) if correction is None else correction, keepdim
        )
        return map_elements(lambda value: convert(finish(value), x.dtype), variance), to_dtype(average, x.dtype)

    def alone(
        x: Tensor, dim: Dims = None, unbiased: bool = True, correction: Scalar | None = None, keepdim: bool = False
    ) -> Tensor:
        return with_mean(x, dim, unbiased, correction, keepdim)[0]

    overloads = ("default", "dim", "correction")
    operator(*[f"{name}.{overload}" for overload in overloads])(alone)
    operator(*[f"{name}_mean.{overload}" for overload in overloads])(with_mean)


_register_dispersion("var", lambda variance: variance)
_register_dispersion("std", pu.sqrt)
