"""Decides which Funcs are inlined, inlines them, and puts the rest in order."""

from __future__ import annotations

from collections.abc import Mapping

from pumice.runtime.errors import ScheduleError

from ...frontend.func import Func
from ...ir import build
from ...ir.node import Node, Op, make
from ..analysis.fields import Field, Stage
from .errors import schedule_error
from .model import Placement, Plan
from .order import producers_first

# Calls that one stage may expand. A stencil chain, inlined whole, would run to millions.
MOST_INLINED_CALLS = 50_000


def inline_and_order(plan: Plan) -> None:
    hosts = {
        plan.fields.get(directive.args[0])
        for placement in plan.placements.values()
        for kind, directive in placement.said.items()
        if kind in ("store_at", "compute_with") or directive.name == "compute_at"
    }
    for placement in plan.placements.values():
        placement.inline = _is_inlined(plan, placement, placement.field in hosts)
        for nest in placement.nests if placement.redirects else ():
            nest.stage = nest.stage.mapped(_redirection(placement.redirects))
    bodies = {field: each.nests[0].stage for field, each in plan.placements.items() if each.inline}

    def expand(placement: Placement) -> None:
        for nest in placement.nests:
            inliner = Inliner(bodies, placement.redirects, nest.stage)
            nest.stage = nest.stage.mapped(inliner)
            nest.target_indices = nest.stage.indices

    roots = [each for field, each in plan.placements.items() if field.is_output or _is_in_place(field)]
    plan.placements = {each.field: each for each in producers_first(plan, roots, expand)}


def _is_in_place(field: Field) -> bool:
    return isinstance(field.source, Func) and field.source.in_place is not None


def _is_inlined(plan: Plan, placement: Placement, hosts_others: bool) -> bool:
    field, compute = placement.field, placement.said.get("compute")
    is_pure = len(placement.nests) == 1
    if field.is_output or _is_in_place(field):
        if compute and compute.name != "compute_root":
            raise schedule_error(
                compute, f"{field.name} is the caller's array, so all of it is computed", None, ["compute_root()"]
            )
        return False
    if not is_pure or (field.fold is not None and field in field.fold.following.values()):
        return False
    if compute and compute.name == "compute_inline":
        return True
    if compute and compute.name == "compute_at" and _feeds_a_tile(plan, placement):
        return True
    mentioned = placement.nests[0].scheduled or hosts_others or placement.said.keys() - {"stage"}
    source = field.source
    return not mentioned and not (isinstance(source, Func) and source.definitions != source.written and source.written)


def _feeds_a_tile(plan: Plan, placement: Placement) -> bool:
    """A tensorized update stages its own operands, in the layout that its matrix units want."""
    consumer, _, name = placement.said["compute"].args
    host = plan.placements.get(plan.fields.get(consumer))  # type: ignore[arg-type]
    loops = [nest.named(name) for nest in host.nests if nest.tile] if host else []
    return any(loop is not None and loop.reduction for loop in loops)


def _redirection(redirects: Mapping[Field, Field]) -> build.Rewriter:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.CALL and node.value[0] in redirects:
            return make(Op.CALL, node.dtype, args, (redirects[node.value[0]], node.value[1]))
        return None

    return build.Rewriter(rule, frozenset(redirects))


class Inliner:
    """Expands calls from the top down, so that a chain of any length costs one visit to each distinct call."""

    def __init__(self, bodies: Mapping[Field, Stage], redirects: Mapping[Field, Field], consumer: Stage) -> None:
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
        if node.op is not Op.CALL:
            return None
        field, part = node.value
        if field in self._redirects:
            return self._redirects[field].calls(args)[int(part)]
        if field not in self._bodies:
            return None
        call = make(Op.CALL, node.dtype, args, node.value)
        if call not in self._expansions:
            if len(self._expansions) > MOST_INLINED_CALLS:
                raise ScheduleError(
                    f"{self._consumer.where}: inlining into {self._consumer.name} expands over {MOST_INLINED_CALLS} "
                    f"calls; give some of its producers, such as {field.name}, compute_root() or compute_at(...)"
                )
            body = self._bodies[field]
            self._expansions[call] = build.substitute(body.values[part], dict(zip(body.indices, args)))
        return self._expansions[call]
