"""The loops of one stage, and the splits and fuses that relate them to its axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import FrozenInstanceError, dataclass, field, replace
from enum import Enum
from typing import NoReturn

from ...frontend.directives import Directive
from ...ir import index as ix
from ...ir.expressions import Call, calls_in
from ...ir.node import Node
from ..analysis.algorithm import Axis, Function, Stage


class Role(Enum):
    """How a loop runs. The values are the directives that give each role. Nothing ever depends on a loop's name."""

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
    """The iterations of a `reduction` loop depend on each other. Those of a pure loop don't."""

    name: str = field(compare=False)
    reduction: bool = False


@dataclass(frozen=True)
class Split:
    """parent = outer * factor + inner"""

    parent: Loop
    outer: Loop
    inner: Loop
    factor: int
    tail: str = "guard"


@dataclass(frozen=True)
class Fuse:
    """fused = outer * (the extent of inner) + inner"""

    outer: Loop
    inner: Loop
    fused: Loop


@dataclass(frozen=True)
class TensorizedLoops:
    """Three loops that together are one small matrix product: its M, N and K."""

    row: Loop
    column: Loop
    depth: Loop
    directive: Directive = field(compare=False)
    matrix_units: bool
    subgroups: tuple[int, ...] | None


@dataclass(frozen=True)
class BalanceRequest:
    """What `balance` asked for."""

    loop: Loop
    iterations: int
    directive: Directive = field(compare=False)


