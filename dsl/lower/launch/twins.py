"""Finds kernels that differ only in names and buffers, as a network's layers do, so that each kind is lowered once."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from functools import cache
from types import FunctionType
from typing import Any

from pumice.runtime.dtypes import DType

from ...frontend.sources import Source
from ...ir.node import Node, Op, Variable
from ...ir.statements import Buffer
from ..analysis.fields import Axis, Field
from ..plan.loops import Loop, Nest
from ..plan.model import Placement
from .roots import RootMemory

# Any other attribute counts, so a new one can't be forgotten. These are for messages, or are used up before now.
_IGNORED = frozenset({"where", "redirects", "stages", "axis_names"})
_NAMED_FOR_PEOPLE = (Axis, Buffer, Field, Loop, Variable)
_SHARED_BY_ALL = (Op.CONST, Op.SIZE, Op.PARAM)


class Fingerprint:
    """Everything that lowering a kernel can see, with objects numbered as they are met.

    Kernels with equal `key`s have the same code, and their `buffers` correspond one to one.
    """

    def __init__(self, placements: list[Placement], nest: Nest, memory: RootMemory) -> None:
        self._memory = memory
        self._numbers: dict[int, int] = {}
        self._objects: list[Any] = []
        records = [self._describe((nest, placements, [each.field.stages for each in placements]))]
        for item in self._objects:  # which grows meanwhile, so deep expressions need no recursion
            records.append(self._record(item))
        self.key = tuple(records)
        self.buffers = [item for item in self._objects if type(item) is Buffer]

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is Node and value.op in _SHARED_BY_ALL:
            return value
        if kind in (Node, Nest, FunctionType) or (kind is not DType and dataclasses.is_dataclass(kind)):
            number = self._numbers.setdefault(id(value), len(self._objects))
            if number == len(self._objects):
                self._objects.append(value)
            return ..., number
        if isinstance(value, tuple | list | dict):
            return tuple([self._describe(item) for item in (value.items() if isinstance(value, dict) else value)])
        return None if isinstance(value, Source) else value

    def _record(self, item: Any) -> Hashable:
        kind: Any = type(item)
        if kind is Node:
            return item.op, item.dtype, self._describe(item.args), self._describe(item.value)
        if kind is FunctionType:
            captured = [cell.cell_contents for cell in item.__closure__ or ()]
            return item.__code__, self._describe([captured, item.__defaults__, item.__kwdefaults__])
        parts = list(vars(item).values()) if kind is Nest else [getattr(item, name) for name in _attributes(kind)]
        return kind, self._describe([*parts, self._memory.get(item)] if kind is Field else parts)


@cache
def _attributes(kind: type) -> list[str]:
    ignored = _IGNORED | {"name"} if kind in _NAMED_FOR_PEOPLE else _IGNORED
    return [each.name for each in dataclasses.fields(kind) if each.name not in ignored]
