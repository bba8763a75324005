"""Float sums in fixed point, where addition is exact and so gives the same result in any order.

The terms of one sum share a scale, which is the greatest `magnitude` among them. Each term is rounded to a multiple of
a unit that is 2⁻⁷ of the last place of that largest term, or 2⁻⁹ in f64. That makes it an integer of one limb of 31
bits, or of two in f64. Each limb is summed in an i64, which can't overflow in 2³² terms.

If the largest term is infinite, the limbs count the infinities of each sign instead.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pumice.runtime.dtypes import DType, f32, f64, i64, u32, u64

from .floats import isnan
from .terms import Term, select

_LIMB_BITS = 31


class _FixedPoint(NamedTuple):
    dtype: DType
    unsigned: DType
    fraction_bits: int
    bias: int
    limbs: int

    @property
    def fraction_bits_in_scale(self) -> int:
        """A scale is the high word of a float."""
        return self.fraction_bits - (self.dtype.bits - 32)

    @property
    def infinite_scale(self) -> int:
        return 2 * self.bias + 1 << self.fraction_bits_in_scale

    def exponent(self, scale: Term) -> Term:
        """The biased exponent. Denormal numbers have that of the smallest normal ones."""
        return (scale >> self.fraction_bits_in_scale).maximum(1)


def _format(dtype: DType) -> _FixedPoint:
    return _FixedPoint(f64, u64, 52, 1023, 2) if dtype is f64 else _FixedPoint(f32, u32, 23, 127, 1)


def magnitude(x: Term) -> Term:
    """A u32 that grows with the exponent of `x`, and is greatest for NaN."""
    form = _format(x.dtype)
    high = (x.cast(form.dtype).bitcast(form.unsigned) >> form.dtype.bits - 32).cast(u32) & 0x7FFFFFFF
    return select(isnan(x), 0x7FFFFFFF, high) if x.dtype is f64 else high


def encode(x: Term, scale: Term) -> list[Term]:
    """The limbs of one term, as i64s, the lowest first."""
    form = _format(x.dtype)
    bits, own = x.cast(form.dtype).bitcast(form.unsigned), magnitude(x)
    is_negative, leading_one = bits >= 1 << form.dtype.bits - 1, 1 << form.fraction_bits
    fraction = bits & leading_one - 1
    significand = select(own >= 1 << form.fraction_bits_in_scale, fraction | leading_one, fraction)
    shift = (form.exponent(scale.maximum(own)) - form.exponent(own)).cast(form.unsigned)
    halves = significand << form.limbs * _LIMB_BITS - form.fraction_bits >> shift  # It has one bit more, to round by.
    units = (halves + 1) >> 1
    limbs = [(units >> n * _LIMB_BITS & (1 << _LIMB_BITS) - 1).cast(i64) for n in range(form.limbs)]
    limbs = [select(is_negative, -limb, limb) for limb in limbs]
    count = select(own.equals(form.infinite_scale), select(is_negative, limbs[0].like(1 << 32), 1), 0)
    return [select(scale >= form.infinite_scale, count, limbs[0]), *limbs[1:]]


def decode(limbs: list[Term], scale: Term, dtype: DType) -> Term:
    """The float that the sums of the limbs stand for. A sum of nothing is -0, which changes no number that it meets."""
    form = _format(dtype)
    units = limbs[0].cast(form.dtype)
    if form.limbs == 2:  # The carry goes up first, so that the two limbs can't cancel after they have been rounded.
        high, low = limbs[1] + (limbs[0] >> _LIMB_BITS), limbs[0] & (1 << _LIMB_BITS) - 1
        units = high.cast(f64) * 2.0**_LIMB_BITS + low.cast(f64)
    # The unit itself may be too small for a float. So part of it is taken off the exponent's bits.
    lowered = units.bitcast(form.unsigned) - (form.limbs * _LIMB_BITS - 1 << form.fraction_bits)
    power = (form.exponent(scale).cast(form.unsigned) << form.fraction_bits).bitcast(form.dtype)
    finite = select(units.equals(0), select(scale.equals(0), units.like(-0.0), 0), lowered.bitcast(form.dtype) * power)
    has_positive, has_negative = limbs[0].cast(u32).differs(0), (limbs[0] >> 32).differs(0)
    is_nan = (scale > form.infinite_scale) | (has_positive & has_negative)
    special = select(is_nan, math.nan, select(has_negative, units.like(-math.inf), math.inf))
    return select(scale >= form.infinite_scale, special, finite).cast(dtype)
