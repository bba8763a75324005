"""Turns each root stage, with all that is computed inside it, into a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from pumice.runtime.target import Target

from ...frontend.func import Func
from ...frontend.schedule import Directive
from ...frontend.sources import Input, Source
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import facts_of
from ...ir.node import Node
from ...ir.statements import Buffer, KernelIR, Space, buffers_used, map_expressions, shared_offsets
from ...progress import with_progress
from ..analysis.fields import Requirement
from ..kernel.fragment_lanes import check_fragment_lanes
from ..kernel.textures import store_texels, texture_filler
from ..nests.emit import Emitter
from ..nests.realize import Realization
from ..plan.errors import schedule_error
from ..plan.loops import Nest
from ..plan.model import Placement, Plan, producers
from ..plan.variants import assumptions, select_directives, variants
from .counters import counter_limits
from .kernels import Kernels
from .roots import RootMemory
from .tasks import HostLoop, Launch, Task, Transfer, twins_of
from .twins import Fingerprint


class TaskBuilder:
    def __init__(
        self, directives: Sequence[Directive], replan: Callable[[Sequence[Directive]], Plan], target: Target
    ) -> None:
        self._directives, self._replan, self._target = directives, replan, target
        self._forks = [directive for directive in directives if directive.name == "specialize"]
        self._base = Kernels(replan(select_directives(directives, {})))
        self.memory = RootMemory(self._base.plan, target)
        # Reports listen here for each kernel, its stages, and the condition under which it runs.
        self.on_kernel: Callable[[KernelIR, Realization, Node], None] | None = None
        self.requirements: list[Requirement] = []
        self._originals: dict[Hashable, tuple[Launch, list[Buffer]]] = {}

    def tasks(self) -> list[Task]:
        roots = [each for each in self._base.plan.placements.values() if each.site is None and each.follows is None]
        tasks: list[Task] = []
        shown = with_progress(roots, len(roots), f"Lowering {self._base.plan.algorithm.pipeline.name}")
        for fold, group in groupby(shown, lambda placement: placement.field.fold or placement):
            placements = list(group)
            if isinstance(fold, Placement):
                (placement,) = placements
                tasks += self._preserve_input(
                    placement, roots[roots.index(placement) :] if _in_place(placement) else []
                )
                tasks += self._tasks_of(placement, range(len(placement.nests)))
                continue
            states = [each for each in placements if each.field.is_state]
            body = [
                task
                for each in placements
                if each not in states
                for task in self._tasks_of(each, range(len(each.nests)))
            ]
            tasks += [task for state in states for task in self._tasks_of(state, [0])]
            carries = [task for state in states for task in self._tasks_of(state, [1])]
            tasks.append(HostLoop(fold.counter, ix.maximum(fold.axis.span.extent, 0), (*body, *carries)))
        return tasks

    def _preserve_input(self, placement: Placement, later: list[Placement]) -> list[Task]:
        """Stages that read an Input once its update in place has begun must see a copy from before."""
        given = _in_place(placement)
        field = self._base.plan.fields[given] if given else None
        kernels = [nest for each in later for nest in each.nests]
        inside = [each for root in later for each in root.followers] + [
            m for n in kernels for m in self._base.members.get(n, ())
        ]
        if field is None or not any(
            field in producers(nest) for nest in kernels + [n for each in inside for n in each.nests]
        ):
            return []
        (live,) = self.memory[field].buffers
        before = replace(live, name=f"{live.name}.before")
        self.memory[field] = replace(self.memory[field], buffers=(before,))
        return [Transfer(((live, ix.ZERO, before, ix.ZERO, live.nbytes),))]

    def _tasks_of(self, placement: Placement, positions: Sequence[int]) -> list[Task]:
        """A texture is written directly by a kernel that stores whole texels, and otherwise copied from a buffer."""
        stored = {each.field: self.memory[each.field] for each in (placement, *placement.followers) if each.nests}
        textures = {field: storage for field, storage in stored.items() if storage.buffers[0].space is Space.TEXTURE}
        if not textures:
            return [task for position in positions for task in self._launch_or_twin(placement, position)]
        if source := self._input_in_texel_order(placement):
            return [Launch((texture_filler(source, self.memory[placement.field].buffers[0]),))]
        images: dict[Buffer, Buffer] = {}
        for field, storage in textures.items():
            buffers = tuple(replace(buffer, space=Space.GLOBAL, texels=()) for buffer in storage.buffers)
            images |= zip(buffers, storage.buffers)
            self.memory[field] = replace(storage, buffers=buffers)
        launches = [self._launch(placement, position) for position in positions]
        for field, storage in textures.items():
            self.memory[field] = storage
        if len(launches) == 1:
            bodies = [store_texels(kernel.body, images) for kernel, _ in launches[0].variants]
            direct = [(replace(k, body=body), grid) for (k, grid), body in zip(launches[0].variants, bodies) if body]
            if len(direct) == len(bodies) and placement.nests[positions[0]].stage.is_pointwise:
                return [Launch(tuple(direct))]
        fills = [Launch((texture_filler(buffer, image),)) for buffer, image in images.items()]
        return [*[launch for launch in launches if launch.variants], *fills]

    def _input_in_texel_order(self, placement: Placement) -> Buffer | None:
        if len(placement.nests) != 1 or placement.followers or len(values := placement.nests[0].stage.values) != 1:
            return None
        stage = placement.nests[0].stage
        if (
            stage.calls != [values[0]]
            or values[0].args != stage.indices
            or not isinstance(values[0].value[0].source, Input)
        ):
            return None
        given, texture = self.memory[values[0].value[0]], self.memory[placement.field]
        is_whole = given.layout == texture.layout and given.buffers[0].size is texture.buffers[0].size
        return given.buffers[0] if is_whole else None

    def _launch_or_twin(self, placement: Placement, position: int) -> list[Task]:
        nest = placement.nests[position]
        inside = self._base.inside(placement, nest)
        is_specialized = not {fork.subject for fork in self._forks}.isdisjoint(_sources(inside))
        if is_specialized or placement.field.fold or self.on_kernel:
            launch = self._launch(placement, position)
        else:
            mark = Fingerprint(inside, nest, self.memory)
            if known := self._originals.get(mark.key):
                original, buffers = known
                return twins_of([original], _kernel_name(nest), dict(zip(buffers, mark.buffers))) * bool(
                    original.variants
                )
            launch = self._launch(placement, position)
            self._originals[mark.key] = launch, mark.buffers
        return [launch] * bool(launch.variants)

    def _launch(self, placement: Placement, position: int) -> Launch:
        nest = placement.nests[position]
        sources = _sources(self._base.inside(placement, nest))
        found = []
        for condition, chosen in variants(self._forks, sources, self._base.plan.algorithm.host_index):
            kernels = Kernels(self._replan(select_directives(self._directives, chosen))) if chosen else self._base
            root = kernels.by_name.get(placement.field.name)
            if root is None or len(root.nests) != len(placement.nests) or kernels.roots != self._base.roots:
                problem = "its variants would need different numbers of kernels"
                raise schedule_error(
                    self._forks[0], problem, nest, ["atomic() and block loops over RVars in all or none"]
                )
            runs = build.all_of((condition, build.any_of(each.field.active for each in (root, *root.followers))))
            if runs is not ix.FALSE:
                found.append(self._kernel(kernels, root, root.nests[position], runs, assumptions(condition)))
        return Launch(tuple(found))

    def _kernel(
        self, kernels: Kernels, root: Placement, nest: Nest, runs: Node, assumed: dict[Node, Node]
    ) -> tuple[KernelIR, tuple[Node, ...]]:
        kernel = Realization(root, nest, kernels.members.get(nest, []), kernels.readers, assumed, self._target)
        emitter = Emitter(kernel, self.memory.__getitem__, facts_of(runs))
        ids, grid = kernel.block_ids()
        fold = root.field.fold
        if fold is not None:
            ids[fold.axis.var] = ix.add(fold.axis.span.lo, fold.counter)
        body = map_expressions(emitter.body(), build.substitution(ids))
        offset_grid = any(extent.hi > limit for extent, limit in zip(grid, self._target.max_workgroups))
        name = _kernel_name(nest)
        grid = tuple(ix.maximum(extent, 0) for extent in (build.select(runs, grid[0], ix.ZERO), *grid[1:]))
        lowered = KernelIR(name, kernel.workgroup.shape, body, 0, offset_grid, kernel.workgroup.subgroup_size)
        self._check_shared_memory(nest, lowered, emitter.allocation.communal)
        self.requirements += counter_limits(kernel, lowered, runs)
        if self.on_kernel:
            self.on_kernel(lowered, kernel, runs)
        return lowered, grid

    def _check_shared_memory(self, nest: Nest, kernel: KernelIR, owners: dict[Buffer, Placement]) -> None:
        buffers = [each for each in buffers_used(check_fragment_lanes(kernel, False)) if each.space is Space.SHARED]
        sizes = {buffer: buffer.shared_bytes for buffer in buffers}
        if (need := shared_offsets(buffers)[1]) > self._target.max_shared_bytes:
            largest = owners.get(max(sizes, key=sizes.__getitem__))
            problem = (
                f"the kernel of {nest.stage.name} needs {need} bytes of shared memory "
                f"({', '.join(f'{buffer.name}: {size}' for buffer, size in sizes.items())}), "
                f"but the limit on {self._target.name} is {self._target.max_shared_bytes}"
            )
            blamed = largest.blame if largest else nest.tile.directive if nest.tile else None
            raise schedule_error(
                blamed, problem, nest, ["smaller tiles", "compute_at a loop further in", 'store_in("buffer")']
            )


def _kernel_name(nest: Nest) -> str:
    return nest.target.name if nest.initial is not None else nest.stage.name


def _sources(placements: list[Placement]) -> list[Source]:
    return [field.source for each in placements for nest in each.nests for field in (nest.target, nest.stage.field)]


def _in_place(placement: Placement) -> Input | None:
    source = placement.field.source
    return source.in_place if isinstance(source, Func) else None
