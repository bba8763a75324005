"""Powers and roots. Vulkan leaves its own undefined for negative arguments, and some of them for zero."""

from __future__ import annotations

import math

from .exponential import exp, exp_of_sum, saturation
from .floats import copysign, format_of, halves, isfinite, isinf, isnan, normalized, signbit
from .logarithm import log, wide_log
from .rounding import floor
from .terms import Term, fma, native, select, strict_mul

# Beyond these, the roundings of repeated multiplication add up to more than the general method's error.
_MULTIPLIED_EXPONENTS = range(-2, 9)


def sqrt(x: Term) -> Term:
    return select(x < 0, math.nan, native("Sqrt", x))


def rsqrt(x: Term) -> Term:
    special = select(x.equals(0), copysign(x.like(math.inf), x), math.nan)
    return select(x > 0, native("InverseSqrt", x), special)


def cbrt(x: Term) -> Term:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    refined = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return copysign(select(normalized(size).equals(0), 0, select(isfinite(x), refined, x)), x)


def hypot(a: Term, b: Term) -> Term:
    bias = format_of(a).bias
    limit, step = 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)
    larger = native("FMax", abs(a), abs(b))

    def factor(if_large: float) -> Term:
        return select(larger > limit, if_large, select(larger < 1 / limit, 1 / if_large, a.like(1)))

    x, y = strict_mul(a, factor(1 / step)), strict_mul(b, factor(1 / step))
    return select(isinf(a) | isinf(b), math.inf, strict_mul(native("Sqrt", fma(x, x, y * y)), factor(step)))


def _multiplied(base: Term, count: int) -> Term:
    result = base if count else base.like(1)
    for digit in f"{count:b}"[1:]:
        result = result * result * base if digit == "1" else result * result
    return result


def integer_power(base: Term, exponent: Term) -> Term:
    if exponent.constant is not None and exponent.constant >= 0:
        return _multiplied(base, int(exponent.constant))
    result, square = base.like(1), base
    for bit in range(max(exponent.node.hi, 0).bit_length()):
        result, square = select((exponent & 1 << bit).differs(0), result * square, result), square * square
    if exponent.node.lo >= 0:
        return result
    of_unit = select((exponent & 1).differs(0), base, 1)
    return select(exponent < 0, select(base.equals(1) | base.equals(-1), of_unit, 0), result)


def _power_of_magnitude(size: Term, exponent: Term) -> Term:
    # With a larger exponent than this, even the floats next to 1 overflow or underflow.
    limit = 2.0 ** (format_of(size).fraction_bits + 13)
    y = native("FClamp", exponent, -limit, limit)
    (log_high, log_low), (y_high, y_low) = wide_log(size), halves(y)
    high, low = strict_mul(y_high, log_high), fma(y_low, log_high, y * log_low)
    in_range = (normalized(size) > 0) & (size < math.inf) & (abs(high) < saturation(size))
    extreme = select((size > 1).equals(exponent > 0), math.inf, size.like(0))
    return select(in_range, exp_of_sum(high, low), extreme)


def power(base: Term, exponent: Term) -> Term:
    known = exponent.constant
    if known is not None and known in _MULTIPLIED_EXPONENTS:
        return _multiplied(base if known >= 0 else 1 / base, abs(int(known)))
    if known in (0.5, -0.5):
        root = (sqrt if known == 0.5 else rsqrt)(select(base.equals(-math.inf), math.inf, base))
        return abs(root)
    result = _power_of_magnitude(abs(base), exponent)
    is_whole = floor(exponent).equals(exponent)
    is_odd = is_whole & floor(exponent * 0.5).differs(exponent * 0.5)
    result = select(signbit(base) & is_odd, -result, result)
    undefined = isnan(base) | isnan(exponent) | signbit(base) & (normalized(abs(base)) > 0) & isfinite(base) & ~is_whole
    return select(base.equals(1) | exponent.equals(0), 1, select(undefined, math.nan, result))
