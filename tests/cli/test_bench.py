import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from pumice.apps.bench import registry
from pumice.apps.bench.runner import Runner
from pumice.runtime.profiles import PROFILES


def test_a_benchmark_is_placed_under_the_measured_limit(pumice, device):
    assert "trivial (auto)" in pumice("bench trivial 'gel*' --auto --no-peers --json out.json").output
    report = json.loads(Path("out.json").read_text())
    results = {result["name"]: result for result in report["results"]}
    assert list(results) == ["trivial", "trivial (auto)", "copy", "gelu", "gelu (auto)"]
    assert report["device"] == device.name
    assert all(result["device_seconds"] > 0 and result["call_seconds"] > 0 for result in results.values())
    copy, gelu = results["copy"]["bytes_per_second"], results["gelu"]["bytes_per_second"]
    assert (report["limits"], results["gelu"]["share_of_limit"]) == ({"bandwidth": copy}, pytest.approx(gelu / copy))


def test_failures_are_reported_and_the_rest_still_run(device):
    [good] = registry.select(["trivial"])
    wrong = replace(good, name="wrong", make=lambda t: replace(good.make(t), arguments=[np.zeros(64, np.float32)]))
    broken = replace(good, name="broken", make=lambda target: 1 / 0)
    results = list(Runner(device, peers=False).run([wrong, broken, good]))
    assert [(result.error or "").partition(":")[0] for result in results] == ["wrong result", "ZeroDivisionError", ""]
    assert [result.device_seconds is None for result in results] == [True, True, False]


@pytest.mark.parametrize(
    "name",
    [
        "copy",
        "multiply_add",
        "trivial",
        "gelu",
        "blur",
        "harris",
        "hist",
        "depthwise7x7",
        "grouped3x3",
        "conv3x3_chain",
    ],
)
def test_checks_pass_right_results_and_fail_wrong_ones(name):
    case = registry.select([name])[0].make(PROFILES["lavapipe"])
    result = pu.interpret(case.pipeline, *case.arguments)
    case.check(result)
    result.flat[-1] = result.flat[-1] // 2 + 3
    with pytest.raises(AssertionError):
        case.check(result)


@pytest.mark.slow
def test_every_benchmark_passes(pumice):
    pumice("bench basics imaging --auto")
