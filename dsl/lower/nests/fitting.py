"""Chooses a kernel's workgroup, and reshapes the loops of each of its stages to suit that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod

from pumice.runtime.target import Target

from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.node import Node, Op
from ...ir.statements import Space
from ..analysis.fields import Axis
from ..plan.defaults import DEFAULT_THREADS, storage_order
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, Loop, Nest, Role
from ..plan.model import Placement
from .teams import Team, Workgroup, add_idle_lanes, spread, workgroup_for
from .tile_layout import TileLayout, spread_as_tile
from .tile_shapes import TileShape, shape_tile

_LANES_WITHOUT_SUBGROUPS = 32


class Fitter:
    """For the kernel of `nest`, one of the root's, with `members` computed inside it."""

    def __init__(
        self, root: Placement, nest: Nest, members: Sequence[Placement], assume: Callable[[Node], Node], target: Target
    ) -> None:
        self._assume, self._target = assume, target
        nests = [nest, *[each for member in (*members, *root.followers) for each in member.nests]]
        self._first_tile = next((each for each in nests if each.tile), None)
        self._shares_registers = any(each.matrix for each in nests) or any(
            member.space is Space.REGISTER and member.nests[0].tile for member in members
        )
        self.workgroup = self._choose_workgroup(root, nest, nests, bool(members))

    def _whole_extents(self, nest: Nest) -> dict[Loop, Node]:
        return nest.extents({axis: self._assume(axis.span.extent) for axis in nest.stage.axes})

    def _choose_workgroup(self, root: Placement, nest: Nest, nests: list[Nest], has_members: bool) -> Workgroup:
        """The outermost stage's thread loops set the size. If it has none, the first stage inside that asks does."""
        uses_subgroups = any(
            each.tile
            or any(loop.reduction or each.role(loop) is not Role.THREAD for loop in each.having(*THREAD_ROLES))
            for each in nests
        )
        tiled = self._first_tile
        if tiled is not None and (tiled is nest or not nest.having(*THREAD_ROLES) or nest.replaced_from):
            extents = self._whole_extents(tiled)
            sizes = [shape_tile(tiled.copy(), extents, self._target, None, True, self._shares_registers).layout.threads]
        elif nest.having(*THREAD_ROLES):
            sizes = self._root_thread_extents(root, nest)
        else:
            wishes = [
                ix.product(map(self._whole_extents(each).__getitem__, each.having(*THREAD_ROLES))) for each in nests
            ]
            most = min(2 * DEFAULT_THREADS, self._target.max_invocations)
            asked = max([wish.value if wish.op is Op.CONST else most for wish in wishes])
            sizes = [min(asked if asked > 1 or not has_members else DEFAULT_THREADS, most)]
        return workgroup_for(sizes, uses_subgroups, self._target)

    def _root_thread_extents(self, root: Placement, origin: Nest) -> list[int]:
        nest = origin.copy()
        add_idle_lanes(nest, self._target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
        extents, loops = self._whole_extents(nest), nest.hardware_order(*THREAD_ROLES)
        for follower in root.followers:
            for mine, theirs in paired_loops(nest, follower, follower.nests[0]):
                extents[mine] = ix.maximum(extents[mine], self._whole_extents(follower.nests[0])[theirs])
        for loop in loops:
            if extents[loop].op is not Op.CONST:
                problem = f"{loop.name} sets the workgroup's size, but its extent {extents[loop]} is not a constant"
                raise schedule_error(
                    nest.origins.get(loop), problem, nest, [f"split {loop.name}, and bind the inner part"]
                )
        sizes = [max(extents[loop].value, 1) for loop in loops]
        if prod(sizes) > (limit := min(self._target.max_invocations, self._target.max_workgroup_size[0])):
            problem = (
                f"{nest.stage.name} needs a workgroup of {' × '.join(map(str, sizes))} = {prod(sizes)} invocations, "
                f"but the limit on {self._target.name} is {limit}"
            )
            raise schedule_error(
                nest.origins.get(loops[0]), problem, nest, ["a smaller tile", "more work for each thread"]
            )
        return sizes

    def fit(
        self, placement: Placement, origin: Nest, spans: Mapping[Axis, Interval], team: Team, in_registers: bool,
        flatten: bool = False,
    ) -> tuple[Nest, TileShape | None]:  # fmt: skip
        """A copy of the nest whose loops suit the team that runs it. With `flatten`, its thread loops become one."""
        nest = origin.copy()
        nest.loops.sort(key=lambda loop: nest.role(loop) is not Role.BLOCK)  # blocks never wait for each other
        lengths = {axis: span.extent for axis, span in spans.items()}
        if nest.tile is not None:
            model = self._common_layout(nest, team) if self._shares_registers else None
            return nest, self._shaped(nest, nest.extents(lengths), team, model)
        if nest.matrix:
            spread_as_tile(nest, nest.extents(lengths), self._common_layout(nest, team))
            return nest, None
        add_idle_lanes(nest, self._target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
        if team.size > 1 and not nest.having(*THREAD_ROLES) and not in_registers:
            free = storage_order(placement, nest, [loop for loop in nest.having(Role.SERIAL) if not loop.reduction])
            nest.reorder(free)
            nest.roles.update(dict.fromkeys(free, Role.THREAD))
        if not nest.replaced_from:
            spread(nest, nest.extents(lengths), team.size, flatten)
        return nest, None

    def _shaped(self, nest: Nest, extents: Mapping[Loop, Node], team: Team, model: TileLayout | None) -> TileShape:
        pinned = bool(self.workgroup.subgroup_size) and team is self.workgroup.team
        return shape_tile(nest, extents, self._target, team.size, pinned, self._shares_registers, model)

    def _common_layout(self, user: Nest, team: Team) -> TileLayout:
        """Stages that pass values in registers all take the layout of the kernel's first tile."""
        if self._first_tile is None:
            problem = "no stage of this kernel is tensorized, so there is no tile to take the layout of"
            raise schedule_error(user.origins.get(user.matrix[0]), problem, user, ["gpu_threads"])
        return self._shaped(self._first_tile.copy(), self._whole_extents(self._first_tile), team, None).layout


def paired_loops(leader: Nest, follower: Placement, nest: Nest) -> list[tuple[Loop, Loop]]:
    """The loops that compute_with makes one: each of the leader's with that of the follower's `nest`."""
    assert follower.follows is not None and follower.follows.loop is not None
    count = leader.loops.index(leader.successor(follower.follows.loop)) + 1
    count = max([count, *[leader.loops.index(loop) + 1 for loop in leader.having(Role.BLOCK)]])
    pairs = list(zip(leader.loops[:count], nest.loops))
    alike = all(leader.role(a) is nest.role(b) and not a.reduction and not b.reduction for a, b in pairs)
    unshared = [each.role(loop) for each in (leader, nest) for loop in each.loops[count:]]
    partly = any(leader.role(a) in THREAD_ROLES for a, _ in pairs) and not set(THREAD_ROLES).isdisjoint(unshared)
    if (
        len(pairs) < count
        or not alike
        or partly
        or Role.BLOCK in unshared
        or len(follower.nests) > 1
        or leader.tile
        or nest.tile
    ):
        problem = (
            f"down to that loop, {nest.stage.name} needs one stage whose loops are pure and match these in number "
            f"and binding, with all thread loops or none:\n{leader.describe()}"
        )
        choices = [f"the same splits and bindings on both; an unscheduled {nest.stage.name} copies them"]
        raise schedule_error(follower.said["compute_with"], problem, nest, choices)
    return pairs
