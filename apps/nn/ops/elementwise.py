"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable

import pumice as pu

from ..promotion import (
    LARGEST_FLOAT,
    Operand,
    convert,
    map_elements,
    pointwise,
    predicate,
    require_representable,
    result_type,
    scaling,
)
from ..registry import operator
from ..sizes import same
from ..tensor import Scalar, Tensor
from .creation import require_fill_value

Unary = Callable[[pu.Expr], pu.Expr]
Binary = Callable[[pu.Expr, pu.Expr], pu.Expr]


def unary(names: str, function: Unary, to_float: bool = False) -> Callable[[Tensor], Tensor]:
    """Registers a function of one element under each of these names."""

    def definition(x: Tensor) -> Tensor:
        return pointwise(function, x, to_float=to_float)

    return operator(*names.split())(definition)


def binary(names: str, function: Binary, to_float: bool = False) -> Callable[[Operand, Operand], Tensor]:
    def definition(x: Operand, other: Operand) -> Tensor:
        return pointwise(function, x, other, to_float=to_float)

    return operator(*names.split())(definition)


def _comparison(names: str, function: Binary) -> None:
    operator(*names.split())(lambda x, other: predicate(function, x, other))


def _logical(name: str, function: Binary) -> None:
    def truths(a: pu.Expr, b: pu.Expr) -> pu.Expr:
        return function(convert(a, pu.bool_), convert(b, pu.bool_))

    operator(name)(lambda x, other: map_elements(truths, x, other))


def _unary_predicate(name: str, function: Unary) -> None:
    operator(name)(lambda x: predicate(function, x))


def _with_bools_as_integers(function: Callable[..., pu.Expr]) -> Callable[..., pu.Expr]:
    """Wraps an arithmetic function so that it takes bools as the integers 0 and 1."""
    return lambda *values: function(*[pu.cast(pu.i32, v) if v.dtype is pu.bool_ else v for v in values])


_FLOAT_FUNCTIONS: dict[str, Unary] = {
    "exp": pu.exp, "exp2": pu.exp2, "expm1": pu.expm1, "log": pu.log, "log2": pu.log2, "log10": pu.log10,
    "log1p": pu.log1p, "sin": pu.sin, "cos": pu.cos, "tan": pu.tan, "asin": pu.arcsin, "acos": pu.arccos,
    "atan": pu.arctan, "sinh": pu.sinh, "cosh": pu.cosh, "tanh": pu.tanh, "asinh": pu.arcsinh, "acosh": pu.arccosh,
    "atanh": pu.arctanh, "sqrt": pu.sqrt, "rsqrt": pu.rsqrt, "erf": pu.erf, "erfc": pu.erfc, "sigmoid": pu.sigmoid,
    "reciprocal": lambda x: 1 / x,
}  # fmt: skip
for _name, _function in _FLOAT_FUNCTIONS.items():
    unary(_name, _function, to_float=True)
unary("angle", lambda x: pu.select(pu.isnan(x), x, pu.cast(x.dtype, x < 0) * math.pi), to_float=True)
unary("abs", _with_bools_as_integers(pu.abs))
unary("neg", python.neg)
unary("sign sgn", _with_bools_as_integers(lambda x: pu.cast(x.dtype, pu.cast(pu.i32, x > 0) - pu.cast(pu.i32, x < 0))))
unary("floor", pu.floor)
unary("ceil", pu.ceil)
unary("trunc", pu.trunc)
unary("round.default", pu.rint)
unary("bitwise_not", python.invert)
_unary_predicate("isnan", pu.isnan)
_unary_predicate("isinf", pu.isinf)
_unary_predicate("isfinite", pu.isfinite)
_unary_predicate("signbit", pu.signbit)
_unary_predicate("logical_not", lambda x: x == 0)


