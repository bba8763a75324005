"""A nest placed in a kernel: its loops with variables and extents, and the coordinates that they give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.node import Node, Op
from ..analysis.fields import Axis
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, UNROLLED_ROLES, Loop, Nest, Role
from ..plan.model import Placement
from .teams import Team, thread_count
from .tile_shapes import TileShape


@dataclass(frozen=True, eq=False)
class Level:
    """One loop of a kernel. `team` is the invocations that run its body together."""

    loop: Loop
    role: Role
    extent: Node
    var: Node
    team: Team
    fold_axis: Axis | None = None  # what it steps along, if it is a fold's loop

    @property
    def repeats(self) -> bool:
        return self.role in (Role.SERIAL, *UNROLLED_ROLES) and self.extent is not ix.ONE


def new_level(loop: Loop, role: Role, extent: Node, depth: int, team: Team) -> Level:
    var = ix.ZERO if extent is ix.ONE else ix.variable(loop.name, extent, 1 if role is Role.BLOCK else 2 + depth)
    return Level(loop, role, extent, var, team)


class Instance:
    """`nest` over `spans`, inside the levels `outer`. Its first loops may be a sibling's, given in `shared`."""

    def __init__(
        self,
        placement: Placement,
        nest: Nest,
        spans: Mapping[Axis, Interval],
        outer: tuple[Level, ...],
        team: Team,
        shared: Sequence[Level] = (),
        at_least: Sequence[Sequence[Node]] = (),
        tile: TileShape | None = None,
    ) -> None:
        self.placement, self.nest, self.spans, self.outer, self.team, self.tile = (
            placement,
            nest,
            spans,
            outer,
            team,
            tile,
        )
        self.extents = nest.extents({axis: span.extent for axis, span in spans.items()})
        self.level_of = dict(zip(nest.loops, shared))
        # A first level that runs once gives even a nest without loops an inside.
        self.levels = [new_level(Loop(""), Role.SERIAL, ix.ONE, 0, team)]
        for position, loop in list(enumerate(nest.loops))[len(shared) :]:
            extent = self.extents[loop]
            for sibling in at_least:
                extent = ix.maximum(extent, sibling[position]) if position < len(sibling) else extent
            if nest.role(loop) in THREAD_ROLES:
                extent = thread_count(extent)
            if nest.role(loop) in UNROLLED_ROLES and extent.op is not Op.CONST:
                fix = f"{nest.role(loop).value}({loop.name}, 4), which splits first"
                problem = f"{loop.name} has the extent {extent}, which is not a constant"
                raise schedule_error(nest.origins.get(loop), problem, nest, [fix])
            self.level_of[loop] = new_level(loop, nest.role(loop), extent, len(outer) + len(self.levels), team)
            self.levels.append(self.level_of[loop])
        offsets, self.guards = nest.offsets({loop: level.var for loop, level in self.level_of.items()}, self.extents)
        for loop, level in self.level_of.items():
            if level.extent is not self.extents[loop]:
                self.guards.append((loop, ix.less(level.var, self.extents[loop])))
        self.coordinates = {axis.var: ix.add(spans[axis].lo, offset) for axis, offset in offsets.items()}
        self.followers: dict[Level, list[Instance]] = {}

    @property
    def path(self) -> tuple[Level, ...]:
        return (*self.outer, *self.levels)

    @cached_property
    def threads(self) -> list[Level]:
        """Its thread loops, hardware x last."""
        return [self.level_of[loop] for loop in self.nest.hardware_order(*THREAD_ROLES)]

    @cached_property
    def first_step(self) -> int:
        """The position in `levels` of the outermost loop that accumulators must outlive."""
        stepping = (n for n, level in enumerate(self.levels) if level.loop.reduction and level.role is not Role.BLOCK)
        return next(stepping, len(self.levels))

    def without_overhang(self, fixed: Set[Node] = frozenset()) -> tuple[dict[Node, Node], dict[Node, Node]]:
        """Coordinates in which a new variable stands for each loop that its parts overrun, and what those really are.

        A loop that a `fixed` variable is part of stays as it is.
        """
        actual: dict[Node, Node] = {}

        def stand_in(counter: Node, extent: Node) -> Node:
            if counter.hi < extent.lo or not fixed.isdisjoint(counter.free):
                return counter
            if extent is ix.ONE:
                return ix.ZERO
            var = ix.variable("inside", extent, len(self.path))
            actual[var] = build.substitute(counter, actual)
            return var

        counters = {loop: level.var for loop, level in self.level_of.items()}
        offsets, _ = self.nest.offsets(counters, self.extents, stand_in)
        return {axis.var: ix.add(self.spans[axis].lo, offset) for axis, offset in offsets.items()}, actual

    def inside_guards(self, value: Node) -> Node:
        """`value` in terms of the loops, simplified as if no tile hung over the end of the one that it divides."""
        coordinates, actual = self.without_overhang()
        return build.substitute(build.substitute(value, coordinates), actual)

    def level(self, loop: Loop | None) -> Level:
        return self.levels[-1] if loop is None else self.level_of[self.nest.successor(loop)]
