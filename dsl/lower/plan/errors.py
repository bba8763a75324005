"""Schedule errors, which name the directive and its line, show the loops, and list what would be legal."""

from __future__ import annotations

from collections.abc import Iterable
from textwrap import indent

from pumice.runtime.errors import ScheduleError

from ...frontend.directives import Directive
from ...frontend.sources import Source
from .loops import LoopNest


def _argument(value: object) -> str:
    if isinstance(value, tuple):
        return _argument(value[0]) if len(value) == 1 else f"({', '.join(map(_argument, value))})"
    return value.name if isinstance(value, Source) else str(value)


def format_directive(directive: Directive) -> str:
    update = f".update({directive.definition - 1})" if directive.definition else ""
    args = directive.args
    if directive.name in ("compute_at", "store_at", "compute_with"):
        args = args[::2]
    shown = [_argument(arg) for arg in args if arg is not None and arg != "guard" and arg is not True]
    return f"{directive.subject.name}{update}.{directive.name}({', '.join(shown)})"


def schedule_error(
    directive: Directive | None, problem: str, nest: LoopNest | None = None, choices: Iterable[str] = ()
) -> ScheduleError:
    if directive is not None:
        message = f"{directive.where}: {format_directive(directive)}: {problem}"
    else:
        message = f"{nest.stage.where}: {problem}" if nest else problem
    if nest is not None:
        message += "\nThe loop nest:\n" + indent(nest.format(), "  ")
    if listed := list(dict.fromkeys(choices)):
        message += "\nLegal choices:\n" + indent("\n".join(listed), "  ")
    return ScheduleError(message)
