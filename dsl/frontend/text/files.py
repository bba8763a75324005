"""Reads and writes whole .pum texts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pumice.runtime.errors import FormatError, ScheduleError

from ..module import Module
from ..pipeline import Outputs, Pipeline, as_pipeline
from ..schedule import Schedule
from .document import Document, Text, suggestion
from .read_pipeline import PipelineReader
from .read_schedule import ScheduleReader
from .syntax import ModuleSyntax, PipelineSyntax, ScheduleSyntax, Statement
from .write_module import write_module
from .write_pipeline import write_pipeline
from .write_schedule import write_schedule


class Scheduled(NamedTuple):
    pipeline: Pipeline
    schedule: Schedule | None


class ScheduledModule(NamedTuple):
    module: Module
    schedules: dict[str, Schedule]


@dataclass(frozen=True)
class Parsed:
    """What a text defines. `parsed[name]` is a (pipeline, schedule) pair, and with one pipeline so is `parsed` itself.

    A pipeline without a schedule block has the schedule None, which asks for an automatic one. A module's pair has the
    module, and a dict of its entries' schedules.
    """

    pipelines: dict[str, Pipeline]
    schedules: dict[str, Schedule]
    modules: dict[str, ScheduledModule] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.pipelines, *self.modules]

    def __getitem__(self, name: str | int) -> Any:
        if isinstance(name, int):
            return self._only()[name]
        if name not in self:
            raise FormatError(f"The text has no pipeline {name!r}. Choose from: {', '.join(self.names)}.")
        return self.modules.get(name) or Scheduled(self.pipelines[name], self.schedules.get(name))

    def __contains__(self, name: object) -> bool:
        return name in self.pipelines or name in self.modules

    def __iter__(self) -> Iterator[Any]:
        return iter(self._only())

    @property
    def pipeline(self) -> Pipeline:
        return self._only_pipeline().pipeline

    @property
    def schedule(self) -> Schedule | None:
        return self._only_pipeline().schedule

    def _only(self) -> Scheduled | ScheduledModule:
        name, *others = self.names
        if others:
            raise FormatError(f"The text has the pipelines {', '.join(self.names)}. Choose one, as in [{name!r}].")
        return self.modules.get(name) or Scheduled(self.pipelines[name], self.schedules.get(name))

    def _only_pipeline(self) -> Scheduled:
        if isinstance(only := self._only(), ScheduledModule):
            raise FormatError("The text is a module. Write `module, schedules = pu.parse(...)`.")
        return only


def parse(text: Text, filename: str | None = None) -> Parsed:
    """Reads .pum text, its bytes, or the file at a Path. `filename` is the name for errors to give."""
    from .grammar import parse_document  # It imports lark, which only reading needs.

    if isinstance(text, str) and text.endswith(".pum") and "{" not in text:
        raise FormatError(f"A string is read as the text itself. To read a file, pass pathlib.Path({text!r:.200}).")
    document = Document(text, filename)
    blocks = parse_document(document)
    if all(isinstance(block, ScheduleSyntax) for block in blocks):
        raise FormatError(
            f"{document.filename} has no pipeline. Write `pipeline name(inputs) -> outputs {{ ... }}`, "
            "or read a schedule alone with Schedule.from_text."
        )
    parsed = _read_pipelines(document, blocks, {})
    for block in blocks:
        if isinstance(block, ModuleSyntax):
            if block.name.value in parsed:
                raise document.error(block.name, f"there is already a {block.name.value}; rename one")
            parsed.modules[block.name.value] = _read_module(document, block)
    return parsed


def _read_pipelines(document: Document, blocks: Sequence[object], shared: Mapping[str, Any]) -> Parsed:
    """Reads the pipelines and the schedules among the blocks of a file or of a module."""
    parsed, scopes = Parsed({}, {}), {}
    for block in blocks:
        if isinstance(block, PipelineSyntax):
            if (name := block.name.value) in scopes:
                raise document.error(block.name, f"there is already a pipeline {name}; rename one")
            reader = PipelineReader(document, block, shared)
            parsed.pipelines[name], scopes[name] = reader.read(), reader.scope
    for block in blocks:
        if isinstance(block, ScheduleSyntax):
            if not scopes:
                raise document.error(block.at, "a schedule stands beside its pipeline; move it inside the module")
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


def _read_module(document: Document, syntax: ModuleSyntax) -> ScheduledModule:
    if not any(isinstance(member, PipelineSyntax) for member in syntax.members):
        raise document.error(syntax.name, "this module has no entries; write `pipeline name(...) -> ... { }` in it")
    statements = [member for member in syntax.members if isinstance(member, Statement)]
    reader = PipelineReader(document, PipelineSyntax(syntax.name, [], [], False, statements))
    inside = _read_pipelines(document, syntax.members, reader.read_shared())
    module = reader.attempt(syntax.name, Module, syntax.name.value, list(inside.pipelines.values()))
    return ScheduledModule(module, inside.schedules)


def to_text(outputs: Outputs | Module, schedule: Schedule | Mapping[str, Schedule | None] | None = None) -> str:
    """A pipeline or a module, and any schedules, as .pum text that `parse` reads back to the same program."""
    if isinstance(outputs, Module):
        return write_module(outputs, outputs.checked_schedules(schedule))
    if not isinstance(schedule, Schedule | None):
        raise ScheduleError(f"schedule must be a pu.Schedule, not {schedule!r:.60}.")
    pipeline = as_pipeline(outputs)
    return write_pipeline(pipeline) + ("" if schedule is None else write_schedule(schedule, pipeline))
