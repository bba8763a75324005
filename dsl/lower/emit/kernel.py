"""Emits one kernel: each stage's statements inside the loop where it is computed, with barriers between them.

    block yo, xo:                            for round in 2: rows[...] = ... if in the box    (all threads together)
        compute rows in shared       ->      barrier
        thread yi, xi: out = ...             out[...] = rows[...] + ... if in the image

Block and thread loops leave no statement behind: their variables become the hardware's ids. Partial tiles are handled
by guards on loads and stores and never by branches, so every thread reaches every barrier.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space, shared_offsets
from ...ir.expressions import Builtin
from ...ir.node import Node, index_type
from ...ir.statements import (
    Barrier,
    Body,
    Break,
    FragmentMultiply,
    If,
    KernelIR,
    buffers_used,
    map_expressions,
    read_buffers,
    walk_statements,
)
from ..analysis.algorithm import FoldLoop, Function
from ..describe.description import KernelDescription, KernelLoop, Realization, StageInstance
from ..kernel.fragment_layout import with_layout_test
from ..plan.errors import schedule_error
from ..plan.loops import Role
from .access import Iteration
from .allocation import KernelMemory
from .barriers import barrier_for, in_sequence, joined
from .early_exit import useful_steps
from .exchanges import expand_exchanges
from .load_balancing import without_long_rows
from .loops import loop_around
from .prefetch import fetch_for, fetch_next, split_fill
from .ragged_loops import require_no_divergent_barrier, trimmed_extents, without_branches
from .shared_reuse import reuse_shared_memory
from .stages import StageEmitter
from .tile_operands import PlacedTile, TileLoops
from .tiles import emit_tile
from .while_loops import expand_while_loops, needs_expansion

# A kernel with less than this part of the shared memory keeps no other off its compute unit, so reuse gains nothing.
SHARE_WORTH_REUSING = 0.25


def emit_statements(kernel: KernelDescription) -> KernelIR:
    emitter = _KernelEmitter(kernel)
    grid = [ix.product(loop.extent for loop in loops) for loops in kernel.block_loops]
    ids: dict[Node, Node] = {}
    for axis, loops in enumerate(kernel.block_loops):
        workgroup = ix.hardware_id(Builtin.WORKGROUP, axis, min(grid[axis].hi, index_type.max))
        digits = ix.digits(workgroup, [loop.extent for loop in loops])
        ids |= {loop.var: digit for loop, digit in zip(loops, digits) if loop.var is not ix.ZERO}
    host_folds = kernel.root.function.folds  # A fold at the root is a loop that the host runs.
    ids |= {fold.axis.var: ix.add(fold.axis.span.lo, fold.counter) for fold in host_folds}
    body = emitter.stage(kernel.root)
    if emitter.memory.has_exchanges:
        body = expand_exchanges(body, kernel.workgroup)
    if emitter.memory.spare_shared_bytes < (1 - SHARE_WORTH_REUSING) * kernel.target.max_shared_bytes:
        body = reuse_shared_memory(body, emitter.memory.fresh_in)
    if kernel.skipped_if:
        body = (If(build.invert(build.any_of(map(emitter.value_of, kernel.skipped_if))), body),)
    if kernel.used_rows:
        body = (If(emitter.has_used_rows(), body),)
    if needs_expansion(kernel):
        body = expand_while_loops(body)
    emitted = KernelIR(
        name=kernel.name,
        workgroup_size=kernel.workgroup.shape,
        body=map_expressions(body, build.substitution(ids)),
        grid=tuple(ix.maximum(extent, 0) for extent in (build.select(kernel.runs, grid[0], ix.ZERO), *grid[1:])),
        offset_grid=any(extent.hi > limit for extent, limit in zip(grid, kernel.target.max_workgroups)),
        subgroup_size=kernel.workgroup.subgroup_size,
        host_counters=tuple(fold.counter for fold in host_folds),
        loads_early=any(each.nest.loads_early for each in kernel.stages),
    )
    _check_shared_memory(kernel, emitted, emitter.memory.communal)
    return emitted


def _check_shared_memory(kernel: KernelDescription, emitted: KernelIR, owners: Mapping[Buffer, Realization]) -> None:
    body, nest, target = with_layout_test(emitted, always_fail=False), kernel.root.nest, kernel.target
    sizes = {buffer: buffer.shared_bytes for buffer in buffers_used(body) if buffer.space is Space.SHARED}
    if (need := shared_offsets(sizes)[1]) > target.max_shared_bytes:
        largest = owners.get(max(sizes, key=sizes.__getitem__))
        problem = (
            f"the kernel of {nest.stage.name} needs {need} bytes of shared memory "
            f"({', '.join(f'{buffer.name}: {size}' for buffer, size in sizes.items())}), "
            f"but the limit on {target.name} is {target.max_shared_bytes}"
        )
        blamed = largest.storage_directive if largest else nest.tile.directive if nest.tile else None
        choices = ["smaller tiles", "compute_at a loop further in", 'store_in("buffer")']
        raise schedule_error(blamed, problem, nest, choices)


def _thread_ids(kernel: KernelDescription) -> dict[Node, Node]:
    """Each thread loop's variable as a digit of the thread's rank. Spare threads wrap round, and so repeat work."""
    ids: dict[Node, Node] = {}
    owners = [each.register_owner for each in kernel.realizations if each.register_owner]
    for instance in (*kernel.stages, *owners):
        if instance.nest.epilogue_inside is None:
            extents = [int(loop.extent) for loop in instance.threads]
            for loop, digit in zip(instance.threads, ix.digits(ix.mod(instance.group.rank, prod(extents)), extents)):
                if loop.var is not ix.ZERO:
                    ids.setdefault(loop.var, digit)
    return ids


class _KernelEmitter:
    def __init__(self, kernel: KernelDescription) -> None:
        self._kernel = kernel
        steps: dict[Node, Node] = {
            fold.axis.var: ix.add(fold.axis.span.lo, path[-1].var) for fold, path in kernel.fold_paths.items()
        }
        self._ids = build.substitution({**_thread_ids(kernel), **steps})
        self._assume = build.substitution(kernel.assumptions)
        self.memory = KernelMemory(kernel, self._on_device)
        self._paths = {path[-1]: path for path in kernel.fold_paths.values()}
        self._computed_at: dict[KernelLoop, list[Realization]] = {}  # producers first, and without their siblings
        for each in kernel.realizations:
            self._paths[each.region.path[-1]] = each.region.path
            if not each.stages[0].is_sibling:
                self._computed_at.setdefault(each.region.path[-1], []).append(each)
        self._siblings_at: dict[KernelLoop, list[StageInstance]] = {}  # by the innermost loop that they share
        for instance in kernel.stages:
            if instance.is_sibling:
                self._siblings_at.setdefault(instance.outer[-1], []).append(instance)

    def _on_device(self, node: Node) -> Node:
        return self._assume(self._ids(node))

    def stage(self, instance: StageInstance) -> Body:
        """A stage, with all that is computed inside its loops."""
        if instance.nest.epilogue_inside is not None:
            last = instance.loops.index(instance.loop_at(instance.nest.epilogue_inside))
            return self._enclose(instance, {}, instance.loops[: last + 1], ())
        if instance.tile is not None:
            loops = TileLoops.of(instance)
            if inside := self._computed_at.get(loops.k_tiles):
                problem = (
                    "a tile stages its own operands, so a Func with updates can't be computed in its reduction loops"
                )
                choices = ["compute_at a loop outside them"]
                raise schedule_error(inside[0].compute_directive, problem, instance.nest, choices)
            tile = PlacedTile(instance, self.memory, self._on_device, self._kernel.target.can_alias_shared)
            return self._enclose(instance, {}, loops.outer, emit_tile(tile))
        at = Iteration(instance, self.memory, self._on_device)
        producers = {loop: [each.function for each in self._all_at(loop)] for loop in instance.loops}
        return StageEmitter(
            at=at,
            enclose=partial(self._enclose, instance, without_long_rows(instance, trimmed_extents(at, producers))),
            on_device=self._on_device,
            subgroup_size=self._kernel.workgroup.subgroup_size,
            is_new=self._is_new_to_window(instance),
            producers_inside=[
                each for loop in instance.loops[instance.reduction_start :] for each in self._all_at(loop)
            ],
        ).body()

    def _all_at(self, loop: KernelLoop) -> list[Realization]:
        """What is computed at a loop, siblings included."""
        functions = [
            function for each in self._computed_at.get(loop, ()) for function in (each.function, *each.siblings)
        ]
        return [self._kernel.realization_of[function] for function in functions]

    def _enclose(
        self, instance: StageInstance, extents: Mapping[KernelLoop, Node], loops: Sequence[KernelLoop], body: Body
    ) -> Body:
        """Puts `body` inside some of a stage's loops. Those in `extents` end early, there."""
        for loop in reversed(loops):
            if loop in extents and loop not in self._computed_at:
                body = without_branches(Iteration(instance, self.memory, self._on_device), loop, body)
            body = self._loop(loop, [*map(self.stage, self._siblings_at.get(loop, ())), body], extents.get(loop))
            if loop in extents:
                require_no_divergent_barrier(instance, loop, extents[loop], body)
        return body

    def value_of(self, scalar: Function) -> Node:
        """Reads a Function of rank 0."""
        return Iteration(self._kernel.root, self.memory, self._on_device).lower(scalar.calls(())[0])

    def has_used_rows(self) -> Node:
        at = Iteration(self._kernel.root, self.memory, self._on_device)
        return build.all_of(ix.less_equal(self._on_device(row), at.lower(last)) for row, last in self._kernel.used_rows)

    def _is_new_to_window(self, instance: StageInstance) -> Node:
        """The sliding window: the condition for a point that the last iteration of the compute level didn't store.

        It applies with store_at, where that level is a serial loop which moves the box forwards along one axis.
        """
        own = self._kernel.realization_of.get(instance.function)
        if own is None or own.region.outer_box is None or len(own.stages) > 1 or instance.nest.epilogue:
            return ix.TRUE
        loop, stage = own.region.path[-1], instance.nest.stage
        moving = [d for d, span in enumerate(own.region.box) if loop.var in span.lo.free]
        if not loop.repeats or len(moving) != 1 or instance.function.fold or own.prefetch_buffers:
            return ix.TRUE
        span = own.region.box[moving[0]]
        stride = ix.coefficient_of(span.lo, loop.var)
        if not stride or stride < 0 or not stage.is_pointwise:
            return ix.TRUE
        at = instance.coordinates[stage.indices[moving[0]]]
        return self._on_device(build.any_of((ix.less(loop.var, 1), ix.less(ix.sub(span.hi, stride), at))))

    def _loop(self, loop: KernelLoop, inner: list[Body], extent: Node | None = None) -> Body:
        """A loop whose body is the Functions computed at it, and then `inner`. It may end early, at `extent`."""
        producers, trimmed = self._computed_at.get(loop, []), replace(loop, extent=extent) if extent else loop
        if not producers and len(inner) == 1:
            return loop_around(trimmed, inner[0])
        prefetched = [each for each in producers if each.prefetch_buffers]
        halves = [self._split_for_prefetch(each, loop) for each in prefetched]
        fetch, commit = (joined(half[n] for half in halves) for n in (0, 1))
        parts = [part for each in producers if not each.prefetch_buffers for part in self._stages_of(each)]
        body = in_sequence(parts + inner, self.memory.communal)
        if prefetched:
            ahead = fetch_for(ix.add(loop.var, 1), fetch, loop.var, trimmed.extent)
            if any(isinstance(each, FragmentMultiply) for each in walk_statements(body)):
                ahead = fetch_next(fetch, loop.var, trimmed.extent)  # Matrix units stand idle around a branch.
            body = joined((commit, (Barrier(),), ahead, body))
        # The next iteration must not overwrite what slower threads are still reading. With two buffers it doesn't.
        single = [each.function for each in self._all_at(loop) if each.prefetch_buffers < 2]
        reused = [buffer for function in single for buffer in self.memory.communal_buffers(function)]
        path = self._paths.get(loop, ())
        if reused and any(each.repeats for each in path):
            body = joined((body, (barrier_for(reused),)))
        body = loop_around(trimmed, body)
        if any(each.prefetch_buffers == 2 for each in prefetched) and any(each.repeats for each in path[:-1]):
            body = joined((body, (Barrier(),)))
        return fetch_for(ix.ZERO, fetch, loop.var, trimmed.extent) + body if prefetched else body

    def _stages_of(self, realization: Realization) -> list[Body]:
        """A fold's states are only given their initial values here, and the last of them brings the fold's loop."""
        fold = realization.function.fold
        if fold is None or not realization.function.is_state:
            return [self.stage(instance) for instance in realization.stages]
        states = [each for each in self._kernel.realizations if each.function in fold.next_values]
        start = self.stage(realization.stages[0])
        return [start, self._fold(fold, states)] if realization is states[-1] else [start]

    def _fold(self, fold: FoldLoop, states: list[Realization]) -> Body:
        loop = self._kernel.fold_paths[fold][-1]
        copies = [self.stage(state.stages[1]) for state in states]
        shared = [buffer for state in states for buffer in self.memory.communal_buffers(state.function)]
        next_values = [each for each in self._kernel.stages if each.nest.destination in fold.next_values.values()]
        extent, holds = useful_steps(
            fold, loop, [Iteration(each, self.memory, self._on_device) for each in next_values]
        )
        # Nothing reads `stopped` if the condition has turned out to be a constant.
        stopped = fold.stopped if fold.stopped in self._kernel.realization_of and loop.repeats else None
        ends = (Break(self.value_of(stopped)),) if stopped else ()
        body = self._loop(loop, [*copies, (barrier_for(shared),) if shared else (), ends], extent)
        if holds is ix.TRUE:
            return body
        known = {holds: ix.TRUE}
        if extent is ix.ONE:  # No loop is left to bind the variable.
            known[loop.var] = ix.ZERO
        return map_expressions(body, build.substitution(known))

    def _split_for_prefetch(self, staged: Realization, loop: KernelLoop) -> tuple[Body, Body]:
        fill = joined(self._stages_of(staged))
        statements = list(walk_statements(fill))
        reads = {buffer for statement in statements for buffer in read_buffers(statement)}
        folds = [fold for fold, path in self._kernel.fold_paths.items() if path[-1] is loop]
        changing = {
            buffer
            for each in self._kernel.realizations
            if each.region.path[-1] is loop or each.function.fold in folds
            for buffer in self.memory.storage[each.function].buffers
        }
        if loop.role not in (Role.SERIAL, Role.UNROLLED):
            problem = f"it is computed at {loop.name}, which is not a serial loop"
        elif staged.region.space is not Space.SHARED or staged.region.outer_box is not None:
            problem = "it is not kept in shared memory at that loop"
        elif len(staged.function.stages) > 1 or staged.siblings:
            problem = "it is not one definition on its own"
        elif reads & changing or any(isinstance(statement, Barrier) for statement in statements):
            problem = "it needs another stage of the same iteration"
        else:
            return split_fill(fill, self.memory.storage[staged.function].buffers)
        problem = f"{staged.function.name} can't be fetched ahead: {problem}"
        choices = ['a staged copy, computed at a serial loop with store_in("shared")']
        raise schedule_error(staged.pipeline_directive, problem, staged.stages[0].nest, choices)
