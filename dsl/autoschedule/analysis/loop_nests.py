"""The stages that are left after inlining, each with what is fused into it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

from ...ir import build
from ...ir.node import Node, Op, walk
from ...lower.analysis.fields import Axis, Field, Stage, calls_in
from ...lower.plan.inline import Inliner
from ...lower.plan.reshaped import inverse_of_read
from ..machine import operations
from .contractions import Contraction, as_contraction
from .epilogues import Epilogue
from .graph import Graph, accumulates


@dataclass(eq=False)
class Work:
    """One loop nest, which stores to `target` at `indices`. `edge` is any initial value and epilogue."""

    stage: Stage
    target: Field
    indices: tuple[Node, ...]
    edge: tuple[Node, ...] = ()
    contraction: Contraction | None = None
    host: Work | None = None  # whose kernel it is computed in, unless it is stored by one of its own
    nested: tuple[Work, ...] = ()  # short reductions that each of its threads does
    inside: tuple[Node, ...] = ()  # their expressions, at its own points

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.stage.axes, *self.nested_steps)

    @property
    def nested_steps(self) -> list[Axis]:
        return [axis for guest in self.nested for axis in guest.steps]

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.stage.expressions, *self.inside)

    @cached_property
    def pure(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.reduction]

    @cached_property
    def steps(self) -> list[Axis]:
        return [axis for axis in self.stage.axes if axis.reduction]

    @cached_property
    def inner_reads(self) -> list[Node]:
        """Its reads of other Funcs at each step."""
        return self._of_others(calls_in(self.expressions) if self.inside else self.stage.calls)

    @cached_property
    def edge_reads(self) -> list[Node]:
        return self._of_others(calls_in(self.edge))

    def _of_others(self, calls: list[Node]) -> list[Node]:
        own = {self.stage.field, *[field for guest in self.nested for field in (guest.target, guest.stage.field)]}
        return [call for call in calls if call.value[0] not in own]

    @property
    def reads(self) -> list[Node]:
        return self.inner_reads + self.edge_reads

    @cached_property
    def operations(self) -> int:
        return operations(self.expressions)

    @cached_property
    def reduces(self) -> bool:
        """Whether it has steps that may be taken in any order, each into a register."""
        return bool(self.steps) and self.stage.reducer is not None and accumulates(self.stage)

    @cached_property
    def structure(self) -> str:
        """The same for nests that differ only in their names and their data, in any process."""
        numbers: dict[object, int] = {axis.var: n for n, axis in enumerate(self.axes)}
        parts: list[object] = [(str(axis.span.extent), axis.reduction) for axis in self.axes]
        for node in walk((*self.expressions, *self.indices, *self.edge)):
            if node not in numbers:
                label = node.value
                if node.op is Op.CALL:
                    is_new = label[0] not in numbers
                    label = numbers.setdefault(label[0], len(numbers)), label[1], is_new and str(label[0].region)
                elif node.op in (Op.SIZE, Op.PARAM, Op.LOCAL) or (node.dtype.is_float and node.op is Op.CONST):
                    label = None
                numbers[node] = len(numbers)
                parts.append((node.op.name, node.dtype.name, label, [numbers[arg] for arg in node.args]))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def list_work(graph: Graph, stored: set[Field], epilogues: dict[Field, Epilogue]) -> list[Work]:
    """Producers first, without what turns out not to be read."""
    bodies = {field: field.stages[0] for field in graph.funcs if field not in stored}
    needed = {field for field in graph.funcs if graph.is_given_out(field) or graph.is_carried(field)}
    found: list[Work] = []
    for field in reversed(graph.funcs):
        if field not in needed:
            continue
        stages = [stage.mapped(Inliner(bodies, {}, stage)) for stage in field.stages]
        works = _own_work(stages)
        if field in epilogues:
            reduction = epilogues[field].reduction
            inner = _own_work([stage.mapped(Inliner(bodies, {}, stage)) for stage in reduction.stages])
            works = [inner[0]] if _attach(inner[0], stages[0]) else works
        for work in reversed(works):
            work.contraction = as_contraction(work.stage, graph.sizes)
            needed.update(call.value[0] for call in work.reads)
            found.append(work)
    return found[::-1]


def _own_work(stages: list[Stage]) -> list[Work]:
    works = [Work(stage, stage.field, stage.indices) for stage in stages]
    if getattr(stages[0].field.source, "in_place", None) is not None:
        return works[1:]
    if len(stages) > 1 and accumulates(stages[1]):
        rename = build.substitution(dict(zip(stages[0].indices, stages[1].indices)))
        works[1].edge = tuple(map(rename, stages[0].values))
        return works[1:]
    return works


def _attach(work: Work, epilogue: Stage) -> bool:
    points = {call.args for call in epilogue.calls if call.value[0] is work.target}
    inverse = inverse_of_read(epilogue, points.pop(), work.stage) if len(points) == 1 else None
    if inverse is None:
        return False
    rename = build.substitution(inverse)
    work.target, work.indices = epilogue.field, tuple(map(rename, epilogue.indices))
    work.edge += tuple(map(rename, epilogue.values))
    return True
