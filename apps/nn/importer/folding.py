"""Constant folding, common subexpression elimination and dead code elimination.

Afterwards no operation reads only constants, unless it is random, has dynamic sizes, or its definition asks to be kept.
No two constants or pure operations are equal, and every operation is needed.

    m = tril(ones(3, 3)); a = x * m; b = x * m; c = x + 1; return a + b    becomes    a = x * M; return a + a
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pumice as pu
import torch

from ..registry import lookup
from .graph import ModelGraph, Operation, TensorValue, argument_key, describe, leaves, map_leaves, symbols_in
from .modes import plain_inference
from .tensors import has_element_type, to_numpy

# These read only the shape and type of their tensor.
_SHAPE_READERS = "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"
_UNINITIALIZED = "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"


def can_fold(operation: Operation, is_known: Callable[[TensorValue], bool]) -> bool:
    if not operation.has_schema:
        return False
    if not operation.is_one_of(*_SHAPE_READERS) and not all(map(is_known, operation.inputs)):
        return False
    definition = lookup(operation.kind)
    is_kept = definition is not None and not definition.fold
    return not is_kept and not operation.is_random and not symbols_in([operation.arguments, operation.result])


def _stand_in(value: TensorValue) -> torch.Tensor:
    return torch.zeros((), dtype=value.dtype).expand(value.shape) if value.constant is None else value.constant


def _computed(operation: Operation) -> Any:
    try:
        return operation.call(_stand_in)
    except Exception as problem:  # tracing saw no elements, and an operator may raise anything
        raise pu.UnsupportedError(
            f"{operation.where}: {operation} fails on its constants: {describe(problem)}"
        ) from problem


def fold_constants(graph: ModelGraph) -> None:
    remaining = []
    with plain_inference():
        for operation in graph.operations:
            if not can_fold(operation, lambda value: value.constant is not None):
                remaining.append(operation)
                continue
            for value, computed in zip(leaves(operation.result), leaves(_computed(operation))):
                if isinstance(value, TensorValue):
                    value.constant = computed.zero_() if operation.is_one_of(*_UNINITIALIZED) else computed
    graph.operations = remaining


class _Contents:
    """Compares constants bit for bit. Its hash reads only a few elements, so most weights are never read whole."""

    def __init__(self, tensor: torch.Tensor) -> None:
        array = to_numpy(tensor)
        self._bits = array.view(f"u{array.itemsize}")
        self._summary = tensor.dtype, array.shape, self._bits.flat[:: array.size // 16 + 1].tobytes()

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents) or self._summary != other._summary:
            return False
        is_shared = self._bits.__array_interface__ == other._bits.__array_interface__
        return is_shared or np.array_equal(self._bits, other._bits)


def _constant_key(tensor: torch.Tensor) -> Hashable:
    return _Contents(tensor) if tensor.layout is torch.strided and has_element_type(tensor.dtype) else id(tensor)


def merge_duplicates(graph: ModelGraph) -> None:
    """Merges equal constants, such as tied weights, and equal operations."""
    constants: dict[Hashable, TensorValue] = {}
    operations: dict[Hashable, Operation] = {}
    chosen: dict[TensorValue, TensorValue] = {}

    def representative(leaf: Any) -> Any:
        if not isinstance(leaf, TensorValue):
            return leaf
        if leaf.constant is not None and leaf not in chosen:
            chosen[leaf] = constants.setdefault(_constant_key(leaf.constant), leaf)
        return chosen.get(leaf, leaf)

    for operation in graph.operations:
        operation.arguments = map_leaves(representative, operation.arguments)
        is_pure = operation.has_schema and not operation.is_random and not operation.gives_size
        key = (operation.target, argument_key(operation.arguments)) if is_pure else operation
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
