"""The fast Fourier transform, as ordinary Funcs.

A length whose prime factors are all small is done in Stockham's passes, which leave the result in order with no bit
reversal. Each pass is one Func: it multiplies a few points by twiddle factors, and transforms them in a butterfly. Any
other length becomes a convolution, by Bluestein's algorithm, and that is done with two transforms of a good length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import mul
from typing import Any

import numpy as np
import pumice as pu

from ._butterflies import butterfly, prime_factors, strict_product

# The most points in one butterfly. More would save a pass now and then, but take more registers than some GPUs have.
_LARGEST_RADIX = 17
# Two passes are worth those registers, since their points go through shared memory only once.
_LARGEST_OF_TWO = 32
# A pass with more twiddle factors than this for each point of its butterfly takes them as products from two tables.
_LONGEST_TABLE = 1024
# A butterfly beyond `_LARGEST_RADIX` looks up the factors only for rows below this, and for its multiples.
_FINE_ROWS = 8

# Gives the complex value at a position along the axis that is being transformed.
Reader = Callable[[Any], Any]


def fft(x: pu.Source, axes: Sequence[int] = (-1,), inverse: bool = False) -> pu.Func:
    """The discrete Fourier transform along `axes`, as a c64 Func: what `np.fft.fftn` gives, or `ifftn` if `inverse`.

    `x` is an Input, a constant or a Func with a shape, and is real or complex. The axes that are transformed must have
    fixed lengths. Any length works, and products of 2, 3 and 5 are the fastest.
    """
    if not isinstance(x, pu.Source):
        raise pu.DefinitionError(f"fft takes an Input or a Func with a shape, not {x!r:.60}")
    if x.dtype is pu.f64:
        raise pu.DefinitionError(f"fft computes in c64, which can't hold {x.name}'s f64; pu.cast it to pu.f32 first")
    positions, result = _checked_axes(x, axes), x
    for step, position in enumerate(reversed(positions), 1):
        name = f"{x.name}_{'ifft' if inverse else 'fft'}" + ("" if step == len(positions) else f"_axis{position}")
        result = _transformed(result, _Lines(name, x.shape, position), inverse)
    assert isinstance(result, pu.Func)
    return result


def _checked_axes(x: pu.Source, axes: Sequence[int]) -> list[int]:
    rank = len(x.shape)
    is_list = isinstance(axes, Sequence) and len(axes) > 0
    if not is_list or not all(isinstance(axis, int | np.integer) and -rank <= axis < rank for axis in axes):
        raise pu.DefinitionError(
            f"axes= of fft takes one or more positions among the {rank} axes of {x.name}, such as (-1,), not {axes!r}"
        )
    for axis in axes:
        if not isinstance(x.shape[axis], int) or x.shape[axis] < 1:
            raise pu.DefinitionError(
                f"axis {axis} of {x.name} has the length {x.shape[axis]}, but fft plans its passes for one length; "
                "declare the axis with a positive integer"
            )
    return [int(axis) % rank for axis in axes]


@dataclass(frozen=True)
class _Lines:
    """All the lines of an array along one axis. They are transformed alike, so the other axes only come along."""

    name: str
    shape: tuple[Any, ...]
    axis: int

    def key(self, *along: Any) -> tuple[Any, ...]:
        others = [pu.Var(f"d{axis}") for axis in range(len(self.shape))]
        return (*others[: self.axis], *along, *others[self.axis + 1 :])

    def func(self, suffix: str, *extents: int) -> pu.Func:
        return pu.Func(self.name + suffix, (*self.shape[: self.axis], *extents, *self.shape[self.axis + 1 :]))

    @property
    def position(self) -> pu.Var:
        return pu.Var(f"d{self.axis}")


def _transformed(source: pu.Source, lines: _Lines, inverse: bool) -> pu.Func:
    def read(i: Any) -> Any:
        return pu.cast(pu.c64, source[lines.key(i)])

    length, sign = lines.shape[lines.axis], 1 if inverse else -1
    is_smooth = max(prime_factors(length), default=1) <= _LARGEST_RADIX
    value = _stockham(read, length, sign, lines, "") if is_smooth else _bluestein(read, length, sign, lines)
    result = lines.func("", length)
    result[lines.key(lines.position)] = value * (1 / length) if inverse else value
    return result


def _stockham(read: Reader, length: int, sign: int, lines: _Lines, suffix: str) -> Any:
    """The transform at `lines.position`. The last pass is this expression, and each one before it is a Func.

    Before a pass, the line holds finished transforms of `done` points each. Butterfly j merges element j % done of
    `radix` of them, and its k-th result is element k * done + j % done of a transform that is `radix` times as long.
    """
    radices, done = _radices(length), 1
    for number, radix in enumerate(radices[:-1]):
        # Whole columns seldom fit shared memory. But the first two passes mix only points that are `groups` apart, and
        # where that remainder is an axis of both, they can share a kernel a group at a time.
        groups, is_column = length // math.prod(radices[:2]), lines.axis < len(lines.shape) - 1
        inner = (groups, done)[number] if is_column and number < 2 < len(radices) else None
        read = _pass(read, lines, f"{suffix}_pass{number}", length, radix, done, sign, inner)
        done *= radix
    position = lines.position
    return pu.mux(position // done, _merged(read, position % done, radices[-1], done, length, sign))


def _merged(read: Reader, j: Any, radix: int, done: int, length: int, sign: int) -> list[Any]:
    points = [read(j + row * (length // radix)) for row in range(radix)]
    if done > 1:
        points[1:] = [point * factor for point, factor in zip(points[1:], _twiddles(j % done, radix, done, sign))]
    # A lone butterfly waits for memory, so it can afford to round its products as NumPy does, on every device.
    return butterfly(points, sign, strict_product) if radix == length else butterfly(points, sign)


def _pass(
    read: Reader, lines: _Lines, suffix: str, length: int, radix: int, done: int, sign: int, inner: int | None
) -> Reader:
    """Defines a pass, and returns a reader of its results in order.

    It keeps them by k and j, which lets neighbouring threads write neighbours. With `inner`, j is two axes, of which
    the second is that long.
    """
    (k, j, high), butterflies = pu.vars("k j high"), length // radix
    if inner is None:
        stage = lines.func(suffix, radix, butterflies)
        stage[lines.key(k, j)] = pu.mux(k, _merged(read, j, radix, done, length, sign))
    else:
        stage = lines.func(suffix, radix, butterflies // inner, inner)
        stage[lines.key(k, high, j)] = pu.mux(k, _merged(read, high * inner + j, radix, done, length, sign))

    def in_order(i: Any) -> Any:
        at = i // (done * radix) * done + i % done
        return stage[lines.key(i // done % radix, *((at,) if inner is None else (at // inner, at % inner)))]

    return in_order


def _twiddles(column: Any, radix: int, done: int, sign: int) -> list[Any]:
    """exp(sign * 2πi * row * column / (radix * done)) for each row from 1, from tables that are computed in f64."""

    def looked_up(rows: range, columns: range, at: Any) -> list[Any]:
        turns = np.outer(rows, columns) / (radix * done)
        table = pu.constant(np.exp(sign * 2j * np.pi * turns), pu.c64, name="twiddles")
        return [table[row, at] for row in range(len(rows))]

    def of_rows(rows: range) -> list[Any]:
        if done <= _LONGEST_TABLE:
            return looked_up(rows, range(done), column)
        step = 1 << done.bit_length() // 2
        coarse = looked_up(rows, range(0, done, step), column // step)
        return list(map(mul, coarse, looked_up(rows, range(step), column % step)))

    if radix <= _LARGEST_RADIX:
        return of_rows(range(1, radix))
    # Drivers load all of a large butterfly's factors at once, and would run out of registers. So most are products.
    factors = of_rows(range(1, _FINE_ROWS))
    fine = factors.copy()
    for coarse in of_rows(range(_FINE_ROWS, radix, _FINE_ROWS)):
        factors += [coarse, *(coarse * each for each in fine)]
    return factors[: radix - 1]


def _radices(length: int) -> list[int]:
    """The fewest radices whose product is `length`, as even as they can be, and the largest first."""

    def plans(rest: int, passes: int, largest: int) -> list[list[int]]:
        if passes == 1 or rest > largest**passes:
            return [[rest]] if rest <= largest else []
        divisors = [radix for radix in range(2, largest + 1) if rest % radix == 0]
        return [[radix, *later] for radix in divisors for later in plans(rest // radix, passes - 1, radix)]

    found = (plans(length, passes, _LARGEST_OF_TWO if passes == 2 else _LARGEST_RADIX) for passes in count(1))
    return min(next(filter(None, found)), key=sum)


def _bluestein(read: Reader, length: int, sign: int, lines: _Lines) -> Any:
    """Since jk = (j² + k² - (k - j)²) / 2, the transform is a convolution between two products with a chirp."""
    padded, position = _next_fast_length(2 * length - 1), lines.position
    # The squares are reduced as integers, so that the angles stay accurate at any length.
    chirp = np.exp(sign * 1j * np.pi / length * (np.arange(length, dtype=np.int64) ** 2 % (2 * length)))
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    weights = pu.constant(chirp, pu.c64, name="chirp")
    response = pu.constant(np.fft.fft(kernel) / padded, pu.c64, name="chirp_spectrum")

    def weighted(i: Any) -> Any:
        inside = pu.minimum(i, length - 1)
        return pu.select(i < length, read(inside) * weights[inside], 0)

    filtered = lines.func("_filtered", padded)
    filtered[lines.key(position)] = _stockham(weighted, padded, -1, lines, "_forward") * response[position]
    return _stockham(lambda i: filtered[lines.key(i)], padded, 1, lines, "_back") * weights[position]


def _next_fast_length(least: int) -> int:
    """The smallest product of 2, 3 and 5 that is at least `least`."""
    exponents = range(least.bit_length())
    odd_parts: list[int] = [3**a * 5**b for a in exponents for b in exponents]
    return min(odd << (math.ceil(least / odd) - 1).bit_length() for odd in odd_parts)
