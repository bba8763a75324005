"""Folds in the steps of other folds, run by the host, inside a kernel, or one of each."""

import numpy as np
import pumice as pu
import pytest

x, xo, xi = pu.vars("x xo xi")
a = pu.Input("a", pu.i32, ("N",))
NUMBERS = np.arange(1, 70, dtype=np.int32)


def nested(mixes, ends_early):
    """With `mixes`, an inner step reads the next point, so the host must run it."""
    t, k, start, parts = pu.RVar("t", 5, start=1), pu.RVar("k", 3), pu.Func("start", a.shape), {}
    start[x] = a[x]

    def outer_step(state):
        scaled, after = pu.Func("scaled", a.shape), pu.Func("after", a.shape)
        scaled[x] = state[x] % 11 + t
        inner = pu.fold(
            k,
            scaled,
            lambda total: total[(x + 1) % a.shape[0] if mixes else x] * 3 + state[x] % 7 + k * t,
            until=(lambda total: k + t > 4) if ends_early else None,
        )
        after[x] = inner[x] - state[x]
        parts.update(inner=inner, after=after)
        return after

    parts["outer"] = pu.fold(t, start, outer_step, until=(lambda state: t > 3) if ends_early else None)
    out = pu.Func("out", a.shape)
    out[x] = parts["outer"][x] + 1
    return out, parts


def in_numpy(mixes, ends_early):
    state = NUMBERS
    for t in range(1, 4 if ends_early else 6):
        total = state % 11 + t
        for k in range(min(3, 5 - t) if ends_early else 3):
            total = np.roll(total, -1 if mixes else 0) * 3 + state % 7 + k * t
        state = total - state
    return state + 1


@pytest.mark.parametrize("ends_early", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
def test_unscheduled_interpreted_and_as_text(device, mixes, ends_early):
    out, expected = nested(mixes, ends_early)[0], in_numpy(mixes, ends_early)
    parsed, _ = pu.parse(text := pu.to_text(out))
    assert pu.to_text(parsed) == text
    for result in (pu.interpret(out, NUMBERS), pu.compile(out)(NUMBERS), pu.compile(parsed)(NUMBERS)):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("ends_early", [False, True])
@pytest.mark.parametrize("on_host", ["both", "outer", "neither"])
def test_either_loop_runs_on_the_host_or_in_a_kernel(device, on_host, ends_early):
    (out, parts), s = nested(False, ends_early), pu.Schedule()
    if on_host != "both":
        state, consumer = (parts["inner"], parts["after"]) if on_host == "outer" else (parts["outer"], out)
        s[consumer].split(x, xo, xi, 32).gpu_blocks(xo).gpu_threads(xi)
        s[state].compute_at(consumer, xi)
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(NUMBERS), in_numpy(False, ends_early))
    listing = str(pu.explain(out, schedule=s))
    assert ("for t < 5, on the host" in listing) == (on_host != "neither")
    assert ("for k < 3, on the host" in listing) == (on_host == "both")


def test_independent_points_need_one_kernel():
    assert len(pu.build(nested(False, False)[0]).kernels) == 1


def test_a_fold_nests_only_in_those_that_it_uses(device):
    def middle_step(first):
        def innermost(second):
            return second[x] + pu.fold(pu.RVar("k", 2), first, lambda third: third[x] + 1)[x]

        return pu.fold(pu.RVar("j", 3), a, innermost)

    result = pu.fold(pu.RVar("t", 2), a, middle_step)
    once = NUMBERS + 3 * (NUMBERS + 2)
    np.testing.assert_array_equal(pu.compile(result)(NUMBERS), NUMBERS + 3 * (once + 2))
    np.testing.assert_array_equal(pu.interpret(pu.parse(pu.to_text(result))[0], NUMBERS), NUMBERS + 3 * (once + 2))


def test_the_step_at_which_a_fold_stops_has_no_effects(device, capsys):
    t = pu.RVar("t", 9)
    result = pu.fold(t, a, lambda n: pu.print(pu.require(t < 2, n[x] + 1, "too far")), until=lambda n: t == 2)
    for run in (pu.compile(result), lambda values: pu.interpret(result, values)):
        assert run(np.int32([5])).tolist() == [7]
        assert capsys.readouterr().out.split() == ["6", "7"]


def test_misuse_is_explained():
    t = pu.RVar("t", 2)
    with pytest.raises(pu.DefinitionError, match="an RVar of its own"):
        pu.fold(t, a, lambda outer: pu.fold(t, outer, lambda inner: inner[x] + 1))
    with pytest.raises(pu.DefinitionError, match="exists only inside its fold's step"):
        pu.Func("late")[x] = nested(False, False)[1]["inner"][x]


def test_a_next_value_that_is_computed_in_its_states_kernel(device):
    i, outer, inner = pu.vars("i outer inner")
    start, s = pu.Func("start", (6,)), pu.Schedule()
    start[i] = i
    pipeline = pu.Pipeline("tripled", [], pu.fold(pu.RVar("step", 4), start, lambda state: state[i] * 3 + 1))
    stages = {name: stage for stage, name in pipeline.names.items()}
    s[stages["start_state"]].compute_root().split(i, outer, inner, 2).gpu_blocks(outer).gpu_threads(inner)
    s[stages["start_next"]].compute_at(stages["start_state"], inner)
    assert pu.compile(pipeline, schedule=s)().tolist() == [81 * n + 40 for n in range(6)]


def test_a_fold_that_only_an_unused_state_needs(device):
    start, out = pu.Func("start", a.shape), pu.Func("out", a.shape)
    start[x] = a[x]

    def step(used, unused):
        return [used[x] + 1, pu.fold(pu.RVar("inner", 3), unused, lambda state: 2 * state[x])[x]]

    out[x] = pu.fold(pu.RVar("outer", 2), [start, start], step)[0][x]
    np.testing.assert_array_equal(pu.compile(out, device=device)(NUMBERS), NUMBERS + 2)


def test_a_state_read_at_an_offset_that_the_sizes_choose():
    """Gradients have such offsets, in which the arm that isn't taken is the largest integer."""
    start, out, length = pu.Func("start"), pu.Func("out", (4,)), a.shape[0]
    start[x] = x + a[0]
    state = pu.fold(pu.RVar("t", 2), start, lambda state: 2 * state[x])
    above, below = pu.select((length > 3) | (length < 1), 2, 1 << 30), pu.select(length < 3, -(1 << 30), 0)
    out[x] = state[x + above] + state[below]
    np.testing.assert_array_equal(pu.interpret(out, NUMBERS), 4 * (np.arange(4) + 3) + 4)
