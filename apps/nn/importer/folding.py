"""Constant folding, common subexpression elimination and dead code elimination.

Afterwards no operation reads only constants, unless it is random, has dynamic sizes, would make them much larger, or
its definition asks to be kept. No two constants or pure operations are equal, and every operation is needed.

    m = tril(ones(3, 3)); a = x * m; b = x * m; c = x + 1; return a + b    becomes    a = x * M; return a + a
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..contents import Contents
from ..registry import lookup
from .graph import ModelGraph, Operation, TensorValue, argument_key, leaves, map_leaves, symbols_in
from .growth import GrowthLimit

# These read only the shape and type of their tensor.
_SHAPE_READERS = "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"


def can_fold(operation: Operation, is_known: Callable[[TensorValue], bool]) -> bool:
    if not operation.has_schema:
        return False
    if not operation.is_one_of(*_SHAPE_READERS) and not all(map(is_known, operation.inputs)):
        return False
    definition = lookup(operation.kind)
    is_kept = definition is not None and not definition.fold
    return not is_kept and not operation.is_random and not symbols_in([operation.arguments, operation.result])


def fold_constants(graph: ModelGraph) -> None:
    limit, remaining = GrowthLimit(graph), list[Operation]()
    producers: dict[TensorValue, Operation] = {}  # of the values that depend only on constants, but are left unfolded

    def is_known(value: TensorValue) -> bool:
        return value.constant is not None or value in producers

    for operation in graph.operations:
        if not can_fold(operation, is_known):
            remaining.append(operation)
            continue
        if operation.kind.partition(".")[0].endswith("_") or "out" in operation.arguments:
            # It writes in place, so whatever was put off must be computed from the values as they are now.
            for earlier in dict.fromkeys(producers.values()):
                fold_operation(graph, earlier, {})
                remaining.remove(earlier)
            producers.clear()
        elif not operation.is_one_of(*_SHAPE_READERS) and limit.leaves_unfolded(operation):
            producers.update(dict.fromkeys(operation.outputs, operation))
            remaining.append(operation)
            continue
        fold_operation(graph, operation, {} if operation.is_one_of(*_SHAPE_READERS) else producers)
    graph.operations = remaining


def fold_operation(graph: ModelGraph, operation: Operation, producers: Mapping[TensorValue, Operation]) -> None:
    """Makes its results constants. The inputs that `producers` make are computed too, but not kept."""
    borrowed: list[TensorValue] = []

    def compute(step: Operation) -> None:
        for value in step.inputs:
            if value.constant is None and value in producers:
                compute(producers[value])
                borrowed.extend(producers[value].outputs)
        for value, computed in zip(leaves(step.result), graph.compute(step)):
            if isinstance(value, TensorValue):
                value.constant = computed

    compute(operation)
    for value in borrowed:
        value.constant = None


def merge_duplicates(graph: ModelGraph) -> None:
    """Merges equal constants, such as tied weights, and equal operations."""
    constants: dict[object, TensorValue] = {}
    operations: dict[Hashable, Operation] = {}
    chosen: dict[TensorValue, TensorValue] = {}

    def representative(leaf: Any) -> Any:
        if not isinstance(leaf, TensorValue):
            return leaf
        if leaf.constant is not None and leaf not in chosen:
            chosen[leaf] = constants.setdefault(leaf.constant if leaf.array is None else Contents(leaf.array), leaf)
        return chosen.get(leaf, leaf)

    for operation in graph.operations:
        operation.arguments = map_leaves(representative, operation.arguments)
        is_pure = operation.has_schema and not operation.is_random and not operation.gives_size
        key = (operation.kind, argument_key(operation.arguments)) if is_pure else operation
        chosen.update(zip(operation.outputs, operations.setdefault(key, operation).outputs))
    graph.operations = list(operations.values())
    graph.outputs, graph.updates = map_leaves(representative, graph.outputs), map_leaves(representative, graph.updates)


def drop_unused(graph: ModelGraph) -> None:
    """Drops the operations whose results nothing reads.

    One that gives no tensor stays, since it is an assertion or gives a number. An unused random operation also stays if
    another follows it, since it advances the generator.
    """
    needed = set(graph.roots)
    kept, draws_later = [], False
    for operation in reversed(graph.operations):
        outputs = operation.outputs
        is_needed = not outputs or not needed.isdisjoint(outputs) or (draws_later and operation.is_random)
        if is_needed or operation.gives_size:
            needed.update(operation.inputs)
            kept.append(operation)
            draws_later = draws_later or operation.is_random
    graph.operations = kept[::-1]
