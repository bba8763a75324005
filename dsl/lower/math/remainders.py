"""Exact remainders of floats. SPIR-V's own are a - b * trunc(a / b), which loses everything as the quotient grows."""

from __future__ import annotations

import math

from .floats import bits, copysign, decompose, flip_sign, format_of, isfinite, normalized, times_power_of_two
from .rounding import rint, trunc
from .terms import Term, select, strict_mul, strict_sub


def _by_modular_arithmetic(dividend: Term, divisor: Term) -> Term:
    """With both as integers times powers of two, the remainder is (n * 2**gap) mod m, found by repeated squaring."""
    dtype, layout = dividend.dtype, format_of(dividend)
    one = 1 << layout.fraction_bits
    (n, n_exponent), (m, m_exponent) = decompose(dividend), decompose(divisor)
    n, m, gap = bits(n) & one - 1 | one, bits(m) & one - 1 | one, n_exponent - m_exponent
    reciprocal = 1 / m.cast(dtype)

    def minus_multiple(exact: Term, estimate: Term) -> Term:
        return exact - rint(estimate * reciprocal).cast(m.dtype) * m

    def product(a: Term, b: Term) -> Term:
        # The integers wrap, but the float estimate of the quotient is close enough for the difference to fit.
        rough = minus_multiple(a * b, a.cast(dtype) * b.cast(dtype))
        return minus_multiple(rough, rough.cast(dtype))

    squarings = ((2 * layout.bias + layout.fraction_bits) // layout.fraction_bits).bit_length()
    residue = 1 << (gap >> squarings)
    for bit in reversed(range(squarings)):
        residue = product(residue, residue << (gap >> bit & 1))
    residue = product(residue, n)
    return times_power_of_two(select(residue < 0, residue + m, residue).cast(dtype), m_exponent - layout.fraction_bits)


def fmod(a: Term, b: Term) -> Term:
    dividend, divisor, known = abs(a), abs(b), b.constant
    if known is not None and abs(math.frexp(known)[0]) == 0.5 and 2.0**-60 < abs(known) < 2.0**60:
        whole = strict_mul(trunc(dividend * (1 / abs(known))), abs(known))
        rest = select(dividend < abs(known) * 2.0 ** format_of(a).fraction_bits, strict_sub(dividend, whole), 0)
    else:
        rest = select(dividend < divisor, dividend, _by_modular_arithmetic(dividend, divisor))
    return select(isfinite(a) & (normalized(divisor) > 0), copysign(rest, a), math.nan)


def _wraps(rest: Term, b: Term) -> Term:
    """Whether flooring and truncating the quotient differ."""
    return rest.differs(0) & (bits(rest) ^ bits(b) < 0)


def remainder(a: Term, b: Term) -> Term:
    rest = fmod(a, b)
    return copysign(select(_wraps(rest, b), rest + b, select(rest.equals(0), 0, rest)), b)


def floor_divide(a: Term, b: Term) -> Term:
    # A tiny divisor leaves a subnormal remainder, which the device may flush.
    growth = 2.0 ** format_of(a).fraction_bits
    limit = format_of(a).smallest_normal * growth
    is_tiny = (b < limit) & (b > -limit) & (abs(a) < 1)
    a, b = (select(is_tiny, strict_mul(operand, growth), operand) for operand in (a, b))
    rest = fmod(a, b)
    # Division is accurate only while the divisor's reciprocal is a normal number.
    scale = select(abs(b) > 2.0**100, 0.25, b.like(1))
    truncated = rint(strict_mul(strict_sub(a, rest), scale) / strict_mul(b, scale))
    quotient = select(_wraps(rest, b), truncated - 1, truncated)
    magnitude = select(b.equals(0), select(abs(a) > 0, math.inf, a.like(math.nan)), abs(quotient))
    return flip_sign(magnitude, bits(a) ^ bits(b))
