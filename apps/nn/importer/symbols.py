"""Dynamic sizes: from PyTorch's SymPy expressions to the language's, and to numbers at each call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import pumice as pu


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: reduce(function, args)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > 0:
        return reduce(operator.mul, [base] * exponent)
    return pu.power(pu.cast(pu.f32, base), exponent)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _variadic(operator.add),
    "Mul": _variadic(operator.mul),
    "Max": pu.maximum,
    "Min": pu.minimum,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Pow": _power,
    "PowByNatural": _power,
    "FloatPow": _power,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": lambda x: pu.cast(pu.f32, x),
    "OpaqueUnaryFn_sqrt": pu.sqrt,
    "Identity": lambda x: x,
}


def as_expression(expr: Any) -> Any:
    """A SymPy expression as a pu.Expr of Sizes, or as a number."""
    kind = type(expr).__name__
    if expr.is_Integer:
        return int(expr)
    if expr.is_Number:
        return float(expr)
    if expr.is_Symbol:
        return pu.Size(expr.name)
    if kind in ("CeilToInt", "FloorToInt") and type(expr.args[0]).__name__ == "IntTrueDiv":
        a, b = map(as_expression, expr.args[0].args)
        return a // b if kind == "FloorToInt" else -(-a // b)
    if kind == "TruncToInt" and (scaled := _whole_multiple(expr.args[0])) is not None:
        return scaled
    if kind not in _FUNCTIONS:
        raise pu.UnsupportedError(f"the size {expr} uses {kind}")
    return _FUNCTIONS[kind](*map(as_expression, expr.args))


def _whole_multiple(expr: Any) -> Any:
    """int(size * factor) in integers, as resizing by a factor needs, if the factor is a short binary fraction."""
    factor, rest = expr.as_coeff_Mul()
    numerator, denominator = float(factor).as_integer_ratio()
    if type(rest).__name__ != "ToFloat" or not 0 < numerator < 1024 or denominator > 1024:
        return None
    return as_expression(rest.args[0]) * numerator // denominator


def integer_products(expr: Any) -> set[Any]:
    """The parts of `expr` that could outgrow an i32 when its sizes don't."""
    found = {expr} if expr.is_integer and type(expr).__name__ in ("Mul", "Pow", "PowByNatural") else set()
    return found.union(*map(integer_products, expr.args))


def evaluate(expr: Any, sizes: dict[Any, Any]) -> Any:
    return sizes[expr] if expr.is_Symbol else _substituted(expr, tuple(sizes.items()))


@lru_cache(maxsize=4096)  # SymPy takes longer than a small model runs
def _substituted(expr: Any, sizes: tuple[tuple[Any, Any], ...]) -> Any:
    number = expr.subs(sizes)
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)
