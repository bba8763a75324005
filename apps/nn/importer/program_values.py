"""Conditions on sizes, in the form in which a Program tests them before each call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import pumice as pu
from pumice.toolkit import HostValue

from .symbols import integer_form

_FOLDS: dict[str, Any] = {
    "Add": "add", "Mul": "mul", "FloorDiv": "div", "CleanDiv": "div", "Mod": "mod", "PythonMod": "mod", "Min": "min",
    "Max": "max", "And": "min", "Or": "max", "Equality": "eq", "StrictLessThan": "lt", "Identity": "add",
}  # fmt: skip


class ProgramValues:
    """Appends SymPy expressions to the values that a runtime computes before each call."""

    def __init__(self, program: pu.Program, params: Mapping[str, str]) -> None:
        self.values = list(program.values)
        # How each symbol is read: as one of the Program's sizes, or as one of its inputs.
        self.sizes = {size.name: ("size", position) for position, size in enumerate(program.sizes)}
        inputs = [each.name for each in program.inputs]
        self.sizes |= {symbol: ("param", inputs.index(name)) for symbol, name in params.items()}

    def _add(self, op: Any, *operands: int) -> Any:
        self.values.append(HostValue(op, operands))
        return len(self.values) - 1

    def _negation(self, condition: int) -> Any:
        return self._add("eq", condition, self._add("const", 0))

    def add(self, expr: Any) -> Any:
        if expr.is_Symbol:
            return self._add(*self.sizes[expr.name])
        if expr.is_Integer:
            return self._add("const", int(expr))
        if (simpler := integer_form(expr)) is not None:
            return self.add(simpler)
        kind = type(expr).__name__
        if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return reduce(lambda a, b: self._add("mul", a, b), [self.add(expr.args[0])] * int(expr.args[1]))
        operands = [self.add(argument) for argument in expr.args]
        match kind:
            case "Not":
                return self._negation(*operands)
            case "Unequality":
                return self._negation(self._add("eq", *operands))
            case "StrictGreaterThan":
                return self._add("lt", *reversed(operands))
            case "LessThan":
                return self._negation(self._add("lt", *reversed(operands)))
            case "GreaterThan":
                return self._negation(self._add("lt", *operands))
        if kind not in _FOLDS:
            raise pu.UnsupportedError("it is not integer arithmetic")
        return reduce(lambda a, b: self._add(_FOLDS[kind], a, b), operands)
