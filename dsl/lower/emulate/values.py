"""Arithmetic on types that the target lacks. Each value is *held* in a type that the target has.

A narrow integer is held extended to 32 bits, an f16 or bf16 as the equal f32, and a 64-bit integer as a pair of words.
Every operation wraps or rounds its result, so a held value is always one that the original type can represent.
"""

from __future__ import annotations

from pumice.runtime.dtypes import DType, bf16, bool_, f16, f32, f64, i8, i16, i32, i64, integer_type, u8, u16, u32, u64
from pumice.runtime.target import Target

from ...ir import build
from ...ir.node import Node, Op
from . import halves, pairs
from .pairs import Pair
from .words import Word

Held = Node | Pair

# Any one of these features provides the type.
_PROVIDERS = {
    **dict.fromkeys((i8, u8), ("int8",)),
    **dict.fromkeys((i16, u16), ("int16", "float16")),
    **dict.fromkeys((i64, u64), ("int64",)),
    f16: ("float16",),
    bf16: (),
}
_NEVER_LEAVE_THE_TYPE = frozenset({Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR, Op.SHR, Op.MOD})


def single(value: Held) -> Node:
    assert isinstance(value, Node)
    return value


class Representation:
    def __init__(self, target: Target) -> None:
        self.missing = frozenset(dtype for dtype, names in _PROVIDERS.items() if target.features.isdisjoint(names))
        self.rounds_f16 = f16 not in self.missing and "round_even16" in target.features
        # The bits that each held half was made from, so that copying it converts nothing.
        self._half_bits: dict[tuple[DType, Node], Word] = {}

    def is_pair(self, dtype: DType) -> bool:
        return dtype.bits == 64 and dtype in self.missing

    def holder(self, dtype: DType) -> DType:
        """The type of the node, or of each of the two nodes, that holds a value."""
        if dtype not in self.missing:
            return dtype
        return f32 if dtype.is_float else i32 if dtype.is_signed and dtype.bits < 32 else u32

    def constant(self, dtype: DType, value: float) -> Held:
        return Pair.of(int(value)) if self.is_pair(dtype) else build.const(self.holder(dtype), value)

    def to_words(self, dtype: DType, value: Held) -> list[Word]:
        """The value's bits as memory has them, zero-extended to one word or split into two."""
        if dtype.bits == 64:
            pair = value if isinstance(value, Pair) else Pair.split(value)
            return [pair.low, pair.high]
        x = single(value)
        if not dtype.is_float:
            return [Word(x).low_bits(dtype.bits)]
        if dtype not in self.missing:
            return [Word(build.bitcast(integer_type(dtype.bits, False), x))]
        known = self._half_bits.get((dtype, x))
        return [known or (Word.bits_of(x) >> 16 if dtype is bf16 else halves.narrow(dtype, x))]

    def from_words(self, dtype: DType, words: list[Word]) -> Held:
        """The inverse of `to_words`. Bits beyond the type's are ignored."""
        if dtype.bits == 64:
            return Pair(*words) if dtype in self.missing else Pair(*words).join(dtype)
        if dtype is bool_:
            return words[0].low_bits(8).differs(0)
        if not dtype.is_float:
            return self._wrap(dtype, words[0].node)
        if dtype not in self.missing:
            return build.bitcast(dtype, words[0].to(integer_type(dtype.bits, False)))
        bits = words[0].low_bits(16)
        value = halves.widen(dtype, bits)
        self._half_bits[dtype, value] = bits
        return value

    def _wrap(self, dtype: DType, x: Node) -> Node:
        """Any integer node as an integer type of up to 32 bits."""
        x = build.cast(self.holder(dtype), x)
        if dtype not in self.missing or (dtype.min <= x.lo and x.hi <= dtype.max):
            return x
        if not dtype.is_signed:
            return Word(x).low_bits(dtype.bits).node
        spare = build.const(i32, 32 - dtype.bits)
        return build.binary(Op.SHR, build.binary(Op.SHL, x, spare), spare)

    def _round(self, dtype: DType, x: Node) -> Held:
        """An f32 as f16 or bf16."""
        if dtype is f16 and self.rounds_f16:
            return build.cast(f16, x)
        return self.from_words(dtype, [halves.narrow(dtype, x)])

    def operate(self, node: Node, args: list[Held]) -> Held:
        """`node`'s operation on held operands."""
        op, dtype, source = node.op, node.dtype, node.args[-1].dtype
        a, b = args[0], args[-1]
        if op is Op.CAST:
            return self._cast(dtype, source, a)
        if op is Op.BITCAST and not self.missing.isdisjoint((dtype, source)):
            return self.from_words(dtype, self.to_words(source, a))
        if isinstance(b, Pair):
            if op is Op.SELECT:
                assert isinstance(args[1], Pair)
                return pairs.select(single(a), args[1], b)
            assert isinstance(a, Pair)
            return pairs.operate(op, source.is_signed, a, b)
        operands = tuple(map(single, args))
        result = node if operands == node.args else build.rebuild(node, operands)
        if dtype not in self.missing or op is Op.SELECT or op in _NEVER_LEAVE_THE_TYPE:
            return result
        if dtype.is_float:
            return result if op is Op.NEG else self._round(dtype, result)
        return self._wrap(dtype, result)

    def _cast(self, dtype: DType, source: DType, x: Held) -> Held:
        if dtype in (f16, bf16):
            return self._round(dtype, _to_f32(x, source, dtype))
        if isinstance(x, Pair):
            if dtype.is_float:
                return pairs.to_f64(x, source.is_signed) if dtype is f64 else _to_f32(x, source, dtype)
            if dtype is bool_:
                return build.invert(x.is_zero())
            return x if dtype.bits == 64 else self._wrap(dtype, x.low.node)
        if dtype not in self.missing:
            return build.cast(dtype, x)
        if not source.is_float:
            return Pair.extend(x) if dtype.bits == 64 else self._wrap(dtype, x)
        if dtype.bits == 64:
            return pairs.from_float(x if source is f64 else build.cast(f32, x), dtype)
        below_max = build.binary(Op.MIN, build.cast(i32, x), build.const(i32, dtype.max))
        return build.cast(self.holder(dtype), build.binary(Op.MAX, below_max, build.const(i32, dtype.min)))


def _to_f32(x: Held, source: DType, goal: DType) -> Node:
    """An f32 that rounds to the same value of the goal's type as `x` does."""
    if isinstance(x, Pair) or (goal is bf16 and source in (i64, u64)):
        digits, scale = pairs.factor(x if isinstance(x, Pair) else Pair.split(x), source.is_signed)
        return build.binary(Op.MUL, _to_f32(digits, u32, goal), scale)
    # Any integer that f32 has to round overflows f16 anyway.
    rounds_twice = source is f64 or (goal is bf16 and source.is_integer)
    return halves.round_to_odd(x) if rounds_twice else build.cast(f32, x)
