"""Expressions as text, for people."""

from __future__ import annotations

from typing import Any

from .index import TRUE
from .node import Node, Op, walk

INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOOR_DIV: "//", Op.MOD: "%", Op.AND: "&", Op.OR: "|",
    Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!=", Op.PRODUCT: "*",
}  # fmt: skip
_COMPOUND = {*INFIX, Op.SUM, Op.NONNEGATIVE}
# A shared graph can be exponentially long as a tree.
_LONGEST = 400


def format_node(root: Node) -> str:
    text: dict[Node, str] = {}
    for node in walk((root,)):
        plain = [text[arg] for arg in node.args]
        grouped = [f"({text[arg]})" if arg.op in _COMPOUND else text[arg] for arg in node.args]
        line = _format_one(node, plain, grouped)
        text[node] = line if len(line) <= _LONGEST else line[:_LONGEST] + "…"
    return text[root]


def _format_one(node: Node, plain: list[str], grouped: list[str]) -> str:
    op, value = node.op, node.value
    if op in INFIX:
        return f" {INFIX[op]} ".join(grouped)
    if op in (Op.CONST, Op.VAR):
        return str(value)
    if op in (Op.SIZE, Op.PARAM, Op.RVAR, Op.LOCAL):
        return str(value.name)
    if op is Op.BUILTIN:
        return f"{value.kind.name.lower()}.{'xyz'[value.axis]}"
    if op is Op.UNIFORM:
        return f"uniform[{value.position}]"
    if op is Op.SUM:
        terms = [f"{c}*{atom}".removeprefix("1*") if c != -1 else f"-{atom}" for atom, c in zip(grouped, value[0])]
        return " + ".join(terms + [str(value[1])] * bool(value[1])).replace("+ -", "- ")
    if op is Op.NONNEGATIVE:
        return f"{plain[0]} >= 0"
    if op is Op.CALL:
        return f"{value[0].name}[{', '.join(plain)}]"
    if op in (Op.LOAD, Op.TEXEL):
        return format_access(value[0], ", ".join(plain[:-1]), value[1]) + format_guard(node.args[-1])
    if op is Op.LANE:
        return f"{plain[0]}.{value}"
    if op is Op.REDUCE:
        return f"{value[0]}({', '.join(plain + [axis.value.name for axis in value[1]])})"
    name = value if op in (Op.MATH, Op.NATIVE) else node.dtype.name if op is Op.CAST else op.name.lower()
    return f"{name}({', '.join(plain)})"


def format_access(buffer: Any, index: object, lanes: int = 1) -> str:
    return f"{buffer.name}[{index}{f' :+{lanes}' if lanes > 1 else ''}]"


def format_guard(guard: Node) -> str:
    return "" if guard is TRUE else f" if {guard}"
