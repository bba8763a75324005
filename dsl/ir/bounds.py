"""Symbolic intervals of index expressions, and a small prover to compare their ends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from . import build
from . import index as ix
from .node import Node, Op

# Case splits allowed in one proof. Giving up is always safe: it leaves a guard in, or a region larger.
_PROOF_STEPS = 120
_MOST_CASES = 512


class Interval(NamedTuple):
    lo: Node
    hi: Node  # inclusive

    @property
    def extent(self) -> Node:
        return ix.linear(((self.hi, 1), (self.lo, -1)), 1)

    @staticmethod
    def sized(start: ix.Index, extent: ix.Index) -> Interval:
        return Interval(ix.const(start), ix.add(start, extent, -1))


Box = tuple[Interval, ...]


def facts_of(condition: Node) -> tuple[Node, ...]:
    """The index expressions that `condition` shows to be nonnegative."""
    return tuple(part.args[0] for part in build.conjuncts(condition) if part.op is Op.NONNEGATIVE)


def upper_bound(x: Node, facts: Sequence[Node] = (), goal: int | None = None) -> int:
    """A constant that `x` never exceeds. Tighter than `x.hi` where minima, maxima and divisions cancel."""
    steps, facts = _PROOF_STEPS, [*facts, *filter(None, map(_undivided, facts))]

    def search(x: Node, goal: int | None) -> int:
        nonlocal steps
        best = min([x.hi, *[_plus_cancelling(x, fact).hi for fact in facts if not fact.free.isdisjoint(x.free)]])
        steps -= 1
        if steps < 0 or x.op is Op.CONST or (goal is not None and best <= goal):
            return best
        terms = ix.split_terms(x)[0]

        def cases(atom: Node, options: Iterable[Node]) -> Iterable[int]:
            weight = terms[atom]
            return (search(ix.linear(((x, 1), (atom, -weight), (option, weight))), goal) for option in options)

        # First split where every case must be bounded, so that each may then choose its own best relaxation.
        for atom, weight in terms.items():
            if atom.op is Op.SELECT or atom.op is (Op.MAX if weight > 0 else Op.MIN):
                return min(best, max(cases(atom, atom.args[-2:])))
        for atom, weight in sorted(terms.items(), key=lambda term: term[1]):
            if atom.op is Op.MIN or atom.op is Op.MAX:
                best = min(best, *cases(atom, atom.args))
            elif atom.op is Op.FLOOR_DIV and atom.args[1].op is Op.CONST:
                n = atom.args[1].value
                scaled = ix.linear(((x, n), (atom, -weight * n), (atom.args[0], weight)), max(-weight, 0) * (n - 1))
                return min(best, search(scaled, None if goal is None else goal * n + n - 1) // n)
            elif weight > 0 and (largest := ix.largest(atom)) is not atom:
                best = min(best, *cases(atom, (ix.maximum(largest, 0) if atom.op is Op.MOD else largest,)))
            if goal is not None and best <= goal:
                break
        return best

    return search(x, goal)


def _undivided(fact: Node) -> Node | None:
    """a // n + b >= 0 says the same as a + n * b >= 0."""
    for atom, weight in ix.split_terms(fact)[0].items():
        if weight == 1 and atom.op is Op.FLOOR_DIV and atom.args[1].op is Op.CONST:
            n = atom.args[1].value
            return ix.linear(((fact, n), (atom, -n), (atom.args[0], 1)))
    return None


