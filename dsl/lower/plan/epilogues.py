"""Epilogue fusion: a reduction's initial value, and the consumer of its total, move into the reduction's own nest.

    c[i, j] = 0                             for i, j:
    c[i, j] += a[i, k] * b[k, j]     ->         acc = 0
    out[i, j] = relu(c[i, j])                   for k: acc += a[i, k] * b[k, j]
                                                out[i, j] = relu(acc)

The total then stays in a register from start to end. The initial value is fused whenever that is legal, and the
consumer when the schedule asks with `epilogue_of`.
"""

from __future__ import annotations

from ...ir import build
from ...ir.node import Node
from ..analysis.algorithm import Function
from .errors import schedule_error
from .inverse_reads import inverse_of_read
from .loops import LoopNest, Role
from .placements import EpilogueRequest, LoopLevel, Placement, Plan


def fuse_epilogues(plan: Plan) -> None:
    placements, readers = list(plan.placements.values()), plan.find_readers()
    levels = [level for each in placements for level in (each.compute_level, each.store_level, each.fused_with)]
    with_producers_inside = {level.nest for level in levels if isinstance(level, LoopLevel)}
    for placement in placements:
        _fuse_initial_values(placement, with_producers_inside)
    for placement in placements:
        if placement.epilogue_of:
            _fuse_epilogue(plan, placement, placement.epilogue_of, readers, with_producers_inside)
        elif placement.nests and placement.nests[-1].tile:
            _fuse_enclosing_consumer(plan, placement, readers)


def _fuse_initial_values(placement: Placement, with_producers_inside: set[LoopNest]) -> None:
    nests = placement.nests
    if placement.function.updated_input:  # The caller's array already has them.
        del nests[0]
    elif len(nests) > 1 and nests[0] not in with_producers_inside and not placement.function.is_state:
        first, update = nests[:2]
        has_several_writers = update.atomic or any(loop.reduction for loop in update.having(Role.BLOCK))
        if update.stage.is_pointwise and update.stage.accumulates and not has_several_writers:
            rename = build.substitution(dict(zip(first.stage.indices, update.stage.indices)))
            update.initial = tuple(map(rename, first.stage.values))
            del nests[0]


def _obstacle(consumer: Placement, reduction: Placement, readers: list[LoopNest]) -> str | None:
    """Why `consumer` can't be computed from the accumulators of `reduction`, if it can't."""
    name, total = consumer.function.name, reduction.function
    if len(reduction.nests) != 1 or reduction.nests[0].initial is None or reduction.nests[0].epilogue:
        return f"{total.name} must be an initial value and one update that accumulates at each point, not atomically"
    if len(consumer.function.stages) != 1 or readers != consumer.nests or total.is_output:
        return f"{name} must have no updates, and be all that uses {total.name}"
    stage = consumer.nests[0].stage
    (indices, *others) = {call.args for call in stage.calls if call.callee is total}
    at_root = consumer.compute_level is None and reduction.compute_level is None
    if at_root and not others and inverse_of_read(stage, indices, reduction.nests[0].stage) is not None:
        return None
    if others or len(indices) != len(stage.indices) or set(indices) != set(stage.indices):
        return f"{name} must read {total.name} only at its own Vars, in any order, or reshape it at the root"
    if total.region != tuple(consumer.function.region[stage.indices.index(index)] for index in indices):
        return f"{name} and {total.name} must cover the same region"
    return None


def _attach_epilogue(consumer: LoopNest, nest: LoopNest) -> None:
    """Rewrites the consumer's definition in terms of the reduction's variables."""
    stage, total = consumer.stage, nest.stage.function
    indices = next(call.args for call in stage.calls if call.callee is total)
    totals: dict[Node, Node] = dict(zip(total.calls(indices), total.calls(nest.stage.indices)))
    rename = build.substitution((inverse_of_read(stage, indices, nest.stage) or {}) | totals)
    nest.epilogue, nest.destination = tuple(map(rename, stage.values)), stage.function
    nest.destination_indices = tuple(map(rename, stage.indices))


def _fuse_epilogue(
    plan: Plan,
    consumer: Placement,
    asked: EpilogueRequest,
    readers: dict[Function, list[LoopNest]],
    with_producers_inside: set[LoopNest],
) -> None:
    """The consumer takes over the reduction's nest, and the reduction leaves the plan."""
    reduction, own = plan.placement(asked.reduction, asked.directive), consumer.nests[0]
    total, name = reduction.function, consumer.function.name
    problem = _obstacle(consumer, reduction, readers[total])
    is_placed = reduction.compute_level not in (None, total.fold) or reduction.siblings or reduction.fused_with
    if problem is None and is_placed:
        problem = f"{total.name} is computed wherever {name} is, so it can't be placed itself"
    if problem and asked.is_implied:
        reduction.compute_level = reduction.compute_level or consumer.compute_level
        return
    if problem:
        raise schedule_error(asked.directive, problem, own, [f"s[{total.name}].compute_at({name}, ...)"])
    nest = reduction.nests[0]
    _attach_epilogue(own, nest)
    consumer.nests = [nest]
    if nest.tile and reduction.prefetch:
        consumer.prefetch = reduction.prefetch
    for each in plan.placements.values() if own in with_producers_inside else ():
        if each.compute_level == LoopLevel(own):
            each.compute_level = None  # It is an inline reduction of the epilogue, whose own loops are gone.
    del plan.placements[total]


def _fuse_enclosing_consumer(plan: Plan, product: Placement, readers: dict[Function, list[LoopNest]]) -> None:
    """Matrix fragments can't be indexed, so a product computed for a workgroup's tile takes that as its epilogue."""
    level = product.compute_level
    if not isinstance(level, LoopLevel) or level.loop is None or level.nest.destination not in plan.placements:
        return
    nest, consumer = level.nest, plan.placements[level.nest.destination]
    inside = [
        each
        for each in plan.placements.values()
        if isinstance(each.compute_level, LoopLevel) and each.compute_level.nest is nest
    ]
    is_alone = inside == [product] and not (consumer.siblings or consumer.fused_with or consumer.compute_level)
    is_bound = not nest.matrix and nest.role(level.loop) is not Role.SERIAL
    if is_alone and is_bound and not _obstacle(consumer, product, readers[product.function]):
        nest.epilogue_inside = (nest.having(Role.BLOCK) or [level.loop])[-1]
        product.compute_level = LoopLevel(nest, nest.epilogue_inside)
        _attach_epilogue(nest, product.nests[0])
