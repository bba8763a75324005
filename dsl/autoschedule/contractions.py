"""Recognises a sum of products as a batch of matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import index as ix
from ..ir.node import Node, Op
from ..lower.analysis.fields import Axis, Stage
from .graph import accumulates
from .sampling import Sizes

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


def as_contraction(stage: Stage, sizes: Sizes) -> Contraction | None:
    """None also for a product so thin that nothing would be gained by sharing its operands."""
    reducer = stage.reducer
    if reducer is None or reducer.ops != (Op.ADD,) or reducer.terms[0].op is not Op.MUL or not accumulates(stage):
        return None
    a, b = reducer.terms[0].args
    pure = [axis for axis in stage.axes if not axis.reduction]
    if stage.condition is not ix.TRUE and not stage.condition.free.isdisjoint(axis.var for axis in pure):
        return None
    rows, columns = (
        tuple(axis for axis in pure if axis.var in own.free and axis.var not in other.free)
        for own, other in ((a, b), (b, a))
    )
    depth = tuple(axis for axis in stage.axes if axis.reduction)
    if min(sizes.count(rows), sizes.count(columns)) < _LEAST_SIDE or sizes.count(depth) < _LEAST_DEPTH:
        return None
    return Contraction((a, b), rows, columns, tuple(axis for axis in pure if axis not in rows + columns), depth)
