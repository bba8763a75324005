"""Finds the weights that are stored as integer codes, and gives all of them one form, which `ops/packed.py` defines.

Products then see such a weight as they see a constant, so linear layers can be recognised and merged.

    mm(x, t(dequantize_affine(codes, scales)))    becomes    linear(x, dequantize(codes, scales))
    mm(x, to(t(codes), float32))                  becomes    linear(x, dequantize(codes))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from .editing import Editor, derived
from .graph import CASTS, Operation, TensorValue

_DEQUANTIZE = "pumice::dequantize"


@dataclass(frozen=True)
class Weight:
    """A constant, or what a constant's codes stand for. Its scales and zero points have one element for each block."""

    elements: NDArray[Any]
    dtype: pu.DType
    block_size: tuple[int, ...] | None = None  # None for a plain constant
    scale: NDArray[Any] | None = None
    zero_point: NDArray[Any] | None = None

    @staticmethod
    def behind(value: Any, editor: Editor) -> Weight | None:
        if not isinstance(value, TensorValue) or not isinstance(value.dtype, pu.DType):
            return None
        if value.array is not None:
            return Weight(value.array, value.dtype)
        operation = editor.producer(value, _DEQUANTIZE)
        return None if operation is None else _as_weight(operation)

    @property
    def _planes(self) -> list[NDArray[Any] | None]:
        return [self.elements, self.scale, self.zero_point]

    def transposed(self) -> Weight:
        elements, scale, zero_point = (None if each is None else each.T for each in self._planes)
        assert elements is not None
        return Weight(elements, self.dtype, self.block_size and self.block_size[::-1], scale, zero_point)

    @property
    def row_format(self) -> object:
        """Equal for matrices whose rows can be joined into one. None if a block spans several rows."""
        if self.block_size is not None and self.block_size[0] != 1:
            return None
        return self.dtype, self.block_size, *[None if each is None else each.dtype for each in self._planes]

    @staticmethod
    def joined(parts: Sequence[Weight]) -> Weight:
        planes: Any = zip(*[each._planes for each in parts])
        elements, scale, zero_point = (None if each[0] is None else np.concatenate(each) for each in planes)
        assert elements is not None
        return Weight(elements, parts[0].dtype, parts[0].block_size, scale, zero_point)

    def as_value(self, origin: Operation, name: str) -> tuple[list[Operation], TensorValue]:
        """A value for the weight, and the operation that gives it, unless it is a plain constant."""
        if self.block_size is None:
            return [], TensorValue.known(name, self.elements)
        value = TensorValue(name, self.dtype, self.elements.shape)
        return [self.giving(origin, value)], value

    def giving(self, origin: Operation, value: TensorValue) -> Operation:
        codes, scale, zero_point = (
            None if plane is None else TensorValue.known(f"{value.name}_{role}", plane)
            for plane, role in zip(self._planes, ("codes", "scales", "zeros"))
        )
        given = {"codes": codes, "block_size": list(self.block_size or ()), "scale": scale, "zero_point": zero_point}
        return derived(origin, f"{_DEQUANTIZE}.default", given | {"dtype": self.dtype}, value)


def _as_weight(operation: Operation) -> Weight | None:
    """What a dequantisation or a cast gives, if all that it reads is constant."""
    codes, dtype = operation.first, operation.result.dtype
    if not isinstance(dtype, pu.DType) or not dtype.is_float or dtype is pu.f64:
        return None
    if codes.array is None or codes.array.dtype.kind not in "iu" or not codes.array.size:
        return None
    if operation.is_one_of(*CASTS):
        return Weight(codes.array, dtype, (1,) * codes.array.ndim)
    if any(each.array is None for each in operation.inputs):
        return None
    block_size = tuple(operation.arguments["block_size"])
    counts = [extent // side for extent, side in zip(codes.shape, block_size)]
    scale, zero_point = (
        None if each is None else each.array.reshape(counts)
        for each in (operation.arguments["scale"], operation.arguments["zero_point"])
    )
    return Weight(codes.array, dtype, block_size, scale, zero_point)


def recognize_packed_weight(operation: Operation, editor: Editor) -> list[Operation] | None:
    weight = None
    if operation.is_one_of("torchao::dequantize_affine", *CASTS):
        weight = _as_weight(operation)
    elif _transposes_matrix(operation) and editor.producer(operation.first, _DEQUANTIZE):
        source = Weight.behind(operation.first, editor)
        weight = source and source.transposed()
    return None if weight is None else [weight.giving(operation, operation.result)]


def _transposes_matrix(operation: Operation) -> bool:
    if not operation.is_one_of("t", "numpy_T", "mT", "transpose", "permute") or len(operation.first.shape) != 2:
        return False
    given = operation.arguments
    first, second = given.get("dims") or (given.get("dim0", 1), given.get("dim1", 0))
    return bool(first % 2 == 1 if operation.is_one_of("permute") else (first + second) % 2)
