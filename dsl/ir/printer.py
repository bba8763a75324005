"""Expressions and statements as text, for people."""

from __future__ import annotations

from collections.abc import Iterator

from . import statements as st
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
        return _access(value[0], ", ".join(plain[:-1]), value[1]) + _condition(node.args[-1])
    if op is Op.LANE:
        return f"{plain[0]}.{value}"
    if op is Op.REDUCE:
        return f"{value[0]}({', '.join(plain + [axis.value.name for axis in value[1]])})"
    name = value if op in (Op.MATH, Op.NATIVE) else node.dtype.name if op is Op.CAST else op.name.lower()
    return f"{name}({', '.join(plain)})"


def _access(buffer: st.Buffer, index: object, lanes: int = 1) -> str:
    return f"{buffer.name}[{index}{f' :+{lanes}' if lanes > 1 else ''}]"


def _condition(guard: Node) -> str:
    return "" if guard is TRUE else f" if {guard}"


def format_body(body: st.Body) -> str:
    return "\n".join(_lines(body, ""))


def _lines(body: st.Body, indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + _heading(statement)
        if isinstance(statement, st.For | st.If):
            yield from _lines(statement.body, indent + "  ")
        if isinstance(statement, st.If) and statement.otherwise:
            yield indent + "else:"
            yield from _lines(statement.otherwise, indent + "  ")


def _heading(s: st.Statement) -> str:
    match s:
        case st.For():
            return f"{s.kind.value} {s.var} in {s.extent}:"
        case st.If():
            return f"if {s.condition}:"
        case st.Let():
            return f"let {s.var} = {s.value}"
        case st.Store():
            return f"{_access(s.buffer, s.index, len(s.values))} = {', '.join(map(str, s.values))}{_condition(s.guard)}"
        case st.Atomic():
            return f"atomic {s.op.name.lower()}({_access(s.buffer, s.index)}, {s.value}){_condition(s.guard)}"
        case st.StoreTexel():
            return f"{_access(s.buffer, s.coordinates)} = {s.values}{_condition(s.guard)}"
        case st.Barrier():
            return "barrier"
        case st.FragmentFill():
            return f"{_access(s.fragments, s.slot)} = {s.value}"
        case st.FragmentMove():
            memory = f"{_access(s.buffer, s.index)} by {'columns' if s.column_major else 'rows'} of {s.stride}"
            return f"{_access(s.fragments, s.slot)} {'->' if s.store else '<-'} {memory}"
        case st.FragmentMultiply():
            c, a, b = (_access(buffer, slot) for buffer, slot in zip((s.accumulator, s.a, s.b), s.slots))
            return f"{c} += {a} @ {b}"
