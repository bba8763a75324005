"""Kernel assignment: each nest at the root becomes a kernel, and every other Function is a member of one.

Afterwards `plan.members` is filled in, and nothing outside a kernel reads one of its members.
"""

from __future__ import annotations

from collections.abc import Mapping

from .errors import schedule_error
from .loops import LoopNest
from .placements import LoopLevel, Placement, Plan


def assign_kernels(plan: Plan) -> None:
    owners = {nest: placement for placement in plan.placements.values() for nest in placement.nests}
    kernel_of: dict[LoopNest, LoopNest] = {}
    for placement in plan.placements.values():
        root = _outermost_nest(plan, placement, owners)
        if placement.fused_with and placement.compute_with:
            leader = owners[placement.fused_with.nest]
            if placement.compute and placement.compute_level != leader.compute_level:
                problem = f"{placement.function.name} and {leader.function.name} are computed at different places"
                raise schedule_error(placement.compute_with.directive, problem, None, ["the same compute_at for both"])
            placement.compute_level = leader.compute_level
        if root is not None and placement.compute_level is not None:
            plan.members.setdefault(root, []).append(placement)
        kernel_of |= {own: root or own for own in placement.nests}
    for root, members in plan.members.items():
        for member in members:
            if outside := [reader for reader in plan.readers[member.function] if kernel_of[reader] is not root]:
                name, user = member.function.name, outside[0].stage.name
                problem = f"{name} exists only in the kernel of {root.stage.name}, but {user} uses it too"
                choices = [f"compute {user} inside that kernel", f"s[{name}].compute_root()"]
                raise schedule_error(member.compute_directive or member.store_in, problem, root, choices)


def _outermost_nest(plan: Plan, placement: Placement, owners: Mapping[LoopNest, Placement]) -> LoopNest | None:
    """The nest at the root inside whose loops `placement` is computed, or None if it is at the root itself."""
    nest, visited = None, set()
    while (level := placement.fused_with or placement.compute_level) is not None:
        nest = level.nest if isinstance(level, LoopLevel) else plan.placements[next(iter(level.next_values))].nests[0]
        if nest not in owners or nest in visited:
            problem = f"{nest.stage.name} has no loops of its own around {placement.function.name}"
            raise schedule_error(placement.compute_directive, problem, None, ["a loop of a consumer", "compute_root()"])
        visited.add(nest)
        placement = owners[nest]
    return nest
