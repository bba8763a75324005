"""Operations whose result has a length that the data decides, split so that both halves can run on Vulkan.

The host must know every shape, so one pipeline counts, as the set elements of a mask, the host reads that number, and
the next pipeline takes it as a Size.

    y = index(x, [mask])    becomes    n = count_nonzero(mask)     u0 = n.item()
                                       at = nonzero_static(mask, size=u0)     y = index(x, [at[:, 0], at[:, 1]])
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pumice as pu

from .graph import ElementType, Operation, Symbolic, TensorValue, broadcast_shape, values_in


@dataclass
class CountedOperation:
    """The steps that stand for an operation. They are ATen's own operators, so any of them can run on the CPU."""

    operation: Operation
    size: Symbolic
    before: list[Operation] = field(default_factory=list)  # The last of these gives the count, as a tensor.
    after: list[Operation] = field(default_factory=list)

    @property
    def read_back(self) -> Operation:
        counting = self.before[-1]
        kind = "aten::_local_scalar_dense.default"
        return Operation(counting.name, kind, {"self": counting.result}, self.size, counting.where)

    def new(self, role: str, shape: Sequence[Any], dtype: ElementType = pu.i64) -> TensorValue:
        return TensorValue(f"{self.operation.name}_{role}", dtype, tuple(shape))

    def step(self, kind: str, x: TensorValue, result: Any, **others: Any) -> Any:
        name = values_in(result)[0].name
        self.after.append(Operation(name, f"aten::{kind}", {"self": x, **others}, result, self.operation.where))
        return result

    def count(self, kind: str, x: TensorValue, **others: Any) -> None:
        """The step that gives the size. It and all the steps so far go before the host reads that."""
        self.step(kind, x, self.new("count", ()), **others)
        self.before, self.after = self.after, []

    def places(self, mask: TensorValue, result: TensorValue | None = None) -> TensorValue:
        """Counts the mask, and gives the indices of its set elements as rows."""
        self.count("count_nonzero.default", mask, dim=None)
        rows = result or self.new("places", (self.size, len(mask.shape)))
        self.step("nonzero_static.default", mask, rows, size=self.size, fill_value=-1)
        return rows

    def columns(self, mask: TensorValue, results: Sequence[TensorValue] = ()) -> list[TensorValue]:
        """Like `places`, but with a tensor for each axis."""
        rows, given = self.places(mask), results or [self.new(f"at{n}", [self.size]) for n in range(len(mask.shape))]
        return [self.step("select.int", rows, column, dim=1, index=n) for n, column in enumerate(given)]

    def expanded(self, x: TensorValue, shape: Sequence[Any]) -> TensorValue:
        result = self.new(f"{x.name}_expanded", shape, x.dtype)
        self.step("expand.default", x, result, size=list(shape))
        return result

    def histogram(self, bins: TensorValue, weights: TensorValue | None, result: TensorValue) -> None:
        zeros = self.filled(bins, result.shape, 0, result.dtype)
        terms = weights or self.filled(bins, bins.shape, 1, result.dtype)
        self.step("index_add.default", zeros, result, dim=0, index=bins, source=terms, alpha=1)

    def filled(self, like: TensorValue, shape: Sequence[Any], value: int, dtype: ElementType) -> TensorValue:
        result = self.new(f"all_{value}", shape, dtype)
        self.step("new_full.default", like, result, size=list(shape), fill_value=value, dtype=dtype)
        return result


def _as_rows(split: CountedOperation) -> bool:
    split.places(split.operation.first, split.operation.result)
    return True


def _as_columns(split: CountedOperation) -> bool:
    mask = split.operation.first
    split.columns(mask if mask.shape else split.expanded(mask, [1]), split.operation.outputs)
    return True


def _masked_select(split: CountedOperation) -> bool:
    shape = broadcast_shape(*split.operation.inputs)
    x, mask = (split.expanded(each, shape) for each in split.operation.inputs)
    split.step("index.Tensor", x, split.operation.result, indices=split.columns(mask))
    return True


def _index(split: CountedOperation) -> bool:
    indices = split.operation.arguments["indices"]
    masks = [each for each in values_in(indices) if each.dtype in (pu.bool_, pu.u8)]
    # The size is the mask's count, unless another index is longer and the mask's one element is stretched to it.
    may_stretch = any(
        each.shape[-1:] not in ((), (1,), (split.size,)) for each in values_in(indices) if each not in masks
    )
    if len(masks) != 1 or not masks[0].shape or may_stretch:
        return False
    at = indices.index(masks[0])
    spelled = [*indices[:at], *split.columns(masks[0]), *indices[at + 1 :]]
    split.step("index.Tensor", split.operation.first, split.operation.result, indices=spelled)
    return True


