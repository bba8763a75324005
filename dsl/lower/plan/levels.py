"""Resolves loop levels: finds the loop at which each Function is computed and stored.

Directives name loops by strings. Afterwards each placement has a `compute_level`, and perhaps a `store_level` or a
`fused_with`, that points at the loop itself. An inline reduction that the schedule doesn't mention is computed in the
innermost loop of its one consumer, and anything else without a level is computed at the root.
"""

from __future__ import annotations

from ...frontend.func import Func
from ..analysis.algorithm import FoldLoop, Function
from .errors import schedule_error
from .loops import LoopNest
from .placements import LoopLevel, NamedLoop, Placement, Plan


def resolve_levels(plan: Plan) -> None:
    for placement in plan.placements.values():
        _inherit_loops(plan, placement)
    readers = plan.find_readers()
    for placement in plan.placements.values():
        _resolve(plan, placement, readers[placement.function])
    _place_folds(plan)


def _inherit_loops(plan: Plan, placement: Placement) -> None:
    """A pointwise update whose Vars the schedule leaves alone takes the loops of the stage before it.

    So does an unscheduled sibling take those of its leader.
    """
    if (asked := placement.compute_with) and placement.nests[0].may_inherit():
        leader = plan.placement(asked.source, asked.directive).nests
        if leader and len(leader[0].stage.indices) == len(placement.order):
            placement.nests[0].inherit(leader[0])
    for model, nest in zip(placement.nests, placement.nests[1:]):
        if model.scheduled and nest.may_inherit() and nest.stage.is_pointwise and model.stage.is_pointwise:
            nest.inherit(model)


def _resolve(plan: Plan, placement: Placement, readers: list[LoopNest]) -> None:
    function, compute = placement.function, placement.compute
    if placement.compute_at:
        placement.compute_level = _find_level(plan, placement.compute_at, function)
    elif _is_computed_at_its_use(plan, placement, readers):
        placement.compute_level = LoopLevel(readers[0])
    elif compute and compute.level == "inline" and not function.fold:
        raise schedule_error(
            compute.directive,
            f"{function.name} has updates and is read by {len(readers)} stages, so there is no one place to inline it",
            None,
            ["compute_root()", "compute_at a loop around all its uses"],
        )
    if asked := placement.store_at:
        level = _find_level(plan, asked, function)
        if not isinstance(level, LoopLevel) or placement.compute_level is None:
            problem = f"{function.name} must also be computed at this loop or one inside it"
            raise schedule_error(asked.directive, problem, None, ["compute_at"])
        placement.store_level = level
    if placement.folded and (placement.store_level is None or function.is_state):
        problem = "only a Func that is stored outside the loop where it is computed has old points to overwrite"
        raise schedule_error(placement.fold_storage, problem, None, ["store_at a loop outside its compute_at"])
    if asked := placement.compute_with:
        level, leader = _find_level(plan, asked, function), plan.placement(asked.source, asked.directive)
        if not isinstance(level, LoopLevel) or leader is placement or leader.compute_with or function.is_state:
            problem = "the sibling must be another Func, with loops of its own"
            raise schedule_error(asked.directive, problem, None, ["compute_at"])
        if leader.function.is_state or leader.function.fold is not function.fold:
            problem = "the two must be in the body of the same fold, or outside any"
            raise schedule_error(asked.directive, problem, None, ["compute_root()", "compute_at"])
        placement.fused_with = level
        leader.siblings.append(placement)


def _is_computed_at_its_use(plan: Plan, placement: Placement, readers: list[LoopNest]) -> bool:
    function = placement.function
    is_carried = function.fold and (function.is_state or function in function.fold.next_values.values())
    if len(readers) != 1 or readers[0].tile or is_carried:
        return False
    if placement.compute is not None:
        return placement.compute.level == "inline"
    reader = plan.placements.get(readers[0].stage.function)
    if reader and (asked := reader.epilogue_of) and asked.reduction is function.source and not asked.is_implied:
        return False  # Its reader is to be computed from its accumulators instead.
    parent = function.source.parent if isinstance(function.source, Func) else None
    untouched = not placement.is_placed and not any(nest.scheduled or nest.atomic for nest in placement.nests)
    return untouched and parent is not None and readers[0].stage.function is plan.functions.get(parent)


def _find_level(plan: Plan, asked: NamedLoop, producer: Function) -> LoopLevel | FoldLoop:
    """If several of the consumer's stages have a loop of that name, the first update that reads `producer` wins."""
    directive, consumer = asked.directive, plan.functions.get(asked.source)
    if consumer is not None and consumer.fold and consumer.is_state and consumer.fold.axis.name == asked.name:
        return consumer.fold
    if consumer is None or consumer not in plan.placements or not consumer.stages or consumer is producer:
        stored = [each.name for each, placement in plan.placements.items() if placement.nests and each is not producer]
        is_known = consumer and consumer is not producer
        problem = "is inlined or unused, so it has no loops" if is_known else "is no consumer's name"
        choices = [f"a loop of {name}" for name in stored[-20:]]
        raise schedule_error(directive, f"{asked.source.name} {problem}", None, choices)
    nests = plan.placements[consumer].nests
    if epilogue := plan.placements[consumer].epilogue_of:
        nests = [*plan.placement(epilogue.reduction, epilogue.directive).nests, *nests]
    searched = nests[1:] + nests[:1] if asked.definition is None else nests[asked.definition : asked.definition + 1]
    if asked.name is None:
        levels = [LoopLevel(nest) for nest in searched if not nest.loops]
    else:
        levels = [LoopLevel(nest, loop) for nest in searched if (loop := nest.named(asked.name))]
    if not levels:
        choices = [f"{directive.name}({consumer.name}, {loop.name})" for nest in nests for loop in nest.loops]
        problem = "has loops, so name the last one to share" if asked.name is None else f"has no loop {asked.name}"
        raise schedule_error(directive, f"{consumer.name} {problem}", (searched or nests)[0], choices)
    return next((level for level in levels if producer in level.nest.producers()), levels[0])


def _place_folds(plan: Plan) -> None:
    """A fold's states are computed at one place, and its body inside its loop.

    If the states are at the root, the host runs that loop, so each Func of the body is at the root too.
    """
    for function, placement in plan.placements.items():
        if function.fold is None:
            continue
        if not function.is_state:
            placement.compute_level = placement.compute_level or function.fold
            continue
        placed = [plan.placements[state] for state in function.fold.next_values if plan.placements[state].compute]
        levels = [state.compute_level or function.fold.parent for state in placed]
        for state, level in zip(placed, levels):
            if level is function.fold or level != levels[0]:
                problem = "the states of a fold are computed at one place, outside its loop"
                raise schedule_error(state.compute_directive, problem, None, ["place one state; the others follow it"])
        placement.compute_level = levels[0] if levels else function.fold.parent
    for placement in plan.placements.values():
        fold = placement.compute_level
        if isinstance(fold, FoldLoop) and plan.placements[next(iter(fold.next_values))].compute_level is None:
            placement.compute_level = None
