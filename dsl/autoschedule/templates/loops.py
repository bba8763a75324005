"""Loop transformations: writes one stage's loop directives, and keeps track of its loops' names and likely extents.

    row, lane = loops.split(loops[x], 4, "lane")
    blocks, threads = loops.spread_over_threads([loops[y], row], 128)
    loops.bind(blocks, threads, vectorized=[lane])

Those lines write the `split`, `fuse`, `reorder`, `gpu_blocks`, `gpu_threads` and `vectorize` directives of a plain
pointwise kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from ...frontend.directives import Tail, axis_names
from ...frontend.func import Func
from ...frontend.schedule import Schedule
from ...frontend.variables import Var
from ...lower.analysis.algorithm import Axis
from ...tiling.integers import ceil_div, ceil_power
from ..analysis.estimates import SizeEstimates, fixed_extent
from ..analysis.loop_nests import FusedNest


@dataclass(frozen=True)
class LoopVar:
    name: str
    extent: int
    is_fixed: bool  # If not, the extent is only an estimate.
    reduction: bool = False

    @property
    def var(self) -> Var:
        return Var(self.name)

    @property
    def is_trivial(self) -> bool:
        return self.is_fixed and self.extent == 1


class StageLoops:
    """The loops of one definition of a Func. `current` lists them, from the outermost inwards."""

    def __init__(
        self, schedule: Schedule, source: Func, definition: int, loops: Iterable[LoopVar], partial_name: str = ""
    ) -> None:
        self.schedule, self.source = schedule, source
        self.stage = schedule[source].update(definition - 1) if definition else schedule[source]
        self.current = list(loops)
        self._partial_name = partial_name
        self._needs_reorder = False
        self._names = {loop.name for loop in self.current} | set(axis_names(source))

    @staticmethod
    def of(schedule: Schedule, nest: FusedNest, sizes: SizeEstimates) -> StageLoops:
        source = nest.stage.function.source
        assert isinstance(source, Func)
        loops = [
            LoopVar(axis.name, sizes.extent(axis), fixed_extent(axis) == sizes.extent(axis), axis.reduction)
            for axis in nest.stage.axes
        ]
        return StageLoops(schedule, source, nest.stage.number, loops, partial_results_name(nest))

    def __getitem__(self, axis: Axis) -> LoopVar:
        return next(loop for loop in self.current if loop.name == axis.name)

    def over(self, axes: Iterable[Axis]) -> list[LoopVar]:
        return [self[axis] for axis in axes]

    def split(
        self, loop: LoopVar, factor: int, inner_name: str, outer_name: str | None = None, tail: Tail = "guard"
    ) -> tuple[LoopVar, LoopVar]:
        """Returns the outer and the inner loop. The outer keeps the old name, unless it is given another."""
        name = self._unique(outer_name) if outer_name else loop.name
        outer = LoopVar(name, ceil_div(loop.extent, factor), loop.is_fixed, loop.reduction)
        inner = LoopVar(self._unique(inner_name), factor, True, loop.reduction)
        self.stage.split(loop.var, outer.var, inner.var, factor, tail=tail)
        position = self.current.index(loop)
        self.current[position : position + 1] = outer, inner
        return outer, inner

    def split_lanes(self, loop: LoopVar, lanes: int) -> tuple[LoopVar, list[LoopVar]]:
        """Returns the loop over vectors, and a list with the loop over their lanes, which is empty for one lane."""
        if lanes == 1:
            return loop, []
        outer, lane = self.split(loop, lanes, "lane")
        return outer, [lane]

    def split_if_needed(self, loop: LoopVar, factor: int, inner_name: str) -> tuple[list[LoopVar], list[LoopVar]]:
        """Like `split`, but it makes no loop of one iteration. So each part is a list, and one of them may be empty."""
        if factor == 1:
            return [loop], []
        if loop.is_fixed and loop.extent == factor:
            return [], [loop]
        outer, inner = self.split(loop, factor, inner_name)
        return [outer], [inner]

    def fuse(self, loops: Sequence[LoopVar], name: str, with_trivial: bool = False) -> LoopVar:
        """Returns one loop that covers all of these. Loops of one iteration are left where they are, by default."""
        fused, *rest = [loop for loop in loops if with_trivial or not loop.is_trivial] or loops[-1:]
        name = self._unique(name) if rest else name
        for inner in rest:
            both = LoopVar(name, fused.extent * inner.extent, fused.is_fixed and inner.is_fixed, inner.reduction)
            self.stage.fuse(fused.var, inner.var, both.var)
            first, second = sorted(map(self.current.index, (fused, inner)))
            self.current[first] = fused = both
            del self.current[second]
        return fused

    def spread_over_threads(self, loops: Sequence[LoopVar], threads: int) -> tuple[list[LoopVar], list[LoopVar]]:
        """Fuses these loops, and splits the result into a loop over workgroups and one over their threads."""
        point = self.fuse(loops, "point")
        threads = min(threads, ceil_power(point.extent)) if point.is_fixed else threads
        block, thread = self.split(point, threads, "thread", "block")
        return [block], [thread]

    def rfactor(self, loop: LoopVar) -> tuple[StageLoops, LoopVar]:
        """Moves the reduction into a new Func, which holds a partial result for each iteration of `loop`.

        Returns that Func's loops, and the pure loop among them that replaces `loop`. This stage is left to merge the
        partial results, so `loop` is its only reduction loop afterwards.
        """
        part = LoopVar(self._unique("part"), loop.extent, loop.is_fixed)
        source = self.stage.rfactor(loop.var, part.var, self._partial_name)
        partial = StageLoops(self.schedule, source, 1, [part if each == loop else each for each in self.current])
        partial._names |= self._names
        self.current = [each for each in self.current if not each.reduction] + [loop]
        self._needs_reorder = True  # Lowering may put the merge's loops in another order than `current` has.
        return partial, part

    def rfactor_to_kernel(self, loop: LoopVar) -> tuple[StageLoops, LoopVar]:
        """Like `rfactor`, with the partial results in device memory and a kernel of their own."""
        partial, part = self.rfactor(loop)
        self.schedule[partial.source].compute_root()
        return partial, part

    def bind(
        self,
        blocks: Sequence[LoopVar] = (),
        threads: Sequence[LoopVar] = (),
        serial: Sequence[LoopVar] = (),
        unrolled: Sequence[LoopVar] = (),
        vectorized: Sequence[LoopVar] = (),
    ) -> None:
        """Puts the loops in this order, and gives each its role. A loop in both `serial` and `unrolled` is unrolled.

        A pure loop that isn't named goes outermost. A reduction loop that isn't named goes just inside the threads.
        """
        inner = list(dict.fromkeys((*serial, *unrolled, *vectorized)))
        unnamed = [loop for loop in self.current if loop not in (*blocks, *threads, *inner)]
        outermost = [loop for loop in unnamed if not loop.reduction]
        order = [*outermost, *blocks, *threads, *[loop for loop in unnamed if loop.reduction], *inner]
        if order != self.current or self._needs_reorder:
            self.stage.reorder(*[loop.var for loop in order])
            self.current = order
        if blocks:
            self.stage.gpu_blocks(*[loop.var for loop in (*outermost, *blocks)])
        if threads:
            self.stage.gpu_threads(*[loop.var for loop in threads])
        for loop in unrolled:
            self.stage.unroll(loop.var)
        for loop in vectorized:
            self.stage.vectorize(loop.var)

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def partial_results_name(nest: FusedNest) -> str:
    """The name for the Func of partial results, in case this nest's reduction is factored."""
    return f"{nest.stage.function.name}_partial{nest.stage.number - 1 or ''}"


def trip_count(loops: Iterable[LoopVar]) -> int:
    return prod(loop.extent for loop in loops)
