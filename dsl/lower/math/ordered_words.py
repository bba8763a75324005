"""Numbers of any type as unsigned words, high word first, such that an unsigned maximum finds their extreme.

For a minimum the order is reversed. A NaN is greatest either way, so that it spreads. No float gives words of 0.
"""

from __future__ import annotations

import math

from pumice.runtime.dtypes import DType, f32, i32, integer_type, u32, u64

from ...ir.node import Op
from ...ir.reducers import identity
from .floats import isnan
from .terms import Term, select


def _widened(dtype: DType) -> DType:
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else i32


def encode(x: Term, op: Op) -> list[Term]:
    x = x.cast(_widened(x.dtype))
    unsigned, sign = integer_type(x.dtype.bits, False), 1 << x.dtype.bits - 1
    bits = x.bitcast(unsigned)
    if x.dtype.is_float:
        bits = select(bits >= sign, ~bits, bits | sign)
    elif x.dtype.is_signed:
        bits ^= sign
    if op is Op.MIN:
        bits = ~bits
    if x.dtype.is_float:
        bits = select(isnan(x), unsigned.max, bits)
    return [bits] if unsigned is u32 else [(bits >> 32).cast(u32), bits.cast(u32)]


def decode(words: list[Term], op: Op, dtype: DType) -> Term:
    """The inverse of `encode`. Words of 0 give the identity of `op`."""
    wide = _widened(dtype)
    key = words[0] if len(words) == 1 else words[0].cast(u64) << 32 | words[1].cast(u64)
    bits, sign = ~key if op is Op.MIN else key, 1 << wide.bits - 1
    if wide.is_float:
        number = select(key.equals(key.dtype.max), math.nan, select(bits >= sign, bits ^ sign, ~bits).bitcast(wide))
    else:
        number = (bits ^ sign if wide.is_signed else bits).bitcast(wide)
    return select(key.equals(0), Term(identity(op, dtype)), number.cast(dtype))
