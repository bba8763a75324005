"""Updates in place share kernels, and copy the old values only when something still needs them."""

import numpy as np
import pumice as pu
import pytest
from pumice.toolkit import Copy, Dispatch

h, e = pu.vars("h e")


def count(program, kind):
    return sum(isinstance(step, kind) for step in program.steps)


def test_rows_that_are_written_together_share_a_kernel(device):
    row, at, writes = pu.Input("row", pu.i32, (3, 10)), pu.Param("at", pu.i32), []
    for n, name in enumerate("kv"):
        writes.append(pu.Func(f"new_{name}", updates=pu.State(name, pu.i32, (3, 8, 10), init=-1)))
        writes[-1][h, at, e] = row[h, e] + n
    compiled, data = (
        pu.compile(pu.Pipeline("write", [row, at], [], updates=writes)),
        np.int32(np.arange(30)).reshape(3, 10),
    )
    compiled(data, 5)
    assert (count(compiled.program, Dispatch), count(compiled.program, Copy)) == (1, 0)
    for n, name in enumerate("kv"):
        assert np.array_equal(compiled.state[name], np.where(np.arange(8)[:, None] == 5, data[:, None] + n, -1))


def counters(following):
    states = [pu.State(f"n{n}", pu.i32, (), init=n + 1) for n in range(3)]
    writes = [pu.Func(f"next{n}", updates=state) for n, state in enumerate(states)]
    for write, value in zip(writes, following(*[state[()] for state in states])):
        write[()] = value
    return pu.Pipeline("step", [], [], updates=writes)


def after_two_calls(compiled):
    compiled(), compiled()
    return [int(np.asarray(array)) for array in compiled.state.values()]


def test_counters_share_a_kernel_and_are_not_copied(device):
    pipeline = counters(lambda a, b, c: (a + 1, b * 3, c - 5))
    text = pu.autoschedule(pipeline, target=device.target).to_text(pipeline)
    compiled = pu.compile(pipeline, schedule=pu.Schedule.from_text(text, pipeline))
    assert after_two_calls(compiled) == [3, 18, -7]
    assert (count(compiled.program, Dispatch), count(compiled.program, Copy)) == (1, 0)


@pytest.mark.parametrize("is_fused", [False, True])
def test_updates_that_read_each_other_see_the_old_values(device, is_fused):
    pipeline, schedule = counters(lambda a, b, c: (b + 10, c * 2, a)), pu.Schedule()
    for write in pipeline.updates[1:]:
        schedule[write].compute_with(pipeline.updates[0])
    assert after_two_calls(pu.compile(pipeline, schedule=schedule if is_fused else None)) == [16, 2, 12]


def test_an_update_that_reads_its_neighbours_gets_a_copy(device):
    state = pu.State("state", pu.i32, (500,), init=np.arange(500))
    flipped = pu.Func("flipped", updates=state)
    flipped[e] = state[499 - e] + state[e] * 2
    assert np.array_equal(pu.compile(flipped)(), 499 + np.arange(500))


def test_a_sibling_with_loops_needs_one_named():
    a, b = pu.Func("a", (4,)), pu.Func("b", (4,))
    a[e], b[e] = e, -e
    schedule = pu.Schedule()
    schedule[b].compute_with(a)
    with pytest.raises(pu.ScheduleError, match="a has loops, so name the last one to share"):
        pu.build([a, b], schedule=schedule)