def truncated_quotient(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    if a.dtype.is_float:
        return pu.trunc(a / b)
    if not a.dtype.is_signed:
        return a // b
    # Dividing the magnitudes takes less work than correcting a floored quotient would.
    unsigned = {8: pu.u8, 16: pu.u16, 32: pu.u32, 64: pu.u64}[a.dtype.bits]
    size = pu.cast(a.dtype, pu.cast(unsigned, pu.abs(a)) // pu.cast(unsigned, pu.abs(b)))
    return pu.select((a < 0) ^ (b < 0), -size, size)


def _fmod(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    return pu.fmod(a, b) if a.dtype.is_float else a - truncated_quotient(a, b) * b


binary("remainder", python.mod)
binary("fmod", _fmod)
binary("maximum max.other", pu.maximum)
binary("minimum min.other", pu.minimum)
binary("fmax", _with_bools_as_integers(lambda a, b: pu.select(pu.isnan(b) | (a > b), a, b)))
binary("fmin", _with_bools_as_integers(lambda a, b: pu.select(pu.isnan(b) | (a < b), a, b)))
binary("atan2", pu.arctan2, to_float=True)
binary("hypot", pu.hypot, to_float=True)
binary("copysign", pu.copysign, to_float=True)
binary("bitwise_and __and__", python.and_)
binary("bitwise_or __or__", python.or_)
binary("bitwise_xor __xor__", python.xor)
binary("bitwise_left_shift __lshift__", python.lshift)
binary("bitwise_right_shift __rshift__", python.rshift)
_comparison("eq", python.eq)
_comparison("ne", python.ne)
_comparison("lt", python.lt)
_comparison("le", python.le)
_comparison("gt", python.gt)
_comparison("ge", python.ge)
_logical("logical_and", python.and_)
_logical("logical_or", python.or_)
_logical("logical_xor", python.xor)


@operator("round.decimals")
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return pointwise(lambda v: pu.rint(v * scale) / scale if decimals >= 0 else pu.rint(v / scale) * scale, x)


def scaled(value: pu.Expr, factor: Scalar) -> pu.Expr:
    return value if not isinstance(factor, pu.Expr) and factor == 1 else value * convert(factor, value.dtype)


def _times_alpha(value: pu.Expr, alpha: Scalar, dtype: pu.DType) -> pu.Expr:
    """PyTorch rounds the `alpha` of a sum to the type of the result."""
    return value if same(alpha, 1) else scaled(value, convert(alpha, dtype))


@operator("add")
def add(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    dtype = result_type(x, other)
    require_representable(alpha, dtype)
    return pointwise(_with_bools_as_integers(lambda a, b: a + _times_alpha(b, alpha, dtype)), x, other)


@operator("sub", "subtract")
def sub(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    dtype = result_type(x, other)
    require_representable(-alpha, dtype)
    return pointwise(lambda a, b: a - _times_alpha(b, alpha, dtype), x, other)


@operator("rsub")
def rsub(x: Operand, other: Operand, alpha: Scalar = 1) -> Tensor:
    return sub(other, x, alpha)


@operator("mul", "multiply")
def mul(x: Operand, other: Operand) -> Tensor:
    return scaling(_with_bools_as_integers(python.mul), x, other)


@operator("floor_divide")
def floor_divide(x: Operand, other: Operand) -> Tensor:
    return scaling(python.floordiv, x, other)


@operator("div", "divide", "true_divide")
def div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return scaling(python.truediv, x, other, to_float=True)
    if rounding_mode not in ("trunc", "floor"):
        raise pu.UnsupportedError(f"there is no rounding mode '{rounding_mode}'")
    return scaling(truncated_quotient if rounding_mode == "trunc" else python.floordiv, x, other)


_CHEAP_POWERS: dict[float, Unary] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: pu.sqrt,
    -0.5: pu.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@operator("pow")
def power(x: Operand, exponent: Operand) -> Tensor:
    dtype = result_type(x, exponent)
    if not isinstance(exponent, Tensor) and dtype is not pu.f32:  # PyTorch raises an f32 to a power held in f64.
        require_representable(exponent, dtype)
    if isinstance(exponent, int | float) and exponent in _CHEAP_POWERS and (dtype.is_float or exponent > 0):
        plain = _CHEAP_POWERS[exponent]
        return pointwise(_with_bools_as_integers(lambda base, _: plain(base)), x, exponent)
    return pointwise(_with_bools_as_integers(pu.power), x, exponent)


@operator("clamp", "clip")
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    steps = [(step, bound) for step, bound in ((pu.maximum, min), (pu.minimum, max)) if bound is not None]

    def limited(value: pu.Expr, *bounds: pu.Expr) -> pu.Expr:
        for (step, _), bound in zip(steps, bounds):
            value = step(value, bound)
        return value

    bounds = [bound for _, bound in steps]
    for bound in bounds:
        if not isinstance(bound, Tensor):
            require_representable(bound, result_type(x, *bounds))
    return pointwise(limited, x, *bounds)


operator("clamp_min")(lambda x, min: clamp(x, min=min))
operator("clamp_max")(lambda x, max: clamp(x, max=max))


def choose(condition: Tensor, if_true: Operand, if_false: Operand, dtype: pu.DType) -> Tensor:
    def element(test: pu.Expr, a: Scalar, b: Scalar) -> pu.Expr:
        return pu.select(convert(test, pu.bool_), convert(a, dtype), convert(b, dtype))

    return map_elements(element, condition, if_true, if_false)


@operator("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def where(condition: Tensor, self: Operand, other: Operand) -> Tensor:
    dtype = result_type(self, other)
    for value in (self, other):
        if not isinstance(value, Tensor):
            require_fill_value(value, (), dtype)
    return choose(condition, self, other, dtype)


@operator("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_representable(value, x.dtype)
    return choose(mask, value, x, x.dtype)


@operator("nan_to_num")
def nan_to_num(x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = LARGEST_FLOAT[x.dtype]

    def element(value: pu.Expr) -> pu.Expr:
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        finite = pu.select(
            pu.isinf(value), pu.select(value > 0, *[convert(v, value.dtype) for v in (high, low)]), value
        )
        return pu.select(pu.isnan(value), convert(nan or 0.0, value.dtype), finite)

    return pointwise(element, x)
