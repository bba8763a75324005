"""PyTorch's rules for mixing types, which differ from the language's, and the elementwise map built on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import pumice as pu

from .scope import current_scope
from .sizes import broadcast_shapes, same
from .tensor import Scalar, Tensor, define, require

Operand: TypeAlias = Tensor | Scalar

LARGEST_FLOAT = {
    dtype: math.ldexp(2 - 2.0**-fraction_bits, exponent)
    for dtype, fraction_bits, exponent in ((pu.f16, 10, 15), (pu.bf16, 7, 127), (pu.f32, 23, 127), (pu.f64, 52, 1023))
}


def _category(dtype: pu.DType) -> int:
    """0 for bool, 1 for the integers and 2 for the floats."""
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_types(a: pu.DType, b: pu.DType) -> pu.DType:
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.is_float:
        return pu.f32 if a is not b and a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    if a.is_signed == b.is_signed:
        return max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.is_signed else (b, a)
    if unsigned is not pu.u8:
        raise pu.UnsupportedError(f"{a} and {b} have no common type")
    return pu.i16 if signed is pu.i8 else signed


def scalar_type(value: Scalar) -> pu.DType:
    """The type of a tensor made from this number alone."""
    if isinstance(value, pu.Expr):
        return (pu.bool_, pu.i64, pu.f32)[_category(value.dtype)]
    if not isinstance(value, bool | int | float):
        raise pu.UnsupportedError(f"{value!r} is not a tensor or a real number")
    return pu.bool_ if isinstance(value, bool) else pu.i64 if isinstance(value, int) else pu.f32


def result_type(*operands: Operand) -> pu.DType:
    """The type that an elementwise operator gives for these operands.

    Tensors that have axes decide it. A tensor of rank 0, or a number, matters only if it is of a higher category than
    they are, where floats are higher than integers, and integers higher than bools.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    tiers = (
        [tensor.dtype for tensor in tensors if tensor.ndim],
        [tensor.dtype for tensor in tensors if not tensor.ndim],
        [scalar_type(operand) for operand in operands if not isinstance(operand, Tensor)],
    )
    return max((reduce(promote_types, tier) for tier in tiers if tier), key=_category)


def float_type(dtype: pu.DType) -> pu.DType:
    """The result of a function such as `sin` on this type."""
    return dtype if dtype.is_float else pu.f32


def compute_type(dtype: pu.DType) -> pu.DType:
    """Arithmetic on 16-bit floats is done in f32 and rounded once."""
    return pu.f32 if dtype.is_float and dtype.bits < 32 else dtype


def convert(value: Scalar, dtype: pu.DType) -> pu.Expr:
    """Casts as PyTorch does on a CPU: anything nonzero is true, and a float wraps into a narrow integer."""
    if isinstance(value, pu.Expr):
        if value.dtype is dtype:
            return value
        if dtype is pu.bool_:
            return value != 0
        through_i32 = value.dtype.is_float and dtype.is_integer and dtype.bits < 32
        return pu.cast(dtype, pu.cast(pu.i32, value) if through_i32 else value)
    scalar_type(value)
    if dtype is pu.bool_:
        return pu.cast(dtype, bool(value))
    if dtype.is_float:
        return pu.cast(dtype, float(value))
    return pu.cast(dtype, int(value) if math.isfinite(value) else value)


