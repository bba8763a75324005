"""Simplifying constructors for every kind of node, and rewriting built on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from pumice.runtime.dtypes import DType, bool_

from . import index as ix
from .buffers import Buffer, Lane, Load
from .constant_folding import FOLDABLE, Number, convert, fold
from .expressions import Const, IntConst, Local, NativeCall, Sum
from .index import FALSE, TRUE
from .node import Node, Op, fits_index, index_type, make

COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
_BINARY = FOLDABLE - {Op.CAST, Op.BITCAST, Op.NOT, Op.NEG}
_INDEX_BINARY: dict[Op, Callable[[Node, Node], Node]] = {
    Op.ADD: ix.add,
    Op.SUB: ix.sub,
    Op.MUL: ix.mul,
    Op.FLOOR_DIV: ix.floordiv,
    Op.MOD: ix.mod,
    Op.MIN: ix.minimum,
    Op.MAX: ix.maximum,
    Op.LT: ix.less,
    Op.LE: ix.less_equal,
    Op.EQ: lambda a, b: all_of((ix.less_equal(a, b), ix.less_equal(b, a))),
    Op.NE: lambda a, b: any_of((ix.less(a, b), ix.less(b, a))),
}


def const(dtype: DType, value: Number) -> Const:
    return Const(dtype, convert(value, dtype))


def local(name: str, dtype: DType) -> Local:
    """A new variable for a Let to bind."""
    return Local(name, dtype, dtype.min, dtype.max)


def _folded(op: Op, dtype: DType, args: tuple[Node, ...]) -> Node:
    first, last = args[0], args[-1]
    if isinstance(first, Const) and isinstance(last, Const) and op in FOLDABLE:
        return Const(dtype, fold(op, dtype, first.dtype, first.value, last.value))
    return make(op, dtype, args)


def binary(op: Op, a: Node, b: Node) -> Node:
    """An arithmetic, bitwise or comparison operation on two operands of one type."""
    dtype = a.dtype
    if dtype is index_type:
        return _INDEX_BINARY[op](a, b)
    if dtype is bool_ and op in (Op.AND, Op.OR):
        return _junction(op, (a, b))
    if a.args and b.args:  # Neither is a constant, so no rule applies.
        return make(op, bool_ if op in COMPARISONS else dtype, (a, b))
    if isinstance(b, Const) and _is_right_identity(op, b):
        return a
    if isinstance(b, IntConst) and (divided := _divided_as_index(op, a, b.value)):
        return cast(dtype, divided)
    if op is Op.DIV and isinstance(b, Const) and b.value == 0:  # lavapipe leaves such a quotient undefined
        return binary(Op.MUL, a, const(dtype, math.copysign(math.inf, b.value)))
    if isinstance(a, Const) and op in (Op.ADD, Op.MUL, Op.OR, Op.XOR) and _is_right_identity(op, a):
        return b
    return _folded(op, bool_ if op in COMPARISONS else dtype, (a, b))


def _divided_as_index(op: Op, value: Node, operand: int) -> Node | None:
    """A quotient or remainder of a coordinate, if the rules for indices simplify it: `i32(8*i + 3) % 8` is 3."""
    if op is Op.SHR and 0 <= operand < 16:
        op, operand = Op.FLOOR_DIV, 1 << operand
    elif op is Op.AND and operand & (operand + 1) == 0:
        op, operand = Op.MOD, operand + 1
    if op not in (Op.FLOOR_DIV, Op.MOD) or not 0 < operand <= index_type.max or not (index := _exact_index(value)):
        return None
    result = _INDEX_BINARY[op](index, ix.const(operand))
    return None if result.op is op and result.args[0] is index else result


def _exact_index(value: Node) -> Node | None:
    """The index that equals `value`, if that is made of indices and constants by arithmetic that never wraps."""
    if value.op is Op.CAST and value.args[0].dtype is index_type:
        index = value.args[0]
    elif value.op in (Op.ADD, Op.SUB, Op.MUL) and isinstance(constant := value.args[1], IntConst):
        if not fits_index(constant) or not (inner := _exact_index(value.args[0])):
            return None
        index = _INDEX_BINARY[value.op](inner, ix.const(constant.value))
    else:
        return None
    return index if fits_index(index) and value.dtype.min <= index.lo and index.hi <= value.dtype.max else None


def _is_right_identity(op: Op, operand: Const) -> bool:
    if op in (Op.MUL, Op.DIV, Op.FLOOR_DIV):
        return operand.value == 1
    # Adding a float zero is no identity: it turns -0.0 into 0.0.
    return operand.dtype.is_integer and operand.value == 0 and op in (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR)


def negate(x: Node) -> Node:
    return ix.mul(x, -1) if x.dtype is index_type else _folded(Op.NEG, x.dtype, (x,))


def invert(x: Node) -> Node:
    """Logical or bitwise NOT. Index conditions stay comparisons, so that bounds inference can read them."""
    if x.op is Op.NOT:
        return x.args[0]
    if x.op is Op.NONNEGATIVE:
        return ix.less(x.args[0], 0)
    if x.dtype is bool_ and x.op in (Op.AND, Op.OR):
        return _junction(Op.OR if x.op is Op.AND else Op.AND, map(invert, junction_parts(x.op, x)))
    return _folded(Op.NOT, x.dtype, (x,))


def junction_parts(op: Op, condition: Node) -> list[Node]:
    """The operands of a chain of ANDs or of ORs."""
    parts = []
    while condition.op is op:
        condition, last = condition.args
        parts.append(last)
    if condition is not (TRUE if op is Op.AND else FALSE):
        parts.append(condition)
    return parts[::-1]


def conjuncts(condition: Node) -> list[Node]:
    return junction_parts(Op.AND, condition)


def _junction(op: Op, conditions: Iterable[Node]) -> Node:
    neutral, decisive = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
    parts: dict[Node, None] = {}
    for condition in conditions:
        if condition is not neutral:
            parts |= dict.fromkeys(junction_parts(op, condition))
    if not parts:
        return neutral
    if decisive in parts:
        return decisive
    result = neutral
    for part in sorted(_without_implied(op, list(parts)), key=attrgetter("order")):
        result = part if result is neutral else make(op, bool_, (result, part))
    return result


def _without_implied(op: Op, parts: list[Node]) -> Iterable[Node]:
    """Of bounds on one expression, AND needs only the tightest and OR only the loosest."""
    if len(parts) < 2:
        return parts
    best: dict[Any, tuple[int, Node]] = {}
    for part in parts:
        key: Any = part
        slack = 0
        if part.op is Op.NONNEGATIVE:
            terms, slack = ix.split_terms(part.args[0])
            key = tuple(terms.items())
        if key not in best or (slack < best[key][0]) == (op is Op.AND):
            best[key] = (slack, part)
    return [part for _, part in best.values()]


def all_of(conditions: Iterable[Node]) -> Node:
    return _junction(Op.AND, conditions)


def any_of(conditions: Iterable[Node]) -> Node:
    return _junction(Op.OR, conditions)


def select(condition: Node, a: Node, b: Node) -> Node:
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if b.op is Op.CONST and b is const(b.dtype, 0) and _is_zero_unless(a, condition):
        return a
    return make(Op.SELECT, a.dtype, (condition, a, b))


def _is_zero_unless(value: Node, condition: Node) -> bool:
    while value.op is Op.CAST and value.dtype is not index_type:
        value = value.args[0]
    return isinstance(value, Load) and all_of((value.guard, condition)) is value.guard


def cast(dtype: DType, x: Node) -> Node:
    if x.dtype is dtype:
        return x
    if x.op is Op.CAST and _is_exact_cast(x):
        return cast(dtype, x.args[0])
    return _folded(Op.CAST, dtype, (x,))


def _is_exact_cast(node: Node) -> bool:
    source = node.args[0]
    if source.dtype.is_float:
        return node.dtype.is_float and node.dtype.bits > source.dtype.bits
    return node.dtype.is_integer and node.dtype.min <= source.lo and source.hi <= node.dtype.max


def bitcast(dtype: DType, x: Node) -> Node:
    if x.op is Op.BITCAST:
        x = x.args[0]
    if x.dtype is dtype:
        return x
    folded = _folded(Op.BITCAST, dtype, (x,))
    # A float constant can't hold a NaN's payload.
    return make(Op.BITCAST, dtype, (x,)) if isinstance(folded, Const) and folded.value != folded.value else folded


def native(name: str, *args: Node) -> Node:
    return NativeCall(name, bool_ if name in ("IsNan", "IsInf") else args[0].dtype, args)


def load(buffer: Buffer, index: Node, guard: Node = TRUE, lanes: int = 1) -> Node:
    return const(buffer.dtype, 0) if guard is FALSE else Load(buffer, index, guard, lanes)


def lane(vector: Node, position: int) -> Node:
    return vector if vector.op is Op.CONST else Lane(vector, position)


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """`node`'s operation on other operands, simplified."""
    op = node.op
    if op in _BINARY:
        return binary(op, *args)
    if isinstance(node, Sum):
        return ix.linear(zip(args, node.coefficients), node.constant)
    if isinstance(node, Load):
        return load(node.buffer, args[0], args[1], node.lanes)
    if op is Op.CAST:
        return cast(node.dtype, args[0])
    if op is Op.NONNEGATIVE:
        return ix.nonnegative(args[0])
    if op is Op.SELECT:
        return select(*args)
    if op is Op.PRODUCT:
        return ix.product(args)
    if isinstance(node, Lane):
        return lane(args[0], node.position)
    if op is Op.BITCAST:
        return bitcast(node.dtype, args[0])
    if op is Op.NOT:
        return invert(args[0])
    if op is Op.NEG:
        return negate(args[0])
    return node.with_args(args)


