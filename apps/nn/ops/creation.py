"""Tensors made from a shape and numbers. The importer folds those of fixed shape, so these serve dynamic shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pumice as pu

from ..promotion import Operand, compute_type, convert, require_representable, result_type, scalar_type
from ..registry import operator
from ..sizes import Extent, is_fixed, larger, product, same
from ..tensor import Scalar, Tensor, define


def require_fill_value(value: Scalar, shape: Sequence[Extent], dtype: pu.DType) -> None:
    """PyTorch refuses a value that overflows, except that a 16-bit float with one element becomes infinite."""
    if compute_type(dtype) is dtype or not same(product(shape), 1):
        require_representable(value, dtype)


@operator("full.default")
def full(size: Sequence[Extent], fill_value: Scalar, dtype: pu.DType | None = None) -> Tensor:
    result = dtype or scalar_type(fill_value)
    require_fill_value(fill_value, size, result)
    return define(size, lambda _: convert(fill_value, result))


@operator("full_like")
def full_like(x: Tensor, fill_value: Scalar, dtype: pu.DType | None = None) -> Tensor:
    return full(x.shape, fill_value, dtype or x.dtype)


@operator("new_full")
def new_full(x: Tensor, size: Sequence[Extent], fill_value: Scalar, dtype: pu.DType | None = None) -> Tensor:
    return full(size, fill_value, dtype or x.dtype)


@operator("scalar_tensor")
def scalar_tensor(value: Scalar, dtype: pu.DType | None = None) -> Tensor:
    return full((), value, dtype or pu.f32)


@operator("fill")
def fill(x: Tensor, value: Operand) -> Tensor:
    return define(x.shape, lambda _: convert(value[()], x.dtype)) if isinstance(value, Tensor) else full_like(x, value)


def _filled_with(name: str, overload: str, value: int) -> None:
    operator(f"{name}.{overload}")(lambda size, dtype=None: full(size, value, dtype or pu.f32))
    operator(f"{name}_like")(lambda x, dtype=None: full_like(x, value, dtype))
    operator(f"new_{name}")(lambda x, size, dtype=None: new_full(x, size, value, dtype))


_filled_with("zeros", "default", 0)
_filled_with("ones", "default", 1)
_filled_with("empty", "memory_format", 0)
operator("zero")(lambda x: full_like(x, 0))
operator("empty_strided")(lambda size, stride, dtype=None: full(size, 0, dtype or pu.f32))
operator("empty_permuted")(lambda size, physical_layout, dtype=None: full(size, 0, dtype or pu.f32))


def _in_one_width(*numbers: Extent) -> Sequence[Extent]:
    """An i32 size can't be combined with a constant beyond 32 bits, so if there is one, sizes become i64."""
    if all(abs(n) <= pu.i32.max for n in numbers if is_fixed(n)):
        return numbers
    return [n if is_fixed(n) else pu.cast(pu.i64, n) for n in numbers]


@operator("arange.start", "arange.start_step")
def arange(start: Extent, end: Extent, step: Extent = 1, dtype: pu.DType | None = None) -> Tensor:
    natural = result_type(start, end, step)
    if not natural.is_float:
        start, end, step = _in_one_width(start, end, step)
        length = -((start - end) // step)
    elif is_fixed(start, end, step):
        length = math.ceil((end - start) / step)
    elif all(float(bound).is_integer() for bound in (start, end, step) if is_fixed(bound)):
        whole = [int(bound) if is_fixed(bound) else bound for bound in (start, end, step)]
        if result_type(*whole).is_float:
            raise pu.UnsupportedError("a dynamic range needs integer bounds")
        return arange(whole[0], whole[1], whole[2], dtype or natural)
    else:
        raise pu.UnsupportedError("a dynamic range needs a whole step")
    result = dtype or natural
    if natural.is_float:
        working = compute_type(result if result.is_float else natural)
    else:
        # In i32 the values become index arithmetic, which is the cheapest kind.
        are_small = all(abs(n) < 2**30 if is_fixed(n) else n.dtype.bits <= 32 for n in (start, end, step))
        working = pu.i32 if are_small else pu.i64
    first, stride = convert(start, working), convert(step, working)
    return define([larger(length, 0)], lambda i: convert(first + convert(i[0], working) * stride, result))


operator("arange.default")(lambda end, dtype=None: arange(0, end, 1, dtype))


@operator("linspace.default")
def linspace(start: Scalar, end: Scalar, steps: Extent, dtype: pu.DType | None = None) -> Tensor:
    result = dtype or pu.f32
    if not result.is_float:
        raise pu.UnsupportedError("linspace needs a float type")
    first, last = convert(start, compute_type(result)), convert(end, compute_type(result))
    step = (last - first) / convert(larger(steps - 1, 1), first.dtype)

    def element(i: pu.Expr) -> pu.Expr:
        return pu.select((i < steps // 2) | (i == 0), first + step * i, last - step * (steps - 1 - i))

    return define([steps], lambda i: convert(element(i[0]), result))
