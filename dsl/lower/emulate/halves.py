"""Converts f16 and bf16 to and from f32. It uses integer arithmetic, so that no driver can change the rounding."""

from __future__ import annotations

from pumice.runtime.dtypes import DType, bf16, f32, f64

from ...ir import build
from ...ir.node import Node, Op
from .words import Word, choose

_F32_INFINITY = 0x7F800000
_F16_INFINITY = 0x7C00
_F16_SMALLEST_NORMAL = 0x400
_F16_STEP = 2.0**-24  # between subnormals
_EXPONENT_GAP = 127 - 15 << 23


def widen(dtype: DType, bits: Word) -> Node:
    """The f32 that these 16 bits stand for."""
    if dtype is bf16:
        return (bits << 16).as_float()
    magnitude = bits & 0x7FFF
    large = choose(magnitude < _F16_INFINITY, (magnitude << 13) + _EXPONENT_GAP, magnitude << 13 | _F32_INFINITY)
    small = Word.bits_of(build.binary(Op.MUL, magnitude.to(f32), build.const(f32, _F16_STEP)))
    return (choose(magnitude < _F16_SMALLEST_NORMAL, small, large) | (bits & 0x8000) << 16).as_float()


def narrow(dtype: DType, x: Node) -> Word:
    """The 16 bits nearest to an f32, with ties to even."""
    bits = Word.bits_of(x)
    magnitude = bits & 0x7FFFFFFF
    is_nan = magnitude > _F32_INFINITY
    if dtype is bf16:
        return choose(is_nan, 0x7FC0, _shift_to_even(bits, 16))
    large = _shift_to_even(magnitude - _EXPONENT_GAP, 13).at_most(_F16_INFINITY)
    steps = build.binary(Op.MUL, magnitude.as_float(), build.const(f32, 1 / _F16_STEP))
    small = Word(build.native("RoundEven", steps))
    finite = choose(magnitude < (_F16_SMALLEST_NORMAL << 13) + _EXPONENT_GAP, small, large)
    return choose(is_nan, 0x7E00, finite) | bits >> 16 & 0x8000


def _shift_to_even(x: Word, count: int) -> Word:
    return x + (x >> count & 1) + ((1 << count - 1) - 1) >> count


def round_to_odd(x: Node) -> Node:
    """An f64 or a 32-bit integer as an f32 whose last bit is set if any was lost, so that it can be rounded again."""
    if x.dtype is f64:
        nearest = build.cast(f32, x)
        back = build.cast(f64, nearest)
        went_up = build.binary(Op.LT, build.native("FAbs", x), build.native("FAbs", back))
        return (Word.bits_of(nearest) - Word(went_up) | Word(build.binary(Op.NE, back, x))).as_float()
    if max(-x.lo, x.hi) <= 1 << 24:
        return build.cast(f32, x)
    bits = Word(x)
    sticky = (bits | (bits & 0xFF) + 0xFF) & ~0xFF
    is_exact = (bits ^ bits.sign_mask() if x.dtype.is_signed else bits) < 1 << 24
    return build.cast(f32, choose(is_exact, bits, sticky).to(x.dtype))