def require_representable(value: Operand | None, dtype: pu.DType) -> None:
    """Refuses a number that is beyond the range of `dtype`, for the operators that refuse it in PyTorch.

    PyTorch treats numbers in two ways. An operand of arithmetic or of a comparison is converted as a tensor would be,
    so adding 300 to an int8 adds 44. A parameter, such as a bound of `clamp` or a value to fill with, must fit.
    An integer that is known only during a call, such as a dynamic size, is checked then.
    """
    if isinstance(value, Tensor):
        value = value[()] if value.splat is None else value.splat
    if value is None or dtype is pu.bool_:
        return
    if dtype.is_float:
        highest = LARGEST_FLOAT[dtype]
        fits = isinstance(value, pu.Expr) or not math.isfinite(value) or abs(value) <= highest
    else:
        # PyTorch lets a negative integer wrap into an unsigned type, so that -1 can stand for 255.
        lowest = dtype.min if dtype.is_signed or scalar_type(value).is_float else -dtype.max
        if isinstance(value, pu.Expr):
            return _require_between(value, lowest, dtype)
        fits = lowest <= value <= dtype.max
    if not fits:
        raise pu.ArgumentError(
            f"{current_scope().name}: {value} can't be converted to {dtype} without overflow. "
            "Use a number within that type's range, or convert the tensor to a wider type."
        )


def _require_between(value: pu.Expr, lowest: int, dtype: pu.DType) -> None:
    if value.dtype.is_float:
        holds = (widen(value) >= float(lowest)) & (widen(value) <= float(dtype.max))
    elif value.dtype.min < lowest or value.dtype.max > dtype.max:
        holds = (value >= max(lowest, value.dtype.min)) & (value <= min(dtype.max, value.dtype.max))
    else:
        return
    require((), lambda _: holds, f"A number can't be converted to {dtype} without overflow")


def widen(value: pu.Expr) -> pu.Expr:
    return convert(value, compute_type(value.dtype))


def map_elements(function: Callable[..., Any], *operands: Operand, role: str = "") -> Tensor:
    """Broadcasts, and applies `function` to the elements as they are. Numbers are passed through."""
    shape = broadcast_shapes(*[operand.shape for operand in operands if isinstance(operand, Tensor)])
    return define(
        shape, lambda i: function(*[x.broadcast_at(i, shape) if isinstance(x, Tensor) else x for x in operands]), role
    )


def _promoted(value: Scalar, dtype: pu.DType) -> pu.Expr:
    """An operand rounded to the promoted type, and then widened to the type that arithmetic is done in."""
    working = compute_type(dtype)
    if working is dtype:
        return convert(value, dtype)
    if isinstance(value, pu.Expr):
        return convert(value if value.dtype.bits == 8 else convert(value, dtype), working)  # Any byte is exact.
    with np.errstate(over="ignore"):
        return convert(float(np.float32(value).astype(dtype.numpy)), working)


def pointwise(function: Callable[..., Any], *operands: Operand, to_float: bool = False) -> Tensor:
    """Broadcasts and promotes, applies `function` in the compute type, and rounds to the promoted type."""
    dtype = float_type(result_type(*operands)) if to_float else result_type(*operands)
    return map_elements(lambda *values: convert(function(*[_promoted(v, dtype) for v in values]), dtype), *operands)


def scaling(function: Callable[..., Any], x: Operand, factor: Operand, to_float: bool = False) -> Tensor:
    """`pointwise` for products and quotients, where a single number as the second operand is not rounded to 16 bits.

    So in f16, `x / 100000` is small, although 100000 itself would round to infinity.
    """
    if isinstance(factor, Tensor) and not same(factor.numel, 1):
        return pointwise(function, x, factor, to_float=to_float)
    dtype = float_type(result_type(x, factor)) if to_float else result_type(x, factor)
    working = compute_type(dtype)
    return map_elements(lambda a, b: convert(function(_promoted(a, dtype), convert(b, working)), dtype), x, factor)


def predicate(function: Callable[..., pu.Expr], *operands: Operand) -> Tensor:
    """Broadcasts the operands, rounds them to their promoted type, and applies a `function` that gives a bool."""
    dtype = result_type(*operands)
    working = pu.i32 if dtype is pu.bool_ else compute_type(dtype)
    return map_elements(lambda *values: function(*[convert(convert(v, dtype), working) for v in values]), *operands)


def to_dtype(x: Tensor, dtype: pu.DType | None) -> Tensor:
    return x if dtype is None or dtype is x.dtype else define(x.shape, lambda i: convert(x[i], dtype))