def _unique(split: CountedOperation) -> bool:
    """Once equal elements are neighbours, a mask marks the first of each run."""
    operation, new, step = split.operation, split.new, split.step
    x, given, (values, inverse, counts) = operation.first, operation.arguments, operation.outputs
    is_mistraced = inverse.dtype is not pu.i64 and (
        given["return_inverse"] or given["return_counts"]
    )  # by PyTorch 2.11
    if given.get("dim") is not None or operation.is_complex or is_mistraced:
        return False
    total = math.prod(extent.expr if isinstance(extent, Symbolic) else extent for extent in x.shape)
    flat = [total if isinstance(total, int) else Symbolic(total)]
    runs, order = step("reshape.default", x, new("flat", flat, x.dtype), shape=flat), None
    if operation.is_one_of("_unique2"):
        runs, order = step(
            "sort.default", runs, [new("runs", flat, x.dtype), new("order", flat)], dim=0, descending=False
        )
    previous = step("roll.default", runs, new("previous", flat, x.dtype), shifts=[1], dims=[0])
    differs = step("ne.Tensor", runs, new("differs", flat, pu.bool_), other=previous)
    positions = step("cumsum.default", split.filled(x, flat, 1, pu.i64), new("positions", flat), dim=0, dtype=None)
    leads = step("eq.Scalar", positions, new("leads", flat, pu.bool_), other=1)
    starts = step("logical_or.default", differs, new("starts", flat, pu.bool_), other=leads)
    step("index.Tensor", runs, values, indices=split.columns(starts))
    begun = step("cumsum.default", starts, new("begun", flat), dim=0, dtype=None)
    ranks = step("sub.Scalar", begun, new("ranks", flat), other=1, alpha=1)
    if given["return_counts"]:
        split.histogram(ranks, None, counts)
    if given["return_inverse"]:
        if order is not None:
            ranks = step("index_copy.default", ranks, new("inverse", flat), dim=0, index=order, source=ranks)
        step("reshape.default", ranks, inverse, shape=list(x.shape))
    return True


def _bincount(split: CountedOperation) -> bool:
    x, weights, least = split.operation.arguments.values()
    if split.operation.result.dtype is not (weights.dtype if weights else pu.i64):
        return False
    bins = split.step("_to_copy.default", x, split.new("bins", x.shape), dtype=pu.i64)
    highest = split.step("max.default", bins, split.new("highest", ()))
    split.count(
        "clamp_min.default", split.step("add.Scalar", highest, split.new("end", ()), other=1, alpha=1), min=least
    )
    split.histogram(bins, weights, split.operation.result)
    return True


def _repeat_interleave(split: CountedOperation) -> bool:
    given = split.operation.arguments
    repeats = given["repeats"]
    if "self" in given and repeats.shape in ((), (1,)):
        return False
    total = split.step("sum.default", repeats, split.new("total", ()), dtype=None)
    split.count("clamp_min.default", total, min=0)
    split.after.append(replace(split.operation, arguments=given | {"output_size": split.size}))
    return True


# Each adds the steps to a CountedOperation, and says whether it handles that form of the operator.
_SPLITS: dict[str, Callable[[CountedOperation], bool]] = {
    "aten::nonzero.default": _as_rows,
    "aten::argwhere.default": _as_rows,
    "aten::where.default": _as_columns,
    "aten::nonzero_numpy.default": _as_columns,
    "aten::masked_select.default": _masked_select,
    "aten::index.Tensor": _index,
    "aten::_unique2.default": _unique,
    "aten::unique_consecutive.default": _unique,
    "aten::bincount.default": _bincount,
    "aten::repeat_interleave.Tensor": _repeat_interleave,
    "aten::repeat_interleave.self_Tensor": _repeat_interleave,
}


def split_at_count(operation: Operation) -> CountedOperation | None:
    """None if it is no such operation, or has a form that this doesn't handle."""
    spell = _SPLITS.get(operation.kind)
    if spell is None or operation.arguments.get("output_size") is not None:
        return None
    if spell not in (_as_rows, _as_columns) and any(0 in each.shape for each in operation.inputs):
        return None
    given = operation.first.shape if spell is _index else [e for each in operation.inputs for e in each.shape]
    sizes = [e for e in operation.outputs[0].shape if isinstance(e, Symbolic) and e not in given]
    if not sizes or not sizes[-1].expr.is_Symbol:
        return None
    split = CountedOperation(operation, sizes[-1])
    return split if spell(split) else None
