"""Unpacks the int4 weights that torchao lays out for PyTorch's own CPU kernel, so that they are packed like any other.

    _weight_int4pack_mm_for_cpu(x, packed, ...)    becomes    linear(x, dequantize(codes, scales) + offsets)

That layout depends on the CPU. So it is learnt from PyTorch, by packing each digit of the codes' indices in turn.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import pumice as pu
import torch
from numpy.typing import NDArray

from ..editing import Editor, derived, linear_layer, reshaping
from ..graph import Operation, TensorValue
from ..packed_weights import Weight

_BITS, _ZERO_CODE = 4, 8


def _nibbles(packed: NDArray[Any]) -> NDArray[Any]:
    return np.stack([packed & 15, packed >> _BITS], -1).ravel()


@lru_cache(maxsize=4)
def _places(rows: int, columns: int) -> NDArray[np.int32]:
    """For each nibble of a packed matrix, the flat index of the code that it holds."""
    indices = torch.arange(rows * columns, dtype=torch.int32, device="cpu").reshape(rows, columns)
    places = np.zeros(rows * columns, np.int32)
    for shift in range(0, (rows * columns).bit_length(), _BITS):
        digits = torch.ops.aten._convert_weight_to_int4pack_for_cpu((indices >> shift) & 15, 1)
        places |= _nibbles(digits.numpy()).astype(np.int32) << shift
    return places


def unpack_int4_product(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of("_weight_int4pack_mm_for_cpu"):
        return None
    (x, packed, group, parameters), result = operation.arguments.values(), operation.result
    if packed.array is None or parameters.array is None:
        return None
    rows, columns = result.shape[-1], x.shape[-1]
    codes = np.empty(rows * columns, np.int8)
    codes[_places(rows, columns)] = _nibbles(packed.array).astype(np.int8) - _ZERO_CODE
    scales, offsets = (np.ascontiguousarray(parameters.array[..., n].T[..., None]) for n in range(2))

    def new(role: str, shape: tuple[Any, ...]) -> TensorValue:
        return TensorValue(f"{operation.name}_{role}", pu.f32, shape)

    grouped = Weight(codes.reshape(rows, columns // group, group), pu.f32, (1, 1, group), scales)
    steps, scaled = grouped.as_value(operation, f"{operation.name}_scaled")
    shifted, weight = new("shifted", scaled.shape), new("weight", (rows, columns))
    wide, product = new("input", x.shape), new("product", result.shape)
    addends = {"self": scaled, "other": TensorValue.known(f"{operation.name}_offsets", offsets)}
    return [
        *steps,
        derived(operation, "aten::add.Tensor", addends, shifted),
        reshaping(operation, shifted, weight),
        derived(operation, "aten::to.dtype", {"self": x, "dtype": pu.f32}, wide),
        linear_layer(operation, wide, weight, None, product),
        derived(operation, "aten::to.dtype", {"self": product, "dtype": result.dtype}, result),
    ]
