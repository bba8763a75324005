"""Where a run's time went. It needs no Vulkan."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from ..files import replacing


@dataclass(frozen=True)
class StepTime:
    """A step's median device time. Inside a loop, that is the sum over its `count` turns."""

    name: str
    kernel: int | None  # a position in Program.kernels, or None for a copy
    grid: tuple[int, ...]
    count: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The time of each step of a run. Steps are timed one at a time, so `total` can exceed a real run's time."""

    program: str
    device: str
    steps: tuple[StepTime, ...]
    values: tuple[int, ...] = ()  # Program.values in the call that was timed

    @property
    def total(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __str__(self) -> str:
        total = self.total
        rows = [("step", "grid", "turns", "time (us)", "share")]
        for step in self.steps:
            grid, share = "x".join(map(str, step.grid)), step.seconds / total if total else 0
            rows.append((step.name, grid, str(step.count), f"{step.seconds * 1e6:,.1f}", f"{share:.1%}"))
        rows.append(("total", "", "", f"{total * 1e6:,.1f}", ""))
        first, *widths = (max(map(len, column)) for column in zip(*rows))
        lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)
        return "\n".join([f"{self.program} on {self.device}", *lines])

    __repr__ = __str__

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Returns the steps in the Trace Event Format, which Perfetto opens. Given a path, it saves them there too."""
        events, start = [], 0.0
        for step in self.steps:
            details = {"kernel": step.kernel, "grid": list(step.grid), "count": step.count}
            duration = step.seconds * 1e6
            events.append(
                {"name": step.name, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": duration, "args": details}
            )
            start += duration
        trace = {"traceEvents": events, "otherData": {"program": self.program, "device": self.device}}
        if path is not None:
            with replacing(path) as file:
                file.write(json.dumps(trace).encode())
        return trace
