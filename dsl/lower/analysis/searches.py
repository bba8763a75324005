"""Recognises a search that is written by hand: an update that keeps the values of the step with the best key.

    best[()] = when(a[r] < best[()][1], (r, a[r]))
    best[()] = minimum(best[()][0], a[r]), select(a[r] < best[()][0], r, best[()][1])

The key may be any of the values, a tie may go either way, and other values may ride along. If the values also tell
which of two steps came first, the search is associative and commutative, so its steps may be regrouped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.runtime.dtypes import bool_, i32

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, index_type
from ...ir.reducers import ArgReducer, Values, identity
from .algorithm import Axis, Stage


@dataclass(frozen=True)
class Search:
    """Where `condition` holds and `terms[key]` beats the key so far, the update takes `terms`."""

    terms: Values
    condition: Node
    key: int
    op: Op  # MIN or MAX
    later_wins: bool  # on a tie
    skips_nan: bool  # If not, the spelling is no search at all once a key is NaN.


@dataclass(frozen=True)
class SearchReducer(ArgReducer):
    """A search whose values at `positions`, compared in that order, tell which step came first."""

    key: int = 0
    positions: tuple[int, ...] = ()
    later_wins: bool = False

    @property
    def identity(self) -> Values:
        never = Op.MAX if self.later_wins else Op.MIN
        ops = {self.key: self.op} | dict.fromkeys(self.positions, never)
        return tuple(identity(ops.get(n, Op.ADD), term.dtype) for n, term in enumerate(self.terms))

    def merge(self, a: Values, b: Values) -> Values:
        b_wins_tie: Node = ix.FALSE
        for n in reversed(self.positions):
            earlier, later = (a[n], b[n]) if self.later_wins else (b[n], a[n])
            b_wins_tie = build.select(build.binary(Op.EQ, a[n], b[n]), b_wins_tie, build.binary(Op.LT, earlier, later))
        return self._chosen(a, b, b_wins_tie)

    def append(self, earlier: Values, later: Values) -> Values:
        if not self.in_order:
            return self.merge(earlier, later)
        first = self.positions[0]
        has_steps = build.binary(Op.NE, later[first], self.identity[first])
        return self._chosen(earlier, later, has_steps if self.later_wins else ix.FALSE)

    def _chosen(self, a: Values, b: Values, b_wins_tie: Node) -> Values:
        old, new = a[self.key], b[self.key]
        beats = build.binary(Op.LT, *((new, old) if self.op is Op.MIN else (old, new)))
        tie = build.binary(Op.EQ, old, new)
        if self.nan_wins:
            old_is_nan, new_is_nan = build.binary(Op.NE, old, old), build.binary(Op.NE, new, new)
            beats = build.any_of((beats, build.all_of((new_is_nan, build.invert(old_is_nan)))))
            tie = build.any_of((tie, build.all_of((old_is_nan, new_is_nan))))
        wins = build.any_of((beats, build.all_of((tie, b_wins_tie))))
        return tuple(build.select(wins, theirs, ours) for ours, theirs in zip(a, b))


def is_regrouped_exactly(stage: Stage) -> bool:
    """Whether it is associative for all data. Only a user's schedule regroups a search that a NaN would upset."""
    return stage.reducer is not None and not (isinstance(stage.reducer, SearchReducer) and stage.reducer.nan_wins)


