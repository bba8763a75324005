"""Recognises a tensor contraction: a sum of products that can run as a batch of M × N × K matrix products.

Each axis is classified by which of the two factors use it. A convolution becomes an implicit GEMM in this way:

    out[n, c, y, x] += image[n, k, y + dy, x + dx] * weights[c, k, dy, dx]

    rows (M)       n, y, x      only the first factor uses them
    columns (N)    c            only the second does
    depth (K)      k, dy, dx    they are summed over
    batch          none         both factors would use them
"""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...lower.analysis.algorithm import Axis, Stage
from ...lower.analysis.factors import two_factors
from ...tiling.integers import ceil_div
from .estimates import SizeEstimates
from .graph import accumulates

# A thinner product gains nothing from staging its operands, and is scheduled as a plain reduction.
_MIN_SIDE = 5
_MIN_DEPTH = 8
# A convolution whose groups have no more channels than this would fill too little of a tile. It is a sliding window.
SMALL_GROUP = 8


@dataclass(frozen=True)
class Contraction:
    factors: tuple[Node, Node]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    batch: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    # In a grouped convolution, the axis of output channels and the size of a group. Each group is its own product.
    group: tuple[Axis, int] | None

    def counts(self, sizes: SizeEstimates) -> tuple[int, int, int]:
        """How many products there are, and how many rows and columns each one has."""
        batch, rows, columns = map(sizes.count, (self.batch, self.rows, self.columns))
        if self.group is None:
            return batch, rows, columns
        axis, size = self.group
        groups = ceil_div(sizes.extent(axis), size)
        return (batch * groups, size, columns) if axis in self.rows else (batch * groups, rows, size)


def is_sum_of_products(stage: Stage) -> bool:
    reducer = stage.reducer
    return reducer is not None and reducer.ops == (Op.ADD,) and reducer.terms[0].op is Op.MUL and accumulates(stage)


def as_contraction(stage: Stage, sizes: SizeEstimates) -> Contraction | None:
    if stage.reducer is None or not is_sum_of_products(stage):
        return None
    a, b = two_factors(stage, stage.reducer.terms[0])
    pure = [axis for axis in stage.axes if not axis.reduction]
    if not stage.condition.free.isdisjoint(axis.var for axis in pure):
        return None
    rows = tuple(axis for axis in pure if axis.var in a.free and axis.var not in b.free)
    columns = tuple(axis for axis in pure if axis.var in b.free and axis.var not in a.free)
    depth = tuple(axis for axis in stage.axes if axis.reduction)
    group = None
    for axis in pure:
        if sizes.count(rows) == 1 and (size := _group_size(axis, a, b)):
            rows, group = (*rows, axis), (axis, size)
            break
        if sizes.count(columns) == 1 and (size := _group_size(axis, b, a)):
            columns, group = (*columns, axis), (axis, size)
            break
    steps = [sizes.extent(axis) for axis in depth if sizes.extent(axis) > 1]
    if group and len(steps) > 1 and max(group[1], *steps) <= SMALL_GROUP:
        return None
    batch = tuple(axis for axis in pure if axis not in rows + columns)
    found = Contraction((a, b), rows, columns, batch, depth, group)
    return found if min(found.counts(sizes)[1:]) >= _MIN_SIDE and sizes.count(depth) >= _MIN_DEPTH else None


def _group_size(axis: Axis, factor: Node, other: Node) -> int | None:
    """Returns n if `factor` uses this axis, and `other` uses it only as axis // n, as a grouped convolution does."""
    if axis.var not in factor.free or axis.span.lo is not ix.ZERO:
        return None
    users = [node for node in walk((other,), lambda node: axis.var in node.free) if axis.var in node.args]
    is_divided = len(users) == 1 and users[0].op is Op.FLOOR_DIV and users[0].args[1].op is Op.CONST
    return int(users[0].args[1]) if is_divided else None
