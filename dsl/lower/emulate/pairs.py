"""Emulates 64-bit integers with pairs of 32-bit words."""

from __future__ import annotations

from dataclasses import dataclass

from pumice.runtime.dtypes import DType, f64, i32, u32

from ...ir import build
from ...ir.expressions import NativeCall
from ...ir.node import Node, Op
from .words import Word, choose


@dataclass(frozen=True, slots=True)
class Pair:
    """The operators are those of u64."""

    low: Word
    high: Word

    @staticmethod
    def of(value: int) -> Pair:
        return Pair(Word(value), Word(value >> 32))

    @staticmethod
    def extend(x: Node) -> Pair:
        """A bool or an integer of up to 32 bits, widened."""
        return Pair(Word(x), Word(x).sign_mask() if x.lo < 0 else Word(0))

    @staticmethod
    def split(x: Node) -> Pair:
        """The bits of a 64-bit value of a type that the device has."""
        return Pair(*[Word(NativeCall(half, u32, (x,))) for half in ("LowWord", "HighWord")])

    def join(self, dtype: DType) -> Node:
        return NativeCall("JoinWords", dtype, (self.low.node, self.high.node))

    def __add__(self, other: Pair) -> Pair:
        low = self.low + other.low
        return Pair(low, self.high + other.high + Word(low < other.low))

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.low - other.low, self.high - other.high - Word(self.low < other.low))

    def __mul__(self, other: Pair) -> Pair:
        a0, a1, b0, b1 = self.low & 0xFFFF, self.low >> 16, other.low & 0xFFFF, other.low >> 16
        first = a1 * b0 + (a0 * b0 >> 16)
        second = a0 * b1 + (first & 0xFFFF)
        carried = a1 * b1 + (first >> 16) + (second >> 16)
        return Pair(self.low * other.low, carried + self.low * other.high + self.high * other.low)

    def __lshift__(self, count: Word) -> Pair:
        # Whichever of the last two counts is negative wraps, and so contributes nothing.
        return Pair(self.low << count, self.high << count | self.low >> Word(32) - count | self.low << count - 32)

    def __rshift__(self, count: Word) -> Pair:
        return Pair(self.low >> count | self.high << Word(32) - count | self.high >> count - 32, self.high >> count)

    def __lt__(self, other: Pair) -> Node:
        return build.select(self.high.equals(other.high), self.low < other.low, self.high < other.high)

    def flipped(self, mask: Word) -> Pair:
        return Pair(self.low ^ mask, self.high ^ mask)

    def negated_by(self, mask: Word) -> Pair:
        return self.flipped(mask) - Pair(mask, mask)

    def is_zero(self) -> Node:
        return (self.low | self.high).equals(0)


def select(condition: Node, a: Pair, b: Pair) -> Pair:
    return Pair(choose(condition, a.low, b.low), choose(condition, a.high, b.high))


def _sign_mask(x: Pair, signed: bool) -> Word:
    return x.high.sign_mask() if signed else Word(0)


def _less(a: Pair, b: Pair, signed: bool) -> Node:
    bias = signed << 31
    return Pair(a.low, a.high ^ bias) < Pair(b.low, b.high ^ bias)


def operate(op: Op, signed: bool, a: Pair, b: Pair) -> Pair | Node:
    """Any arithmetic, bitwise or comparing operation. The unary ones ignore `b`."""
    match op:
        case Op.ADD:
            return a + b
        case Op.SUB:
            return a - b
        case Op.MUL:
            return a * b
        case Op.NEG:
            return Pair.of(0) - a
        case Op.NOT:
            return Pair(~a.low, ~a.high)
        case Op.AND | Op.OR | Op.XOR:
            return Pair(*[Word(build.binary(op, x.node, y.node)) for x, y in ((a.low, b.low), (a.high, b.high))])
        case Op.SHL | Op.SHR:
            count, sign = choose(b.high.equals(0), b.low, 64), _sign_mask(a, signed)
            return a << count if op is Op.SHL else (a.flipped(sign) >> count).flipped(sign)
        case Op.LT:
            return _less(a, b, signed)
        case Op.LE:
            return build.invert(_less(b, a, signed))
        case Op.EQ | Op.NE:
            return build.binary(op, (a.low ^ b.low | a.high ^ b.high).node, Word(0).node)
        case Op.MIN:
            return select(_less(a, b, signed), a, b)
        case Op.MAX:
            return select(_less(a, b, signed), b, a)
    quotient = _floor_divide(a, b, signed)
    return select(b.is_zero(), Pair.of(0), quotient if op is Op.FLOOR_DIV else a - quotient * b)


