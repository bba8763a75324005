import random

import pumice as pu
import pytest
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices


@pytest.mark.parametrize("count", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_whatever_compiles_can_be_explained(device, count):
    explained = 0
    for seed in range(count):
        case = {}
        exec(PRELUDE + draw_case(Choices.from_bytes(random.Random(seed).randbytes(1024)), False, meddling=0), case)
        try:
            compiled = pu.compile(case["pipeline"], schedule=case["s"], device=device)
        except pu.ScheduleError:
            continue
        explanation = compiled.explain(runs=1, **case["arguments"]())
        assert all(launch.loops for launch in explanation._facts.launches) and "Stage graph" in explanation.html()
        explained += 1
    assert explained > count / 2