class Rewriter:
    """Maps expressions bottom-up, visiting each distinct node once across all calls.

    `rule` sees a node and its rewritten operands, and returns the replacement or None to rebuild it as it is.
    With `touching`, only nodes that use one of those symbols or buffers are visited. The operands of an `opaque`
    operation are left to the rule.
    """

    def __init__(
        self,
        rule: Callable[[Node, tuple[Node, ...]], Node | None] | None = None,
        touching: frozenset[Any] | None = None,
        known: Mapping[Node, Node] | None = None,
        opaque: Op | None = None,
    ) -> None:
        self._rule, self._touching, self._opaque = rule, touching, opaque
        self._done: dict[Node, Node] = dict(known or {})

    def __call__(self, root: Node) -> Node:
        if root in self._done:
            return self._done[root]
        done, touching, rule, opaque = self._done, self._touching, self._rule, self._opaque
        lookup: Callable[[Node], Any] = done.get
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif touching is not None and touching.isdisjoint(node.free):
                done[stack.pop()] = node
            elif opaque is not None and node.op is opaque and rule:
                done[stack.pop()] = rule(node, node.args) or node
            elif all(args := tuple(map(lookup, operands := node.args))):
                result = rule(node, args) if rule else None
                done[stack.pop()] = result or (node if args == operands else rebuild(node, args))
            else:
                stack += filterfalse(lookup, reversed(operands))
        return done[root]


def substitution(replacements: Mapping[Node, Node]) -> Rewriter:
    """A function that replaces these nodes, all at once, and simplifies."""
    return Rewriter(touching=frozenset().union(*[node.free for node in replacements]), known=replacements)


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return substitution(replacements)(root)


def substitution_as_written(replacements: Mapping[Node, Node]) -> Rewriter:
    """Like `substitution`, but it simplifies nothing, so it suits the user's own expressions."""
    return Rewriter(lambda node, args: node.with_args(args), known=replacements)
