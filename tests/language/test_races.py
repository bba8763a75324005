"""Which RVars may run in parallel, the searches that may be regrouped, and 64-bit atomics."""

import itertools

import numpy as np
import pumice as pu
import pytest
from pumice.frontend.pipeline import as_pipeline
from pumice.lower.analysis.bounds_inference import infer_bounds

y, x, u, v = pu.vars("y x u v")


def parallel_rvars(func):
    stage = infer_bounds(as_pipeline(func)).functions[func].stages[-1]
    return " ".join(axis.name for axis in stage.axes if axis.dimension is None and not axis.reduction)


def test_steps_that_read_a_point_that_none_writes_run_on_threads(check, integers):
    a, r = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("r", pu.Size("W") - 1, start=1)
    f = pu.Func("f", a.shape)
    f[y, x] = a[y, x]
    f[y, r] += f[y, 0]
    s = pu.Schedule()
    s[f].update(0).gpu_tile((y, r), (y, r), (u, v), (2, 32))
    data = integers(5, 70)
    check(f, s, data + data[:, :1] * (np.arange(70) > 0), data)


def test_interleaved_writes_run_on_threads(check, integers):
    a = pu.Input("a", pu.i32, (3, "H", "W"))
    ry, rx, rc = pu.RVar("ry", "H"), pu.RVar("rx", "W"), pu.RVar("rc", 3)
    out = pu.Func("out", ("H", 3 * a.shape[2]))
    out[y, x] = 0
    out[ry, 3 * rx + rc] = a[rc, ry, rx]
    s = pu.Schedule()
    s[out].update(0).split(rx, rx, v, 16).gpu_blocks(ry, rx).gpu_threads(v, rc)
    data = integers(3, 5, 21)
    check(out, s, data.transpose(1, 2, 0).reshape(5, 63), data)


def test_an_rvar_that_is_free_of_races_fuses_with_one_that_is_not(check, integers):
    a, i, c, k = pu.Input("a", pu.i32, (9, 2, 5)), pu.RVar("i", 9), pu.RVar("c", 2), pu.RVar("k", 5)
    f = pu.Func("f", (18,))
    f[x] = 1
    f[2 * i + c] += a[i, c, k]
    s = pu.Schedule()
    s[f].update(0).atomic().split(i, i, u, 4).fuse(u, c, v).fuse(v, k, v).gpu_blocks(i).gpu_threads(v)
    data = integers(9, 2, 5)
    check(f, s, data.sum(2).ravel() + 1, data)


