"""Operations whose result is as long as a mask has set elements, split so that both halves can run on Vulkan.

The host must know every shape, so one pipeline counts the mask, the host reads that number, and the next pipeline
takes it as a Size.

    y = index(x, [mask])    becomes    n = count_nonzero(mask)     u0 = n.item()
                                       at = nonzero_static(mask, size=u0)     y = index(x, [at[:, 0], at[:, 1]])
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .graph import Operation, Symbolic, TensorValue, values_in

aten = torch.ops.aten
# These give the indices themselves, as the rows of one tensor or as a tensor for each axis.
_AS_ROWS = (aten.nonzero.default, aten.argwhere.default)
_AS_COLUMNS = (aten.where.default, aten.nonzero_numpy.default)
_COUNTED = (*_AS_ROWS, *_AS_COLUMNS, aten.masked_select.default, aten.index.Tensor)


class CountedOperation(NamedTuple):
    before: list[Operation]  # The last of these gives the count, as a tensor.
    size: Symbolic
    after: list[Operation]

    @property
    def read_back(self) -> Operation:
        counting = self.before[-1]
        return Operation.of(
            counting.name, aten._local_scalar_dense.default, counting.outputs, {}, self.size, counting.where
        )


def split_at_count(operation: Operation) -> CountedOperation | None:
    """None if it is no such operation, or has a form that this doesn't handle."""
    target = operation.target
    gives_indices = target in (*_AS_ROWS, *_AS_COLUMNS)
    if target not in _COUNTED or (not gives_indices and any(0 in each.shape for each in operation.inputs)):
        return None
    steps: list[Operation] = []

    def step(target: Any, args: list[Any], result: TensorValue, **kwargs: Any) -> TensorValue:
        steps.append(Operation.of(result.name, target, args, kwargs, result, operation.where))
        return result

    def new(role: str, shape: Sequence[Any], dtype: torch.dtype = torch.int64) -> TensorValue:
        return TensorValue(f"{operation.name}_{role}", dtype, tuple(shape))

    x = mask = operation.first
    axis = 0
    if target is aten.masked_select.default:
        shape, given = _broadcast_shape(*operation.inputs), zip(("values", "mask"), operation.inputs)
        x, mask = (step(aten.expand.default, [each, shape], new(role, shape, each.dtype)) for role, each in given)
    elif target in _AS_COLUMNS and not mask.shape:
        mask = step(aten.expand.default, [mask, [1]], new("mask", (1,), mask.dtype))
    elif target is aten.index.Tensor:
        mask, *others = values_in(operation.arguments["indices"])
        if others or mask.dtype not in (torch.bool, torch.uint8) or not mask.shape:
            return None
        axis = operation.arguments["indices"].index(mask)
    size, rank = operation.outputs[0].shape[axis], len(mask.shape)
    if not isinstance(size, Symbolic) or not size.expr.is_Symbol:
        return None
    step(aten.count_nonzero.default, [mask], new("count", ()))
    counting = len(steps)
    places = operation.result if target in _AS_ROWS else new("places", (size, rank))
    step(aten.nonzero_static.default, [mask], places, size=size)
    if target not in _AS_ROWS:
        columns = operation.outputs if target in _AS_COLUMNS else [new(f"at{n}", (size,)) for n in range(rank)]
        for n, column in enumerate(columns):
            step(aten.select.int, [places, 1, n], column)
        if target not in _AS_COLUMNS:
            step(aten.index.Tensor, [x, [*[None] * axis, *columns]], operation.result)
    return CountedOperation(steps[:counting], size, steps[counting:])


def _broadcast_shape(*values: TensorValue) -> list[Any]:
    """It has at least one axis."""
    rank = max(1, *[len(each.shape) for each in values])
    aligned = [(1,) * (rank - len(each.shape)) + each.shape for each in values]
    return [next((extent for extent in extents if extent != 1), 1) for extents in zip(*aligned)]
