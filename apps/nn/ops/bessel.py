"""Bessel functions of orders 0 and 1.

Each is a known singular or oscillating factor times a smooth one. The smooth factor is interpolated by a polynomial
when it is first needed, from an integral that NumPy evaluates in f64. So there are no tables of coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pumice as pu

from .special import unary_up_to_f32

Smooth = Callable[[int, Any], Any]  # from an order and an array of arguments to an array of values
_DEGREE = 10
_FAR = 4.0  # J and Y take their asymptotic form from here on, I from twice this, and K from half of it


def _series(order: int, square: Any) -> Any:
    """I(x) / x**order, given the square of x. For the negated square, it is J(x) / x**order."""
    terms = ((square / 4) ** k / (math.factorial(k) * math.factorial(k + order)) for k in range(40))
    return sum(terms) / 2**order


def _hankel(order: int, inverse: Any) -> Any:
    """K(z) * exp(z) * sqrt(2 * z / pi), given 1 / z. The trapezoidal rule converges exponentially on this integral."""
    step = 0.01
    squares = np.arange(-7, 7, step)[:, None] ** 2
    integrand = np.exp(-squares) * squares**order * (1 + squares * inverse / 2) ** (order - 0.5)
    return integrand.sum(0) * step / math.gamma(order + 0.5)


def _scaled_i(order: int, x: Any) -> Any:
    """I(x) * exp(-x)."""
    angles = (np.arange(1000)[:, None] + 0.5) * (math.pi / 1000)
    return (np.exp(x * (np.cos(angles) - 1)) * np.cos(order * angles)).mean(0)


def _far_i(order: int, inverse: Any) -> Any:
    return _scaled_i(order, 1 / inverse) / np.sqrt(inverse)


def _far_cosine(order: int, inverse: Any) -> Any:
    return _hankel(order, 1j * inverse).real


def _far_sine(order: int, inverse: Any) -> Any:
    return _hankel(order, 1j * inverse).imag


def _near_k(order: int, square: Any) -> Any:
    """What is left of K(x) * x**order without its logarithm."""
    x = np.sqrt(square)
    k = _hankel(order, 1 / x) * np.exp(-x) * np.sqrt(math.pi / (2 * x))
    return k * x**order + (-square) ** order * np.log(x) * _series(order, square)


def _near_y(order: int, square: Any) -> Any:
    """What is left of Y(x) * x**order without its logarithm."""
    x = np.sqrt(square)
    y = (_hankel(order, 1j / x) * np.exp(1j * (x - math.pi * (order / 2 + 0.25)))).imag * np.sqrt(2 / (math.pi * x))
    return y * x**order - 2 / math.pi * square**order * np.log(x) * _series(order, -square)


@cache
def _coefficients(function: Smooth, order: int, end: float) -> list[float]:
    """Those of the polynomial that interpolates at Chebyshev's nodes, with 0..`end` mapped to -1..1."""
    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(lambda t: function(order, (t + 1) * (end / 2)), _DEGREE)
    return [float(each) for each in chebyshev.cheb2poly(series)]


def _interpolated(function: Smooth, order: int, end: float, x: pu.Expr) -> pu.Expr:
    *lower, highest = _coefficients(function, order, end)
    t, total = x * (2 / end) - 1, pu.cast(pu.f32, highest)
    for coefficient in reversed(lower):
        total = total * t + coefficient
    return total


def _near_i(order: int, square: pu.Expr) -> pu.Expr:
    """`_series`, whose terms are all positive, by Horner's rule."""
    total = pu.cast(pu.f32, 1)
    for k in range(15, 0, -1):
        total = 1 + total * square * (0.25 / (k * (k + order)))
    return total * 0.5**order


def _modified_first_kind(order: int, is_scaled: bool, x: pu.Expr) -> pu.Expr:
    size = pu.abs(x)
    near = _near_i(order, x * x) * size**order
    far = _interpolated(_far_i, order, 0.5 / _FAR, 1 / size) * pu.rsqrt(size)
    if is_scaled:
        near *= pu.exp(-size)
    else:
        far *= pu.exp(size)
    value = pu.select(size < 2 * _FAR, near, far)
    return pu.copysign(value, x) if order else value


def _modified_second_kind(order: int, is_scaled: bool, x: pu.Expr) -> pu.Expr:
    logarithmic = pu.log(x) * _near_i(order, x * x)
    rest = _interpolated(_near_k, order, (_FAR / 2) ** 2, x * x)
    near = rest / x + x * logarithmic if order else rest - logarithmic
    far = _interpolated(_hankel, order, 2 / _FAR, 1 / x) * math.sqrt(math.pi / 2) * pu.rsqrt(x)
    if is_scaled:
        near *= pu.exp(x)
    else:
        far *= pu.exp(-x)
    return pu.select(x == 0, math.inf, pu.select(x < _FAR / 2, near, far))


def _oscillating(order: int, x: pu.Expr) -> tuple[pu.Expr, pu.Expr]:
    """J and Y far from 0. The phase is shifted after the sine is taken, since a large x would absorb the shift."""
    p, q = (_interpolated(part, order, 1 / _FAR, 1 / x) for part in (_far_cosine, _far_sine))
    plus, minus = pu.sin(x) + pu.cos(x), pu.sin(x) - pu.cos(x)
    cosine, sine = (minus, -plus) if order else (plus, minus)
    amplitude = pu.rsqrt(x) / math.sqrt(math.pi)
    return amplitude * (p * cosine - q * sine), amplitude * (p * sine + q * cosine)


def _first_kind(order: int, x: pu.Expr) -> pu.Expr:
    far = _oscillating(order, pu.abs(x))[0]
    near = _interpolated(_series, order, -(_FAR**2), -x * x)
    return pu.select(pu.abs(x) < _FAR, near * x if order else near, pu.sign(x) * far if order else far)


def _second_kind(order: int, x: pu.Expr) -> pu.Expr:
    rest = _interpolated(_near_y, order, _FAR**2, x * x)
    near = (rest / x if order else rest) + 2 / math.pi * pu.log(x) * _first_kind(order, x)
    return pu.select(x == 0, -math.inf, pu.select(x < _FAR, near, _oscillating(order, x)[1]))


unary_up_to_f32("i0 special_modified_bessel_i0", partial(_modified_first_kind, 0, False))
unary_up_to_f32("special_i1 special_modified_bessel_i1", partial(_modified_first_kind, 1, False))
for _order in (0, 1):
    unary_up_to_f32(f"special_i{_order}e", partial(_modified_first_kind, _order, True))
    unary_up_to_f32(f"special_modified_bessel_k{_order}", partial(_modified_second_kind, _order, False))
    unary_up_to_f32(f"special_scaled_modified_bessel_k{_order}", partial(_modified_second_kind, _order, True))
    unary_up_to_f32(f"special_bessel_j{_order}", partial(_first_kind, _order))
    unary_up_to_f32(f"special_bessel_y{_order}", partial(_second_kind, _order))
unary_up_to_f32("special_spherical_bessel_j0", lambda x: pu.select(x == 0, 1, pu.select(pu.isinf(x), 0, pu.sin(x) / x)))
