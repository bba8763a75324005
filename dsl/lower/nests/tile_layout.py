"""Which invocation holds which element of a tile.

A tile is cut into a grid of parts, one for each subgroup. Within a part, the subgroup's lanes make a small patch, which
repeats down and across it. What one invocation holds is thus a small matrix of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.statements import Body, For, LoopKind
from ..plan.errors import schedule_error
from ..plan.loops import Loop, Nest, Role
from .teams import digits, linearised

INNERMOST = 64  # orders the loops made for a tile inside all others


@dataclass(frozen=True)
class Side:
    """Along rows or columns: `parts` subgroups, whose `lanes` take turns at `vector` neighbours each."""

    parts: int
    lanes: int
    vector: int
    granule: int  # a part's length is a multiple of this

    def padded(self, extent: int) -> int:
        return -(-extent // (self.parts * self.granule)) * self.parts * self.granule

    def held(self, extent: int) -> int:
        """How many of `extent` positions one invocation has."""
        return self.padded(extent) // (self.parts * self.lanes)


@dataclass(frozen=True)
class TileLayout:
    rows: Side
    columns: Side
    depths: int = 1  # copies of the grid, each of which sums a share of the depth

    @property
    def _radices(self) -> tuple[int, ...]:
        return self.depths, self.rows.parts, self.columns.parts, self.rows.lanes, self.columns.lanes

    @property
    def threads(self) -> int:
        return prod(self._radices)

    def place(self, member: Node) -> list[Node]:
        """An invocation's share of the depth, its part's row and column, and its lane's row and column."""
        return digits(ix.mod(member, self.threads), self._radices)

    def each_held(self, member: Node, rows: int, columns: int, body: Callable[[Node, Node, Node], Body]) -> Body:
        """Runs body(row, column, slot) for what this invocation holds of a tile. Slots count along its own rows."""
        place, counters, positions = self.place(member), [], []
        for side, extent, part, lane in zip((self.rows, self.columns), (rows, columns), place[1:3], place[3:]):
            repeats = side.held(extent) // side.vector
            repeat, element = counter("repeat", repeats, 1), counter("element", side.vector, 2)
            positions.append(linearised((part, repeat, lane, element), (1, repeats, side.lanes, side.vector)))
            counters += [repeat, element]
        inner = body(positions[0], positions[1], linearised(counters, [var.hi + 1 for var in counters]))
        inner = unrolled(counters[3], inner, LoopKind.VECTORIZED)
        return unrolled(counters[0], unrolled(counters[1], unrolled(counters[2], inner)))


def counter(name: str, extent: int, inner: int = 0) -> Node:
    return ix.variable(name, extent, INNERMOST + inner) if extent > 1 else ix.ZERO


def unrolled(var: Node, body: Body, kind: LoopKind = LoopKind.UNROLLED) -> Body:
    return body if var is ix.ZERO else (For(var, ix.const(var.hi + 1), body, kind),)


def spread_as_tile(nest: Nest, extents: Mapping[Loop, Node], layout: TileLayout) -> None:
    """Turns the loops of gpu_matrix into thread loops and unrolled ones. Without a column, a row is held by all."""
    parts, lanes, own = [], [], []
    for side, loop in zip((layout.rows, layout.columns), (*nest.matrix, None)):
        if loop is None:
            part, lane = nest.add_replicas(side.parts), nest.add_replicas(side.lanes)
        elif extents[loop].op is not Op.CONST:
            problem = f"{loop.name} has the extent {extents[loop]}, which is not a constant"
            raise schedule_error(nest.origins.get(loop), problem, nest, [f"split {loop.name}, and bind the inner part"])
        else:
            name, padded = loop.name, side.padded(max(extents[loop].value, 1))
            part, rest = nest.split(
                nest.split(loop, f"{name}.whole", name, padded)[1], name, name, padded // side.parts
            )
            repeat, rest = nest.split(rest, f"{name}.repeat", name, side.lanes * side.vector)
            lane, element = nest.split(rest, f"{name}.lane", f"{name}.element", side.vector)
            own += [repeat, element]
        parts.append(part)
        lanes.append(lane)
    inner = [*parts, *lanes, *own]
    nest.loops = [loop for loop in nest.loops if loop not in inner] + inner
    nest.roles |= dict.fromkeys(parts + lanes, Role.THREAD) | dict.fromkeys(own, Role.UNROLLED)
    nest.roles[own[-1]] = Role.VECTORIZED
