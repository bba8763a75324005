"""Scatters whose steps collide run in parallel, and give what a serial loop would."""

import math
import operator
import warnings

import numpy as np
import pumice as pu
import pytest

y, x, u, v = pu.vars("y x u v")
STEPS, POINTS = 3000, 700


def scatter(dtype, combine, initial=None):
    """`combine` gets the old value and the term. Steps whose index is negative are skipped."""
    start, terms = pu.Input("start", dtype, ("P",)), pu.Input("terms", dtype, ("N",))
    at, r = pu.Input("at", pu.i32, ("N",)), pu.RVar("r", "N")
    f = pu.Func("f", ("P",))
    f[x] = start[x]
    f[at[r]] = pu.when((at[r] >= 0) & (at[r] < start.shape[0]), combine(f[at[r]], terms[r]))
    s = pu.Schedule()
    s[f].update(0).deterministic().gpu_tile(r, u, v, 64)
    return f, pu.Schedule.from_text(str(s), f)


def random(dtype, count, seed):
    rng = np.random.default_rng(seed)
    if dtype.is_float:
        return (rng.normal(size=count) * 10.0 ** rng.integers(-2, 3, count)).astype(dtype.numpy)
    return rng.integers(dtype.min, dtype.max, count, dtype.numpy, endpoint=True)


def places(count=STEPS):
    return np.random.default_rng(2).integers(-20, POINTS - 20, count, np.int32)


@pytest.mark.parametrize("dtype", [pu.f32, pu.u8])
def test_the_later_assignment_wins(check, dtype):
    start, terms, at = random(dtype, POINTS, 0), random(dtype, STEPS, 1), places()
    expected = start.copy()
    for index, term in zip(at[at >= 0], terms[at >= 0]):
        expected[index] = term
    f, s = scatter(dtype, lambda old, new: new)
    check(f, s, expected, start, terms, at)
    check(f, s, start, start, terms[:0], at[:0])


@pytest.mark.parametrize(
    ("dtype", "combine", "ufunc"),
    [
        (pu.f32, pu.maximum, np.maximum), (pu.f16, pu.minimum, np.minimum), (pu.f64, pu.minimum, np.minimum),
        (pu.i64, pu.maximum, np.maximum), (pu.u64, pu.minimum, np.minimum), (pu.i64, operator.add, np.add),
        (pu.i8, pu.minimum, np.minimum), (pu.u8, operator.add, np.add), (pu.i16, operator.mul, np.multiply),
        (pu.bool_, operator.and_, np.logical_and), (pu.u16, operator.and_, np.bitwise_and),
    ],
)  # fmt: skip
def test_exact_reductions_of_every_type(device, dtype, combine, ufunc):
    start, terms, at = random(dtype, POINTS, 0), random(dtype, STEPS, 1), places()
    if dtype.is_float:
        terms[:60] = [np.nan, np.inf, -np.inf] * 20
    elif dtype.bits == 64:
        terms[::2] >>= 33  # Their high words tie.
    expected = start.copy()
    with np.errstate(invalid="ignore"):
        ufunc.at(expected, at[at >= 0], terms[at >= 0])
    f, s = scatter(dtype, combine)
    np.testing.assert_array_equal(pu.compile(f, schedule=s, device=device, checked=True)(start, terms, at), expected)


@pytest.mark.parametrize(("dtype", "bits", "exponents"), [(pu.f32, 31, (-30, 0, 30)), (pu.f64, 62, (-290, 0, 290))])
def test_float_sums_keep_their_bound_in_any_order(each_device, dtype, bits, exponents):
    if dtype is pu.f64 and "float64" not in each_device.target.features:
        dtype, bits, exponents = pu.f16, 31, (0,)
    f, s = scatter(dtype, operator.add)
    run, at, zeros = pu.compile(f, schedule=s, device=each_device), places(), np.zeros(POINTS, dtype.numpy)
    for exponent in exponents:
        terms = random(dtype, STEPS, 1) * dtype.numpy.type(10.0**exponent)
        found = run(zeros, terms, at)
        np.testing.assert_array_equal(run(zeros, terms[::-1].copy(), at[::-1].copy()), found)
        for point, total in enumerate(found.tolist()):
            own = terms[at == point].tolist()
            rounding = float(np.spacing(dtype.numpy.type(abs(total))))
            assert abs(total - math.fsum(own)) <= len(own) * 2.0**-bits * max(map(abs, own), default=0) + rounding


@pytest.mark.parametrize("dtype", [pu.f32, pu.f64])
def test_float_sums_keep_infinities_and_nan(device, dtype):
    inf, nan, most = np.inf, np.nan, float(np.finfo(dtype.numpy).max)
    rows = [(inf, 1, inf), (-inf, -1, 5), (inf, -inf, 1), (nan, inf, 1), (most, most, 1), (3, -3, 0), (-0.0, -2, 1)]
    terms, at = np.array(rows, dtype.numpy).ravel(), np.arange(21, dtype=np.int32) // 3
    f, s = scatter(dtype, operator.add)
    found = pu.compile(f, schedule=s, device=device)(np.array([1] * 7 + [-0.0], dtype.numpy), terms, at)
    np.testing.assert_array_equal(found, [inf, -inf, nan, nan, inf, 1, 0, 0])
    assert np.signbit(found[-1])


