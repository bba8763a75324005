"""A kernel's loop nest as text, with each stage inside the loop where it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..ir import index as ix
from ..ir.node import Node
from ..lower.nests.instance import Instance, Level
from ..lower.plan.loops import Role
from ..lower.plan.model import producers
from .outline import Outline

_WIDEST = 60


@dataclass
class _Branch:
    """A line and those indented under it. Branches run in the order of the last stage in each."""

    line: str
    last_stage: int = 0
    inside: dict[Level | Instance, _Branch] = field(default_factory=dict)

    def lines(self, indent: str) -> Iterator[str]:
        if self.line:
            yield indent + self.line
        for branch in sorted(self.inside.values(), key=lambda branch: branch.last_stage):
            yield from branch.lines(indent + "  " * bool(self.line))


def loop_nest(outline: Outline, at_sizes: Callable[[Node], Node]) -> str:
    def shown(node: Node) -> str:
        text = str(at_sizes(node))
        return text if len(text) <= _WIDEST else text[:_WIDEST] + "…"

    root, headings = _Branch(""), dict(_storage_headings(outline, shown))
    for number, instance in enumerate(outline.instances):
        branch = root
        for level in instance.path:
            branch = branch.inside.setdefault(level, _Branch(headings.get(level) or _loop_line(level, shown)))
            branch.last_stage = number
        branch.inside[instance] = _Branch(_definition_line(instance), number)
    return "\n".join(root.lines(""))


def _storage_headings(outline: Outline, shown: Callable[[Node], str]) -> Iterator[tuple[Level, str]]:
    for instance in outline.instances:
        if local := outline.realization.locals.get(instance.placement):
            types = ", ".join(dtype.name for dtype in instance.placement.field.dtypes)
            extents = ", ".join(shown(span.extent) for span in local.stored)
            yield instance.levels[0], f"compute {instance.nest.stage.name} in {local.space.value} {types}[{extents}]:"


def _loop_line(level: Level, shown: Callable[[Node], str]) -> str:
    if not level.loop.name or (level.extent is ix.ONE and level.role not in (Role.BLOCK, Role.TILE)):
        return ""
    return f"{level.role.value} {level.loop.name} < {shown(level.extent)}:"


def _definition_line(instance: Instance) -> str:
    nest, stage = instance.nest, instance.nest.stage
    names = {axis.var: axis.name for axis in stage.axes}
    indices = ", ".join(names.get(index, "…") for index in stage.indices)
    read = ", ".join(each.name for each in producers(nest))
    line = f"{stage.field.name}[{indices}]" + " updated" * bool(stage.number) + f" from {read}" * bool(read)
    if instance.tile is not None:
        unit = instance.tile.unit
        line += f", on {unit.rows}×{unit.columns}×{unit.depth} matrix units" if unit else ", in register tiles"
    if nest.target is not stage.field:
        line += f", then stored as {nest.target.name}"
    return line + ", atomically" * bool(nest.atomic)
