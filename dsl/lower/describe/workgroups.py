"""Chooses a kernel's workgroup, and reshapes the loops of each of its stages to suit that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod

from pumice.runtime.target import Target

from ...ir import index as ix
from ...ir.bounds import Interval
from ...ir.buffers import Space
from ...ir.expressions import IntConst
from ...ir.node import Node, Op
from ..analysis.algorithm import Axis
from ..plan.errors import schedule_error
from ..plan.gpu_mapping import DEFAULT_THREADS, storage_order
from ..plan.loops import THREAD_ROLES, Loop, LoopNest, Role
from ..plan.placements import Placement
from .thread_groups import ThreadGroup, add_idle_lanes, fit_thread_loops, workgroup_for
from .tile_layout import TileLayout, lay_out_as_tile
from .tile_shapes import TileShape, shape_tile

# The width that gpu_subgroups takes a subgroup to have, on a target whose own is unknown.
_LANES_WITHOUT_SUBGROUPS = 32


class WorkgroupFitter:
    """Serves the kernel of `nest`, which is one of the root's, with `members` computed inside it."""

    def __init__(
        self, root: Placement, nest: LoopNest, members: Sequence[Placement], assume: Callable[[Node], Node],
        target: Target,
    ) -> None:  # fmt: skip
        self._assume, self._target = assume, target
        nests = [nest, *[each for member in (*members, *root.siblings) for each in member.nests]]
        self._first_tile = next((each for each in nests if each.tile), None)
        self._shares_registers = any(each.matrix for each in nests) or any(
            member.space is Space.REGISTER and member.nests[0].tile for member in members
        )
        extents = self._thread_extents(root, nest, nests, bool(members))
        self.workgroup = workgroup_for(extents, any(map(wants_subgroups, nests)), target)

    def _whole_extents(self, nest: LoopNest) -> dict[Loop, Node]:
        return nest.extents({axis: self._assume(axis.span.extent) for axis in nest.stage.axes})

    def _thread_extents(self, root: Placement, nest: LoopNest, nests: list[LoopNest], has_members: bool) -> list[int]:
        """The outermost stage's thread loops set the workgroup. If it has none, the stages inside it do."""
        tiled = self._first_tile
        if tiled is not None and (tiled is nest or not nest.having(*THREAD_ROLES) or nest.epilogue_inside):
            extents = self._whole_extents(tiled)
            return [shape_tile(tiled.copy(), extents, self._target, None, True, self._shares_registers).layout.threads]
        if nest.having(*THREAD_ROLES):
            return self._root_thread_extents(root, nest)
        most, asked = min(2 * DEFAULT_THREADS, self._target.max_invocations), 0
        for each in nests:
            extents = self._whole_extents(each)
            wish = ix.product(extents[loop] for loop in each.having(*THREAD_ROLES))
            asked = max(asked, wish.value if isinstance(wish, IntConst) else most)
        return [min(asked if asked > 1 or not has_members else DEFAULT_THREADS, most)]

    def _root_thread_extents(self, root: Placement, planned: LoopNest) -> list[int]:
        nest = planned.copy()
        add_idle_lanes(nest, self._target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
        extents, loops = self._whole_extents(nest), nest.hardware_order(*THREAD_ROLES)
        for sibling in root.siblings:
            for mine, theirs in paired_loops(nest, sibling, sibling.nests[0]):
                extents[mine] = ix.maximum(extents[mine], self._whole_extents(sibling.nests[0])[theirs])
        for loop in loops:
            if extents[loop].op is not Op.CONST:
                problem = f"{loop.name} sets the workgroup's size, but its extent {extents[loop]} is not a constant"
                choices = [f"split {loop.name}, and bind the inner part"]
                raise schedule_error(nest.origins.get(loop), problem, nest, choices)
        sizes = [max(int(extents[loop]), 1) for loop in loops]
        if prod(sizes) > (limit := min(self._target.max_invocations, self._target.max_workgroup_size[0])):
            problem = (
                f"{nest.stage.name} needs a workgroup of {' × '.join(map(str, sizes))} = {prod(sizes)} invocations, "
                f"but the limit on {self._target.name} is {limit}"
            )
            choices = ["a smaller tile", "more work for each thread"]
            raise schedule_error(nest.origins.get(loops[0]), problem, nest, choices)
        return sizes

    def fit(
        self, placement: Placement, planned: LoopNest, spans: Mapping[Axis, Interval], group: ThreadGroup,
        in_registers: bool, fuse_threads: bool = False,
    ) -> tuple[LoopNest, TileShape | None]:  # fmt: skip
        """A final copy of the nest whose loops suit the group that runs it, and its tile's shape if it has one."""
        nest, tile = planned.copy(), None
        # Workgroups never wait for each other, so block loops can always go outermost.
        nest.move_innermost([loop for loop in nest.loops if nest.role(loop) is not Role.BLOCK])
        lengths = {axis: span.extent for axis, span in spans.items()}
        if nest.tile is not None:
            model = self._common_layout(nest, group) if self._shares_registers else None
            tile = self._shaped(nest, nest.extents(lengths), group, model)
        elif nest.matrix:
            lay_out_as_tile(nest, nest.extents(lengths), self._common_layout(nest, group))
        else:
            add_idle_lanes(nest, self._target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
            if group.size > 1 and not nest.having(*THREAD_ROLES) and not in_registers:
                # Storage that a group shares is filled by all its threads together, even if the schedule doesn't ask.
                free = storage_order(placement, nest, [loop for loop in nest.having(Role.SERIAL) if not loop.reduction])
                nest.reorder(free)
                nest.bind(free, Role.THREAD)
            if not nest.epilogue_inside:
                fit_thread_loops(nest, nest.extents(lengths), group.size, fuse_threads)
        return nest.frozen(), tile

    def _shaped(
        self, nest: LoopNest, extents: Mapping[Loop, Node], group: ThreadGroup, model: TileLayout | None
    ) -> TileShape:
        has_subgroups = bool(self.workgroup.subgroup_size) and group is self.workgroup.group
        return shape_tile(nest, extents, self._target, group.size, has_subgroups, self._shares_registers, model)

    def _common_layout(self, user: LoopNest, group: ThreadGroup) -> TileLayout:
        """Stages that pass values in registers all take the layout of the kernel's first tile."""
        if self._first_tile is None:
            problem = "no stage of this kernel is tensorized, so there is no tile to take the layout of"
            raise schedule_error(user.origins.get(user.matrix[0]), problem, user, ["gpu_threads"])
        return self._shaped(self._first_tile.copy(), self._whole_extents(self._first_tile), group, None).layout


def wants_subgroups(nest: LoopNest) -> bool:
    """Whether it is a tile, reduces across threads, or names subgroups or lanes itself."""
    threads = nest.having(*THREAD_ROLES)
    return bool(nest.tile) or any(loop.reduction or nest.role(loop) is not Role.THREAD for loop in threads)


def paired_loops(leader: LoopNest, sibling: Placement, nest: LoopNest) -> list[tuple[Loop, Loop]]:
    """The loops that compute_with makes one: each of the leader's with that of the sibling's `nest`."""
    assert sibling.compute_with and sibling.fused_with
    last = sibling.fused_with.loop
    count = 0 if last is None else leader.loops.index(leader.successor(last)) + 1
    count = max([count, *[leader.loops.index(loop) + 1 for loop in leader.having(Role.BLOCK)]])
    pairs = list(zip(leader.loops[:count], nest.loops))
    alike = all(leader.role(a) is nest.role(b) and not a.reduction and not b.reduction for a, b in pairs)
    unshared = {each.role(loop) for each in (leader, nest) for loop in each.loops[count:]}
    splits_threads = any(leader.role(a) in THREAD_ROLES for a, _ in pairs) and not unshared.isdisjoint(THREAD_ROLES)
    is_plain = len(sibling.nests) == 1 and not leader.tile and not nest.tile
    if len(pairs) < count or not alike or splits_threads or Role.BLOCK in unshared or not is_plain:
        problem = (
            f"down to that loop, {nest.stage.name} needs one stage whose loops are pure and match these in number "
            f"and binding, with all thread loops or none:\n{leader.format()}"
        )
        choices = [f"the same splits and bindings on both; an unscheduled {nest.stage.name} copies them"]
        raise schedule_error(sibling.compute_with.directive, problem, nest, choices)
    return pairs
