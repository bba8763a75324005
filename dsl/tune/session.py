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
from .candidates import Candidate, CandidateBuilder
from .local_search import LocalSearch
from .measurement import Measurer

# Candidates being built at once. More would have to be proposed without knowing how the earlier ones did.
_IN_FLIGHT = 4
_GAIN = 0.995  # A winner must take less than this fraction of the best time so far.
_NEAR_MISS = 1.5  # A loser within this factor of the best time is worth following up.
_SHARE_FOR_CHECKS = 0.25  # The most of the budget that goes to confirming winners.


@dataclass
class TuningOutcome:
    """The best schedule so far, as text. Times are device seconds for a call."""

    schedule: str = ""
    seconds: float = math.inf
    untuned_seconds: float = math.inf
    candidates: int = 0
    wrong: int = 0  # How many candidates were faster, but failed the check.
    path: Path | None = None


class TuningSession:
    def __init__(
        self, pipeline: Pipeline, sizes: Mapping[str, int], measurer: Measurer, device: Device,
        executor: Executor | None, save: bool,
    ) -> None:  # fmt: skip
        self._pipeline, self._sizes, self._save = pipeline, dict(sizes), save
        self._measurer, self._device = measurer, device
        self._builder, self._search = CandidateBuilder(pipeline, device.target, sizes, executor), LocalSearch()
        self._in_flight = 1 if executor is None else _IN_FLIGHT
        self._check_seconds = 0.0  # How long the last possible winner took to build, time and check.
        self.outcome, self._winner = TuningOutcome(), Choices()

    def run(self, budget: float, report: Callable[[TuningOutcome], None]) -> None:
        """Tries candidates for `budget` seconds, and calls `report` after each.

        Most candidates are only profiled, which shows the best options for each kernel. From time to time, and at the
        end, those options are confirmed: built as one schedule, timed end to end, and checked. Only a confirmed
        schedule can win, so the loop stops early enough to leave time for the last confirmation.
        """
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
                unconfirmed |= self._try(future.result(), is_end_to_end=pending.pop(future))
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
        """Measures the untuned schedule, and then the winner of any earlier run for these sizes."""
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
        self._try(self._builder.build(settings), is_end_to_end=True)
        self._check_seconds = time.monotonic() - start

    def _try(self, candidate: Candidate, is_end_to_end: bool) -> bool:
        """Measures a candidate. Returns whether it ran some kernel faster than before, which needs confirming."""
        outcome = self.outcome
        if candidate.code is None or candidate.schedule == outcome.schedule:
            return False
        outcome.candidates += 1
        executable = Executable(self._builder.program(candidate.code), self._device)
        if is_end_to_end:
            seconds = self._measurer.time(executable)
            if seconds >= _GAIN * outcome.seconds:
                if seconds < _NEAR_MISS * outcome.seconds:
                    self._search.note_near_miss(candidate.choices)
                return False
            if not self._measurer.is_right(executable):
                outcome.wrong += 1
                return False
            outcome.schedule, outcome.seconds, self._winner = candidate.schedule, seconds, candidate.choices
            self._search.adopt(candidate.choices)
            if outcome.untuned_seconds < math.inf:
                self._record()
        return self._search.observe(candidate.choices, self._measurer.profile(executable))

    def _record(self) -> None:
        if self._save:
            outcome, kernels = self.outcome, set(self._winner.subjects.values())
            taken = {key: options[0] for key, options in self._winner.options.items()}
            record = records.TuningRecord(self._sizes, outcome.schedule, outcome.seconds, records.to_rows(taken))
            shared = {key: value for key, value in taken.items() if key[0] in kernels}
            outcome.path = records.save(self._pipeline, self._device.target, record, shared)
