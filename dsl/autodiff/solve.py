"""Solves index equations for their loop variables, which is what turns a scatter into a gather.

The scatter `d[2*x + k] += v(x, k)`, for `k` from 0 to 3, adds to `d[u]` at each solution of `2*x + k == u`. Those are

    x = u // 2 - j,   k = u % 2 + 2*j,   for j in [0, 1],   wherever that x is in range

so `d[u]` is a sum over `j` alone. Three rules reduce any quasi-affine equation to conditions on `u`:

- A minimum, a maximum or a select splits the problem into a case for each arm. So does a stride of unknown sign.
- `e // n` and `e % n` become new unknowns `q` and `m`, with the new equation `e == n*q + m`.
- A linear equation is solved for the unknown that moves it furthest. The unknowns that remain are summed over.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import combinations

from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Bounds, Interval, nonempty
from ..ir.expressions import IntConst
from ..ir.node import Node, Op, walk
from ..ir.prover import at_most, facts_of, greatest, least
from .indices import variable, within

_MOST_CASES = 48
_FEW_VALUES = 8
_PIECEWISE = (Op.MIN, Op.MAX, Op.SELECT)
# The extents that are assumed where only a call knows them. An RVar is more often a window than a whole axis.
_LONG_AXIS, _LONG_WINDOW = 4096, 1024


@dataclass(frozen=True)
class Preimage:
    """Some solutions: `values` for the loop variables, at each point of `summed` where the `conditions` hold."""

    values: dict[Node, Node]
    summed: dict[Node, Interval]
    conditions: tuple[Node, ...]


@dataclass(frozen=True)
class _System:
    """A Preimage in the making. Each of the `equations` must be zero."""

    equations: tuple[Node, ...]
    unknowns: dict[Node, Interval]
    values: dict[Node, Node]
    summed: dict[Node, Interval]
    conditions: tuple[Node, ...]

    def substituted(self, replacements: Mapping[Node, Node]) -> _System:
        rewrite = build.substitution(replacements)
        return replace(
            self,
            equations=tuple(map(rewrite, self.equations)),
            values={var: rewrite(value) for var, value in self.values.items()},
            conditions=tuple(map(rewrite, self.conditions)),
        )

    def given(self, *conditions: Node) -> _System:
        return replace(self, conditions=(*self.conditions, *conditions))

    def depends(self, node: Node) -> bool:
        return not self.unknowns.keys().isdisjoint(node.free)


class _NoInverseError(Exception):
    """An equation isn't quasi-affine, or has too many cases."""


def is_piecewise(index: Node) -> bool:
    return any(node.op in _PIECEWISE and not node.is_host for node in walk((index,)))