W = pu.Size("W", max=1000)
ACCESSES = [  # the point written, the point read, the condition, and the RVars that are free of races
    (lambda i, j, c: ((0, W * i + j), None, True), "i j"),
    (lambda i, j, c: ((0, (W - 1) * i + j), None, True), ""),
    (lambda i, j, c: ((i, 2 * j + c), None, True), "i"),
    (lambda i, j, c: ((i, 3 * j + 7 * c), None, True), "i j c"),
    (lambda i, j, c: ((i + j, i - j + W), None, True), "i j"),
    (lambda i, j, c: ((j // 4, j % 4), None, True), "j"),
    (lambda i, j, c: ((j // 4, j % 2), None, True), ""),
    (lambda i, j, c: ((i, (j + 5) % W), None, True), "i j"),
    (lambda i, j, c: ((i, 2 * j), (i + 1, 2 * j + 1), True), "i j"),
    (lambda i, j, c: ((i, j), (0, j + W), True), "i j"),
    (lambda i, j, c: ((i, j), (0, j + W - 1), True), ""),
    (lambda i, j, c: ((i, j + 1), (i, j), True), "i"),
    (lambda i, j, c: ((i, 4 * j + c + 1), (i, 4 * j + c), True), "i j"),
    (lambda i, j, c: ((i, j), (j, i), i < j), "i j"),
    (lambda i, j, c: ((i, j), (j, i), i < j + 2), ""),
]


@pytest.mark.parametrize(("access", "expected"), ACCESSES)
def test_the_rvars_that_are_free_of_races(access, expected):
    written, read, condition = access(pu.RVar("i", 9), pu.RVar("j", W), pu.RVar("c", 3))
    f = pu.Func("f", (2000, 20000))
    f[y, x] = 0
    f[written] = pu.when(condition, f[read or written] + W)
    assert parallel_rvars(f) == expected


def test_no_random_update_is_called_parallel_if_its_steps_conflict():
    rng, found = np.random.default_rng(0), 0
    for _ in range(120):
        extents, rank = rng.integers(2, 5, 3).tolist(), rng.integers(1, 3)
        weights = rng.choice([-4, -1, 0, 0, 1, 2, 3, 4, 12], (rank, 4))
        changed = weights + rng.choice([0, 0, 0, 1, -1], (rank, 4)) * (rng.random((rank, 1)) < 0.5) * [1, 1, 1, 3]
        divisor, limit = int(rng.choice([1, 1, 1, 2])), int(rng.choice([99, 99, 1]))

        def point(rows, i, j, k, divisor=divisor):
            return tuple((a * i + b * j + c * k + d) // divisor + 200 for a, b, c, d in rows.tolist())

        rvars = [pu.RVar(name, extent) for name, extent in zip("ijk", extents)]
        f = pu.Func("f", (400,) * rank)
        f[(y, x)[:rank]] = 0
        f[point(weights, *rvars)] = pu.when(rvars[0] < rvars[1] + limit, f[point(changed, *rvars)] + sum(rvars))
        steps = [step for step in itertools.product(*map(range, extents)) if step[0] < step[1] + limit]
        touched = {step: (point(weights, *step), point(changed, *step)) for step in steps}
        conflicts = [(a, b) for a in steps for b in steps if touched[a][0] in touched[b]]
        for axis in map("ijk".index, parallel_rvars(f).split()):
            found += 1
            assert all(a[axis] == b[axis] for a, b in conflicts), (weights, changed, extents, divisor, limit)
    assert found > 40


def permutation():
    a, at, r = pu.Input("a", pu.f32, ("N",)), pu.Input("at", pu.i32, ("N",)), pu.RVar("r", "N")
    f = pu.Func("f", ("N",))
    f[x] = 1.0
    f[pu.clamp(at[r], 0, a.shape[0] - 1)] *= a[r]
    return f, r


def test_unique_indices_make_one_plain_kernel(check, integers):
    f, r = permutation()
    s = pu.Schedule()
    s[f].update(0).unique_indices().gpu_tile(r, u, v, 32)
    data, at = integers(100, dtype=np.float32), np.random.default_rng(0).permutation(100).astype(np.int32)
    program = check(f, pu.Schedule.from_text(str(s), f), data[np.argsort(at)], data, at)
    assert len(program.kernels) == 2


def test_unique_indices_refuses_what_is_plainly_false():
    f, r = permutation()
    f[0] += pu.cast(pu.f32, r)
    f[r] = f[0]
    for misuse, problem in [
        (lambda s: s.unique_indices(), "only an update"),
        (lambda s: s.update(0).split(r, u, v, 2).unique_indices(), "already scheduled"),
        (lambda s: s.update(1).unique_indices(), "every step of r writes the same point"),
        (lambda s: s.update(2).unique_indices(), "reads other points"),
    ]:
        misuse((s := pu.Schedule())[f])
        with pytest.raises(pu.ScheduleError, match=problem):
            pu.build(f, schedule=s)


SEARCHES = {  # the initial values, and the next ones from the old ones, the new key, and the RVars
    "minimum": ((99, -1), lambda old, z, j, k: (pu.minimum(old[0], z), pu.select(z < old[0], 13 * j + k, old[1]))),
    "position first": ((-1, -1, 99), lambda old, new, j, k: pu.when(old[2] > new, (k, j, new))),
    "last of equals": ((0, -1), lambda old, new, j, k: pu.select(new >= old[0], (new, 13 * j + k + 5), old)),
    "never beaten": ((-9, 7), lambda old, new, j, k: pu.when(new <= old[0], (new, 13 * j + k))),
    "kept": ((99, 0, 0), lambda old, new, j, k: pu.select(old[0] <= new, old, (new, j, k))),
    "masked, with a payload": (
        (99, 0, 0, 0), lambda old, new, j, k: pu.when((new > 2) & (new < old[0]), (new, j, k, j * k)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("dtype", [pu.i32, pu.f32])
def test_a_hand_written_search_may_be_regrouped(device, integers, name, dtype):
    initial, step = SEARCHES[name]
    a, j, k = pu.Input("a", dtype, (11, 13)), pu.RVar("j", 11), pu.RVar("k", 13)
    key = 2 if name == "position first" else 0
    best = pu.Func("best", dtype=tuple(dtype if n == key else pu.i32 for n in range(len(initial))))
    best[()] = initial
    best[()] = step(best[()], a[j, k], j, k)
    data = integers(11, 13, dtype=dtype.numpy)
    factored, on_threads = pu.Schedule(), pu.Schedule()
    factored[best].update(0).split(k, k, v, 4).rfactor(v, u)
    on_threads[best].update(0).gpu_threads(k)
    expected = pu.compile(best, schedule=pu.Schedule(), device=device)(data)
    assert expected == pu.interpret(best, data)
    for schedule in (factored, on_threads):
        assert pu.compile(best, schedule=schedule, device=device)(data) == expected


def test_a_search_that_a_nan_would_upset_is_not_regrouped_unasked(device):
    a, r = pu.Input("a", pu.f32, (5000,)), pu.RVar("r", 5000)
    best = pu.Func("best")
    best[()] = np.inf, -1
    best[()] = pu.minimum(best[()][0], a[r]), pu.select(a[r] < best[()][0], r, best[()][1])
    data = np.random.default_rng(0).random(5000, np.float32)
    data[300] = np.nan
    assert pu.compile(best, device=device)(data)[1] == data[:300].argmin()


@pytest.mark.parametrize("shared", [False, True])
def test_64_bit_atomics(each_device, shared):
    a, r = pu.Input("a", pu.i64, (3000,)), pu.RVar("r", 3000)
    f = pu.Func("f", (5,), (pu.i64, pu.u64))
    f[x] = -3, 1
    f[r % 5] = f[r % 5][0] + a[r], f[r % 5][1] ^ pu.cast(pu.u64, a[r])
    out = pu.Func("out", (5,))
    out[x] = f[x]
    s = pu.Schedule()
    update = s[f].update(0).atomic().split(r, r, v, 32).gpu_threads(v)
    if shared:
        s[out].gpu_tile(x, u, v, 32)
        s[f].compute_at(out, u).store_in("shared")
    else:
        update.gpu_blocks(r)
    data = np.random.default_rng(0).integers(-(2**63), 2**63, 3000) >> np.arange(3000) % 64
    total, mixed = pu.compile(out, schedule=s, device=each_device, checked=True)(data)
    np.testing.assert_array_equal(total, data.reshape(-1, 5).sum(0) - 3)
    np.testing.assert_array_equal(mixed, np.bitwise_xor.reduce(data.view(np.uint64).reshape(-1, 5)) ^ np.uint64(1))


def test_a_64_bit_atomic_maximum_is_refused_with_the_way_round():
    a, r, f = pu.Input("a", pu.i64, (30,)), pu.RVar("r", 30), pu.Func("f", (5,), pu.i64)
    f[x] = 0
    f[r % 5] = pu.maximum(f[r % 5], a[r])
    s = pu.Schedule()
    s[f].update(0).atomic()
    with pytest.raises(pu.ScheduleError, match=r"(?s)not max of i64.*deterministic\(\)"):
        pu.build(f, schedule=s)
