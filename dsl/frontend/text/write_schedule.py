"""A Schedule as text: one chain of directives a line, in their original order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pumice.runtime.errors import ScheduleError

from ...ir.node import Node
from ..directives import Directive, DirectiveList
from ..pipeline import Pipeline, unique_names, upstream
from ..sources import Source
from .vocabulary import Kind, Namer, directives, listing, literal, signature, spelling
from .write_expressions import ExpressionWriter

StageVariant = tuple[Source, int, tuple[Node, ...]]  # a Func, one of its definitions, and a specialization of that


def write_schedule(schedule: DirectiveList, pipeline: Pipeline | None) -> str:
    lines = _ScheduleWriter(schedule, pipeline).lines
    return "\n".join([f"schedule {spelling(pipeline.name)} {{" if pipeline else "schedule {", *lines, "}\n"])


def _mentioned(schedule: DirectiveList) -> set[Source]:
    found = set()
    for directive in schedule.directives:
        found.add(directive.subject)
        for argument in directive.args:
            found.update(
                item for item in (argument if isinstance(argument, tuple) else (argument,)) if isinstance(item, Source)
            )
    return found


def _refuse_strangers(schedule: DirectiveList, pipeline: Pipeline, mentioned: set[Source]) -> None:
    """The pipeline's text has only what its outputs use, so nothing else could be read back."""
    derived = {each.subject for each in schedule.directives if each.name in ("stage", "clone")}
    derived |= {each.args[-1] for each in schedule.directives if each.name == "rfactor"}
    if strangers := mentioned - pipeline.names.keys() - derived:
        first = min(strangers, key=lambda source: source.serial)
        raise ScheduleError(
            f"{first.name} ({first.where}) is scheduled, but no output of {pipeline.name} uses it. "
            "Use it, or drop its directives."
        )


class _ScheduleWriter:
    def __init__(self, schedule: DirectiveList, pipeline: Pipeline | None) -> None:
        mentioned = _mentioned(schedule)
        if pipeline is None:
            self._names = unique_names(upstream(mentioned))
            conditions = [arg for each in schedule.directives for arg in each.args if isinstance(arg, Node)]
            scalars = [symbol.name for condition in conditions for symbol in condition.free]
        else:
            _refuse_strangers(schedule, pipeline, mentioned)
            scalars = [*pipeline.sizes, *[argument.name for argument in pipeline.inputs]]
            derived = unique_names(mentioned - pipeline.names.keys(), [*pipeline.names.values(), *scalars])
            self._names = pipeline.names | derived
        self.lines: list[str] = []
        self._namer = Namer([*self._names.values(), *scalars])
        self._expressions = ExpressionWriter(self.lines, self._namer, {}, {})
        self._variants: dict[StageVariant, str] = {}
        self._open: StageVariant | None = None  # the stage that the last line's chain ends in
        for directive in schedule.directives:
            self._write(directive)

    def _write(self, directive: Directive) -> None:
        stage, args = (directive.subject, directive.definition, directive.variant), directive.args
        if directive.name == "stage":
            call = self._call("stage", DirectiveList.stage, (args[0], args[1] or None, args[2]))
            self._bind(self._names[directive.subject], call)
        elif directive.name == "clone":
            self._bind(self._names[directive.subject], self._call("clone", DirectiveList.clone, args))
        elif directive.name == "rfactor":
            self._bind(self._names[args[-1]], self._stage(stage) + self._method("rfactor", args[:-1]))
        elif directive.name == "specialize":
            name = self._namer.fresh(f"{self._names[directive.subject]}_case", separator="")
            self._bind(name, self._stage(stage) + self._method("specialize", args))
            self._variants[directive.subject, directive.definition, (*directive.variant, args[0])] = name
        elif stage == self._open:
            self.lines[-1] += self._method(directive.name, args)
        else:
            self.lines.append(f"    {self._stage(stage)}{self._method(directive.name, args)}")
            self._open = stage

    def _bind(self, name: str, value: str) -> None:
        self.lines.append(f"    {spelling(name)} = {value}")
        self._open = None

    def _stage(self, stage: StageVariant) -> str:
        source, definition, variant = stage
        if stage in self._variants:
            return spelling(self._variants[stage])
        text = spelling(self._names[source]) + (f".update({definition - 1})" if definition else "")
        return text + "".join(self._method("specialize", (condition,)) for condition in variant)

    def _method(self, name: str, args: tuple[Any, ...]) -> str:
        return "." + self._call(name, directives()[name], args)

    def _call(self, name: str, method: Callable[..., Any], args: tuple[Any, ...]) -> str:
        """A Directive's arguments are its method's, in order, except that a level is a Func and then a definition."""
        expected, remaining, parts = signature(method), list(args), []
        by_keyword = False
        for parameter in expected.parameters:
            kind = expected.kinds[parameter.name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                parts += [self._argument(value, kind) for value in remaining]
                remaining = []
            elif kind == "level":
                source, definition, *remaining = remaining
                parts.append(self._stage((source, definition or 0, ())) + (".first" if definition == 0 else ""))
            elif remaining and (value := remaining.pop(0)) != parameter.default:
                if isinstance(value, tuple) and len(value) == 1 and " | " in parameter.annotation:
                    (value,) = value  # it takes one or several
                by_keyword |= parameter.default is not parameter.empty and type(value) is not int
                parts.append((f"{parameter.name}=" if by_keyword else "") + self._argument(value, kind))
            else:
                by_keyword = True
        return f"{name}({', '.join(parts)})"

    def _argument(self, value: Any, kind: Kind) -> str:
        if isinstance(value, tuple):
            return listing(self._argument(item, kind) for item in value)
        if isinstance(value, Source):
            return spelling(self._names[value])
        if isinstance(value, Node):
            return self._expressions.write([value])[0]
        return spelling(value) if kind == "loop" else literal(value)
