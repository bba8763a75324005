"""Stride normalisation: makes `as_strided`, which reads a tensor's memory and not its elements, independent of layout.

Afterwards the operand of each such operator is a tensor whose elements, in C order, are the memory that it meant. No
other operator depends on strides, so later passes may ignore them.

    as_strided(x[1:], size, stride)    becomes    as_strided(x, size, stride, storage_offset=x.stride(0))
"""

from __future__ import annotations

from typing import Any

import pumice as pu
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph import ModelGraph, Operation, TensorValue
from .operations import operation_of, plain, target_of, traced_value
from .tensors import torch_type

aten = torch.ops.aten
_READERS = "as_strided", "as_strided_copy", "as_strided_scatter"


def _memory_order(example: torch.Tensor) -> list[int] | None:
    """The axes from slowest to fastest, if the elements lie together without gaps or repeats."""
    order, stride = [], 1
    remaining = [axis for axis, extent in enumerate(example.shape) if plain(extent) != 1]
    while remaining:
        axis = next((a for a in remaining if statically_known_true(example.stride(a) == stride)), None)
        if axis is None:
            return list(range(example.ndim)) if 0 in map(plain, example.shape) else None
        order.append(axis)
        remaining.remove(axis)
        stride *= example.shape[axis]
    return [axis for axis in range(example.ndim) if axis not in order] + order[::-1]


def settle_strides(graph: ModelGraph) -> None:
    """Points each such operator at a tensor whose C order is the memory that it meant."""
    producers: dict[TensorValue, Operation] = {}
    settled = []
    for operation in graph.operations:
        for step in _settle(operation, producers) if operation.is_one_of(*_READERS) else [operation]:
            settled.append(step)
            producers.update(dict.fromkeys(step.outputs, step))
    graph.operations = settled


def _settle(operation: Operation, producers: dict[TensorValue, Operation]) -> list[Operation]:
    """The operations that replace this one."""
    name, base = next(iter(operation.arguments.items()))
    if operation.arguments["storage_offset"] is None:
        operation.arguments["storage_offset"] = plain(base.example.storage_offset())
    writes = operation.is_one_of("as_strided_scatter")
    while not writes and (producer := producers.get(base)) and producer.has_schema and is_view(producer):
        # A lazy conjugate or negation shares its operand's memory, but not its values.
        if producer.first.dtype.itemsize != base.dtype.itemsize or _lazy_flags(producer.first) != _lazy_flags(base):
            break
        base = producer.first
    order = _memory_order(base.example)
    moving = [axis for axis in order or () if base.shape[axis] != 1]
    in_order = moving == sorted(moving)
    if order is None or plain(base.example.storage_offset()) != 0:
        raise pu.UnsupportedError(
            f"{operation.where}: {operation.kind} reads the memory around a tensor with gaps or an offset. "
            "Call .contiguous() or .clone() on it first."
        )
    steps, dtype = [], operation.arguments[name].dtype

    def append(target: Any, argument: Any) -> TensorValue:
        result = traced_value(f"{base.name}_memory", target(base.example, argument))
        steps.append(operation_of(result.name, target, [base, argument], {}, result, operation.where))
        return result

    if not in_order:
        base = append(aten.permute.default, order)
    if base.dtype != dtype:
        base = append(aten.view.dtype, torch_type(dtype))
    operation.arguments[name] = base
    steps.append(operation)
    if writes and not in_order:  # Its result is in memory order too, and must be put back.
        wanted, back = operation.result, [order.index(axis) for axis in range(len(order))]
        operation.result = TensorValue(f"{wanted.name}_memory", base.dtype, base.shape, example=base.example)
        steps.append(
            operation_of(wanted.name, aten.permute.default, [operation.result, back], {}, wanted, operation.where)
        )
    return steps


def _lazy_flags(value: TensorValue) -> tuple[bool, bool]:
    return (False, False) if value.example is None else (value.example.is_conj(), value.example.is_neg())


def reads_memory(graph: ModelGraph) -> bool:
    return any(operation.is_one_of(*_READERS) for operation in graph.operations)


def is_view(operation: Operation) -> bool:
    """Whether the result shared its first operand's memory when it was traced."""
    target = target_of(operation)
    if not target.is_view or not isinstance(operation.first, TensorValue):
        return False
    if not target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return True
    # Such as reshape, which copies only if it must.
    source, result = operation.first.example, operation.outputs[0].example
    return source is not None and result is not None and source.untyped_storage() is result.untyped_storage()
