"""Copies of a model's weights, so that what was compiled doesn't change when the module does."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from numpy.typing import NDArray
from torch.multiprocessing.reductions import StorageWeakRef

from .contents import Contents
from .importer.graph import ModelGraph
from .importer.pytorch.tensors import constant_of, storage_key, tensor_of

_pool: WeakValueDictionary[object, NDArray[Any]] = WeakValueDictionary()


class WeightCopies:
    """Copies each storage once, when it is first asked for, and keeps none of the originals alive.

    A copy has its original's strides, so tied weights stay tied and a broadcast one stays small.
    """

    def __init__(self, is_pooled: bool = False) -> None:
        """With `is_pooled`, a graph takes any equal weight that another such graph still holds, and makes no copy."""
        self._is_pooled = is_pooled
        self._storages: dict[StorageWeakRef, torch.UntypedStorage] = {}

    def has(self, tensor: torch.Tensor) -> bool:
        return _is_plain(tensor) and _key(tensor.untyped_storage()) in self._storages

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as it was when its storage was first copied. A copy's copy is itself."""
        if not _is_plain(tensor):
            return tensor.detach().clone()
        key = _key(tensor.untyped_storage())
        if key not in self._storages:
            copied = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
            self._storages[key] = self._storages[_key(copied)] = copied
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    def detach(self, graph: ModelGraph) -> None:
        """Points the graph's constants away from the caller's memory. Those that folding computed are ours already."""
        for value in {*graph.roots, *[each for operation in graph.operations for each in operation.inputs]}:
            if self._is_pooled and value.array is not None and (pooled := _pooled(value.array)) is not None:
                value.constant, value.example = pooled, None
            elif value.constant is not None:
                tensor, value.example = tensor_of(value.constant), None
                if not _is_plain(tensor) or storage_key(tensor) in graph.borrowed:
                    value.constant = constant_of(self.copy_of(tensor))
                if self._is_pooled and value.array is not None:
                    _pool[Contents(value.array).summary] = value.array


def _pooled(array: NDArray[Any]) -> NDArray[Any] | None:
    wanted = Contents(array)
    found = _pool.get(wanted.summary)
    return found if found is not None and Contents(found) == wanted else None


def _key(storage: torch.UntypedStorage) -> StorageWeakRef:
    return StorageWeakRef(storage)  # type: ignore[no-untyped-call]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is no more than a view of its storage."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_lazy
