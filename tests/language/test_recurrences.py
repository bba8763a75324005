"""Recurrences whose steps are shared between threads, or taken in runs, against loops in NumPy."""

import warnings
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

y, x, yo, yi, rounds, sharer, run = pu.vars("y x yo yi rounds sharer run")
rng = np.random.default_rng(0)


class NumPy:
    """The few functions that the steps below use, so that one text serves as the pipeline and as its reference."""

    select, maximum = staticmethod(np.where), staticmethod(np.maximum)


# Each gives a point's new value from the language, the earlier points, its own value and its input.
STEPS = {
    "running sum": (1, lambda m, past, own, a: past(1) + a),
    "running maximum": (1, lambda m, past, own, a: m.maximum(own, past(1))),
    "varying gain": (1, lambda m, past, own, a: own - a * past(1) + past(1)),
    "segmented sum": (1, lambda m, past, own, a: m.select(a == 3, own, past(1) + own)),
    "second order": (2, lambda m, past, own, a: 3 * past(1) - a * past(2) + own),
    "only the third last": (3, lambda m, past, own, a: m.select(a == 3, 1, past(3) * 5) + a),
}
NOT_LINEAR = 2, lambda m, past, own, a: (past(1) * past(2) + a) % 101


def recurrence(order, step, dtype=pu.i32, backwards=False, down=False):
    a = pu.Input("a", dtype, ("H", "W"))
    f, length = pu.Func("f", a.shape), a.shape[0 if down else 1]
    r = pu.RVar("r", length - order, start=order)

    def at(n):
        position = length - 1 - n if backwards else n
        return (position, x) if down else (y, position)

    f[y, x] = a[y, x] + 1
    f[at(r)] = step(pu, lambda distance: f[at(r - distance)], f[at(r)], a[at(r)])
    return f, r


def in_numpy(order, step, data, backwards=False, down=False):
    result = data + 1
    f, a = ((each if down else each.T)[:: -1 if backwards else 1] for each in (result, data))
    for r in range(order, len(f)):
        f[r] = step(NumPy, lambda distance, r=r: f[r - distance], f[r], a[r])
    return result


def shared_by(f, r, threads, length, lines=2, lines_last=False):
    s = pu.Schedule()
    stage = s[f].update(0).split(r, rounds, run, length).split(rounds, rounds, sharer, threads).unroll(run)
    stage.split(y, yo, yi, lines).gpu_blocks(yo).gpu_threads(*((sharer, yi) if lines_last else (yi, sharer)))
    return s


def on_a_gpu(outputs, device, **estimates):
    target = replace(device.target, is_cpu=False, family="nvidia")
    schedule = pu.autoschedule(outputs, target=target, estimates=estimates)
    return pu.compile(outputs, schedule=schedule, device=device), str(schedule)


@pytest.mark.parametrize("name", STEPS)
def test_threads_share_a_line(check, integers, name):
    (f, r), data = recurrence(*STEPS[name]), integers(5, 211)
    check(f, shared_by(f, r, 16, 3), in_numpy(*STEPS[name], data), data)


@pytest.mark.parametrize(
    ("threads", "length", "lines", "lines_last"), [(6, 1, 1, False), (20, 2, 3, True), (1, 8, 4, True)]
)
def test_any_shape_of_workgroup_and_any_length(device, integers, threads, length, lines, lines_last):
    f, r = recurrence(*STEPS["second order"], backwards=True)
    compiled = pu.compile(f, schedule=shared_by(f, r, threads, length, lines, lines_last), device=device, checked=True)
    for width in (2, 3, 42, 131):
        data = integers(7, width)
        np.testing.assert_array_equal(compiled(data), in_numpy(*STEPS["second order"], data, backwards=True))


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("steps", [STEPS["varying gain"], NOT_LINEAR], ids=["linear", "not linear"])
def test_without_a_schedule(device, integers, steps, down):
    data, (f, _) = integers(300, 333), recurrence(*steps, down=down)
    compiled, schedule = on_a_gpu(f, device, H=300, W=333)
    np.testing.assert_array_equal(compiled(data), in_numpy(*steps, data, down=down))
    assert "unroll(run)" in schedule and ("sharer" in schedule) == (steps is not NOT_LINEAR)


