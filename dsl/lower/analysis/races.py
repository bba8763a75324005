"""Dependence analysis: finds the RVars of an update whose steps can't race, so that they may run like a Var's.

Two steps conflict if one writes a point that the other reads or writes. An RVar is free of races if any two steps that
conflict have the same value of it, whatever the other variables are.

    out[ry, 3*rx + rc] = ...,  rc < 3      equal indices mean equal ry, rx and rc, so all three are free
    f[y, r] += f[y, 0],  r from 1          no step writes the point that the others read, so r is free
    f[ry, rx] += f[ry, rx - 1]             a conflict means equal ry, but not equal rx, so only ry is free

For the write and each access, the analysis assumes that they meet, which gives an equation for each dimension. It then
deduces which variables must be equal in the two steps, or that they can't meet at all. Giving up is always safe.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Interval
from ...ir.node import Node, Op
from ...ir.prover import at_most, facts_of
from .algorithm import Stage
from .required_regions import guarded_calls


class _Equation(NamedTuple):
    """An index in the step that writes equals an index in the other step."""

    written: Node
    accessed: Node


def with_parallel_axes(stage: Stage) -> Stage:
    """`stage`, in which each RVar that is free of races is no longer marked as a reduction."""
    indexing = frozenset().union(*[index.free for index in stage.indices])
    free: set[Node] = {axis.var for axis in stage.axes if axis.reduction and axis.var in indexing}
    if not free:
        return stage
    ranges: dict[Node, Interval] = {axis.var: axis.span for axis in stage.axes}
    for call, condition in guarded_calls(stage, Bounds(ranges)):
        if call.callee is stage.function and free:
            # A recurrence of one step has no races, but should be scheduled as it is at any other length.
            free -= {a.var for a in stage.axes if a.span.extent.hi <= 1 and _is_shifted(a.var, stage, call.args)}
            free &= _Conflict(stage, ranges, call.args, facts_of(condition)).equal_variables()
    return replace(stage, axes=tuple(replace(a, reduction=False) if a.var in free else a for a in stage.axes))


def _is_shifted(var: Node, stage: Stage, indices: Sequence[Node]) -> bool:
    return any(var in written.free and read is not written for written, read in zip(stage.indices, indices))


class _Conflict:
    """What follows if one step writes the point that another accesses, at `indices` and where `facts` hold."""

    def __init__(
        self, stage: Stage, ranges: Mapping[Node, Interval], indices: Sequence[Node], facts: Sequence[Node]
    ) -> None:
        self._stage, self._indices = stage, indices
        self._written_facts = [fact for fact in facts_of(stage.condition) if not fact.is_opaque]
        self._accessed_facts = [fact for fact in facts if not fact.is_opaque]
        self._unknown = dict(ranges)  # the variables that may still differ between the two steps
        self._equal: set[Node] = set()  # indices that are the same in both

    def equal_variables(self) -> set[Node]:
        """The variables that are the same in both steps. If the two can't meet, that is all of them."""
        everything = set(self._unknown)
        if self._conditions_contradict():
            return everything
        equations = _with_eliminations(list(map(_Equation, self._stage.indices, self._indices)))
        while self._unknown:
            if any(map(self._has_no_solution, equations)):
                return everything
            found = {part for each in equations for part in self._equal_parts(each)} - self._equal
            if not found:
                break
            for part in found:
                self._equal.add(part)
                self._unknown.pop(part, None)
                equations += [_Equation(whole, whole) for whole in self._implied_by(part)]
        return everything - self._unknown.keys()

    def _varies(self, node: Node) -> bool:
        if node in self._equal:
            return False
        return self._stage.function in node.free or not self._unknown.keys().isdisjoint(node.free)

    def _intervals(self, equation: _Equation) -> tuple[Interval, Interval]:
        written, accessed = Bounds(self._unknown, self._written_facts), Bounds(self._unknown, self._accessed_facts)
        return written(equation.written), accessed(equation.accessed)

    def _reduced(self, equation: _Equation) -> _Equation:
        """The equation without the terms that are the same on both sides and in both steps."""
        written, accessed = (ix.split_terms(side)[0] for side in equation)
        same = ix.join_terms({t: c for t, c in written.items() if accessed.get(t) == c and not self._varies(t)})
        return _Equation(ix.sub(equation.written, same), ix.sub(equation.accessed, same))

    def _has_no_solution(self, equation: _Equation) -> bool:
        """Whether its two sides lie in separate ranges, or leave different remainders, as 2*r and 2*r + 1 do."""
        equation = self._reduced(equation)
        (written, offset), (accessed, other_offset) = map(ix.split_terms, equation)
        if (stride := gcd(*written.values(), *accessed.values())) and (offset - other_offset) % stride:
            return True
        a, b = self._intervals(equation)
        return at_most(ix.add(a.hi, 1), b.lo) or at_most(ix.add(b.hi, 1), a.lo)

    def _conditions_contradict(self) -> bool:
        """Whether the point that is accessed fails the condition for being written, as in a triangular update."""
        point = {index: at for index, at in zip(self._stage.indices, self._indices) if index in self._unknown}
        facts = [fact for fact in self._written_facts if fact.free & self._unknown.keys() <= point.keys()]
        return any(at_most(build.substitute(fact, point), -1, self._accessed_facts) for fact in facts)

    def _equal_parts(self, equation: _Equation) -> Iterator[Node]:
        """The parts of an index that act as digits: a change in one can't be made up for by all the others."""
        equation = self._reduced(equation)
        written, accessed = map(self._strides, equation)
        for part, stride in written.items():
            if accessed.get(part) is not stride:
                continue
            rest = _Equation(*[ix.sub(side, ix.mul(part, stride)) for side in equation])
            a, b = self._intervals(rest)
            gaps = ix.sub(a.hi, b.lo), ix.sub(b.hi, a.lo)
            if any(all(at_most(ix.add(gap, 1), size) for gap in gaps) for size in (stride, ix.mul(stride, -1))):
                yield part  # It is the highest digit, as y is in W*y + x for x < W.
            elif stride.op is Op.CONST and rest.written is rest.accessed and (radix := _radix(rest.written)):
                span = Bounds(self._unknown)(part)
                if at_most(span.extent, radix // gcd(radix, int(stride))):
                    yield part  # It is the lowest digit, as c is in 2*x + 5*c for c < 2.

    def _strides(self, index: Node) -> dict[Node, Node]:
        """Each varying part of an index, with its factor, which may be made of sizes."""
        strides: dict[Node, Node] = {}
        for atom, weight in ix.split_terms(index)[0].items():
            sizes = [factor for factor in ix.factors(atom) if factor.is_host]
            part = ix.product(factor for factor in ix.factors(atom) if not factor.is_host)
            if self._varies(part) and not part.is_opaque:
                strides[part] = ix.add(strides.get(part, 0), ix.product((weight, *sizes)))
        return strides

    def _implied_by(self, part: Node) -> Iterator[Node]:
        """A number is known from its remainder, together with its quotient or if its range is short enough."""
        if part.op in (Op.MOD, Op.FLOOR_DIV) and part.args[1].is_host and part.args[1].lo >= 0:
            whole, divisor = part.args
            is_short = at_most(Bounds(self._unknown)(whole).extent, divisor)
            if ix.mod(whole, divisor) in self._equal and (is_short or ix.floordiv(whole, divisor) in self._equal):
                yield whole


def _radix(index: Node) -> int:
    """A number that divides every change of `index`."""
    return gcd(*ix.split_terms(index)[0].values())


def _with_eliminations(equations: list[_Equation]) -> list[_Equation]:
    """Adds the rows of Gaussian elimination, so that from f[r + c, r - c] it can be seen that r and c are equal."""
    found, rows = list(equations), list(equations)
    while rows:
        pivot = rows.pop(0)
        terms = {atom: weight for atom, weight in ix.split_terms(pivot.written)[0].items() if not atom.is_host}
        for atom, weight in list(terms.items())[:1]:
            for position, row in enumerate(rows):
                if multiple := ix.split_terms(row.written)[0].get(atom):
                    sides = (ix.linear(((mine, weight), (theirs, -multiple))) for mine, theirs in zip(row, pivot))
                    rows[position] = _Equation(*sides)
                    found.append(rows[position])
    return found
