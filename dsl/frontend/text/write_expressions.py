"""Expressions as text that reads back to the very same nodes."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pumice.runtime.dtypes import DType, bool_, f32, i32
from pumice.runtime.errors import UnsupportedError

from ...ir.constant_folding import convert
from ...ir.effects import Effect
from ...ir.expressions import Call, Const, MathCall, Reduce, Symbol, While
from ...ir.index import TRUE
from ...ir.node import Node, Op, walk
from ..derived import formula_of
from ..sources import Source
from .vocabulary import ATOM, COMPARISON, OPERATORS, PREFIX, Namer, listing, literal, spelling

_SYMBOLS = {operator.op: symbol for symbol, operator in OPERATORS.items() if operator.op}
_MATH_SYMBOLS = {"floor_divide": "//", "remainder": "%"}
_FUNCTIONS = {Op.MIN: "minimum", Op.MAX: "maximum", Op.TRIP_COUNT: "trip_count"}
_REDUCTIONS = {"max": "max_over", "min": "min_over"}
# A part gets a name when it is repeated and longer than the first, or at all longer or deeper than the others.
_REPEATED_LENGTH, _LENGTH, _DEPTH = 24, 160, 16


class _Text(NamedTuple):
    text: str
    precedence: int = ATOM
    depth: int = 0


def number(value: bool | int | float, dtype: DType) -> str:
    """The shortest literal that rounds to `value`."""
    if dtype.is_float and dtype.bits < 64 and math.isfinite(value):
        with np.errstate(over="ignore"):
            narrow = np.float16(value) if dtype.name == "f16" else np.float32(value)
        if convert(short := float(str(narrow)), dtype) == value:
            value = short
    return repr(value).lower()


class ExpressionWriter:
    """Appends a `let` to `lines` for each part that would make the text too long or too deep."""

    def __init__(
        self, lines: list[str], namer: Namer, sources: Mapping[Source, str], symbols: Mapping[Node, str]
    ) -> None:
        self._lines, self._namer, self._sources, self._symbols = lines, namer, sources, symbols
        self._named: dict[Node, _Text] = {}
        self._texts: dict[Node, _Text] = {}
        self.indent = "    "

    def write(self, roots: Sequence[Node]) -> list[str]:
        def write_block(node: Node) -> bool:
            if node not in self._named and (isinstance(node, While) or (isinstance(node, Reduce) and node.operands)):
                self._while_loop(node) if isinstance(node, While) else self._reduce(node)
            return node not in self._named

        deque(walk(roots, write_block), maxlen=0)
        nodes = list(walk(roots, lambda node: node not in self._named))
        uses = Counter([*roots, *[arg for node in nodes for arg in node.args]])
        self._texts = {}
        for node in nodes:
            text = self._format(node)
            too_long = len(text.text) > (_REPEATED_LENGTH if uses[node] > 1 else _LENGTH) or text.depth > _DEPTH
            if too_long and node.args and (uses[node] > 1 or node not in roots):
                name = self._namer.fresh("t", separator="")
                self._lines.append(f"{self.indent}let {name} = {text.text}")
                self._named[node] = _Text(name)
            else:
                self._texts[node] = text
        return [self._text(root, root.dtype in (i32, f32)).text for root in roots]

    def _while_loop(self, loop: While) -> None:
        *initial, limit = self.write((*loop.initial, loop.max_steps))
        names, position = self._name_all(loop.carried, "value"), len(self._lines)
        (condition,) = self._block(loop.following, loop.condition)
        header = f"while_loop(condition={condition}, init={_one_or_tuple(initial)}, max_steps={limit})"
        self._lines.insert(position, f"{self.indent}{', '.join(names)} = {header} {{")
        self._named |= {While(loop.carried, loop.args, n): _Text(name) for n, name in enumerate(names)}

    def _reduce(self, node: Reduce) -> None:
        count, texts = len(node.terms), self.write((*node.terms, *node.identity, *node.rvars))
        value, identity, over = (
            _one_or_tuple(texts[:count]),
            _one_or_tuple(texts[count : 2 * count]),
            texts[2 * count :],
        )
        parts = [Reduce(node.kind, node.args, node.rvars, t.dtype, n, node.operands) for n, t in enumerate(node.terms)]
        operands, names = listing(self._name_all(node.operands, "operand")), self._name_all(parts, "total")
        header = f"reduce({value}, {', '.join(over)}, identity={identity}, operands={operands})"
        self._lines.append(f"{self.indent}{', '.join(names)} = {header} {{")
        self._block(node.combined)

    def _name_all(self, nodes: Sequence[Node], stem: str) -> list[str]:
        names = [self._namer.fresh(stem, separator="") for _ in nodes]
        self._named |= {node: _Text(name) for node, name in zip(nodes, names)}
        return names

    def _block(self, results: Sequence[Node], *others: Node) -> list[str]:
        """Writes the rest of a block that yields `results`. Returns the text of `others`, which may use its names."""
        outer, self.indent = self.indent, self.indent + "    "
        texts = self.write((*results, *others))
        self._lines += [f"{self.indent}yield {', '.join(texts[: len(results)])}", outer + "}"]
        self.indent = outer
        return texts[len(results) :]

    def _text(self, node: Node, weak: bool = False) -> _Text:
        if weak and isinstance(node, Const):
            text = number(node.value, node.dtype)
            return _Text(text, PREFIX if text[0] == "-" else ATOM)
        return self._named.get(node) or self._texts[node]

    def _promoted(self, operands: Sequence[Node]) -> list[_Text]:
        """Operands of one type. A literal needs none of its own if another has it, or if it is the default."""
        weak = operands[0].dtype in (i32, f32) or any(operand.op is not Op.CONST for operand in operands)
        return [self._text(operand, weak) for operand in operands]

    def _format(self, node: Node) -> _Text:
        op, args = node.op, node.args
        if isinstance(node, Const):
            text = number(node.value, node.dtype)
            return _Text(text if node.dtype is bool_ else f"{node.dtype}({text})")
        if formula := formula_of(node):
            inner = ExpressionWriter(self._lines, self._namer, self._sources, self._symbols)
            inner.indent = self.indent
            return _Text(inner.write((formula,))[0])
        if isinstance(node, Symbol):
            return _Text(spelling(self._symbols.get(node) or node.name))
        if isinstance(node, Call):
            indices = [self._text(arg, arg.dtype is i32) for arg in args]
            closing = "]" + _component_suffix(node.callee, node.component)
            return _enclosed(f"{spelling(self._sources[node.callee])}[", indices, closing)
        if isinstance(node, MathCall):
            if node.name in _MATH_SYMBOLS:
                return self._infix(_MATH_SYMBOLS[node.name], *args)
            return _enclosed(f"{node.name}(", self._promoted(args))
        if op in _SYMBOLS:
            return self._infix(_SYMBOLS[op], *args)
        if op in (Op.NEG, Op.NOT):
            operand = _grouped(self._text(args[0]), ATOM)
            return _Text(("-" if op is Op.NEG else "~") + operand.text, PREFIX, operand.depth + 1)
        if op is Op.MAX and args[0].op is Op.MIN and args[0] in self._texts:
            return _enclosed("clamp(", self._promoted((args[0].args[0], args[1], args[0].args[1])))
        if op in _FUNCTIONS:
            return _enclosed(f"{_FUNCTIONS[op]}(", self._promoted(args))
        if op is Op.SELECT:
            return _enclosed("select(", [self._text(args[0]), *self._promoted(args[1:])])
        if op in (Op.CAST, Op.BITCAST):
            return _enclosed(f"{node.dtype}(" if op is Op.CAST else f"bitcast({node.dtype}, ", [self._text(args[0])])
        if isinstance(node, Effect):
            return self._effect(node)
        if isinstance(node, Reduce):
            kind, axes, part = node.kind, node.rvars, node.component
            parts = [*self._promoted(args), *map(self._format, axes)]
            return _enclosed(f"{_REDUCTIONS.get(kind, kind)}(", parts, f")[{part - 1}]" if part and axes[1:] else ")")
        raise UnsupportedError(f"{node} is not an expression of the language, so it has no text.")

    def _effect(self, node: Effect) -> _Text:
        shown = map(self._text, node.shown)
        parts = [_Text(literal(part)) if isinstance(part, str) else next(shown) for part in node.notice.parts]
        if node.notice.kind == "require":
            fails = node.happens
            holds = self._text(fails.args[0]) if fails.op is Op.NOT else _enclosed("~(", [self._text(fails)])
            return _enclosed("require(", [holds, self._text(node.value), *parts])
        when = [] if node.happens is TRUE else [_enclosed("when=", [self._text(node.happens)], "")]
        return _enclosed("print(", [*parts, *when])

    def _infix(self, symbol: str, a: Node, b: Node) -> _Text:
        precedence = OPERATORS[symbol].precedence
        if a.op is Op.CONST and symbol in ("<", "<="):
            symbol, a, b = symbol.replace("<", ">"), b, a
        # Two weak literals would be folded on reading, and one on the left of == would move to the right.
        left = self._text(a, b.op is not Op.CONST and symbol not in ("==", "!="))
        left = _grouped(left, precedence + (precedence == COMPARISON))
        right = _grouped(self._text(b, True), precedence + 1)
        depth = max(left.depth + (left.precedence != precedence), right.depth + 1)
        return _Text(f"{left.text} {symbol} {right.text}", precedence, depth)


def _component_suffix(source: Source, component: int) -> str:
    values = source.grouped(range(len(source.dtypes)))
    position, parts = next((position, parts) for position, parts in enumerate(values) if component in parts)
    part = "" if len(parts) == 1 else ".real" if component == parts[0] else ".imag"
    return f"[{position}]{part}" if len(values) > 1 else part


def _one_or_tuple(texts: Sequence[str]) -> str:
    return listing(texts) if texts[1:] else texts[0]


def _grouped(operand: _Text, precedence: int) -> _Text:
    return operand if operand.precedence >= precedence else _Text(f"({operand.text})", ATOM, operand.depth)


def _enclosed(opening: str, parts: Sequence[_Text], closing: str = ")") -> _Text:
    depth = max([part.depth for part in parts], default=0) + 1
    return _Text(opening + ", ".join([part.text for part in parts]) + closing, ATOM, depth)
