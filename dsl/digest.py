"""A hash of everything that a build can see, which is the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import struct
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType
from pumice.runtime.format.program import DeferredArray

from .frontend.expr import Expr
from .frontend.pipeline import Pipeline
from .frontend.schedule import Schedule
from .frontend.sources import Constant, Source, State
from .ir.expressions import RVarRef
from .ir.node import IndexType, Node

_PLAIN = frozenset({type(None), bool, int, str, bytes, DType, IndexType})
# These record how other pipelines and builds have used an object, and have no effect on this build.
_IGNORED_FIELDS = ("_used_at", "range_was_read")
# Hashing a model's weights would take longer than loading them, so a larger array counts only by its type and shape.
_MOST_HASHED_BYTES = 1 << 18


class UnknownObjectError(Exception):
    """Something can't be described exactly, so there is no safe hash."""


class Digest:
    """Objects are numbered as they are met and described by all their fields, so a new field is never left out.

    `arrays` lists the constants and states, in an order that equal hashes share. The hash may leave out their values.
    """

    def __init__(self, *roots: object) -> None:
        self.arrays: list[Constant | State] = []
        self._numbers: dict[int | Node, int] = {}
        self._objects: list[Any] = []
        self._serials: list[int] = []
        records = [self._describe(roots)]
        for item in self._objects:  # which grows meanwhile, so deep expressions need no recursion
            records.append(self._record(item))
        # Serials count all of a process's declarations. Only their order matters.
        ranks = {serial: rank for rank, serial in enumerate(sorted(set(self._serials)))}
        records.append([ranks[serial] for serial in self._serials])
        self.text = hashlib.sha256(ascii(records).encode()).hexdigest()

    def _number(self, item: object) -> int:
        number = self._numbers.setdefault(item if isinstance(item, Node) else id(item), len(self._objects))
        if number == len(self._objects):
            self._objects.append(item)
        return number

    def _describe(self, value: Any) -> object:
        """Plain values as themselves, and objects as their number in a list."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Node):
            return [self._number(value)]
        if isinstance(value, tuple | list):
            return tuple([self._describe(item) for item in value])
        if kind is float:
            return ["float", struct.pack("d", value)]
        if isinstance(value, enum.Enum):
            return [kind.__name__, value.name]
        if kind is dict:
            return ["dict", self._describe(list(value.items()))]
        if kind is frozenset and all(type(item) is str for item in value):
            return ["set", sorted(value)]
        if isinstance(value, DeferredArray) or (isinstance(value, np.ndarray) and value.nbytes > _MOST_HASHED_BYTES):
            return [isinstance(value, DeferredArray), value.dtype.name, value.shape]
        if isinstance(value, np.ndarray | np.generic):
            # In the order of memory, so that a transposed matrix isn't copied.
            content = hashlib.sha256(value.ravel("K").view(np.uint8).data).digest()
            return ["array", value.dtype.name, value.shape, value.strides, content]
        return [self._number(value)]

    def _record(self, item: Any) -> object:
        if isinstance(item, Node) and not isinstance(item, RVarRef):
            return int(item.op), item.dtype, [self._number(arg) for arg in item.args], self._describe(item.payload)
        fields = self._fields(item)
        if isinstance(item, Constant | State):
            self.arrays.append(item)
        if "serial" in fields:
            self._serials.append(fields.pop("serial"))
        return type(item).__name__, list(fields), self._describe(list(fields.values()))

    def _fields(self, item: Any) -> dict[str, Any]:
        if isinstance(item, RVarRef):
            return dict(zip(item.FIELDS, item.payload))
        if isinstance(item, Expr):
            return {"node": item.node}
        if isinstance(item, Source | Pipeline | Schedule):
            return {name: value for name, value in vars(item).items() if name not in _IGNORED_FIELDS}
        if dataclasses.is_dataclass(item):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        raise UnknownObjectError(type(item))
