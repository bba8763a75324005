"""A kernel's description as text: its loops, with each stage inside the loop where it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...ir import index as ix
from ...ir.bounds import Box
from ...ir.node import Node
from ..plan.loops import Role
from .description import KernelDescription, KernelLoop, StageInstance

_WIDEST = 60


@dataclass
class _Branch:
    """A line and those indented under it. Branches are shown in the order of the last stage in each."""

    line: str
    last_stage: int = 0
    inside: dict[KernelLoop | StageInstance, _Branch] = field(default_factory=dict)

    def lines(self, margin: str) -> Iterator[str]:
        if self.line:
            yield margin + self.line
            margin += "  "
        for branch in sorted(self.inside.values(), key=lambda branch: branch.last_stage):
            yield from branch.lines(margin)


def in_running_order(kernel: KernelDescription) -> list[StageInstance]:
    """Its stages, producers first."""
    positions = {each.function: position for position, each in enumerate(kernel.realizations)}

    def rank(instance: StageInstance) -> tuple[int, bool, int]:
        function, number = instance.function, instance.nest.stage.number
        if function.is_state and number:  # A fold's states change at the end of its step.
            return max([n for each, n in positions.items() if function.fold in each.folds], default=0), True, 0
        return positions.get(function, len(positions)), instance is kernel.root, number

    return sorted(kernel.stages, key=rank)


def format_loops(kernel: KernelDescription, at_sizes: Callable[[Node], Node] | None = None, boxes: bool = False) -> str:
    """`at_sizes` puts in the sizes of a call. With `boxes`, storage is shown with its bounds, not only its shape."""

    def shown(node: Node) -> str:
        text = str(at_sizes(node) if at_sizes else node)
        return text if len(text) <= _WIDEST else text[:_WIDEST] + "…"

    root, headings = _Branch(""), dict[KernelLoop, str]()
    for each in kernel.realizations:
        types, box = ", ".join(dtype.name for dtype in each.function.dtypes), each.region.stored_box
        storage = f"{each.region.space.value} {types}[{', '.join(shown(span.extent) for span in box)}]"
        bounds = f" over {format_box(each.region.box)}" if boxes else ""
        headings |= {stage.loops[0]: f"compute {stage.nest.stage.name} in {storage}{bounds}:" for stage in each.stages}
    for number, instance in enumerate(in_running_order(kernel)):
        branch = root
        for loop in instance.path:
            branch = branch.inside.setdefault(loop, _Branch(headings.get(loop) or _loop_line(loop, shown)))
            branch.last_stage = number
        branch.inside[instance] = _Branch(_definition_line(instance), number)
    return "\n".join(root.lines(""))


def format_box(box: Box) -> str:
    return " × ".join(f"[{span.lo}, {span.hi}]" for span in box) or "()"


def _loop_line(loop: KernelLoop, shown: Callable[[Node], str]) -> str:
    if not loop.name or (loop.extent is ix.ONE and loop.role not in (Role.BLOCK, Role.TILE)):
        return ""
    return f"{loop.role.value} {loop.name} < {shown(loop.extent)}:"


def _definition_line(instance: StageInstance) -> str:
    nest, stage = instance.nest, instance.nest.stage
    names: dict[Node, str] = {axis.var: axis.name for axis in stage.axes}
    line = f"{stage.function.name}[{', '.join(names.get(index, '…') for index in stage.indices)}]"
    if stage.number:
        line += " updated"
    if producers := nest.producers():
        line += f" from {', '.join(each.name for each in producers)}"
    if instance.tile is not None:
        unit = instance.tile.unit
        line += f", on {unit.rows}×{unit.columns}×{unit.depth} matrix units" if unit else ", in register tiles"
    if nest.destination is not stage.function:
        line += f", then stored as {nest.destination.name}"
    return f"{line}, atomically" if nest.atomic else line
