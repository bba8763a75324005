"""Converts tensors and element types between PyTorch, NumPy and Pumice."""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..graph import Elements, ElementType, ForeignConstant, ForeignType, describe

_DTYPES = {
    torch.bool: pu.bool_, torch.int8: pu.i8, torch.int16: pu.i16, torch.int32: pu.i32, torch.int64: pu.i64,
    torch.uint8: pu.u8, torch.uint16: pu.u16, torch.uint32: pu.u32, torch.uint64: pu.u64,
    torch.float16: pu.f16, torch.bfloat16: pu.bf16, torch.float32: pu.f32, torch.float64: pu.f64,
    torch.complex64: pu.c64,
}  # fmt: skip
_TORCH_TYPES = {dtype: name for name, dtype in _DTYPES.items()}


def element_type(dtype: torch.dtype) -> ElementType:
    if dtype in _DTYPES:
        return _DTYPES[dtype]
    kind = "complex" if dtype.is_complex else "float" if dtype.is_floating_point else "int"
    return ForeignType(str(dtype).removeprefix("torch."), kind, dtype.itemsize)


def torch_type(dtype: ElementType) -> torch.dtype:
    return getattr(torch, dtype.name) if isinstance(dtype, ForeignType) else _TORCH_TYPES[dtype]


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one storage, for as long as that lives."""
    is_plain = tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a subclass wraps, as a quantised weight does its codes and scales."""
    if not is_traceable_wrapper_subclass(tensor):
        return []
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [each for part in parts if isinstance(part, torch.Tensor) for each in (part, *inner_tensors(part))]


ViewKey = tuple[Any, ...]


def view_key(tensor: torch.Tensor) -> ViewKey:
    """Equal for tensors that are the same view of one storage. It starts with their `storage_key`."""
    if tensor.layout is not torch.strided:
        return (storage_key(tensor),)
    return storage_key(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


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


def constant_of(tensor: torch.Tensor) -> Elements:
    """A tensor as the graph holds it. It shares the elements of one that is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype not in _DTYPES:
        return ForeignConstant(tensor, f"there is no element type for {tensor.dtype}")
    if tensor.layout is not torch.strided:
        return ForeignConstant(tensor, f"tensors must be dense, not {tensor.layout}")
    try:
        return to_numpy(tensor)
    except (RuntimeError, TypeError) as problem:  # A subclass of Tensor may have no elements of its own.
        return ForeignConstant(tensor, f"its constant can't be read: {describe(problem)}")


def tensor_of(constant: Elements) -> torch.Tensor:
    """The inverse of `constant_of`. A view of a tensor's elements becomes a view of that tensor's own storage."""
    if isinstance(constant, ForeignConstant):
        held: torch.Tensor = constant.held
        return held
    owner: Any = constant
    while isinstance(owner, np.ndarray):
        owner = owner.base
    dtype = pu.DType.from_numpy(constant.dtype)
    if not isinstance(owner, torch.Tensor) or dtype is None or not constant.size:
        return to_torch(constant)
    storage, width = owner.untyped_storage(), constant.itemsize
    offset, strides = (constant.ctypes.data - storage.data_ptr()) // width, [each // width for each in constant.strides]
    return torch.empty(0, dtype=torch_type(dtype), device="cpu").set_(storage, offset, constant.shape, strides)
