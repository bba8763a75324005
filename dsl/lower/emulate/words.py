"""Python's operators on unsigned 32-bit nodes, so that bit manipulation reads as it would in C."""

from __future__ import annotations

from pumice.runtime.dtypes import DType, f32, i32, u32

from ...ir import build
from ...ir.expressions import NativeCall
from ...ir.node import Node, Op


class Word:
    """A u32. Arithmetic wraps, and a shift by 32 or more gives 0."""

    __slots__ = ("node",)

    def __init__(self, value: Word | Node | int) -> None:
        if isinstance(value, int):
            value = build.const(u32, value)
        self.node: Node = value.node if isinstance(value, Word) else build.cast(u32, value)

    @staticmethod
    def bits_of(x: Node) -> Word:
        return Word(build.bitcast(u32, x))

    def as_float(self) -> Node:
        return build.bitcast(f32, self.node)

    def to(self, dtype: DType) -> Node:
        return build.cast(dtype, self.node)

    def _binary(self, op: Op, other: Word | int) -> Node:
        return build.binary(op, self.node, Word(other).node)

    def __add__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.ADD, other))

    def __sub__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.SUB, other))

    def __mul__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.MUL, other))

    def __floordiv__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.FLOOR_DIV, other))

    def __and__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.AND, other))

    def __or__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.OR, other))

    def __xor__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.XOR, other))

    def __lshift__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.SHL, other))

    def __rshift__(self, other: Word | int) -> Word:
        return Word(self._binary(Op.SHR, other))

    def __invert__(self) -> Word:
        return Word(build.invert(self.node))

    def __lt__(self, other: Word | int) -> Node:
        return self._binary(Op.LT, other)

    def __gt__(self, other: Word | int) -> Node:
        return Word(other) < self

    def equals(self, other: Word | int) -> Node:
        return self._binary(Op.EQ, other)

    def differs(self, other: Word | int) -> Node:
        return self._binary(Op.NE, other)

    def at_most(self, other: Word | int) -> Word:
        return Word(self._binary(Op.MIN, other))

    def low_bits(self, count: int) -> Word:
        return self if self.node.hi >> count == 0 else self & (1 << count) - 1

    def sign_mask(self) -> Word:
        """All ones if the top bit is set, and otherwise zero."""
        return Word(0) if self.node.hi >> 31 == 0 else Word(build.binary(Op.SHR, self.to(i32), build.const(i32, 31)))

    def leading_zeros(self) -> Word:
        return Word(31) - Word(NativeCall("FindUMsb", u32, (self.node,)))


def choose(condition: Node, a: Word | int, b: Word | int) -> Word:
    return Word(build.select(condition, Word(a).node, Word(b).node))
