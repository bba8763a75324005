"""Stages that share loops, with random needs among them: at the root, and in the body of a fold."""

import random

import numpy as np
import pumice as pu
import pytest

y, x = pu.vars("y x")
SHAPE = (2, 64)


def scheduled(draw, place):
    source, stages, s = pu.Input("source", pu.i32, SHAPE), [], pu.Schedule()

    def step(state):
        for number in range(5):
            stage = pu.Func(f"f{number}")
            stage[y, x] = 3 * draw.choice([state, state, *stages])[y, 63 - x] + number
            stages.append(stage)
        total = pu.Func("total")
        total[y, x] = sum(stage[y, x] for stage in draw.sample(stages, 5))
        return total

    start, out = pu.Func("start", SHAPE), pu.Func("out", SHAPE)
    start[y, x] = source[y, x]
    result = step(start) if place == "root" else pu.fold(pu.RVar("k", 3), start, step)
    out[y, x] = result[y, x]
    if place == "a kernel's fold":
        s[out].gpu_blocks(y).gpu_threads(x)
        s[result].compute_at(out, y).gpu_threads(x)
    for stage in stages:
        if place == "a kernel's fold":
            s[stage].store_in("shared").gpu_threads(x)
        else:
            s[stage].store_in("buffer")
    first, second, third, fourth = draw.sample(stages, 4)
    s[first].compute_with(second, x)
    if draw.random() < 0.5:
        s[third].compute_with(draw.choice([second, fourth, fourth]), x)
    return out, s


@pytest.mark.parametrize("place", ["root", "the host's fold", "a kernel's fold"])
def test_siblings_follow_all_that_they_need(device, place):
    data, legal = np.random.default_rng(0).integers(0, 100, SHAPE, np.int32), 0
    for seed in range(40):
        out, schedule = scheduled(random.Random(seed), place)
        try:
            compiled = pu.compile(out, schedule=schedule, device=device)
        except pu.ScheduleError as error:
            assert "needs the other" in str(error)
            continue
        np.testing.assert_array_equal(compiled(data), pu.interpret(out, data), f"seed {seed}\n{schedule}")
        legal += 1
    assert legal >= 10
