"""The tuner against written schedules. Each pipeline is tuned for 20 s, and nothing is saved."""

from __future__ import annotations

import pumice as pu

from ..comparison import ScheduleComparison, written
from ..registry import Benchmark, Case, benchmark

_comparison = ScheduleComparison(budget=20)


def _register(original: Benchmark) -> None:
    @benchmark(f"tuned_{original.name}", summary=f"{original.name} after tuning, beside its written schedule.")
    def make(target: pu.Target) -> Case:
        return _comparison.case(original, target)


for _original in written():
    _register(_original)


@benchmark("tuned_summary")
def summary(target: pu.Target) -> Case:
    """The mean and the worst of the tuned ratios."""
    return _comparison.summary()
