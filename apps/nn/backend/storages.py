"""Calls in which it matters where in memory the arguments lie.

A pure graph sees each argument as an array of its own. That is wrong if it writes to one that overlaps another, as
in `f(x, x[1:])`, or if `as_strided` reads the memory around one. Such arguments are replaced by a flat tensor that
covers their whole storage, and the graph is traced again with a first step that cuts them out of it.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .variants import ArgumentRole


def plain_tensors(argument: Any) -> list[torch.Tensor]:
    """The tensors that hold an argument's elements: itself, or those inside a subclass. A number has none."""
    if is_traceable_wrapper_subclass(argument):
        names, _ = argument.__tensor_flatten__()
        return [tensor for name in names for tensor in plain_tensors(getattr(argument, name))]
    return [argument] if isinstance(argument, torch.Tensor) else []


def needing_their_storage(
    arguments: Sequence[Any], written: Collection[int], addressed: Collection[int]
) -> list[list[int]]:
    """The positions of such arguments, in one group for each storage."""
    if not written and not addressed:
        return []
    found = {position for position in addressed if _is_part_of_a_storage(arguments[position])}
    tensors = [(position, tensor) for position, each in enumerate(arguments) for tensor in plain_tensors(each)]
    # Two tensors can overlap only if their storages do. Sorting those finds the few pairs that need a closer look.
    storages = sorted((tensor.untyped_storage().data_ptr(), index) for index, (_, tensor) in enumerate(tensors))
    open_storages: list[tuple[int, int, torch.Tensor]] = []
    for start, index in storages:
        position, tensor = tensors[index]
        open_storages = [entry for entry in open_storages if entry[0] > start]
        for _, other_position, other in open_storages:
            pair = {position, other_position}
            if len(pair) == 2 and not pair.isdisjoint(written) and _may_overlap(tensor, other):
                _require_one_storage(arguments[position], arguments[other_position])
                found |= pair
        open_storages.append((start + tensor.untyped_storage().nbytes(), position, tensor))
    groups: dict[int, list[int]] = {arguments[position].untyped_storage().data_ptr(): [] for position in sorted(found)}
    # The whole storage is read and written back, so every argument that lies in it must join the group.
    for position, tensor in tensors:
        if tensor is arguments[position] and tensor.untyped_storage().data_ptr() in groups:
            groups[tensor.untyped_storage().data_ptr()].append(position)
    return list(groups.values())


def _is_part_of_a_storage(tensor: torch.Tensor) -> bool:
    if is_traceable_wrapper_subclass(tensor):
        return False
    return not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes()


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    if a.device != b.device or a.numel() == 0 or b.numel() == 0:
        return False
    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _require_one_storage(a: torch.Tensor, b: torch.Tensor) -> None:
    is_subclass = is_traceable_wrapper_subclass(a) or is_traceable_wrapper_subclass(b)
    if is_subclass or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        raise pu.ArgumentError(
            f"The function writes to one of two tensors, of shapes {list(a.shape)} and {list(b.shape)}, that share "
            "memory without being plain views of one tensor. Pass a clone of one, or slice them from one tensor."
        )


@dataclass(frozen=True)
class _StridedView:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> _StridedView:
        return _StridedView(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class FlatStorages:
    """Converts between one call's arguments and those of its own trace, in which sizes and numbers are fixed.

    That trace takes one flat tensor for each group, and then the tensors that are in no group.
    """

    def __init__(self, arguments: Sequence[Any], roles: Sequence[ArgumentRole], groups: list[list[int]]) -> None:
        self._groups = groups
        self._views = {position: _StridedView.of(arguments[position]) for group in groups for position in group}
        # A NumPy scalar has the `item` method that the graph calls on a wrapped float.
        self._numbers = {
            position: np.float64(each.item()) if roles[position] is ArgumentRole.FLOAT else each
            for position, each in enumerate(arguments)
            if roles[position] is ArgumentRole.FLOAT or not isinstance(each, torch.Tensor)
        }
        self._others = [p for p in range(len(arguments)) if p not in self._views and p not in self._numbers]
        self.roles = [ArgumentRole.DATA] * len(groups) + [roles[position] for position in self._others]
        self.key: Hashable = (
            tuple(map(tuple, groups)),
            tuple(self._views.values()),
            tuple(map(repr, self._numbers.values())),
            tuple(
                (tensor.shape, tensor.stride()) for each in self.flatten(arguments) for tensor in plain_tensors(each)
            ),
        )

    def flatten(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        wholes = [_whole_storage([arguments[position] for position in group]) for group in self._groups]
        return wholes + [arguments[position] for position in self._others]

    def unflatten(self, flat: Sequence[torch.Tensor]) -> list[Any]:
        arguments = self._numbers | dict(zip(self._others, flat[len(self._groups) :]))
        for whole, group in zip(flat, self._groups):
            for position in group:
                view = self._views[position]
                typed = whole if whole.itemsize == view.dtype.itemsize else whole.view(view.dtype)
                cut = typed.as_strided(view.shape, view.strides, view.offset)
                arguments[position] = cut if cut.dtype is view.dtype else cut.view(view.dtype)
        return [arguments[position] for position in range(len(arguments))]


def _whole_storage(tensors: list[torch.Tensor]) -> torch.Tensor:
    """It is made from a tensor, not from the storage, so that a write bumps the version which autograd checks."""
    widest = max(tensors, key=lambda each: (each.itemsize, each.untyped_storage().nbytes()))
    return widest.detach().as_strided([widest.untyped_storage().nbytes() // widest.itemsize], [1], 0)
