"""PyTorch's rules for mixing types, which differ from the language's, and the elementwise map built on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import pumice as pu

from .sizes import broadcast_shapes
from .tensor import Scalar, Tensor, define

Operand: TypeAlias = Tensor | Scalar


def _category(dtype: pu.DType) -> int:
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
    """Tensors with axes decide; those of rank 0, and then numbers, count only if they are of a higher kind."""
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


def widen(value: pu.Expr) -> pu.Expr:
    return convert(value, compute_type(value.dtype))


def map_elements(function: Callable[..., Any], *operands: Operand, role: str = "") -> Tensor:
    """Broadcasts, and applies `function` to the elements as they are. Numbers are passed through."""
    shape = broadcast_shapes(*[operand.shape for operand in operands if isinstance(operand, Tensor)])
    return define(
        shape, lambda i: function(*[x.broadcast_at(i, shape) if isinstance(x, Tensor) else x for x in operands]), role
    )


def pointwise(function: Callable[..., Any], *operands: Operand, to_float: bool = False) -> Tensor:
    """Broadcasts and promotes, applies `function` in the compute type, and rounds to the promoted type."""
    dtype = float_type(result_type(*operands)) if to_float else result_type(*operands)
    working = compute_type(dtype)
    return map_elements(lambda *values: convert(function(*[convert(v, working) for v in values]), dtype), *operands)


def predicate(function: Callable[..., pu.Expr], *operands: Operand) -> Tensor:
    """Broadcasts, rounds to the promoted type, and applies a `function` that gives a bool."""
    dtype = result_type(*operands)
    working = pu.i32 if dtype is pu.bool_ else compute_type(dtype)
    return map_elements(lambda *values: function(*[convert(convert(v, dtype), working) for v in values]), *operands)


def to_dtype(x: Tensor, dtype: pu.DType | None) -> Tensor:
    return x if dtype is None or dtype is x.dtype else define(x.shape, lambda i: convert(x[i], dtype))
