"""Translation in which a failed check makes the call itself fail, by `pu.require`, and needs no result to report it.

An index is checked by the kernel that uses it. But a pipeline computes only what its results need, while PyTorch fails
on any bad index. So where a model may drop some of what it has looked up, the check gets a kernel of its own.

    table[indices] * 2      the gather checks the indices
    table[indices][:1]      a reduction checks them
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import pumice as pu

from ..registry import lookup
from ..scope import DataCheck, DefinitionScope
from ..tensor import Tensor
from .graph import ModelGraph, Operation, Subgraph, TensorValue, values_in
from .in_place import WRITES
from .translate import GraphTranslator

# To give all of its result, an operator of these files of `ops` reads all of its operands, unless it is a choice.
_THOROUGH_FILES = "activations", "conversions", "elementwise", "normalization", "products", "reductions", "views"
_CHOICES = "where", "masked_fill", "copy", "type_as", "view_as", "reshape_as", "expand_as"
_THOROUGH_OPERATORS = "cat", "stack", "pumice::visible_keys"
# The arguments that any other operator reads all of.
_THOROUGH_ARGUMENTS = "index", "indices", "query", "condition", "mask"
_MOST_INLINED_CHECKS = 2


def wholly_read(graph: ModelGraph) -> set[TensorValue]:
    """Values of which the graph's results are known to need every element."""
    found = set(graph.roots)
    written = {each.result for each in graph.operations if each.is_one_of(*WRITES)}
    for operation in reversed(graph.operations):
        if not found.isdisjoint(operation.outputs) and all(0 not in each.shape for each in operation.outputs):
            found.update(_wholly_read_operands(operation, written))
    return found


def _wholly_read_operands(operation: Operation, written: set[TensorValue]) -> list[TensorValue]:
    definition = lookup(operation.kind, operation.is_complex) if operation.has_schema else None
    if definition is None or not definition.is_built_in:
        return []
    if operation.is_one_of(*WRITES):
        return operation.inputs if operation.first in written else operation.inputs[1:]
    is_thorough = definition.module.rpartition(".")[2] in _THOROUGH_FILES and not operation.is_one_of(*_CHOICES)
    if is_thorough or operation.is_one_of(*_THOROUGH_OPERATORS):
        return operation.inputs
    return values_in([operation.arguments.get(name) for name in _THOROUGH_ARGUMENTS])


def have_passed(checks: Sequence[DataCheck]) -> pu.Expr | None:
    """None if there are no checks. Many are joined by a reduction, which is computed once however often it is read."""
    flags = [check.failed[()] for check in checks]
    if len(flags) > _MOST_INLINED_CHECKS:
        each, worst = pu.RVar("check", len(flags)), pu.Func("worst_check", ())
        worst[()] = pu.max_over(pu.mux(each, flags), each)
        flags = [worst[()]]
    return reduce(operator.and_, [flag <= 0 for flag in flags]) if flags else None


class CheckingTranslator(GraphTranslator):
    def __init__(self, graph: ModelGraph, *options: Any) -> None:
        self._wholly_read = wholly_read(graph)
        super().__init__(graph, *options)

    def _adapted(self, scope: DefinitionScope) -> DefinitionScope:
        return replace(scope, merges_checks=True)

    def _translate(self, operation: Operation, number: int, outer: tuple[str, ...]) -> list[Operation]:
        """What follows a loop that its limit has cut short is garbage, so it may not fail the call by itself."""
        scope = self._levels[number].scope
        is_wholly_read = bool(operation.outputs) and self._wholly_read.issuperset(operation.outputs)
        scope.checks_in_kernels = is_wholly_read and scope.merges_checks and not any(c.limit for c in scope.checks)
        return super()._translate(operation, number, outer)

    def _call(self, subgraph: Subgraph, number: int, *arguments: Tensor) -> list[Tensor]:
        """The checks of a branch or a loop count only where it runs, so they stay apart for its definition to gate."""
        scope = self._levels[number].scope
        outside, scope.merges_checks = scope.merges_checks, False
        try:
            return super()._call(subgraph, number, *arguments)
        finally:
            scope.merges_checks = outside

    def _flagged(self, checks: list[DataCheck]) -> list[DataCheck]:
        return [check for check in checks if check.limit]

    def _output_tensors(self, number: int, outputs: list[TensorValue]) -> list[Tensor]:
        """Checks that ride in no kernel go with the update of a State, since a pipeline always computes those."""
        if self._remaining_checks(number):
            state = self._state_for_checks(pu.State("_checks", pu.i32, ()))
            func = pu.Func("checks", updates=state)
            func[()] = self._checked(number, pu.cast(pu.i32, 0))
            self._levels[number].in_place[TensorValue(state.name, pu.i32, ())] = func
        return super()._output_tensors(number, outputs)

    def _state_for_checks(self, new: pu.State) -> pu.State:
        return new

    def _remaining_checks(self, number: int) -> list[DataCheck]:
        return [check for check in self._levels[number].scope.checks if not check.rides and not check.limit]

    def _checked(self, number: int, value: pu.Expr) -> pu.Expr:
        """The last failure is the one reported, so the checks are nested with the model's first one outermost."""
        have_ended = have_passed(self._flagged(self._levels[number].scope.checks))
        for check in reversed(self._remaining_checks(number)):
            holds = check.failed[()] <= 0
            value = pu.require(holds if have_ended is None else holds | ~have_ended, value, check.text)
        return value
