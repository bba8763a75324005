"""Reverses a fold.

The derivative of a step depends on the states as they were at that step. So the fold is run again with a *tape* for
each state, which records it at every step. Then a second fold walks the steps backwards. It recomputes the body from
the tapes, and carries the adjoints of the states, and the running sums of those of whatever else the body reads. A tape
that no derivative reads is never computed, so a linear fold needs none.

A fold inside the step is recomputed with the rest of the body, and so is reversed anew in each backward step.

A fold in which every point steps on its own is just an update, and is reversed as one, in a single kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pumice.runtime.dtypes import i32

from ..frontend.directives import axis_names
from ..frontend.expr import Expr
from ..frontend.fold import defining_fold
from ..frontend.fold import fold as make_fold
from ..frontend.func import Fold, Func, by_fold, join_body, open_folds
from ..frontend.promotion import converted
from ..frontend.sources import Source
from ..frontend.variables import RVar
from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Interval
from ..ir.expressions import Call, ParamRef, RVarRef, calls_in
from ..ir.node import Node, Op
from .adjoints import Adjoints, Differentiable
from .chain_rule import GuardedValue
from .indices import IndexSpace, user_form
from .terms import adjoint_type, choice, define, fresh_name, fresh_vars, func_like, total, zero
from .transpose import IterationDomain
from .updates import reverse_func


def reverse_fold(adjoints: Adjoints, fold: Fold, members: Sequence[Source]) -> dict[Func, dict[int, Func]]:
    """Passes the adjoints of the final states on to the initial ones, and to all that the step reads. Returns them.

    `members` are the states and the body, with the folds inside it, producers first.
    """
    final = {state: adjoints.collect(state) for state in fold.states}
    if not any(final.values()):
        return final
    body = [each for each in members if isinstance(each, Func) and each not in final]
    is_plain = fold.until is None and all(each.fold is fold for each in body)
    if is_plain and (func := _as_update(adjoints, fold, body)) is not None:
        first = 0
        seeds: dict[int, Func] = {}
        for state in fold.states:
            seeds |= {first + component: adjoint for component, adjoint in final[state].items()}
            first += len(state.dtypes)
        reverse_func(adjoints, func, seeds)
    else:
        _ReverseFold(adjoints, fold, body).run(final)
    return final


def _as_update(adjoints: Adjoints, fold: Fold, body: Sequence[Func]) -> Func | None:
    """One Func with the values of all the states, if they share a region and each point reads only itself."""
    region, point = adjoints.regions[fold.states[0]], fold.states[0].definitions[0].indices
    if any(adjoints.regions[state] != region for state in fold.states) or fold.axis.name in map(str, point):
        return None
    members = {*fold.states, *body}
    inlined: dict[Func, tuple[Node, ...]] = {}

    def inline(node: Node, args: tuple[Node, ...]) -> Node:
        if not isinstance(node, Call) or node.callee not in inlined:
            return node.with_args(args)
        arguments = {var: converted(arg, i32) for var, arg in zip(node.callee.definitions[0].indices, args)}
        return build.substitution_as_written(arguments)(inlined[node.callee][node.component])

    for each in body:
        reads = [call for call in calls_in(each.definitions[0].values) if call.callee in members]
        if each.definitions[1:] or any(call.args != each.definitions[0].indices for call in reads):
            return None
        inlined[each] = tuple(map(build.Rewriter(inline), each.definitions[0].values))
    func = adjoints.track(Func(fold.states[0].name), region)
    initial = [call.with_args(point) for state in fold.states for call in state.definitions[0].values]
    reads_of_states = [call for state in fold.states for call in state.calls(point)]
    current: dict[Node, Node] = dict(zip(reads_of_states, define(func, point, initial).calls(point)))
    following = [inline(call, point) for each in fold.next_values for call in each.calls(point)]
    return define(func, point, list(map(build.substitution_as_written(current), following)), rvars=[fold.axis])


def _instantiated(fold: Fold, body: Sequence[Func], states: Sequence[Func], step: Node) -> dict[Func, Func]:
    """A copy of each Func and fold of the body, which reads these `states`, and has `step` for the axis."""
    copies = dict(zip(fold.states, states))

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Call) and node.callee in copies:
            return Call(copies[node.callee], node.component, node.dtype, args)
        return node.with_args(args)

    def copy_func(func: Func) -> Func:
        copies[func] = copy = func_like(func, func.name)
        for definition in func.definitions:
            each = definition.mapped(rewrite)
            define(copy, each.indices, each.values, each.condition, each.rvars)
        return copy

    def copy_body(around: Fold, funcs: Sequence[Func]) -> None:
        for inner, members in by_fold(funcs, len(around.nest)):
            if inner is None:
                join_body(open_folds.get()[-1], copy_func(members[0]))
                continue
            with defining_fold(inner.axis, list(map(copy_func, inner.states))) as copy:
                copy_body(inner, [each for each in members if each not in inner.states])
                copy.next_values = [copies[each] for each in inner.next_values]
                copy.until = None if inner.until is None else copies[inner.until]

    rewrite = build.Rewriter(rule, known={fold.axis: step})
    copy_body(fold, body)
    return copies


class _AdjointState:
    """The adjoint of one component, as a state of the reverse fold. A state needs a shape, so it is shifted to 0."""

    def __init__(self, adjoints: Adjoints, target: Differentiable, component: int, names: set[str]) -> None:
        self.target, self.component, self.region = target, component, adjoints.regions[target]
        self.point = fresh_vars(axis_names(target) if isinstance(target, Source) else (), set(names))
        self.dtype = adjoint_type(target.dtypes[component] if isinstance(target, Source) else target.dtype)
        self._starts = [user_form({})(span.lo) for span in self.region.box]

    def shifted(self, op: Op) -> tuple[Node, ...]:
        pairs = zip(self.point, self._starts)
        return tuple(build.binary(op, var, converted(start, i32)) for var, start in pairs)

    def value(self, adjoint: Func | None) -> Node:
        """The value of an adjoint that belongs at `self.point` of the state."""
        return zero(self.dtype) if adjoint is None else adjoint.calls(self.shifted(Op.ADD))[0]

    def initial(self, adjoint: Func | None) -> Func:
        if isinstance(self.target, Source) and self.target.extents is not None:
            shape = self.target.shape
        else:
            extents = [build.select(self.region.is_needed, span.extent, ix.ZERO) for span in self.region.box]
            shape = tuple(Expr(user_form({})(extent)) for extent in extents)
        return define(Func(f"d_{self.target.name}", shape), self.point, [self.value(adjoint)])

    def contribute(self, adjoints: Adjoints, state: Func, to: Differentiable) -> None:
        domain = IterationDomain(dict(zip(self.point, self.region.box)), self.region.is_needed)
        read = to.calls(self.point)[self.component] if isinstance(to, Source) else to
        adjoints.add(read, domain, GuardedValue((), state.calls(self.shifted(Op.SUB))[0]))


class _ReverseFold:
    def __init__(self, adjoints: Adjoints, fold: Fold, body: Sequence[Func]) -> None:
        self.adjoints, self.fold, self.body = adjoints, fold, body
        definitions = [each for func in (*fold.states, *body) for each in func.definitions]
        self.names = {str(var) for each in definitions for var in (*each.indices, *each.rvars) if not var.args}
        # Inlining the boundaries that are read at indices from data may bring in Funcs that the body doesn't name.
        steps = {each.axis: adjoints.space.span(each.axis) for func in body for each in func.folds}
        inside = replace(adjoints, space=IndexSpace(adjoints.space.sizes, adjoints.space.steps | steps))
        read = {item for func in body for each in func.definitions for item in inside.prepared(func, each).free}
        outer = sorted((read & adjoints.active) - {*fold.states, *body}, key=_serial)
        self.carried = [
            _AdjointState(adjoints, target, component, self.names | {fold.axis.name})
            for target in (*fold.states, *outer)
            for component, dtype in enumerate(target.dtypes if isinstance(target, Source) else [target.dtype])
            if dtype.is_float and adjoints.regions[target].is_needed is not ix.FALSE
        ]

    def run(self, final: Mapping[Any, dict[int, Func]]) -> None:
        tapes, axis = self._tapes(), self.fold.axis
        back = RVar(fresh_name(f"{axis.name}_back", self.names), Expr(axis.extent))
        initial = [each.initial(final.get(each.target, {}).get(each.component)) for each in self.carried]
        results = make_fold(back, initial, lambda *states: self._step(back.node, tapes, states))
        for each, result in zip(self.carried, results):
            each.contribute(self.adjoints, result, each.target)
        for state in self.fold.states:
            reverse_func(self.adjoints, state, self.adjoints.collect(state))

    def _tapes(self) -> list[Func]:
        """For each state, `tape[t, ...]` is its value before step `t`."""
        fold, count = self.fold, len(self.fold.states)
        axis = RVar(fold.axis.name, Expr(fold.axis.extent), Expr(fold.axis.start))
        (time,) = fresh_vars(["t"], self.names | {axis.name})
        points = [state.definitions[0].indices for state in fold.states]
        initial = [
            define(func_like(state, state.name.removesuffix("_state")), point, state.definitions[0].values)
            for state, point in zip(fold.states, points)
        ]
        blank = [
            define(Func(f"{each.name}_tape"), (time, *point), list(map(zero, each.dtypes)))
            for each, point in zip(initial, points)
        ]

        def step(*states: Func) -> list[Any]:
            copies = _instantiated(fold, self.body, states, axis.node)
            is_now = (Expr(time) == axis).node
            recorded = [
                tuple(Expr(choice(is_now, *pair)) for pair in zip(state.calls(point), tape.calls((time, *point))))
                for state, tape, point in zip(states, states[count:], points)
            ]
            return [*[copies[each] for each in fold.next_values], *recorded]

        return list(make_fold(axis, [*initial, *blank], step)[count:])

    def _step(self, back: RVarRef, tapes: Sequence[Func], states: Sequence[Func]) -> list[Expr]:
        """One step backwards: from the adjoints of the next values to those of the states that they came from."""
        fold, outer = self.fold, self.adjoints
        span = outer.space.span(fold.axis)
        now = converted((Expr(user_form({})(span.hi)) - Expr(back)).node, i32)
        space = IndexSpace(outer.space.sizes, outer.space.steps | {back: Interval.sized(0, span.extent)})
        inner = Adjoints(space, dict(outer.regions), set(outer.active), outer.wanted)
        recorded = {}
        for state, tape in zip(fold.states, tapes):
            point = state.definitions[0].indices
            recorded[state] = define(func_like(state, f"{state.name}_then"), point, tape.calls((now, *point)))
        copies = _instantiated(fold, self.body, list(recorded.values()), now)
        inner.wanted = {*outer.wanted, *recorded.values()}  # So these are never inlined.
        for func, copy in copies.items():
            inner.track(copy, outer.regions[func])
        next_values: dict[Any, Func] = dict(zip(fold.states, fold.next_values))
        for each, state in zip(self.carried, states):
            if each.target in next_values:
                each.contribute(inner, state, copies[next_values[each.target]])
        for nested, members in reversed(by_fold(self.body, len(fold.nest))):
            first = copies[members[0]]
            if nested is None:
                reverse_func(inner, first, inner.collect(first))
            else:
                assert first.fold is not None
                reverse_fold(inner, first.fold, [copies[each] for each in members])
        targets: list[Any] = list(dict.fromkeys(each.target for each in self.carried))
        found = {target: inner.collect(copies.get(target, target)) for target in targets}
        # The tapes run on past the end of a fold with `until`, but its last state records which steps didn't count.
        is_skipped = ix.FALSE if fold.until is None else copies[fold.next_values[-1]].calls(())[0]
        results = []
        for each, state in zip(self.carried, states):
            old, new = state.calls(each.point)[0], each.value(found[each.target].get(each.component))
            results.append(Expr(choice(is_skipped, old, new if each.target in next_values else total((old, new)))))
        return results


def _serial(item: Differentiable) -> int:
    return item.parameter.serial if isinstance(item, ParamRef) else item.serial
