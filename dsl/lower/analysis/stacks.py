"""Recognises stacks: states of a fold of which each step changes only one row.

    stack_next[i, x] = select(i == t, row[x], stack[i, x])

Computing and copying all of such a state at each of T steps would take T² time. So where the host runs the fold, the
step's kernels visit only that row.
"""

from __future__ import annotations

from typing import NamedTuple

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.expressions import Local
from ...ir.node import Node, Op
from .algorithm import Function


class ChangedRow(NamedTuple):
    dimension: int
    position: Node  # in terms of the fold's step

    def within(self, box: Box) -> Box:
        """The part of `box` that holds the row. If the row is outside, it is another, which keeps its values."""
        span = box[self.dimension]
        row = Interval.sized(ix.clamp(self.position, span.lo, span.hi), 1)
        return (*box[: self.dimension], row, *box[self.dimension + 1 :])


def changed_row(state: Function) -> ChangedRow | None:
    """The row that each step changes, if this state of a fold is a stack."""
    assert state.fold is not None
    stage, *updates = state.fold.next_values[state].stages
    pairs = zip(stage.values, state.calls(stage.indices))
    if updates or not all(value.op is Op.SELECT and value.args[2] is old for value, old in pairs):
        return None
    first, *others = [build.conjuncts(value.args[0]) for value in stage.values]
    # An equality of indices is two comparisons: their difference is not negative, and neither is its opposite.
    differences = [test.args[0] for test in first if test.op is Op.NONNEGATIVE and all(test in each for each in others)]
    zeros = [a for a in differences if any(ix.add(a, b) is ix.ZERO for b in differences)]
    steps = {fold.axis.var for fold in state.folds}
    for dimension, index in enumerate(stage.indices):
        for position in [ix.sub(index, each) for each in zeros]:
            is_uniform = all(item in steps for item in position.free if isinstance(item, Local | Function))
            if is_uniform and state.fold.axis.var in position.free:
                return ChangedRow(dimension, position)
    return None
