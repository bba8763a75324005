"""Default GPU mapping: gives blocks and threads to the stages at the root that the schedule left without.

    for y: for x: f[y, x] = ...    becomes    gpu_blocks block: gpu_threads thread (128): f[y, x] = ...

It then refuses the bindings that can't work: reduction steps that would race, threads outside blocks, and storage that
doesn't suit where a Func is computed.
"""

from __future__ import annotations

from ...ir.buffers import TEXEL_LANES, Space
from ..analysis.algorithm import ragged_axes
from ..analysis.recurrences import as_recurrence
from .errors import schedule_error
from .loops import THREAD_ROLES, UNROLLED_ROLES, Loop, LoopNest, Role
from .placements import LoopLevel, Placement, Plan
from .scatters import why_not_deterministic

DEFAULT_THREADS = 128


def map_to_gpu(plan: Plan) -> None:
    producer_loops: dict[LoopNest, set[Loop]] = {}  # the loops at which other Functions are computed or stored
    for placement in plan.placements.values():
        for level in (placement.compute_level, placement.store_level, placement.fused_with):
            if isinstance(level, LoopLevel) and level.loop is not None:
                producer_loops.setdefault(level.nest, set()).add(level.loop)
    threads = min(DEFAULT_THREADS, plan.target.max_invocations)
    for placement in plan.placements.values():
        _check_space(placement)
        is_kernel = placement.compute_level is None and placement.fused_with is None
        for nest in placement.nests:
            if is_kernel and not nest.having(Role.BLOCK, *THREAD_ROLES):
                _map_siblings(placement, nest, producer_loops.get(nest, set()), threads)
                _map_nest(placement, nest, producer_loops.get(nest, set()), threads)
            _check_parallel_steps(nest)
            _check_nesting(placement, nest)


def storage_order(placement: Placement, nest: LoopNest, loops: list[Loop]) -> list[Loop]:
    """These loops, ordered so that the last moves along contiguous memory."""

    def position(loop: Loop) -> int:
        moved = {axis.var for axis in nest.axes_of(loop)}
        touched = [p for p, d in enumerate(placement.order) if not moved.isdisjoint(nest.destination_indices[d].free)]
        return max(touched, default=-1)

    return loops if nest.scheduled else sorted(loops, key=position)


def _map_siblings(leader: Placement, nest: LoopNest, producer_loops: set[Loop], threads: int) -> None:
    """Siblings that share the loops of `nest` are mapped as it is about to be."""
    for sibling in leader.siblings:
        own = sibling.nests[0]
        if sibling.fused_with and sibling.fused_with.nest is nest and not own.having(Role.BLOCK, *THREAD_ROLES):
            matching = {mine for mine, theirs in zip(own.loops, nest.loops) if theirs in producer_loops}
            _map_nest(sibling, own, matching, threads)


def _map_nest(placement: Placement, nest: LoopNest, producer_loops: set[Loop], threads: int) -> None:
    ragged = ragged_axes(nest.stage)  # Only a serial loop can end early.
    parallel = [loop for loop in nest.having(Role.SERIAL) if not loop.reduction]
    free = storage_order(placement, nest, [loop for loop in parallel if ragged.isdisjoint(nest.axes_of(loop))])
    if not free:
        return
    nest.reorder(free)
    if placement.space is Space.TEXTURE and not nest.scheduled and nest.stage.is_pointwise and not producer_loops:
        free[-1], lanes = nest.split(free[-1], free[-1].name, "texel", TEXEL_LANES, "round")
        nest.move_innermost([lanes])
        nest.bind([lanes], Role.VECTORIZED)
    # Loops down to the first that has a producer become workgroups, so that the producer is shared as asked.
    cut = next((position + 1 for position, loop in enumerate(free) if loop in producer_loops), len(free))
    inner = [loop for loop in free[cut:] if loop not in producer_loops]
    if nest.tile or nest.matrix:
        nest.bind(free, Role.BLOCK)
    elif inner and producer_loops.isdisjoint(free[cut:]):
        nest.bind(free[:cut], Role.BLOCK)
    else:
        blocks, invocations = nest.split(nest.fuse(free[:cut]), "block", "thread", threads)
        nest.bind([blocks], Role.BLOCK)
        nest.bind([invocations], Role.THREAD)


