"""Resolves where each Func is computed, and folds initial values and epilogues into the reductions they belong to."""

from __future__ import annotations

from dataclasses import replace

from ...frontend.func import Func
from ...frontend.schedule import Directive
from ...ir import build
from ...ir.node import Op
from ..analysis.fields import Field, FoldGroup
from .errors import schedule_error
from .loops import Nest, Role
from .model import Placement, Plan, Site, producers
from .reshaped import inverse_of_read


def resolve_sites(plan: Plan) -> None:
    placements = list(plan.placements.values())
    for placement in placements:
        _inherit_loops(plan, placement)
    readers = plan.readers()
    for placement in placements:
        _resolve(plan, placement, readers[placement.field])
    _settle_folds(plan)
    hosts = {
        site.nest
        for each in placements
        for site in (each.site, each.store_site, each.follows)
        if isinstance(site, Site)
    }
    for placement in placements:
        _fuse_initial_values(placement, hosts)
    for placement in placements:
        if directive := placement.said.get("epilogue_of"):
            _fuse_epilogue(plan, placement, directive, readers, hosts)
        elif placement.nests and placement.nests[-1].tile:
            _fuse_enclosing_consumer(plan, placement, readers)


def _inherit_loops(plan: Plan, placement: Placement) -> None:
    """A pointwise update whose Vars the schedule leaves alone takes the loops of the stage before it."""
    directive = placement.said.get("compute_with")
    if directive and placement.nests[0].may_inherit():
        leader = plan.placement(directive.args[0], directive).nests
        if leader and len(leader[0].stage.indices) == len(placement.order):
            placement.nests[0].inherit(leader[0])
    for model, nest in zip(placement.nests, placement.nests[1:]):
        if model.scheduled and nest.may_inherit() and nest.stage.is_pointwise and model.stage.is_pointwise:
            nest.inherit(model)


def _resolve(plan: Plan, placement: Placement, readers: list[Nest]) -> None:
    field, compute = placement.field, placement.said.get("compute")
    if compute and compute.name == "compute_at":
        placement.site = _site(plan, compute, field)
    elif _is_computed_at_its_use(plan, placement, readers):
        placement.site = Site(readers[0])
    elif compute and compute.name == "compute_inline" and not field.fold:
        raise schedule_error(
            compute,
            f"{field.name} has updates and is read by {len(readers)} stages, so there is no one place to inline it",
            None,
            ["compute_root()", "compute_at a loop around all its uses"],
        )
    if directive := placement.said.get("store_at"):
        site = _site(plan, directive, field)
        if not isinstance(site, Site) or placement.site is None:
            raise schedule_error(
                directive, f"{field.name} must also be computed at this loop or one inside it", None, ["compute_at"]
            )
        placement.store_site = site
    if directive := placement.said.get("compute_with"):
        site = _site(plan, directive, field)
        leader = plan.placement(directive.args[0], directive)
        if not isinstance(site, Site) or leader is placement or "compute_with" in leader.said or field.is_state:
            raise schedule_error(
                directive, "the sibling must be another Func, with loops of its own", None, ["compute_at"]
            )
        if leader.field.is_state or leader.field.fold is not field.fold:
            problem = "the two must be in the body of the same fold, or outside any"
            raise schedule_error(directive, problem, None, ["compute_root()", "compute_at"])
        placement.follows = site
        leader.followers.append(placement)


def _is_computed_at_its_use(plan: Plan, placement: Placement, readers: list[Nest]) -> bool:
    field, compute = placement.field, placement.said.get("compute")
    if (
        len(readers) != 1
        or field.is_state
        or readers[0].tile
        or (field.fold and field in field.fold.following.values())
    ):
        return False
    if compute is not None:
        return compute.name == "compute_inline"
    parent = field.source.parent if isinstance(field.source, Func) else None
    untouched = not placement.said and not any(nest.scheduled or nest.atomic for nest in placement.nests)
    return untouched and parent is not None and readers[0].stage.field is plan.fields.get(parent)


def _site(plan: Plan, directive: Directive, producer: Field) -> Site | FoldGroup:
    source, definition, name = directive.args
    host = plan.fields.get(source)
    if host is not None and host.fold is not None and host.is_state and host.fold.axis.name == name:
        return host.fold
    if host is None or host not in plan.placements or not host.stages or host is producer:
        stored = [field.name for field, each in plan.placements.items() if each.nests and field is not producer]
        problem = (
            "is inlined or unused, so it has no loops" if host and host is not producer else "is no consumer's name"
        )
        raise schedule_error(
            directive, f"{source.name} {problem}", None, [f"a loop of {name}" for name in stored[-20:]]
        )
    nests = plan.placements[host].nests
    if directive_of_host := plan.placements[host].said.get("epilogue_of"):
        nests = [*plan.placement(directive_of_host.args[0], directive_of_host).nests, *nests]
    searched = nests[1:] + nests[:1] if definition is None else nests[definition : definition + 1]
    sites = [Site(nest, loop) for nest in searched if (loop := nest.named(name))]
    if not sites:
        choices = [f"{directive.name}({host.name}, {loop.name})" for nest in nests for loop in nest.loops]
        raise schedule_error(directive, f"{host.name} has no loop {name}", (searched or nests)[0], choices)
    return next((site for site in sites if producer in producers(site.nest)), sites[0])