@dataclass(eq=False)
class LoopNest:
    """A stage and its loops. It starts with a loop for each axis, and directives split, fuse, reorder and bind them.

    The earlier loops are remembered in `splits`, so `offsets` can work out each axis from today's loops.

    A reduction may have two neighbouring stages fused into it. `initial` is then its starting value, and `epilogue` is
    its consumer's value, which it stores at `destination[destination_indices]` in place of its own.
    """

    stage: Stage
    roots: Mapping[Axis, Loop]  # the loop that each axis started as
    loops: tuple[Loop, ...]  # outermost first
    destination: Function
    destination_indices: tuple[Node, ...]
    splits: tuple[Split | Fuse, ...] = ()
    roles: Mapping[Loop, Role] = field(default_factory=dict)
    origins: Mapping[Loop, Directive] = field(default_factory=dict, compare=False)  # what gave each loop its role
    bound_together: tuple[tuple[Loop, ...], ...] = ()  # the loops of each binding directive, in its own order
    history: tuple[Directive, ...] = field(default=(), compare=False)  # the directives on its loops so far
    scheduled: bool = False  # whether any directive has touched its loops
    reordered: bool = False  # whether reduction steps have left their defined order
    atomic: bool = False
    deterministic: Directive | None = field(default=None, compare=False)  # what asked for `expand_scatters`
    balanced: BalanceRequest | None = None
    factored: Loop | None = None  # the one that `hoist_factors` named
    loads_early: bool = False
    tile: TensorizedLoops | None = None
    matrix: tuple[Loop, ...] = ()  # the row, and perhaps the column, that gpu_matrix lays out like a tile's
    replicas: Mapping[Loop, int] = field(default_factory=dict)  # thread loops that only repeat work, with their extents
    initial: tuple[Node, ...] | None = None
    epilogue: tuple[Node, ...] | None = None
    epilogue_inside: Loop | None = None  # inside this loop, a producer computes this stage as its epilogue

    @staticmethod
    def of(stage: Stage) -> LoopNest:
        roots = {axis: Loop(axis.name, axis.reduction) for axis in stage.axes}
        return LoopNest(stage, roots, tuple(roots.values()), stage.function, stage.indices)

    def copy(self) -> LoopNest:
        """Changes replace a field's value and never alter it, so the copy may share them all."""
        return copy(self)

    def frozen(self) -> LoopNest:
        other = object.__new__(_FrozenLoopNest)
        vars(other).update(vars(self))
        return other

    def role(self, loop: Loop) -> Role:
        return self.roles.get(loop, Role.SERIAL)

    def having(self, *roles: Role) -> list[Loop]:
        return [loop for loop in self.loops if self.role(loop) in roles]

    def named(self, name: str) -> Loop | None:
        return next((loop for loop in self.loops if loop.name == name), None)

    def hardware_order(self, *roles: Role) -> tuple[Loop, ...]:
        """Loops with these roles, hardware x last. Loops bound in one call keep the order that it gave them."""
        loops = tuple(sorted(self.having(*roles), key=lambda loop: roles.index(self.role(loop))))
        for group in self.bound_together:
            loops = _permuted(loops, [loop for loop in group if loop in loops])
        return loops

    def bind(self, loops: Iterable[Loop], role: Role) -> None:
        self.roles = {**self.roles, **dict.fromkeys(loops, role)}

    def split(
        self, loop: Loop, outer_name: str, inner_name: str, factor: int, tail: str = "guard"
    ) -> tuple[Loop, Loop]:
        split = Split(loop, Loop(outer_name, loop.reduction), Loop(inner_name, loop.reduction), factor, tail)
        self._apply(split)
        return split.outer, split.inner

    def fuse(self, loops: Sequence[Loop], name: str | None = None) -> Loop:
        """One loop for all of these, the first outermost, in the place of whichever is outermost now."""
        fused = loops[0]
        for inner in loops[1:]:
            fuse = Fuse(fused, inner, Loop(name or f"{fused.name}.{inner.name}", inner.reduction))
            self._apply(fuse)
            fused = fuse.fused
        return fused

    def add_replicas(self, count: int, position: int = 0) -> Loop:
        loop = Loop("replica")
        self.loops = (*self.loops[:position], loop, *self.loops[position:])
        self.replicas = {**self.replicas, loop: count}
        return loop

    def _apply(self, change: Split | Fuse) -> None:
        loops = list(self.loops)
        if isinstance(change, Split):
            position = loops.index(change.parent)
            loops[position : position + 1] = [change.outer, change.inner]
        else:
            first, second = sorted(map(loops.index, (change.outer, change.inner)))
            loops[first] = change.fused
            del loops[second]
        self.loops, self.splits = tuple(loops), (*self.splits, change)

    def reorder(self, loops: Sequence[Loop]) -> None:
        """Puts these loops in this order, in the places that they hold between them."""
        self.loops = _permuted(self.loops, loops)

    def move_innermost(self, loops: Sequence[Loop]) -> None:
        self.loops = (*[loop for loop in self.loops if loop not in loops], *loops)

    def successor(self, loop: Loop) -> Loop:
        """The innermost of today's loops that `loop` has become part of."""
        for change in self.splits:
            if isinstance(change, Split) and change.parent is loop:
                loop = change.inner
            elif isinstance(change, Fuse) and loop in (change.outer, change.inner):
                loop = change.fused
        return loop

    def axes_of(self, loop: Loop) -> set[Axis]:
        """The axes that move when `loop` does."""
        sources = {loop}
        for change in reversed(self.splits):
            if isinstance(change, Split) and not sources.isdisjoint((change.outer, change.inner)):
                sources.add(change.parent)
            elif isinstance(change, Fuse) and change.fused in sources:
                sources.update((change.outer, change.inner))
        return {axis for axis, root in self.roots.items() if root in sources}

    def keeps_reduction_order(self) -> bool:
        return self.reduction_order() == [loop for loop in self.loops if loop.reduction]

    def reduction_order(self) -> list[Loop] | None:
        """The order of its reduction loops that takes the steps as they are defined, or None if no order does."""
        order = [loop for loop in self.roots.values() if loop.reduction]
        for change in self.splits:
            if isinstance(change, Split) and change.parent.reduction:
                position = order.index(change.parent)
                order[position : position + 1] = [change.outer, change.inner]
            elif isinstance(change, Fuse) and change.fused.reduction:
                position = order.index(change.outer)
                if order[position + 1 : position + 2] != [change.inner]:
                    return None
                order[position : position + 2] = [change.fused]
        return order

    def may_inherit(self) -> bool:
        """Whether its directives so far bind nothing to the device, and leave the loops of its Vars as they were."""
        pure = tuple(loop for axis, loop in self.roots.items() if axis.dimension is not None)
        is_sequential = len(self.having(*SEQUENTIAL_ROLES)) == len(self.loops) and not self.matrix
        untouched = self.loops[: len(pure)] == pure and self.roles.keys().isdisjoint(pure)
        return is_sequential and untouched and (not self.scheduled or len(pure) < len(self.loops))

    def inherit(self, model: LoopNest) -> None:
        """Takes the pure loops of another stage of the same shape, with their splits and roles.

        Its own reduction loops go inside those, but outside the innermost unrolled ones, so that a thread's small tile
        of accumulators shares each step's loads.
        """
        theirs = {axis.dimension: loop for axis, loop in model.roots.items() if axis.dimension is not None}
        taken = {loop: theirs[axis.dimension] for axis, loop in self.roots.items() if axis.dimension in theirs}
        self.roots = {axis: taken.get(loop, loop) for axis, loop in self.roots.items()}
        self.loops = tuple(taken.get(loop, loop) for loop in self.loops)
        for change in model.splits:
            if isinstance(change, Split) and change.parent in self.loops:
                self._apply(replace(change, tail="guard") if self.stage.number else change)
            elif isinstance(change, Fuse) and change.outer in self.loops and change.inner in self.loops:
                self._apply(change)
        shared = [loop for loop in model.loops if loop in self.loops]
        self.roles = {**self.roles, **{loop: model.role(loop) for loop in shared if model.role(loop) is not Role.TILE}}
        self.origins = {**self.origins, **model.origins}
        self.bound_together += model.bound_together
        self.matrix = tuple(loop for loop in model.matrix if loop in shared)
        cut = len(shared)
        while cut and self.role(shared[cut - 1]) in UNROLLED_ROLES:
            cut -= 1
        self.loops = (*shared[:cut], *[loop for loop in self.loops if loop not in shared], *shared[cut:])
        self.scheduled = True

    def extents(self, of_axes: Mapping[Axis, Node]) -> dict[Loop, Node]:
        """The extent of every loop that there is or has been, given those of the axes."""
        # A Var's range is never empty in a stage that runs. An RVar's may be, and two negatives must not multiply.
        extents = {
            loop: ix.maximum(of_axes[axis], 0) if axis.dimension is None else of_axes[axis]
            for axis, loop in self.roots.items()
        }
        extents |= {loop: ix.const(count) for loop, count in self.replicas.items()}
        for change in self.splits:
            if isinstance(change, Split):
                extents[change.outer] = ix.ceildiv(extents[change.parent], change.factor)
                extents[change.inner] = ix.const(change.factor)
            else:
                extents[change.fused] = ix.mul(extents[change.outer], extents[change.inner])
        return extents

    def offsets(
        self,
        counters: Mapping[Loop, Node],
        extents: Mapping[Loop, Node],
        stand_in: Callable[[Node, Node], Node] | None = None,
    ) -> tuple[dict[Axis, Node], list[tuple[Loop, Node]]]:
        """How far along each axis these loop counters are, and the guards for partial tiles, each with its loop.

        After `split(x, xo, xi, 8)` of an axis of extent W, the offset is `8*xo + xi` and the guard `8*xo + xi < W`.
        `stand_in(counter, extent)` replaces the counter of each inner or gpu_matrix loop that was split again.
        """
        at, guards = dict(counters), []
        inners = {change.inner for change in self.splits if isinstance(change, Split)} if stand_in else ()
        for change in reversed(self.splits):
            if isinstance(change, Fuse):
                fused, size = at[change.fused], extents[change.inner]
                at[change.outer], at[change.inner] = ix.floordiv(fused, size), ix.mod(fused, size)
                continue
            start, whole = ix.mul(at[change.outer], change.factor), extents[change.parent]
            if change.tail == "shift":
                start = ix.minimum(start, ix.maximum(ix.sub(whole, change.factor), 0))
            at[change.parent] = ix.add(start, at[change.inner])
            # A rounded axis is stopped by the end of its storage alone.
            if change.tail != "round" or change.parent not in self.roots.values():
                guards.append((change.parent, ix.less(at[change.parent], whole)))
            if stand_in and (change.parent in inners or change.parent in self.matrix):
                at[change.parent] = stand_in(at[change.parent], whole)
        return {axis: at[loop] for axis, loop in self.roots.items()}, guards

    def counters(self, offsets: Mapping[Axis, Node], extents: Mapping[Loop, Node]) -> dict[Loop, Node]:
        """The inverse of `offsets`, for those loops that these axes determine."""
        at = {self.roots[axis]: offset for axis, offset in offsets.items()}
        for change in self.splits:
            if isinstance(change, Split) and change.parent in at:
                whole = at[change.parent]
                at[change.outer], at[change.inner] = ix.floordiv(whole, change.factor), ix.mod(whole, change.factor)
            elif isinstance(change, Fuse) and change.outer in at and change.inner in at:
                at[change.fused] = ix.add(ix.mul(at[change.outer], extents[change.inner]), at[change.inner])
        return at

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (*self.stage.expressions, *(self.initial or ()), *(self.epilogue or ()))

    def calls_outside_reduction(self) -> list[Call[Function]]:
        """What its initial value and its epilogue read."""
        return calls_in((*(self.initial or ()), *(self.epilogue or ())))

    def calls(self) -> list[Call[Function]]:
        return self.stage.calls + self.calls_outside_reduction()

    def producers(self) -> list[Function]:
        called = dict.fromkeys(call.callee for call in self.calls())
        return [function for function in called if function is not self.stage.function]

    def format(self) -> str:
        lines = [f"{self.stage.name}:"]
        lines += [f"{'  ' * depth}{self.role(loop).value} {loop.name}" for depth, loop in enumerate(self.loops, 1)]
        return "\n".join(lines)


class _FrozenLoopNest(LoopNest):
    """The nests in a kernel's description are of this kind, so nothing that reads one can change it."""

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"the loops of {self.stage.name} are final")


def _permuted(loops: Iterable[Loop], order: Sequence[Loop]) -> tuple[Loop, ...]:
    replacements = iter(order)
    return tuple(next(replacements) if loop in order else loop for loop in loops)
