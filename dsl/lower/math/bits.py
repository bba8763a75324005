"""Bit counts and the high word of a product, from the 32-bit instructions that every device has."""

from __future__ import annotations

from pumice.runtime.dtypes import integer_type, u32

from ...ir import build
from ...ir.node import Node, Op
from .terms import Term, native, select


def _words(x: Term) -> list[Term]:
    """The bits of an integer as u32s, lowest first. A narrow one is extended with zeros."""
    unsigned = x.cast(integer_type(x.dtype.bits, signed=False))
    return [unsigned.cast(u32), (unsigned >> 32).cast(u32)] if x.dtype.bits == 64 else [unsigned.cast(u32)]


def popcount(x: Term) -> Term:
    first, *others = [native("BitCount", word) for word in _words(x)]
    return sum(others, first).cast(x.dtype)


def clz(x: Term) -> Term:
    low, *high = _words(x)
    highest_bit = native("FindUMsb", low)  # It is -1 if no bit is set.
    if high:
        highest_bit = select(high[0].equals(0), highest_bit, native("FindUMsb", high[0]) + 32)
    return (x.dtype.bits - 1 - highest_bit).cast(x.dtype)


def high_word_of_product(product: Node, shift: Node) -> Node | None:
    """`product >> shift` as one instruction, if it is the high word of a 64-bit product of two words."""
    is_high_word = product.op is Op.MUL and product.dtype.bits == 64 and shift.lo == shift.hi == 32
    if not is_high_word or product.lo < 0 or any(factor.lo < 0 or factor.hi > u32.max for factor in product.args):
        return None
    return build.cast(product.dtype, build.native("MultiplyHigh", *[build.cast(u32, each) for each in product.args]))
