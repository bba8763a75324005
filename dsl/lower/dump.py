"""PUMICE_DUMP: the IR after each pass, as text, in a file for each pass."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

from pumice.runtime.errors import ArgumentError

from ..ir import index as ix
from ..ir.buffers import format_guard
from ..ir.listing import format_kernel
from .analysis.algorithm import Algorithm, FoldLoop, Stage
from .describe.outline import format_box, format_loops
from .launch.tasks import HostLoop, Launch, Relaunch, Task, Transfer
from .plan.placements import LoopLevel, Placement, Plan


def dump_folder() -> Path | None:
    folder = os.environ.get("PUMICE_DUMP")
    return Path(folder) if folder else None


class Dump:
    """The files of one build, such as `blur-15-describe_kernels.txt`. They replace those of an earlier one."""

    def __init__(self, folder: Path, pipeline_name: str) -> None:
        self._folder, self._prefix = folder, re.sub(r"[^\w.]", "_", pipeline_name)[:80]
        self._begun: set[int] = set()

    @staticmethod
    def if_asked(pipeline_name: str) -> Dump | None:
        folder = dump_folder()
        return None if folder is None else Dump(folder, pipeline_name)

    def write(self, number: int, name: str, text: str) -> None:
        """A pass on launches or kernels is written once for each, and they follow each other in its file."""
        path, is_first = self._folder / f"{self._prefix}-{number:02}-{name}.txt", number not in self._begun
        self._begun.add(number)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("w" if is_first else "a", encoding="utf-8", errors="replace") as file:
                file.write(f"{text}\n" if is_first else f"\n{text}\n")
        except OSError as error:
            raise ArgumentError(f"PUMICE_DUMP must name a folder that can be written to, but {error}") from None


def format_algorithm(algorithm: Algorithm) -> str:
    lines = []
    for function in algorithm.functions.values():
        condition = "" if function.is_needed is ix.TRUE else f" if {function.is_needed}"
        lines.append(f"{function.name} over {format_box(function.region)}{condition}")
        lines += [f"  {_format_definition(stage)}" for stage in function.stages]
    return "\n".join([*lines, *[f"require {each.condition}" for each in algorithm.requirements]])


def _format_definition(stage: Stage) -> str:
    indices, values = (", ".join(map(str, each)) for each in (stage.indices, stage.values))
    steps = [f" for {axis.name} in {format_box((axis.span,))}" for axis in stage.axes if axis.dimension is None]
    return f"{stage.function.name}[{indices}] = {values}{''.join(steps)}{format_guard(stage.condition)}"


def format_plan(plan: Plan) -> str:
    lines = []
    for placement in plan.placements.values():
        for nest in placement.nests:
            heading, *loops = nest.format().split("\n")
            lines += [f"{heading} {_format_place(placement)}".rstrip(), *loops]
            inside = "  " * (len(loops) + 1)
            if nest.initial is not None:
                lines.append(f"{inside}starting at {', '.join(map(str, nest.initial))}")
            lines.append(inside + _format_definition(nest.stage))
            if nest.epilogue is not None:
                indices, values = (", ".join(map(str, each)) for each in (nest.destination_indices, nest.epilogue))
                lines.append(f"{inside}then {nest.destination.name}[{indices}] = {values}")
    return "\n".join(lines)


def _format_place(placement: Placement) -> str:
    levels = {"compute_at": placement.compute_level, "store_at": placement.store_level, "with": placement.fused_with}
    words = [f"{word} {_format_level(level)}" for word, level in levels.items() if level is not None]
    return ", ".join([*words, f"in {placement.space.value}"] if placement.space else words)


def _format_level(level: LoopLevel | FoldLoop) -> str:
    if isinstance(level, FoldLoop):
        return f"the fold over {level.axis.name}"
    return f"{level.nest.stage.name}.{level.loop.name if level.loop else 'innermost'}"


def format_tasks(tasks: Sequence[Task]) -> str:
    return "\n\n".join(map(_format_task, tasks))


def _format_task(task: Task) -> str:
    match task:
        case Launch() if task.kernels:
            return "\n".join(map(format_kernel, task.kernels))
        case Launch() if task.descriptions:
            return "\n".join(
                f"kernel {each.name}:\n{indent(format_loops(each, boxes=True), '  ')}" for each in task.descriptions
            )
        case Launch():
            return "\n".join(f"kernel {each.name}" for each in task.plans)
        case Relaunch(original=Launch() as original):
            return f"kernel {task.name}: the same as {original.name}"
        case Transfer():
            return "\n".join(f"copy {c.nbytes} bytes from {c.source} to {c.destination}" for c in task.copies)
        case HostLoop():
            return f"repeat {task.count} times:\n{indent(format_tasks(task.tasks), '  ')}"
    raise AssertionError("Nothing is dumped once launches have been compiled.")
