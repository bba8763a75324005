"""Describes one kernel: places each of its stages inside its consumers' loops, and infers the box that it computes.

The root stage is placed first, over its whole region. The kernel's other Functions are its *members*, and they are
visited from consumers back to producers. Each one's compute region follows from the stages that are already placed, and
its own stages are then instantiated over that region.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.buffers import Space
from ...ir.node import Node, Op
from ..analysis.algorithm import Axis, FoldLoop
from ..plan.errors import schedule_error
from ..plan.loops import THREAD_ROLES, UNROLLED_ROLES, Loop, LoopNest, Role
from ..plan.placements import LoopLevel, Placement
from .compute_regions import infer_compute_region, region_covering, region_holds
from .description import ComputeRegion, KernelDescription, KernelLoop, LoopPath, Realization, StageInstance
from .kernel_plan import KernelPlan, functions_used
from .layouts import dense_layout
from .thread_groups import ThreadGroup, thread_count
from .tile_shapes import TileShape
from .workgroups import WorkgroupFitter, paired_loops


def describe_kernel(kernel: KernelPlan) -> KernelDescription:
    placer = _Placer(kernel)
    placer.place_all()
    stages = tuple(placer.instances.values())
    used = (*functions_used(each.nest for each in stages), *kernel.skipped_if)
    storage = {function: kernel.device_storage[function] for function in used if function in kernel.device_storage}
    return KernelDescription(
        skipped_if=kernel.skipped_if,
        name=kernel.name,
        target=kernel.target,
        workgroup=placer.fitter.workgroup,
        root=placer.instances[kernel.nest],
        stages=stages,
        realizations=tuple(placer.realization(member) for member in kernel.members if member in placer.regions),
        fold_paths=MappingProxyType(placer.fold_paths),
        device_storage=MappingProxyType(storage),
        runs=kernel.runs,
        assumptions=MappingProxyType(dict(kernel.assumptions)),
    )


def _by_inner_fold(members: Sequence[Placement]) -> list[tuple[FoldLoop | None, list[Placement]]]:
    """Consumers first: each outermost fold whose states are among `members`, and each other member on its own."""
    folds = {each.function.fold for each in members if each.function.is_state}
    groups: dict[FoldLoop | Placement, list[Placement]] = {}
    for member in reversed(members):
        key = next((fold for fold in member.function.folds if fold in folds), None)
        groups.setdefault(key or member, []).insert(0, member)
    return [(key if isinstance(key, FoldLoop) else None, group) for key, group in groups.items()]


class _Placer:
    """The working state of `describe_kernel`. Instances are keyed by the plan's nests, of which they hold copies."""

    def __init__(self, kernel: KernelPlan) -> None:
        self._kernel, self._readers, self._assume = kernel, kernel.readers, build.substitution(kernel.assumptions)
        self.fitter = WorkgroupFitter(kernel.root, kernel.nest, kernel.members, self._assume, kernel.target)
        self.instances: dict[LoopNest, StageInstance] = {}
        self.regions: dict[Placement, ComputeRegion] = {}
        self.fold_paths: dict[FoldLoop, LoopPath] = {}
        self._tile_owners: dict[Placement, StageInstance] = {}
        self._unused: set[LoopNest] = set()  # Inlining can remove the last read of a fold's state.

    def place_all(self) -> None:
        root, boxes = self._kernel.root, self._kernel.boxes
        sibling_boxes = {each: boxes[each] for each in root.siblings}
        self._instantiate(root, self._kernel.nest, boxes[root], (), self.fitter.workgroup.group, sibling_boxes)
        for fold, group in _by_inner_fold(self._kernel.members):
            if fold is None:
                self._place(group[0])
            else:
                self._place_fold(fold, group)
            for member in group:
                if member not in self.regions and member.fused_with is None:
                    self._unused.update(member.nests)

    def realization(self, placement: Placement) -> Realization:
        region, stages = self.regions[placement], tuple(self.instances[nest] for nest in placement.nests)
        owner = None
        if region.space is Space.REGISTER and not region.is_private:
            owner = self._tile_owners.get(placement, stages[0])
            if region.outer_box is not None or not owner.nest.stage.is_pointwise:
                name = placement.function.name
                problem = f"{name} can't be spread over registers with store_at, or if its update scatters"
                raise schedule_error(placement.storage_directive, problem, owner.nest, ['store_in("shared")'])
        prefetch = None if placement.nests[-1].tile else placement.prefetch  # A tile's is for its operands.
        return Realization(
            function=placement.function,
            region=region,
            stages=stages,
            layout=None if owner else dense_layout(placement, region.stored_box),
            register_owner=owner,
            has_lanes=owner is stages[0] and not owner.tile and bool(placement.nests[0].having(Role.LANE)),
            siblings=tuple(each.function for each in placement.siblings),
            prefetch_buffers=prefetch.buffers if prefetch else 0,
            compute_directive=placement.compute_directive,
            storage_directive=placement.storage_directive,
            pipeline_directive=prefetch.directive if prefetch else None,
        )

    def _place(self, placement: Placement, region: ComputeRegion | None = None) -> None:
        """Places a member, and with it the siblings that share its loops."""
        if placement.fused_with is not None:
            return
        for each in (placement, *placement.siblings):
            found = region if region and each is placement else self._infer_region(each)
            if found is None:
                return
            self.regions[each] = found
        region, function = self.regions[placement], placement.function
        for sibling in placement.siblings:
            if (self.regions[sibling].group, self.regions[sibling].is_private) != (region.group, region.is_private):
                assert sibling.compute_with is not None
                problem = "one of the two is computed by each thread and the other by all together"
                choices = ["the same store_in for both"]
                raise schedule_error(sibling.compute_with.directive, problem, sibling.nests[0], choices)
        if region.space is Space.REGISTER and placement.nests[0].tile:
            self._tile_owners[placement] = self._tile_owner(placement, region)
        sibling_boxes = {each: self.regions[each].box for each in placement.siblings}
        for nest in placement.nests:
            ends_a_step = function.fold is not None and function.is_state and nest.stage.number
            outer = self.fold_paths[function.fold] if function.fold and ends_a_step else region.path
            self._instantiate(placement, nest, region.box, outer, region.group, sibling_boxes)

    def _place_fold(self, fold: FoldLoop, members: list[Placement]) -> None:
        """The body needs the states and they need it, so their boxes are grown together to a fixed point."""
        states = [each for each in members if each.function in fold.next_values]
        for member in members:  # A fold inside another is placed anew whenever that one's boxes grow.
            self.regions.pop(member, None)
            for nest in member.nests:
                self.instances.pop(nest, None)
        assert states[0].compute_level is not None
        path, steps = self._path_to(states[0].compute_level, states[0]), self._assume(fold.axis.span.extent)
        loop = KernelLoop.new(Loop(fold.axis.name), Role.SERIAL, steps, len(path), path[-1].group)
        self.fold_paths[fold] = (*path, replace(loop, fold_axis=fold.axis))
        for _ in range(len(members) + 3):
            settled = True
            for state in states:
                old, new = self.regions.get(state), self._infer_region(state)
                if new is not None and (old is None or not region_holds(old, new, state.function)):
                    settled = False
                    self._place(state, region_covering(new, old, state) if old else new)
            if settled:
                return
            for inner, (first, *others) in _by_inner_fold([each for each in members if each not in states]):
                if isinstance(level := first.compute_level, LoopLevel) and level.nest not in self.instances:
                    continue
                if inner is None:
                    self._place(first)
                else:
                    self._place_fold(inner, [first, *others])
        problem = f"each step of the fold needs a larger part of {states[0].function.name} than the last"
        raise schedule_error(states[0].compute_directive, problem, None, ["compute_root()"])

    def _infer_region(self, placement: Placement) -> ComputeRegion | None:
        """None if none of its consumers has been placed yet."""
        assert placement.compute_level is not None
        path = store_path = self._path_to(placement.compute_level, placement)
        if placement.store_at and placement.store_level:
            store_path = self._path_to(placement.store_level, placement)
            if store_path != path[: len(store_path)]:
                problem = "storage must be at or outside the loop where it is computed"
                choices = [loop.name for loop in path if loop.name]
                raise schedule_error(placement.store_at.directive, problem, None, choices)
        folds = set(placement.function.folds)
        consumers = [
            (nest, self.instances.get(nest))
            for nest in self._readers[placement.function]
            if nest not in self._unused and (nest in self.instances or folds.isdisjoint(nest.stage.function.folds))
        ]
        if not consumers:
            return None
        root = self.instances[self._kernel.nest]
        root_threads = root.threads if root.nest.epilogue_inside is None else ()
        placed = self.instances.values()
        return infer_compute_region(placement, path, store_path, consumers, root_threads, placed, self._assume)

    def _path_to(self, level: LoopLevel | FoldLoop, placement: Placement) -> LoopPath:
        """The kernel's loops from the outermost down to `level`, at which `placement` is to be computed or stored."""
        if isinstance(level, FoldLoop):
            return self.fold_paths[level]
        consumer, name = self.instances.get(level.nest), placement.function.name
        if consumer is None:
            problem = f"{level.nest.stage.name} doesn't use {name}, so it can't be computed in its loops"
            readers = [f"a loop of {nest.stage.name}" for nest in self._readers[placement.function]]
            raise schedule_error(placement.compute_directive, problem, level.nest, [*readers, "compute_root()"])
        loop = consumer.loop_at(level.loop)
        end = consumer.path.index(loop) + 1
        if loop.role is Role.TILE or any(each.role is Role.BLOCK for each in consumer.path[end:]):
            legal = [each for each in consumer.loops[1:] if each.role is not Role.TILE]
            legal = legal[max(len(consumer.nest.having(Role.BLOCK)) - 1, 0) :]
            why = (
                "is part of a tile" if loop.role is Role.TILE else "spans several workgroups, which can't share values"
            )
            choices = [f"compute_at({consumer.function.name}, {each.name})" for each in legal]
            raise schedule_error(placement.compute_directive, f"{loop.name} {why}", consumer.nest, choices)
        return consumer.path[:end]

    def _instantiate(
        self, placement: Placement, planned: LoopNest, box: Box, outer: LoopPath, group: ThreadGroup,
        sibling_boxes: Mapping[Placement, Box],
    ) -> None:  # fmt: skip
        """Adds one stage, and the siblings that share its loops. A shared loop is as long as any of them needs."""
        siblings = [each for each in sibling_boxes if each.fused_with and each.fused_with.nest is planned]
        # Siblings' boxes may differ, so inside a kernel their thread loops match only once each has just one.
        fuse_threads = bool(siblings) and placement.compute_level is not None
        leader = self._fit(placement, planned, box, group, fuse_threads)
        extents = [leader.extents[loop] for loop in leader.nest.loops]
        fitted = []
        for sibling in siblings:
            own = self._fit(sibling, sibling.nests[0], sibling_boxes[sibling], group, fuse_threads)
            pairs = paired_loops(leader.nest, sibling, own.nest)
            for position, (_, loop) in enumerate(pairs):
                extents[position] = ix.maximum(extents[position], own.extents[loop])
            fitted.append((own, len(pairs)))
        instance = self.instances[planned] = leader.instance(outer, extents)
        for own, shared in fitted:
            self.instances[own.placement.nests[0]] = own.instance(outer, leader=instance.loops[: shared + 1])

    def _fit(
        self, placement: Placement, planned: LoopNest, box: Box, group: ThreadGroup, fuse_threads: bool = False
    ) -> _FittedNest:
        indices = planned.destination_indices if planned.destination is placement.function else planned.stage.indices
        is_whole = box is placement.function.region
        spans = {}
        for axis in planned.stage.axes:
            span = axis.span if axis.dimension is None or is_whole else box[indices.index(axis.var)]
            spans[axis] = Interval(self._assume(span.lo), self._assume(span.hi))
        in_registers = placement in self.regions and self.regions[placement].space is Space.REGISTER
        nest, tile = self.fitter.fit(placement, planned, spans, group, in_registers, fuse_threads)
        extents = nest.extents({axis: span.extent for axis, span in spans.items()})
        return _FittedNest(placement, nest, spans, extents, group, tile)

    def _tile_owner(self, placement: Placement, region: ComputeRegion) -> StageInstance:
        """A tile has no thread loops of its own. This stand-in has those that say which thread holds each result."""
        tiled, nest = placement.nests[0], LoopNest.of(placement.function.stages[0])
        assert tiled.tile is not None
        for loop in (tiled.tile.row, tiled.tile.column):
            (axis, *others) = tiled.axes_of(loop)
            indices = tiled.destination_indices
            matching = nest.loops[indices.index(axis.var)] if not others and axis.var in indices else None
            if matching is None or matching in nest.matrix:
                name = placement.function.name
                problem = f"to stay in registers, {loop.name} must run along an axis of its own in {name}"
                raise schedule_error(placement.storage_directive, problem, tiled, ['store_in("shared")'])
            nest.matrix += (matching,)
        return self._fit(placement, nest, region.box, region.group).instance(region.path)


