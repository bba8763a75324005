"""The autoscheduler against written schedules, and its own speed."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import pumice as pu

from ..comparison import ScheduleComparison, written
from ..registry import Benchmark, Case, benchmark

_comparison = ScheduleComparison(budget=0)


def _register(original: Benchmark) -> None:
    @benchmark(f"auto_{original.name}", summary=f"{original.name} with no schedule, beside its written one.")
    def make(target: pu.Target) -> Case:
        return _comparison.case(original, target)


for _original in written():
    _register(_original)


@benchmark("auto_summary")
def summary(target: pu.Target) -> Case:
    """The mean and the worst of the untuned ratios."""
    return _comparison.summary()


def _layers(stages: int) -> pu.Pipeline:
    """Norms, products and residuals, as in a deep model."""
    i, j = pu.vars("i j")
    state: pu.Source = pu.Input("state", pu.f16, (128, 256))
    matrix = pu.Input("matrix", pu.f16, (256, 256))
    for _ in range(stages // 5):
        k = pu.RVar("k", 256)
        mass, (normal, total, active, following) = pu.Func("mass"), (pu.Func("layer", (128, 256)) for _ in range(4))
        mass[i] = pu.sum(pu.cast(pu.f32, state[i, k]) ** 2, k)
        normal[i, j] = pu.cast(pu.f16, state[i, j] * pu.rsqrt(mass[i]))
        total[i, j] = pu.sum(pu.cast(pu.f32, normal[i, k]) * pu.cast(pu.f32, matrix[j, k]), k)
        active[i, j] = pu.maximum(total[i, j], 0)
        following[i, j] = pu.cast(pu.f16, active[i, j] + state[i, j])
        state = following
    assert isinstance(state, pu.Func)
    return pu.Pipeline("layers", None, state)


@benchmark("auto_scaling")
def scaling(target: pu.Target) -> Case:
    """The CPU seconds that scheduling takes, as a pipeline grows."""

    def extras(device: pu.Device, torch: Any) -> Iterator[tuple[str, float]]:
        for stages in (50, 500, 5000):
            pipeline, start = _layers(stages), time.process_time()
            pu.autoschedule(pipeline, target=target)
            yield f"{stages} stages, s", time.process_time() - start

    return Case("50 to 5000 stages", _layers(50), extras=extras)
