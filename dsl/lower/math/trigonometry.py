"""Circular functions and their inverses. Vulkan's own are accurate to only 11 bits, and only within [-pi, pi]."""

from __future__ import annotations

import math
from itertools import pairwise

from pumice.runtime.dtypes import f32, f64

from .coefficients import PI
from .floats import (
    bits,
    copysign,
    flip_sign,
    format_of,
    isnan,
    nearest_integer,
    odd_series,
    pieces,
    polynomial,
    signbit,
)
from .terms import Term, fma, native, select, strict_add, strict_fma, strict_mul, strict_sub

# For each type, (n, pieces): an angle below 2**n is reduced by subtracting multiples of pi / 2, split into pieces.
_SUBTRACTION = {f32: (15, 5), f64: (26, 4)}


def _reduced_by_subtraction(size: Term) -> tuple[Term, Term]:
    """Cody and Waite's range reduction. Returns the remaining angle, and the number of quarter turns removed."""
    reach, count = _SUBTRACTION[size.dtype]
    quarters, quadrant = nearest_integer(size, float(2 / PI))
    for piece in pieces(PI / 2, format_of(size).fraction_bits + 1 - reach, count):
        size = strict_fma(quarters, -piece, size)
    return size, quadrant


def _two_words_at(position: Term, stream: int, length: int) -> list[Term]:
    """The two words that start `position` bits from the top of a constant of `length` words."""
    width = position.dtype.bits
    words = [position.like(stream >> width * index) for index in reversed(range(length))]
    while len(words) > 3:
        step = (len(words) - 2) // 2
        skips = (position & step * width).differs(0)
        words = [select(skips, later, word) for word, later in zip(words, words[step:])]
    shift = position & width - 1
    return [word << shift | following >> 1 >> (width - 1 - shift) for word, following in pairwise(words)]


def _reduced_by_multiplication(size: Term) -> tuple[Term, Term]:
    """Payne and Hanek's method: the significand times those bits of 1 / 2pi that give a fraction of a turn.

    That fraction is held in one integer word, whose wrapping drops the whole turns.
    """
    layout, reach = format_of(size), _SUBTRACTION[size.dtype][0]
    width, word = size.dtype.bits, size.bitcast(layout.unsigned)
    length = (layout.bias + 1) // width + 2
    stream = int(2 ** (length * width + reach - layout.fraction_bits) / (2 * PI))
    high, low = _two_words_at((word >> layout.fraction_bits) - (layout.bias + reach), stream, length)
    significand = word & (1 << layout.fraction_bits) - 1 | 1 << layout.fraction_bits
    turn = (significand * high).bitcast(layout.signed)
    quadrant = turn + (1 << width - 3) >> width - 2
    carried = significand.cast(size.dtype) * low.cast(size.dtype)
    rest = strict_fma(carried, 2.0**-width, (turn - (quadrant << width - 2)).cast(size.dtype))
    return rest * float(2 * PI / 2**width), quadrant


def _quadrant_parts(x: Term) -> tuple[Term, Term, Term]:
    """sin(r), cos(r) and the integer q, where |x| = r + q * pi / 2 and r is small."""
    size = abs(x)
    is_large = (size >= 2.0 ** _SUBTRACTION[x.dtype][0]) & (size < math.inf)
    choices = zip(_reduced_by_multiplication(size), _reduced_by_subtraction(size))
    r, quadrant = (select(is_large, large, small) for large, small in choices)
    return odd_series("sin", r), fma(r * r, polynomial("cos", r * r), 1), quadrant


def _in_quadrant(sine: Term, cosine: Term, quadrant: Term) -> Term:
    return flip_sign(select((quadrant & 1).differs(0), cosine, sine), quadrant << sine.dtype.bits - 2)


def sin(x: Term) -> Term:
    return flip_sign(_in_quadrant(*_quadrant_parts(x)), bits(x))


def cos(x: Term) -> Term:
    sine, cosine, quadrant = _quadrant_parts(x)
    return _in_quadrant(sine, cosine, quadrant + 1)


def tan(x: Term) -> Term:
    sine, cosine, quadrant = _quadrant_parts(x)
    is_odd = (quadrant & 1).differs(0)
    return flip_sign(select(is_odd, -cosine, sine) / select(is_odd, sine, cosine), bits(x))


def _arcsin_parts(x: Term) -> tuple[Term, Term]:
    """Whether |x| is above 1/2, and then arccos|x|; otherwise arcsin(x)."""
    size = abs(x)
    is_steep = size > 0.5
    angle = odd_series("arcsin", select(is_steep, native("Sqrt", strict_sub(1, size) * 0.5), x))
    return is_steep, select(size > 1, math.nan, select(is_steep, strict_add(angle, angle), angle))


def arcsin(x: Term) -> Term:
    is_steep, angle = _arcsin_parts(x)
    return select(is_steep, copysign(math.pi / 2 - angle, x), angle)


def arccos(x: Term) -> Term:
    is_steep, angle = _arcsin_parts(x)
    return select(is_steep, select(x < 0, math.pi - angle, angle), math.pi / 2 - angle)


def arctan(x: Term) -> Term:
    size = abs(x)
    angle = odd_series("arctan", select(size > 1, 1 / native("FMin", size, 2.0**100), size))
    return copysign(select(size > 1, math.pi / 2 - angle, angle), x)


def arctan2(y: Term, x: Term) -> Term:
    is_steep = abs(y) > abs(x)
    small, large = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Division is accurate only while the divisor's reciprocal is a normal number.
    scale = select(large > 2.0**100, 0.25, select(large < 2.0**-100, 2.0**60, x.like(1)))
    ratio = strict_mul(small, scale) / strict_mul(large, scale)
    angle = odd_series("arctan", select(small.equals(0), 0, select(small.equals(large), 1, ratio)))
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return select(isnan(x) | isnan(y), math.nan, copysign(select(signbit(x), math.pi - angle, angle), y))
