"""Discrete Fourier transforms of a few points, written out as straight-line arithmetic on complex expressions."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul
from typing import Any

import pumice as pu

# Multiplies a complex expression by a constant.
Product = Callable[[Any, complex], Any]


def prime_factors(number: int) -> list[int]:
    """In ascending order, with repeats."""
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return [*factors, number] if number > 1 else factors


def strict_product(z: Any, factor: complex) -> Any:
    """z * factor, with each real product rounded, whether or not the device would fuse it with a sum."""
    real, imaginary = pu.strict_mul(z.real, factor.real), pu.strict_mul(z.imag, factor.real)
    if factor.imag:
        real, imaginary = real - pu.strict_mul(z.imag, factor.imag), imaginary + pu.strict_mul(z.real, factor.imag)
    return pu.complex(real, imaginary)


def butterfly(points: Sequence[Any], sign: int, times: Product = mul) -> list[Any]:
    """Result k is the sum over j of points[j] * exp(sign * 2πi * j * k / n), by Cooley and Tukey's recursion."""
    n = len(points)
    if n <= 2:
        return [points[0] + points[1], points[0] - points[1]] if n == 2 else list(points)
    if n % 4 == 0 and n > 4:
        radix = n // 4
    elif (radix := prime_factors(n)[0]) == n:
        return _odd_butterfly(points, sign, times)
    # The smallest factor comes first, as in FFTPACK, unless a last step of four can take its place.
    rest = n // radix
    columns = [butterfly(points[start::rest], sign, times) for start in range(rest)]
    rows = [
        butterfly(
            [_rotated(column[k], sign * start * k, n, times) for start, column in enumerate(columns)], sign, times
        )
        for k in range(radix)
    ]
    return [row[place] for place in range(rest) for row in rows]


def _odd_butterfly(points: Sequence[Any], sign: int, times: Product) -> list[Any]:
    """Points j and n - j have the same cosines and opposite sines, and so have results k and n - k."""
    n, first = len(points), points[0]
    half = range(1, (n + 1) // 2)
    sums, differences = [points[j] + points[-j] for j in half], [points[j] - points[-j] for j in half]
    results = [reduce(add, sums, first)] * n
    for k in half:
        angles = [sign * math.tau * (j * k % n) / n for j in half]
        even = reduce(add, [times(value, math.cos(angle)) for value, angle in zip(sums, angles)], first)
        sines = [times(value, math.sin(angle)) for value, angle in zip(differences, angles)]
        odd = _rotated(reduce(add, sines), 1, 4, times)
        results[k], results[-k] = even + odd, even - odd
    return results


def _rotated(z: Any, steps: int, n: int, times: Product) -> Any:
    """z * exp(2πi * steps / n). A whole number of quarter turns needs no multiplication."""
    quarters, rest = divmod(4 * steps, n)
    if rest:
        return times(z, cmath.exp(1j * math.tau * steps / n))
    return (z, pu.complex(-z.imag, z.real), -z, pu.complex(z.imag, -z.real))[quarters % 4]
