"""The parts of a float: its sign, exponent and significand, and ways to carry more precision than it has."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from pumice.runtime.dtypes import DType, f32, f64, i32, i64, u32, u64

from .coefficients import POLYNOMIALS
from .terms import Term, fma, select, strict_add, strict_fma, strict_mul, strict_sub


@dataclass(frozen=True)
class Format:
    fraction_bits: int
    bias: int
    signed: DType
    unsigned: DType

    @property
    def sign_mask(self) -> int:
        return self.signed.min

    @property
    def infinity_bits(self) -> int:
        return 2 * self.bias + 1 << self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)


_FORMATS = {f32: Format(23, 127, i32, u32), f64: Format(52, 1023, i64, u64)}


def format_of(x: Term) -> Format:
    return _FORMATS[x.dtype]


def bits(x: Term) -> Term:
    return x.bitcast(format_of(x).signed)


def _magnitude_bits(x: Term) -> Term:
    return bits(x) & ~format_of(x).sign_mask


# These test bits, since a driver that doesn't promise to keep NaN may fold a float comparison away.


def isnan(x: Term) -> Term:
    return _magnitude_bits(x) > format_of(x).infinity_bits


def isinf(x: Term) -> Term:
    return _magnitude_bits(x).equals(format_of(x).infinity_bits)


def isfinite(x: Term) -> Term:
    return _magnitude_bits(x) < format_of(x).infinity_bits


def signbit(x: Term) -> Term:
    return bits(x) < 0


def copysign(magnitude: Term, sign: Term) -> Term:
    return (_magnitude_bits(magnitude) | bits(sign) & format_of(sign).sign_mask).bitcast(sign.dtype)


def flip_sign(x: Term, word: Term) -> Term:
    """-x where the integer `word` has its top bit set, and otherwise x."""
    return (bits(x) ^ word & format_of(x).sign_mask).bitcast(x.dtype)


def keeping_nan(x: Term, result: Term) -> Term:
    """For results that come from Exp2, which may turn NaN into a number."""
    return select(x.differs(x), x, result)


def normalized(x: Term) -> Term:
    """x, or a multiple of it if it is below the smallest normal number. Zero if the device flushes x.

    Test this for zero, and not x: a device may flush in arithmetic, yet not in comparisons.
    """
    layout = format_of(x)
    return select(x < layout.smallest_normal, strict_mul(x, 2.0**layout.fraction_bits), x)


def decompose(x: Term, lowest: float = 1.0) -> tuple[Term, Term]:
    """For a positive finite x, the m in [lowest, 2 * lowest) and the integer e with x = m * 2**e."""
    width, word = format_of(x).fraction_bits, bits(normalized(x))
    subnormal = x < format_of(x).smallest_normal
    exponent = word - bits(x.like(lowest)) >> width
    return (word - (exponent << width)).bitcast(x.dtype), select(subnormal, exponent - width, exponent)


def times_power_of_two(x: Term, exponent: Term) -> Term:
    """x * 2**exponent, in two steps, so that the integer `exponent` may have twice a float's range."""
    layout, half = format_of(x), exponent >> 1
    for part in (half, exponent - half):
        x = strict_mul(x, (part + layout.bias << layout.fraction_bits).bitcast(x.dtype))
    return x


def nearest_integer(x: Term, scale: float) -> tuple[Term, Term]:
    """x * scale rounded, as a float and as an integer. Its magnitude must be below 2**(fraction_bits - 1).

    Adding a large constant pushes the fraction out of the significand, which is far cheaper than a conversion.
    """
    shifter = x.like(1.5 * 2.0 ** format_of(x).fraction_bits)
    shifted = strict_add(x, shifter) if scale == 1 else strict_fma(x, scale, shifter)
    return strict_sub(shifted, shifter), bits(shifted) - bits(shifter)


def halves(x: Term) -> tuple[Term, Term]:
    """x as the sum of its leading half and the rest. The product of two leading halves is exact."""
    high = (bits(x) & -1 << (format_of(x).fraction_bits + 2) // 2).bitcast(x.dtype)
    return high, strict_sub(x, high)


def pieces(constant: Fraction, width: int, count: int) -> list[float]:
    """Floats that sum to `constant`. All but the last have `width` bits, so their small multiples are exact."""
    if count == 1:
        return [float(constant)]
    unit = Fraction(2) ** (math.frexp(constant)[1] - width)
    head = round(constant / unit) * unit
    return [float(head), *pieces(constant - head, width, count - 1)]


def polynomial(name: str, x: Term) -> Term:
    """One of the fitted polynomials, at the precision of x."""
    *lower, leading = POLYNOMIALS[name, x.dtype.name]
    total = x.like(leading)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def odd_series(name: str, x: Term) -> Term:
    """x + x**3 * P(x**2), written so that -0.0 keeps its sign and tiny arguments come back unchanged."""
    square = x * x
    return x * fma(square, polynomial(name, square), 1)
