"""The derivative of each math function by each of its operands."""

from __future__ import annotations

from collections.abc import Callable
from math import log, pi, sqrt
from typing import Any

from ..frontend import math as m
from ..frontend.expr import Expr, select
from ..ir.expressions import Const

# These are constant between their jumps, so no gradient passes through them.
PIECEWISE_CONSTANT = frozenset({"floor", "ceil", "trunc", "rint", "sign", "floor_divide"})
# These are finite wherever their operands are, and so are their derivatives.
ALWAYS_FINITE = frozenset({"abs", "copysign", "lerp", "fma", "tanh", "sigmoid", "erf", "erfc", "arctan", "sin", "cos"})


def _power(y: Expr, a: Expr, b: Expr, power: Callable[[Any, Any], Expr] = m.power) -> tuple[Any, ...]:
    """At a base of 0 these are the limits, where the formulas alone would give NaN."""
    by_exponent = select((a == 0) & (b >= 0), 0, y * m.log(a))
    if isinstance(b.node, Const):
        n = b.node.value
        return 0 if n == 0 else 1 if n == 1 else 2 * a if n == 2 else n * power(a, n - 1), by_exponent
    return select((a == 0) & (b == 0), 0, b * power(a, b - 1)), by_exponent


def _arctan2(y: Expr, a: Expr, b: Expr) -> tuple[Any, ...]:
    length = m.hypot(a, b)
    return select(length == 0, 0, b / length / length), select(length == 0, 0, -a / length / length)


def _remainder(y: Expr, a: Expr, b: Expr) -> tuple[Any, ...]:
    """The quotient is recovered from the result, since `a / b` may round to the other side of a jump."""
    return 1, m.rint((y - a) / b)


# Each rule takes the result `y` and the operands, and gives a derivative for each operand.
DERIVATIVES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * log(2),),
    "expm1": lambda y, x: (m.exp(x),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / (x * log(2)),),
    "log10": lambda y, x: (1 / (x * log(10)),),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sin": lambda y, x: (m.cos(x),),
    "cos": lambda y, x: (-m.sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "arcsin": lambda y, x: (m.rsqrt((1 - x) * (1 + x)),),
    "arccos": lambda y, x: (-m.rsqrt((1 - x) * (1 + x)),),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "arctan2": _arctan2,
    "sinh": lambda y, x: (m.cosh(x),),
    "cosh": lambda y, x: (m.sinh(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "arcsinh": lambda y, x: (1 / m.hypot(x, 1),),
    "arccosh": lambda y, x: (m.rsqrt(x - 1) * m.rsqrt(x + 1),),
    "arctanh": lambda y, x: (1 / ((1 - x) * (1 + x)),),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (-0.5 * y * y * y,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "hypot": lambda y, a, b: (select(y == 0, 0, a / y), select(y == 0, 0, b / y)),
    "erf": lambda y, x: (2 / sqrt(pi) * m.exp(-x * x),),
    "erfc": lambda y, x: (-2 / sqrt(pi) * m.exp(-x * x),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "abs": lambda y, x: (m.sign(x),),
    "copysign": lambda y, a, b: (m.sign(a) * m.copysign(1, b), 0),
    "fmod": _remainder,
    "remainder": _remainder,
    "power": _power,
    "strict_add": lambda y, a, b: (1, 1),
    "strict_mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1),
    "lerp": lambda y, start, end, weight: (1 - weight, weight, end - start),
    "fast_exp": lambda y, x: (y,),
    "fast_exp2": lambda y, x: (y * log(2),),
    "fast_log": lambda y, x: (1 / x,),
    "fast_log2": lambda y, x: (1 / (x * log(2)),),
    "fast_sin": lambda y, x: (m.fast_cos(x),),
    "fast_cos": lambda y, x: (-m.fast_sin(x),),
    "fast_tanh": lambda y, x: (1 - y * y,),
    "fast_power": lambda y, a, b: _power(y, a, b, m.fast_power),
}
