"""Places every stage of one kernel, consumers first, and infers the box that each computes at its site."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.node import Builtin, Node, Op
from ...ir.statements import Space
from ..analysis.fields import Axis, Field, FoldGroup
from ..plan.defaults import DEFAULT_THREADS, storage_order
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, Loop, Nest, Role
from ..plan.model import Placement, Site
from .boxes import Local, required_box
from .instance import Instance, Level, new_level
from .teams import Team, Workgroup, add_idle_lanes, digits, hardware_id, spread, workgroup_for
from .tile_layout import TileLayout, spread_as_tile
from .tile_shapes import TileShape, shape_tile

_LANES_WITHOUT_SUBGROUPS = 32


class Realization:
    """One root nest, and the `members` computed inside it, producers first."""

    def __init__(
        self,
        root: Placement,
        nest: Nest,
        members: Sequence[Placement],
        readers: Mapping[Field, list[Nest]],
        assumed: Mapping[Node, Node],
        target: Target,
    ) -> None:
        self.target, self.members, self.readers = target, members, readers
        self.assume = build.substitution(assumed)
        self.instances: dict[Nest, Instance] = {}
        self.locals: dict[Placement, Local] = {}
        self.fold_paths: dict[FoldGroup, tuple[Level, ...]] = {}
        self.thread_ids: dict[Node, Node] = {}
        self.holders: dict[Placement, Instance] = {}  # for a tile kept in registers, loops over what each thread has
        self._first_tile: Nest | None = None
        self._shares_registers = False
        self.workgroup = self._choose_workgroup(root, nest)
        self._instantiate(root, nest, root.field.region, (), self.workgroup.team)
        self.root = self.instances[nest]
        done: set[FoldGroup] = set()
        for member in reversed(members):
            fold = member.field.fold
            if fold is None or not any(each.field.is_state and each.field.fold is fold for each in members):
                self._place(member)
            elif fold not in done:
                done.add(fold)
                self._place_fold([each for each in members if each.field.fold is fold])

    def block_ids(self) -> tuple[dict[Node, Node], tuple[Node, ...]]:
        """What each block loop's variable is on the device, and the grid's extents from x to z."""
        levels = [self.root.level_of[loop] for loop in self.root.nest.hardware_order(Role.BLOCK)]
        ids: dict[Node, Node] = {}
        grid = []
        for axis, group in enumerate((levels[-1:], levels[-2:-1], levels[:-2])):
            extents = [level.extent for level in group]
            grid.append(ix.product(extents))
            counter = hardware_id(Builtin.WORKGROUP, axis, min(grid[-1].hi, 2**31 - 1))
            ids |= {
                level.var: digit for level, digit in zip(group, digits(counter, extents)) if level.var is not ix.ZERO
            }
        return ids, tuple(grid)

    def _spans(self, nest: Nest, placement: Placement, box: Box) -> dict[Axis, Interval]:
        indices = nest.target_indices if nest.target is placement.field else nest.stage.indices
        is_whole = box is placement.field.region
        spans = {
            axis: axis.span if axis.dimension is None or is_whole else box[indices.index(axis.var)]
            for axis in nest.stage.axes
        }
        return {axis: Interval(*map(self.assume, span)) for axis, span in spans.items()}

    def _whole_extents(self, nest: Nest) -> dict[Loop, Node]:
        return nest.extents({axis: self.assume(axis.span.extent) for axis in nest.stage.axes})

    def _choose_workgroup(self, root: Placement, nest: Nest) -> Workgroup:
        """The outermost stage's thread loops set the size. If it has none, the first stage inside that asks does."""
        nests = [nest, *[each for member in (*self.members, *root.followers) for each in member.nests]]
        uses_subgroups = any(
            each.tile
            or any(loop.reduction or each.role(loop) is not Role.THREAD for loop in each.having(*THREAD_ROLES))
            for each in nests
        )
        tiled = self._first_tile = next((each for each in nests if each.tile), None)
        self._shares_registers = any(each.matrix for each in nests) or any(
            member.space is Space.REGISTER and member.nests[0].tile for member in self.members
        )
        if tiled is not None and (tiled is nest or not nest.having(*THREAD_ROLES) or nest.replaced_from):
            extents = self._whole_extents(tiled)
            sizes = [shape_tile(tiled.copy(), extents, self.target, None, True, self._shares_registers).layout.threads]
        elif nest.having(*THREAD_ROLES):
            sizes = self._root_thread_extents(root, nest)
        else:
            wishes = [
                ix.product(map(self._whole_extents(each).__getitem__, each.having(*THREAD_ROLES))) for each in nests
            ]
            most = min(2 * DEFAULT_THREADS, self.target.max_invocations)
            asked = max([wish.value if wish.op is Op.CONST else most for wish in wishes])
            sizes = [min(asked if asked > 1 or not self.members else DEFAULT_THREADS, most)]
        return workgroup_for(sizes, uses_subgroups, self.target)

    def _root_thread_extents(self, root: Placement, origin: Nest) -> list[int]:
        nest = origin.copy()
        add_idle_lanes(nest, self.target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
        extents, loops = self._whole_extents(nest), nest.hardware_order(*THREAD_ROLES)
        for follower in root.followers:
            for mine, theirs in self._paired_loops(nest, follower, follower.nests[0]):
                extents[mine] = ix.maximum(extents[mine], self._whole_extents(follower.nests[0])[theirs])
        for loop in loops:
            if extents[loop].op is not Op.CONST:
                problem = f"{loop.name} sets the workgroup's size, but its extent {extents[loop]} is not a constant"
                raise schedule_error(
                    nest.origins.get(loop), problem, nest, [f"split {loop.name}, and bind the inner part"]
                )
        sizes = [max(extents[loop].value, 1) for loop in loops]
        if prod(sizes) > (limit := min(self.target.max_invocations, self.target.max_workgroup_size[0])):
            problem = (
                f"{nest.stage.name} needs a workgroup of {' × '.join(map(str, sizes))} = {prod(sizes)} invocations, "
                f"but the limit on {self.target.name} is {limit}"
            )
            raise schedule_error(
                nest.origins.get(loops[0]), problem, nest, ["a smaller tile", "more work for each thread"]
            )
        return sizes

    def _paired_loops(self, leader: Nest, follower: Placement, nest: Nest) -> list[tuple[Loop, Loop]]:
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

    def _fitted(
        self, placement: Placement, origin: Nest, spans: Mapping[Axis, Interval], team: Team, flatten: bool
    ) -> tuple[Nest, TileShape | None]:
        """A copy of the nest whose loops suit the team that runs it."""
        nest = origin.copy()
        nest.loops.sort(key=lambda loop: nest.role(loop) is not Role.BLOCK)  # blocks never wait for each other
        lengths = {axis: span.extent for axis, span in spans.items()}
        if nest.tile is not None:
            model = self._common_layout(nest, team) if self._shares_registers else None
            return nest, self._shaped(nest, nest.extents(lengths), team, model)
        if nest.matrix:
            spread_as_tile(nest, nest.extents(lengths), self._common_layout(nest, team))
            return nest, None
        add_idle_lanes(nest, self.target.subgroup_size or _LANES_WITHOUT_SUBGROUPS)
        local = self.locals.get(placement)
        if team.size > 1 and not nest.having(*THREAD_ROLES) and (local is None or local.space is not Space.REGISTER):
            free = storage_order(placement, nest, [loop for loop in nest.having(Role.SERIAL) if not loop.reduction])
            nest.reorder(free)
            nest.roles.update(dict.fromkeys(free, Role.THREAD))
        if not nest.replaced_from:
            spread(nest, nest.extents(lengths), team.size, flatten)
        return nest, None

    def _shaped(self, nest: Nest, extents: Mapping[Loop, Node], team: Team, model: TileLayout | None) -> TileShape:
        pinned = bool(self.workgroup.subgroup_size) and team is self.workgroup.team
        return shape_tile(nest, extents, self.target, team.size, pinned, self._shares_registers, model)

    def _common_layout(self, user: Nest, team: Team) -> TileLayout:
        """Stages that pass values in registers all take the layout of the kernel's first tile."""
        if self._first_tile is None:
            problem = "no stage of this kernel is tensorized, so there is no tile to take the layout of"
            raise schedule_error(user.origins.get(user.matrix[0]), problem, user, ["gpu_threads"])
        return self._shaped(self._first_tile.copy(), self._whole_extents(self._first_tile), team, None).layout

    def _hold_tile(self, placement: Placement, local: Local) -> None:
        tiled, nest = placement.nests[0], Nest(placement.field.stages[0])
        assert tiled.tile is not None
        roots = list(nest.roots.values())
        for loop in (tiled.tile.row, tiled.tile.column):
            (axis, *others) = tiled.axes_of(loop)
            if (
                others
                or axis.var not in tiled.target_indices
                or roots[tiled.target_indices.index(axis.var)] in nest.matrix
            ):
                problem = (
                    f"to stay in registers, {loop.name} must run along an axis of its own in {placement.field.name}"
                )
                raise schedule_error(placement.blame, problem, tiled, ['store_in("shared")'])
            nest.matrix += (roots[tiled.target_indices.index(axis.var)],)
        spans = self._spans(nest, placement, local.box)
        fitted, _ = self._fitted(placement, nest, spans, local.team, False)
        self.holders[placement] = Instance(placement, fitted, spans, local.path, local.team)
        self._number_threads(self.holders[placement])

    def _instantiate(
        self, placement: Placement, origin: Nest, box: Box, outer: tuple[Level, ...], team: Team,
        followers: Mapping[Placement, Box] | None = None,
    ) -> None:  # fmt: skip
        if followers is None:
            followers = {each: each.field.region for each in placement.followers if placement.site is None}
        followers = {each: box for each, box in followers.items() if each.follows and each.follows.nest is origin}
        spans = self._spans(origin, placement, box)
        flatten = bool(followers) and placement.site is not None
        nest, tile = self._fitted(placement, origin, spans, team, flatten)
        siblings = []
        for follower, follower_box in followers.items():
            follower_spans = self._spans(follower.nests[0], follower, follower_box)
            theirs, _ = self._fitted(follower, follower.nests[0], follower_spans, team, flatten)
            extents = theirs.extents({axis: span.extent for axis, span in follower_spans.items()})
            shared = [extents[loop] for _, loop in self._paired_loops(nest, follower, theirs)]
            siblings.append((follower, theirs, follower_spans, shared))
        instance = Instance(placement, nest, spans, outer, team, (), [each[-1] for each in siblings], tile)
        self._register(origin, instance)
        for follower, theirs, follower_spans, shared in siblings:
            levels = instance.levels[: len(shared) + 1]
            sibling = Instance(follower, theirs, follower_spans, (*outer, *levels), team, levels[1:])
            instance.followers.setdefault(levels[-1], []).append(sibling)
            self._register(follower.nests[0], sibling)

    def _register(self, origin: Nest, instance: Instance) -> None:
        self.instances[origin] = instance
        if instance.nest.replaced_from is None:
            self._number_threads(instance)

    def _number_threads(self, instance: Instance) -> None:
        extents = [max(level.extent.value, 1) for level in instance.threads]
        for level, digit in zip(instance.threads, digits(ix.mod(instance.team.member, prod(extents)), extents)):
            if level.var is not ix.ZERO:
                self.thread_ids.setdefault(level.var, digit)

    def path_to(self, site: Site | FoldGroup, placement: Placement) -> tuple[Level, ...]:
        if isinstance(site, FoldGroup):
            return self.fold_paths[site]
        host = self.instances.get(site.nest)
        if host is None:
            problem = f"{site.nest.stage.name} doesn't use {placement.field.name}, so it can't be computed in its loops"
            readers = [f"a loop of {nest.stage.name}" for nest in self.readers[placement.field]]
            raise schedule_error(placement.said.get("compute"), problem, site.nest, [*readers, "compute_root()"])
        level = host.level(site.loop)
        later = host.path[host.path.index(level) + 1 :]
        if level.role is Role.TILE or any(each.role is Role.BLOCK for each in later):
            legal = [each for each in host.levels[1:] if each.role is not Role.TILE]
            legal = legal[max(len(host.nest.having(Role.BLOCK)) - 1, 0) :]
            why = (
                "is part of a tile" if level.role is Role.TILE else "spans several workgroups, which can't share values"
            )
            choices = [f"compute_at({host.placement.field.name}, {each.loop.name})" for each in legal]
            raise schedule_error(placement.said.get("compute"), f"{level.loop.name} {why}", host.nest, choices)
        return host.path[: host.path.index(level) + 1]

    def _locate(self, placement: Placement) -> Local | None:
        """Where and over what box `placement` is computed; None if no consumer has been placed yet."""
        site = placement.site
        assert site is not None
        path = self.path_to(site, placement)
        store_path = self.path_to(placement.store_site, placement) if placement.store_site else path
        if store_path != path[: len(store_path)]:
            problem = "storage must be at or outside the loop where it is computed"
            raise schedule_error(
                placement.said["store_at"], problem, None, [level.loop.name for level in path if level.loop.name]
            )
        consumers = [(nest, self.instances.get(nest)) for nest in self.readers[placement.field]]
        if placement.field.fold is not None:
            consumers = [pair for pair in consumers if pair[1] or pair[0].stage.field.fold is not placement.field.fold]
        if not consumers:
            return None
        root_threads = self.root.threads if self.root.nest.replaced_from is None else []
        hosts = [each for each in self.instances.values() if each.levels[0] in path]
        host_threads = [level for each in hosts for level in each.threads]
        return required_box(placement, path, store_path, consumers, root_threads, host_threads, self.assume)

    def _place(self, placement: Placement, local: Local | None = None) -> None:
        if placement.follows is not None:
            return
        for each in (placement, *placement.followers):
            each.site = placement.site
            found = local if local and each is placement else self._locate(each)
            if found is None:
                return
            self.locals[each] = found
        local, fold = self.locals[placement], placement.field.fold
        for follower in placement.followers:
            if (self.locals[follower].team, self.locals[follower].is_private) != (local.team, local.is_private):
                problem = "one of the two is computed by each thread and the other by all together"
                raise schedule_error(
                    follower.said["compute_with"], problem, follower.nests[0], ["the same store_in for both"]
                )
        if local.space is Space.REGISTER and placement.nests[0].tile:
            self._hold_tile(placement, local)
        for nest in placement.nests:
            outer = local.path
            if fold is not None and placement.field.is_state and nest.stage.number:
                outer = self.fold_paths[fold]
            boxes = {each: self.locals[each].box for each in placement.followers}
            self._instantiate(placement, nest, local.box, outer, local.team, boxes)

    def _place_fold(self, group: list[Placement]) -> None:
        """The body needs the states and they need it, so their boxes are grown together until they settle."""
        states, fold = [each for each in group if each.field.is_state], group[0].field.fold
        assert fold is not None and states[0].site is not None
        path, span = self.path_to(states[0].site, states[0]), fold.axis.span
        step = new_level(Loop(fold.axis.name), Role.SERIAL, self.assume(span.extent), len(path), path[-1].team)
        self.fold_paths[fold] = (*path, replace(step, fold_axis=fold.axis))
        for _ in range(len(group) + 3):
            settled = True
            for state in states:
                old, new = self.locals.get(state), self._locate(state)
                if new is not None and (old is None or not old.holds(new, state)):
                    settled = False
                    self._place(state, new.covering(old, state) if old else new)
            if settled:
                return
            for member in reversed(group):
                if not member.field.is_state and (
                    not isinstance(member.site, Site) or member.site.nest in self.instances
                ):
                    self._place(member)
        problem = f"each step of the fold needs a larger part of {states[0].field.name} than the last"
        raise schedule_error(states[0].said.get("compute"), problem, None, ["compute_root()"])
