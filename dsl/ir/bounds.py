"""Interval analysis: the lowest and highest value of an expression, in terms of what doesn't vary.

`Bounds` answers that for an index as some variables run over their ranges, which is the heart of bounds inference:

    x + r - 1,  with x in [16*xo, 16*xo + 15] and r in [0, 2],  lies in  [16*xo - 1, 16*xo + 16]

`ValueBounds` answers it for a typed value that comes from data, before that is used as an index:

    i32(clamp(depth[x], 0.0, f32(N - 1)))  lies in  [0, N - 1]

Both combine the intervals of operands by the rules in `_interval_of`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from pumice.runtime.dtypes import DType, bool_

from . import build
from . import index as ix
from .constant_folding import convert
from .expressions import BIT_COUNTS, Call, Const, MathCall, Sum
from .node import BINARY_RANGES, Node, Op, index_type
from .prover import at_most, facts_of, greatest, least

# The number of different sets of conditions under which `Bounds` analyses the arms of selects.
_MOST_CASES = 512
# How far `ValueBounds` follows a value back before it takes the range of its type.
_DEEPEST = 40


class Interval(NamedTuple):
    lo: Node
    hi: Node  # inclusive

    @property
    def extent(self) -> Node:
        return ix.linear(((self.hi, 1), (self.lo, -1)), 1)

    @staticmethod
    def sized(start: ix.Index, extent: ix.Index) -> Interval:
        return Interval(ix.const(start), ix.add(start, extent, -1))


Box = tuple[Interval, ...]  # an interval for each dimension


def union(intervals: Iterable[Interval]) -> Interval:
    los, his = zip(*intervals)
    return Interval(reduce(least, dict.fromkeys(los)), reduce(greatest, dict.fromkeys(his)))


def merge_boxes(boxes: Iterable[Box]) -> Box:
    return tuple(map(union, zip(*boxes)))


def covers(outer: Box, inner: Box) -> bool:
    return all(at_most(a.lo, b.lo) and at_most(b.hi, a.hi) for a, b in zip(outer, inner))


def nonempty(box: Iterable[Interval]) -> Node:
    return build.all_of(ix.less_equal(*span) for span in box)


def mapped_box(box: Box, change: Callable[[Node], Node]) -> Box:
    return tuple(Interval(change(span.lo), change(span.hi)) for span in box)


def _interval_of(node: Node, operands: Sequence[Interval]) -> Interval:
    """The interval of an arithmetic node, given one for each of its operands."""
    match node.op:
        case Op.SUM if isinstance(node, Sum):
            return _weighted_sum(list(zip(operands, node.coefficients)), node.constant)
        case Op.ADD | Op.SUB:
            return _weighted_sum([(operands[0], 1), (operands[1], 1 if node.op is Op.ADD else -1)], 0)
        case Op.MIN | Op.MAX:
            a, b = operands
            return Interval(build.binary(node.op, a.lo, b.lo), build.binary(node.op, a.hi, b.hi))
        case Op.PRODUCT:
            return reduce(_multiply, operands)
        case Op.FLOOR_DIV:
            return _divide(*operands)
        case Op.MOD:
            return _remainder(*operands)
    raise AssertionError(f"{node.op.name} has no interval rule")


def _weighted_sum(parts: Sequence[tuple[Interval, int]], constant: int) -> Interval:
    lo = ix.linear([(span.lo if weight > 0 else span.hi, weight) for span, weight in parts], constant)
    hi = ix.linear([(span.hi if weight > 0 else span.lo, weight) for span, weight in parts], constant)
    return Interval(lo, hi)


def _extremes(corners: Iterable[Node]) -> Interval:
    return union(Interval(corner, corner) for corner in corners)


def _multiply(a: Interval, b: Interval) -> Interval:
    if a.lo.lo >= 0 and b.lo.lo >= 0:
        return Interval(ix.mul(a.lo, b.lo), ix.mul(a.hi, b.hi))
    return _extremes(ix.mul(x, y) for x in a for y in b)


def _divide(a: Interval, d: Interval) -> Interval:
    if d.lo is d.hi and d.lo.lo >= 0:
        return Interval(ix.floordiv(a.lo, d.lo), ix.floordiv(a.hi, d.lo))
    if d.lo is d.hi or d.lo.lo > 0 or d.hi.hi < 0:
        return _extremes(ix.floordiv(x, y) for x in a for y in d)
    if d.lo.lo >= 0:
        return _extremes((*a, ix.ZERO))
    return _extremes((*a, *[ix.mul(end, -1) for end in a]))


def _remainder(a: Interval, d: Interval) -> Interval:
    if d.lo is d.hi and d.lo.op is Op.CONST and ix.floordiv(a.lo, d.lo) is ix.floordiv(a.hi, d.lo):
        return Interval(ix.mod(a.lo, d.lo), ix.mod(a.hi, d.lo))
    hi = ix.maximum(ix.sub(d.hi, 1), 0)
    return Interval(ix.minimum(ix.add(d.lo, 1), 0), least(hi, a.hi) if a.lo.lo >= 0 and a.hi.is_host else hi)


class Bounds:
    """The interval that an index covers as the variables in `ranges`, and all data, vary. `facts` are nonnegative."""

    def __init__(self, ranges: Mapping[Node, Interval], facts: Sequence[Node] = ()) -> None:
        self._ranges = ranges
        self._facts = [fact for fact in facts if self.varies(fact)]
        self._known: dict[Node, Interval] = {}
        self._without_facts = Bounds(ranges) if self._facts else self
        self._cases: dict[tuple[Node, ...], Bounds] = {}  # for the arms of selects, by the facts that hold there

    def varies(self, node: Node) -> bool:
        return node.is_opaque or not self._ranges.keys().isdisjoint(node.free)

    def __call__(self, node: Node) -> Interval:
        found = self._known.get(node)
        if found is None:
            found = self._narrowed(node, self._from_operands(node)) if self.varies(node) else Interval(node, node)
            self._known[node] = found
        return found

    def _from_operands(self, node: Node) -> Interval:
        if node in self._ranges:
            return self._ranges[node]
        if node.op is Op.SELECT:
            return self._select(*node.args)
        if isinstance(node, Sum) and any(atom.op is Op.PRODUCT for atom in node.args):
            return self._factored_sum(node)
        if node.op in (Op.SUM, Op.PRODUCT, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX):
            return _interval_of(node, [self(arg) for arg in node.args])
        return Interval(ix.const(node.lo), ix.const(node.hi))

    def _factored_sum(self, node: Sum) -> Interval:
        """Bounds terms with the same varying factors together: `i*W - 2*i` is `i * (W - 2)`, and not two free terms."""
        groups: dict[tuple[Node, ...], list[tuple[Node, int]]] = {}
        for atom, weight in zip(node.args, node.coefficients):
            groups.setdefault(tuple(filter(self.varies, ix.factors(atom))), []).append((atom, weight))
        parts = []
        for moving, terms in groups.items():
            if moving and len(terms) > 1:
                fixed = [(ix.product(f for f in ix.factors(atom) if not self.varies(f)), w) for atom, w in terms]
                scale = ix.linear(fixed)
                parts.append((_multiply(self(ix.product(moving)), Interval(scale, scale)), 1))
            else:
                parts += [(self(atom), weight) for atom, weight in terms]
        return _weighted_sum(parts, node.constant)

    def _narrowed(self, node: Node, interval: Interval) -> Interval:
        """Uses the facts. Under `x - n >= 0`, the index `x - n + 3` is at least 3, whatever the range of `x`.

        In general, if node == multiple * fact + rest, and rest has none of the fact's varying terms, then rest bounds
        the node on one side.
        """
        lo, hi = interval
        terms = ix.split_terms(node)[0] if self._facts else {}
        for fact in self._facts:
            moving = {atom: weight for atom, weight in ix.split_terms(fact)[0].items() if self.varies(atom)}
            first, weight = next(iter(moving.items()))
            multiple = terms.get(first, 0) // weight
            if multiple and all(terms.get(atom) == multiple * weight for atom, weight in moving.items()):
                rest = self._without_facts(ix.linear(((node, 1), (fact, -multiple))))
                lo, hi = (greatest(lo, rest.lo), hi) if multiple > 0 else (lo, least(hi, rest.hi))
        return Interval(lo, hi)

    def _select(self, condition: Node, if_true: Node, if_false: Node) -> Interval:
        if not self.varies(condition):
            return Interval(*[build.select(condition, a, b) for a, b in zip(self(if_true), self(if_false))])
        arms = ((condition, if_true), (build.invert(condition), if_false))
        return union(self._given(facts_of(taken))(arm) for taken, arm in arms)

    def _given(self, facts: Sequence[Node]) -> Bounds:
        known = tuple(dict.fromkeys((*self._facts, *facts)))
        if len(known) == len(self._facts):
            return self
        if known not in self._cases:
            if len(self._cases) >= _MOST_CASES:
                return self._without_facts
            self._cases[known] = case = Bounds(self._ranges, known)
            case._cases, case._without_facts = self._cases, self._without_facts
        return self._cases[known]


class ValueRange(NamedTuple):
    """Constant bounds on a typed value, infinite for a float that has none, and perhaps tighter ones in terms of sizes.

    NaN is ignored, because the index that is made from the value is clamped to this range again.
    """

    lo: Any
    hi: Any
    symbolic: Interval | None = None

    @property
    def interval(self) -> Interval:
        """Whole-number bounds. An infinity becomes the largest float, which converts to any integer type alike."""
        lo, hi = (max(-sys.float_info.max, min(end, sys.float_info.max)) for end in (self.lo, self.hi))
        return self.symbolic or Interval(ix.const(math.floor(lo)), ix.const(math.ceil(hi)))

    @property
    def as_index(self) -> Interval | None:
        """None if either end is as far out as an index can go, since that says nothing."""
        lo, hi = self.interval
        return None if lo.hi <= -index_type.max or hi.lo >= index_type.max else Interval(lo, hi)


_ROUNDING: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "rint": round,
}
_BOUNDED_MATH = {"sin": (-1, 1), "cos": (-1, 1), "tanh": (-1, 1), "erf": (-1, 1), "sign": (-1, 1), "sigmoid": (0, 1)}


class ValueBounds:
    """The range of a typed expression, whatever its variables and data are.

    The caller knows more about some nodes. `exact(node)` gives the interval of one that is really an index, such as a
    Size. `alternatives(call)` gives expressions among whose values all of the call's are, such as a Func's definitions.
    """

    def __init__(
        self, exact: Callable[[Node], Interval | None], alternatives: Callable[[Call[Any]], Sequence[Node]]
    ) -> None:
        self._exact, self._alternatives = exact, alternatives
        self._known: dict[Node, ValueRange] = {}

    def __call__(self, node: Node, depth: int = 0) -> ValueRange:
        if node not in self._known:
            dtype = node.dtype
            found = self._derive(node, depth + 1) if depth < _DEEPEST else None
            if found is None or found.lo != found.lo or found.hi != found.hi:
                found = ValueRange(-math.inf, math.inf)
            if dtype.is_float:
                # Rounding is monotonic, so rounding the ends gives the range of the rounded values.
                found = found._replace(lo=convert(found.lo, dtype), hi=convert(found.hi, dtype))
            elif found.lo < dtype.min or found.hi > dtype.max:  # It may wrap.
                found = ValueRange(dtype.min, dtype.max)
            self._known[node] = _tightened(found)
        return self._known[node]

    def _derive(self, node: Node, depth: int) -> ValueRange | None:
        if isinstance(node, Const):
            return ValueRange(node.value, node.value)
        if isinstance(node, Call):
            return _either([self(option, depth) for option in self._alternatives(node)])
        if (exact := self._exact(node)) is not None:
            return ValueRange(max(exact.lo.lo, node.dtype.min), min(exact.hi.hi, node.dtype.max), exact)
        parts = [self(arg, depth) for arg in node.args]
        if node.op is Op.SELECT:
            return _either(parts[1:])
        if node.op is Op.EFFECT:
            return parts[0]
        if node.op is Op.CAST:
            return _converted(parts[0], node.args[0].dtype, node.dtype)
        if isinstance(node, MathCall):
            return ValueRange(node.lo, node.hi) if node.name in BIT_COUNTS else _math_range(node.name, parts[0])
        if node.op is Op.NEG:
            return ValueRange(-parts[0].hi, -parts[0].lo)
        return _arithmetic_range(node, *parts) if len(parts) == 2 else None


def _tightened(found: ValueRange) -> ValueRange:
    """Where an end of the symbolic interval is only a constant, the value's own constant bound is at least as good."""
    if found.symbolic is None:
        return found
    pairs = zip(found.symbolic, ValueRange(found.lo, found.hi).interval)
    return found._replace(symbolic=Interval(*[plain if isinstance(end, Const) else end for end, plain in pairs]))


