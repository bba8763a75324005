"""Every form of kernel gives the interpreter's result. A software driver runs what a GPU would be given."""

import random
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from auto.catalogue import SMALL, arguments_for
from pumice.apps.bench.registry import select
from pumice.autoschedule import choose_schedule
from pumice.autoschedule.choices import Choices
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.runtime.profiles import PROFILES

# Between them, these have the most and the fewest registers, and shared memory that is fast and slow.
FAMILIES_TO_RUN = [
    "nvidia",
    *[pytest.param(each, marks=pytest.mark.slow) for each in ("portable", "intel-xe2", "mali")],
]


def as_gpu(device, family, compute_units=8):
    return replace(device.target, is_cpu=False, family=family, compute_units=compute_units)


def pipeline_of(name):
    return pu.Pipeline(name, None, SMALL[name][0]())


def check(name, pipeline, schedule, device):
    arguments = arguments_for(pipeline, SMALL[name][1])
    expected = pu.interpret(pipeline, *arguments)
    actual = pu.compile(pipeline, schedule=schedule, device=device, checked=True)(*arguments)
    tolerance = {"float16": 2e-3, "float32": 1e-5}.get(expected.dtype.name, 0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=0, err_msg=str(schedule))


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("family", FAMILIES_TO_RUN)
def test_as_for_a_gpu(name, family, device):
    pipeline = pipeline_of(name)
    schedule = pu.autoschedule(pipeline, target=as_gpu(device, family))
    check(name, pipeline, pu.Schedule.from_text(schedule.to_text(pipeline), pipeline), device)


@pytest.mark.parametrize("name", SMALL)
def test_as_for_a_processor(name, device):
    check(name, pipeline_of(name), None, device)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("target", ["portable", "nvidia-hopper"])
def test_builds_for_other_targets(name, target):
    assert pu.build(pipeline_of(name), target=PROFILES[target]).kernels


def test_the_released_names_of_suites_still_select_them():
    assert select(["further", "held_out"]) == select(["vision_and_data", "scientific"])


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", select(["vision_and_data", "scientific"]), ids=lambda each: each.name)
@pytest.mark.parametrize("family", ["nvidia", "portable"])
def test_whole_pipelines_as_for_a_gpu(benchmark, family, device):
    case = benchmark.make(PROFILES["lavapipe"])
    schedule = pu.autoschedule(case.pipeline, target=as_gpu(device, family))
    case.check(pu.compile(case.pipeline, schedule=schedule, device=device)(*case.arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("driver", ["device", "swiftshader"])
def test_every_option_of_the_tuner(name, seed, driver, request):
    device, pipeline, draw = request.getfixturevalue(driver), pipeline_of(name), random.Random(seed)
    target = as_gpu(device, "portable" if seed == 3 else "nvidia", draw.choice([1, 8, 132]))
    algorithm, choices = infer_bounds(pipeline), Choices()
    for _ in range(3):  # a choice can open others
        choices = Choices({key: draw.choice(options) for key, options in choices.options.items()})
        schedule = choose_schedule(algorithm, target, choices=choices)
    check(name, pipeline, schedule, device)


def test_a_short_reduction_that_a_sum_and_its_epilogue_both_read(device):
    table, row = pu.Input("table", pu.i32, ("N", 2, 3)), pu.Var("row")
    column, tap, k = pu.Var("column"), pu.RVar("tap", 3), pu.RVar("k", 2)
    short, total, out = pu.Func("short"), pu.Func("total"), pu.Func("out", ("N",))
    short[row, column] = pu.max_over(table[row, column, tap], tap)
    total[row] = pu.sum(short[row, k], k)
    out[row] = total[row] * short[row, 0]
    data = np.random.default_rng(0).integers(-9, 9, (50, 2, 3), np.int32)
    found = pu.compile(out, device=device, estimates={"N": 1 << 22})(data)
    np.testing.assert_array_equal(found, data.max(2).sum(1) * data.max(2)[:, 0])
