"""The description of a kernel: all that the schedule decided about it, with bounds inferred, and not yet any code.

A description never changes once it is made. Emission turns it into statements, and `explain` prints it.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from pumice.runtime.target import Target

from ...frontend.directives import Directive
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Box, Interval
from ...ir.buffers import Space
from ...ir.node import Node
from ..analysis.algorithm import Axis, FoldLoop, Function
from ..plan.loops import SEQUENTIAL_ROLES, THREAD_ROLES, Loop, LoopNest, Role
from .layouts import DenseStorage, Layout
from .thread_groups import ThreadGroup, Workgroup
from .tile_shapes import TileShape


@dataclass(frozen=True, eq=False)
class KernelLoop:
    """One loop of a kernel, with its variable. `group` is the threads that run its body together."""

    origin: Loop
    role: Role
    extent: Node
    var: Node  # zero if the extent is 1
    group: ThreadGroup
    fold_axis: Axis | None = None  # what it steps along, if it is a fold's loop

    @staticmethod
    def new(origin: Loop, role: Role, extent: Node, depth: int, group: ThreadGroup) -> KernelLoop:
        var = ix.ZERO if extent is ix.ONE else ix.variable(origin.name, extent, 1 if role is Role.BLOCK else 2 + depth)
        return KernelLoop(origin, role, extent, var, group)

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def reduction(self) -> bool:
        return self.origin.reduction

    @cached_property
    def span(self) -> Interval:
        return Interval.sized(0, self.extent)

    @property
    def repeats(self) -> bool:
        """Whether one thread runs its body more than once."""
        return self.role in SEQUENTIAL_ROLES and self.extent is not ix.ONE


LoopPath = tuple[KernelLoop, ...]  # nested loops, outermost first
Unpadded = tuple[Mapping[Node, Node], Mapping[Node, Node]]  # coordinates, and what their stand-in variables are


@dataclass(frozen=True, eq=False)
class StageInstance:
    """One stage in a kernel: its nest, fitted to a thread group, over the `spans` of its axes that are needed there."""

    function: Function  # the one whose placement it belongs to
    nest: LoopNest
    spans: Mapping[Axis, Interval]
    group: ThreadGroup
    outer: LoopPath  # the loops of its consumers that it is computed inside
    # Its own loops. The first is nameless and runs once, so that even a nest without loops has an inside.
    loops: LoopPath
    is_sibling: bool  # whether the first loops of its nest are another stage's, at the end of `outer`
    tile: TileShape | None
    operand_buffers: int  # for a tile, 2 if its operands are double buffered
    loop_of: Mapping[Loop, KernelLoop]  # for each loop of the nest, shared ones included
    extents: Mapping[Loop, Node]  # of every loop that the nest has or had
    storage_directive: Directive | None

    @property
    def path(self) -> LoopPath:
        return (*self.outer, *self.loops)

    @cached_property
    def threads(self) -> LoopPath:
        """Its thread loops, hardware x last."""
        return tuple(self.loop_of[loop] for loop in self.nest.hardware_order(*THREAD_ROLES))

    @cached_property
    def reduction_start(self) -> int:
        """The position in `loops` of the outermost one that its accumulators must outlive."""
        stepping = (n for n, loop in enumerate(self.loops) if loop.reduction and loop.role is not Role.BLOCK)
        return next(stepping, len(self.loops))

    @cached_property
    def _offsets_and_guards(self) -> tuple[dict[Axis, Node], list[tuple[Loop, Node]]]:
        return self.nest.offsets({origin: loop.var for origin, loop in self.loop_of.items()}, self.extents)

    @cached_property
    def coordinates(self) -> Mapping[Node, Node]:
        """The variable of each of the stage's axes, in terms of the kernel's loops."""
        return {axis.var: ix.add(self.spans[axis].lo, at) for axis, at in self._offsets_and_guards[0].items()}

    @cached_property
    def guards(self) -> tuple[tuple[Loop, Node], ...]:
        """The conditions that keep it inside its spans, where a split doesn't divide or a sibling's loop is longer."""
        longer = [(origin, loop) for origin, loop in self.loop_of.items() if loop.extent is not self.extents[origin]]
        return *self._offsets_and_guards[1], *[(o, ix.less(loop.var, self.extents[o])) for o, loop in longer]

    def unpadded_coordinates(self, fixed: Set[Node] = frozenset()) -> Unpadded:
        """Coordinates that ignore the padding of a tile, and what the stand-in variables in them really are.

        A tile of 20 rows may be padded to 32 to suit the matrix units, and guards then stop the extra rows. Here the
        row is a new variable below 20, so that bounds and simplifications don't depend on the device. A loop that a
        `fixed` variable is part of stays as it is.
        """
        own = frozenset(loop.var for loop in self.loop_of.values() if loop.var in fixed)
        if own not in self._unpadded:
            self._unpadded[own] = self._find_unpadded(own)
        return self._unpadded[own]

    @cached_property
    def _unpadded(self) -> dict[frozenset[Node], Unpadded]:
        return {}

    def _find_unpadded(self, fixed: Set[Node]) -> Unpadded:
        actual: dict[Node, Node] = {}

        def stand_in(counter: Node, extent: Node) -> Node:
            if counter.hi < extent.lo or not fixed.isdisjoint(counter.free):
                return counter
            if extent is ix.ONE:
                return ix.ZERO
            var = ix.variable("inside", extent, len(self.path))
            actual[var] = build.substitute(counter, actual)
            return var

        counters = {origin: loop.var for origin, loop in self.loop_of.items()}
        offsets, _ = self.nest.offsets(counters, self.extents, stand_in)
        return {axis.var: ix.add(self.spans[axis].lo, offset) for axis, offset in offsets.items()}, actual

    def inside_guards(self, value: Node) -> Node:
        """`value` in terms of the loops, simplified as if no tile were padded."""
        coordinates, actual = self.unpadded_coordinates()
        return build.substitute(build.substitute(value, coordinates), actual)

    def loop_at(self, origin: Loop | None) -> KernelLoop:
        """The innermost loop that `origin` has become part of, or with None the innermost of all."""
        return self.loops[-1] if origin is None else self.loop_of[self.nest.successor(origin)]


@dataclass(frozen=True)
class ComputeRegion:
    """Where in a kernel a Function is computed, by which threads, and over what box in each iteration there."""

    path: LoopPath
    box: Box
    outer_box: Box | None  # with store_at, the larger box that its storage holds
    space: Space
    group: ThreadGroup
    is_private: bool  # whether each thread computes a copy of its own

    @property
    def stored_box(self) -> Box:
        return self.box if self.outer_box is None else self.outer_box


@dataclass(frozen=True, eq=False)
class Realization:
    """A Function that is computed and stored inside a kernel."""

    function: Function
    region: ComputeRegion
    stages: tuple[StageInstance, ...]
    # Its storage is either dense, or spread over threads' registers as the loops of `register_owner` are.
    layout: Layout | None
    register_owner: StageInstance | None
    has_lanes: bool  # whether it is in the registers of lanes, which may read each other's
    siblings: tuple[Function, ...]  # those that share its loops
    prefetch_buffers: int  # what `pipeline` gave it, or 0
    compute_directive: Directive | None
    storage_directive: Directive | None
    pipeline_directive: Directive | None


@dataclass(frozen=True, eq=False)
class KernelDescription:
    name: str
    target: Target  # which all the kernels of a program share
    workgroup: Workgroup
    root: StageInstance
    stages: tuple[StageInstance, ...]  # all of them, the root first and consumers before producers
    realizations: tuple[Realization, ...]  # producers first
    fold_paths: Mapping[FoldLoop, LoopPath]  # for each fold inside the kernel, the loops down to its own
    device_storage: Mapping[Function, DenseStorage]  # for all else that it reads or writes
    runs: Node  # the host condition under which it is dispatched
    assumptions: Mapping[Node, Node]  # replacements that are right in those calls, from `specialize`
    skipped_if: tuple[Function, ...] = ()  # the states that say whether the host's folds around it have stopped
    # A workgroup runs only if the first of each pair, which is its first index on some axis, is at most the second.
    used_rows: tuple[tuple[Node, Node], ...] = ()
    wide_sums_are_short: bool = False  # whether stages with several accumulators need no second ones in those calls

    @cached_property
    def realization_of(self) -> Mapping[Function, Realization]:
        return {each.function: each for each in self.realizations}

    @cached_property
    def block_loops(self) -> tuple[LoopPath, LoopPath, LoopPath]:
        """The block loops along the grid's x, y and z. Those beyond the third are all fused into z."""
        loops = tuple(self.root.loop_of[origin] for origin in self.root.nest.hardware_order(Role.BLOCK))
        return loops[-1:], loops[-2:-1], loops[:-2]
