"""Reads and writes whole .pum texts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.runtime.errors import FormatError, ScheduleError

from ..pipeline import Outputs, Pipeline, as_pipeline
from ..schedule import Schedule
from .document import Document, Text, suggestion
from .read_pipeline import PipelineReader
from .read_schedule import ScheduleReader
from .syntax import PipelineSyntax, ScheduleSyntax
from .write_pipeline import write_pipeline
from .write_schedule import write_schedule


class Scheduled(NamedTuple):
    pipeline: Pipeline
    schedule: Schedule | None


@dataclass(frozen=True)
class Parsed:
    """What a text defines. `parsed[name]` is a (pipeline, schedule) pair, and with one pipeline so is `parsed` itself.

    A pipeline without a schedule block has the schedule None, which asks for an automatic one.
    """

    pipelines: dict[str, Pipeline]
    schedules: dict[str, Schedule]

    def __getitem__(self, name: str | int) -> Any:
        if isinstance(name, int):
            return self._only()[name]
        if name not in self.pipelines:
            raise FormatError(f"The text has no pipeline {name!r}. Choose from: {', '.join(self.pipelines)}.")
        return Scheduled(self.pipelines[name], self.schedules.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self.pipelines

    def __iter__(self) -> Iterator[Any]:
        return iter(self._only())

    @property
    def pipeline(self) -> Pipeline:
        return self._only().pipeline

    @property
    def schedule(self) -> Schedule | None:
        return self._only().schedule

    def _only(self) -> Scheduled:
        (name, pipeline), *others = self.pipelines.items()
        if others:
            raise FormatError(f"The text has the pipelines {', '.join(self.pipelines)}. Choose one, as in [{name!r}].")
        return Scheduled(pipeline, self.schedules.get(name))


def parse(text: Text, filename: str | None = None) -> Parsed:
    """Reads .pum text, its bytes, or the file at a Path. `filename` is the name for errors to give."""
    from .grammar import parse_document  # It imports lark, which only reading needs.

    if isinstance(text, str) and text.endswith(".pum") and "{" not in text:
        raise FormatError(f"A string is read as the text itself. To read a file, pass pathlib.Path({text!r:.200}).")
    document = Document(text, filename)
    blocks = parse_document(document)
    parsed, scopes = Parsed({}, {}), {}
    for block in blocks:
        if isinstance(block, PipelineSyntax):
            if (name := block.name.value) in scopes:
                raise document.error(block.name, f"there is already a pipeline {name}; rename one")
            reader = PipelineReader(document, block)
            parsed.pipelines[name], scopes[name] = reader.read(), reader.scope
    if not scopes:
        raise FormatError(
            f"{document.filename} has no pipeline. Write `pipeline name(inputs) -> outputs {{ ... }}`, "
            "or read a schedule alone with Schedule.from_text."
        )
    for block in blocks:
        if isinstance(block, ScheduleSyntax):
            if block.name is None and len(scopes) > 1:
                raise document.error(block.at, f"say which pipeline this schedules: {', '.join(scopes)}")
            name = block.name.value if block.name else next(iter(scopes))
            if name not in scopes:
                hint = suggestion(name, scopes, f"the text has {', '.join(scopes)}")
                raise document.error(block.name or block.at, f"there is no pipeline {name}; {hint}")
            if name in parsed.schedules:
                raise document.error(block.at, f"{name} already has a schedule; join the two blocks")
            parsed.schedules[name] = Schedule()
            ScheduleReader(document, parsed.pipelines[name], scopes[name], parsed.schedules[name]).read(block.body)
    return parsed


def to_text(outputs: Outputs, schedule: Schedule | None = None) -> str:
    """The pipeline, and the schedule if there is one, as .pum text that `parse` reads back to the same program."""
    if not isinstance(schedule, Schedule | None):
        raise ScheduleError(f"schedule must be a pu.Schedule, not {schedule!r:.60}.")
    pipeline = as_pipeline(outputs)
    return write_pipeline(pipeline) + ("" if schedule is None else write_schedule(schedule, pipeline))
