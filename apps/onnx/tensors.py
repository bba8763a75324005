"""ONNX's element types and stored tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import pumice as pu
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from ..nn.importer.graph import TensorValue, describe

ELEMENT_TYPES: dict[int, pu.DType] = {
    TensorProto.BOOL: pu.bool_, TensorProto.INT8: pu.i8, TensorProto.INT16: pu.i16, TensorProto.INT32: pu.i32,
    TensorProto.INT64: pu.i64, TensorProto.UINT8: pu.u8, TensorProto.UINT16: pu.u16, TensorProto.UINT32: pu.u32,
    TensorProto.UINT64: pu.u64, TensorProto.FLOAT16: pu.f16, TensorProto.BFLOAT16: pu.bf16, TensorProto.FLOAT: pu.f32,
    TensorProto.DOUBLE: pu.f64,
}  # fmt: skip
TYPE_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}
PACKED_TYPES = (TensorProto.INT4, TensorProto.UINT4)


@dataclass(frozen=True)
class PackedNibbles:
    """A constant of 4-bit integers, which only `DequantizeLinear` takes. Its definition packs `codes` again."""

    codes: TensorValue


def type_label(code: int) -> str:
    """As ONNX Runtime spells it: "float" or "int64"."""
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def element_type(code: int) -> pu.DType:
    if code not in ELEMENT_TYPES:
        raise pu.UnsupportedError(f"there is no element type for {type_label(code)}")
    return ELEMENT_TYPES[code]


def _array(tensor: TensorProto) -> NDArray[Any]:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as problem:
        raise pu.FormatError(
            f"The tensor '{tensor.name}' is damaged ({describe(problem)}). Export or download the model again."
        ) from problem


def stored_value(name: str, tensor: TensorProto | onnx.SparseTensorProto) -> TensorValue | PackedNibbles:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = _array(tensor.values), _array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), element_type(tensor.values.data_type).numpy)
        try:
            dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
        except (ValueError, IndexError) as problem:
            raise pu.FormatError(f"The sparse tensor '{name}' is damaged ({describe(problem)}).") from problem
        return TensorValue.known(name, dense)
    if tensor.data_type in PACKED_TYPES:
        codes = _array(tensor).astype(np.int8 if tensor.data_type == TensorProto.INT4 else np.uint8)
        return PackedNibbles(TensorValue.known(name, codes))
    element_type(tensor.data_type)
    return TensorValue.known(name, _array(tensor))
