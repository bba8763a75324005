"""Loops that end early: `pu.while_loop` at each point, and `until=` for a whole fold."""

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.format.program import Dispatch, Repeat

y, x, yo, xo, yi, xi, lane = pu.vars("y x yo xo yi xi lane")
a = pu.Input("a", pu.i32, ("N",))
NUMBERS = np.arange(1, 200, dtype=np.int32)


def collatz(start, most=1000):
    return pu.while_loop(
        lambda n, steps: n != 1,
        lambda n, steps: (pu.select(n % 2 == 0, n // 2, 3 * n + 1), steps + 1),
        (start, 0),
        most,
    )


def collatz_in_python(n, most=1000):
    steps = 0
    while n != 1 and steps < most:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return n, steps


def pointwise(value):
    out = pu.Func("out", a.shape)
    out[x] = value
    return out


def through_text(out):
    pipeline, _ = pu.parse(text := pu.to_text(out))
    assert pu.to_text(pipeline) == text
    return pipeline


@pytest.mark.parametrize("most", [0, 1, 20, 1 << 30])
def test_it_ends_at_the_condition_or_the_limit(load, most):
    found = load(pointwise(collatz(a[x], pu.Param("most", pu.i32))))(NUMBERS, most)
    assert list(zip(*found)) == [collatz_in_python(int(n), most) for n in NUMBERS]


@pytest.mark.parametrize("place", ["inline", "root", "shared", "vectorized"])
def test_it_is_scheduled_like_any_expression(check, place):
    steps, s = pu.Func("steps"), pu.Schedule()
    steps[x] = collatz(pu.repeat_edge(a)[x])[1]
    out = pointwise(steps[x] - steps[x + 1])
    s[out].vectorize(x, 4 if place == "vectorized" else 1).gpu_tile(x, xo, xi, 16)
    if place in ("root", "shared"):
        s[steps].compute_root() if place == "root" else s[steps].compute_at(out, xo)
    counts = [collatz_in_python(int(n))[1] for n in (*NUMBERS, NUMBERS[-1])]
    check(out, s, -np.diff(counts), NUMBERS)


@pytest.mark.parametrize("most", [32, 37, 1000])
def test_a_small_loop_ends_at_the_first_step_where_its_condition_fails(load, most):
    """It is run several steps at a time, and this condition holds again after it has failed."""
    limits, out = pu.Input("limits", pu.i32, ("N",)), pu.Func("out", ("N",))
    out[x] = pu.while_loop(lambda n, total: n != limits[x], lambda n, total: (n + 1, total + n), (0, 0), most)[1]
    assert load(out)(np.arange(50, dtype=np.int32)).tolist() == [sum(range(min(n, most))) for n in range(50)]


def test_a_binary_search(load):
    def halved(low, high):
        middle = (low + high) // 2
        return pu.select(pu.repeat_edge(a)[middle] < x, (middle + 1, high), (low, middle))

    out = pointwise(pu.while_loop(lambda low, high: low < high, halved, (0, a.shape[0]), 32)[0])
    data = np.sort(np.random.default_rng(0).integers(0, 99, 100, np.int32))
    np.testing.assert_array_equal(load(through_text(out))(data), np.searchsorted(data, np.arange(100)))


def test_the_condition_gives_an_index_its_range(load):
    out = pointwise(pu.while_loop(lambda at: (at >= 0) & (at < a.shape[0]), lambda at: a[at], x, 10))
    assert load(out)(np.int32([1, 2, -7, 99, 3])).tolist() == [-7, -7, -7, 99, 99]


def test_loops_and_reductions_inside_each_other(load):
    k, j = pu.RVar("k", a.shape[0]), pu.RVar("j", 3)

    def step(at, total):
        nearest = pu.argmin(pu.abs(a[k] - at) + pu.sum(j * at, j) % 2, k)
        ragged = pu.RVar("ragged", at % 4, start=nearest, max=9)
        return at + 7, total + collatz(nearest + 1)[1] + pu.sum(a[k], k) + pu.sum(a[ragged], ragged)

    def in_python(at, total=0):
        while at < 30:
            nearest = int(np.argmin(np.abs(data - at)))
            ragged = data[np.minimum(nearest + np.arange(at % 4), len(data) - 1)]
            at, total = at + 7, total + collatz_in_python(nearest + 1)[1] + data.sum() + ragged.sum()
        return total

    out, data = pointwise(pu.sum(pu.while_loop(lambda at, _: at < 30, step, (x + j, 0), 9)[1], j)), NUMBERS[::17]
    expected = [sum(in_python(n + offset) for offset in range(3)) for n in range(len(data))]
    assert load(out)(data.copy()).tolist() == expected
    assert pu.interpret(through_text(out), data).tolist() == expected


def test_complex_and_wide_values(load):
    c = pu.complex(pu.cast(pu.f32, a[x]) / 8 - 2, 0.25)
    _, count = pu.while_loop(
        lambda z, n: z.real * z.real + z.imag * z.imag <= 4, lambda z, n: (z * z + c, n + (1 << 33)),
        (pu.complex(0.0, 0.0), pu.cast(pu.i64, 0)), 6,
    )  # fmt: skip

    def in_python(c, z=0, n=0):
        while abs(z) <= 2 and n < 6:
            z, n = z * z + c, n + 1
        return n << 33

    assert load(pointwise(count))(NUMBERS[:30]).tolist() == [in_python(complex(n / 8 - 2, 0.25)) for n in NUMBERS[:30]]


def test_mistakes_in_a_loop_are_named():
    with pytest.raises(pu.DefinitionError, match=r"value 0 of the loop's body is f32, which i32 can't hold"):
        pu.while_loop(lambda n: n < 3, lambda n: n + 0.5, 0, 9)
    with pytest.raises(pu.DefinitionError, match="has 1 values, but needs 2"):
        pu.while_loop(lambda m, n: n < 3, lambda m, n: n, (0, 0), 9)
    with pytest.raises(pu.DefinitionError, match="max_steps"):
        pu.while_loop(lambda n: n < 3, lambda n: n + 1, 0, a[0])
    with pytest.raises(pu.DefinitionError, match="exists only inside"):
        pu.while_loop(lambda n: n < 3, lambda n: pointwise(n)[0], 0, 9)
    with pytest.raises(pu.DefinitionError, match="could have any value"):
        pu.build(pointwise(pu.while_loop(lambda n: n != 3, lambda n: a[n], 0, 9)))


def halving(steps, shape=("N",)):
    """Halves all the numbers until the largest is below a limit."""
    given, limit, k = pu.Input("given", pu.i32, shape), pu.Param("limit", pu.i32), pu.RVar("k", shape[0])
    numbers, count = pu.Func("numbers", shape), pu.Func("count")
    numbers[x], count[()] = given[x], 0
    states = pu.fold(
        pu.RVar("t", steps), (numbers, count), lambda n, c: (n[x] // 2, c[()] + 1),
        until=lambda n, c: pu.max_over(n[k], k) < limit,
    )  # fmt: skip
    out = pu.Func("out", shape)
    out[x] = states[0][x] + 1000 * states[1][()]
    return out, states


@pytest.mark.parametrize(("limit", "steps"), [(500, 0), (199, 1), (10, 5), (0, 12)])
def test_a_fold_ends_before_the_step_where_until_holds(load, limit, steps):
    np.testing.assert_array_equal(load(through_text(halving(12)[0]))(NUMBERS, limit), (NUMBERS >> steps) + 1000 * steps)


@pytest.mark.parametrize("in_one_kernel", [False, True])
def test_until_on_the_host_and_inside_a_kernel(check, in_one_kernel):
    (out, states), s = halving(1 << 30 if in_one_kernel else 40, (199,)), pu.Schedule()
    if in_one_kernel:
        s[out].gpu_tile(x, xo, xi, 128)
        s[states[0]].compute_at(out, xo)
    program = check(out, s, (NUMBERS >> 5) + 5000, NUMBERS, 10)
    assert (len(program.kernels) == 1) == in_one_kernel


def test_until_must_be_one_condition():
    with pytest.raises(pu.DefinitionError, match="differs along x"):
        pu.fold(pu.RVar("t", 3), pointwise(a[x]), lambda n: n[x] + 1, until=lambda n: n[x] > 3)


@pytest.mark.parametrize("steps", [0, 1, 2, 7])
def test_a_fold_swaps_its_buffers_for_any_number_of_steps(check, steps):
    left, right = pointwise(a[x]), pointwise(x)
    last = a.shape[0] - 1
    t = pu.RVar("t", pu.Param("steps", pu.i32))
    outputs = pu.fold(t, (left, right), lambda p, q: (q[last - x] + p[x], 3 * p[last - x]))
    p, q = NUMBERS, np.arange(len(NUMBERS))
    for _ in range(steps):
        p, q = q[::-1] + p, 3 * p[::-1]
    program = check(list(outputs), pu.Schedule(), (p, q), NUMBERS, steps)
    pairs, _ = [step for step in program.steps if isinstance(step, Repeat)]
    assert [step.name for step in pairs.steps if isinstance(step, Dispatch)] == ["out_next", "out_next_1"] * 2


@pytest.mark.parametrize("in_kernel", [False, True])
def test_a_fold_that_stops_at_once_keeps_its_initial_values(device, in_kernel):
    t, s = pu.RVar("t", 3), pu.Schedule()
    state = pu.fold(t, a, lambda state: state[x] * 3, until=lambda state: t < 7)
    out = pointwise(state[x] + 1)
    s[out].gpu_tile(x, xo, xi, 16)
    s[state].compute_at(out, xi) if in_kernel else s[state].compute_root().store_in("texture")
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(NUMBERS), NUMBERS + 1)


def test_a_fold_of_one_step_is_a_branch_that_skips_its_step(device):
    wanted, last = pu.Param("wanted", pu.bool_), a.shape[0] - 1
    state = pu.fold(pu.RVar("t", 1), pointwise(a[x]), lambda state: state[last - x] * 3, until=lambda state: ~wanted)
    assert state.fold.states[-1].definitions[0].values[0] is (~wanted).node
    out = pointwise(state[x])
    for compiled in pu.compile(out, device=device), pu.compile(through_text(out), device=device):
        np.testing.assert_array_equal(compiled(NUMBERS, False), NUMBERS)
        np.testing.assert_array_equal(compiled(NUMBERS, True), NUMBERS[::-1] * 3)


def test_a_tested_index_may_be_into_an_empty_array(load):
    table, out = pu.Input("table", pu.i32, ("K",)), pu.Func("out", a.shape)
    out[x] = pu.select((a[x] >= 0) & (a[x] < table.shape[0]), table[a[x]], -1)
    looked_up, wanted = load(pu.Pipeline("looked_up", [a, table], out)), np.int32([1, 0, 2, -1])
    assert looked_up(wanted, np.int32([])).tolist() == [-1] * 4
    assert looked_up(wanted, np.int32([7, 8])).tolist() == [8, 7, -1, -1]


@pytest.mark.parametrize("walks_from_each_point", [False, True])
def test_a_loop_that_reads_memory_inside_a_tile_operand(walks_from_each_point):
    """A tile fetches its operands' loads early, but these depend on the loop's own values."""
    links, right = pu.Input("links", pu.i32, (64,)), pu.Input("right", pu.f32, (32, 32))
    k, (ko, ki), out = pu.RVar("k", 32), pu.vars("ko ki"), pu.Func("out", (32, 32))
    start = y + k if walks_from_each_point else 63
    end = pu.while_loop(lambda at: at > 7, lambda at: links[pu.clamp(at, 0, 63)], start, 64)
    out[y, x] = 0.0
    out[y, x] += pu.cast(pu.f32, end) * right[k, x]
    s = pu.Schedule()
    s[out].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 8))
    tiled = s[out].update(0).tile([y, x, k], [yo, xo, ko], [yi, xi, ki], [16, 16, 8]).gpu_blocks(yo, xo)
    tiled.tensorize(yi, xi, ki, matrix_units=False)
    rng = np.random.default_rng(0)
    earlier, numbers = rng.integers(np.arange(64) + 1).astype(np.int32), rng.integers(-4, 4, (32, 32))
    ends = np.add.outer(np.arange(32), np.arange(32)) if walks_from_each_point else np.full((32, 32), 63)
    for _ in range(64):
        ends = np.where(ends > 7, earlier[ends], ends)
    found = pu.compile(out, schedule=s)(links=earlier, right=numbers.astype(np.float32))
    np.testing.assert_array_equal(found, ends @ numbers)
