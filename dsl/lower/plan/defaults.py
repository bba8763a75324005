"""Gives GPU loops and storage to the stages that a schedule leaves without, and refuses bindings that would race."""

from __future__ import annotations

from pumice.runtime.target import Target

from ...ir.statements import Space
from .errors import schedule_error
from .loops import THREAD_ROLES, UNROLLED_ROLES, Loop, Nest, Role
from .model import Placement, Plan, Site

DEFAULT_THREADS = 128
TEXEL_LANES = 4


def complete(plan: Plan, target: Target) -> None:
    hosted: dict[Nest, set[Loop]] = {}
    for placement in plan.placements.values():
        for site in (placement.site, placement.store_site, placement.follows):
            if isinstance(site, Site) and site.loop is not None:
                hosted.setdefault(site.nest, set()).add(site.loop)
    threads = min(DEFAULT_THREADS, target.max_invocations)
    for placement in plan.placements.values():
        _check_space(placement)
        for nest in placement.nests:
            if placement.site is None and placement.follows is None and not nest.having(Role.BLOCK, *THREAD_ROLES):
                _map_followers(placement, nest, hosted.get(nest, set()), threads)
                _map_to_gpu(placement, nest, hosted.get(nest, set()), threads)
            _check_parallel_steps(nest)
            _check_nesting(placement, nest)


def storage_order(placement: Placement, nest: Nest, loops: list[Loop]) -> list[Loop]:
    """These loops, ordered so that the last moves along contiguous memory."""

    def position(loop: Loop) -> int:
        moved = {axis.var for axis in nest.axes_of(loop)}
        touched = [p for p, d in enumerate(placement.order) if not moved.isdisjoint(nest.target_indices[d].free)]
        return max(touched, default=-1)

    return loops if nest.scheduled else sorted(loops, key=position)


def _map_followers(leader: Placement, nest: Nest, hosted: set[Loop], threads: int) -> None:
    """Siblings that share the loops of `nest` are mapped as it is about to be."""
    for follower in leader.followers:
        own = follower.nests[0]
        if follower.follows and follower.follows.nest is nest and not own.having(Role.BLOCK, *THREAD_ROLES):
            _map_to_gpu(
                follower, own, {mine for mine, theirs in zip(own.loops, nest.loops) if theirs in hosted}, threads
            )


def _map_to_gpu(placement: Placement, nest: Nest, hosted: set[Loop], threads: int) -> None:
    free = storage_order(placement, nest, [loop for loop in nest.having(Role.SERIAL) if not loop.reduction])
    if not free:
        return
    nest.reorder(free)
    if placement.space is Space.TEXTURE and not nest.scheduled and nest.stage.is_pointwise and not hosted:
        free[-1], lanes = nest.split(free[-1], free[-1].name, "texel", TEXEL_LANES, "round")
        nest.loops.append(nest.loops.pop(nest.loops.index(lanes)))
        nest.roles[lanes] = Role.VECTORIZED
    # Loops down to the first that hosts a producer become workgroups, so that the producer is shared as asked.
    cut = next((position + 1 for position, loop in enumerate(free) if loop in hosted), len(free))
    inner = [loop for loop in free[cut:] if loop not in hosted]
    if nest.tile or nest.matrix:
        nest.roles.update(dict.fromkeys(free, Role.BLOCK))
    elif inner and hosted.isdisjoint(free[cut:]):
        nest.roles.update(dict.fromkeys(free[:cut], Role.BLOCK))
    else:
        blocks, invocations = nest.split(nest.fuse(free[:cut]), "block", "thread", threads)
        nest.roles.update({blocks: Role.BLOCK, invocations: Role.THREAD})


def _check_space(placement: Placement) -> None:
    name, space = placement.field.name, placement.space
    if placement.site is None and space in (Space.SHARED, Space.REGISTER):
        problem = f"{name} is computed at the root, and {space.value} storage doesn't outlive a kernel"
        raise schedule_error(placement.blame, problem, None, ["compute_at(consumer, loop)", 'store_in("buffer")'])
    if placement.site is not None and space is Space.TEXTURE:
        problem = f"a kernel can't read a texture that it writes, so {name} must be computed at the root"
        raise schedule_error(placement.blame, problem, None, ["compute_root()", 'store_in("shared")'])
    if placement.site is None and (directive := placement.said.get("pipeline")) and not placement.nests[-1].tile:
        raise schedule_error(directive, f"{name} is computed once, at the root", None, ["compute_at a serial loop"])


def _check_parallel_steps(nest: Nest) -> None:
    stage = nest.stage
    for loop in nest.having(Role.BLOCK, Role.MATRIX, *THREAD_ROLES):
        in_workgroup = nest.role(loop) is not Role.BLOCK
        if not loop.reduction or nest.atomic or (in_workgroup and stage.reducer and stage.accumulates):
            continue
        choices = [f"leave {loop.name} serial"]
        if stage.reducer is not None:
            choices += ["atomic()"] * (stage.reducer.ops is not None) + [f"rfactor({loop.name}, v), and bind v"]
        why = "" if stage.reducer else ", and the update isn't an associative one that could be regrouped"
        problem = (
            f"steps of {loop.name} may update the same point of {stage.field.name}, so in parallel they would race{why}"
        )
        raise schedule_error(nest.origins.get(loop), problem, nest, choices)


def _check_nesting(placement: Placement, nest: Nest) -> None:
    blocks, threads = nest.having(Role.BLOCK), nest.having(*THREAD_ROLES)
    if nest.matrix and (others := nest.having(Role.TILE, *THREAD_ROLES)):
        problem = f"gpu_matrix takes all of a workgroup's threads, so {others[0].name} can't be bound as well"
        raise schedule_error(nest.origins.get(nest.matrix[0]), problem, nest, [f"leave {others[0].name} serial"])
    if blocks and placement.site is not None:
        host = placement.site.nest.stage.name if isinstance(placement.site, Site) else "its fold"
        raise schedule_error(
            nest.origins.get(blocks[0]),
            f"{nest.stage.name} is computed inside the workgroups of {host}, so it can't have block loops of its own",
            nest,
            [f"gpu_threads({blocks[-1].name})", f"s[{placement.field.name}].compute_root()"],
        )
    if placement.site is not None or not threads:
        return
    outside = nest.loops[: nest.loops.index(threads[0])]
    unbound = [loop for loop in outside if not loop.reduction and nest.role(loop) not in UNROLLED_ROLES]
    if (blocks and blocks[-1] not in outside) or (unbound and not blocks):
        inside = f"the block loop {blocks[-1].name}" if blocks else "any block loop"
        order = ", ".join(loop.name for loop in (*blocks, *threads))
        fix = f"reorder({order})" if blocks else f"gpu_blocks({', '.join(loop.name for loop in unbound)})"
        problem = f"the thread loop {threads[0].name} is outside {inside}; threads belong inside blocks"
        raise schedule_error(nest.origins.get(threads[0]), problem, nest, [fix])
