"""Math functions, under NumPy's names. docs/math.md has their error bounds.

Integers become f32, except where a function says that it takes them.
"""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.dtypes import bool_

from ..ir.index import FALSE, TRUE
from ..ir.node import Node
from .expr import ComplexExpr, Expr, ExprLike, as_complex, as_node, float_operands, is_complex, math_call, raised

Unary = Callable[[ExprLike], Expr]
Binary = Callable[[ExprLike, ExprLike], Expr]


def _named(function: Callable[..., Expr], name: str, doc: str) -> Callable[..., Expr]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _unary(name: str, doc: str) -> Unary:
    return _named(lambda x: math_call(name, *float_operands(x)), name, doc)


def _binary(name: str, doc: str) -> Binary:
    return _named(lambda a, b: math_call(name, *float_operands(a, b)), name, doc)


def _rounding(name: str, doc: str) -> Unary:
    def apply(x: ExprLike) -> Expr:
        node = as_node(x)
        return math_call(name, node) if node.dtype.is_float else Expr(node)

    return _named(apply, name, f"{doc} The type is kept, and integers are left alone.")


def _predicate(name: str, for_integers: Node, doc: str) -> Unary:
    def apply(x: ExprLike) -> Expr:
        node = as_node(x)
        return math_call(name, node, dtype=bool_) if node.dtype.is_float else Expr(for_integers)

    return _named(apply, name, doc)


exp2 = _unary("exp2", "2 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tan = _unary("tan", "The tangent of x radians.")
arcsin = _unary("arcsin", "The inverse sine, in [-pi/2, pi/2].")
arccos = _unary("arccos", "The inverse cosine, in [0, pi].")
arctan = _unary("arctan", "The inverse tangent, in [-pi/2, pi/2].")
arctan2 = _binary("arctan2", "arctan2(y, x) is the angle of the point (x, y), in [-pi, pi].")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
arcsinh = _unary("arcsinh", "The inverse hyperbolic sine.")
arccosh = _unary("arccosh", "The inverse hyperbolic cosine.")
arctanh = _unary("arctanh", "The inverse hyperbolic tangent.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
cbrt = _unary("cbrt", "The cube root, which has the sign of x.")
hypot = _binary("hypot", "sqrt(a * a + b * b), without overflow or underflow on the way.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "1 - erf(x), accurate for large x.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
copysign = _binary("copysign", "The magnitude of a with the sign of b.")
strict_add = _binary("strict_add", "a + b, rounded as written: never fused with a product, nor reordered.")
strict_mul = _binary("strict_mul", "a * b, rounded as written: never fused with a sum, nor reordered.")
fmod = _binary("fmod", "The remainder of a / b with the sign of a. `%` gives the one with the sign of b.")

floor = _rounding("floor", "Rounds down.")
ceil = _rounding("ceil", "Rounds up.")
trunc = _rounding("trunc", "Rounds towards zero.")
rint = _rounding("rint", "Rounds to the nearest whole number, and ties to the even one.")
round = rint

isnan = _predicate("isnan", FALSE, "Whether x is NaN.")
isinf = _predicate("isinf", FALSE, "Whether x is infinite.")
isfinite = _predicate("isfinite", TRUE, "Whether x is neither NaN nor infinite.")

fast_exp = _unary("fast_exp", "`exp` at the device's own speed and accuracy.")
fast_exp2 = _unary("fast_exp2", "`exp2` at the device's own speed and accuracy.")
fast_log = _unary("fast_log", "`log` of a positive x, with an absolute error bound near 1.")
fast_log2 = _unary("fast_log2", "`log2` of a positive x, with an absolute error bound near 1.")
fast_sin = _unary("fast_sin", "`sin` of an x in [-pi, pi], with an absolute error bound.")
fast_cos = _unary("fast_cos", "`cos` of an x in [-pi, pi], with an absolute error bound.")
fast_tanh = _unary("fast_tanh", "`tanh`, with an absolute error bound.")
fast_power = _binary("fast_power", "`power` of a positive base, as fast_exp2(b * fast_log2(a)).")


def exp(x: ExprLike) -> Expr:
    """e to the power x, which may be complex."""
    if not is_complex(x):
        return math_call("exp", *float_operands(x))
    z = as_complex(x)
    return ComplexExpr(cos(z.imag), sin(z.imag)) * exp(z.real)


def abs(x: ExprLike) -> Expr:
    """The magnitude, in the type of x, or in f32 if x is complex. The most negative integer wraps to itself."""
    return (as_complex(x) if is_complex(x) else Expr(as_node(x))).__abs__()


def sign(x: ExprLike) -> Expr:
    """-1, 0 or 1 in the type of x, or NaN if x is."""
    node = as_node(x)
    return Expr(node) if node.dtype is bool_ else math_call("sign", node)


def signbit(x: ExprLike) -> Expr:
    """Whether the sign bit is set, as it is for -0.0."""
    return math_call("signbit", *float_operands(x), dtype=bool_)


def power(base: ExprLike, exponent: ExprLike) -> Expr:
    """base ** exponent. On two integers it wraps, and a negative exponent gives 0 unless the base is 1 or -1."""
    return raised(base, exponent)


def fma(a: ExprLike, b: ExprLike, c: ExprLike) -> Expr:
    """a * b + c. The device chooses whether the product is rounded."""
    return math_call("fma", *float_operands(a, b, c))


def lerp(start: ExprLike, end: ExprLike, weight: ExprLike) -> Expr:
    """start + weight * (end - start), which is exactly `start` at weight 0 and `end` at weight 1."""
    return math_call("lerp", *float_operands(start, end, weight))
