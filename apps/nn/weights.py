"""Copies of a model's weights, so that what was compiled doesn't change when the module does."""

from __future__ import annotations

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .importer.graph import ModelGraph
from .importer.pytorch.tensors import constant_of, storage_key, tensor_of


class WeightCopies:
    """Copies each storage once, when it is first asked for, and keeps none of the originals alive.

    A copy has its original's strides, so tied weights stay tied and a broadcast one stays small.
    """

    def __init__(self) -> None:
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
            if value.constant is not None:
                tensor, value.example = tensor_of(value.constant), None
                if not _is_plain(tensor) or storage_key(tensor) in graph.borrowed:
                    value.constant = constant_of(self.copy_of(tensor))


def _key(storage: torch.UntypedStorage) -> StorageWeakRef:
    return StorageWeakRef(storage)  # type: ignore[no-untyped-call]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is no more than a view of its storage."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return tensor.layout is torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_lazy
