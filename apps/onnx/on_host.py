"""NumPy's versions of the operators that compute shapes, so that reading a graph can follow such a computation.

They work on small arrays of objects, whose elements are sizes. A float is followed only while it is exact, as a
rational multiple of sizes, which covers `floor(float(height) * 0.5)`. Whatever can't be followed raises Undecided.

    Concat(Gather(Shape(x), [0]), [-1])    becomes    [batch, -1]
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pumice as pu
import sympy  # type: ignore[import-untyped]
from numpy.typing import NDArray

from .sizes import Number, SizeFacts, Undecided, ceil_div, floor_div, larger, normal, smaller

_EXACT_FLOATS = 1 << 12  # the largest numerator and denominator of a float that is followed


def _run(x: NDArray[Any], axis: int, first: int, length: int, step: int) -> NDArray[Any]:
    return x[(*[slice(None)] * axis, slice(first, None, step))][(*[slice(None)] * axis, slice(length))]


def _taken(x: NDArray[Any], axis: int, indices: Any) -> Any:
    places = np.asarray(indices)
    if not all(isinstance(place, int) and -x.shape[axis] <= place < x.shape[axis] for place in places.ravel().tolist()):
        raise Undecided
    return np.take(x, places.astype(np.intp), axis)


# These only move elements, so they also fold constants of any size, mostly without a copy.
MOVES: dict[str, Callable[..., Any]] = {
    "aten::reshape.default": np.reshape,
    "aten::permute.default": np.transpose,
    "aten::expand.default": np.broadcast_to,
    "aten::cat.default": np.concatenate,
    "aten::select.int": _taken,
    "onnx::take": _taken,
    "onnx::take_run": _run,
}


def as_sizes(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "Obiu":
        return array.astype(object)
    if array.dtype.kind != "f" or array.itemsize < 4:
        raise Undecided
    return np.array([_exact(each) for each in array.ravel().tolist()], object).reshape(array.shape)


def _exact(number: Any) -> Number:
    if not isinstance(number, float):
        return number
    if not math.isfinite(number) or max(map(abs, number.as_integer_ratio())) > _EXACT_FLOATS:
        raise Undecided
    return normal(sympy.Rational(number))


def _fraction(number: Number) -> tuple[Number, int]:
    numerator, denominator = sympy.fraction(sympy.together(number))
    if not denominator.is_Integer:
        raise Undecided
    return normal(numerator), int(denominator)


def _unrounded(number: Number) -> Number:
    """A quotient such as `n / 3` may be rounded to an integer, but any other use would see the float's own error."""
    if not isinstance(number, int) and _fraction(number)[1].bit_count() != 1:
        raise Undecided
    return number


def _whole(number: Number) -> Number:
    if not isinstance(number, int) and _fraction(number)[1] != 1:
        raise Undecided
    return number


def _truncated(facts: SizeFacts, a: Number, b: Number) -> Number:
    if facts.is_at_most(b, 0):
        if facts.is_equal(b, 0):
            raise Undecided
        a, b = -a, -b
    return floor_div(a, b) if facts.is_at_most(0, a) else -floor_div(-a, b)


def _divided(facts: SizeFacts, a: Number, b: Number, rounding_mode: str | None) -> Number:
    if b == 0:
        raise Undecided
    if rounding_mode is None:
        return _unrounded(a) / sympy.sympify(_unrounded(b))
    return (facts.quotient if rounding_mode == "floor" else lambda *both: _truncated(facts, *both))(a, b)


def _converted(facts: SizeFacts, a: Number, dtype: pu.DType) -> Number:
    if dtype is pu.bool_:
        return not facts.is_equal(_whole(a), 0)
    if dtype.bits < 32 or dtype.kind == "uint":
        raise Undecided
    return a + 0 if dtype.is_float else _truncated(facts, *_fraction(a + 0))


# Each takes the facts, and then one element of each of the operator's arguments.
_ELEMENTWISE: dict[str, Callable[..., Number]] = {
    "aten::add.Tensor": lambda facts, a, b, alpha: _unrounded(a) + _unrounded(b),
    "aten::sub.Tensor": lambda facts, a, b, alpha: _unrounded(a) - _unrounded(b),
    "aten::mul.Tensor": lambda facts, a, b: _unrounded(a) * _unrounded(b),
    "aten::div.Tensor": _divided,
    "aten::remainder.Tensor": lambda facts, a, b: _whole(a) - _whole(b) * _divided(facts, a, b, "floor"),
    "aten::neg.default": lambda facts, a: -a,
    "aten::abs.default": lambda facts, a: larger(_whole(a), -a),
    "aten::floor.default": lambda facts, a: floor_div(*_fraction(a)),
    "aten::ceil.default": lambda facts, a: ceil_div(*_fraction(a)),
    "aten::maximum.default": lambda facts, a, b: larger(_whole(a), _whole(b)),
    "aten::minimum.default": lambda facts, a, b: smaller(_whole(a), _whole(b)),
    "aten::eq.Tensor": lambda facts, a, b: facts.is_equal(_whole(a), _whole(b)),
    "aten::le.Tensor": lambda facts, a, b: facts.is_at_most(_whole(a), _whole(b)),
    "aten::ge.Tensor": lambda facts, a, b: facts.is_at_most(_whole(b), _whole(a)),
    "aten::lt.Tensor": lambda facts, a, b: not facts.is_at_most(_whole(b), _whole(a)),
    "aten::gt.Tensor": lambda facts, a, b: not facts.is_at_most(_whole(a), _whole(b)),
    "aten::logical_not.default": lambda facts, a: not a,
    "aten::logical_and.default": lambda facts, a, b: a and b,
    "aten::logical_or.default": lambda facts, a, b: a or b,
    "aten::where.self": lambda facts, test, a, b: a if test else b,
    "aten::to.dtype": _converted,
}
_REDUCTIONS = {"aten::prod.dim_int": np.multiply, "aten::sum.dim_IntList": np.add}


def can_follow(kind: str) -> bool:
    return kind in MOVES or kind in _ELEMENTWISE or kind in _REDUCTIONS


def followed(facts: SizeFacts, kind: str, arguments: list[Any]) -> NDArray[Any]:
    """The operator's result, given its arguments in order, with an array of sizes for each tensor."""
    if kind in MOVES:
        found = MOVES[kind](*arguments)
    elif kind in _REDUCTIONS:
        x, axes, keepdim, dtype = arguments
        if not dtype.is_integer:
            raise Undecided
        found = _REDUCTIONS[kind].reduce(x, tuple(axes), keepdims=keepdim, initial=_REDUCTIONS[kind].identity)
    else:
        operands = np.broadcast_arrays(*[np.array(_exact(each), object) for each in arguments])
        elements = [_ELEMENTWISE[kind](facts, *each) for each in zip(*[operand.flat for operand in operands])]
        found = np.array(elements, object).reshape(operands[0].shape)
    array = np.array(found, object)
    return np.array([normal(each) for each in array.flat], object).reshape(array.shape)