class IndexSolver:
    """`known` has the ranges of the variables to solve in terms of, and `facts` are the host's nonnegative indices."""

    def __init__(self, known: Mapping[Node, Interval], facts: Sequence[Node]) -> None:
        self._known, self._facts = known, list(facts)

    def preimages(
        self, equations: Sequence[Node], loops: dict[Node, Interval], pure: Set[Node], conditions: Sequence[Node]
    ) -> list[Preimage] | None:
        """Disjoint sets of points of `loops` that make up all at which the equations are zero and the conditions hold.

        It is None if they can't be found. `pure` are the loops that come from Vars rather than RVars.
        """
        self._loops, self._pure = loops, pure
        found: list[Preimage] = []
        pending = [_System(tuple(equations), loops, {var: var for var in loops}, {}, tuple(conditions))]
        try:
            while pending:
                system = pending.pop()
                if self._is_impossible(system):
                    continue
                if system.equations:
                    pending += list(self._reduced(system))[::-1]
                elif (preimage := self._finished(system)) is not None:
                    found.append(preimage)
                if len(found) > _MOST_CASES:
                    raise _NoInverseError
        except _NoInverseError:
            return None
        return found

    def unless_implied(self, conditions: Sequence[Node], summed: Mapping[Node, Interval]) -> list[Node]:
        """The conditions, without those that hold over the whole of the variables' ranges."""
        bounds, facts = Bounds({**self._known, **summed}), [*self._facts, *facts_of(nonempty(summed.values()))]

        def holds(condition: Node) -> bool:
            if condition.op in (Op.OR, Op.AND):
                return (any if condition.op is Op.OR else all)(map(holds, condition.args))
            return condition.op is Op.NONNEGATIVE and at_most(0, bounds(condition.args[0]).lo, facts)

        return [part for part in build.conjuncts(build.all_of(conditions)) if not holds(part)]

    def _bounds(self, system: _System) -> Bounds:
        return Bounds({**self._known, **system.summed, **system.unknowns})

    def _host_facts(self, system: _System) -> list[Node]:
        return [*self._facts, *[fact for fact in facts_of(build.all_of(system.conditions)) if fact.is_host]]

    def _is_impossible(self, system: _System) -> bool:
        condition = build.all_of(system.conditions)
        facts, bounds = facts_of(condition), self._bounds(system)
        return (
            condition is ix.FALSE
            or any(ix.add(a, b).hi < 0 for a, b in combinations(facts, 2))
            or any(at_most(bounds(fact).hi, -1, self._facts) for fact in facts)
        )

    def _reduced(self, system: _System) -> Iterator[_System]:
        """Applies one rule to the equation with the fewest unknowns."""
        equation = min(system.equations, key=lambda each: len(system.unknowns.keys() & each.free))
        if any(node.op is Op.MOD for node in walk((equation,), system.depends)):
            system = self._enumerated(system, equation)
        if not system.depends(equation):
            rest = tuple(other for other in system.equations if other is not equation)
            yield replace(system, equations=rest).given(ix.nonnegative(equation), ix.less_equal(equation, 0))
            return
        for term in ix.split_terms(equation)[0]:
            for atom in filter(system.depends, ix.factors(term)):
                if atom.op in _PIECEWISE:
                    yield from _arms(system, atom)
                    return
                if atom.op in (Op.FLOOR_DIV, Op.MOD):
                    yield self._with_digits(system, *atom.args)
                    return
        yield from self._solved(system, equation)

    def _enumerated(self, system: _System, equation: Node) -> _System:
        """If the unknowns have few values left, as in the halo of a mirrored image, it is cheaper to try them all."""
        ranges = system.unknowns | system.summed
        spans = {var: self._narrowed(var, ranges, system.conditions) for var in system.unknowns if var in equation.free}
        if not at_most(ix.product(ix.maximum(span.extent, 0) for span in spans.values()), _FEW_VALUES):
            return system
        unknowns = {var: span for var, span in system.unknowns.items() if var not in spans}
        return replace(system, unknowns=unknowns, summed=system.summed | spans)

    def _with_digits(self, system: _System, dividend: Node, divisor: Node) -> _System:
        if not divisor.is_host or not at_most(0, divisor, self._facts):
            raise _NoInverseError
        lo, hi = self._bounds(system)(dividend)
        spans = Interval(ix.floordiv(lo, divisor), ix.floordiv(hi, divisor)), Interval.sized(0, divisor)
        quotient, remainder = variable("q", spans[0]), variable("m", spans[1])
        digits = {
            node: quotient if node.op is Op.FLOOR_DIV else remainder
            for node in walk((*system.equations, *system.conditions))
            if node.op in (Op.FLOOR_DIV, Op.MOD) and node.args == (dividend, divisor)
        }
        system = system.substituted(digits)
        definition = ix.sub(dividend, ix.add(ix.mul(quotient, divisor), remainder))
        unknowns = system.unknowns | dict(zip((quotient, remainder), spans))
        return replace(system, equations=(*system.equations, definition), unknowns=unknowns)

    def _solved(self, system: _System, equation: Node) -> Iterator[_System]:
        """Solves `stride * pivot + others == target` for the pivot."""
        strides, facts = _strides(system, equation), self._host_facts(system)
        pivot = max(strides, key=lambda var: self._reach(system, var, strides, facts))
        stride, others = strides[pivot], ix.add(*[ix.mul(var, c) for var, c in strides.items() if var is not pivot])
        target = ix.sub(ix.add(ix.mul(stride, pivot), others), equation)
        rest = replace(system, equations=tuple(other for other in system.equations if other is not equation))
        for sign in (1, -1):
            is_positive = ix.less(0, ix.mul(stride, sign))
            if not at_most(ix.mul(stride, sign), 0, facts):
                signed = [ix.mul(part, sign) for part in (stride, others, target)]
                yield self._with_pivot(rest.given(is_positive), pivot, *signed)
        if not at_most(1, stride, facts) and not at_most(stride, -1, facts):
            without_pivot = replace(rest, equations=(*rest.equations, ix.sub(others, target)))
            yield without_pivot.given(ix.nonnegative(stride), ix.less_equal(stride, 0))

    def _with_pivot(self, system: _System, pivot: Node, stride: Node, others: Node, target: Node) -> _System:
        """For a positive stride. `others` must then match `target` modulo the stride, which is a new equation."""
        if stride is ix.ONE:
            value = ix.sub(target, others)
        else:
            lo, hi = self._bounds(system)(others)
            divisor, offset = ix.maximum(stride, 1), ix.sub(target, lo)
            carry, summed = ix.ZERO, system.summed
            if not at_most(ix.sub(hi, lo), ix.sub(stride, 1), self._host_facts(system)):
                span = Interval(ix.ZERO, ix.floordiv(ix.sub(hi, lo), divisor))
                carry = variable("j", span)
                summed = summed | {carry: span}
            value = ix.sub(ix.floordiv(offset, divisor), carry)
            phase = ix.sub(others, ix.add(lo, ix.mod(offset, divisor), ix.mul(carry, stride)))
            system = replace(system, equations=(*system.equations, phase), summed=summed)
        unknowns = {var: span for var, span in system.unknowns.items() if var is not pivot}
        in_range = within(value, system.unknowns[pivot])
        return replace(system.substituted({pivot: value}), unknowns=unknowns).given(*in_range)

    def _reach(self, system: _System, var: Node, strides: Mapping[Node, Node], facts: list[Node]) -> tuple[bool, int]:
        """Roughly how far `var` moves the equation. Solving for the furthest leaves the fewest terms to sum."""
        extent, stride = system.unknowns[var].extent, strides[var]
        steps = extent.value if isinstance(extent, IntConst) else _LONG_AXIS if var in self._pure else _LONG_WINDOW
        if isinstance(stride, IntConst):
            return var in self._loops, steps * abs(stride.value)
        spanned = [other for other in strides if at_most(system.unknowns[other].extent, stride, facts)]
        return var in self._loops, steps * 2 * _LONG_AXIS ** len([other for other in spanned if other is not var])

    def _finished(self, system: _System) -> Preimage | None:
        """Narrows the loops that remain to where the conditions can hold, and drops those of one step."""
        summed = system.unknowns | system.summed
        for var in list(summed):
            span = summed[var] = self._narrowed(var, summed, system.conditions)
            if at_most(span.extent, 0, self._facts):
                return None
            if at_most(span.extent, 1, self._facts):
                del summed[var]
                system = system.substituted({var: span.lo}).given(ix.less_equal(*span))
        conditions = self.unless_implied(system.conditions, summed)
        return None if ix.FALSE in conditions else Preimage(system.values, summed, tuple(conditions))

    def _narrowed(self, var: Node, summed: Mapping[Node, Interval], conditions: Sequence[Node]) -> Interval:
        lo, hi = summed[var]
        bounds = Bounds({**self._known, **summed})
        for fact in facts_of(build.all_of(conditions)):
            weight = ix.coefficient_of(fact, var)
            if weight and self._known.keys().isdisjoint(fact.free):
                slack = ix.floordiv(bounds(ix.sub(fact, ix.mul(var, weight))).hi, abs(weight))
                lo, hi = (greatest(lo, ix.mul(slack, -1)), hi) if weight > 0 else (lo, least(hi, slack))
        return Interval(lo, hi)


