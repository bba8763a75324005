"""Logarithms, and the functions made of them. Vulkan's Log2 has no relative bound near 1, so it isn't used."""

from __future__ import annotations

import math

from pumice.runtime.dtypes import i32

from .coefficients import LN2, LN10
from .exponential import LOG2_E, ln2_pieces
from .floats import copysign, decompose, format_of, halves, normalized, pieces, polynomial
from .terms import Term, at_most, fma, native, select, strict_add, strict_fma, strict_mul, strict_sub


def _reduced(x: Term) -> tuple[Term, Term]:
    """f and e with x = (1 + f) * 2**e, where 1 + f is within a factor of sqrt(2) of 1."""
    significand, exponent = decompose(x, math.sqrt(0.5))
    return strict_sub(significand, 1), exponent.cast(i32).cast(x.dtype)


def _log1p_near_zero(f: Term) -> Term:
    return fma(f * f, polynomial("log1p", f), f)


def _with_special_cases(x: Term, ordinary: Term) -> Term:
    x = normalized(x)
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), ordinary, special)


def log(x: Term) -> Term:
    f, exponent = _reduced(x)
    return _with_special_cases(x, fma(exponent, float(LN2), _log1p_near_zero(f)))


def log2(x: Term) -> Term:
    f, exponent = _reduced(x)
    return _with_special_cases(x, fma(_log1p_near_zero(f), LOG2_E, exponent))


def wide_log(x: Term) -> tuple[Term, Term]:
    """The logarithm of a positive finite x, as a leading half and a rest, to about 6 bits more than its type has.

    log(1 + f) is 2s + 2s**3 / 3 + ... for s = f / (2 + f), so only s needs the extra precision.
    """
    f, exponent = _reduced(x)
    reciprocal = 1 / (f + 2)
    s_high = halves(f * reciprocal)[0]
    residue = strict_fma(s_high, -2, f)
    for part in halves(f):
        residue = strict_fma(-s_high, part, residue)
    s_low = residue * reciprocal
    s = strict_add(s_high, s_low)
    series = s * (s * s) * polynomial("log_ratio", s * s)
    ln2_high, ln2_low = ln2_pieces(x)
    whole = strict_mul(exponent, ln2_high)
    high = halves(strict_add(strict_fma(s_high, 2, whole), series))[0]
    low = strict_add(strict_fma(s_high, 2, strict_sub(whole, high)), series)
    return high, strict_add(low, fma(exponent, ln2_low, s_low * 2))


def log10(x: Term) -> Term:
    """Uses the extra precision of `wide_log`, so that a power of ten gives a whole number."""
    high, low = wide_log(x)
    scale_high, scale_low = pieces(1 / LN10, format_of(x).fraction_bits // 2, 2)
    return _with_special_cases(x, strict_fma(high, scale_high, fma(high, scale_low, low * float(1 / LN10))))


def log1p(x: Term) -> Term:
    total = strict_add(x, 1)
    lost = strict_sub(x, strict_sub(total, 1)) / at_most(total, 2.0**100)
    f, exponent = _reduced(total)
    ordinary = fma(exponent, float(LN2), _log1p_near_zero(f) + lost)
    return select(total.equals(1), x, _with_special_cases(total, ordinary))


def _log1p_or_log_of_double(size: Term, moderate: Term) -> Term:
    """log1p(moderate). For a large `size`, computing `moderate` overflows, so this gives its limit, log(2 * size)."""
    is_large = size > 2.0 ** (format_of(size).fraction_bits + 1)
    result = log1p(select(is_large, size, moderate))
    return select(is_large, result + float(LN2), result)


def arcsinh(x: Term) -> Term:
    size = abs(x)
    return copysign(_log1p_or_log_of_double(size, size + x * x / (1 + native("Sqrt", fma(x, x, 1)))), x)


def arccosh(x: Term) -> Term:
    excess = strict_sub(x, 1)
    return select(x >= 1, _log1p_or_log_of_double(x, excess + native("Sqrt", excess * (x + 1))), math.nan)


def arctanh(x: Term) -> Term:
    size = abs(x)
    result = select(size < 1, 0.5 * log1p(2 * size / strict_sub(1, size)), math.nan)
    result = select(size < 2.0 ** -format_of(x).fraction_bits, size, result)
    return copysign(select(size.equals(1), math.inf, result), x)
