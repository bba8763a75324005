"""Notices that a weight has changed since it was compiled into a program."""

from __future__ import annotations

from weakref import WeakValueDictionary

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_copies: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by the address of what they copy


class VersionWatch:
    """Sees every change that PyTorch counts, at no cost.

    It misses writes through `.data`, NumPy or DLPack, and those to tensors that were made under `inference_mode`.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._alias = tensor.detach()  # keeps the memory, so that no other tensor can get its address
        self._place, self._version = _place(tensor), _version(tensor)

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        return _place(tensor) == self._place and _version(tensor) == self._version


class ContentWatch:
    """Sees every change, by comparing the weight with a copy bit for bit. Nothing less can: any pointer may write."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._strides, self._live = tensor.stride(), _words(tensor)
        # Each graph of a model watches the same weights, and one copy serves them all.
        earlier = _copies.get(tensor.data_ptr())
        is_shared = earlier is not None and earlier.dtype is self._live.dtype and torch.equal(earlier, self._live)
        self._copy = earlier if earlier is not None and is_shared else self._live.clone()
        _copies[tensor.data_ptr()] = self._copy

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        if tensor.data_ptr() != self._live.data_ptr():  # its `.data` was replaced
            self._live = _words(tensor)
        is_comparable = tensor.stride() == self._strides and self._live.dtype is self._copy.dtype
        return is_comparable and torch.equal(self._live, self._copy)


def can_watch(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and not tensor.is_neg() and not tensor.is_quantized


def _place(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.stride()


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor as integers, which equal themselves as NaNs don't. The widest compare fastest."""
    ordered = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    is_aligned = tensor.nbytes % 8 == 0 and tensor.storage_offset() * tensor.itemsize % 8 == 0
    if ordered.is_contiguous() and is_aligned and tensor.numel():
        return ordered.as_strided([tensor.numel()], [1]).view(torch.int64)
    return ordered.view(_INTEGERS[tensor.itemsize])