def _either(options: Sequence[ValueRange]) -> ValueRange | None:
    if not options:
        return None
    symbolic = union(each.interval for each in options) if any(each.symbolic for each in options) else None
    return ValueRange(min(each.lo for each in options), max(each.hi for each in options), symbolic)


def _converted(x: ValueRange, source: DType, dtype: DType) -> ValueRange:
    if dtype is bool_:
        return ValueRange(0, 1)
    if not (source.is_float and dtype.is_integer):
        return x
    # The conversion saturates, so the value stops short of a bound in terms of sizes that lies beyond the type.
    symbolic = x.symbolic and Interval(ix.minimum(x.symbolic.lo, dtype.max), ix.maximum(x.symbolic.hi, dtype.min))
    return ValueRange(convert(x.lo, dtype), convert(x.hi, dtype), symbolic)


def _math_range(name: str, x: ValueRange) -> ValueRange | None:
    if name in _ROUNDING:
        # Bounds in terms of sizes are integers, which rounding leaves alone.
        lo, hi = (_ROUNDING[name](end) if math.isfinite(end) else end for end in (x.lo, x.hi))
        return x._replace(lo=lo, hi=hi)
    if name == "abs":
        return ValueRange(max(x.lo, -x.hi, 0), max(-x.lo, x.hi))
    return ValueRange(*_BOUNDED_MATH[name]) if name in _BOUNDED_MATH else None


def _arithmetic_range(node: Node, a: ValueRange, b: ValueRange) -> ValueRange | None:
    op = node.op
    if op is Op.DIV and (b.lo > 0 or b.hi < 0):
        corners = [x / y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        return ValueRange(min(corners), max(corners))
    has_rule = op in ((Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX) if node.dtype.is_float else BINARY_RANGES)
    ends = BINARY_RANGES[op]((a.lo, a.hi), (b.lo, b.hi)) if has_rule else None
    if ends is None:
        return None
    is_symbolic = (a.symbolic or b.symbolic) and op in (Op.ADD, Op.SUB, Op.MIN, Op.MAX, Op.MOD)
    return ValueRange(*ends, _interval_of(node, (a.interval, b.interval)) if is_symbolic else None)
