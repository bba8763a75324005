"""Which thread holds which element of a tile, as in CUTLASS's hierarchy of block, warp and thread tiles.

A tile is cut into a grid of parts, one for each subgroup. Within a part, the subgroup's lanes make a small patch, which
repeats down and across it. What one thread holds is thus a small matrix of its own. Along the columns, with 2 parts,
4 lanes and vectors of 2, the 32 columns go to these lanes:

    subgroup 0:  0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3      subgroup 1:  0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from ...ir import index as ix
from ...ir.node import Node, Op
from ..plan.errors import schedule_error
from ..plan.loops import Loop, LoopNest, Role


@dataclass(frozen=True)
class AxisLayout:
    """The layout along the rows or the columns: `parts` subgroups, whose `lanes` alternate, `vector` elements each."""

    parts: int
    lanes: int
    vector: int
    granule: int  # a part's length is a multiple of this

    def padded(self, extent: int) -> int:
        return -(-extent // (self.parts * self.granule)) * self.parts * self.granule

    def held(self, extent: int) -> int:
        """How many of `extent` positions one thread has."""
        return self.padded(extent) // (self.parts * self.lanes)


@dataclass(frozen=True)
class TileLayout:
    rows: AxisLayout
    columns: AxisLayout
    depth_parts: int = 1  # copies of the grid, each of which sums a share of the depth, as in CUTLASS's sliced-K

    @property
    def _radices(self) -> tuple[int, ...]:
        return self.depth_parts, self.rows.parts, self.columns.parts, self.rows.lanes, self.columns.lanes

    @property
    def threads(self) -> int:
        return prod(self._radices)

    def position_of(self, rank: Node) -> list[Node]:
        """A thread's share of the depth, its part's row and column, and its lane's row and column."""
        return ix.digits(ix.mod(rank, self.threads), self._radices)


def lay_out_as_tile(nest: LoopNest, extents: Mapping[Loop, Node], layout: TileLayout) -> None:
    """Turns the loops of gpu_matrix into thread loops and unrolled ones. Without a column, a row is held by all."""
    parts, lanes, own = [], [], []
    for axis, loop in zip((layout.rows, layout.columns), (*nest.matrix, None)):
        if loop is None:
            part, lane = nest.add_replicas(axis.parts), nest.add_replicas(axis.lanes)
        elif extents[loop].op is not Op.CONST:
            problem = f"{loop.name} has the extent {extents[loop]}, which is not a constant"
            raise schedule_error(nest.origins.get(loop), problem, nest, [f"split {loop.name}, and bind the inner part"])
        else:
            name, padded = loop.name, axis.padded(max(int(extents[loop]), 1))
            _, whole = nest.split(loop, f"{name}.whole", name, padded)
            part, rest = nest.split(whole, name, name, padded // axis.parts)
            repeat, rest = nest.split(rest, f"{name}.repeat", name, axis.lanes * axis.vector)
            lane, element = nest.split(rest, f"{name}.lane", f"{name}.element", axis.vector)
            own += [repeat, element]
        parts.append(part)
        lanes.append(lane)
    nest.move_innermost([*parts, *lanes, *own])
    nest.bind(parts + lanes, Role.THREAD)
    nest.bind(own[:-1], Role.UNROLLED)
    nest.bind(own[-1:], Role.VECTORIZED)
