"""A small prover for inequalities between indices. It removes the guards that can never fail, and orders bounds.

The range that every node carries treats its terms as independent, so it can't see that `min(x, n) - x` is at most 0.
The prover splits such an index into cases until terms cancel. Giving up is always safe: it leaves a guard in, or a
region larger than it need be.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from . import build
from . import index as ix
from .expressions import IntConst
from .node import Node, Op

# The number of cases that one proof may look at.
_PROOF_STEPS = 120


def facts_of(condition: Node) -> tuple[Node, ...]:
    """The indices that `condition` shows to be nonnegative."""
    return tuple(part.args[0] for part in build.conjuncts(condition) if part.op is Op.NONNEGATIVE)


def upper_bound(x: Node, facts: Sequence[Node] = (), goal: int | None = None) -> int:
    """A constant that `x` never exceeds where `facts` are nonnegative. The search stops once it reaches `goal`.

    Each step replaces one atom by something that can only make `x` larger, and bounds the result in turn:

    - `max(a, b)` and a select are replaced by each of their arms, and the worse case counts.
    - `min(a, b)` is replaced by either arm, and the better case counts.
    - `a // n` is replaced by `a / n`, after the whole of `x` has been scaled by `n`.
    - A variable or a remainder is replaced by its symbolic limit.

    With a negative coefficient, the minimum and the maximum swap roles.
    """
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
            elif (n := _constant_divisor(atom)) is not None:
                scaled = ix.linear(((x, n), (atom, -weight * n), (atom.args[0], weight)), max(-weight, 0) * (n - 1))
                return min(best, search(scaled, None if goal is None else goal * n + n - 1) // n)
            elif weight > 0 and (largest := ix.largest(atom)) is not atom:
                best = min(best, *cases(atom, (ix.maximum(largest, 0) if atom.op is Op.MOD else largest,)))
            if goal is not None and best <= goal:
                break
        return best

    return search(x, goal)


def _constant_divisor(atom: Node) -> int | None:
    """`n`, if the atom is `a // n` for a positive constant."""
    divisor = atom.args[1] if atom.op is Op.FLOOR_DIV else None
    return divisor.value if isinstance(divisor, IntConst) and divisor.value > 0 else None


def _undivided(fact: Node) -> Node | None:
    """a // n + b >= 0 says the same as a + n * b >= 0."""
    for atom, weight in ix.split_terms(fact)[0].items():
        if weight == 1 and (n := _constant_divisor(atom)) is not None:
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
