"""The range of values that an expression can take in one call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType

from ..ir.expressions import BIT_COUNTS, Call, Const, MathCall, SizeRef, Symbol
from ..ir.node import Node, Op, walk
from .operations import Data, apply

# Both ends are included. NaN is left out of account: an index that comes from one is clamped when it is used.
Interval = tuple[Any, Any]

_EXACT: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.FLOOR_DIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.not_,
    Op.SELECT: lambda condition, a, b: a if condition else b,
    Op.CAST: int,
}
_EXTREME_AT_CORNERS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX})
_TESTS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR, Op.NOT})
_INCREASING = frozenset({"floor", "ceil", "trunc", "rint", "round", "tanh", "sigmoid", "sign", "erf"})


def exact_value(root: Node, scalars: Mapping[str, Data]) -> int:
    """A size or an extent, in integers that never wrap."""
    values: dict[Node, Any] = {}
    for node in walk((root,)):
        if node.args:
            values[node] = _EXACT[node.op](*[values[arg] for arg in node.args])
        else:
            values[node] = int(scalars[node.name]) if isinstance(node, Symbol) else int(node)
    return int(values[root])


def whole_range(dtype: DType) -> Interval:
    return (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)


def union(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def intervals(roots: Iterable[Node], leaf: Callable[[Node], Interval]) -> dict[Node, Interval]:
    """An interval for each root. `leaf` gives those of symbols and calls."""
    known: dict[Node, Interval] = {}
    for node in walk(roots):
        if isinstance(node, Const):
            found: Interval | None = (node.value, node.value)
        elif node.op is Op.WHILE_LOOP:
            found = None
        elif isinstance(node, Call) or not node.args:
            found = leaf(node)
        else:
            found = _operation(node, [known[arg] for arg in node.args])
        whole = whole_range(node.dtype)
        known[node] = found if found and whole[0] <= found[0] <= found[1] <= whole[1] else whole
    return known


def _operation(node: Node, args: list[Interval]) -> Interval | None:
    op, a, b = node.op, args[0], args[-1]
    if op is Op.SELECT:
        return union(args[1], b) if a[0] < a[1] else args[1] if a[0] else b
    if op is Op.EFFECT:
        return a
    if node.dtype.kind == "bool":
        return _test_of_sizes(node, args)
    if isinstance(node, MathCall) and node.name in ("abs", "absolute"):
        return max(a[0], -a[1], 0), max(-a[0], a[1])
    if isinstance(node, MathCall) and node.name in BIT_COUNTS:
        return 0, node.dtype.bits
    if isinstance(node, MathCall) and node.name in ("sin", "cos"):
        return -1.0, 1.0
    if node.dtype.is_float or node.args[0].dtype.is_float:
        return _float_operation(node, args)
    if op is Op.CAST:
        return a
    if op in _EXTREME_AT_CORNERS:
        return _span(_EXACT[op](*corner) for corner in _corners(args))
    if op is Op.FLOOR_DIV:
        return _span(_EXACT[op](x, d) for x in a for d in (*b, -1, 0, 1) if b[0] <= d <= b[1])
    if op is Op.MOD:
        if b[0] == b[1] > 0 and a[0] // b[0] == a[1] // b[0]:
            return a[0] % b[0], a[1] % b[0]
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if op is Op.AND and max(a[0], b[0]) >= 0:
        return 0, min(side[1] for side in args if side[0] >= 0)
    if op in (Op.OR, Op.XOR) and min(a[0], b[0]) >= 0:
        return 0, 2 ** max(a[1], b[1]).bit_length() - 1
    if op in (Op.SHL, Op.SHR) and b[0] >= 0 and b[1] < node.dtype.bits:
        return _span(x << count if op is Op.SHL else x >> count for x in a for count in b)
    return None


def _test_of_sizes(node: Node, args: list[Interval]) -> Interval | None:
    """The outcome of a test that involves only sizes. Tests of data stay open, since a NaN lies in no interval."""
    are_points = all(lo == hi for lo, hi in args) and not any(arg.dtype.is_float for arg in node.args)
    if not are_points or node.op not in _TESTS or not all(isinstance(each, SizeRef) for each in node.free):
        return None
    outcome = int(_EXACT[node.op](*[lo for lo, _ in args]))
    return outcome, outcome


def _float_operation(node: Node, args: list[Interval]) -> Interval | None:
    """Rounding keeps order, so the operation itself, applied at the corners, gives the ends."""
    divides = node.op is Op.DIV and (args[1][0] > 0 or args[1][1] < 0)
    increasing = node.op is Op.CAST or (isinstance(node, MathCall) and node.name in _INCREASING)
    if not (divides or increasing or node.op in _EXTREME_AT_CORNERS):
        return None
    if node.op is not Op.CAST and all(ends == (-math.inf, math.inf) for ends in args):
        return None
    columns = zip(zip(*_corners(args)), node.args)
    ends = apply(node, [np.array(column, arg.dtype.numpy) for column, arg in columns]).tolist()
    return None if any(end != end for end in ends) else _span(ends)


def _corners(args: list[Interval]) -> list[tuple[Any, ...]]:
    return [(x,) for x in args[0]] if len(args) == 1 else [(x, y) for x in args[0] for y in args[1]]


def _span(values: Iterable[Any]) -> Interval:
    ordered = sorted(values)
    return ordered[0], ordered[-1]