def as_search(stage: Stage) -> Search | None:
    function, current = stage.function, stage.function.calls(stage.indices)
    # Each value is taken either under a test of its own, or else under the update's condition alone.
    choices = [_choice(old, new) for old, new in zip(current, stage.values)]
    extremes = [n for n, new in enumerate(stage.values) if new.op in (Op.MIN, Op.MAX) and current[n] in new.args]
    tests = {test for n, (test, _) in enumerate(choices) if n not in extremes}
    if len(tests) != 1:
        return None
    (test,), terms = tests, [term for _, term in choices]
    parts = build.conjuncts(build.all_of((stage.condition, test)))
    comparisons = [part for part in parts if function in part.free]
    if len(comparisons) != 1:
        return None
    is_negated = comparisons[0].op is Op.NOT
    comparison = comparisons[0].args[0] if is_negated else comparisons[0]
    key = next((n for n, old in enumerate(current) if old in comparison.args), None)
    if key is None or comparison.op not in (Op.LT, Op.LE) or current[key].dtype is bool_:
        return None
    new_is_left = comparison.args[1] is current[key]
    op, new = Op.MIN if new_is_left != is_negated else Op.MAX, comparison.args[0 if new_is_left else 1]
    if extremes:
        if extremes != [key] or test is not comparisons[0] or terms[key].op is not op or new not in terms[key].args:
            return None
        terms[key] = new
    if terms[key] is not new or any(function in node.free for node in (*terms, *stage.indices)):
        return None
    condition = build.all_of(part for part in parts if part is not comparisons[0])
    skips_nan = not (new.dtype.is_float and (is_negated or extremes))
    return Search(tuple(terms), condition, key, op, (comparison.op is Op.LE) != is_negated, skips_nan)


def _choice(old: Node, new: Node) -> tuple[Node, Node]:
    """(test, term), where `new` is `select(test, term, old)`."""
    if new.op is Op.SELECT and new.args[2] is old:
        return new.args[0], new.args[1]
    if new.op is Op.SELECT and new.args[1] is old:
        return build.invert(new.args[0]), new.args[2]
    return ix.TRUE, new


def with_search_reducer(stage: Stage) -> tuple[Stage, list[Node]]:
    """Gives a reducer to a search that records its steps. Also returns the indices that mustn't overflow for that."""
    steps = [axis for axis in stage.axes if axis.reduction]
    search = as_search(stage) if steps and stage.reducer is None else None
    positions = search and _positions(search, steps)
    if not search or not positions:
        return stage, []
    reducer = SearchReducer(
        search.terms, None, search.op, not search.skips_nan, True, search.key, tuple(positions), search.later_wins
    )
    # The comparison moves from the condition into the values, so that the condition doesn't read the Func.
    compared = build.all_of(part for part in build.conjuncts(stage.condition) if stage.function in part.free)
    current = stage.function.calls(stage.indices)
    values = tuple(build.select(compared, new, old) for new, old in zip(stage.values, current))
    return replace(stage, values=values, condition=search.condition, reducer=reducer), list(positions.values())


def _positions(search: Search, steps: Sequence[Axis]) -> dict[int, Node] | None:
    """The values that grow with the steps, each with its index. Each counts one RVar, or several in row-major order."""
    indices = {n: _as_index(term) for n, term in enumerate(search.terms) if n != search.key}
    if search.later_wins:  # The lowest value of a position's type then stands for no step at all.
        indices = {n: at for n, at in indices.items() if at and (at.lo > 0 or search.terms[n].dtype.is_signed)}
    variables, found = {axis.var for axis in steps}, dict[int, Node]()
    while steps:
        for count in range(len(steps), 0, -1):
            number = ix.linearised([axis.var for axis in steps[:count]], [axis.span.extent for axis in steps[:count]])
            counting = [(n, at) for n, at in indices.items() if at and variables.isdisjoint(ix.sub(at, number).free)]
            if counting:
                found.update(counting[:1])
                steps = steps[count:]
                break
        else:
            return None
    return found


def _as_index(value: Node) -> Node | None:
    """The index that an integer value equals, for as long as that fits 32 bits."""
    if value.dtype is index_type:
        return None if value.is_opaque else value
    if not value.dtype.is_integer:
        return None
    if value.op is Op.CONST:
        return ix.const(int(value))
    if value.op not in (Op.CAST, Op.ADD, Op.SUB, Op.MUL):
        return None
    parts = [part for part in map(_as_index, value.args) if part is not None]
    if len(parts) < len(value.args):
        return None
    exact = parts[0] if value.op is Op.CAST else build.binary(value.op, *parts)
    holds_it = value.dtype.min <= max(exact.lo, i32.min) and min(exact.hi, i32.max) <= value.dtype.max
    return exact if holds_it else None