@pytest.mark.parametrize("beats", [operator.lt, operator.ge])
def test_a_depth_buffer(device, beats):
    depth, at, r = pu.Input("depth", pu.f32, (STEPS,)), pu.Input("at", pu.u8, (STEPS,)), pu.RVar("r", STEPS)
    nearest = pu.Func("nearest", (256,))
    nearest[x] = -1, 0.0
    nearest[at[r]] = pu.when(beats(depth[r], nearest[at[r]][1]), (r * r, depth[r]))
    depths = np.random.default_rng(0).choice(np.float32([np.nan, -1, -0.0, 0, 0.5, *[np.nan] * 9]), STEPS)
    pixels, expected = random(pu.u8, STEPS, 1), [(-1, 0.0)] * 256
    for step, (pixel, z) in enumerate(zip(pixels, depths)):
        if beats(z, expected[pixel][1]):
            expected[pixel] = step * step, z
    compiled = pu.compile(nearest, device=device)
    assert "deterministic" in str(compiled.schedule)
    np.testing.assert_array_equal(np.stack(compiled(depths, pixels), 1), expected)


def test_rows_are_assigned_in_place_with_one_winner_each(device):
    table, rows = pu.Input("table", pu.i32, (256, 6)), pu.Input("rows", pu.i32, (20, 30, 6))
    at, j, k = pu.Input("at", pu.u8, (20, 30)), pu.RVar("j", 19, start=1), pu.RVar("k", 30)
    f = pu.Func("f", updates=table)
    f[at[j, k], x] = rows[j, k, x] + table[0, x]
    s = pu.Schedule()
    s[f].update(0).deterministic().reorder(k, j, x).gpu_blocks(k, j).gpu_threads(x)
    rng = np.random.default_rng(0)
    old, new = rng.integers(0, 99, (256, 6), np.int32), rng.integers(0, 99, (20, 30, 6), np.int32)
    indices, expected = rng.integers(0, 256, (20, 30), np.uint8), old.copy()
    for index, row in zip(indices[1:].ravel(), new[1:].reshape(-1, 6)):
        expected[index] = row + old[0]
    pu.compile(f, schedule=s, device=device, checked=True)(old, new, indices)
    np.testing.assert_array_equal(old, expected)


@pytest.mark.parametrize("target", ["nvidia-hopper", "portable"])
@pytest.mark.parametrize("combine", [lambda old, new: new, operator.add, pu.maximum])
def test_an_unscheduled_scatter_is_parallel(combine, target):
    with warnings.catch_warnings(action="error"):
        explanation = pu.explain(scatter(pu.f32, combine)[0], target=target, estimates={"N": 1 << 20, "P": 1 << 20})
    assert "atomically" in str(explanation)


def test_a_recurrence_is_refused_or_warned_of():
    f, s = scatter(pu.f32, lambda old, new: old / 2 + new)
    with pytest.raises(pu.ScheduleError, match="isn't known to be associative"):
        pu.build(f, schedule=s)
    with pytest.warns(UserWarning, match="one thread takes all 500,000 steps of f.update.0.*what earlier ones left"):
        pu.build(f, estimates={"N": 500_000})
    with warnings.catch_warnings(action="error"):
        pu.build(f, estimates={"N": 500})


def test_billions_of_steps_in_each_thread_are_warned_of():
    j, k, f = pu.RVar("j", 50_000), pu.RVar("k", 50_000), pu.Func("f", (64,))
    f[x] = x
    f[x] = f[x] * 3 + j * k
    with pytest.warns(UserWarning, match="each thread takes 2,500,000,000 steps"):
        pu.build(f, schedule=pu.Schedule())


@pytest.mark.parametrize("dtype", [pu.i32, pu.i64])
def test_a_threads_atomics_that_meet_are_combined(check, dtype):
    at, r, f = pu.Input("at", pu.i32, ("N",)), pu.RVar("r", "N"), pu.Func("f", (6,), dtype)
    f[x] = 0
    f[at[r] % 6] += pu.when(r % 5 > 0, pu.cast(dtype, r) * -(dtype.max // 1000))
    s = pu.Schedule()
    s[f].update(0).atomic().split(r, r, x, 12).gpu_tile(r, u, v, 8).unroll(x)
    places, expected = np.random.default_rng(0).integers(0, 6, 301, np.int32), np.zeros(6, dtype.numpy)
    steps = np.arange(301, dtype=dtype.numpy)
    np.add.at(expected, places, (steps % 5 > 0) * steps * -(dtype.max // 1000))
    check(f, s, expected, places)
