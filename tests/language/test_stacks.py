"""Folds of which each step changes one row of a state. They must take time in proportion to their steps."""

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.format.program import Dispatch, Repeat

i, x = pu.vars("i x")
a = pu.Input("a", pu.i32, ("T", 300))
ROWS = np.random.default_rng(0).integers(0, 100, (20, 300), np.int32)


def stacked(place, until=None, reads_next=False):
    """Step `t` replaces row `place(t)` with a running value, which depends on the stack's first row."""
    t, total, stack = pu.RVar("t", "T"), pu.Func("total", (300,)), pu.Func("stack", a.shape)
    total[x], stack[i, x] = 0, a[i, x]

    def step(total, stack):
        row, changed = pu.Func("row", (300,)), pu.Func("changed", a.shape)
        row[x] = total[(x + 1) % 300] + a[t, x] + stack[0, x] % 3
        changed[i, x] = pu.select(i == place(t), row[x], stack[i, x])
        return row[x] + changed[0, x] if reads_next else row, changed

    return pu.fold(t, (total, stack), step, until=until and (lambda *_: until(t)))[1]


@pytest.mark.parametrize(
    ("place", "until", "reads_next"),
    [
        (lambda t: a.shape[0] - 1 - t, None, False),
        (lambda t: 2 * t - 9, lambda t: t > 16, False),
        (lambda t: t // 2, None, True),
    ],
)
def test_a_stack_has_the_interpreters_values(device, place, until, reads_next):
    out = pu.Func("out", a.shape)
    out[i, x] = stacked(place, until, reads_next)[i, x]
    compiled = pu.compile(out, device=device)
    for rows in ROWS, ROWS[:1]:
        np.testing.assert_array_equal(compiled(rows), pu.interpret(out, rows))


@pytest.mark.parametrize("target", ["nvidia-hopper", "lavapipe"])
def test_a_step_does_not_grow_with_the_stack(target):
    out = pu.Func("out", a.shape)
    out[i, x] = stacked(lambda t: t)[i, x]
    program = pu.build(out, target=target)
    (loop,) = [step for step in program.steps if isinstance(step, Repeat)]

    def grids(count):
        values = program.evaluate({"T": count})
        return [values[ref] for step in loop.steps for ref in getattr(step, "grid", ())]

    assert grids(100) == grids(100_000) != []


def test_a_stacks_new_row_needs_no_kernel_of_its_own():
    out = pu.Func("out", a.shape)
    out[i, x] = stacked(lambda t: t)[i, x]
    (loop,) = [step for step in pu.build(out, target="nvidia-hopper").steps if isinstance(step, Repeat)]
    names = [step.name for step in loop.steps if isinstance(step, Dispatch)]
    assert "row" in names and "changed" not in names
