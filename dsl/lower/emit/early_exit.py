"""Loop trimming for folds: ends the loop at the step from which it would leave all of a workgroup's states alone.

    for t in T: state = select(32*t <= last_row, new, state)    becomes    for t in min(T, last_row // 32 + 1): ...

This is how causal attention skips the keys that its mask hides, and attention over a cache those that aren't in use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice.runtime.dtypes import i32
from pumice.runtime.format.program import MAX_EXTENT

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.node import Node, Op, index_type
from ..analysis.algorithm import FoldLoop
from ..describe.description import KernelLoop
from .access import Iteration


def useful_steps(fold: FoldLoop, loop: KernelLoop, next_values: Sequence[Iteration]) -> tuple[Node, Node]:
    """How many steps are needed, and a condition that holds in all of them.

    There are fewer than all if each next value is `select(condition, new, old)` with the same condition, which bounds
    the step in terms of what all the threads of a workgroup agree on.
    """
    conditions = {_condition_of_change(fold, each) for each in next_values}
    if len(conditions) != 1 or len(next_values) != len(fold.next_values) or not loop.repeats or fold.stopped:
        return loop.extent, ix.TRUE
    (condition,) = conditions
    if (room := _room_left(condition)) is None:
        return loop.extent, ix.TRUE
    slope = ix.split_terms(room)[0].get(loop.var, 0)
    margin, path = ix.sub(room, ix.mul(loop.var, slope)), next_values[0].instance.outer
    outer_vars = {each.var for each in path[: path.index(loop)]}
    if slope >= 0 or not all(symbol in outer_vars or _is_same_everywhere(symbol) for symbol in margin.free):
        return loop.extent, ix.TRUE
    return ix.minimum(loop.extent, ix.add(ix.floordiv(margin, -slope), 1)), condition


def _room_left(condition: Node) -> Node | None:
    """An index that is negative just where the condition fails. It may compare an index with a length from memory."""
    if condition.op is Op.NONNEGATIVE:
        return condition.args[0]
    if condition.op is not Op.LT or condition.args[0].dtype is not i32:
        return None
    position, length = _as_index(condition.args[0]), build.cast(index_type, condition.args[1])
    if position.is_opaque or position.lo < 0 or position.hi >= MAX_EXTENT:
        return None
    return ix.sub(ix.clamp(length, 0, MAX_EXTENT), ix.add(position, 1))


def _as_index(value: Node) -> Node:
    """A position that is compared with data is computed as a value. If it fits an i32, it equals this index."""
    if value.op in (Op.ADD, Op.MUL):
        return (ix.add if value.op is Op.ADD else ix.mul)(*map(_as_index, value.args))
    return build.cast(index_type, value)


def _is_same_everywhere(symbol: Any) -> bool:
    return symbol.space is Space.GLOBAL if isinstance(symbol, Buffer) else bool(symbol.is_host)


def _condition_of_change(fold: FoldLoop, at: Iteration) -> Node:
    stage = at.instance.nest.stage
    state = next((state for state, next_value in fold.next_values.items() if next_value is stage.function), None)
    (value, *others) = stage.values
    if state is None or others or stage.number or value.op is not Op.SELECT:
        return ix.TRUE
    return at.lower(value.args[0]) if (value.args[2],) == state.calls(stage.indices) else ix.TRUE