def _plus_cancelling(x: Node, fact: Node) -> Node:
    """`x` plus the positive multiple of `fact` that cancels a term, or else plus `fact`."""
    terms = ix.split_terms(x)[0]
    multiples = [-terms.get(atom, 0) // weight for atom, weight in ix.split_terms(fact)[0].items()]
    return ix.linear(((x, 1), (fact, max([1, *multiples]))))


def at_most(a: ix.Index, b: ix.Index, facts: Sequence[Node] = ()) -> bool:
    """Whether a <= b can be shown."""
    gap = ix.sub(a, b)
    return gap.hi <= 0 or (gap.lo <= 0 and upper_bound(gap, facts, 0) <= 0)


def unless_proven(condition: Node, facts: Sequence[Node] = ()) -> Node:
    """`condition` without the bounds that always hold."""
    parts = build.conjuncts(condition)
    return build.all_of(p for p in parts if p.op is not Op.NONNEGATIVE or not at_most(0, p.args[0], facts))


def least(a: Node, b: Node) -> Node:
    return a if at_most(a, b) else b if at_most(b, a) else ix.minimum(a, b)


def greatest(a: Node, b: Node) -> Node:
    return a if at_most(b, a) else b if at_most(a, b) else ix.maximum(a, b)


def union(intervals: Iterable[Interval]) -> Interval:
    los, his = zip(*intervals)
    return Interval(reduce(least, dict.fromkeys(los)), reduce(greatest, dict.fromkeys(his)))


class Bounds:
    """The interval that an expression covers as some variables, and all data, vary. `facts` are nonnegative."""

    def __init__(self, ranges: Mapping[Node, Interval], facts: Sequence[Node] = ()) -> None:
        self._ranges = ranges
        self._facts = [fact for fact in facts if self.varies(fact)]
        self._known: dict[Node, Interval] = {}
        self._unrefined = Bounds(ranges) if self._facts else self
        self._cases: dict[tuple[Node, ...], Bounds] = {}  # for the arms of selects, by the facts that hold there

    def varies(self, node: Node) -> bool:
        return node.is_opaque or not self._ranges.keys().isdisjoint(node.free)

    def __call__(self, node: Node) -> Interval:
        found = self._known.get(node)
        if found is None:
            found = self._refined(node, self._by_parts(node)) if self.varies(node) else Interval(node, node)
            self._known[node] = found
        return found

    def _refined(self, node: Node, interval: Interval) -> Interval:
        """If node == m * fact + rest, where rest shares nothing that varies with the fact, rest bounds one side."""
        lo, hi = interval
        terms = ix.split_terms(node)[0] if self._facts else {}
        for fact in self._facts:
            moving = {atom: weight for atom, weight in ix.split_terms(fact)[0].items() if self.varies(atom)}
            first, weight = next(iter(moving.items()))
            multiple = terms.get(first, 0) // weight
            if multiple and all(terms.get(atom) == multiple * weight for atom, weight in moving.items()):
                rest = self._unrefined(ix.linear(((node, 1), (fact, -multiple))))
                lo, hi = (greatest(lo, rest.lo), hi) if multiple > 0 else (lo, least(hi, rest.hi))
        return Interval(lo, hi)

    def _by_parts(self, node: Node) -> Interval:
        op, args = node.op, node.args
        if node in self._ranges:
            return self._ranges[node]
        if op is Op.SUM:
            parts = [(self(atom), weight) for atom, weight in zip(args, node.value[0])]
            lo = ix.linear([(span.lo if weight > 0 else span.hi, weight) for span, weight in parts], node.value[1])
            hi = ix.linear([(span.hi if weight > 0 else span.lo, weight) for span, weight in parts], node.value[1])
            return Interval(lo, hi)
        if op is Op.MIN or op is Op.MAX:
            a, b = map(self, args)
            return Interval(build.binary(op, a.lo, b.lo), build.binary(op, a.hi, b.hi))
        if op is Op.PRODUCT:
            return reduce(_multiply, map(self, args))
        if op is Op.FLOOR_DIV:
            return _divide(self(args[0]), self(args[1]))
        if op is Op.MOD:
            return _remainder(self(args[0]), self(args[1]))
        if op is Op.SELECT:
            return self._select(*args)
        return Interval(ix.const(node.lo), ix.const(node.hi))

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
                return self._unrefined
            self._cases[known] = case = Bounds(self._ranges, known)
            case._cases, case._unrefined = self._cases, self._unrefined
        return self._cases[known]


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
