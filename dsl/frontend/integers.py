"""Small helpers that image and hashing code needs, with the meanings that Halide gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice.runtime.dtypes import DType, bf16, bool_, f16, f32, f64, integer_type

from .expr import (
    Expr,
    ExprLike,
    as_complex,
    as_node,
    cast,
    checked_dtype,
    clamp,
    is_complex,
    math_call,
    maximum,
    minimum,
    operand,
    select,
)
from .location import definition_error
from .misuse import ValueTuple
from .promotion import promoted

_LARGEST_FINITE = {
    f16: (2 - 2.0**-10) * 2.0**15,
    bf16: (2 - 2.0**-7) * 2.0**127,
    f32: (2 - 2.0**-23) * 2.0**127,
    f64: (2 - 2.0**-52) * 2.0**1023,
}


def mux(index: ExprLike, values: Sequence[Any]) -> Any:
    """`values[index]`, from a list of values or of tuples. An index outside the list gives the last one."""
    position = Expr(as_node(index))
    if not position.dtype.is_integer or not isinstance(values, tuple | list) or not values:
        raise definition_error("pu.mux takes an integer and a list of values, as in pu.mux(c, (red, green, blue))")
    if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
        return ValueTuple(mux(index, column) for column in zip(*values))
    choices: list[Any]
    if any(map(is_complex, values)):
        choices = list(map(as_complex, values))
    else:
        choices = list(map(Expr, promoted(list(map(operand, values)))))
    result = choices[-1]
    for number in reversed(range(min(len(choices) - 1, position.dtype.max + 1))):
        result = select(position == number, choices[number], result)
    return result


def absd(a: ExprLike, b: ExprLike) -> Expr:
    """The distance between a and b. For integers it has the unsigned type of their width, so it never overflows."""
    x, y = map(Expr, promoted([operand(a), operand(b)]))
    if x.dtype is bool_:
        raise definition_error("pu.absd needs numbers, not two bools; use a ^ b")
    if x.dtype.is_float:
        return select(x == y, 0, abs(x - y))
    unsigned = integer_type(x.dtype.bits, signed=False)
    return cast(unsigned, maximum(x, y)) - cast(unsigned, minimum(x, y))


def saturating_cast(dtype: DType, value: ExprLike) -> Expr:
    """Like `cast`, but a value beyond the type's finite range gives the nearer end of that range."""
    if checked_dtype(dtype).is_float:
        return clamp(cast(dtype, value), -_LARGEST_FINITE[dtype], _LARGEST_FINITE[dtype])
    if not dtype.is_integer:
        raise definition_error(f"pu.saturating_cast converts to an integer or a float, not to {dtype}; use pu.cast")
    source = operand(value)
    if isinstance(source, int):
        return cast(dtype, max(dtype.min, min(source, dtype.max)))
    if isinstance(source, float) or not source.dtype.is_integer:
        return cast(dtype, value)
    limited = Expr(source)
    if source.dtype.max > dtype.max:
        limited = minimum(limited, dtype.max)
    if source.dtype.min < dtype.min:
        limited = maximum(limited, dtype.min)
    return cast(dtype, limited)


def popcount(x: ExprLike) -> Expr:
    """How many bits of an integer are set, in its own type."""
    return _bit_count("popcount", x)


def clz(x: ExprLike) -> Expr:
    """How many zeros an integer has above its highest set bit, in its own type. For 0 that is the type's width."""
    return _bit_count("clz", x)


def _bit_count(name: str, x: ExprLike) -> Expr:
    node = as_node(x)
    if not node.dtype.is_integer:
        raise definition_error(f"pu.{name} needs an integer, not {node.dtype}; pu.cast or pu.bitcast it")
    return math_call(name, node)
