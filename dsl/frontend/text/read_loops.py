"""Reads the blocks that stand for Python's functions: the body of a `while_loop`, and the operation of a `reduce`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..reductions import reduce
from ..while_loop import while_loop
from .document import Token
from .evaluate import SyntaxEvaluator
from .syntax import Items, Statement, Syntax, Trailer, name_of, start_of

# Runs a block's statements, and gives what it yields.
RunBlock = Callable[[], Any]


def without_keyword(call: Trailer, keyword: str) -> tuple[Trailer, Syntax | None]:
    """Takes out an argument that may use the block's own names, and so can't be evaluated yet."""
    given = [value for name, value in call.keywords if name.value == keyword]
    if len(given) != 1:
        return call, None
    return replace(call, keywords=[each for each in call.keywords if each[0].value != keyword]), given[0]


def read_while_loop(reader: SyntaxEvaluator, statement: Statement, call: Trailer, run: RunBlock) -> Any:
    """The names on the left are the current values inside the block, and the final ones after it."""
    at, names = start_of(statement.value), reader.targets(statement)
    call, condition = without_keyword(call, "condition")
    if condition is None:
        raise reader.error(at, "a loop needs a condition: `n = while_loop(condition=n < 9, init=0, max_steps=9) { }`")

    def arguments(init: Any, max_steps: Any) -> tuple[Any, Any]:
        return init, max_steps

    def body(*values: Any) -> Any:
        _bind_all(reader, names, values, at)
        return run()

    results = reader.attempt(
        at, while_loop, lambda *_: reader.value(condition), body, *reader.call(at, arguments, call)
    )
    _unbind(reader, names)
    return results


def read_reduce(reader: SyntaxEvaluator, statement: Statement, call: Trailer, run: RunBlock) -> Any:
    at = start_of(statement.value)
    call, operands = without_keyword(call, "operands")
    if not isinstance(operands, Items) or not all(map(name_of, operands.items)):
        raise reader.error(at, "name the operands: `s = reduce(a[k], k, identity=0, operands=(p, q)) { yield p + q }`")
    names = list(map(start_of, operands.items))

    def arguments(value: Any, *over: Any, identity: Any) -> tuple[Any, Any, Any]:
        return value, over, identity

    def operation(earlier: Any, later: Any) -> Any:
        _bind_all(reader, names, (*earlier, *later) if isinstance(earlier, tuple) else (earlier, later), at)
        return run()

    value, over, identity = reader.call(at, arguments, call)
    results = reader.attempt(at, reduce, value, *over, op=operation, identity=identity)
    _unbind(reader, names)
    return results


def _bind_all(reader: SyntaxEvaluator, names: Sequence[Token], values: Sequence[Any], at: Token) -> None:
    if len(names) != len(values):
        raise reader.error(at, f"there are {len(names)} names for {len(values)} values; give one name each")
    for name, value in zip(names, values):
        reader.bind(name, value)


def _unbind(reader: SyntaxEvaluator, names: Sequence[Token]) -> None:
    for name in names:
        del reader.scope[name.value]
