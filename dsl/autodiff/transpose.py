"""Sums the contributions to one adjoint into a Func: the transpose of the reads that they came from.

A contribution is naturally a scatter, `adjoint[indices] += value`. Where `solve` can invert the indices it becomes a
term of the Func's first definition instead, so that each point gathers what is its own, and needs no atomics.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pumice.runtime.dtypes import i32

from ..frontend.expr import Expr, clamp
from ..frontend.func import Func
from ..frontend.promotion import converted
from ..frontend.variables import RVar
from ..ir import build
from ..ir import index as ix
from ..ir.bounds import Box, Interval, nonempty
from ..ir.expressions import Call, Reduce, RVarRef, VarRef, calls_in
from ..ir.node import Node, Op
from ..ir.prover import facts_of
from .indices import IndexSpace, LoopScope, rvar_over, user_form, variable, within
from .solve import IndexSolver, Preimage, is_piecewise
from .terms import choice, conjunction, define, fresh_name, fresh_vars, guarded, reads_data, total, zero

T = TypeVar("T")


@dataclass(frozen=True)
class IterationDomain:
    """The range of each Var and RVar of a definition, and the host condition under which it is evaluated at all."""

    spans: dict[Node, Interval]
    is_needed: Node


@dataclass(frozen=True)
class Contribution:
    """`adjoint[indices] += value`, at each point of the domain where all the `guards` hold."""

    domain: IterationDomain
    indices: tuple[Node, ...]
    guards: tuple[Node, ...]
    value: Node


class Transposer:
    """Defines `func`, whose values matter only inside `box`."""

    def __init__(self, space: IndexSpace, func: Func, axis_names: Sequence[str], box: Box) -> None:
        self._space, self._func, self._box = space, func, box
        self._names = {str(axis) for axis in space.steps}
        self._vars = fresh_vars(axis_names, self._names)
        self._locals = [variable(str(var), span) for var, span in zip(self._vars, box)]
        self._facts = facts_of(nonempty(box))

    def define(self, contributions: Sequence[Contribution]) -> Func:
        terms: list[Node] = []
        scattered: list[Contribution] = []
        for contribution in contributions:
            if (gathered := self._gathered(contribution)) is None:
                scope = LoopScope(self._space, contribution.domain.spans)
                scattered.append(replace(contribution, indices=tuple(map(scope.plainly, contribution.indices))))
            else:
                terms += gathered
        define(self._func, self._vars, [total(terms or [zero(contributions[0].value.dtype)])])
        for contribution in _with_taps_merged(scattered):
            self._scatter(contribution)
        return self._func

    def _solver(self, scope: LoopScope) -> IndexSolver:
        steps = {scope.variables[axis]: span for axis, span in self._space.steps.items()}
        return IndexSolver(dict(zip(self._locals, self._box)) | steps, self._facts)

    def _gathered(self, contribution: Contribution) -> list[Node] | None:
        """Terms that give the sum of the contribution at the Func's Vars, or None if it must be scattered."""
        domain = contribution.domain
        scope = LoopScope(self._space, domain.spans)
        indices = [index for index in map(scope.index, contribution.indices) if index is not None]
        # Only the loops of an update can end early, so a sum along a ragged RVar must be one.
        if len(indices) < len(contribution.indices) or _ragged_tests(contribution):
            return None
        if (axis := _separable_axis(indices)) is not None:
            return self._gathered(self._summed_along(axis, contribution))
        translated = {guard: scope.index(guard) for guard in contribution.guards}
        conditions = [domain.is_needed, nonempty(domain.spans.values()), *filter(None, translated.values())]
        loops = {scope.variables[var]: span for var, span in domain.spans.items()}
        pure = {scope.variables[var] for var in domain.spans if isinstance(var, VarRef)}
        equations = list(map(ix.sub, indices, self._locals))
        preimages = self._solver(scope).preimages(equations, loops, pure, conditions)
        if preimages is None:
            return None
        others = [guard for guard, condition in translated.items() if condition is None]
        return [self._term(contribution, others, scope, preimage) for preimage in preimages]

    def _summed_along(self, axis: int, contribution: Contribution) -> Contribution:
        """Transposes one axis alone, in a Func of its own. A clamp on each of n axes then has 3n cases, and not 3ⁿ."""
        indices, spans = contribution.indices, contribution.domain.spans
        others = (*indices[:axis], *indices[axis + 1 :])
        kept = [var for var in spans if any(var in index.free for index in others)]
        position = sum(any(var in index.free for index in indices[:axis]) for var in kept)

        def with_axis(items: Sequence[T], own: T) -> tuple[T, ...]:
            return (*items[:position], own, *items[position:])

        box = with_axis([spans[var] for var in kept], self._box[axis])
        name = str(self._vars[axis])
        partial = Transposer(self._space, Func(f"{self._func.name}_{name}"), with_axis(list(map(str, kept)), name), box)
        func, point = partial.define([replace(contribution, indices=with_axis(kept, indices[axis]))]), partial._vars
        rename = build.substitution_as_written(dict(zip(kept, (*point[:position], *point[position + 1 :]))))
        remaining = tuple(point[position] if n == axis else rename(index) for n, index in enumerate(indices))
        domain = IterationDomain(dict(zip(point, box)), contribution.domain.is_needed)
        return Contribution(domain, remaining, (), func.calls(point)[0])

    def _term(self, contribution: Contribution, guards: list[Node], scope: LoopScope, preimage: Preimage) -> Node:
        """The sum over one Preimage. `guards` are those of the contribution that the solver didn't see."""
        taken = set(self._names)
        rvars = {
            var: rvar_over(fresh_name(_rvar_name(var), taken), span, self._facts)
            for var, span in preimage.summed.items()
        }
        write = scope.writer(dict(zip(self._locals, self._vars)) | rvars)
        values = {}
        for var, span in contribution.domain.spans.items():
            solution = preimage.values[scope.variables[var]]
            values[var] = converted(write(solution), i32)
            if _needs_clamp(var, solution, span, scope, (*contribution.guards, contribution.value)):
                values[var] = _clamped(solution, span, write)
                guards = list(contribution.guards)
        substitute = build.substitution_as_written(values)
        # A condition that is outside the sum saves its whole loop, but bounds inference carries only a box inwards.
        outer = [each for each in preimage.conditions if rvars.keys().isdisjoint(each.free) and _is_box_side(each)]
        inner = [each for each in preimage.conditions if each not in outer]
        if rvars and not contribution.guards and _is_product_with_read(contribution.value):
            # Guarding only the adjoint keeps a convolution a sum of products, which matrix units can compute.
            solver, (adjoint, read) = self._solver(scope), contribution.value.args
            for var, span in contribution.domain.spans.items():
                solution = preimage.values[scope.variables[var]]
                if var in read.free and set(solver.unless_implied(within(solution, span), preimage.summed)) - {*outer}:
                    values[var] = _clamped(solution, span, write)
            factors = guarded(list(map(write, inner)), substitute(adjoint)), build.substitution_as_written(values)(read)
            value = contribution.value.with_args(factors)
        else:
            value = guarded([*map(write, inner), *map(substitute, guards)], substitute(contribution.value))
        if rvars:
            value = Reduce("sum", (value,), tuple(rvars.values()), value.dtype)
        return choice(conjunction(map(write, outer)), value, zero(value.dtype))

    def _scatter(self, contribution: Contribution) -> None:
        """An update. A variable that is a whole index stays a Var, and the others become RVars."""
        domain, taken = contribution.domain, set(self._names)
        scope = LoopScope(self._space, domain.spans)
        variables: dict[Node, Node] = {}
        conditions = [domain.is_needed]
        for index, var, local in zip(contribution.indices, self._vars, self._locals):
            if index in domain.spans and index not in variables:
                variables[index] = var
                conditions += within(local, domain.spans[index])
        summed = {var: span for var, span in domain.spans.items() if var not in variables}
        rvars = [rvar_over(fresh_name(_rvar_name(var), taken), span, self._facts) for var, span in summed.items()]
        substitute = build.substitution_as_written(variables | dict(zip(summed, rvars)))
        conditions = self._solver(scope).unless_implied(conditions, summed)
        write = user_form(dict(zip(self._locals, self._vars)))
        indices: list[Node] = []
        for index in map(substitute, contribution.indices):
            # A Var that stands alone on two axes would be taken for the loop of each.
            indices.append((Expr(index) + 0).node if index.op is Op.VAR and index in indices else index)
        # A ragged loop's test must be outside all other guards, where its extent is in bounds only if no Var has one.
        ends = _ragged_tests(contribution) if all(each.is_host for each in conditions) else []
        others = [_unmarked(guard) for guard in contribution.guards if guard not in ends]
        condition = guarded([*map(write, conditions), *map(substitute, others)], ix.TRUE)
        condition = conjunction([*map(substitute, ends), condition])
        value = total((self._func.calls(tuple(indices))[0], substitute(contribution.value)))
        define(self._func, indices, [value], condition, rvars)


