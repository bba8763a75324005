"""Chains of views, strides and pyramids over arrays of up to millions of elements, checked against NumPy itself.

The interpreter can't judge these, since it shares the front end with the compiler. Each input holds its own positions,
so any element that comes from the wrong place shows.
"""

import dataclasses
import math
import random

import numpy as np
import pumice as pu
import pytest
from fuzz.long_run import case_count, run_seed

SIDES = (1, 2, 3, 3, 4, 5, 7, 8, 12, 16, 31, 64, 96, 197, 224, 224, 384, 1000, 1024, 1080, 1920, 50176, 65537)
VARS = pu.vars("a b c d e f g h")
TARGETS = ("own", "own", "portable", "gpu-like")


class Chain:
    """A Func, and the array that it must equal. Each step changes both."""

    def __init__(self, seed, most_elements):
        self.random, self.most, self.log = random.Random(seed), most_elements, []
        shape = self.draw_shape()
        self.given = self.array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        self.is_dynamic = self.random.random() < 0.25
        self.source = pu.Input(
            "source", pu.i32, [f"N{n}" if self.is_dynamic and n < 2 else side for n, side in enumerate(shape)]
        )
        self.func, self.shape = self.source, list(self.source.shape)
        steps = [self.reshape] * 4 + [self.transpose] * 4 + [self.transpose_flat] * 3 + [self.slice] * 2
        steps += [self.flip, self.roll, self.repeat, self.pad, self.downsample, self.upsample, self.windows]
        for _ in range(self.random.randint(2, 9)):
            self.random.choice(steps)()

    def draw_shape(self):
        while True:
            shape = [self.random.choice(SIDES) for _ in range(self.random.randint(1, 4))]
            if self.most // 64 <= math.prod(shape) <= self.most:
                return shape

    def define(self, name, array, shape, value):
        """Half the Funcs have no shape, so that bounds inference must find it."""
        self.log.append(f"{name} -> {array.shape}")
        index = VARS[: array.ndim]
        func = pu.Func(name, shape if self.random.random() < 0.5 else None)
        func[index] = value(*index)
        self.func, self.array, self.shape = func, array, list(shape)

    def along_an_axis(self, name, change, length, value):
        """`value(read, i, n)` gives element i of a line whose n elements `read` gives."""
        axis, old = self.random.randrange(self.array.ndim), self.func
        array, side = change(self.array, axis), self.shape[axis]
        if 0 < array.size <= 2 * self.most:
            shape = [*self.shape[:axis], length(side), *self.shape[axis + 1 :]]

            def element(*index):
                return value(lambda at: old[(*index[:axis], at, *index[axis + 1 :])], index[axis], side)

            self.define(f"{name}{axis}", array, shape, element)

    def factors(self, count):
        """The sides of a random shape of the same size. A size that varies stays in one piece."""
        sides, values = [1] * count, [1] * count
        for side, value in zip(self.shape, self.array.shape):
            for factor in _primes(side) if isinstance(side, int) else [side]:
                axis = self.random.randrange(count)
                sides[axis] = factor if isinstance(sides[axis], int) and sides[axis] == 1 else sides[axis] * factor
                values[axis] *= factor if isinstance(side, int) else value
        return sides, values

    def reshape(self, rank=None):
        old, old_shape, (shape, values) = self.func, self.shape, self.factors(rank or self.random.randint(1, 4))

        def element(*index):
            flat, digits = 0, []
            for at, side in zip(index, shape):
                flat = flat * side + at
            for side in old_shape[:0:-1]:
                flat, digits = flat // side, [flat % side, *digits]
            return old[(flat, *digits)]

        self.define("reshape", self.array.reshape(values), shape, element)

    def transpose(self):
        old, order = self.func, self.random.sample(range(self.array.ndim), self.array.ndim)
        shape = [self.shape[axis] for axis in order]
        self.define(
            "transpose", self.array.transpose(order), shape,
            lambda *index: old[tuple(index[order.index(axis)] for axis in range(len(order)))],
        )  # fmt: skip

    def transpose_flat(self):
        (rows, columns), values = self.factors(2)
        self.reshape(1)
        old = self.func
        array = self.array.reshape(values).T.ravel()
        self.define("transpose_flat", array, self.shape, lambda at: old[at % rows * columns + at // rows])

    def slice(self):
        start, step = self.random.choice([0, 0, 1, 5]), self.random.choice([1, 2, 3, 7])
        self.along_an_axis(
            "slice", lambda a, axis: a.take(np.arange(start, a.shape[axis], step), axis),
            lambda n: (n - start + step - 1) // step, lambda read, i, n: read(start + step * i),
        )  # fmt: skip

    def flip(self):
        self.along_an_axis("flip", np.flip, lambda n: n, lambda read, i, n: read(n - 1 - i))

    def roll(self):
        shift = self.random.choice([1, -3, 1000, 2**30])
        self.along_an_axis(
            "roll", lambda a, axis: np.roll(a, shift, axis), lambda n: n, lambda read, i, n: read((i - shift) % n)
        )

    def repeat(self):
        self.along_an_axis(
            "repeat", lambda a, axis: np.concatenate([a, a], axis), lambda n: 2 * n,
            lambda read, i, n: pu.select(i < n, read(i), read(i - n)),
        )  # fmt: skip

    def pad(self):
        def padded(a, axis):
            return np.pad(a, [(2, 1) if each == axis else (0, 0) for each in range(a.ndim)], constant_values=-1)

        self.along_an_axis(
            "pad", padded, lambda n: n + 3, lambda read, i, n: pu.select((i >= 2) & (i < n + 2), read(i - 2), -1)
        )

    def downsample(self):
        def halved(a, axis):
            even = np.arange(0, a.shape[axis], 2)
            return 3 * a.take(even, axis) + a.take(even + 1, axis, mode="clip")

        self.along_an_axis(
            "downsample", halved, lambda n: (n + 1) // 2,
            lambda read, i, n: 3 * read(2 * i) + read(pu.minimum(2 * i + 1, n - 1)),
        )  # fmt: skip

    def upsample(self):
        def doubled(a, axis):
            at = np.arange(2 * a.shape[axis])
            return 3 * a.take(at // 2, axis) + a.take(at // 2 - 1 + 2 * (at % 2), axis, mode="clip")

        self.along_an_axis(
            "upsample", doubled, lambda n: 2 * n,
            lambda read, i, n: 3 * read(i // 2) + read(pu.clamp(i // 2 - 1 + 2 * (i % 2), 0, n - 1)),
        )  # fmt: skip

    def windows(self):
        """Overlapping windows of 3 with a stride of 2, laid end to end, as im2col makes them."""

        def unfolded(a, axis):
            starts = 2 * np.arange((a.shape[axis] - 1) // 2)
            return a.take((starts[:, None] + np.arange(3)).ravel(), axis)

        self.along_an_axis("windows", unfolded, lambda n: (n - 1) // 2 * 3, lambda read, i, n: read(i // 3 * 2 + i % 3))

    def pipeline(self):
        result, index = pu.Func("result", self.shape), VARS[: self.array.ndim]
        result[index] = self.func[index]
        return pu.Pipeline("chain", [self.source], result)


def _primes(number):
    found, factor = [], 2
    while number > 1:
        if number % factor:
            factor = factor + 1 if factor * factor < number else number
        else:
            found.append(factor)
            number //= factor
    return found


def check(seed, most_elements, device):
    chain = Chain(seed, most_elements)
    target = {
        "own": device.target,
        "portable": pu.Target.portable(),
        "gpu-like": dataclasses.replace(device.target, is_cpu=False, family="nvidia", compute_units=132),
    }[chain.random.choice(TARGETS)]
    program = pu.build(chain.pipeline(), target=target, checked=chain.random.random() < 0.3)
    found = pu.Executable(program, device)(chain.given)
    assert found.shape == chain.array.shape and np.array_equal(found, chain.array), (seed, chain.given.shape, chain.log)


def test_seeded_chains(device):
    for seed in range(25):
        check(seed, 1 << 21, device)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(16))
def test_long_run(device, part):
    prefix = run_seed()
    for number in range(part, case_count(2000), 16):
        check(f"{prefix}/{number}", 1 << 22, device)