def test_a_clamped_read_a_condition_and_a_tuple(check, integers):
    a, r = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("r", "W")
    f = pu.Func("f", a.shape)
    f[y, x] = a[y, x], 7
    p, q = f[y, pu.maximum(r - 1, 0)]
    f[y, r] = pu.when(a[y, r] != 4, (q - p + a[y, r], 2 * p + q))
    out = pu.Func("out", a.shape)
    out[y, x] = f[y, x][0] + 3 * f[y, x][1]
    data = integers(3, 150)
    first, second = data.copy(), np.full_like(data, 7)
    for n in range(150):
        p, q = first[:, max(n - 1, 0)].copy(), second[:, max(n - 1, 0)].copy()
        first[:, n], second[:, n] = np.where(
            data[:, n] != 4, (q - p + data[:, n], 2 * p + q), (first[:, n], second[:, n])
        )
    check(out, shared_by(f, r, 16, 4), first + 3 * second, data)


def test_steps_that_all_write_one_point(device, integers):
    a, r = pu.Input("a", pu.u32, ("H", "W")), pu.RVar("r", "W")
    hashed, out = pu.Func("hashed"), pu.Func("out", a.shape[:1])
    hashed[y] = pu.cast(pu.u32, y)
    hashed[y] = hashed[y] * 31 + a[y, r]
    out[y] = hashed[y] ^ 5
    data, expected = integers(3, 5001, dtype=np.uint32), np.arange(3, dtype=np.uint32)
    for column in data.T:
        expected = expected * 31 + column
    compiled, schedule = on_a_gpu(out, device, H=3, W=5001)
    np.testing.assert_array_equal(compiled(data), expected ^ 5)
    assert "sharer" in schedule


@pytest.mark.parametrize(
    "steps",
    [
        (1, lambda m, past, own, a: (0.999 * past(1) + a) / 1.0001),
        (3, lambda m, past, own, a: 2.8125 * past(1) - 2.63671875 * past(2) + 0.823974609375 * past(3) + a),
    ],
    ids=["slow decay", "a triple pole"],
)
def test_a_float_filter_is_about_as_accurate_as_in_one_thread(device, steps):
    data, (f, _) = rng.random((2, 6000), np.float32), recurrence(*steps, pu.f32)
    with warnings.catch_warnings(action="error"):
        compiled, schedule = on_a_gpu(f, device, H=2, W=1 << 22)
    exact = in_numpy(*steps, data.astype(np.float64))
    assert "sharer" in schedule
    assert np.abs(compiled(data) - exact).max() < 4 * np.abs(in_numpy(*steps, data) - exact).max()


def test_a_restart_drops_a_nan_and_an_overflowing_gain_spares_a_zero(device):
    data = np.zeros((2, 400), np.float32)
    data[0, 5], data[0, 200], data[1, 380] = np.nan, 3, 1
    steps = 1, lambda m, past, own, a: m.select(a == 3, 0, 4 * past(1)) + m.select(a == 3, 0, a)
    data[1, 0] = -1  # Its first point is then 0.
    f, r = recurrence(*steps, pu.f32)
    found = pu.compile(f, schedule=shared_by(f, r, 32, 8), device=device)(data)
    np.testing.assert_array_equal(found, in_numpy(*steps, data))
    assert np.isnan(found[0, 199]) and found[0, -1] == 0 and found[1, -1] == 4.0**19


def test_what_threads_cannot_share_is_refused():
    f, r = recurrence(*NOT_LINEAR)
    with pytest.raises(pu.ScheduleError, match="they would race"):
        pu.build(f, schedule=shared_by(f, r, 16, 4))
    f, r = recurrence(*STEPS["running sum"])
    with pytest.raises(pu.ScheduleError, match="each would take over 64 in a row"):
        pu.build(f, schedule=shared_by(f, r, 16, 100))
    s = pu.Schedule()
    s[f].update(0).gpu_blocks(y, r)
    with pytest.raises(pu.ScheduleError, match=r"(?s)they would race.*gpu_threads\(r\)"):
        pu.build(f, schedule=s)
