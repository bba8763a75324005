"""Arithmetic on the sizes of an ONNX graph, and the conditions on them that reading the graph relied on.

A size is an int or a SymPy polynomial. Every symbol is at least 1, and has a hint: its value in the call that is being
read. A question that algebra can't settle is answered from the hints, and the answer becomes a guard.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

import pumice as pu
import sympy  # type: ignore[import-untyped]

from ..nn.importer.symbols import FloorDiv, at_least, at_most, evaluate

Number: TypeAlias = Any  # an int, or an expression of SymPy's


class Min(sympy.Function):  # type: ignore[misc]
    """Unlike SymPy's own, it doesn't try to compare its operands, which is very slow."""

    is_integer = True


class Max(sympy.Function):  # type: ignore[misc]
    is_integer = True


class Undecided(Exception):
    """The answer would need a guard, and none may be added just now."""


@lru_cache(maxsize=4096, typed=True)
def normal(number: Number) -> Number:
    """The one spelling of a size: an int if it is fixed, and otherwise multiplied out."""
    if isinstance(number, int):
        return number
    expanded = sympy.expand(number)
    return int(expanded) if expanded.is_Integer else expanded


@lru_cache(maxsize=4096)
def least(number: Number) -> float:
    """A number that the size is never below, whatever its symbols are."""
    number = normal(number)
    if isinstance(number, int):
        return number
    if number.is_Symbol:
        return 1
    if isinstance(number, Min | Max):
        return (min if isinstance(number, Min) else max)(map(least, number.args))
    if isinstance(number, FloorDiv):
        numerator, divisor = number.args
        if divisor.is_Integer and math.isfinite(least(numerator)):
            return least(numerator) // int(divisor)
        return 0 if least(numerator) >= 0 else -math.inf
    # Each variable is written as its least value plus something that isn't negative.
    variables = {factor.as_base_exp()[0] for term in _terms(number) for factor in sympy.Mul.make_args(term)} - {1}
    if not all(math.isfinite(least(each)) for each in variables):
        return -math.inf
    terms = _terms(sympy.expand(number.xreplace({each: sympy.Dummy() + least(each) for each in variables})))
    constant = terms.pop(1, 0)
    return int(constant) if all(coefficient >= 0 for coefficient in terms.values()) else -math.inf


def _terms(number: Number) -> dict[Any, Any]:
    return dict(sympy.sympify(number).as_coefficients_dict())


@lru_cache(maxsize=4096)
def floor_div(a: Number, b: Number) -> Number:
    """`a // b` for a positive `b`. Whole multiples move out, so `(n - 1) // 2 + 1` and `(n + 1) // 2` are alike."""
    a, b = normal(a), normal(b)
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if not isinstance(b, int):
        quotient, denominator = sympy.fraction(sympy.cancel(a / b))
        if denominator.is_Integer and sympy.denom(sympy.together(quotient)) == 1:
            return floor_div(quotient, denominator)
        return FloorDiv(a, b)
    terms = _terms(a)
    whole, constant = divmod(int(terms.pop(1, 0)), b)
    whole += sum(term * (coefficient // b) for term, coefficient in terms.items() if coefficient % b == 0)
    left = {term: int(coefficient) for term, coefficient in terms.items() if coefficient % b}
    if not left:
        return normal(whole)
    common = math.gcd(b, *left.values())
    rest, b = sum(term * (coefficient // common) for term, coefficient in left.items()), b // common
    if isinstance(rest, FloorDiv) and rest.args[1].is_Integer:
        return normal(whole + floor_div(rest.args[0] + constant // common * rest.args[1], b * rest.args[1]))
    return normal(whole + FloorDiv(rest + constant // common, b))


def ceil_div(a: Number, b: Number) -> Number:
    return floor_div(a + b - 1, b)


def smaller(a: Number, b: Number) -> Number:
    a, b = normal(a), normal(b)
    return a if least(b - a) >= 0 else b if least(a - b) >= 0 else Min(*sorted((a, b), key=str))


def larger(a: Number, b: Number) -> Number:
    a, b = normal(a), normal(b)
    return b if least(b - a) >= 0 else a if least(a - b) >= 0 else Max(*sorted((a, b), key=str))


def unused_name(name: str, taken: Collection[str]) -> str:
    return next(each for n in range(len(taken) + 1) if (each := f"{name}_{n}" if n else name) not in taken)


class SizeFacts:
    """The symbols with their hints, and the guards: `required` lists the conditions under which the graph is right."""

    def __init__(self) -> None:
        self.hints: dict[Any, int] = {}
        self.required: list[Any] = []
        self.may_guard = True

    def new_symbol(self, name: str, hint: int) -> Any:
        symbol = _symbol(unused_name(name, {each.name for each in self.hints}))
        self.hints[symbol] = hint
        self.required.append(at_least(symbol, 1))
        return symbol

    def hint(self, number: Number) -> int:
        return number if isinstance(number, int) else int(evaluate(number, self.hints))

    @contextmanager
    def without_guards(self) -> Iterator[None]:
        """A question that needs a guard raises Undecided instead."""
        before, self.may_guard = self.may_guard, False
        try:
            yield
        finally:
            self.may_guard = before

    def _guard(self, condition: Any) -> None:
        if not self.may_guard:
            raise Undecided
        self.required.append(condition)

    def is_at_most(self, a: Number, b: Number) -> bool:
        gap = normal(b - a)
        if least(gap) >= 0 or least(-gap) > 0:
            return least(gap) >= 0
        holds = self.hint(gap) >= 0
        shift, rest = gap.as_coeff_Add()
        self._guard(at_least(rest, -shift) if holds else at_most(rest, -shift - 1))
        return holds

    def is_equal(self, a: Number, b: Number) -> bool:
        gap = normal(b - a)
        if gap == 0 or least(gap) > 0 or least(-gap) > 0:
            return bool(gap == 0)
        holds = self.hint(gap) == 0
        self._guard((sympy.Eq if holds else sympy.Ne)(a, b, evaluate=False))
        return holds

    def fixed(self, number: Number) -> int:
        """The size as an int. The graph then serves only calls in which it has that value."""
        self.is_equal(number, self.hint(number))
        return self.hint(number)

    def require_equal(self, a: Number, b: Number, what: str) -> None:
        if not self.is_equal(a, b):
            raise pu.ArgumentError(f"{what} must be equal, but are {self.hint(a)} and {self.hint(b)}")

    def quotient(self, a: Number, b: Number) -> Number:
        """`a // b`, whatever the sign of `b`."""
        if self.is_at_most(1, b):
            return floor_div(a, b)
        if self.is_equal(b, 0):
            raise pu.ArgumentError("a size is divided by zero")
        return floor_div(-a, -b)

    def of_extent(self, extent: Any) -> Number:
        """An extent that an operator's definition computed in the language."""
        return self._of_node(extent.node) if isinstance(extent, pu.Expr) else int(extent)

    def _of_node(self, node: Any) -> Number:
        if node.op.name == "SELECT":
            return self._of_node(node.args[1 if self._of_node(node.args[0]) else 2])
        match node.op.name, [self._of_node(each) for each in node.args]:
            case "CONST", _:
                return int(node.value)
            case "SIZE", _:
                return _symbol(node.dimension.name)
            case "CAST", [a]:
                return a
            case "NEG", [a]:
                return normal(-a)
            case "ADD", [a, b]:
                return normal(a + b)
            case "SUB", [a, b]:
                return normal(a - b)
            case "MUL", [a, b]:
                return normal(a * b)
            case "FLOOR_DIV", [a, b]:
                return self.quotient(a, b)
            case "MOD", [a, b]:
                return normal(a - b * self.quotient(a, b))
            case "MIN", [a, b]:
                return smaller(a, b)
            case "MAX", [a, b]:
                return larger(a, b)
            case "LT", [a, b]:
                return int(not self.is_at_most(b, a))
            case "LE", [a, b]:
                return int(self.is_at_most(a, b))
            case "EQ", [a, b]:
                return int(self.is_equal(a, b))
            case "NE", [a, b]:
                return int(not self.is_equal(a, b))
        raise pu.UnsupportedError(f"the size {node} is not plain arithmetic")


def _symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)
