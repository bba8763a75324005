"""Operators on nodes, so that the formulas of this package read as formulas."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from pumice.runtime.dtypes import DType

from ...ir import build
from ...ir.expressions import Const
from ...ir.node import Node, Op

Operand: TypeAlias = "Term | float"


def _method(op: Op, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    def apply(self: Term, other: Operand) -> Term:
        a, b = self.node, self.like(other).node
        return Term(build.binary(op, b, a) if reflected else build.binary(op, a, b))

    return apply


class Term:
    """A node under construction. A Python number takes the type of the Term that it meets."""

    __slots__ = ("dtype", "node")

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, node.dtype

    __add__, __radd__ = _method(Op.ADD), _method(Op.ADD, True)
    __sub__, __rsub__ = _method(Op.SUB), _method(Op.SUB, True)
    __mul__, __rmul__ = _method(Op.MUL), _method(Op.MUL, True)
    __truediv__, __rtruediv__ = _method(Op.DIV), _method(Op.DIV, True)
    __and__, __or__, __xor__ = _method(Op.AND), _method(Op.OR), _method(Op.XOR)
    __lshift__, __rlshift__, __rshift__ = _method(Op.SHL), _method(Op.SHL, True), _method(Op.SHR)
    __lt__, __gt__ = _method(Op.LT), _method(Op.LT, True)
    __le__, __ge__ = _method(Op.LE), _method(Op.LE, True)
    equals, differs = _method(Op.EQ), _method(Op.NE)
    minimum, maximum = _method(Op.MIN), _method(Op.MAX)

    def __neg__(self) -> Term:
        return Term(build.negate(self.node))

    def __invert__(self) -> Term:
        return Term(build.invert(self.node))

    def __abs__(self) -> Term:
        return native("FAbs", self)

    def like(self, other: Operand) -> Term:
        return other if isinstance(other, Term) else Term(build.const(self.dtype, other))

    def cast(self, dtype: DType) -> Term:
        return Term(build.cast(dtype, self.node))

    def bitcast(self, dtype: DType) -> Term:
        return Term(build.bitcast(dtype, self.node))

    @property
    def constant(self) -> float | None:
        return self.node.value if isinstance(self.node, Const) else None


def _nodes(*operands: Operand) -> list[Node]:
    typed = next(operand for operand in operands if isinstance(operand, Term))
    return [typed.like(operand).node for operand in operands]


def select(condition: Term, a: Operand, b: Operand) -> Term:
    return Term(build.select(condition.node, *_nodes(a, b)))


def native(name: str, *operands: Operand) -> Term:
    return Term(build.native(name, *_nodes(*operands)))


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    """a * b + c. Vulkan lets the product be rounded, so nothing here may count on its being exact."""
    return native("Fma", a, b, c)


def at_most(x: Term, limit: float) -> Term:
    """A minimum that takes one instruction instead of two, but may give either operand if one is NaN."""
    return native("FMin", x, limit)


# A driver may rewrite plain arithmetic as if it were exact, say (x + c) - c to x. It must leave these alone.


def strict_add(a: Operand, b: Operand) -> Term:
    return native("StrictAdd", a, b)


def strict_sub(a: Operand, b: Operand) -> Term:
    return native("StrictSub", a, b)


def strict_mul(a: Operand, b: Operand) -> Term:
    return native("StrictMul", a, b)


def strict_fma(a: Operand, b: Operand, c: Operand) -> Term:
    return native("StrictFma", a, b, c)
