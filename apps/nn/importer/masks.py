"""Operations whose result is as long as a mask has set elements, split so that both halves can run on Vulkan.

The host must know every shape, so one pipeline counts the mask, the host reads that number, and the next pipeline
takes it as a Size.

    y = index(x, [mask])    becomes    n = count_nonzero(mask)     u0 = n.item()
                                       at = nonzero_static(mask, size=u0)     y = index(x, [at[:, 0], at[:, 1]])
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pumice as pu

from .graph import ElementType, Operation, Symbolic, TensorValue, values_in

# These give the indices themselves, as the rows of one tensor or as a tensor for each axis.
_AS_ROWS = ("aten::nonzero.default", "aten::argwhere.default")
_AS_COLUMNS = ("aten::where.default", "aten::nonzero_numpy.default")
_COUNTED = (*_AS_ROWS, *_AS_COLUMNS, "aten::masked_select.default", "aten::index.Tensor")


class CountedOperation(NamedTuple):
    before: list[Operation]  # The last of these gives the count, as a tensor.
    size: Symbolic
    after: list[Operation]

    @property
    def read_back(self) -> Operation:
        counting = self.before[-1]
        kind = "aten::_local_scalar_dense.default"
        return Operation(counting.name, kind, {"self": counting.result}, self.size, counting.where)


def split_at_count(operation: Operation) -> CountedOperation | None:
    """None if it is no such operation, or has a form that this doesn't handle."""
    kind = operation.kind
    gives_indices = kind in (*_AS_ROWS, *_AS_COLUMNS)
    if kind not in _COUNTED or (not gives_indices and any(0 in each.shape for each in operation.inputs)):
        return None
    steps: list[Operation] = []

    def step(kind: str, x: TensorValue, result: TensorValue, **others: Any) -> TensorValue:
        steps.append(Operation(result.name, kind, {"self": x, **others}, result, operation.where))
        return result

    def new(role: str, shape: Sequence[Any], dtype: ElementType = pu.i64) -> TensorValue:
        return TensorValue(f"{operation.name}_{role}", dtype, tuple(shape))

    x = mask = operation.first
    axis = 0
    if kind == "aten::masked_select.default":
        shape, given = _broadcast_shape(*operation.inputs), zip(("values", "mask"), operation.inputs)
        x, mask = (step("aten::expand.default", each, new(role, shape, each.dtype), size=shape) for role, each in given)
    elif kind in _AS_COLUMNS and not mask.shape:
        mask = step("aten::expand.default", mask, new("mask", (1,), mask.dtype), size=[1])
    elif kind == "aten::index.Tensor":
        mask, *others = values_in(operation.arguments["indices"])
        if others or mask.dtype not in (pu.bool_, pu.u8) or not mask.shape:
            return None
        axis = operation.arguments["indices"].index(mask)
    size, rank = operation.outputs[0].shape[axis], len(mask.shape)
    if not isinstance(size, Symbolic) or not size.expr.is_Symbol:
        return None
    step("aten::count_nonzero.default", mask, new("count", ()), dim=None)
    counting = len(steps)
    places = operation.result if kind in _AS_ROWS else new("places", (size, rank))
    step("aten::nonzero_static.default", mask, places, size=size, fill_value=-1)
    if kind not in _AS_ROWS:
        columns = operation.outputs if kind in _AS_COLUMNS else [new(f"at{n}", (size,)) for n in range(rank)]
        for n, column in enumerate(columns):
            step("aten::select.int", places, column, dim=1, index=n)
        if kind not in _AS_COLUMNS:
            step("aten::index.Tensor", x, operation.result, indices=[*[None] * axis, *columns])
    return CountedOperation(steps[:counting], size, steps[counting:])


def _broadcast_shape(*values: TensorValue) -> list[Any]:
    """It has at least one axis."""
    rank = max(1, *[len(each.shape) for each in values])
    aligned = [(1,) * (rank - len(each.shape)) + each.shape for each in values]
    return [next((extent for extent in extents if extent != 1), 1) for extents in zip(*aligned)]
