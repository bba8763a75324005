"""Assembles one kernel's statements: each stage inside its site, with barriers between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Barrier, Body, Space, map_expressions, read_buffers, walk_statements
from ..analysis.fields import Field, FoldGroup
from ..plan.errors import schedule_error
from ..plan.loops import Role
from ..plan.model import Placement
from .access import Memory, Point
from .allocation import Allocation
from .barriers import barrier_for, in_sequence, joined
from .early_exit import useful_steps
from .instance import Instance, Level
from .prefetch import fetch_for, prefetch_buffers, split_fill
from .realize import Realization
from .stages import loop_around, stage_body, tile_levels
from .storage import Dense
from .tiles import tile_body


class Emitter:
    def __init__(self, kernel: Realization, root_storage: Callable[[Field], Dense], facts: Sequence[Node]) -> None:
        self.kernel = kernel
        steps = {fold.axis.var: ix.add(fold.axis.span.lo, path[-1].var) for fold, path in kernel.fold_paths.items()}
        ids = build.substitution(kernel.thread_ids | steps)
        self.on_device: Callable[[Node], Node] = lambda node: kernel.assume(ids(node))
        self.allocation = Allocation(kernel, root_storage, self.on_device)
        self.memory = Memory(self.allocation.storage_of, facts)
        self._residents: dict[Level, list[Placement]] = {}
        self._paths: dict[Level, tuple[Level, ...]] = {}
        for member in kernel.members:
            local = kernel.locals[member]
            self._paths[local.path[-1]] = local.path
            if member.follows is None:
                self._residents.setdefault(local.path[-1], []).append(member)

    def body(self) -> Body:
        return self._instance(self.kernel.root)

    def _instance(self, instance: Instance) -> Body:
        def enclose(levels: Sequence[Level], body: Body) -> Body:
            for level in reversed(levels):
                siblings = [self._instance(sibling) for sibling in instance.followers.get(level, ())]
                body = self._level(level, [*siblings, body])
            return body

        if instance.nest.replaced_from is not None:
            return enclose(
                instance.levels[: instance.levels.index(instance.level(instance.nest.replaced_from)) + 1], ()
            )
        if instance.tile is not None:
            pure, steps, _ = tile_levels(instance)
            if self._residents.get(steps):
                raise schedule_error(
                    self._residents[steps][0].said.get("compute"),
                    "a tile stages its own operands, so a Func with updates can't be computed in its reduction loops",
                    instance.nest,
                    ["compute_at a loop outside them"],
                )
            room = self.allocation.spare_shared_bytes
            return enclose(pure, tile_body(instance, self.memory, self.on_device, room, self.kernel.target))
        point = Point(instance, self.memory, self.on_device)
        subgroup_size, fresh = self.kernel.workgroup.subgroup_size, self._fresh(instance)
        return stage_body(point, enclose, subgroup_size, self.on_device, fresh, self._late_index(instance))

    def _late_index(self, instance: Instance) -> Placement | None:
        """A Func that the stage's indices read, and that is computed inside its reduction loops."""
        read = {each for index in instance.nest.stage.indices for each in index.free}
        leaders = [each for level in instance.levels[instance.first_step :] for each in self._residents.get(level, ())]
        return next((each for leader in leaders for each in (leader, *leader.followers) if each.field in read), None)

    def _fresh(self, instance: Instance) -> Node:
        """With store_at just outside a serial loop that slides along one axis, the points that are new to each step."""
        placement = instance.placement
        local = self.kernel.locals.get(placement)
        if local is None or local.stored is local.box or len(placement.nests) > 1 or instance.nest.final:
            return ix.TRUE
        level = local.path[-1]
        moving = [d for d, span in enumerate(local.box) if level.var in span.lo.free]
        if not level.repeats or len(moving) != 1 or placement.field.fold or prefetch_buffers(placement):
            return ix.TRUE
        span = local.box[moving[0]]
        step = ix.coefficient_of(span.lo, level.var)
        if not step or step < 0 or not instance.nest.stage.is_pointwise:
            return ix.TRUE
        at = instance.coordinates[instance.nest.stage.indices[moving[0]]]
        return self.on_device(build.any_of((ix.less(level.var, 1), ix.less(ix.sub(span.hi, step), at))))

    def _level(self, level: Level, inner: list[Body], extent: Node | None = None) -> Body:
        """A loop, whose body is the stages computed at it and then `inner`. It may end early, at `extent`."""
        residents, looping = self._residents.get(level, []), replace(level, extent=extent or level.extent)
        if not residents and len(inner) == 1:
            return loop_around(looping, inner[0])
        pipelined = [each for each in residents if prefetch_buffers(each)]
        halves = [self._split_for_prefetch(each, level) for each in pipelined]
        fetch, stash = (joined(half[n] for half in halves) for n in (0, 1))
        parts = [part for each in residents if each not in pipelined for part in self._stages(each)] + inner
        body = in_sequence(parts, self.allocation.communal)
        if pipelined:
            body = joined(
                (stash, (Barrier(),), fetch_for(ix.add(level.var, 1), fetch, level.var, looping.extent), body)
            )
        stored = [each for resident in residents for each in (resident, *resident.followers)]
        reused = [b for each in stored if prefetch_buffers(each) < 2 for b in self.allocation.communal_buffers(each)]
        path = self._paths.get(level, ())
        # The next time round must not overwrite what slower threads are still reading.
        if reused and any(each.repeats for each in path):
            body = joined((body, (barrier_for(reused),)))
        body = loop_around(looping, body)
        if any(prefetch_buffers(each) == 2 for each in pipelined) and any(each.repeats for each in path[:-1]):
            body = joined((body, (Barrier(),)))
        return fetch_for(ix.ZERO, fetch, level.var, looping.extent) + body if pipelined else body

    def _stages(self, placement: Placement) -> list[Body]:
        fold, instances = placement.field.fold, self.kernel.instances
        if fold is None or not placement.field.is_state:
            return [self._instance(instances[nest]) for nest in placement.nests]
        states = [each for each in self.kernel.members if each.field.is_state and each.field.fold is fold]
        start = [self._instance(instances[placement.nests[0]])]
        return [*start, self._fold(fold, states)] if placement is states[-1] else start

    def _fold(self, fold: FoldGroup, states: list[Placement]) -> Body:
        path = self._paths[self.kernel.fold_paths[fold][-1]] = self.kernel.fold_paths[fold]
        carries = [self._instance(self.kernel.instances[state.nests[1]]) for state in states]
        kept = [buffer for state in states for buffer in self.allocation.communal_buffers(state)]
        followings = [each for each in self.kernel.instances.values() if each.nest.target in fold.following.values()]
        points = [Point(each, self.memory, self.on_device) for each in followings]
        extent, goes_on = useful_steps(fold, path[-1], points)
        body = self._level(path[-1], [*carries, (barrier_for(kept),) if kept else ()], extent)
        if goes_on is ix.TRUE:
            return body
        known = {goes_on: ix.TRUE} | ({path[-1].var: ix.ZERO} if extent is ix.ONE else {})  # one step has no loop
        return map_expressions(body, build.substitution(known))

    def _split_for_prefetch(self, placement: Placement, level: Level) -> tuple[Body, Body]:
        local, buffers = self.kernel.locals[placement], self.memory.storage(placement.field).buffers
        fill = joined(self._stages(placement))
        statements = list(walk_statements(fill))
        reads = {buffer for statement in statements for buffer in read_buffers(statement)}
        stepped = [fold for fold, path in self.kernel.fold_paths.items() if path[-1] is level]
        earlier = {
            b
            for each in self.kernel.members
            if level in self.kernel.locals[each].path[-1:] or each.field.fold in stepped
            for b in self.memory.storage(each.field).buffers
        }
        problem = None
        if level.role not in (Role.SERIAL, Role.UNROLLED):
            problem = f"it is computed at {level.loop.name}, which is not a serial loop"
        elif local.space is not Space.SHARED or local.stored is not local.box:
            problem = "it is not kept in shared memory at that loop"
        elif len(placement.field.stages) > 1 or placement.followers:
            problem = "it is not one definition on its own"
        elif reads & earlier or any(isinstance(statement, Barrier) for statement in statements):
            problem = "it needs another stage of the same iteration"
        if problem:
            choices = ['a staged copy, computed at a serial loop with store_in("shared")']
            raise schedule_error(
                placement.said["pipeline"],
                f"{placement.field.name} can't be fetched ahead: {problem}",
                placement.nests[0],
                choices,
            )
        return split_fill(fill, buffers)