def _check_space(placement: Placement) -> None:
    name, space = placement.function.name, placement.space
    if placement.compute_level is None and space in (Space.SHARED, Space.REGISTER):
        problem = f"{name} is computed at the root, and {space.value} storage doesn't outlive a kernel"
        raise schedule_error(
            placement.storage_directive, problem, None, ["compute_at(consumer, loop)", 'store_in("buffer")']
        )
    if placement.compute_level is not None and space is Space.TEXTURE:
        problem = f"a kernel can't read a texture that it writes, so {name} must be computed at the root"
        raise schedule_error(placement.storage_directive, problem, None, ["compute_root()", 'store_in("shared")'])
    if placement.compute_level is None and placement.prefetch and not placement.nests[-1].tile:
        problem = f"{name} is computed once, at the root"
        raise schedule_error(placement.prefetch.directive, problem, None, ["compute_at a serial loop"])


def _check_parallel_steps(nest: LoopNest) -> None:
    stage = nest.stage
    for loop in nest.having(Role.BLOCK, Role.MATRIX, *THREAD_ROLES):
        in_workgroup = nest.role(loop) is not Role.BLOCK
        if not loop.reduction or nest.atomic or (in_workgroup and stage.reducer and stage.accumulates):
            continue
        recurrence = as_recurrence(stage)
        is_scan = recurrence is not None and recurrence.scan_op is not None
        if is_scan and nest.role(loop) in THREAD_ROLES:
            continue
        choices = [f"leave {loop.name} serial", *([f"gpu_threads({loop.name})"] if is_scan else [])]
        if stage.reducer is not None:
            if stage.reducer.ops is not None:
                choices.append("atomic()")
            choices.append(f"rfactor({loop.name}, v), and bind v")
        if why_not_deterministic(stage) is None:
            choices.append("deterministic()")
        if any(index.is_opaque for index in stage.indices):
            choices.append("unique_indices(), if no two steps write the same point")
        why = "" if stage.reducer else ", and the update isn't an associative one that could be regrouped"
        clash = f"steps of {loop.name} may update the same point of {stage.function.name}"
        problem = f"{clash}, so in parallel they would race{why}"
        raise schedule_error(nest.origins.get(loop), problem, nest, choices)


def _check_nesting(placement: Placement, nest: LoopNest) -> None:
    blocks, threads = nest.having(Role.BLOCK), nest.having(*THREAD_ROLES)
    if nest.matrix and (others := nest.having(Role.TILE, *THREAD_ROLES)):
        problem = f"gpu_matrix takes all of a workgroup's threads, so {others[0].name} can't be bound as well"
        raise schedule_error(nest.origins.get(nest.matrix[0]), problem, nest, [f"leave {others[0].name} serial"])
    if blocks and placement.compute_level is not None:
        consumer = (
            placement.compute_level.nest.stage.name if isinstance(placement.compute_level, LoopLevel) else "its fold"
        )
        raise schedule_error(
            nest.origins.get(blocks[0]),
            f"{nest.stage.name} is computed inside the workgroups of {consumer}, so it can't have its own block loops",
            nest,
            [f"gpu_threads({blocks[-1].name})", f"s[{placement.function.name}].compute_root()"],
        )
    if placement.compute_level is not None or not threads:
        return
    outside = nest.loops[: nest.loops.index(threads[0])]
    unbound = [loop for loop in outside if not loop.reduction and nest.role(loop) not in UNROLLED_ROLES]
    if (blocks and blocks[-1] not in outside) or (unbound and not blocks):
        inside = f"the block loop {blocks[-1].name}" if blocks else "any block loop"
        order = ", ".join(loop.name for loop in (*blocks, *threads))
        fix = f"reorder({order})" if blocks else f"gpu_blocks({', '.join(loop.name for loop in unbound)})"
        problem = f"the thread loop {threads[0].name} is outside {inside}; threads belong inside blocks"
        raise schedule_error(nest.origins.get(threads[0]), problem, nest, [fix])
