import random

import pumice as pu
import pytest
from fuzz.cases import PRELUDE, draw_case
from fuzz.choices import Choices


def test_the_kernel_that_fills_a_texture_says_so():
    x, a, out = pu.Var("x"), pu.Input("a", pu.f32, (64,)), pu.Func("out", (64,))
    out[x] = a[x]
    schedule = pu.Schedule()
    schedule[out].gpu_tile(x, *pu.vars("xo xi"), 32)
    schedule[a].store_in("texture")
    explanation = pu.explain(out, schedule=schedule)
    assert all(launch.loops for launch in explanation._facts.launches)
    assert "copy a buffer into the texture" in str(explanation)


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
