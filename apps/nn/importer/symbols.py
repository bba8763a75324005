"""Arithmetic on dynamic sizes. A reader records it in SymPy; here it becomes the language's, or a number at a call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import pumice as pu
import sympy  # type: ignore[import-untyped]
from pumice.toolkit import MAX_EXTENT

from ..sizes import exact_ratio


class FloorDiv(sympy.Function):  # type: ignore[misc]
    """`a // b`. Functions are told apart by their names, so a reader may bring a class of its own that has this one."""

    is_integer = True

    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        if b == 1:
            return a
        return a // b if a.is_Integer and b.is_Integer and b != 0 else None


def at_most(expr: Any, limit: int) -> Any:
    return sympy.Le(expr, limit, evaluate=False)


def at_least(expr: Any, limit: int) -> Any:
    return sympy.Ge(expr, limit, evaluate=False)


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: reduce(function, args)


# These are spelled alike for Python's integers and for the language's. The keys are the names of SymPy's classes.
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _variadic(operator.add),
    "Mul": _variadic(operator.mul),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Identity": lambda x: x,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}
_PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = _INTEGER_FUNCTIONS | {
    "Max": max,
    "Min": min,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "And": lambda *args: all(args),
    "Or": lambda *args: any(args),
    "Not": operator.not_,
}


def as_expression(
    expr: Any, integer: pu.DType = pu.i32, real: pu.DType = pu.f32, named: Callable[[str], pu.Expr] = pu.Size
) -> Any:
    """A SymPy expression as a number or as a pu.Expr of Sizes, which computes in the types `integer` and `real`."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Number:
        return float(expr)
    if expr.is_Symbol:
        return named(expr.name) if integer is pu.i32 else pu.cast(integer, named(expr.name))
    if integer is pu.i32 and any(atom.is_Integer and abs(int(atom)) > pu.i32.max for atom in expr.atoms()):
        integer = pu.i64

    def converted(*parts: Any) -> list[Any]:
        return [as_expression(part, integer, real, named) for part in parts]

    if (simpler := integer_form(expr)) is not None:
        return as_expression(simpler, integer, real, named)
    kind = type(expr).__name__
    match kind:
        case "Max" | "Min":
            return reduce(pu.maximum if kind == "Max" else pu.minimum, converted(*expr.args))
        case "Pow" | "PowByNatural" | "FloatPow":
            base, exponent = converted(*expr.args)
            if isinstance(exponent, int) and exponent > 0:
                return reduce(operator.mul, [base] * exponent)
            dtype = integer if kind == "PowByNatural" else real
            return pu.power(pu.cast(dtype, base), pu.cast(dtype, exponent))
        case "IntTrueDiv" | "FloatTrueDiv":
            a, b = converted(*expr.args)
            return pu.cast(real, a) / pu.cast(real, b)
        case "And" | "Or":
            return reduce(operator.and_ if kind == "And" else operator.or_, converted(*expr.args))
        case "ToFloat":
            return pu.cast(real, *converted(*expr.args))
        case "OpaqueUnaryFn_sqrt":
            return pu.sqrt(pu.cast(real, *converted(*expr.args)))
    if kind not in _INTEGER_FUNCTIONS:
        raise pu.UnsupportedError(f"the size {expr} uses {kind}")
    return _INTEGER_FUNCTIONS[kind](*converted(*expr.args))


def integer_form(expr: Any) -> Any:
    """A rounded quotient of integers as a floor division, which is exact on any device. None for anything else.

    `ceil(n / 4)` becomes `-(-n // 4)`, and `int(1.25 * n)`, which resizing by a factor needs, becomes `5 * n // 4`.
    """
    kind = type(expr).__name__
    if kind not in ("FloorToInt", "CeilToInt", "TruncToInt"):
        return None
    factor, rest = expr.args[0].as_coeff_Mul()
    if type(rest).__name__ == "IntTrueDiv" and factor == 1:
        numerator, denominator = rest.args
    elif type(rest).__name__ == "ToFloat" and (ratio := exact_ratio(float(factor))):
        numerator, denominator = ratio[0] * rest.args[0], ratio[1]
        # A float that only nearly equals the fraction is safe only for rounding a size down.
        if ratio != float(factor).as_integer_ratio() and (kind == "CeilToInt" or not numerator.is_nonnegative):
            return None
    else:
        return None
    if kind == "CeilToInt":
        return -FloorDiv(-numerator, denominator)
    # Truncation differs from flooring only below zero.
    is_floor = kind == "FloorToInt" or type(rest).__name__ == "ToFloat" or (numerator * denominator).is_nonnegative
    return FloorDiv(numerator, denominator) if is_floor else None


def magnitude(expr: Any) -> float:
    """A bound on the absolute value of `expr` and of every part of it, whatever the sizes."""
    if not expr.args:
        return MAX_EXTENT if expr.is_Symbol else abs(float(expr))
    parts = [magnitude(argument) for argument in expr.args]
    match type(expr).__name__:
        case "Add":
            return sum(parts)
        case "Mul":
            return math.prod(max(part, 1) for part in parts)
        case "Pow" | "PowByNatural":
            return parts[0] ** parts[1] if parts[1] * math.log2(max(parts[0], 2)) < 128 else math.inf
    return max(parts)


def compared_parts(expr: Any) -> set[Any]:
    """The quotients, remainders, minima and maxima in `expr`, which would be wrong if an operand wrapped round."""
    names = "FloorDiv", "CleanDiv", "Min", "Max", "Mod", "PythonMod"
    return {part for part in sympy.preorder_traversal(expr) if type(part).__name__ in names}


def overflowing_parts(expr: Any, dtype: pu.DType) -> set[Any]:
    """The integer sums, products and powers in `expr` that some sizes could make too large for `dtype`."""
    if not expr.args or magnitude(expr) <= dtype.max:
        return set()
    grows = expr.is_integer and type(expr).__name__ in ("Add", "Mul", "Pow", "PowByNatural")
    return ({expr} if grows else set()).union(*[overflowing_parts(argument, dtype) for argument in expr.args])


def holds(condition: Any, sizes: dict[Any, Any]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except ZeroDivisionError:
        return False


def evaluate(expr: Any, sizes: dict[Any, Any]) -> Any:
    """The exact value of `expr`, as a Python number or bool.

    SymPy's own substitution is a last resort. It is slow, and some of PyTorch's functions fail in it on sizes that
    tracing assumed away, as `Mod(size - 2, 3)` does when the size is 1.
    """
    if expr.is_Symbol:
        return sizes[expr]
    if expr.is_Integer:
        return int(expr)
    if function := _PYTHON_FUNCTIONS.get(type(expr).__name__):
        return function(*[evaluate(argument, sizes) for argument in expr.args])
    return _substituted(expr, tuple(sizes.items()))


@lru_cache(maxsize=4096)
def _substituted(expr: Any, sizes: tuple[tuple[Any, Any], ...]) -> Any:
    number = expr.subs(sizes)
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)
