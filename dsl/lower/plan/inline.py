"""Inlining: replaces each call to a Func that isn't stored by that Func's definition.

    rows[x] = a[x] + a[x + 1]
    out[x] = rows[x] * rows[x + 1]    becomes    out[x] = (a[x] + a[x + 1]) * (a[x + 1] + a[x + 2])

A Func is inlined if it has one definition and the schedule doesn't mention it. Afterwards the plan has only the
Functions that are stored, producers first, and their stages call nothing else.
"""

from __future__ import annotations

from collections.abc import Mapping

from pumice.runtime.errors import ScheduleError

from ...frontend.func import Func
from ...ir import build
from ...ir.expressions import Call
from ...ir.node import Node
from ..analysis.algorithm import Function, Stage
from .errors import schedule_error
from .order import producers_first
from .placements import NamedLoop, Placement, Plan

# Calls that one stage may expand. A stencil chain, inlined whole, would run to millions.
MOST_INLINED_CALLS = 50_000


def inline_functions(plan: Plan) -> None:
    with_producers_inside = {
        plan.functions.get(asked.source)
        for placement in plan.placements.values()
        for asked in (placement.compute_at, placement.store_at, placement.compute_with)
        if asked is not None
    }
    for placement in plan.placements.values():
        placement.inline = _is_inlined(plan, placement, placement.function in with_producers_inside)
        for nest in placement.nests if placement.redirects else ():
            nest.stage = nest.stage.mapped(redirection(placement.redirects))
    bodies = {function: each.nests[0].stage for function, each in plan.placements.items() if each.inline}

    def expand(placement: Placement) -> None:
        for nest in placement.nests:
            inliner = Inliner(bodies, placement.redirects, nest.stage)
            nest.stage = nest.stage.mapped(inliner)
            nest.destination_indices = nest.stage.indices

    roots = [each for function, each in plan.placements.items() if function.is_output or function.updated_input]
    plan.placements = {each.function: each for each in producers_first(plan, roots, expand)}


def _is_inlined(plan: Plan, placement: Placement, has_producers_inside: bool) -> bool:
    function, compute = placement.function, placement.compute
    if function.is_output or function.updated_input:
        if compute and compute.level != "root":
            problem = f"{function.name} is the caller's array, so all of it is computed"
            raise schedule_error(compute.directive, problem, None, ["compute_root()"])
        return False
    if len(placement.nests) != 1 or (function.fold is not None and function in function.fold.next_values.values()):
        return False
    if compute and compute.level == "inline":
        return True
    if placement.compute_at and _feeds_a_tile(plan, placement.compute_at):
        return True
    source = function.source
    has_inline_reductions = isinstance(source, Func) and source.written and source.definitions != source.written
    return not (placement.is_placed or placement.nests[0].scheduled or has_producers_inside or has_inline_reductions)


def _feeds_a_tile(plan: Plan, site: NamedLoop) -> bool:
    """A tensorized update stages its own operands, in the layout that its matrix units want."""
    function = plan.functions.get(site.source)
    consumer = plan.placements.get(function) if function else None
    loops = [nest.named(site.name) for nest in consumer.nests if nest.tile] if consumer and site.name else []
    return any(loop is not None and loop.reduction for loop in loops)


def redirection(redirects: Mapping[Function, Function]) -> build.Rewriter:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node, Call) and node.callee in redirects:
            return Call(redirects[node.callee], node.component, node.dtype, args)
        return None

    return build.Rewriter(rule, frozenset(redirects))


class Inliner:
    """Expands calls from the top down, so that a chain of any length costs one visit to each distinct call."""

    def __init__(
        self, bodies: Mapping[Function, Stage], redirects: Mapping[Function, Function], consumer: Stage
    ) -> None:
        self._bodies, self._consumer = bodies, consumer
        # Reads through inlined Funcs are redirected too, except by an inlined copy, which would call itself.
        self._redirects = {old: new for old, new in redirects.items() if new not in bodies}
        self._done: dict[Node, Node] = {}
        self._expansions: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        done, stack = self._done, [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif not node.is_opaque:
                done[stack.pop()] = node
            elif waiting := [arg for arg in node.args if arg not in done]:
                stack += waiting
            elif (expansion := self._expansion(node, tuple(done[arg] for arg in node.args))) is None:
                args = tuple(done[arg] for arg in node.args)
                done[stack.pop()] = node if args == node.args else build.rebuild(node, args)
            elif expansion in done:
                done[stack.pop()] = done[expansion]
            else:
                stack.append(expansion)
        return done[root]

    def _expansion(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Call):
            return None
        function: Function = node.callee
        if function in self._redirects:
            return self._redirects[function].calls(args)[node.component]
        if function not in self._bodies:
            return None
        call = node.with_args(args)
        if call not in self._expansions:
            if len(self._expansions) > MOST_INLINED_CALLS:
                raise ScheduleError(
                    f"{self._consumer.where}: inlining into {self._consumer.name} expands over {MOST_INLINED_CALLS} "
                    f"calls; give some of its producers, such as {function.name}, compute_root() or compute_at(...)"
                )
            body = self._bodies[function]
            self._expansions[call] = build.substitute(body.values[node.component], dict(zip(body.indices, args)))
        return self._expansions[call]
