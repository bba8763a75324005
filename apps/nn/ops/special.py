"""Gamma, zeta and error functions that the language lacks. Their series have only the precision of f32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pumice as pu

from ..promotion import Operand, pointwise
from ..registry import operator
from ..tensor import Tensor
from .elementwise import Unary, binary, unary

# Stirling's series is accurate from here up. Smaller arguments are moved there by gamma(x + 1) = x * gamma(x).
_SHIFT = 4
_LARGE_SHAPE = 100  # from here up, one term of Temme's expansion gives the incomplete gamma function
_HIGHEST_DERIVATIVE = 20


def _up_to_f32(function: Callable[..., pu.Expr]) -> Callable[..., pu.Expr]:
    def checked(*values: pu.Expr) -> pu.Expr:
        if values[0].dtype is pu.f64:
            raise pu.UnsupportedError("it is not accurate enough for f64")
        return function(*values)

    return checked


def unary_up_to_f32(names: str, function: Unary) -> None:
    unary(names, _up_to_f32(function), to_float=True)


def _stirling_correction(z: pu.Expr) -> pu.Expr:
    r = 1 / (z * z)
    return (1 / 12 - r * (1 / 360 - r / 1260)) / z


def _lgamma(x: pu.Expr) -> pu.Expr:
    size = pu.abs(x)
    is_small = size < _SHIFT
    z = pu.select(is_small, size + _SHIFT, size)
    series = (z - 0.5) * (pu.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling_correction(z)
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


def _positive_zeta(s: pu.Expr, q: pu.Expr) -> pu.Expr:
    """The sum of (q + k) ** -s over all k, for a positive q: nine terms, and then the Euler-Maclaurin formula."""
    _, total = pu.while_loop(lambda k, _: k < 9, lambda k, total: (k + 1, total + (q + k) ** -s), (0, 0.0), 9)
    w = q + 9
    rising, corrections = s / w, 0.5 + s / (12 * w)
    for k, denominator in enumerate((-720, 30240, -1209600), 1):
        rising *= (s + 2 * k - 1) / w * (s + 2 * k) / w
        corrections += rising / denominator
    last = w ** (1 - s)
    zeta: pu.Expr = pu.select(last == 0, total, total + last * (1 / (s - 1) + corrections / w))
    return zeta


def _zeta(s: pu.Expr, q: pu.Expr) -> pu.Expr:
    """Hurwitz's. For a negative q, the terms below zero are the difference of two sums that run the other way."""
    fraction = q - pu.floor(q)
    below = pu.select(s % 2 == 0, 1, -1) * (_positive_zeta(s, pu.ceil(q) - q) - _positive_zeta(s, 1 - q))
    above = _positive_zeta(s, pu.select(q > 0, q, fraction))
    negative = pu.select(pu.floor(q) == q, math.inf, pu.select(pu.floor(s) == s, above + below, math.nan))
    return pu.select(s == 1, math.inf, pu.select(s < 1, math.nan, pu.select(q <= 0, negative, above)))


@operator("polygamma")
def polygamma(n: int, self: Operand) -> Tensor:
    if not isinstance(n, int) or not 0 <= n <= _HIGHEST_DERIVATIVE:
        raise pu.UnsupportedError(f"its order must be fixed, and at most {_HIGHEST_DERIVATIVE}")

    def element(x: pu.Expr) -> pu.Expr:
        return (-1.0) ** (n + 1) * math.factorial(n) * _zeta(pu.cast(pu.f32, n + 1), x) if n else _digamma(x)

    return pointwise(_up_to_f32(element), self, to_float=True)


def _deviance(a: pu.Expr, x: pu.Expr) -> pu.Expr:
    """x / a - 1 - log(x / a). Where that would cancel, it uses the series of the logarithm in (x - a) / (x + a)."""
    d, u = (x - a) / a, (x - a) / (x + a)
    near = u * d - 2 * u**3 * (1 / 3 + u * u * (1 / 5 + u * u * (1 / 7 + u * u * (1 / 9 + u * u / 11))))
    return pu.select(pu.abs(u) < 0.25, near, d - pu.log(x / a))


