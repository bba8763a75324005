"""Expands math functions into branch-free arithmetic whose accuracy doesn't depend on the driver.

Only what Vulkan guarantees is assumed: correctly rounded +, - and *, division to 2.5 ULP, InverseSqrt to 2 ULP, Sqrt
as the reciprocal of that, and Exp2 to 3 + 2|x| ULP. Multiply-adds may or may not be fused, and subnormals may be zero.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pumice.runtime.dtypes import f32, f64, i32

from ...ir.expressions import MathCall
from ...ir.node import Node, index_type
from . import bits, exponential, floats, logarithm, powers, remainders, rounding, trigonometry
from .coefficients import LN2
from .exponential import LOG2_E
from .terms import Term, at_most, fma, native, select, strict_add, strict_fma, strict_mul

Formulas = dict[str, Callable[..., Term]]


def _by_name(*functions: Callable[..., Term]) -> Formulas:
    return {function.__name__: function for function in functions}


_ON_INTEGERS: Formulas = {
    "abs": lambda x: x.maximum(0 - x),
    "sign": lambda x: x.minimum(1).maximum(-1) if x.dtype.is_signed else x.minimum(1),
    "power": powers.integer_power,
    **_by_name(bits.popcount, bits.clz),
}

_ON_FLOATS: Formulas = {
    **_by_name(exponential.exp, exponential.exp2, exponential.expm1, exponential.sigmoid),
    **_by_name(exponential.sinh, exponential.cosh, exponential.tanh, exponential.erf, exponential.erfc),
    **_by_name(logarithm.log, logarithm.log2, logarithm.log10, logarithm.log1p),
    **_by_name(logarithm.arcsinh, logarithm.arccosh, logarithm.arctanh),
    **_by_name(trigonometry.sin, trigonometry.cos, trigonometry.tan),
    **_by_name(trigonometry.arcsin, trigonometry.arccos, trigonometry.arctan, trigonometry.arctan2),
    **_by_name(powers.sqrt, powers.rsqrt, powers.cbrt, powers.hypot, powers.power),
    **_by_name(remainders.fmod, remainders.remainder, remainders.floor_divide),
    **_by_name(floats.isnan, floats.isinf, floats.isfinite, floats.signbit, floats.copysign, fma, abs),
    **_by_name(rounding.floor, rounding.ceil, rounding.trunc, rounding.rint, strict_add, strict_mul),
    "sign": lambda x: select(x.equals(0), 0, select(abs(x) > 0, floats.copysign(x.like(1), x), x)),
    "lerp": lambda start, end, weight: strict_fma(weight, end, strict_fma(-weight, start, start)),
}

# The device's own instructions, which exist only for f32.
_FAST: Formulas = {
    "exp": lambda x: native("Exp2", x * LOG2_E),
    "exp2": partial(native, "Exp2"),
    "log": lambda x: native("Log2", x) * float(LN2),
    "log2": partial(native, "Log2"),
    "sin": partial(native, "Sin"),
    "cos": partial(native, "Cos"),
    "tanh": lambda x: fma(1 / (native("Exp2", at_most(x, 20) * (2 * LOG2_E)) + 1), -2, 1),
    "power": lambda base, exponent: native("Exp2", exponent * native("Log2", base)),
    "sigmoid": lambda x: 1 / (1 + native("Exp2", x * -LOG2_E)),
}
# The error of these fast forms is far smaller than that of rounding to 16 bits, so f16 and bf16 always use them.
_FAST_ENOUGH_FOR_16_BITS = frozenset({"exp", "exp2", "sigmoid"})


def expand_math(node: MathCall, args: tuple[Node, ...]) -> Node:
    """The MATH `node` on the operands `args`. Every target gets the same formulas, and so the same bounds."""
    name, dtype = node.name.removeprefix("fast_"), args[0].dtype
    if not dtype.is_float:
        integers = [Term(arg).cast(i32 if arg.dtype is index_type else arg.dtype) for arg in args]
        return _ON_INTEGERS[name](*integers).node
    operands = [Term(arg).cast(f64 if dtype is f64 else f32) for arg in args]
    if dtype.bits == 16 and node.name in _FAST_ENOUGH_FOR_16_BITS:
        result = floats.keeping_nan(operands[0], _FAST[name](*operands))
    else:
        result = (_FAST if name != node.name and dtype is not f64 else _ON_FLOATS)[name](*operands)
    return result.cast(node.dtype).node
