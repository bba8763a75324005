"""Any pipeline can be autoscheduled for any target, whatever its sizes are taken to be and whatever a tuner chooses.

The estimates are far from the real sizes on purpose: they bring out the forms meant for large data, with every tail.
"""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices
from fuzz.long_run import case_count, run_seed
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from pumice.autoschedule import choose_schedule
from pumice.autoschedule.choices import Choices as Decisions
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.runtime.profiles import PROFILES


def check(entropy, device):
    choose, names = Choices.from_bytes(entropy), {}
    case = draw_case(choose, "float64" in device.target.features and choose.chance(30))
    case = case[: case.index("\n", case.index("arguments = lambda"))]
    exec(PRELUDE + case, names)
    pipeline, arguments = names["pipeline"], names["arguments"]
    estimates = {name: choose.pick([1024, 3, 20, 100, 50_000]) for name in pipeline.sizes}
    hints = {"is_cpu": choose.chance(15), "compute_units": choose.pick([1, 4, 132])}
    algorithm, decisions, target = infer_bounds(pipeline), Decisions(), replace(device.target, **hints)
    for _ in range(choose.pick([1, 2])):
        decisions = Decisions({key: choose.pick(options) for key, options in decisions.options.items()})
        schedule = choose_schedule(algorithm, target, estimates, decisions)
    note(f"{case}\n# {estimates}, {hints}\n{schedule.to_text(pipeline)}")
    compiled = pu.compile(pipeline, schedule=schedule, device=device, checked=True)
    for actual, wanted in zip(compiled(**arguments()), pu.interpret(pipeline, **arguments()), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    other = PROFILES[choose.pick(sorted(PROFILES))]
    if "pu.f64" not in case or "float64" in other.features:
        pu.build(pipeline, schedule=pu.autoschedule(pipeline, target=other, estimates=estimates), target=other)


def fuzz(device, count, random_seed):
    @seed(random_seed)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
    )
    @given(st.binary(min_size=1024, max_size=1024))
    def agrees(entropy):
        check(entropy, device)

    agrees()


def test_seeded_cases(device):
    fuzz(device, 20, "autoscheduled")


@pytest.mark.slow
def test_many_cases(device):
    count = case_count(500)
    fuzz(device, count, run_seed())