def _clamped(index: Node, span: Interval, write: build.Rewriter) -> Node:
    return converted(clamp(*[Expr(write(part)) for part in (index, *span)]).node, i32)


def _is_product_with_read(value: Node) -> bool:
    factor = value.args[1] if value.op is Op.MUL else value
    return value.op is Op.MUL and isinstance(factor.args[0] if factor.op is Op.CAST else factor, Call)


def _ragged_tests(contribution: Contribution) -> list[Node]:
    """The guards that end a ragged RVar, unless that RVar is an index, whose range the adjoint covers anyway."""
    tests = [guard for guard in contribution.guards if guard.op is Op.LT and guard.args[1].op is Op.TRIP_COUNT]
    indices = [index for index in contribution.indices if not reads_data(index)]
    counters = {var for var in contribution.domain.spans if all(var not in index.free for index in indices)}
    return [test for test in tests if test.args[0] in counters and isinstance(test.args[0], RVarRef)]


def _unmarked(guard: Node) -> Node:
    return build.Rewriter(lambda node, args: args[0] if node.op is Op.TRIP_COUNT else node.with_args(args))(guard)


def _rvar_name(var: Node) -> str:
    return f"r{var}" if len(str(var)) == 1 and str(var) != "r" else str(var)


def _separable_axis(indices: Sequence[Node]) -> int | None:
    """If several axes have cases, the last of them that shares no variable with another axis."""
    piecewise = [axis for axis, index in enumerate(indices) if is_piecewise(index)]
    for axis in reversed(piecewise[1:]):
        variables = {symbol for symbol in indices[axis].free if not symbol.is_host}
        if all(variables.isdisjoint(index.free) for other, index in enumerate(indices) if other != axis):
            return axis
    return None


