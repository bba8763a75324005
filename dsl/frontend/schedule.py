"""Schedules. The directives themselves are in `directives.py`; this adds their form as text."""

from __future__ import annotations

from .directives import DirectiveList
from .pipeline import Outputs, as_pipeline
from .text.read_schedule import read_schedule_text
from .text.write_schedule import write_schedule


class Schedule(DirectiveList):
    """How a pipeline is computed: `s[f]` schedules a Func. A schedule changes speed, never meaning."""

    def to_text(self, outputs: Outputs | None = None) -> str:
        """The schedule in the .pum language. With `outputs`, Funcs have the names that they have in that pipeline."""
        return write_schedule(self, None if outputs is None else as_pipeline(outputs))

    @staticmethod
    def from_text(text: str, outputs: Outputs) -> Schedule:
        """The schedule that `to_text` printed, for the Funcs of this pipeline."""
        schedule = Schedule()
        read_schedule_text(text, as_pipeline(outputs), schedule)
        return schedule

    def __str__(self) -> str:
        return self.to_text()
