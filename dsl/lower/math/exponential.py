"""Exponentials, and the functions made of them.

Vulkan's Exp2 may be off by 3 + 2|x| ULP, so it is given only small arguments, or ones whose result contributes little.
Larger arguments go through range reduction: exp(x) is 2**n * exp(x - n * ln 2), where n is x / ln 2 rounded.
"""

from __future__ import annotations

import math

from pumice.runtime.dtypes import f32

from .coefficients import LN2
from .floats import (
    copysign,
    format_of,
    halves,
    keeping_nan,
    nearest_integer,
    odd_series,
    pieces,
    polynomial,
    times_power_of_two,
)
from .terms import Term, at_most, fma, native, select, strict_add, strict_fma, strict_sub

LOG2_E = float(1 / LN2)
# Where each function changes from its series at zero to its form for large arguments.
SINH_SERIES_END, TANH_SERIES_END, ERF_SERIES_END, ERFC_SERIES_END = 1.0, 0.625, 0.875, 0.5
ERFC_PIVOT = 3.0


def ln2_pieces(x: Term) -> list[float]:
    """ln 2 as a sum of two floats. The first is so short that its product with any exponent is exact."""
    layout = format_of(x)
    return pieces(LN2, layout.fraction_bits - layout.bias.bit_length(), 2)


def _minus_multiple_of_ln2(x: Term, count: Term, tail: Term | None = None) -> Term:
    high, low = ln2_pieces(x)
    rest = strict_fma(count, -high, x)
    return strict_fma(count, -low, rest) if tail is None else strict_add(rest, fma(count, -low, tail))


def _expm1_near_zero(r: Term) -> Term:
    return fma(r * r, polynomial("expm1", r), r)


def saturation(x: Term) -> float:
    """A magnitude beyond which exp is 0 or infinite, with room to spare."""
    layout = format_of(x)
    return (layout.bias + layout.fraction_bits + 4) * float(LN2)


def exp_of_sum(x: Term, tail: Term | None = None, doublings: int = 0) -> Term:
    """exp(x + tail) * 2**doublings from arithmetic alone, for |x| up to `saturation`."""
    count, exponent = nearest_integer(x if tail is None else x + tail, LOG2_E)
    near_one = strict_add(_expm1_near_zero(_minus_multiple_of_ln2(x, count, tail)), 1)
    return times_power_of_two(near_one, exponent + doublings)


def _clamped(x: Term, limit: float) -> Term:
    return x.minimum(limit).maximum(-limit)


def _scaled_exp2(x: Term, exponent: Term) -> Term:
    return native("Exp2", x) * (exponent + 127 << 23).bitcast(f32)


def exp(x: Term) -> Term:
    if x.dtype is not f32:
        return exp_of_sum(_clamped(x, saturation(x)))
    # Only the power of two is clamped. A huge x then leaves a large remainder, and Exp2 of that gives 0 or infinity.
    count, exponent = nearest_integer(native("FClamp", x, -87.5, 88.25), LOG2_E)
    return keeping_nan(x, _scaled_exp2(_minus_multiple_of_ln2(x, count) * LOG2_E, exponent))


def exp2(x: Term) -> Term:
    if x.dtype is f32:
        count, exponent = nearest_integer(native("FClamp", x, -126, 127), 1)
        return keeping_nan(x, _scaled_exp2(strict_sub(x, count), exponent))
    x = _clamped(x, saturation(x) * LOG2_E)
    count, exponent = nearest_integer(x, 1)
    return times_power_of_two(strict_add(_expm1_near_zero(strict_sub(x, count) * float(LN2)), 1), exponent)


def expm1(x: Term) -> Term:
    layout = format_of(x)
    bounded = x.minimum((layout.bias + 1.25) * float(LN2)).maximum(-2 * layout.fraction_bits)
    count, exponent = nearest_integer(bounded, LOG2_E)
    small = _expm1_near_zero(_minus_multiple_of_ln2(bounded, count))
    # Work with half of the power of two, because the whole of it may overflow where the result doesn't.
    half = (exponent + (layout.bias - 1) << layout.fraction_bits).bitcast(x.dtype)
    halved = strict_fma(half, small, strict_sub(half, 0.5))
    return copysign(select(count.equals(0), small, strict_add(halved, halved)), x)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


def _half_exponentials(x: Term) -> tuple[Term, Term]:
    """exp(|x|) / 2 and exp(-|x|) / 2."""
    growing = exp_of_sum(abs(x).minimum(saturation(x)), doublings=-1)
    return growing, 0.25 / at_most(growing, 2.0**100)


def sinh(x: Term) -> Term:
    growing, fading = _half_exponentials(x)
    return select(abs(x) > SINH_SERIES_END, copysign(growing - fading, x), odd_series("sinh", x))


def cosh(x: Term) -> Term:
    growing, fading = _half_exponentials(x)
    return growing + fading


def tanh(x: Term) -> Term:
    size = at_most(abs(x), 20)
    growth = native("Exp2", size * (2 * LOG2_E)) if x.dtype is f32 else exp_of_sum(size * 2)
    return select(abs(x) > TANH_SERIES_END, copysign(fma(1 / (growth + 1), -2, 1), x), odd_series("tanh", x))


def _erf_near_zero(x: Term) -> Term:
    return x * polynomial("erf", x * x)


def _erfc_of_large(size: Term) -> Term:
    """exp(-size**2) times a smooth factor. The square is kept in two parts, as exp magnifies its rounding."""
    size = at_most(size, math.sqrt(saturation(size)))
    high, low = halves(size)
    factor = polynomial("erfc", (size - ERFC_PIVOT) / (size + ERFC_PIVOT)) / fma(size, 2, 1)
    return exp_of_sum(-high * high, -low * (size + high)) * factor


def erf(x: Term) -> Term:
    size = abs(x)
    rest = native("Exp2", polynomial("log2_erfc", at_most(size, 4))) if x.dtype is f32 else _erfc_of_large(size)
    return select(size > ERF_SERIES_END, copysign(1 - rest, x), _erf_near_zero(x))


def erfc(x: Term) -> Term:
    rest = _erfc_of_large(abs(x))
    return select(abs(x) > ERFC_SERIES_END, select(x < 0, 2 - rest, rest), 1 - _erf_near_zero(x))
