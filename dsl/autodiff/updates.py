"""Reverses the definitions of one Func, last first.

An update turns one version of a Func into the next. Its reverse takes the adjoint of the later version, and makes
contributions to the earlier one and to whatever else the update reads. How depends on what the steps write:

| The update                          | Example                       | Its reverse                                   |
|-------------------------------------|-------------------------------|-----------------------------------------------|
| adds terms                          | `f[h[r]] += v[r]`             | Each term gets the adjoint of its point       |
| writes each point at most once      | `f[r] = g(f[r - 1], v[r])`    | A recurrence that runs backwards              |
| takes a maximum or minimum          | `f[x] = maximum(f[x], v[r])`  | The first extreme term gets the adjoint       |
| assigns, without reading the Func   | `f[h[r]] = v[r]`              | The last step to write a point gets it        |
| is associative, and has one point   | `f[()] *= v[r]`               | That of a scan, which is parallel             |
| steps each point on its own         | `f[x] = g(f[x], v[r])`        | As the second kind, once each step has a slice |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice.runtime.dtypes import i32

from ..frontend.directives import axis_names
from ..frontend.expr import Expr
from ..frontend.func import Definition, Func
from ..frontend.pipeline import upstream
from ..frontend.promotion import converted
from ..frontend.scan import scan
from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Bounds, Interval, nonempty
from ..ir.expressions import Call, RVarRef, VarRef, calls_in
from ..ir.node import Node, Op, walk
from ..ir.prover import at_most
from ..ir.reducers import CustomReducer, Reducer, builtin_step, recognise
from ..lower.analysis.required_regions import RequiredRegion
from .adjoints import Adjoints
from .chain_rule import GuardedValue, backpropagate
from .indices import LoopScope, rvar_over, user_form, within
from .scans import reverse_scan
from .solve import IndexSolver
from .terms import (
    adjoint_type,
    choice,
    conjunction,
    define,
    fresh_name,
    fresh_vars,
    func_like,
    guarded,
    refusal,
    split_conjunction,
    total,
    zero,
)
from .transpose import IterationDomain


def reverse_func(adjoints: Adjoints, func: Func, adjoint: dict[int, Func]) -> None:
    """Passes the adjoint of each component of `func` on to all that its definitions read."""
    if not adjoint:
        return
    # An operation with a reduction in it exists as Funcs only in the scan's own stages, so those are reversed.
    step = func.scan_step if len(func.definitions) == 1 else None
    if step is not None and all(node.op is not Op.REDUCE for node in walk(step.values)):
        return reverse_scan(adjoints, func, step, adjoint)
    versions = _versions(adjoints, func)
    for number in reversed(range(1, len(versions))):
        before, after = versions[number - 1 : number + 1]
        _ReverseUpdate(adjoints, func, func.definitions[number], before, after, adjoint).run()
        if not (adjoint := adjoints.collect(before)):
            return
    first = adjoints.prepared(func, func.definitions[0])
    seeds = [(first.values[component], each.calls(first.indices)[0]) for component, each in adjoint.items()]
    adjoints.propagate(seeds, adjoints.domain(func, first), (), first.where)


def _retargeted(old: Func, new: Func) -> build.Rewriter:
    """A function that makes reads of one Func read another."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Call) and node.callee is old:
            return new.calls(args)[node.component]
        return node.with_args(args)

    return build.Rewriter(rule, touching=frozenset({old}))


def _versions(adjoints: Adjoints, func: Func) -> list[Func]:
    """The Func as it stands after each of its definitions. Only those that a derivative reads get computed."""
    versions: list[Func] = []
    point = func.definitions[0].indices
    for number, definition in enumerate(func.definitions[:-1]):
        version = adjoints.track(func_like(func, f"{func.name}_v{number}"), adjoints.regions[func])
        if versions:
            define(version, point, versions[-1].calls(point))
        each = definition.mapped(_retargeted(func, version))
        versions.append(define(version, each.indices, each.values, each.condition, each.rvars))
    return [*versions, func]


