"""Printing from a kernel, and checks on data."""

from __future__ import annotations

from typing import Any

from pumice.runtime.dtypes import bool_

from ..ir.effects import Effect, Notice
from ..ir.index import TRUE
from ..ir.node import Node, Op, make
from .carried import ValueTypes
from .expr import ExprLike, condition_node
from .location import definition_error

MOST_PRINTED_VALUES = 32


def print(value: ExprLike, *more: ExprLike | str, when: ExprLike | None = None) -> Any:
    """Gives `value`, and prints a line with it and `more`, which are expressions or text, where `when` holds."""
    if isinstance(value, str):
        raise definition_error('pu.print gives its first argument, so put text after it: pu.print(a[x], "at", x)')
    types = ValueTypes.of(value, "pu.print")
    first, *others = types.nodes(value, "the value")
    parts: list[str | Node] = [first, *others]
    for item in more:
        parts += [_text(item)] if isinstance(item, str) else ValueTypes.of(item, "pu.print").nodes(item, "a value")
    shown = [part for part in parts if isinstance(part, Node)]
    if len(shown) > MOST_PRINTED_VALUES:
        raise definition_error(f"pu.print shows up to {MOST_PRINTED_VALUES} values, not {len(shown)}; use several")
    notice = Notice("print", tuple(part.dtype if isinstance(part, Node) else part for part in parts))
    happens = TRUE if when is None else condition_node(when, "when=")
    return types.packed((Effect(notice, first, happens, shown), *others))


def require(condition: ExprLike, value: ExprLike, message: str) -> Any:
    """Gives `value`. If `condition` fails where that is used, the call raises a CheckError with `message`."""
    if not isinstance(message, str) or not message:
        raise definition_error('pu.require takes a condition, a value and a text, as in (i < n, i, "i is too large")')
    fails, types = make(Op.NOT, bool_, (condition_node(condition, "pu.require"),)), ValueTypes.of(value, "pu.require")
    notice = Notice("require", (_text(message),))
    return types.packed([Effect(notice, node, fails) for node in types.nodes(value, "the value")])


def _text(text: str) -> str:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise definition_error(f"{text!a} has a NUL or a lone surrogate, which C can't print; leave that out")
    return text
