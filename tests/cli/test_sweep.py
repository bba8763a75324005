import sys
from functools import partial
from types import SimpleNamespace

import pytest
from pumice.apps.bench import registry, report
from pumice.apps.bench.networks import architectures, contestants, sweep
from pumice.apps.bench.networks.architectures import Architecture
from pumice.apps.bench.networks.contestants import KernelTime, Timing
from pumice.apps.bench.result import Result
from torch import nn

LIMITS = {"bandwidth": 1e9, "f32": 1e10, "f16": 1e11}


def small_network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return Architecture("small", partial(nn.Sequential, *layers), 12)


def test_a_seed_draws_middling_architectures_from_different_families(monkeypatch):
    def create_model(name):
        return nn.Linear(2000, 50 if name.endswith("tiny") else 2000)

    catalogue = SimpleNamespace(
        list_modules=lambda: list("abcdefgh"),
        list_models=lambda module, pretrained: [f"{module}_{size}.tag" for size in ("tiny", "small", "base", "wide")],
        get_pretrained_cfg=lambda name: SimpleNamespace(input_size=(3, 224, 448 if name.endswith("wide") else 224)),
        create_model=create_model,
    )
    monkeypatch.setitem(sys.modules, "timm", catalogue)
    first, again, other = ([each.name for each in architectures.draw(seed, 5)] for seed in (0, 0, 1))
    assert first == again != other
    assert len({name[0] for name in first}) == 5
    assert {name[2:] for name in first + other} == {"small", "base"}


def test_kernels_are_ranked_by_time_lost_and_not_by_time():
    kernels = [
        KernelTime("long", 1, 9e-3, operations=8e8, nbytes=1e6, matrix_operations=8e8),
        KernelTime("wasteful", 2, 4e-3, operations=1e6, nbytes=1e6),
    ]
    result = Result("model", "timm")
    sweep._record(result, Timing(0.013, kernels=kernels), Timing(0.026), LIMITS)
    assert [" ".join(note.split()) for note in result.notes] == [
        "3,000 us lost in 2 x wasteful: 2,000.0 us each, roofline 500.0",
        "1,000 us lost in 1 x long: 9,000.0 us each, roofline 8,000.0",
    ]
    assert result.extras["speedup"] == 2


def test_a_wrong_result_fails_the_check():
    model, images = small_network().example(3)
    right = model(images).numpy()
    assert contestants._checked_error(model, images, right) < 2e-3
    right[-1] *= 1.1
    with pytest.raises(AssertionError, match="relative error"):
        contestants._checked_error(model, images, right)


@pytest.mark.slow
def test_a_sweep_goes_on_after_an_architecture_fails(device):
    broken = Architecture("broken", partial(nn.Conv2d, 5, 5, 1), 12)
    failed, small, summary = sweep.measure(
        [broken, small_network()], 2, registry.SweepSetting(device, False, 7, LIMITS)
    )
    assert "FAILED" in report.row(failed) and "channels" in failed.error
    assert small.error is None and small.call_seconds > 0 and "us lost in" in report.row(small)
    assert (summary.size, summary.extras) == ("seed 7", {"architectures": 1})
