"""A schedule's statements to a Schedule."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pumice.runtime.errors import FormatError, ScheduleError

from ..directives import DirectiveList, StageSchedule
from ..pipeline import Pipeline
from ..sources import Source
from ..variables import Param, Size
from .document import Document, Text, Token, suggestion
from .evaluate import SyntaxEvaluator
from .syntax import Chain, ModuleSyntax, ScheduleSyntax, Statement, Trailer
from .vocabulary import directives


def read_schedule_text(text: Text, pipeline: Pipeline, schedule: DirectiveList) -> None:
    """Reads bare directives, a text's one schedule block, or of several the one that has the pipeline's name."""
    from .grammar import parse_document  # It imports lark, which only reading needs.

    document = Document(text)
    outer = parse_document(document, bare_directives=True)
    inner = [member for block in outer if isinstance(block, ModuleSyntax) for member in block.members]
    blocks = [block for block in (*outer, *inner) if isinstance(block, ScheduleSyntax)]
    if len(blocks) > 1:
        blocks = [block for block in blocks if block.name and block.name.value == pipeline.name]
    if len(blocks) != 1:
        raise FormatError(f"{document.filename} needs exactly one block `schedule {pipeline.name} {{ ... }}`.")
    ScheduleReader(document, pipeline, {}, schedule).read(blocks[0].body)


class ScheduleReader(SyntaxEvaluator):
    error_kind = ScheduleError
    unknown_name_hint = "a schedule knows its pipeline's Funcs, inputs and sizes"

    def __init__(
        self, document: Document, pipeline: Pipeline, written: Mapping[str, Any], schedule: DirectiveList
    ) -> None:
        """`written` is the scope of the pipeline's text, if it came from text."""
        super().__init__(document)
        self.scope |= {name: Size(name) for name in pipeline.sizes}
        self.scope |= {argument.name: argument for argument in pipeline.inputs if isinstance(argument, Param)}
        self.scope |= {name: source for source, name in pipeline.names.items()}
        self.scope |= {name: value for name, value in written.items() if isinstance(value, Source)}
        self._schedule = schedule
        self._new_name: dict[str, str] = {}

    def read(self, statements: list[Statement]) -> None:
        for statement in statements:
            if statement.kind == "yield" or statement.block is not None:
                raise self.error(statement.value, "a fold belongs in the pipeline, not in its schedule")
            if statement.kind == "assignment":
                self._new_name = {"name": self.targets(statement)[0].value}
                for name, value in self.unpacked(statement, self.value(statement.value)):
                    self.bind(name, value)
            else:
                self._new_name = {}
                result = self.value(statement.value)
                if not isinstance(statement.value, Chain) or not isinstance(result, Source | StageSchedule):
                    raise self.error(statement.value, "this does nothing; write a directive such as f.compute_root()")

    def call_function(self, name: Token, call: Trailer) -> Any:
        if name.value in ("stage", "clone"):
            return self.call(name, getattr(DirectiveList, name.value), call, self._schedule, **self._new_name)
        if name.value in directives():
            raise self.error(name, f"{name.value} needs a Func to act on, as in f.{name.value}(...)")
        result = super().call_function(name, call)
        if isinstance(result, Source):
            raise self.error(
                name, f"{name.value} makes a Func, so it belongs in the pipeline; only stage and clone do that here"
            )
        return result

    def member(self, subject: Any, name: Token, call: Trailer | None) -> Any:
        if not isinstance(subject, Source | StageSchedule) or (call is None and name.value in ("shape", "dtype")):
            return super().member(subject, name, call)
        if name.value == "first" and call is None and isinstance(subject, Source):
            return self._schedule[subject]
        if name.value not in directives():
            hint = suggestion(name.value, directives(), f"directives are {', '.join(directives())}")
            hint = "write `copy = stage(f, in_=consumer)`" if name.value in ("stage", "in") else hint
            raise self.error(name, f"there is no directive {name.value}; {hint}")
        if call is None:
            raise self.error(name, f"a directive needs its brackets: {name.value}(...)")
        stage = self._schedule[subject] if isinstance(subject, Source) else subject
        return self.call(name, directives()[name.value], call, stage, **self._new_name)