def _settle_folds(plan: Plan) -> None:
    """A fold's states stay together, and its body is computed inside its loop."""
    for placement in plan.placements.values():
        field = placement.field
        if field.fold is None:
            continue
        if not field.is_state:
            placement.site = placement.site or field.fold
            continue
        states = [plan.placements[state] for state in field.fold.following]
        placed = [state for state in states if "compute" in state.said]
        for state in placed:
            if state.site is field.fold or state.site != placed[0].site:
                problem = "the states of a fold are computed at one place, outside its loop"
                raise schedule_error(state.said["compute"], problem, None, ["place one state; the others follow it"])
        placement.site = placed[0].site if placed else None
    for placement in plan.placements.values():
        fold = placement.site
        if isinstance(fold, FoldGroup) and plan.placements[next(iter(fold.following))].site is None:
            placement.site = None  # the host runs this fold's loop


def _fuse_initial_values(placement: Placement, hosts: set[Nest]) -> None:
    source, nests = placement.field.source, placement.nests
    if isinstance(source, Func) and source.in_place is not None:
        del nests[0]
    elif len(nests) > 1 and nests[0] not in hosts and not placement.field.is_state:
        first, update = nests[:2]
        shared_steps = update.atomic or any(loop.reduction for loop in update.having(Role.BLOCK))
        if update.stage.is_pointwise and update.stage.accumulates and not shared_steps:
            rename = build.substitution(dict(zip(first.stage.indices, update.stage.indices)))
            update.initial = tuple(map(rename, first.stage.values))
            del nests[0]


def epilogue_problem(consumer: Placement, reduction: Placement, readers: list[Nest]) -> str | None:
    """Why `consumer` can't be computed from the accumulators of `reduction`, if it can't."""
    name, field = consumer.field.name, reduction.field
    if len(reduction.nests) != 1 or reduction.nests[0].initial is None or reduction.nests[0].final:
        return f"{field.name} must be an initial value and one update that accumulates at each point, not atomically"
    if len(consumer.field.stages) != 1 or readers != consumer.nests or field.is_output:
        return f"{name} must have no updates, and be all that uses {field.name}"
    stage = consumer.nests[0].stage
    (indices, *others) = {call.args for call in stage.calls if call.value[0] is field}
    at_root = consumer.site is None and reduction.site is None
    if at_root and not others and inverse_of_read(stage, indices, reduction.nests[0].stage) is not None:
        return None
    if others or len(indices) != len(stage.indices) or set(indices) != set(stage.indices):
        return f"{name} must read {field.name} only at its own Vars, in any order, or reshape it at the root"
    if field.region != tuple(consumer.field.region[stage.indices.index(index)] for index in indices):
        return f"{name} and {field.name} must cover the same region"
    return None


def _attach_epilogue(consumer: Nest, nest: Nest) -> None:
    stage, field = consumer.stage, nest.stage.field
    indices = next(call.args for call in stage.calls if call.op is Op.CALL and call.value[0] is field)
    totals = dict(zip(field.calls(indices), field.calls(nest.stage.indices)))
    rename = build.substitution((inverse_of_read(stage, indices, nest.stage) or {}) | totals)
    nest.final, nest.target = tuple(map(rename, stage.values)), stage.field
    nest.target_indices = tuple(map(rename, stage.indices))


def _fuse_epilogue(
    plan: Plan, placement: Placement, directive: Directive, readers: dict[Field, list[Nest]], hosts: set[Nest]
) -> None:
    reduction, own = plan.placement(directive.args[0], directive), placement.nests[0]
    problem = epilogue_problem(placement, reduction, readers[reduction.field])
    if problem is None and (
        reduction.site not in (None, reduction.field.fold) or reduction.followers or reduction.follows
    ):
        problem = f"{reduction.field.name} is computed wherever {placement.field.name} is, so it can't be placed itself"
    if problem and directive.name == "update":  # the schedule asked only for the loops of an inline reduction
        reduction.site = reduction.site or placement.site
        return
    if problem:
        raise schedule_error(
            directive, problem, own, [f"s[{reduction.field.name}].compute_at({placement.field.name}, ...)"]
        )
    nest = reduction.nests[0]
    _attach_epilogue(own, nest)
    placement.nests = [nest]
    if nest.tile and "pipeline" in reduction.said:
        placement.said["pipeline"] = reduction.said["pipeline"]
    for each in plan.placements.values() if own in hosts else ():
        if each.site == Site(own):
            each.site = None  # an inline reduction of the epilogue's, which has no loops left to host it
    del plan.placements[reduction.field]


def _fuse_enclosing_consumer(plan: Plan, placement: Placement, readers: dict[Field, list[Nest]]) -> None:
    """Matrix fragments can't be indexed, so a product computed for a workgroup's tile takes that as its epilogue."""
    site = placement.site
    if not isinstance(site, Site) or site.loop is None or site.nest.target not in plan.placements:
        return
    consumer = plan.placements[site.nest.target]
    guests = [each for each in plan.placements.values() if isinstance(each.site, Site) and each.site.nest is site.nest]
    alone = guests == [placement] and not consumer.followers and not consumer.follows and consumer.site is None
    if (
        alone
        and not site.nest.matrix
        and site.nest.role(site.loop) is not Role.SERIAL
        and not epilogue_problem(consumer, placement, readers[placement.field])
    ):
        site = placement.site = replace(site, loop=(site.nest.having(Role.BLOCK) or [site.loop])[-1])
        _attach_epilogue(site.nest, placement.nests[0])
        site.nest.replaced_from = site.loop