class _FittedNest(NamedTuple):
    """A nest that suits its thread group, but whose loops have no variables yet."""

    placement: Placement
    nest: LoopNest
    spans: Mapping[Axis, Interval]
    extents: Mapping[Loop, Node]
    group: ThreadGroup
    tile: TileShape | None

    def instance(self, outer: LoopPath, extents: Sequence[Node] = (), leader: LoopPath = ()) -> StageInstance:
        """`extents` lengthens its loops for its siblings' sake. A sibling takes its first loops from `leader`."""
        nest, outer = self.nest, (*outer, *leader)
        loop_of = dict(zip(nest.loops, leader[1:]))
        loops = [KernelLoop.new(Loop(""), Role.SERIAL, ix.ONE, 0, self.group)]
        for position, origin in list(enumerate(nest.loops))[len(loop_of) :]:
            role, extent = nest.role(origin), extents[position] if extents else self.extents[origin]
            if role in THREAD_ROLES:
                extent = thread_count(extent)
            if role in UNROLLED_ROLES and extent.op is not Op.CONST:
                problem = f"{origin.name} has the extent {extent}, which is not a constant"
                choices = [f"{role.value}({origin.name}, 4), which splits first"]
                raise schedule_error(nest.origins.get(origin), problem, nest, choices)
            loop_of[origin] = KernelLoop.new(origin, role, extent, len(outer) + len(loops), self.group)
            loops.append(loop_of[origin])
        return StageInstance(
            function=self.placement.function,
            nest=nest,
            spans=MappingProxyType(self.spans),
            group=self.group,
            outer=outer,
            loops=tuple(loops),
            is_sibling=bool(leader),
            tile=self.tile,
            operand_buffers=self.placement.prefetch.buffers if self.placement.prefetch else 1,
            loop_of=MappingProxyType(loop_of),
            extents=MappingProxyType(self.extents),
            storage_directive=self.placement.storage_directive,
        )
