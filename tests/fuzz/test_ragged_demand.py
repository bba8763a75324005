"""Random stages that ragged RVars read, against the interpreter. A wrongly skipped workgroup leaves old data."""

import random
from itertools import pairwise

import numpy as np
import pumice as pu
import pytest

row, t, block, thread, both = pu.vars("row t block thread both")


def drawn(choose, room):
    data, lengths = pu.Input("data", pu.i32, (3, room, 4)), pu.Input("lengths", pu.i32, (3,))
    d, schedule, extent = pu.RVar("d", 4), pu.Schedule(), data.shape[1]
    stages = [pu.Func(f"stage{n}", (3, extent)) for n in range(3)]
    stages[0][row, t] = pu.sum(data[row, t, d], d)
    for earlier, stage in pairwise(stages):
        at = choose([t, t, t, pu.minimum(t + 3, extent - 1), extent - 1 - t])
        stage[row, t] = earlier[choose([row, 2 - row]), at] * 3 + 1
    for stage in stages[1:]:
        if choose([True, False]):
            schedule[stage].compute_root().fuse(row, t, both).gpu_tile(both, block, thread, choose([4, 7, 16]))
        elif choose([True, True, False]):
            schedule[stage].compute_root().split(t, block, thread, choose([4, 8])).gpu_blocks(row, block)
            schedule[stage].gpu_threads(thread)
    out, late = pu.Func("out", (3,)), pu.Func("late", ())
    late[()] = lengths[1] + 1
    schedule[late].compute_root()
    total = 0
    for n in range(choose([1, 2])):
        length, start = choose([lengths[0], lengths[0], late[()], lengths[row]]), choose([0, 0, 5, lengths[2]])
        r = pu.RVar(f"r{n}", length, start=start, max=choose([extent, 20]))
        total += pu.sum(choose(stages[1:])[row, choose([r, r, r + 2, 2 * r, extent - 1 - r])], r)
    out[row] = total
    pipeline = pu.Pipeline("ragged", [data, lengths], out)
    schedule.directives = [each for each in schedule.directives if each.subject in pipeline.sources]
    return pipeline, choose([schedule, schedule, None])


@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 60)]])
def test_random_readers(device, seed):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    pipeline, schedule = drawn(choose, choose([50, 64, "N"]))
    compiled, room = pu.compile(pipeline, schedule=schedule, device=device), pipeline.inputs[0].shape[1]
    for _ in range(12):
        data = rng.integers(-99, 99, (3, room if isinstance(room, int) else 61, 4), np.int32)
        lengths = rng.integers(-3, 70, 3, np.int32)
        np.testing.assert_array_equal(compiled(data, lengths), pu.interpret(pipeline, data, lengths))
