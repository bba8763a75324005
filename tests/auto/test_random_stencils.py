"""Random graphs of stencils, windows, row statistics and folds: the shapes that make the autoscheduler fuse kernels."""

import random
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from auto.catalogue import c, func, x, y
from pumice.autoschedule import choose_schedule
from pumice.autoschedule.choices import Choices
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.runtime.profiles import PROFILES


def random_graph(draw):
    height, width = ("H", "W") if draw.random() < 0.7 else (23, draw.choice([70, 136]))
    is_planar = draw.random() < 0.5
    shape = (3, height, width) if is_planar else (height, width, 3)
    source = pu.Input("source", draw.choice([pu.u8, pu.i32]), shape)
    edge = draw.choice([pu.repeat_edge, pu.mirror_image, pu.constant_exterior])(source)
    own = (c, y, x) if is_planar else (y, x, c)

    def at(f, row=y, column=x, channel=c):
        return pu.cast(pu.i32, f[(channel, row, column) if is_planar else (row, column, channel)])

    def stencil(f):
        taps = [at(f, y + draw.randint(-2, 2), x + draw.randint(-3, 3)) * n for n in range(1, draw.randint(3, 9))]
        return sum(taps[1:], taps[0]) % 251

    def window(f):
        r = pu.RVar("r", draw.choice([3, 5, 40]), start=-1)
        return draw.choice([pu.sum, pu.max_over])(draw.choice([at(f, y + r), at(f, y, x + r), at(f, y + r, x - r)]), r)

    def statistic(f):
        r = pu.RVar("r", source.shape[2 if is_planar else 1])
        return at(f) - func("row", (c, y), pu.sum(at(f, y, r), r))[c, y] % 7

    def stepped(f):
        step = pu.RVar("step", 4)
        return pu.fold(step, func("start", own, at(f)), lambda state: state[own] * 3 % 101 + at(f, y + step))[own]

    kinds = [
        *(stencil, stencil, window, window, statistic, stepped),
        lambda f: at(f) * 3 + at(draw.choice(stages), channel=draw.choice([c, 0])),
        lambda f: at(f, 2 * y, 2 * x) + at(f, 2 * y + 1, 2 * x + 1),
        lambda f: at(f, y // 2, x // 2) + at(f, (y + 1) // 2, x // 2),
    ]
    stages, count = [edge], draw.randint(2, 4)
    for n in range(count):
        value = draw.choice(kinds)(draw.choice(stages[-2:] + stages[-1:] * 2))
        stages.append(func(f"stage{n}", own, value, shape if n == count - 1 else None))
    return pu.Pipeline("graph", [source], stages[-1]), [{"H": 23, "W": 70}.get(n, n) for n in shape]


def scheduled(pipeline, target, draw):
    algorithm, choices = infer_bounds(pipeline), Choices()
    for _ in range(draw.choice([1, 2])):
        choices = Choices({key: draw.choice(options) for key, options in choices.options.items()})
        schedule = choose_schedule(algorithm, target, choices=choices)
    return schedule


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(400)])
def test_builds_for_any_target(seed):
    draw = random.Random(seed)
    pipeline, _ = random_graph(draw)
    target = replace(PROFILES[draw.choice(["nvidia-hopper", "portable"])], compute_units=draw.choice([1, 132]))
    assert pu.build(pipeline, schedule=scheduled(pipeline, target, draw), target=target).kernels


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_agrees_with_the_interpreter(seed, device):
    draw = random.Random(seed)
    pipeline, shape = random_graph(draw)
    schedule = scheduled(pipeline, replace(device.target, is_cpu=False, family="nvidia", compute_units=1), draw)
    data = np.random.default_rng(seed).integers(0, 200, shape).astype(pipeline.inputs[0].dtype.numpy)
    actual = pu.compile(pipeline, schedule=schedule, device=device, checked=True)(data)
    np.testing.assert_array_equal(actual, pu.interpret(pipeline, data), err_msg=str(schedule))
