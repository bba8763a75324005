"""The state of a reverse sweep: where each Func is evaluated, and what its adjoint has been given so far."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from pumice.runtime.dtypes import f32, f64

from ..frontend.directives import axis_names
from ..frontend.expr import Expr
from ..frontend.func import Definition, Func
from ..frontend.sources import Source
from ..ir import build
from ..ir import index as ix
from ..ir.expressions import Call, ParamRef, VarRef, calls_in
from ..ir.node import Node, Op
from ..lower.analysis.required_regions import RequiredRegion
from ..lower.analysis.tested_indices import clamp_in_selects, with_tested_indices_clamped
from ..lower.analysis.translate import inlined_call
from .chain_rule import GuardedValue, backpropagate
from .indices import IndexSpace, LoopScope
from .terms import func_like, refusal
from .transpose import Contribution, IterationDomain, Transposer, copied_func

# What has an adjoint: a Func, an Input or a Param.
Differentiable = Source | ParamRef


@dataclass
class Adjoints:
    """`active` has all that depends on something in `wanted`. Nothing else gets an adjoint."""

    space: IndexSpace
    regions: dict[Any, RequiredRegion]
    active: set[Any]
    wanted: Set[Any]
    contributions: dict[tuple[Differentiable, int], list[Contribution]] = field(default_factory=dict)

    def track(self, func: Func, region: RequiredRegion) -> Func:
        """Adds a Func that differentiation has made, and will go on to differentiate."""
        self.regions[func] = region
        self.active.add(func)
        return func

    def domain(self, func: Source, definition: Definition) -> IterationDomain:
        box, is_needed = self.regions[func]
        spans = {index: span for index, span in zip(definition.indices, box) if index.op is Op.VAR}
        return IterationDomain({**spans, **{rvar: self.space.span(rvar) for rvar in definition.rvars}}, is_needed)

    def add(self, read: Node, domain: IterationDomain, adjoint: GuardedValue) -> None:
        """Contributes to the adjoint of a Param, or to that of a Func or Input at the indices of a read."""
        key = _key(read)
        if domain.is_needed is not ix.FALSE and self.regions[key[0]].is_needed is not ix.FALSE:
            self.contributions.setdefault(key, []).append(Contribution(domain, read.args, *adjoint))

    def propagate(
        self, seeds: Sequence[tuple[Node, Node]], domain: IterationDomain, guards: Sequence[Node], where: str
    ) -> None:
        """Applies the chain rule to (expression, its adjoint) pairs, at the points of `domain` where `guards` hold."""
        for read, adjoint in backpropagate(seeds, self.active, where):
            self.add(read, domain, GuardedValue((*guards, *adjoint.guards), adjoint.value))

    def pass_through(self, adjoints: dict[int, Func], source: Source) -> None:
        """Adds a Func for each component to the adjoint of `source`, over its whole region."""
        region, point = self.regions[source], tuple(map(VarRef, axis_names(source)))
        domain = IterationDomain(dict(zip(point, region.box)), region.is_needed)
        for component, adjoint in adjoints.items():
            self.add(source.calls(point)[component], domain, GuardedValue((), adjoint.calls(point)[0]))

    def collect(self, target: Differentiable) -> dict[int, Func]:
        """The adjoint of each component that has one. It is right inside the target's region, and arbitrary outside."""
        found = {}
        count, names = (len(target.dtypes), axis_names(target)) if isinstance(target, Source) else (1, ())
        for component in range(count):
            if contributions := self.contributions.pop((target, component), None):
                box, is_result = self.regions[target].box, target in self.wanted and is_own_gradient(target)
                name = f"{target.name}_grad" if is_result else f"d_{target.name}{component if count > 1 else ''}"
                func = func_like(target, name) if isinstance(target, Source) else Func(name, ())
                copied = None if is_result else copied_func(contributions, box)
                found[component] = copied or Transposer(self.space, func, names, box).define(contributions)
        return found

    def prepared(self, func: Source, definition: Definition) -> Definition:
        """The definition with each index from data bounded in itself, as bounds inference makes it.

        That clamps an index to the range that a condition around it tests for, and inlines a boundary that is read at
        indices from data. So the adjoint scatters straight into the array under the boundary.
        """
        definition = with_tested_indices_clamped(func, definition)
        scope = LoopScope(self.space, self.domain(func, definition).spans)

        def rule(node: Node, args: tuple[Node, ...]) -> Node:
            node = node.with_args(args)
            if not isinstance(node, Call) or node.callee not in self.active or node.callee.extents is not None:
                return node
            if all(map(scope.index, args)) or (value := inlined_call(node)) is None:
                return node
            is_unbounded = scope.translator.has_unbounded_index(node)
            if node.callee in self.wanted:
                if is_unbounded:
                    what = f"by {node.callee.name}, which {func.name} reads at an index that could have any value"
                    raise refusal(definition.where, what, "bring the index into range with pu.clamp")
                return node
            # A boundary's tests must still bound its indices once it is inlined, which a test of `x * param` doesn't.
            stays_bounded = all(scope.index((Expr(arg) == 1).node) for arg in args if scope.index(arg))
            is_view = stays_bounded and len(calls_in(node.callee.definitions[0].values)) == 1
            return rewrite(clamp_in_selects(value)) if is_unbounded or is_view else node

        rewrite = build.Rewriter(rule)
        return replace(definition, values=tuple(map(rewrite, definition.values)))


def is_own_gradient(target: Differentiable) -> bool:
    """Whether the target's adjoint already has the type and the shape of its gradient."""
    if isinstance(target, ParamRef):
        return target.dtype in (f32, f64)
    return target.extents is not None and target.dtypes in ((f32,), (f64,))


def _key(read: Node) -> tuple[Differentiable, int]:
    if isinstance(read, Call):
        return read.callee, read.component
    assert isinstance(read, ParamRef)
    return read, 0
