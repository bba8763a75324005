"""Recognises a sum of products as a batch of matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...lower.analysis.factors import two_factors
from ...lower.analysis.fields import Axis, Stage
from .estimates import Sizes
from .graph import accumulates

_LEAST_SIDE = 5
_LEAST_DEPTH = 8


@dataclass(frozen=True)
class Contraction:
    """`rows` are the axes that only the first factor uses, and `columns` those that only the second does."""

    factors: tuple[Node, Node]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    batch: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    group: tuple[Axis, int] | None  # a row or column axis whose runs of this length each have their own other factor

    def counts(self, sizes: Sizes) -> tuple[int, int, int]:
        """How many products there are, and the rows and columns of each."""
        batch, rows, columns = map(sizes.count, (self.batch, self.rows, self.columns))
        if self.group is None:
            return batch, rows, columns
        axis, size = self.group
        groups = -(-sizes.extent(axis) // size)
        return (batch * groups, size, columns) if axis in self.rows else (batch * groups, rows, size)


def as_contraction(stage: Stage, sizes: Sizes) -> Contraction | None:
    """None also for a product so thin that nothing would be gained by sharing its operands."""
    reducer = stage.reducer
    if reducer is None or reducer.ops != (Op.ADD,) or reducer.terms[0].op is not Op.MUL or not accumulates(stage):
        return None
    a, b = two_factors(stage, reducer.terms[0])
    pure = [axis for axis in stage.axes if not axis.reduction]
    if stage.condition is not ix.TRUE and not stage.condition.free.isdisjoint(axis.var for axis in pure):
        return None
    rows, columns = (
        tuple(axis for axis in pure if axis.var in own.free and axis.var not in other.free)
        for own, other in ((a, b), (b, a))
    )
    depth = tuple(axis for axis in stage.axes if axis.reduction)
    group = None
    for axis in pure:
        if sizes.count(rows) == 1 and (size := _group_size(axis, a, b)):
            rows, group = (*rows, axis), (axis, size)
        elif sizes.count(columns) == 1 and group is None and (size := _group_size(axis, b, a)):
            columns, group = (*columns, axis), (axis, size)
        if group:
            break
    batch = tuple(axis for axis in pure if axis not in rows + columns)
    found = Contraction((a, b), rows, columns, batch, depth, group)
    return found if min(found.counts(sizes)[1:]) >= _LEAST_SIDE and sizes.count(depth) >= _LEAST_DEPTH else None


def _group_size(axis: Axis, own: Node, other: Node) -> int | None:
    """n, if `other` uses this axis of `own` only as axis // n, as the input of a grouped convolution does."""
    if axis.var not in own.free or axis.span.lo is not ix.ZERO:
        return None
    users = [node for node in walk((other,), lambda node: axis.var in node.free) if axis.var in node.args]
    is_divided = len(users) == 1 and users[0].op is Op.FLOOR_DIV and users[0].args[1].op is Op.CONST
    return int(users[0].args[1].value) if is_divided else None
