"""The loops of one stage, and the splits and fuses that relate them to its axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum

from ...frontend.schedule import Directive
from ...ir import index as ix
from ...ir.node import Node
from ..analysis.fields import Axis, Field, Stage


class Role(Enum):
    """How a loop runs. Nothing ever depends on a loop's name."""

    SERIAL = "for"
    UNROLLED = "unroll"
    VECTORIZED = "vectorize"
    BLOCK = "gpu_blocks"
    THREAD = "gpu_threads"
    SUBGROUP = "gpu_subgroups"
    LANE = "gpu_lanes"
    TILE = "tensorize"
    MATRIX = "gpu_matrix"


THREAD_ROLES = (Role.SUBGROUP, Role.THREAD, Role.LANE)  # from the high digits of an invocation's number to the low
UNROLLED_ROLES = (Role.UNROLLED, Role.VECTORIZED)
SEQUENTIAL_ROLES = (Role.SERIAL, *UNROLLED_ROLES)


@dataclass(frozen=True, eq=False)
class Loop:
    name: str
    reduction: bool = False


@dataclass(frozen=True)
class Split:
    parent: Loop
    outer: Loop
    inner: Loop
    factor: int
    tail: str = "guard"


@dataclass(frozen=True)
class Fuse:
    outer: Loop
    inner: Loop
    fused: Loop


@dataclass(frozen=True)
class Tile:
    """Three loops that together are one small matrix product."""

    row: Loop
    column: Loop
    depth: Loop
    directive: Directive
    matrix_units: bool
    subgroups: tuple[int, ...] | None