def _floor_divide(a: Pair, b: Pair, signed: bool) -> Pair:
    """A negative quotient is ~((|a| - 1) // |b|)."""
    a_sign, b_sign = _sign_mask(a, signed), _sign_mask(b, signed)
    negative = choose(a.is_zero(), 0, a_sign ^ b_sign)
    return _divide(a.negated_by(a_sign) + Pair(negative, negative), b.negated_by(b_sign)).flipped(negative)


def _divide(a: Pair, b: Pair) -> Pair:
    """Unsigned division. It takes one step of long division, whether the divisor has one word or two."""
    is_short = b.high.equals(0)
    zeros = choose(is_short, b.low, b.high).leading_zeros()
    scaled = b << zeros
    high = a.high // b.low
    # A long divisor is cut to its top word. Halving the dividend keeps that quotient within a word.
    dividend = select(is_short, Pair(a.low, a.high - high * b.low) << zeros, a >> Word(1))
    low = _divide_by_word(dividend, choose(is_short, scaled.low, scaled.high))
    estimate = low >> Word(31) - zeros  # for a long divisor: right, or one too large
    estimate -= Word(estimate.differs(0))
    corrected = estimate + Word(build.invert(a - Pair(estimate, Word(0)) * b < b))
    return select(is_short, Pair(low, high), Pair(corrected, Word(0)))


def _divide_by_word(a: Pair, divisor: Word) -> Word:
    """Knuth's algorithm D in 16-bit digits. The divisor has its top bit set, and exceeds `a.high`."""
    top, bottom = divisor >> 16, divisor & 0xFFFF
    quotient, remainder = Word(0), a.high
    for incoming in (a.low >> 16, a.low & 0xFFFF):
        digit = remainder // top
        for _ in range(2):  # the guess is at most two too large
            spare = remainder - digit * top
            overshoots = build.any_of((digit > 0xFFFF, digit * bottom > (spare << 16 | incoming)))
            digit -= Word(build.all_of((spare < 0x10000, overshoots)))
        quotient, remainder = quotient << 16 | digit, (remainder << 16 | incoming) - digit * divisor
    return quotient


def to_f64(x: Pair, signed: bool) -> Node:
    high = build.cast(f64, x.high.to(i32 if signed else u32))
    return build.binary(Op.ADD, build.binary(Op.MUL, high, build.const(f64, 2**32)), x.low.to(f64))


def factor(x: Pair, signed: bool) -> tuple[Node, Node]:
    """A u32 and an f32 power of two, perhaps negative, whose product is `x` rounded to odd."""
    sign = _sign_mask(x, signed)
    magnitude = x.negated_by(sign)
    zeros = magnitude.high.leading_zeros()
    scaled = magnitude << zeros
    scale = Word(127 + 32) - zeros << 23 | sign << 31
    return (scaled.high | Word(scaled.low.differs(0))).node, scale.as_float()


def from_float(x: Node, dtype: DType) -> Pair:
    """Truncates an f32 or f64, and saturates."""

    def number(value: float) -> Node:
        return build.const(x.dtype, value)

    magnitude = build.native("FAbs", x) if dtype.is_signed else x
    high = Word(build.binary(Op.MUL, magnitude, number(2.0**-32)))
    result = Pair(Word(build.binary(Op.SUB, magnitude, build.binary(Op.MUL, high.to(x.dtype), number(2**32)))), high)
    if dtype.is_signed:
        result = result.negated_by(Word(0) - Word(build.binary(Op.LT, x, number(0))))
        result = select(build.binary(Op.LE, x, number(dtype.min)), Pair.of(dtype.min), result)
    return select(build.binary(Op.LE, number(dtype.max + 1), x), Pair.of(dtype.max), result)
