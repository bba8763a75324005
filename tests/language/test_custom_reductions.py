"""`pu.reduce`, with operations that commute and operations that don't."""

import functools
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

y, yo, yi, ko, ki, kj, u = pu.vars("y yo yi ko ki kj u")
a = pu.Input("a", pu.u32, ("H", "W"))
k = pu.RVar("k", "W")
rng = np.random.default_rng(0)


def compose(first, second):
    """Of two maps x -> scale * x + shift, in integers that wrap. Any change of order shows."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def composed():
    out = pu.Func("out", ("H",))
    out[y] = pu.reduce((2 * a[y, k] + 1, a[y, k]), k, op=compose, identity=(1, 0))
    return out


def composed_in_python(data):
    def step(total, value):
        return tuple(each % 2**32 for each in compose(total, (2 * value + 1, value)))

    return list(zip(*[functools.reduce(step, row, (1, 0)) for row in data.tolist()]))


def numbers(*shape):
    return rng.integers(0, 2**32, shape, np.uint32)


@pytest.mark.parametrize("width", [0, 1, 300])
def test_the_order_is_kept(load, width):
    data = numbers(5, width)
    np.testing.assert_array_equal(load(composed())(data), composed_in_python(data))


SCHEDULES = {
    "strided threads": lambda st: st.split(k, ko, ki, 32).reorder(ki, ko).gpu_blocks(y).gpu_threads(ki),
    "many threads": lambda st: st.split(k, ko, ki, 100).gpu_blocks(y).gpu_threads(ki),
    "runs": lambda st: st.split(k, ko, kj, 3).split(ko, ko, ki, 4).gpu_tile(y, yo, yi, 2).gpu_threads(ki).unroll(kj),
    "two thread loops": lambda st: st.split(k, ko, kj, 4).split(ko, ko, ki, 6).gpu_blocks(y).gpu_threads(ki, kj),
    "rows inside": lambda st: (
        st.split(k, ko, ki, 8).split(y, yo, yi, 2).reorder(ki, ko, yi).gpu_blocks(yo).gpu_threads(ki)
    ),
    "rfactor": lambda st: st.split(k, ko, ki, 7).rfactor(ko, u),
}


@pytest.mark.parametrize("directives", SCHEDULES.values(), ids=SCHEDULES)
def test_it_is_scheduled_as_a_sum_is(check, directives):
    out, s, data = composed(), pu.Schedule(), numbers(5, 333)
    directives(s[out].update(0))
    check(out, s, composed_in_python(data), data)


@pytest.mark.parametrize(
    "directives",
    [
        lambda st: st.split(k, ko, ki, 4).reorder(ki, ko),
        lambda st: st.split(k, ko, ki, 4).rfactor(ki, u),
        lambda st: st.split(k, ko, kj, 4).split(ko, ko, ki, 4).gpu_blocks(y).gpu_threads(kj, ki),
    ],
)
def test_another_order_is_legal_only_if_the_operation_commutes(check, directives):
    out, s, data = composed(), pu.Schedule(), numbers(3, 50)
    directives(s[out].update(0))
    with pytest.raises(pu.ScheduleError, match="may not commute"):
        pu.build(out, schedule=s)
    out, s = pu.Func("out", ("H",)), pu.Schedule()
    out[y] = pu.reduce(a[y, k], k, op=lambda p, q: p + q + p * q, identity=0)
    directives(s[out].update(0))
    check(out, s, (data + 1).prod(1, np.uint32) - 1, data)


@pytest.mark.parametrize("shape", [(1, 200_001), (7, 5000), (3000, 40)])
def test_a_gpus_automatic_schedule(device, shape):
    data, estimates = numbers(*shape), dict(zip("HW", shape))
    target = replace(device.target, is_cpu=False, family="nvidia")
    program = pu.build(composed(), target=target, estimates=estimates)
    np.testing.assert_array_equal(pu.Executable(program, device)(data), composed_in_python(data))
    assert (len(program.kernels) == 2) == (shape[1] > 1000)  # Long rows are shared between workgroups.


def test_mean_and_variance_in_one_pass_and_as_text(load):
    def merged(p, q):
        count, gap = p[0] + q[0], q[1] - p[1]
        share = q[0] / pu.maximum(count, 1)
        return count, p[1] + gap * share, p[2] + q[2] + gap * gap * p[0] * share

    out, data = pu.Func("out", ("H",)), numbers(4, 1000) % 100 + 10_000
    count, _, squares = pu.reduce((1.0, pu.cast(pu.f32, a[y, k]), 0.0), k, op=merged, identity=(0, 0, 0))
    out[y] = squares / count
    pipeline, _ = pu.parse(text := pu.to_text(out))
    assert pu.to_text(pipeline) == text
    np.testing.assert_allclose(load(pipeline)(data), data.var(1), rtol=1e-4)


def test_an_operation_may_not_read_arrays():
    with pytest.raises(pu.DefinitionError, match="may use only their operands"):
        pu.reduce(a[y, k], k, op=lambda p, q: p + q + a[0, 0], identity=0)


def test_a_select_bounds_an_index_in_a_reductions_term(device):
    rows, table, r = pu.Input("rows", pu.i32, (5,)), pu.Input("table", pu.i32, (3,)), pu.RVar("r", 5)
    term, out = pu.select((rows[r] >= 0) & (rows[r] < 3), table[rows[r]], 0), pu.Func("out")
    out[()] = pu.reduce(term, r, op=lambda a, b: pu.select(b != 0, b, a), identity=0)
    assert pu.compile(out)(np.int32([0, 2, 1, -7, 3]), np.int32([10, 20, 30])) == 20


def test_rvars_of_one_step_keep_their_place_in_the_order(device):
    table, out = pu.Input("table", pu.i32, (3, 1, 4, 1)), pu.Func("out")
    rvars = tuple(pu.RVar(f"r{axis}", extent) for axis, extent in enumerate((3, 1, 4, 1)))
    out[()] = pu.reduce(table[rvars], *rvars, op=lambda a, b: pu.select(b % 5 != 1, b, a), identity=1)
    assert pu.compile(out, device=device)(np.arange(12, dtype=np.int32).reshape(3, 1, 4, 1)) == 10
