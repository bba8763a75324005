"""One run of the tuner: proposes, builds, measures and checks candidates until its time is up."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pumice.runtime.errors import ArgumentError
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable

from ..autoschedule import records
from ..autoschedule.choices import Choices
from ..frontend.pipeline import Pipeline
from .candidates import Builder, Candidate
from .strategy import Search
from .trials import Bench

_IN_FLIGHT = 4  # each more is proposed with less knowledge of those before it
_GAIN, _NARROW_LOSS = 0.995, 1.5
_SHARE_FOR_CHECKS = 0.25


@dataclass
class Outcome:
    """The best schedule so far, as text. Times are device seconds for a call."""

    schedule: str = ""
    seconds: float = math.inf
    untuned_seconds: float = math.inf
    candidates: int = 0
    wrong: int = 0  # candidates that were faster, but failed the check
    path: Path | None = None


class Session:
    def __init__(
        self, pipeline: Pipeline, sizes: Mapping[str, int], bench: Bench, device: Device, executor: Executor | None,
        save: bool,
    ) -> None:  # fmt: skip
        self._pipeline, self._sizes, self._bench, self._device, self._save = pipeline, dict(sizes), bench, device, save
        self._builder, self._search = Builder(pipeline, device.target, sizes, executor), Search()
        self._in_flight = 1 if executor is None else _IN_FLIGHT
        self._check_seconds = 0.0  # what it last took to build, time and check a possible winner
        self.outcome, self._winner = Outcome(), Choices()

    def run(self, budget: float, report: Callable[[Outcome], None]) -> None:
        deadline = time.monotonic() + budget
        self._start()
        pending: dict[Future[Candidate], bool] = {}
        unconfirmed, confirmed_at = False, time.monotonic()
        try:
            while (left := deadline - self._check_seconds - time.monotonic()) > 0:
                while len(pending) < self._in_flight and (proposal := self._search.propose()):
                    pending[self._builder.submit(proposal[0])] = proposal[1]
                done = wait(pending, left, FIRST_COMPLETED).done
                if not done:
                    break
                future = done.pop()
                unconfirmed |= self._try(future.result(), as_whole=pending.pop(future))
                if unconfirmed and (time.monotonic() - confirmed_at) * _SHARE_FOR_CHECKS > self._check_seconds:
                    self._confirm(self._search.best)
                    unconfirmed, confirmed_at = False, time.monotonic()
                report(self.outcome)
        finally:
            for future in pending:
                future.cancel()
        if unconfirmed:
            self._confirm(self._search.best)

    def _start(self) -> None:
        """The untuned schedule comes first, and then whatever earlier runs found."""
        self._confirm({})
        if self.outcome.wrong:
            raise ArgumentError("check= rejects the result of the untuned schedule. Correct it, or the pipeline.")
        self.outcome.untuned_seconds = self.outcome.seconds
        target = self._device.target
        earlier = [each for each in records.read_records(self._pipeline, target) if each.sizes == self._sizes]
        if earlier:
            self._confirm(records.from_rows(earlier[0].choices))
        self._record()

    def _confirm(self, settings: Mapping[Any, Any]) -> None:
        start = time.monotonic()
        self._try(self._builder.build(settings), as_whole=True)
        self._check_seconds = time.monotonic() - start

    def _try(self, candidate: Candidate, as_whole: bool) -> bool:
        """Says whether it showed a better way to run some kernel, which no winner has yet."""
        outcome = self.outcome
        if candidate.code is None or candidate.schedule == outcome.schedule:
            return False
        outcome.candidates += 1
        executable = Executable(self._builder.program(candidate.code), self._device)
        if as_whole:
            seconds = self._bench.time(executable)
            if seconds >= _GAIN * outcome.seconds:
                if seconds < _NARROW_LOSS * outcome.seconds:
                    self._search.look_past(candidate.choices)
                return False
            if not self._bench.is_right(executable):
                outcome.wrong += 1
                return False
            outcome.schedule, outcome.seconds, self._winner = candidate.schedule, seconds, candidate.choices
            self._search.adopt(candidate.choices)
            if outcome.untuned_seconds < math.inf:
                self._record()
        return self._search.observe(candidate.choices, self._bench.profile(executable))

    def _record(self) -> None:
        if self._save:
            outcome, kernels = self.outcome, set(self._winner.subjects.values())
            taken = {key: options[0] for key, options in self._winner.options.items()}
            record = records.Record(self._sizes, outcome.schedule, outcome.seconds, records.to_rows(taken))
            shared = {key: value for key, value in taken.items() if key[0] in kernels}
            outcome.path = records.save(self._pipeline, self._device.target, record, shared)
