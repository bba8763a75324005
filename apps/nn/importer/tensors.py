"""Converts tensors and element types between PyTorch, NumPy and Pumice."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
import torch
from numpy.typing import NDArray

_DTYPES = {
    torch.bool: pu.bool_, torch.int8: pu.i8, torch.int16: pu.i16, torch.int32: pu.i32, torch.int64: pu.i64,
    torch.uint8: pu.u8, torch.uint16: pu.u16, torch.uint32: pu.u32, torch.uint64: pu.u64,
    torch.float16: pu.f16, torch.bfloat16: pu.bf16, torch.float32: pu.f32, torch.float64: pu.f64,
    torch.complex64: pu.c64,
}  # fmt: skip


def has_element_type(dtype: torch.dtype) -> bool:
    return dtype in _DTYPES


def element_type(dtype: torch.dtype) -> pu.DType:
    if dtype not in _DTYPES:
        raise pu.UnsupportedError(f"there is no element type for {dtype}")
    return _DTYPES[dtype]


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one storage, for as long as that lives."""
    is_plain = tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Shares the elements of a tensor that is on the CPU."""
    if tensor.layout is not torch.strided:
        raise pu.UnsupportedError(f"tensors must be dense, not {tensor.layout}")
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(pu.bf16.numpy)
    return tensor.numpy(force=True)


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    array = array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy()
    if pu.DType.from_numpy(array.dtype) is pu.bf16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
