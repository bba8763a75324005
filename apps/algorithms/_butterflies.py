"""Discrete Fourier transforms of a few points, written out as straight-line arithmetic on complex expressions."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import pumice as pu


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


def butterfly(points: Sequence[Any], sign: int) -> list[Any]:
    """Result k is the sum over j of points[j] * exp(sign * 2πi * j * k / n), by Cooley and Tukey's recursion."""
    n = len(points)
    if n <= 2:
        return [points[0] + points[1], points[0] - points[1]] if n == 2 else list(points)
    radix = 4 if n % 4 == 0 and n > 4 else prime_factors(n)[0]
    if radix == n:
        return _odd_butterfly(points, sign)
    if radix != 4:
        return _decimated_in_frequency(points, radix, sign)
    parts = [butterfly(points[start::radix], sign) for start in range(radix)]
    columns = [
        butterfly([_rotated(part[k], sign * start * k, n) for start, part in enumerate(parts)], sign)
        for k in range(n // radix)
    ]
    return [column[row] for row in range(radix) for column in columns]


def _decimated_in_frequency(points: Sequence[Any], radix: int, sign: int) -> list[Any]:
    """Takes the smallest factor first, as FFTPACK does, so a short transform is rounded much as NumPy's is."""
    n, rest = len(points), len(points) // radix
    columns = [butterfly(points[start::rest], sign) for start in range(rest)]
    parts = [
        butterfly([_rotated(column[k], sign * start * k, n) for start, column in enumerate(columns)], sign)
        for k in range(radix)
    ]
    return [part[row] for row in range(rest) for part in parts]


def _odd_butterfly(points: Sequence[Any], sign: int) -> list[Any]:
    """Points j and n - j have the same cosines and opposite sines, and so have results k and n - k."""
    n, first = len(points), points[0]
    half = range(1, (n + 1) // 2)
    sums, differences = [points[j] + points[-j] for j in half], [points[j] - points[-j] for j in half]
    results = [reduce(add, sums, first)] * n
    for k in half:
        angles = [sign * math.tau * (j * k % n) / n for j in half]
        even = reduce(add, [value * math.cos(angle) for value, angle in zip(sums, angles)], first)
        odd = _rotated(reduce(add, [value * math.sin(angle) for value, angle in zip(differences, angles)]), 1, 4)
        results[k], results[-k] = even + odd, even - odd
    return results


def _rotated(z: Any, steps: int, n: int) -> Any:
    """z * exp(2πi * steps / n). A whole number of quarter turns needs no multiplication."""
    quarters, rest = divmod(4 * steps, n)
    if rest:
        return z * cmath.exp(1j * math.tau * steps / n)
    return (z, pu.complex(-z.imag, z.real), -z, pu.complex(z.imag, -z.real))[quarters % 4]
