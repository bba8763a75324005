"""A parallel scan, built from ordinary Funcs.

The axis is cut into blocks, which are scanned side by side. Their totals are scanned in the same way, and each element
then takes in the total of the blocks before its own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.node import Node
from .directives import axis_names
from .expr import ComplexExpr, Expr, as_node, maximum, minimum, select
from .func import Func, ScanStep
from .location import definition_error
from .sources import Source
from .variables import RVar, Var

# The block length at each level. One loop scans what is left: a step for each 2**20 elements.
_BLOCKS = (32, 128, 256)
_SERIAL = 64

_UFUNCS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add, np.multiply: operator.mul, np.minimum: minimum, np.maximum: maximum,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
}  # fmt: skip

Reader = Callable[[Any], Any]


def scan(
    source: Source, axis: int | Var = -1, op: Callable[[Any, Any], Any] = operator.add, reverse: bool = False
) -> Func:
    """The running result of `op` along an axis: element i combines elements 0 to i, in order.

    `op(earlier, later)` must be associative. It takes and returns expressions of the source's type, or tuples of them.
    With `reverse`, the scan starts at the last element, so `earlier` is the value that is nearer the end.
    """
    if not isinstance(source, Source) or not callable(op) or isinstance(op, Source):
        raise definition_error("pu.scan takes an Input or a Func, an axis, and a function of two values such as np.add")
    if not isinstance(reverse, bool | np.bool_):
        raise definition_error(f"reverse= of pu.scan takes True or False, not {reverse!r}")
    if isinstance(op, np.ufunc):
        if op not in _UFUNCS:
            raise definition_error(f"pu.scan can't use np.{op.__name__}; write the operation as a lambda of two values")
        op = _UFUNCS[op]
    shape, names = source.shape, axis_names(source)
    position = names.index(axis.name) if isinstance(axis, Var) and axis.name in names else axis
    if not isinstance(position, int) or not -len(names) <= position < len(names):
        raise definition_error(
            f"{source.name} has no axis {axis} to scan; give a position below {len(names)} or one of {list(names)}"
        )
    scanner = _Scanner(source, tuple(map(Var, names)), position % len(names), op)
    length = shape[position]

    def in_order(i: Any) -> Any:
        return length - 1 - i if reverse else i

    read = scanner.scanned(lambda i: source[scanner.key(in_order(i))], length, as_node(length).hi, 0)
    result = Func(f"{source.name}_scan", shape)
    result[scanner.indices] = read(in_order(scanner.indices[position]))
    earlier = scanner.key(scanner.indices[position] + (1 if reverse else -1))
    step = scanner.combine(result[earlier], source[scanner.indices])
    parts = [part for value in (step if isinstance(step, tuple) else (step,)) for part in _components(value)]
    result.scan_step = ScanStep(source, scanner.axis, bool(reverse), result.index_nodes(earlier), tuple(parts))
    return result


def _components(value: Expr | ComplexExpr) -> tuple[Node, ...]:
    return (value.real.node, value.imag.node) if isinstance(value, ComplexExpr) else (value.node,)


@dataclass
class _Scanner:
    source: Source
    indices: tuple[Var, ...]
    axis: int
    op: Callable[[Any, Any], Any]

    def key(self, *along: Any) -> tuple[Any, ...]:
        return (*self.indices[: self.axis], *along, *self.indices[self.axis + 1 :])

    def scanned(self, read: Reader, length: Any, longest: int, level: int) -> Reader:
        """The scan of read(0) to read(length - 1). `longest` is the most that `length` can be."""
        if longest <= _SERIAL or level == len(_BLOCKS):
            return self._serial(read, length, level)
        size, name = _BLOCKS[level], self.indices[self.axis].name
        count, width = (length + size - 1) // size, minimum(length, size)
        block, within = Var(f"{name}_block"), Var(f"{name}_within")
        step = RVar(f"{name}_step", maximum(width - 1, 0), start=1)
        local = self._stage(f"blocks{level}", count, width)
        # What the last block makes of its overhang is never used.
        local[self.key(block, within)] = read(minimum(block * size + within, length - 1))
        local[self.key(block, step)] = self.combine(local[self.key(block, step - 1)], local[self.key(block, step)])
        totals = self.scanned(lambda i: local[self.key(i, width - 1)], count, -(-longest // size), level + 1)

        def finished(i: Any) -> Any:
            own = local[self.key(i // size, minimum(i % size, width - 1))]
            return select(i >= size, self.combine(totals(maximum(i // size - 1, 0)), own), own)

        return finished

    def _serial(self, read: Reader, length: Any, level: int) -> Reader:
        index = self.indices[self.axis]
        step = RVar(f"{index.name}_step", maximum(length - 1, 0), start=1)
        running = self._stage(f"running{level}", length)
        running[self.key(index)] = read(index)
        running[self.key(step)] = self.combine(running[self.key(step - 1)], running[self.key(step)])
        return lambda i: running[self.key(i)]

    def _stage(self, role: str, *extents: Any) -> Func:
        shape = self.source.shape
        return Func(f"{self.source.name}_{role}", (*shape[: self.axis], *extents, *shape[self.axis + 1 :]))

    def combine(self, earlier: Any, later: Any) -> Any:
        result = self.op(earlier, later)
        parts = tuple(result) if isinstance(result, tuple | list) else (result,)
        types = self.source.value_types
        if tuple(part.dtype if isinstance(part, Expr | ComplexExpr) else None for part in parts) != types:
            raise definition_error(
                f"the operation in the scan of {self.source.name} must give {list(types)}, not {result}; "
                "pu.cast its result, or scan a Func of the wider type"
            )
        return parts if len(parts) > 1 else parts[0]