def _incomplete_gamma(a: pu.Expr, x: pu.Expr) -> tuple[pu.Expr, pu.Expr]:
    """The regularised lower and upper functions. The smaller one is computed, and the other is 1 less that."""
    deviance, is_large = _deviance(a, x), a >= _LARGE_SHAPE
    is_lower = x < a + 1
    stirling = pu.exp(-a * deviance - _stirling_correction(a)) * pu.sqrt(a / math.tau)
    factor = pu.select(a < _SHIFT, pu.exp(a * pu.log(x) - x - _lgamma(a)), stirling)  # x**a * exp(-x) / gamma(a)

    def series_step(k: pu.Expr, term: pu.Expr, total: pu.Expr) -> Any:
        following = term * x / (a + k)
        return k + 1, following, total + following

    def has_weight(k: pu.Expr, term: pu.Expr, total: pu.Expr) -> Any:
        return is_lower & ~is_large & (term > 1e-8 * total)

    series = pu.while_loop(has_weight, series_step, (1, 1 / a, 1 / a), 100)[2]

    def fraction_step(k: pu.Expr, tail: pu.Expr) -> Any:
        """Legendre's continued fraction, from its far end."""
        return k - 1, k * (a - k) / (x - a + (2 * k + 1) + tail)

    tail = pu.while_loop(lambda k, _: ~is_lower & ~is_large & (k > 0), fraction_step, (32, 0.0), 32)[1]
    eta = pu.copysign(pu.sqrt(2 * deviance), x - a)
    slope = pu.select(pu.abs(eta) < 0.1, -1 / 3 + eta * (1 / 12 - eta * 2 / 135), a / (x - a) - 1 / eta)
    side = pu.select(is_lower, -1.0, 1.0)
    temme = pu.erfc(side * eta * pu.sqrt(a / 2)) / 2 + side * slope * pu.exp(-a * deviance) * pu.rsqrt(math.tau * a)
    smaller = pu.select(is_large, temme, factor * pu.select(is_lower, series, 1 / (x - a + 1 + tail)))
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | pu.isinf(a)))
    smaller = pu.select((a == 0) | (x == 0) | pu.isinf(a) | pu.isinf(x), 0, smaller)
    smaller, is_lower = pu.select(is_undefined, math.nan, smaller), is_lower & (a != 0)
    return pu.select(is_lower, smaller, 1 - smaller), pu.select(is_lower, 1 - smaller, smaller)


def _inverse_erf(size: pu.Expr, rest: pu.Expr) -> pu.Expr:
    """Winitzki's closed form, refined by Newton's method. `rest` is 1 - size, which may hold more digits."""
    a = 0.147
    logarithm = pu.select(size < 0.5, pu.log1p(-size), pu.log(rest)) + pu.log1p(size)
    b = 2 / (math.pi * a) + logarithm / 2
    x = pu.sqrt(pu.maximum(pu.sqrt(b * b - logarithm / a) - b, 0))
    for _ in range(3):
        excess = pu.select(size < 0.5, pu.erf(x) - size, rest - pu.erfc(x))
        x -= excess * (math.sqrt(math.pi) / 2) * pu.exp(pu.minimum(x * x, 88))
    return pu.select(rest == 0, math.inf, x)


def _ndtri(p: pu.Expr) -> pu.Expr:
    return pu.copysign(math.sqrt(2) * _inverse_erf(pu.abs(2 * p - 1), 2 * pu.minimum(p, 1 - p)), p - 0.5)


def _erfcx(x: pu.Expr) -> pu.Expr:
    """exp(x * x) * erfc(x). Where the two would overflow and underflow, a continued fraction gives it."""
    fraction = x
    for k in range(8, 0, -1):
        fraction = x + (k / 2) / fraction
    return pu.select(x < 3, pu.exp(x * x) * pu.erfc(x), (1 / math.sqrt(math.pi)) / fraction)


def _log_ndtr(x: pu.Expr) -> pu.Expr:
    t = x * math.sqrt(0.5)
    return pu.select(x < -1, pu.log(_erfcx(-t) / 2) - t * t, pu.log1p(-pu.erfc(t) / 2))


unary_up_to_f32("lgamma", _lgamma)
unary_up_to_f32("digamma", _digamma)
unary_up_to_f32("erfinv", lambda y: pu.copysign(_inverse_erf(pu.abs(y), 1 - pu.abs(y)), y))
unary_up_to_f32("special_ndtri", _ndtri)
unary_up_to_f32("special_erfcx", _erfcx)
unary_up_to_f32("special_log_ndtr", _log_ndtr)
binary("special_zeta", _up_to_f32(_zeta), to_float=True)
binary("igamma", _up_to_f32(lambda a, x: _incomplete_gamma(a, x)[0]), to_float=True)
binary("igammac", _up_to_f32(lambda a, x: _incomplete_gamma(a, x)[1]), to_float=True)
