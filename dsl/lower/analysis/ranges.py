"""What values an expression of data can take: the range that a data-dependent index needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from pumice.runtime.dtypes import DType, bool_, i32, i64

from ...frontend.func import Func
from ...frontend.sources import Constant
from ...frontend.variables import is_host_expression
from ...ir import build
from ...ir import index as ix
from ...ir.fold import convert
from ...ir.node import Node, Op, binary_range, walk

_DEEPEST = 40
_ROUNDING: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "rint": round,
}
_BOUNDED = {"sin": (-1, 1), "cos": (-1, 1), "tanh": (-1, 1), "erf": (-1, 1), "sign": (-1, 1), "sigmoid": (0, 1)}


class Range(NamedTuple):
    """Constant bounds, and perhaps tighter ones in terms of sizes. NaN is ignored: the index is clamped again."""

    lo: Any
    hi: Any
    below: Node | None = None
    above: Node | None = None

    def end(self, upper: bool) -> Node | None:
        symbolic, number = (self.above, self.hi) if upper else (self.below, self.lo)
        if symbolic is None and abs(number) < 2**31 - 1:
            return ix.const(math.ceil(number) if upper else math.floor(number))
        return symbolic


class Ranges:
    """Ranges of the user's expressions, whatever their Vars are."""

    def __init__(self, host_index: Callable[[Node], Node]) -> None:
        self._host_index = host_index
        self._known: dict[Node, Range] = {}

    def __call__(self, node: Node, depth: int = 0) -> Range:
        if node not in self._known:
            dtype = node.dtype
            found = self._derive(node, depth + 1) if depth < _DEEPEST else None
            if found is None or found.lo != found.lo or found.hi != found.hi:
                found = Range(-math.inf, math.inf)
            if dtype.is_float:
                # Rounding is monotonic, so rounding the ends gives the range of the rounded values.
                found = found._replace(lo=convert(found.lo, dtype), hi=convert(found.hi, dtype))
            elif found.lo < dtype.min or found.hi > dtype.max:
                found = Range(dtype.min, dtype.max)
            self._known[node] = found
        return self._known[node]

    def _derive(self, node: Node, depth: int) -> Range | None:
        op = node.op
        if op is Op.CONST:
            return Range(node.value, node.value)
        if op is Op.RVAR:
            start = self._host_index(node.value.start)
            return _between(start, ix.maximum(ix.add(start, self._host_index(node.value.extent), -1), start), node)
        if op is Op.CALL:
            return self._of_source(node, depth)
        is_exact = node.dtype in (i32, i64) or (op is Op.PARAM and node.dtype.is_integer)
        if is_exact and all(isinstance(item, Node) for item in node.free) and is_host_expression(node):
            return _between(self._host_index(node), self._host_index(node), node)
        parts = [self(arg, depth) for arg in node.args]
        if op is Op.SELECT:
            return _either(*parts[1:])
        if op is Op.MIN or op is Op.MAX:
            return _extremum(op, *parts)
        if op is Op.CAST:
            if node.dtype is bool_:
                return Range(0, 1)
            saturates = node.args[0].dtype.is_float and node.dtype.is_integer
            return _saturated(parts[0], node.dtype) if saturates else parts[0]
        if op is Op.MATH:
            return _math(node.value, parts[0])
        if op is Op.NEG:
            return Range(-parts[0].hi, -parts[0].lo)
        return _arithmetic(op, parts[0], parts[1], node.dtype.is_float) if len(parts) == 2 else None

    def _of_source(self, call: Node, depth: int) -> Range | None:
        source, part = call.value
        if isinstance(source, Constant) and source.data.size and source.dtype.is_integer:
            return Range(source.data.min().item(), source.data.max().item())
        if not isinstance(source, Func) or source.fold is not None:
            return None
        options, values = [], [definition.values[part] for definition in source.definitions]
        while values:
            value = values.pop()
            if source not in value.free or value.op not in (Op.SELECT, Op.CALL):
                options.append(self._of_value(value, source, depth))
            elif value.op is Op.SELECT:
                values += value.args[1:]
            elif value.value != call.value:
                return None
        return reduce(_either, options)

    def _of_value(self, value: Node, source: Func, depth: int) -> Range:
        """The Func's own earlier values are of unknown range, but a clamp around them still counts."""
        if source not in value.free:
            return self(value, depth)
        unaware = Ranges(self._host_index)
        for node in walk((value,)):
            if node.op is Op.CALL and node.value[0] is source:
                unaware(node, _DEEPEST)
        return unaware(value, depth)


def _between(lo: Node, hi: Node, typed: Node) -> Range:
    return Range(max(lo.lo, typed.dtype.min), min(hi.hi, typed.dtype.max), lo, hi)


def _symbolic(op: Op, a: Range, b: Range, upper: bool, needs_both: bool) -> Node | None:
    if (a.above or b.above if upper else a.below or b.below) is None:
        return None
    x, y = a.end(upper), b.end(upper)
    return build.binary(op, x, y) if x and y else None if needs_both else x or y


def _either(a: Range, b: Range) -> Range:
    below, above = _symbolic(Op.MIN, a, b, False, True), _symbolic(Op.MAX, a, b, True, True)
    return Range(min(a.lo, b.lo), max(a.hi, b.hi), below, above)


def _extremum(op: Op, a: Range, b: Range) -> Range:
    pick = min if op is Op.MIN else max
    below, above = _symbolic(op, a, b, False, op is Op.MIN), _symbolic(op, a, b, True, op is Op.MAX)
    return Range(pick(a.lo, b.lo), pick(a.hi, b.hi), below, above)


def _saturated(x: Range, dtype: DType) -> Range:
    """A bound in terms of sizes may lie beyond the type, and then the value stops short of it."""
    below = ix.minimum(x.below, dtype.max) if x.below and dtype.max < i32.max else x.below
    above = ix.maximum(x.above, dtype.min) if x.above and dtype.min > i32.min else x.above
    return Range(convert(x.lo, dtype), convert(x.hi, dtype), below, above)


def _math(name: str, x: Range) -> Range | None:
    if name in _ROUNDING:
        # Bounds in terms of sizes are integers, which rounding leaves alone.
        lo, hi = (_ROUNDING[name](end) if math.isfinite(end) else end for end in x[:2])
        return x._replace(lo=lo, hi=hi)
    if name == "abs":
        return Range(max(x.lo, -x.hi, 0), max(-x.lo, x.hi))
    return Range(*_BOUNDED[name]) if name in _BOUNDED else None


def _arithmetic(op: Op, a: Range, b: Range, is_float: bool) -> Range | None:
    if op is Op.DIV and (b.lo > 0 or b.hi < 0):
        corners = [x / y for x in a[:2] for y in b[:2]]
        return Range(min(corners), max(corners))
    ends = binary_range(op, a[:2], b[:2]) if not is_float or op in (Op.ADD, Op.SUB, Op.MUL) else None
    if ends is not None and op is Op.MOD and b.lo >= 0 and b.above is not None:
        return Range(*ends, None, ix.maximum(ix.sub(b.above, 1), 0))
    if ends is not None and op in (Op.ADD, Op.SUB):
        added = b if op is Op.ADD else Range(-b.hi, -b.lo)
        return Range(*ends, _symbolic(Op.ADD, a, added, False, True), _symbolic(Op.ADD, a, added, True, True))
    return None if ends is None else Range(*ends)
