"""Ends a fold's loop at the step from which it would leave all of a workgroup's states as they are."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import index as ix
from ...ir.node import Node, Op
from ..analysis.fields import FoldGroup
from .access import Point
from .instance import Level


def useful_steps(fold: FoldGroup, step: Level, followings: Sequence[Point]) -> tuple[Node, Node]:
    """How many steps are needed, and a condition that holds in all of them.

    There are fewer than all if each next value is `select(condition, new, old)`, for one bound on the step.
    """
    conditions = {_condition_of_change(fold, point) for point in followings}
    if len(conditions) != 1 or len(followings) != len(fold.following) or not step.repeats:
        return step.extent, ix.TRUE
    (condition,) = conditions
    if condition.op is not Op.NONNEGATIVE or condition.is_opaque:
        return step.extent, ix.TRUE
    slope = ix.split_terms(condition.args[0])[0].get(step.var, 0)
    margin, outside = ix.sub(condition.args[0], ix.mul(step.var, slope)), followings[0].instance.outer
    settled = {level.var for level in outside[: outside.index(step)]}
    if slope >= 0 or not all(symbol.is_host or symbol in settled for symbol in margin.free):
        return step.extent, ix.TRUE
    return ix.minimum(step.extent, ix.add(ix.floordiv(margin, -slope), 1)), condition


def _condition_of_change(fold: FoldGroup, point: Point) -> Node:
    stage = point.instance.nest.stage
    state = next((state for state, following in fold.following.items() if following is stage.field), None)
    (value, *others) = stage.values
    if state is None or others or len(stage.field.stages) > 1 or value.op is not Op.SELECT:
        return ix.TRUE
    return point.lower(value.args[0]) if (value.args[2],) == state.calls(stage.indices) else ix.TRUE
