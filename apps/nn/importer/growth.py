"""Tells which results of constant folding would be much larger than the constants that they are made from.

Those are left to the kernels that read them, so an int8 weight that the model casts to f32 stays int8.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import pumice as pu

from ..contents import without_repeats
from .graph import CASTS, ModelGraph, Operation, TensorValue

_GROWTH = 1.5
_NEGLIGIBLE_BYTES = 2048
# A table that the model computes, such as of positions, may take this much, or else this share of all its weights.
_TABLE_BYTES, _TABLE_SHARE = 1 << 20, 1 / 8
_REPEATING_VIEWS = "expand", "expand_as", "broadcast_to", "broadcast_tensors", "unfold", "as_strided", "meshgrid"
_PARTS = "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "index_select", "index"


class GrowthLimit:
    def __init__(self, graph: ModelGraph) -> None:
        self._readers = Counter(value for operation in graph.operations for value in operation.inputs)
        self._casts = Counter(each.first for each in graph.operations if each.is_one_of(*CASTS))
        weights = sum(_bytes(value) for value in self._readers if value.constant is not None)
        self._table_bytes = max(_TABLE_BYTES, weights * _TABLE_SHARE)
        self._behind: dict[TensorValue, set[TensorValue]] = {}  # the constants behind each unfolded value

    def leaves_unfolded(self, operation: Operation) -> bool:
        """It must be asked of the operations in order, since it remembers what is behind those that it leaves."""
        sources = {each for value in operation.inputs for each in self._behind.get(value, {value})}
        if operation.is_one_of(*_PARTS) and operation.first.constant is None:
            sources = set()  # Each part of a large result may be small, but together they are as large as it is.
        is_left = self._is_exceeded(operation, sources)
        self._behind |= dict.fromkeys(operation.outputs if is_left else (), sources)
        return is_left

    def _is_exceeded(self, operation: Operation, sources: Iterable[TensorValue]) -> bool:
        size = sum(map(_bytes, operation.outputs))
        if size <= _NEGLIGIBLE_BYTES:
            return False
        has_grown = size > _GROWTH * sum(map(_bytes, sources))
        if any(value.constant is None for value in operation.inputs):
            return has_grown
        if operation.is_one_of(*_REPEATING_VIEWS):
            return False
        return self._changes_type_of_weight(operation) or (has_grown and size > self._table_bytes)

    def _changes_type_of_weight(self, operation: Operation) -> bool:
        """Whether it widens a matrix, or converts one that is needed in its own type too, as a tied weight may be."""
        result = operation.result
        if not isinstance(result, TensorValue) or not result.dtype.is_float or result.dtype is pu.f64:
            return False
        for value in operation.inputs:
            if len(value.shape) > 1 and value.shape == result.shape and value.dtype not in (pu.bool_, result.dtype):
                is_tied = operation.is_one_of(*CASTS) and self._readers[value] > self._casts[value]
                if value.dtype.itemsize < result.dtype.itemsize or (is_tied and value.dtype is pu.f32):
                    return True
        return False


def _bytes(value: TensorValue) -> int:
    if value.array is not None:
        return without_repeats(value.array).nbytes
    return int(math.prod(value.shape)) * value.dtype.itemsize
