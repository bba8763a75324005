"""Constant folding, common subexpression elimination and dead code elimination.

Afterwards no operation reads only constants, unless it is random, has dynamic sizes, or its definition asks to be kept.
No two constants or pure operations are equal, and every operation is needed.

    m = tril(ones(3, 3)); a = x * m; b = x * m; c = x + 1; return a + b    becomes    a = x * M; return a + a
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..registry import lookup
from .graph import ModelGraph, Operation, TensorValue, argument_key, leaves, map_leaves, symbols_in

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
    remaining = []
    for operation in graph.operations:
        if not can_fold(operation, lambda value: value.constant is not None):
            remaining.append(operation)
            continue
        for value, computed in zip(leaves(operation.result), graph.compute(operation)):
            if isinstance(value, TensorValue):
                value.constant = computed
    graph.operations = remaining


class _Contents:
    """Compares constants bit for bit. Its hash reads only a few elements, so most weights are never read whole."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._bits = array.view(f"u{array.itemsize}")
        self._summary = array.dtype, array.shape, self._bits.flat[:: array.size // 16 + 1].tobytes()

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents) or self._summary != other._summary:
            return False
        is_shared = self._bits.__array_interface__ == other._bits.__array_interface__
        return is_shared or np.array_equal(self._bits, other._bits)


def merge_duplicates(graph: ModelGraph) -> None:
    """Merges equal constants, such as tied weights, and equal operations."""
    constants: dict[object, TensorValue] = {}
    operations: dict[Hashable, Operation] = {}
    chosen: dict[TensorValue, TensorValue] = {}

    def representative(leaf: Any) -> Any:
        if not isinstance(leaf, TensorValue):
            return leaf
        if leaf.constant is not None and leaf not in chosen:
            chosen[leaf] = constants.setdefault(leaf.constant if leaf.array is None else _Contents(leaf.array), leaf)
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