def _is_box_side(condition: Node) -> bool:
    if condition.is_host or condition.op is not Op.NONNEGATIVE:
        return condition.is_host
    varying = [term for term in ix.split_terms(condition.args[0])[0] if not term.is_host]
    return len(varying) == 1 and varying[0].op is Op.LOCAL


def _needs_clamp(var: Node, solution: Node, span: Interval, scope: LoopScope, roots: Sequence[Node]) -> bool:
    """Whether the guards alone might not show bounds inference that the reads at `var = solution` are in bounds.

    From `u - k >= 0` it can bound `u - k + 1`, but not `(u - k) + 2*k`. A clamp changes no value that is used.
    """
    if any(symbol.op is Op.PARAM for part in (solution, *span) for symbol in part.free):
        return not solution.is_host and solution.op is not Op.LOCAL
    varying = [term for term in ix.split_terms(solution)[0] if not term.is_host]
    if len(varying) <= 1 and all(term.op is Op.LOCAL for term in varying):
        return False
    for index in {index for call in calls_in(roots) for index in call.args if var in index.free}:
        translated = scope.index(index)
        if translated is None or not ix.sub(translated, scope.variables[var]).is_host:
            return True
    return False


def _with_taps_merged(contributions: Sequence[Contribution]) -> list[Contribution]:
    """Joins the scatters that come from one definition, such as an interpolation's, into one with a loop over them.

    Each parallel scatter has passes of its own over the whole result, so one is much cheaper than several.
    """
    groups: dict[tuple[object, ...], list[Contribution]] = {}
    for each in contributions:
        whole = tuple(index if index in each.domain.spans else None for index in each.indices)
        on_indices = tuple(guard for guard in each.guards if not reads_data(guard))
        groups.setdefault((id(each.domain), whole, on_indices), []).append(each)
    return [_merged_taps(group) if group[1:] else group[0] for group in groups.values()]


def _merged_taps(group: Sequence[Contribution]) -> Contribution:
    tap, first = RVar("tap", len(group)), group[0]

    def chosen(options: Sequence[Node]) -> Node:
        if len(set(options)) == 1:
            return options[0]
        result = options[-1]
        for number in reversed(range(len(options) - 1)):
            result = choice((tap == number).node, options[number], result)
        return result

    def same_type(indices: Sequence[Node]) -> list[Node]:
        return list(indices) if len({i.dtype for i in indices}) == 1 else [converted(i, i32) for i in indices]

    indices = tuple(chosen(same_type(options)) for options in zip(*[each.indices for each in group]))
    common = [guard for guard in first.guards if all(guard in each.guards for each in group)]
    own = chosen([conjunction(guard for guard in each.guards if guard not in common) for each in group])
    domain = replace(first.domain, spans=first.domain.spans | {tap.node: Interval.sized(0, len(group))})
    return Contribution(domain, indices, (*common, own), chosen([each.value for each in group]))


def copied_func(contributions: Sequence[Contribution], box: Box) -> Func | None:
    """The Func that these contributions merely copy over the whole box, if that is all that they do."""
    (first, *others), value = contributions, contributions[0].value
    is_copy = not others and not first.guards and first.indices == tuple(first.domain.spans) == value.args
    if is_copy and isinstance(value, Call) and tuple(first.domain.spans.values()) == box:
        func = value.callee
        return func if isinstance(func, Func) and len(func.dtypes) == 1 else None
    return None