class _ReverseUpdate:
    """The reverse of the update of `func` that makes `after` from `before`. `adjoint` is that of `after`."""

    def __init__(
        self, adjoints: Adjoints, func: Func, update: Definition, before: Func, after: Func, adjoint: dict[int, Func]
    ) -> None:
        self.adjoints, self.func, self.before, self.after, self.adjoint = adjoints, func, before, after, adjoint
        self.update = update = adjoints.prepared(func, update)
        self.domain = adjoints.domain(func, update)
        self.scope = LoopScope(adjoints.space, self.domain.spans)
        self.guards = split_conjunction(update.condition)
        self.own_reads = [call for call in calls_in(update.expressions) if call.callee is func]
        self.point = func.definitions[0].indices
        self.names = {*map(str, (*self.domain.spans, *adjoints.space.steps))}
        # For each RVar that alone decides an index, that axis. Steps that differ in it write different points.
        self.stepped = {rvar: axis for rvar in update.rvars if (axis := self._axis_stepped_by(rvar)) is not None}

    def run(self) -> None:
        update, func = self.update, self.func
        if any(func in index.free for index in (*update.indices, *[i for read in self.own_reads for i in read.args])):
            raise self._refusal("takes an index from the Func itself")
        reducer = None if func in update.condition.free else recognise(func.calls(update.indices), update.values, ())
        ops = {reducer.ops[component] for component in self.adjoint} if reducer and reducer.ops else set()
        writes_once = len(self.stepped) == len(update.rvars)
        if reducer and reducer.ops and ops <= ({Op.ADD} if writes_once else {Op.ADD, Op.MIN, Op.MAX}):
            for component in self.adjoint:
                self._reduction(component, reducer.ops[component], reducer.terms[component])
        elif writes_once:
            self._recurrence()
        elif not self.own_reads:
            self._assignment()
        elif not func.ndim and (associative := update.reducer or (reducer if ops else None)) is not None:
            self._through_scan(associative)
        elif all(read.args == update.indices for read in self.own_reads) and self._accumulates_in_place():
            self._through_history()
        else:
            raise self._refusal("may write a point twice, and reads the Func other than to add to it or take extremes")

    def _refusal(self, problem: str) -> Exception:
        what = f"this update of {self.func.name}, which {problem}"
        return refusal(self.update.where, what, "write its steps as a pu.fold")

    def _axis_stepped_by(self, rvar: RVarRef) -> int | None:
        for axis, written in enumerate(self.update.indices):
            index = self.scope.index(written) if written.free & {*self.update.rvars} == {rvar} else None
            if index is not None and ix.coefficient_of(index, self.scope.variables[rvar]):
                return axis
        return None

    def _seed(self, component: int) -> Node:
        return self.adjoint[component].calls(self.update.indices)[0]

    def _masked(self, component: int, condition: Node) -> Func:
        """The adjoint where `condition` holds, in terms of `self.point`, and zero elsewhere."""
        value = self.adjoint[component].calls(self.point)[0]
        return define(func_like(self.func, f"d_{self.func.name}_kept"), self.point, [guarded([condition], value)])

    def _reduction(self, component: int, op: Op, term: Node) -> None:
        update, guards, kept = self.update, self.guards, self.adjoint[component]
        if op is not Op.ADD:
            # The search finds the extreme again. Comparing each term with the Func's value wouldn't do, since a term
            # that is computed twice may round differently.
            search = func_like(self.func, f"{self.func.name}_extreme")
            unbeaten = [converted((Expr(rvar.start) - 1).node, i32) for rvar in update.rvars]
            define(search, self.point, [self.before.calls(self.point)[component], *unbeaten])
            step = builtin_step(f"arg{op.name.lower()}", search.calls(update.indices), term, update.rvars)
            define(search, update.indices, step, update.condition, update.rvars)
            guards = (*guards, *_equal(search.calls(update.indices)[1:], update.rvars))
            kept = self._masked(component, conjunction(_equal(search.calls(self.point)[1:2], unbeaten)))
        self.adjoints.pass_through({component: kept}, self.before)
        self.adjoints.propagate([(term, self._seed(component))], self.domain, guards, update.where)

    def _assignment(self) -> None:
        update = self.update
        last_step = func_like(self.func, f"{self.func.name}_last_step")
        unwritten = [converted((Expr(rvar.start) - 1).node, i32) for rvar in update.rvars]
        define(last_step, self.point, unwritten)
        define(last_step, update.indices, update.rvars, update.condition, update.rvars)
        is_kept = conjunction(_equal(last_step.calls(self.point)[:1], unwritten))
        self.adjoints.pass_through({each: self._masked(each, is_kept) for each in self.adjoint}, self.before)
        seeds = [(update.values[component], self._seed(component)) for component in self.adjoint]
        guards = (*self.guards, *_equal(last_step.calls(update.indices), update.rvars))
        self.adjoints.propagate(seeds, self.domain, guards, update.where)

    def _accumulates_in_place(self) -> bool:
        return all(
            rvar in self.stepped or all(rvar not in i.free for i in self.update.indices) for rvar in self.update.rvars
        )

    def _step_count(self, rvars: Sequence[RVarRef]) -> Node:
        return ix.product(ix.maximum(self.domain.spans[rvar].extent, 0) for rvar in rvars)

    def _positions(self, rvars: Sequence[RVarRef], step: Expr) -> dict[Node, Node]:
        """The value of each RVar at a step, where the steps are numbered from 0 in their order."""
        digits: dict[RVarRef, Expr] = {}
        for rvar in rvars[:0:-1]:
            radix = Expr(user_form({})(ix.maximum(self.domain.spans[rvar].extent, 1)))
            digits[rvar], step = step % radix, step // radix
        digits[rvars[0]] = step
        return {rvar: converted((digit + Expr(rvar.start)).node, i32) for rvar, digit in digits.items()}

    def _through_scan(self, reducer: Reducer) -> None:
        """Rewrites a reduction to one point as the end of a scan, whose reverse is parallel, and reverses that."""
        adjoints, write = self.adjoints, user_form({})
        count, (position,) = self._step_count(self.update.rvars), fresh_vars(["t"], self.names)
        at_step = build.substitution_as_written(self._positions(self.update.rvars, Expr(position) - 1))
        is_taken = guarded([write(self.domain.is_needed), *map(at_step, self.guards)], ix.TRUE)
        terms = [choice(is_taken, at_step(term), neutral) for term, neutral in zip(reducer.terms, reducer.identity)]
        values = [choice((Expr(position) >= 1).node, *pair) for pair in zip(terms, self.before.calls(()))]
        items = define(Func(f"{self.func.name}_terms", (Expr(write(count)) + 1,)), [position], values)

        def combine(earlier: Any, later: Any) -> tuple[Expr, ...]:
            a, b = (tuple(part.node for part in (each if values[1:] else (each,))) for each in (earlier, later))
            if not isinstance(reducer, CustomReducer):
                return tuple(map(Expr, reducer.merge(a, b)))
            substitute = build.substitution_as_written(dict(zip(reducer.operands, (*a, *b))))
            return tuple(Expr(substitute(value)) for value in reducer.combined)

        running = scan(items, 0, combine)
        stages = [each for each in upstream([running]) if isinstance(each, Func) and each.serial >= items.serial]
        for stage in stages:
            box = tuple(Interval.sized(0, adjoints.space.host_index(extent)) for extent in stage.extents or ())
            adjoints.track(stage, RequiredRegion(box, nonempty(box)))
        for component, adjoint in self.adjoint.items():
            read = running.calls((write(count),))[component]
            adjoints.add(read, IterationDomain({}, self.domain.is_needed), GuardedValue((), adjoint.calls(())[0]))
        for stage in reversed(stages):
            reverse_func(adjoints, stage, adjoints.collect(stage))

    def _through_history(self) -> None:
        """Rewrites `f[x] = g(f[x], r)` as `history[t + 1, x] = g(history[t, x], r)`, and reverses that."""
        update, func, write = self.update, self.func, user_form({})
        repeated = [rvar for rvar in update.rvars if rvar not in self.stepped]
        count = self._step_count(repeated)
        step = rvar_over(fresh_name("step", self.names), Interval.sized(0, count))
        positions = self._positions(repeated, Expr(step))
        box, is_needed = self.adjoints.regions[func]
        region = RequiredRegion((Interval(ix.ZERO, count), *box), is_needed)
        history = self.adjoints.track(Func(f"{func.name}_history"), region)
        time = fresh_vars(["t"], {*self.names, *axis_names(func)})
        define(history, (*time, *self.point), self.before.calls(self.point))
        current = history.calls((step, *update.indices))
        # A step that is skipped must still carry its point forward, unless all the steps for that point are skipped.
        fixed = [guard for guard in self.guards if guard.free.isdisjoint({func, *repeated})]
        condition = conjunction(guard for guard in self.guards if guard not in fixed)
        rewrite = build.substitution_as_written(positions | dict(zip(func.calls(update.indices), current)))
        values = [choice(rewrite(condition), rewrite(value), old) for value, old in zip(update.values, current)]
        rvars = [*self.stepped, step]
        define(history, ((Expr(step) + 1).node, *update.indices), values, conjunction(fixed), rvars)
        domain, last = self.adjoints.domain(func, func.definitions[0]), converted(write(count), i32)
        for component, adjoint in self.adjoint.items():
            read = history.calls((last, *self.point))[component]
            self.adjoints.add(read, domain, GuardedValue((), adjoint.calls(self.point)[0]))
        reverse_func(self.adjoints, history, self.adjoints.collect(history))

    def _recurrence(self) -> None:
        """Each read of the Func sees either `before`, or the final value that an earlier step gave to `after`.

        So the adjoint of what a step writes is that of its point, plus what the later steps that read it pass back.
        """
        update, adjoints = self.update, self.adjoints
        values, guards = update.values, self.guards
        if update.condition is not ix.TRUE and self.own_reads:
            # A step that is skipped is taken to write the old value back, so that data doesn't decide what is written.
            current = self.func.calls(update.indices)
            values = tuple(choice(update.condition, new, old) for new, old in zip(values, current))
            guards = self._writes_inside_region()
        distances: dict[tuple[Node, ...], list[Node]] = {}
        resolve = build.Rewriter(lambda node, args: self._resolved(node.with_args(args), distances))
        values = tuple(map(resolve, values))
        for component, adjoint in self.adjoint.items():
            kept = define(func_like(self.func, f"d_{self.func.name}_kept"), self.point, adjoint.calls(self.point))
            define(kept, update.indices, [zero(kept.dtype)], guarded(guards, ix.TRUE), update.rvars)
            adjoints.pass_through({component: kept}, self.before)
        if not distances:
            seeds = [(values[component], self._seed(component)) for component in self.adjoint]
            adjoints.propagate(seeds, self.domain, guards, update.where)
            return
        components = [component for component, dtype in enumerate(self.func.dtypes) if dtype.is_float]
        written, loops = self._adjoint_of_steps(components, guards)
        seeds = [(values[component], seed) for component, seed in zip(components, written.calls(loops))]
        passed_back: dict[int, list[Node]] = {component: [] for component in components}
        for read, part in backpropagate(seeds, adjoints.active, update.where, may_overflow=True):
            part = GuardedValue((*guards, *part.guards), part.value)
            if isinstance(read, Call) and read.callee is self.after:
                passed_back[read.component].append(self._from_later_step(part, distances[read.args]))
            else:
                adjoints.add(read, self.domain, part)
        sums = [total([seed, *passed_back[component]]) for component, (_, seed) in zip(components, seeds)]
        backwards = build.substitution_as_written({rvar: self._reversed(rvar) for rvar in update.rvars})
        define(written, list(map(backwards, loops)), list(map(backwards, sums)))

    def _writes_inside_region(self) -> tuple[Node, ...]:
        indices = zip(map(self.scope.index, self.update.indices), self.adjoints.regions[self.func].box)
        conditions = [part for index, span in indices if index is not None for part in within(index, span)]
        return tuple(map(self.scope.writer(), IndexSolver(self.scope.ranges, ()).unless_implied(conditions, {})))

    def _resolved(self, node: Node, distances: dict[tuple[Node, ...], list[Node]]) -> Node:
        """A read of the Func as one of `before` or `after`. `distances` gets how many steps back it was written."""
        if not isinstance(node, Call) or node.callee is not self.func:
            return node
        old, new = self.before.calls(node.args)[node.component], self.after.calls(node.args)[node.component]
        if not self.update.rvars or node.args == self.update.indices or self._is_never_written(node.args):
            return old
        scope, rvars = self.scope, self.update.rvars
        gaps = [self._gap(written, read) for written, read in zip(self.update.indices, node.args)]
        strides = [ix.coefficient_of(scope.translator.index(self.update.indices[axis]), scope.variables[rvar]) or 1
                   for rvar, axis in self.stepped.items()]  # fmt: skip
        steps = [ix.floordiv(gaps[axis], stride) for axis, stride in zip(self.stepped.values(), strides)]
        if not all(step.is_host for step in steps):
            raise self._refusal(f"reads {node} at a distance from the point that it writes that isn't fixed")
        earlier = {scope.variables[rvar]: ix.sub(scope.variables[rvar], step) for rvar, step in zip(rvars, steps)}
        is_earlier = ix.FALSE
        for step in reversed(steps):
            is_earlier = build.any_of((ix.less(0, step), build.all_of((ix.nonnegative(step), is_earlier))))
        conditions = [is_earlier, *[part for var, at in earlier.items() for part in within(at, scope.ranges[var])]]
        for written, gap in zip(self.update.indices, gaps):
            if not written.free.isdisjoint(rvars):
                index = scope.translator.index(written)
                gap = ix.sub(gap, ix.sub(index, build.substitute(index, earlier)))
            conditions.append(build.binary(Op.EQ, gap, ix.ZERO))
        is_new = build.all_of(IndexSolver(scope.ranges, ()).unless_implied(conditions, {}))
        if is_new is not ix.FALSE:
            distances[node.args] = steps
        return choice(scope.writer()(is_new), new, old)

    def _gap(self, written: Node, read: Node) -> Node:
        if written is read and written.free.isdisjoint(self.update.rvars):
            return ix.ZERO
        a, b = self.scope.index(written), self.scope.index(read)
        if a is None or b is None:
            raise self._refusal("reads the Func at other points than it writes, with indices that come from data")
        return ix.sub(a, b)

    def _is_never_written(self, point: Sequence[Node]) -> bool:
        bounds = Bounds(self.scope.ranges)
        for written, read in zip(map(self.scope.index, self.update.indices), map(self.scope.index, point)):
            if written is not None and read is not None:
                a, b = bounds(written), bounds(read)
                if at_most(ix.add(a.hi, 1), b.lo) or at_most(ix.add(b.hi, 1), a.lo):
                    return True
        return False

    def _adjoint_of_steps(self, components: list[int], guards: Sequence[Node]) -> tuple[Func, tuple[Node, ...]]:
        """A Func over the update's loops that starts as the adjoint of the point that each writes, and those loops."""
        by_axis = {axis: rvar for rvar, axis in self.stepped.items()}
        indices = enumerate(self.update.indices)
        loops = tuple(by_axis.get(axis, index) for axis, index in indices if axis in by_axis or index.op is Op.VAR)
        point = tuple(VarRef(str(loop)) for loop in loops)
        rename = build.substitution_as_written(dict(zip(loops, point)))
        initial = [
            guarded(guards, self._seed(each)) if each in self.adjoint else zero(adjoint_type(self.func.dtypes[each]))
            for each in components
        ]
        return define(Func(f"d_{self.func.name}_steps"), point, list(map(rename, initial))), loops

    def _from_later_step(self, part: GuardedValue, distance: Sequence[Node]) -> Node:
        """What the step that is `distance` ahead passes back, if there is such a step."""
        scope, write = self.scope, self.scope.writer()
        ahead = {rvar: ix.add(scope.variables[rvar], step) for rvar, step in zip(self.update.rvars, distance)}
        exists = [each for rvar, at in ahead.items() for each in within(at, self.domain.spans[rvar])]
        exists = IndexSolver(scope.ranges, ()).unless_implied(exists, {})
        shift = build.substitution_as_written({rvar: converted(write(at), i32) for rvar, at in ahead.items()})
        return guarded([*map(write, exists), *map(shift, part.guards)], shift(part.value))

    def _reversed(self, rvar: RVarRef) -> Node:
        span = self.domain.spans[rvar]
        step = rvar_over(fresh_name(f"{rvar.name}_back", self.names), Interval.sized(0, span.extent))
        return converted((Expr(user_form({})(span.hi)) - Expr(step)).node, i32)


def _equal(left: Sequence[Node], right: Sequence[Node]) -> list[Node]:
    return [(Expr(a) == Expr(b)).node for a, b in zip(left, right)]
