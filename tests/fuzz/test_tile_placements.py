"""A tensorized product, wherever it is computed and stored, gives the interpreter's result or a ScheduleError.

The data are small whole numbers, so every order of summation gives the same bits.
"""

from random import Random

import numpy as np
import pumice as pu
import pytest

CASES_PER_SHARD = 25
n, i, j, io, jo, ko, ii, ji, ki, tile_row, tile_column = pu.vars("n i j io jo ko ii ji ki tile_row tile_column")


class Case:
    """`out` uses `product`, which is `left` times a matrix, with other updates perhaps before or after."""

    def __init__(self, seed):
        self._random = Random(seed)
        draw = self._draw = self._random.choice
        self.dtype = draw([pu.f16, pu.f16, pu.i8, pu.f32])
        batch, rows, columns, depth = map(draw, ([1, 2, 3], [1, 5, 8, 11], [1, 4, 8, 13], [1, 7, 8, 20]))
        a = pu.Input("a", self.dtype, (batch, rows, draw([depth, "K"])))
        b = pu.Input("b", self.dtype, (a.shape[2], columns))
        shapes, data = ((batch, rows, depth), (depth, columns)), np.random.default_rng(seed)
        self.arrays = [data.integers(-3, 4, shape).astype(self.dtype.numpy) for shape in shapes]

        self.k, self.column = pu.RVar("k", a.shape[2]), pu.RVar("column", columns)
        self.left, self.product, self.top = map(pu.Func, ("left", "product", "top"))
        self.out = pu.Func("out", (batch, rows, columns))
        self.left[n, i, j] = a[n, i, j]
        self.form = draw(["sum", "biased", "scaled before", "scaled after", "predicated"])
        self._define_product(b)
        self.use = draw(["pointwise", "mirrored", "row maximum", "coordinate"])
        self._define_output(columns)

    def _define_product(self, b):
        product, k, wide = self.product, self.k, pu.i32 if self.dtype is pu.i8 else pu.f32
        term = pu.cast(wide, self.left[n, i, k]) * pu.cast(wide, b[k, j])
        if self.form == "sum":
            product[n, i, j] = pu.sum(term, k)
            return
        product[n, i, j] = pu.cast(wide, b[0, j])
        if self.form == "scaled before":
            product[n, i, j] *= 2
        product[n, i, j] += pu.when(k % 3 != 1, term) if self.form == "predicated" else term
        if self.form == "scaled after":
            product[n, i, j] *= 2

    def _define_output(self, columns):
        self.top[n, i] = pu.max_over(self.product[n, i, self.column], self.column)
        others = {
            "pointwise": 1,
            "mirrored": self.product[n, i, columns - 1 - j],
            "row maximum": -self.top[n, i],
            "coordinate": j,
        }
        self.out[n, i, j] = self.product[n, i, j] + others[self.use]

    def _chance(self, probability):
        return self._random.random() < probability

    def schedule(self):
        draw, s = self._draw, pu.Schedule()
        tile = draw([4, 8]), draw([4, 8, 16])
        site = self._map_output(
            s[self.out].tile((i, j), (io, jo), (ii, ji), tile, tail=draw(["guard"] * 2 + ["shift"]))
        )
        self._place_product(s[self.product].compute_at(self.out, site), tile)
        if self.use == "row maximum":
            s[self.top].compute_at(self.out, site)
            if self._chance(0.6):
                s[self.top].store_in("register").update(0).gpu_matrix(i, self.column)
        if self._chance(0.3):
            s[self.left].compute_at(*draw([(self.out, site), (self.product, tile_row), (self.product, ko)]))
            if self._chance(0.4):
                s[self.left].store_in("register").gpu_matrix(i, j)
        return s

    def _map_output(self, out):
        """Returns one of its loops, at which to compute the product."""
        apply, sites = self._draw(
            [
                (lambda: out.gpu_blocks(n, io, jo).gpu_threads(ii, ji), [jo, jo, ii, ji]),
                (lambda: out.gpu_blocks(n, io, jo).gpu_matrix(ii, ji), [jo]),
                (lambda: out.gpu_blocks(n).gpu_threads(ii, ji), [n, io, jo, ii]),
                (lambda: out.gpu_blocks(n, io).gpu_matrix(ii, ji), [io, jo]),
                (lambda: out.unroll(jo), [n, jo, io]),
                (lambda: out.gpu_blocks(n, io, jo).gpu_subgroups(ii).gpu_lanes(ji), [jo, ii]),
                (lambda: out.gpu_threads(n, ii), [n, io, ii]),
            ]
        )
        apply()
        return self._draw(sites)

    def _place_product(self, product, tile):
        draw, (rows, columns), summing = self._draw, tile, int(self.form == "scaled before")
        if space := draw([None, None, "register", "register", "shared", "buffer"]):
            product.store_in(space)
        if space == "register" and self.form.startswith("scaled") and self._chance(0.7):
            product.update(1 - summing).gpu_matrix(i, j)
        sides = draw([rows, rows, 3]), draw([columns, columns, 8]), draw([4, 8])
        update = product.update(summing).tile((i, j, self.k), (tile_row, tile_column, ko), (ii, ji, ki), sides)
        update.tensorize(ii, ji, ki, self.dtype is not pu.f32, draw([None, (1, 1), (2, 1), (1, 2), (1, 1, 2)]))
        if self._chance(0.3):
            product.pipeline(draw([1, 2]))
        if self._chance(0.15) and self.form != "scaled after":
            update.atomic()


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(8))
def test_random_placements(device, shard):
    legal = 0
    for seed in range(shard * CASES_PER_SHARD, (shard + 1) * CASES_PER_SHARD):
        case = Case(seed)
        try:
            schedule = case.schedule()
            compiled = pu.compile(case.out, schedule=schedule, device=device, checked=True)
        except pu.ScheduleError:
            continue
        expected = pu.interpret(case.out, *case.arrays)
        np.testing.assert_array_equal(compiled(*case.arrays), expected, f"seed {seed}\n{schedule}")
        legal += 1
    assert legal >= CASES_PER_SHARD // 5
