"""Deterministic scatters: rewrites an update whose steps may collide, so that only integer atomics run in parallel.

Integer atomics give the same result in any order. So the update becomes a few passes over its steps, each of which
gathers one integer for every point, and then a pointwise update that uses them. An assignment needs one pass:

    f[at[r]] = a[r]      becomes      winner[x] = 0
                                      winner[at[r]] = max(winner[at[r]], r + 1),  atomically
                                      f[x] = a[winner[x] - 1]  where winner[x] > 0

A search first finds the best key at each point, and then the winner among the steps that have it. A float sum finds
the largest term at each point, and then adds in fixed point at that scale. Each pass takes the update's loops.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import and_

from pumice.runtime.dtypes import bool_, f32, i32, u32
from pumice.runtime.format.program import MAX_EXTENT

from ...frontend.directives import Directive
from ...frontend.func import Func
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.node import Node, Op, index_type
from ...ir.reducers import Reducer, identity
from ...ir.statements import has_atomic
from ..analysis.algorithm import Axis, Function, Requirement, Stage, escaped, ragged_axes
from ..analysis.searches import Search, as_search
from ..math import fixed_point, ordered_words
from ..math.floats import bits, isnan
from ..math.terms import Term, select
from .errors import schedule_error
from .loops import LoopNest, Role
from .placements import Placement, Plan

_VECTOR_LANES = 4


def why_not_deterministic(stage: Stage) -> str | None:
    """Why the steps of this update can't run in parallel with a repeatable result, if they can't."""
    if stage.reducer is not None and stage.reducer.ops is not None:
        for op, dtype in zip(stage.reducer.ops, stage.function.dtypes):
            if op is Op.MUL and (dtype.is_float or dtype.bits == 64):
                return f"it multiplies in {dtype}, and no integer atomic can do that"
        return None
    if _is_assignment(stage):
        return None
    if search := as_search(stage):
        return None if search.skips_nan else "a NaN would upset it; take every value by select(new < best, new, old)"
    return (
        f"each step uses what earlier ones left in {stage.function.name}, in a way that isn't known to be associative"
    )


def has_exact_atomics(stage: Stage) -> bool:
    """Whether plain atomics already give the same result on every run."""
    ops = stage.reducer and stage.reducer.ops
    return bool(ops) and all(t.is_integer and has_atomic(op, t) for op, t in zip(ops or (), stage.function.dtypes))


def _is_assignment(stage: Stage) -> bool:
    return all(call.callee is not stage.function for call in stage.calls)


def expand_scatters(plan: Plan) -> None:
    for placement in list(plan.placements.values()):
        for position, nest in enumerate(placement.nests):
            if nest.deterministic is not None and has_exact_atomics(nest.stage):
                nest.atomic = True
            elif nest.deterministic is not None:
                merge = _Expansion(plan, placement, nest, nest.deterministic).pointwise_update()
                placement.nests[position] = LoopNest.of(merge)


def _step_words(stage: Stage) -> list[list[Axis]]:
    """The RVars, grouped into the 32-bit words that number a step.

    The `max` of a ragged RVar may be far beyond its real extents, so it starts a new word if one might not hold it.
    """
    words: list[list[Axis]] = [[]]
    ragged = ragged_axes(stage)
    for axis in (axis for axis in stage.axes if axis.dimension is None):
        together = [*words[-1], axis]
        if words[-1] and not ragged.isdisjoint(together) and ix.product(_extents(together)).hi > MAX_EXTENT:
            words.append([])
        words[-1].append(axis)
    return words


def _extents(axes: list[Axis]) -> list[Node]:
    return [ix.maximum(axis.span.extent, 1) for axis in axes]


class _Expansion:
    """Derives the passes of one update. Their results are read at the update's own indices, until the very end."""

    def __init__(self, plan: Plan, placement: Placement, nest: LoopNest, directive: Directive) -> None:
        self._plan, self._placement, self._nest, self._directive = plan, placement, nest, directive
        self._stage, self._function = nest.stage, placement.function
        self._words = _step_words(nest.stage)
        self._axes = self._function.new_axes()
        self._point = tuple(axis.var for axis in self._axes)
        # What each call to the Func, or to a result of a pass, becomes in the pointwise update.
        self._at_point: dict[Node, Node] = dict(
            zip(self._function.calls(nest.stage.indices), self._function.calls(self._point))
        )
        self._at_point |= {
            axis.var: self._point[axis.dimension] for axis in nest.stage.axes if axis.dimension is not None
        }

    def pointwise_update(self) -> Stage:
        stage = self._stage
        self._check()
        if stage.reducer is not None and stage.reducer.ops is not None:
            totals = [self._total(op, Term(term)) for op, term in zip(stage.reducer.ops, stage.reducer.terms)]
            values = tuple(map(build.binary, stage.reducer.ops, self._function.calls(stage.indices), totals))
            condition = ix.TRUE
        else:
            values, condition = stage.values, self._take_winning_step(as_search(stage))
        move = build.substitution(self._at_point)
        values = tuple(map(move, values))
        return Stage(self._function, stage.number, self._axes, self._point, values, stage.where, move(condition))

    def _check(self) -> None:
        stage = self._stage
        for each in self._plan.directives:
            if (each.name, each.subject, each.definition) == ("specialize", self._function.source, stage.number):
                raise schedule_error(each, "a deterministic update has one schedule", None, ["no specialize"])
        for count in (ix.product(_extents(axes)) for axes in self._words):
            if count.hi <= MAX_EXTENT:
                continue
            message = (
                f"{escaped(f'{stage.where}: {stage.name}')} would scatter {{0}} times, and the limit is {MAX_EXTENT}"
            )
            self._plan.requirements.append(Requirement(ix.less_equal(count, MAX_EXTENT), message, (count,)))

    def _take_winning_step(self, search: Search | None) -> Node:
        """Sets the RVars to the one step that counts at each point. Returns the condition for applying it."""
        stage = self._stage
        competes, later_wins = Term(stage.condition), True
        if search is not None:
            key, later_wins = Term(search.terms[search.key]), search.later_wins
            is_number = Term(search.condition)
            if key.dtype.is_float:
                key = key if key.dtype.bits >= 32 else key.cast(f32)
                is_number &= ~isnan(key)
                key = select((bits(key) << 1).equals(0), 0, key)  # -0 ties with 0.
            words = ordered_words.encode(key, search.op)
            best = self._greatest(words, is_number)
            competes = reduce(and_, map(Term.equals, words, best), is_number)
        for axes in self._words:
            extents = _extents(axes)
            number = Term(ix.linearised([ix.sub(axis.var, axis.span.lo) for axis in axes], extents)).cast(u32)
            rank = number + 1 if later_wins else ~number
            winner = self._pass("winner", Op.MAX, rank, competes)
            competes &= rank.equals(winner)
            found = build.substitute((winner - 1 if later_wins else ~winner).bitcast(i32).node, self._at_point)
            step = ix.clamp(build.cast(index_type, found), 0, ix.sub(ix.product(extents), 1))
            self._at_point |= {axis.var: ix.add(axis.span.lo, at) for axis, at in zip(axes, ix.digits(step, extents))}
        # A search must still beat what the point held before.
        compared = [part for part in build.conjuncts(stage.condition) if self._function in part.free]
        return build.all_of((winner.differs(0).node, *compared))

    def _total(self, op: Op, term: Term) -> Node:
        """All the terms that meet at a point, combined."""
        dtype, counts = term.dtype, Term(self._stage.condition)
        if dtype.is_float and op is Op.ADD:
            scale = self._pass("scale", Op.MAX, fixed_point.magnitude(term), counts)
            limbs = [self._pass("total", Op.ADD, limb, counts) for limb in fixed_point.encode(term, scale)]
            return fixed_point.decode(limbs, scale, dtype).node
        if op in (Op.MIN, Op.MAX) and (dtype.is_float or dtype.bits == 64):
            return ordered_words.decode(self._greatest(ordered_words.encode(term, op), counts), op, dtype).node
        wide = dtype if dtype.bits >= 32 else i32
        initial = build.cast(wide, identity(op, dtype)) if dtype is not bool_ else build.const(wide, op is Op.AND)
        return self._pass("total", op, term.cast(wide), counts, initial).cast(dtype).node

    def _greatest(self, words: list[Term], counts: Term) -> list[Term]:
        """The greatest of numbers that have several words: the high word first, then the next among those that tie."""
        best = []
        for word in words:
            best.append(self._pass("best", Op.MAX, word, counts))
            counts &= word.equals(best[-1])
        return best

    def _pass(self, role: str, op: Op, term: Term, condition: Term, initial: Node | None = None) -> Term:
        """Adds a Function that combines `term` over the steps that meet at each point, and reads it there."""
        stage, function, where = self._stage, self._function, self._directive.where
        # If whole rows are scattered, one winner serves a row. So a Var that nothing here depends on has one point.
        scattered = [index for index in stage.indices if all(index is not axis.var for axis in stage.axes)]
        used = frozenset().union(*[node.free for node in (term.node, condition.node, *scattered)])
        unused = {axis.dimension: axis for axis in stage.axes if axis.dimension is not None and axis.var not in used}
        region = tuple(Interval.sized(0, 1) if d in unused else span for d, span in enumerate(function.region))
        handle = Func(f"{function.name}_{role}")
        result = Function(handle, handle.name, (term.dtype,), function.axis_names, region, function.is_needed)
        result.fold = function.fold

        def read_at(point: tuple[Node, ...]) -> Node:
            return result.calls(ix.ZERO if d in unused else index for d, index in enumerate(point))[0]

        axes = {axis: replace(axis, dimension=None) if axis.dimension in unused else axis for axis in stage.axes}
        current, reducer, first = read_at(stage.indices), Reducer((term.node,), (op,)), result.new_axes()
        counts = build.all_of((condition.node, *[ix.less_equal(axis.var, axis.span.lo) for axis in unused.values()]))
        values = reducer.merge((current,), reducer.terms)
        result.stages = [
            Stage(result, 0, first, tuple(a.var for a in first), (initial,) if initial else reducer.identity, where),
            Stage(result, 1, tuple(axes.values()), current.args, values, stage.where, counts, reducer),
        ]
        derived = self._plan.add(result)
        derived.redirects, derived.order = self._placement.redirects, self._placement.order
        derived.nests[1] = replace(
            self._nest,
            stage=result.stages[1],
            roots={axes[axis]: loop for axis, loop in self._nest.roots.items()},
            destination=result,
            destination_indices=current.args,
            atomic=True,
            deterministic=None,
            factored=None,  # These stages take maxima and sums of bits, which have no factors to hoist.
        )
        _vectorize(derived)
        self._at_point[current] = read_at(self._point)
        return Term(current)


def _vectorize(placement: Placement) -> None:
    """Has each thread set a vector of the initial values. The default mapping then spreads the other loops."""
    nest = placement.nests[0]
    if placement.order and placement.function.region[last := placement.order[-1]].extent.hi >= 4 * _VECTOR_LANES:
        _, lanes = nest.split(nest.loops[last], nest.loops[last].name, "lane", _VECTOR_LANES)
        nest.move_innermost([lanes])
        nest.bind([lanes], Role.VECTORIZED)
