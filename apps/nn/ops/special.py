"""Special functions that the language lacks. Their series have only the precision of f32, so f64 is refused."""

from __future__ import annotations

import math

import pumice as pu

from .elementwise import Unary, unary

# Stirling's series is accurate from here up. Smaller arguments are moved there by gamma(x + 1) = x * gamma(x).
_SHIFT = 4


def _up_to_f32(name: str, function: Unary) -> None:
    def checked(x: pu.Expr) -> pu.Expr:
        if x.dtype is pu.f64:
            raise pu.UnsupportedError("it is not accurate enough for f64")
        return function(x)

    unary(name, checked, to_float=True)


def _lgamma(x: pu.Expr) -> pu.Expr:
    size = pu.abs(x)
    is_small = size < _SHIFT
    z = pu.select(is_small, size + _SHIFT, size)
    r = 1 / (z * z)
    series = (z - 0.5) * (pu.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + (1 / 12 - r * (1 / 360 - r / 1260)) / z
    of_size = series - pu.select(is_small, pu.log(math.prod((size + n for n in range(1, _SHIFT)), start=size)), 0)
    # gamma(-s) = -pi / (s * sin(pi * s) * gamma(s))
    reflected = math.log(math.pi) - pu.log(size) - pu.log(pu.sin(math.pi * pu.abs(x - pu.rint(x)))) - of_size
    result = pu.select((x == 1) | (x == 2), 0, pu.select(x < 0, reflected, of_size))
    return pu.select(pu.isinf(x), math.inf, result)


def _digamma(x: pu.Expr) -> pu.Expr:
    positive = pu.select(x < 0, 1 - x, x)
    z = positive + _SHIFT
    r = 1 / (z * z)
    series = pu.log(z) - 0.5 / z - r * (1 / 12 - r * (1 / 120 - r / 252))
    value = series - sum((1 / (positive + n) for n in range(1, _SHIFT)), start=1 / positive)
    fraction = x - pu.rint(x)
    return pu.select(x < 0, pu.select(fraction == 0, math.nan, value - math.pi / pu.tan(math.pi * fraction)), value)


def _erfinv(y: pu.Expr) -> pu.Expr:
    """Winitzki's closed form, refined by Newton's method."""
    size, a = pu.abs(y), 0.147
    logarithm = pu.log1p(-size) + pu.log1p(size)
    b = 2 / (math.pi * a) + logarithm / 2
    x = pu.sqrt(pu.maximum(pu.sqrt(b * b - logarithm / a) - b, 0))
    for _ in range(3):
        excess = pu.select(size < 0.5, pu.erf(x) - size, (1 - size) - pu.erfc(x))
        x -= excess * (math.sqrt(math.pi) / 2) * pu.exp(x * x)
    return pu.copysign(pu.select(size == 1, math.inf, x), y)


_up_to_f32("lgamma", _lgamma)
_up_to_f32("digamma", _digamma)
_up_to_f32("erfinv", _erfinv)
