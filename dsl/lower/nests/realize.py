"""Places every stage of one kernel, consumers first, and infers the box that each computes at its site."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.node import Builtin, Node
from ...ir.statements import Space
from ..analysis.fields import Axis, Field, FoldGroup
from ..plan.errors import schedule_error
from ..plan.loops import Loop, Nest, Role
from ..plan.model import Placement, Site
from .boxes import Local, required_box
from .fitting import Fitter, paired_loops
from .instance import Instance, Level, new_level
from .teams import Team, digits, hardware_id
from .tile_shapes import TileShape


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
        self.target, self.readers = target, readers
        self._unused: set[Nest] = set()  # inlining can remove the last read of a fold's state
        self.assume = build.substitution(assumed)
        self.instances: dict[Nest, Instance] = {}
        self.locals: dict[Placement, Local] = {}
        self.fold_paths: dict[FoldGroup, tuple[Level, ...]] = {}
        self.thread_ids: dict[Node, Node] = {}
        self.holders: dict[Placement, Instance] = {}  # for a tile kept in registers, loops over what each thread has
        self._fitter = Fitter(root, nest, members, self.assume, target)
        self.workgroup = self._fitter.workgroup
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
            if member not in self.locals and member.follows is None:
                self._unused.update(member.nests)
        self.members = [member for member in members if member in self.locals]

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

    def _fitted(
        self, placement: Placement, nest: Nest, spans: Mapping[Axis, Interval], team: Team, flatten: bool
    ) -> tuple[Nest, TileShape | None]:
        in_registers = placement in self.locals and self.locals[placement].space is Space.REGISTER
        return self._fitter.fit(placement, nest, spans, team, in_registers, flatten)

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
            shared = [extents[loop] for _, loop in paired_loops(nest, follower, theirs)]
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
        extents = [level.extent.value for level in instance.threads]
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
        consumers = [pair for pair in consumers if pair[0] not in self._unused]
        if placement.field.fold is not None:
            consumers = [pair for pair in consumers if pair[1] or pair[0].stage.field.fold is not placement.field.fold]
        if not consumers:
            return None
        root_threads = self.root.threads if self.root.nest.replaced_from is None else []
        return required_box(placement, path, store_path, consumers, root_threads, self.instances.values(), self.assume)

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
