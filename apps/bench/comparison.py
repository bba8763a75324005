"""Automatic schedules beside written ones, on the benchmarks of other suites."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pumice as pu

from .registry import Benchmark, Case, select

SUITES = ("imaging", "linalg", "vision_and_data", "scientific")
_WARM_SECONDS = 0.6


def written() -> list[Benchmark]:
    return [each for each in select(SUITES) if not each.measures]


class ScheduleComparison:
    """Times each benchmark with no schedule, and after `budget` seconds of tuning if that isn't 0."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._ratios: dict[str, float] = {}

    def case(self, benchmark: Benchmark, target: pu.Target) -> Case:
        case = benchmark.make(target)
        pipeline, arguments, check = case.pipeline, case.arguments, case.check
        assert isinstance(pipeline, pu.Pipeline) and arguments is not None and check is not None
        autoschedule = pu.autoschedule  # importing it is no part of its time
        start = time.process_time()
        untuned = autoschedule(pipeline, target=target)
        seconds = time.process_time() - start

        def extras(device: pu.Device, torch: Any) -> Iterator[tuple[str, float]]:
            schedule = untuned
            if self._budget:
                budget = min(self._budget, 2) if target.is_cpu else self._budget
                schedule = pu.tune(pipeline, arguments, budget=budget, device=device, save=False)
            both = [pu.compile(pipeline, schedule=each, device=device) for each in (case.schedule, schedule)]
            resident = [device.array(each) if isinstance(each, np.ndarray) else each for each in arguments]
            if self._budget:
                check(np.asarray(both[1](*resident)))
            hand, automatic = _best_times(both, resident)
            self._ratios[benchmark.name] = automatic / hand
            yield "written ms", hand * 1e3
            yield "tuned ms" if self._budget else "untuned ms", automatic * 1e3
            yield "ratio", automatic / hand
            yield "scheduling s", seconds

        return replace(case, schedule=untuned, peer=None, extras=extras)

    def summary(self) -> Case:
        def extras(device: pu.Device, torch: Any) -> Iterator[tuple[str, float]]:
            yield "pipelines", len(self._ratios)
            if self._ratios:
                worst = max(self._ratios, key=self._ratios.__getitem__)
                yield "geometric mean ratio", statistics.geometric_mean(self._ratios.values())
                yield f"worst ratio ({worst})", self._ratios[worst]

        nothing = pu.Func("nothing", ())
        nothing[()] = 0
        return Case("of those above", pu.Pipeline("nothing", [], nothing), extras=extras)


def _best_times(programs: list[pu.Compiled], arguments: list[Any]) -> list[float]:
    """They take turns for a while, so that both are seen once the device's clocks are up."""
    rounds, start = list[list[float]](), time.monotonic()
    while len(rounds) < 2 or time.monotonic() - start < _WARM_SECONDS:
        rounds.append([each.time(*arguments) for each in programs])
    return [min(times) for times in zip(*rounds)]
