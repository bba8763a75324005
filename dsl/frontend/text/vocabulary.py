"""The operators, functions and directives of the text language, and how names are spelled in it.

Functions and directives are read off the Python API, so a new one needs no change here or in the grammar.
"""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, Literal

import pumice

from ... import frontend
from ...ir.node import Op
from .. import philox
from ..directives import StageSchedule
from ..expr import maximum, minimum
from ..ragged import trip_count


@dataclass(frozen=True)
class Operator:
    precedence: int  # Python's
    apply: Callable[[Any, Any], Any]
    op: Op | None = None


COMPARISON, PREFIX, ATOM = 1, 8, 10
OPERATORS = {
    "<": Operator(COMPARISON, operator.lt, Op.LT),
    "<=": Operator(COMPARISON, operator.le, Op.LE),
    ">": Operator(COMPARISON, operator.gt),
    ">=": Operator(COMPARISON, operator.ge),
    "==": Operator(COMPARISON, operator.eq, Op.EQ),
    "!=": Operator(COMPARISON, operator.ne, Op.NE),
    "|": Operator(2, operator.or_, Op.OR),
    "^": Operator(3, operator.xor, Op.XOR),
    "&": Operator(4, operator.and_, Op.AND),
    "<<": Operator(5, operator.lshift, Op.SHL),
    ">>": Operator(5, operator.rshift, Op.SHR),
    "+": Operator(6, operator.add, Op.ADD),
    "-": Operator(6, operator.sub, Op.SUB),
    "*": Operator(7, operator.mul, Op.MUL),
    "/": Operator(7, operator.truediv, Op.DIV),
    "//": Operator(7, operator.floordiv, Op.FLOOR_DIV),
    "%": Operator(7, operator.mod, Op.MOD),
    "**": Operator(9, operator.pow),
}
LITERALS = {
    "true": True, "false": False, "none": None, "True": True, "False": False, "None": None,
    "inf": float("inf"), "nan": float("nan"),
}  # fmt: skip
RESERVED = frozenset({"let", "yield", *LITERALS})
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add, "mul": operator.mul, "minimum": minimum, "maximum": maximum,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
}  # fmt: skip

RANDOM: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (philox.uniform, philox.normal, philox.bits, philox.philox)
}

# What a bare name means when it is passed to a parameter.
Kind = Literal["dtype", "loop", "level", "word", "operation", "value"]
_NOT_FUNCTIONS = ("located", "vars", "fold", "while_loop", "interpret", "deferred_constant")


@dataclass(frozen=True)
class ParameterKinds:
    parameters: tuple[inspect.Parameter, ...]
    kinds: dict[str, Kind]
    python: inspect.Signature

    def usage(self, name: str) -> str:
        def spelled(parameter: inspect.Parameter) -> str:
            if parameter.default is not parameter.empty:
                return f"{parameter.name}={literal(parameter.default)}"
            return f"{parameter.name}..." if parameter.kind is parameter.VAR_POSITIONAL else parameter.name

        return f"{name}({', '.join(map(spelled, self.parameters))})"


@cache
def signature(function: Callable[..., Any]) -> ParameterKinds:
    whole = inspect.signature(function)
    parameters = tuple(parameter for parameter in whole.parameters.values() if parameter.name != "self")
    kinds = {parameter.name: _kind(str(parameter.annotation)) for parameter in parameters}
    return ParameterKinds(parameters, kinds, whole.replace(parameters=parameters))


def _kind(annotation: str) -> Kind:
    if "DType" in annotation:
        return "dtype"
    if "Callable" in annotation:
        return "operation"
    if "StageSchedule" in annotation:
        return "level"
    if "Loop" in annotation or annotation == "Var":
        return "loop"
    return "word" if annotation.startswith(("Literal", "Tail", "str")) else "value"


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """Every function of the front end that `pumice` exports, and one that only printed gradients need."""
    exported = set(pumice.__all__).difference(_NOT_FUNCTIONS)  # type: ignore[attr-defined]
    modules = [import_module(f".{m.name}", frontend.__name__) for m in iter_modules(frontend.__path__) if not m.ispkg]
    return {"trip_count": trip_count} | {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if name in exported and inspect.isfunction(value) and value.__module__ == module.__name__
    }


@cache
def directives() -> dict[str, Callable[..., Any]]:
    return {name: method for name, method in vars(StageSchedule).items() if callable(method) and name[0] != "_"}


def spelling(name: str) -> str:
    """A name as it is if it is an identifier, and otherwise in backticks."""
    if name.isascii() and name.isidentifier() and name not in RESERVED:
        return name
    return "`" + literal(name)[1:-1].replace("`", "\\u0060") + "`"


def literal(value: object) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    return getattr(value, "__name__", None) or repr(value).lower()


def listing(items: Iterable[str]) -> str:
    """A tuple."""
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


class Namer:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._last: dict[str, int] = {}

    def fresh(self, stem: str, separator: str = "_") -> str:
        """`stem`, with a number after it if that is taken or there is no separator."""
        name = stem
        while name in self._taken or (name == stem and not separator):
            self._last[stem] = self._last.get(stem, 0) + 1
            name = f"{stem}{separator}{self._last[stem]}"
        self._taken.add(name)
        return name
