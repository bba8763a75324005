"""Turns an assignment to a buffer into a write at the end of the call, which is a change that a graph can keep.

    self.layer.total = self.layer.total + x    becomes    self.layer.total.copy_(self.layer.total + x)

Export has its own version of this, which we turn off. That serves only the outermost module, its write also changes a
result that is the buffer's old value, and it broadcasts a new value of another shape.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from .tensors import storage_key
from .watching import replaced_attributes


def unshared_buffers(module: torch.nn.Module) -> set[str]:
    """The buffers in which a write can stand for an assignment, because no other attribute would see it."""
    tables = [table for each in module.modules() for table in (vars(each), each._buffers, each._parameters)]
    users = Counter(storage_key(each) for table in tables for each in table.values() if isinstance(each, torch.Tensor))
    return {name for name, buffer in module.named_buffers() if users[storage_key(buffer)] == 1}


def _fits(old: torch.Tensor, new: torch.Tensor) -> bool:
    is_same_kind = (new.dtype, new.ndim) == (old.dtype, old.ndim)
    return is_same_kind and statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape)))


@contextmanager
def writing_back(module: torch.nn.Module, names: Collection[str]) -> Iterator[set[str]]:
    """Makes calls of `module` write what they assign to the buffers in `names`. It yields the names that were written.

    An assignment that changes a buffer's shape or type is left out of the graph, like one to any other attribute.
    """
    old: dict[str, torch.Tensor] = {}
    written: set[str] = set()

    def remember(*_: Any) -> None:
        old.update(module.named_buffers(remove_duplicate=False))

    def write(_module: Any, _arguments: Any, results: Any) -> Any:
        assigned = {
            name: each
            for name, each in module.named_buffers(remove_duplicate=False)
            if name in names and each is not old[name]
        }
        # A result or a new value may be a view of an old one, so all are copied before the first write.
        copies = {name: each.clone() for name, each in assigned.items() if _fits(old[name], each)}
        if copies:
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        for name, value in copies.items():
            old[name].copy_(value)
        written.update(copies)
        return results

    with (
        module.register_forward_pre_hook(remember),
        module.register_forward_hook(write, prepend=True),
        replaced_attributes([(_trace, "register_buffer_assignment_hook", lambda *_: RemovableHandle(OrderedDict()))]),
    ):
        yield written
