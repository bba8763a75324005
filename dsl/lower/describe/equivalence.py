"""Structural equality of kernels' plans, which is what lets a network's repeated layers be lowered once.

Two plans are equivalent if they differ only in names and in which Functions, loops, variables and buffers they speak
of. So the key numbers each such object as it is met, and lists its fields. It takes every field of a dataclass, so one
that is added later can't be forgotten. A field is marked `compare=False` only if it is just for messages, or if earlier
passes have put all that it says into other fields.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from functools import cache
from types import MappingProxyType
from typing import Any, cast

from pumice.runtime.dtypes import DType

from ...ir.buffers import Buffer, Space
from ...ir.expressions import Const, HardwareId, IntConst, Local, ParamRef, SizeRef
from ...ir.node import IndexType, Node, Op
from ..plan.loops import Role
from .kernel_plan import KernelPlan

# These mean the same in every kernel of a program, so they stand for themselves.
_PLAIN_TYPES = frozenset(
    {type(None), bool, int, str, DType, IndexType, Const, IntConst, SizeRef, ParamRef, HardwareId, Op, Role, Space}
)


class StructuralKey:
    """Plans with equal `key`s give the same code, and their `buffers` correspond one to one."""

    def __init__(self, plans: tuple[KernelPlan, ...]) -> None:
        self._numbers: dict[int | Node, tuple[type, int]] = {}
        self._objects: list[Any] = []
        records = [self._reference(plans)]
        for item in self._objects:  # The list grows meanwhile, so deep expressions need no recursion.
            records.append(self._record(item))
        self.key = tuple(records)
        self.buffers = [item for item in self._objects if type(item) is Buffer]

    def _reference(self, value: Any) -> Hashable:
        if type(value) in _PLAIN_TYPES:
            return cast(Hashable, value)
        if isinstance(value, (tuple, list)):
            return tuple(map(self._reference, value))
        identity = value if isinstance(value, Node) else id(value)
        if (known := self._numbers.get(identity)) is not None:
            return known
        if type(value) is dict or type(value) is MappingProxyType:
            return tuple(map(self._reference, value.keys())), tuple(map(self._reference, value.values()))
        if isinstance(value, Node) and value.is_host:
            return value
        self._objects.append(value)
        return self._numbers.setdefault(identity, (type(value), len(self._objects)))

    def _record(self, item: Any) -> Hashable:
        if isinstance(item, Local):
            return item.dtype, item.lo, item.hi, item.depth, self._reference(item.limit)
        if isinstance(item, Node):
            return item.op, item.dtype, *map(self._reference, item.args), *map(self._reference, item.payload)
        return tuple([self._reference(getattr(item, name)) for name in _compared_fields(item.__class__)])


@cache
def _compared_fields(kind: type) -> list[str]:
    return [each.name for each in dataclasses.fields(kind) if each.compare]
