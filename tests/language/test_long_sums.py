"""However many terms a schedule gives one thread, an f32 sum keeps its accuracy."""

import numpy as np
import pumice as pu
import pytest

y, x, yo, xo, yi, xi, ko, ki = pu.vars("y x yo xo yi xi ko ki")


def test_a_wrong_estimate_does_not_change_a_sum(device):
    a, total = pu.Input("a", pu.f32, ("N",)), pu.Func("total")
    k = pu.RVar("k", a.shape[0])
    total[()] = pu.sum(a[k], k)
    compiled = pu.compile(total, device=device, estimates={"N": 8})
    for count in (0, 8, 8193, 30_000_000):
        assert compiled(np.ones(count, np.float32)) == count


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_long_sum_passes_on_what_is_not_finite(each_device, special):
    a, k, total = pu.Input("a", pu.f32, (20_000,)), pu.RVar("k", 20_000), pu.Func("total")
    total[()] = pu.sum(a[k], k)
    data = np.ones(20_000, np.float32)
    data[77] = special
    np.testing.assert_array_equal(pu.compile(total, schedule=pu.Schedule(), device=each_device)(data), special)


SCHEDULES = {
    "a thread for each row": lambda stage, k: stage,
    "rows inside the steps": lambda stage, k: stage.reorder(k, y),
    "unrolled rows inside the steps": lambda stage, k: stage.reorder(k, y).unroll(y),
    "split steps": lambda stage, k: stage.split(k, ko, ki, 7).unroll(ki),
    "steps over threads": lambda stage, k: stage.split(k, ko, ki, 2).gpu_blocks(y).gpu_threads(ki),
}


@pytest.mark.parametrize("length", [1 << 20, "N"])
@pytest.mark.parametrize("directives", SCHEDULES.values(), ids=SCHEDULES)
def test_row_sums(each_device, directives, length):
    a, rows, s = pu.Input("a", pu.f32, (3, length)), pu.Func("rows", (3,)), pu.Schedule()
    k = pu.RVar("k", a.shape[1])
    rows[y] = 0.0
    rows[y] += a[y, k]
    directives(s[rows].update(0), k)
    data = np.random.default_rng(0).uniform(0.09, 0.11, (3, 1 << 20)).astype(np.float32)
    data[0] = 0.1  # Equal terms make the rounding errors of a chain add up.
    found = pu.compile(rows, schedule=s, device=each_device)(data)
    np.testing.assert_allclose(found, data.sum(1, dtype=np.float64), rtol=2e-5)


@pytest.mark.parametrize("side", [8, 32])
@pytest.mark.parametrize(("dtype", "tolerance"), [(pu.f32, 2e-5), (pu.f16, 2e-4)])
def test_a_tiled_product_of_any_depth(device, dtype, tolerance, side):
    a, b = pu.Input("a", dtype, (side + 3, "K")), pu.Input("b", dtype, ("K", side))
    k, c, s = pu.RVar("k", a.shape[1]), pu.Func("c", (side + 3, side)), pu.Schedule()
    c[y, x] = pu.sum(pu.cast(pu.f32, a[y, k]) * pu.cast(pu.f32, b[k, x]), k)
    update = s[c].update(0).tile((y, x), (yo, xo), (yi, xi), (side, side)).split(k, ko, ki, 8)
    update.reorder(yo, xo, ko, yi, xi, ki).gpu_blocks(yo, xo).tensorize(yi, xi, ki, matrix_units=dtype is pu.f16)
    compiled = pu.compile(c, schedule=s, device=device, checked=side == 8)
    assert len(compiled.program.kernels) == 2  # Short sums have a kernel without the second accumulators.
    rows, columns = (np.random.default_rng(n).uniform(0.1, 1, n).astype(dtype.numpy) for n in (side + 3, side))
    for depth in (0, 40, 8193, (1 << 21) // side):
        found = compiled(np.repeat(rows[:, None], depth, 1), np.repeat(columns[None], depth, 0))
        np.testing.assert_allclose(found, depth * np.outer(rows.astype(np.float64), columns), tolerance)
