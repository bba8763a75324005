"""The tools with which a rewrite looks around a graph and changes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import pumice as pu

from .folding import drop_unused
from .graph import ModelGraph, Operation, TensorValue

RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")


class Editor:
    """Knows each value's producer and readers. The readers are those of the graph as it was when the rewrite began."""

    def __init__(self, graph: ModelGraph) -> None:
        self._operations, self._roots = graph.operations, set(graph.roots)
        self.replacements: dict[TensorValue, TensorValue] = {}

    @cached_property
    def producers(self) -> dict[TensorValue, Operation]:
        return {value: operation for operation in self._operations for value in operation.outputs}

    @cached_property
    def readers(self) -> dict[TensorValue, list[Operation]]:
        found = defaultdict(list)
        for operation in self._operations:
            for value in operation.inputs:
                found[value].append(operation)
        return found

    def producer(self, value: Any, *names: str) -> Operation | None:
        """The operation that makes `value`, if it is one of these operators."""
        operation = self.producers.get(value) if isinstance(value, TensorValue) else None
        return operation if operation and operation.is_one_of(*names) else None

    def private_producer(self, value: Any, *names: str) -> Operation | None:
        """Like `producer`, but only if the value has one reader and is no output, so that a rewrite may replace it."""
        operation = self.producer(value, *names)
        return operation if operation and self.reader_count(value) == 1 and value not in self._roots else None

    def reader_count(self, value: TensorValue) -> int:
        """The graph's caller counts as a reader of an output."""
        return len(self.readers[value]) + (value in self._roots)


def derived(origin: Operation, kind: str, arguments: dict[str, Any], result: TensorValue) -> Operation:
    """A new operation with the source line of `origin`. Its arguments have the names in the operator's schema."""
    return Operation(result.name, kind, arguments, result, origin.where)


def reshaping(origin: Operation, x: TensorValue, result: TensorValue) -> Operation:
    return derived(origin, "aten::reshape.default", {"self": x, "shape": list(result.shape)}, result)


def linear_layer(
    origin: Operation, x: TensorValue, weight: TensorValue, bias: TensorValue | None, result: TensorValue
) -> Operation:
    return derived(origin, "aten::linear.default", {"input": x, "weight": weight, "bias": bias}, result)


def as_number(operand: Any) -> float | None:
    """The operand's value, if it is a real number or a constant of rank 0."""
    if isinstance(operand, TensorValue) and operand.array is not None and not operand.shape:
        return None if operand.dtype is pu.c64 else float(operand.array)
    return float(operand) if isinstance(operand, int | float) else None


def as_product(operation: Operation) -> tuple[TensorValue, TensorValue, TensorValue | None] | None:
    """The operands of `left @ right + bias`, if that is what it computes."""
    given = operation.arguments
    if operation.kind == "aten::addmm.default" and given["alpha"] == given["beta"] == 1:
        return given["mat1"], given["mat2"], given["self"]
    if operation.kind in ("aten::mm.default", "aten::matmul.default"):
        left, right = given.values()
        return left, right, None
    return None


Rule = Callable[[Operation, Editor], list[Operation] | None]


def apply_rule(graph: ModelGraph, rule: Rule) -> None:
    """Replaces each operation with the list that `rule` returns for it. If the rule returns None, it stays."""
    editor = Editor(graph)
    rewritten: list[Operation] = []
    for operation in graph.operations:
        replacement = rule(operation, editor)
        rewritten += [operation] if replacement is None else replacement
        if replacement:
            editor.producers.update({value: each for each in replacement for value in each.outputs})
    if rewritten != graph.operations:
        graph.operations = rewritten
        graph.substitute(editor.replacements)
        drop_unused(graph)
