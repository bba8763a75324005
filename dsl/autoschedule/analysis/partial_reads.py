"""Finds the Funcs that are read only as far as the data says, as the keys in a cache are.

    halves[t, d] = cast(f16, keys[t, d])
    out[d] = sum(halves[t, d], t)              with t ragged

Storing `halves` would cost the whole of t's `max`, however few steps the loop takes. So a cheap one is always inlined.
"""

from __future__ import annotations

from ...ir.expressions import Call
from ...ir.node import Node, Op
from ...lower.analysis.algorithm import FoldLoop, Function, Stage, ragged_axes
from ..machine import count_operations
from .graph import FuncGraph, is_external

_MAX_OPERATIONS = 16


def cheap_partly_read_funcs(graph: FuncGraph) -> set[Function]:
    # The dimensions along which each Func is only partly read, by all of its consumers so far.
    partial: dict[Function, set[int]] = {}
    for func in reversed(graph.funcs):
        own = set() if is_external(func) else partial.setdefault(func, set())
        partial[func] = own
        for stage in func.stages:
            variables = _cut_short(stage) | {stage.indices[d] for d in own}
            for call in (each for each in stage.calls if each.callee is not func):
                dimensions = _dimensions_along(call, variables)
                partial[call.callee] = partial.get(call.callee, dimensions) & dimensions
    cheap = [func for func in graph.funcs if count_operations(func.stages[0].values) <= _MAX_OPERATIONS]
    return {func for func in cheap if partial[func]}


def _dimensions_along(call: Call[Function], variables: set[Node]) -> set[int]:
    return {d for d, index in enumerate(call.args) if not variables.isdisjoint(index.free)}


def _cut_short(stage: Stage) -> set[Node]:
    """The variables of the loops around a stage that end where the data says."""
    fold = stage.function.fold
    return {axis.var for axis in ragged_axes(stage)} | ({fold.axis.var} if fold and _ends_at_a_length(fold) else set())


def _ends_at_a_length(fold: FoldLoop) -> bool:
    """Whether its states stop changing from a step that is compared with a number in memory or a Param."""
    values = [each.stages[0].values[0] for each in fold.next_values.values()]
    if not all(value.op is Op.SELECT and value.args[0] is values[0].args[0] for value in values):
        return False
    variables = {axis.var for each in fold.next_values.values() for axis in each.stages[0].axes}
    return fold.axis.var in values[0].args[0].free and variables.isdisjoint(values[0].args[0].free)