def _arms(system: _System, atom: Node) -> Iterator[_System]:
    """A case for each arm. Inner extrema go first, so that the conditions are linear and can be seen to conflict."""
    while atom.op is not Op.SELECT:
        terms = [term for arg in atom.args for term in ix.split_terms(arg)[0]]
        inner = next((term for term in terms if term.op in _PIECEWISE and system.depends(term)), None)
        if inner is None:
            break
        atom = inner
    a, b = atom.args[-2:]
    if atom.op is Op.SELECT:
        takes_first = atom.args[0]
    else:
        # A tie goes to the arm that varies. A clamp then has a case for each side that is really outside it.
        a, b = (a, b) if system.depends(a) else (b, a)
        takes_first = ix.less_equal(a, b) if atom.op is Op.MIN else ix.less_equal(b, a)
    for arm, condition in ((a, takes_first), (b, build.invert(takes_first))):
        # Each side of `x < 0 | x >= n` is a case of its own, in which the range of `x` can be narrowed.
        sides = build.junction_parts(Op.OR, condition)
        for number, side in enumerate(sides):
            yield system.substituted({atom: arm}).given(side, *map(build.invert, sides[:number]))


def _strides(system: _System, equation: Node) -> dict[Node, Node]:
    """The coefficient of each unknown in a linear equation, which the host must know."""
    strides: dict[Node, Node] = {}
    for term, weight in ix.split_terms(equation)[0].items():
        if system.depends(term):
            varying = [factor for factor in ix.factors(term) if not factor.is_host]
            if len(varying) > 1:
                raise _NoInverseError
            stride = ix.product([weight, *[factor for factor in ix.factors(term) if factor.is_host]])
            strides[varying[0]] = ix.add(strides.get(varying[0], 0), stride)
    return strides