class Nest:
    """A stage and its loops, outermost first.

    A reduction may carry its `initial` values, and `final` ones: an epilogue, stored to `target` in place of its own.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.roots: dict[Axis, Loop] = {axis: Loop(axis.name, axis.reduction) for axis in stage.axes}
        self.loops = list(self.roots.values())
        self.steps: list[Split | Fuse] = []
        self.roles: dict[Loop, Role] = {}
        self.origins: dict[Loop, Directive] = {}  # the directive that gave each loop its role
        self.bound_together: list[tuple[Loop, ...]] = []
        self.scheduled = False
        self.reordered = False  # whether reduction steps have left their defined order
        self.atomic: Directive | None = None
        self.tile: Tile | None = None
        self.initial: tuple[Node, ...] | None = None
        self.final: tuple[Node, ...] | None = None
        self.target: Field = stage.field
        self.target_indices = stage.indices
        self.matrix: tuple[Loop, ...] = ()  # the row, and perhaps the column, that are laid out like a tile's
        self.replicas: dict[Loop, int] = {}  # thread loops that only repeat the same work, and their extents
        self.replaced_from: Loop | None = None  # inside this loop, a producer computes this stage as its epilogue

    def copy(self) -> Nest:
        other = copy(self)
        other.loops, other.steps, other.roles = list(self.loops), list(self.steps), dict(self.roles)
        other.roots, other.bound_together = dict(self.roots), list(self.bound_together)
        return other

    def role(self, loop: Loop) -> Role:
        return self.roles.get(loop, Role.SERIAL)

    def having(self, *roles: Role) -> list[Loop]:
        return [loop for loop in self.loops if self.role(loop) in roles]

    def named(self, name: str) -> Loop | None:
        return next((loop for loop in self.loops if loop.name == name), None)

    def hardware_order(self, *roles: Role) -> list[Loop]:
        """Loops with these roles, hardware x last. Loops bound in one call keep the order that it gave them."""
        loops = sorted(self.having(*roles), key=lambda loop: roles.index(self.role(loop)))
        for group in self.bound_together:
            loops = _permuted(loops, [loop for loop in group if loop in loops])
        return loops

    def split(
        self, loop: Loop, outer_name: str, inner_name: str, factor: int, tail: str = "guard"
    ) -> tuple[Loop, Loop]:
        step = Split(loop, Loop(outer_name, loop.reduction), Loop(inner_name, loop.reduction), factor, tail)
        self._apply(step)
        return step.outer, step.inner

    def fuse(self, loops: Sequence[Loop], name: str | None = None) -> Loop:
        """One loop for all of these, the first outermost, in the place of whichever is outermost now."""
        fused = loops[0]
        for inner in loops[1:]:
            step = Fuse(fused, inner, Loop(name or f"{fused.name}.{inner.name}", inner.reduction))
            self._apply(step)
            fused = step.fused
        return fused

    def add_replicas(self, count: int, position: int = 0) -> Loop:
        loop = Loop("replica")
        self.loops.insert(position, loop)
        self.replicas = self.replicas | {loop: count}
        return loop

    def _apply(self, step: Split | Fuse) -> None:
        self.steps.append(step)
        if isinstance(step, Split):
            position = self.loops.index(step.parent)
            self.loops[position : position + 1] = [step.outer, step.inner]
        else:
            first, second = sorted(map(self.loops.index, (step.outer, step.inner)))
            self.loops[first] = step.fused
            del self.loops[second]

    def reorder(self, loops: Sequence[Loop]) -> None:
        self.loops = _permuted(self.loops, loops)

    def successor(self, loop: Loop) -> Loop:
        """The innermost of today's loops that `loop` has become part of."""
        for step in self.steps:
            if isinstance(step, Split) and step.parent is loop:
                loop = step.inner
            elif isinstance(step, Fuse) and loop in (step.outer, step.inner):
                loop = step.fused
        return loop

    def axes_of(self, loop: Loop) -> set[Axis]:
        sources = {loop}
        for step in reversed(self.steps):
            if isinstance(step, Split) and not sources.isdisjoint((step.outer, step.inner)):
                sources.add(step.parent)
            elif isinstance(step, Fuse) and step.fused in sources:
                sources.update((step.outer, step.inner))
        return {axis for axis, root in self.roots.items() if root in sources}

    def keeps_reduction_order(self) -> bool:
        order = [loop for loop in self.roots.values() if loop.reduction]
        for step in self.steps:
            if isinstance(step, Split) and step.parent.reduction:
                position = order.index(step.parent)
                order[position : position + 1] = [step.outer, step.inner]
            elif isinstance(step, Fuse) and step.fused.reduction:
                position = order.index(step.outer)
                if order[position + 1 : position + 2] != [step.inner]:
                    return False
                order[position : position + 2] = [step.fused]
        return order == [loop for loop in self.loops if loop.reduction]

    def may_inherit(self) -> bool:
        """Whether its directives so far bind nothing to the device, and leave the loops of its Vars as they were."""
        pure = [loop for axis, loop in self.roots.items() if axis.dimension is not None]
        is_sequential = self.having(*SEQUENTIAL_ROLES) == self.loops and not self.matrix
        untouched = self.loops[: len(pure)] == pure and self.roles.keys().isdisjoint(pure)
        return is_sequential and untouched and (not self.scheduled or len(pure) < len(self.loops))

    def inherit(self, model: Nest) -> None:
        """Takes the pure loops of another stage of the same shape, with its own RVars inside all but unrolled ones."""
        theirs = {axis.dimension: loop for axis, loop in model.roots.items() if axis.dimension is not None}
        taken = {loop: theirs[axis.dimension] for axis, loop in self.roots.items() if axis.dimension in theirs}
        self.roots = {axis: taken.get(loop, loop) for axis, loop in self.roots.items()}
        self.loops = [taken.get(loop, loop) for loop in self.loops]
        for step in model.steps:
            if isinstance(step, Split) and step.parent in self.loops:
                self._apply(replace(step, tail="guard") if self.stage.number else step)
            elif isinstance(step, Fuse) and step.outer in self.loops and step.inner in self.loops:
                self._apply(step)
        shared = [loop for loop in model.loops if loop in self.loops]
        self.roles |= {loop: model.role(loop) for loop in shared if model.role(loop) is not Role.TILE}
        self.origins, self.bound_together = self.origins | model.origins, self.bound_together + model.bound_together
        self.matrix = tuple(loop for loop in model.matrix if loop in shared)
        cut = len(shared)
        while cut and self.role(shared[cut - 1]) in UNROLLED_ROLES:
            cut -= 1
        self.loops = shared[:cut] + [loop for loop in self.loops if loop not in shared] + shared[cut:]
        self.scheduled = True

    def extents(self, of_axes: Mapping[Axis, Node]) -> dict[Loop, Node]:
        """The extent of every loop that there is or has been."""
        # A Var's range is never empty in a stage that runs. An RVar's may be, and two negatives must not multiply.
        extents = {
            loop: ix.maximum(of_axes[axis], 0) if axis.dimension is None else of_axes[axis]
            for axis, loop in self.roots.items()
        }
        extents |= {loop: ix.const(count) for loop, count in self.replicas.items()}
        for step in self.steps:
            if isinstance(step, Split):
                extents[step.outer] = ix.ceildiv(extents[step.parent], step.factor)
                extents[step.inner] = ix.const(step.factor)
            else:
                extents[step.fused] = ix.mul(extents[step.outer], extents[step.inner])
        return extents

    def offsets(
        self,
        counters: Mapping[Loop, Node],
        extents: Mapping[Loop, Node],
        stand_in: Callable[[Node, Node], Node] | None = None,
    ) -> tuple[dict[Axis, Node], list[tuple[Loop, Node]]]:
        """How far along each axis these loop counters are, and the guards on partial tiles, each with its loop.

        `stand_in(counter, extent)` replaces the counter of each inner or gpu_matrix loop that was split again.
        """
        at, guards = dict(counters), []
        inners = {step.inner for step in self.steps if isinstance(step, Split)} if stand_in else ()
        for step in reversed(self.steps):
            if isinstance(step, Fuse):
                size = extents[step.inner]
                at[step.outer], at[step.inner] = ix.floordiv(at[step.fused], size), ix.mod(at[step.fused], size)
                continue
            start, whole = ix.mul(at[step.outer], step.factor), extents[step.parent]
            if step.tail == "shift":
                start = ix.minimum(start, ix.maximum(ix.sub(whole, step.factor), 0))
            at[step.parent] = ix.add(start, at[step.inner])
            # A rounded axis is stopped by the end of its storage alone.
            if step.tail != "round" or step.parent not in self.roots.values():
                guards.append((step.parent, ix.less(at[step.parent], whole)))
            if stand_in and (step.parent in inners or step.parent in self.matrix):
                at[step.parent] = stand_in(at[step.parent], whole)
        return {axis: at[loop] for axis, loop in self.roots.items()}, guards

    def counters(self, offsets: Mapping[Axis, Node], extents: Mapping[Loop, Node]) -> dict[Loop, Node]:
        """The inverse of `offsets`, for those loops that these axes determine."""
        at = {self.roots[axis]: offset for axis, offset in offsets.items()}
        for step in self.steps:
            if isinstance(step, Split) and step.parent in at:
                whole = at[step.parent]
                at[step.outer], at[step.inner] = ix.floordiv(whole, step.factor), ix.mod(whole, step.factor)
            elif isinstance(step, Fuse) and step.outer in at and step.inner in at:
                at[step.fused] = ix.add(ix.mul(at[step.outer], extents[step.inner]), at[step.inner])
        return at

    def describe(self) -> str:
        lines = [f"{self.stage.name}:"]
        lines += [f"{'  ' * depth}{self.role(loop).value} {loop.name}" for depth, loop in enumerate(self.loops, 1)]
        return "\n".join(lines)


def _permuted(loops: Iterable[Loop], order: Sequence[Loop]) -> list[Loop]:
    replacements = iter(order)
    return [next(replacements) if loop in order else loop for loop in loops]
