"""Drops the NaN test from a row's maximum, where a NaN would reach all of a fold's results anyway.

`pu.maximum` gives NaN if either operand is one. A GPU's instruction doesn't, so each term needs a test as well. But in
an online softmax, a NaN among a row's scores spoils that row whatever its maximum is:

    new_max[i] = max(scores[i, r])                     ignores the NaN, once the test is gone
    p[i, j] = exp(scores[i, j] - new_max[i])           is NaN in the score's column
    new_sum[i] = sum[i] * rescale[i] + Σ p[i, r]       is NaN, in this step and in all later ones

This pass follows one NaN through the step in that way. It succeeds if the NaN arrives in every state that is read after
the fold, and stays there, and if no other row reads a value that depends on this row's maximum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pumice.runtime.dtypes import f32

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.effects import notices_in
from ...ir.expressions import Call, MathCall, calls_in
from ...ir.node import Node, Op
from ...ir.reducers import NanIgnoringMaximum
from ..analysis.algorithm import FoldLoop, Function, Stage
from ..analysis.online_softmax import EXPONENTIALS
from .placements import Plan


def drop_unobserved_nan_tests(plan: Plan) -> None:
    in_folds = [each for each in plan.algorithm.functions.values() if each.fold and each.dtypes == (f32,)]
    for nest in (nest for function in in_folds for nest in plan.placements[function].nests if nest.matrix):
        reducer = nest.stage.reducer
        if reducer and reducer.ops == (Op.MAX,) and _is_nan_unobserved(nest.stage.function, plan):
            nest.stage = replace(nest.stage, reducer=NanIgnoringMaximum(reducer.terms, reducer.ops))


def _is_nan_unobserved(maximum: Function, plan: Plan) -> bool:
    fold, stage, rank = maximum.fold, maximum.stages[-1], len(maximum.region)
    assert fold is not None
    if fold.stopped or len(maximum.stages) != 2 or not _is_plain_reduction(stage) or stage.reducer is None:
        return False
    (scores,), columns = stage.reducer.terms, stage.axes[-1]
    if not isinstance(scores, Call) or scores.args != (*stage.indices, columns.var) or len(scores.callee.dtypes) > 1:
        return False
    functions = plan.algorithm.functions.values()
    members = [each for each in functions if each.fold is fold]
    if (new_values := _values_when_changed(fold, rank)) is None or not _stays_in_its_row(maximum, members, rank):
        return False
    outside = [stage for each in functions if each.fold is not fold for stage in each.stages]
    results = {call.callee for each in outside for call in each.calls if call.callee.fold is fold}
    in_this_step = _NanFlow(rank, columns.span, one_column={scores.callee}).through(members)
    in_later_steps = _NanFlow(rank, columns.span, whole_row=set(results)).through(members)
    return all(new_values.get(state) in in_this_step & in_later_steps for state in results)


def _is_plain_reduction(stage: Stage) -> bool:
    """Whether it reduces into each of its points, along one axis and with no `when`."""
    own = tuple(axis.var for axis in stage.axes[:-1])
    return stage.indices == own and any(axis.reduction for axis in stage.axes[-1:]) and stage.condition is ix.TRUE


def _values_when_changed(fold: FoldLoop, rank: int) -> dict[Function, Function] | None:
    """The Func that each state takes its next value from, in the steps that change a row.

    A step may leave a row alone by `select(condition, new, old)`, if all the states do so under one condition.
    If they don't, this returns None.
    """
    found, conditions = dict(fold.next_values), set[Node]()
    common = next(iter(found.values())).stages[0].indices[:rank]
    for state, next_value in fold.next_values.items():
        stage, *updates = next_value.stages
        value, condition = stage.values[0], ix.TRUE
        if not updates and value.op is Op.SELECT and value.args[2:] == state.calls(stage.indices):
            test, new, _ = value.args
            if isinstance(new, Call) and new.args == stage.indices and not any(c.callee.fold for c in calls_in([test])):
                found[state], condition = new.callee, build.substitute(test, dict(zip(stage.indices, common)))
        conditions.add(condition)
    return found if len(conditions) == 1 and all(len(each.dtypes) == 1 for each in found) else None


def _stays_in_its_row(maximum: Function, members: Sequence[Function], rank: int) -> bool:
    """Whether each Func that depends on the maximum is read only for its own row, and never by a print or a check."""
    affected = {maximum, *[each for each in members if each.is_state]}
    for stage in (stage for each in members for stage in each.stages):
        if not affected.isdisjoint(call.callee for call in stage.calls):
            affected.add(stage.function)
        reads = [call for call in stage.calls if call.callee in affected]
        if reads and (notices_in(stage.expressions) or any(call.args[:rank] != stage.indices[:rank] for call in reads)):
            return False
    return all(len(each.region) >= rank for each in affected)


class _NanFlow:
    """The Funcs that are sure to be NaN in all of one row, and those that are in one of its `columns`."""

    def __init__(
        self,
        rank: int,
        columns: Interval,
        whole_row: set[Function] | None = None,
        one_column: set[Function] | None = None,
    ) -> None:
        self._rank, self._columns, self._whole_row, self._one_column = (
            rank,
            columns,
            whole_row or set(),
            one_column or set(),
        )

    def through(self, members: Sequence[Function]) -> set[Function]:
        """Follows the NaN through a step, and returns the Funcs whose whole row it spoils."""
        for function in (each for each in members if not each.is_state and len(each.dtypes) == 1):
            first, *updates = function.stages
            row, column = first.indices[: self._rank], first.indices[self._rank :]
            if not all(
                _is_plain_reduction(each) and each.reducer and each.reducer.ops == (Op.ADD,) for each in updates
            ):
                continue
            if self._is_nan(first.values[0], row, None) or any(map(self._adds_nan, updates)):
                self._whole_row.add(function)
            elif self._is_nan(first.values[0], row, column):
                self._one_column.add(function)
        return self._whole_row

    def _adds_nan(self, update: Stage) -> bool:
        assert update.reducer is not None
        row, summed = update.indices[: self._rank], update.axes[-1]
        return summed.span == self._columns and self._is_nan(update.reducer.terms[0], row, (summed.var,))

    def _is_nan(self, value: Node, row: tuple[Node, ...], column: tuple[Node, ...] | None) -> bool:
        if isinstance(value, Call):
            is_in_column = value.callee in self._one_column and value.args[self._rank :] == column
            return value.args[: self._rank] == row and (is_in_column or value.callee in self._whole_row)
        is_exponential = isinstance(value, MathCall) and value.name in EXPONENTIALS
        keeps_nan = value.dtype.is_float and (is_exponential or value.op in (Op.ADD, Op.SUB, Op.MUL, Op.CAST))
        return keeps_nan and any(self._is_nan(arg, row, column) for arg in value.args)
