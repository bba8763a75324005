"""Writes the loop directives of one stage, keeping track of its loops' names and likely extents."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from ...frontend.func import Func
from ...frontend.schedule import Schedule
from ...frontend.variables import Var
from ...lower.analysis.fields import Axis
from ..analysis.estimates import Sizes, fixed_extent
from ..analysis.loop_nests import Work
from ..machine import ceil_div


@dataclass(frozen=True)
class Loop:
    name: str
    extent: int
    is_fixed: bool  # or else the extent is an estimate
    reduction: bool = False

    @property
    def var(self) -> Var:
        return Var(self.name)

    @property
    def is_single(self) -> bool:
        return self.is_fixed and self.extent == 1


class Loops:
    def __init__(
        self, schedule: Schedule, source: Func, definition: int, loops: Iterable[Loop], partial_name: str
    ) -> None:
        self._partial_name = partial_name
        self.schedule, self.source, self.definition = schedule, source, definition
        self.stage = schedule[source].update(definition - 1) if definition else schedule[source]
        self.current = list(loops)
        self._is_factored = False  # then `current` may not be in order
        self._names = {loop.name for loop in self.current} | {index.value for index in source.definitions[0].indices}

    @staticmethod
    def of(schedule: Schedule, work: Work, sizes: Sizes) -> Loops:
        source = work.stage.field.source
        assert isinstance(source, Func)
        loops = [
            Loop(a.name, sizes.extent(a), fixed_extent(a) == sizes.extent(a), a.reduction) for a in work.stage.axes
        ]
        return Loops(schedule, source, work.stage.number, loops, partial_name(work))

    def __getitem__(self, axis: Axis) -> Loop:
        return next(loop for loop in self.current if loop.name == axis.name)

    def each(self, axes: Iterable[Axis]) -> list[Loop]:
        return [self[axis] for axis in axes]

    def fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def split(self, loop: Loop, factor: int, inner_name: str, outer_name: str | None = None) -> tuple[Loop, Loop]:
        """The outer part keeps the name, unless it is given another."""
        name = self.fresh(outer_name) if outer_name else loop.name
        outer = Loop(name, ceil_div(loop.extent, factor), loop.is_fixed, loop.reduction)
        inner = Loop(self.fresh(inner_name), factor, True, loop.reduction)
        self.stage.split(loop.var, outer.var, inner.var, factor)
        position = self.current.index(loop)
        self.current[position : position + 1] = outer, inner
        return outer, inner

    def split_lanes(self, loop: Loop, count: int) -> tuple[Loop, list[Loop]]:
        """The loop over vectors, and the one over their lanes if they have several."""
        if count == 1:
            return loop, []
        outer, lane = self.split(loop, count, "lane")
        return outer, [lane]

    def peel(self, loop: Loop, factor: int, inner_name: str) -> tuple[list[Loop], list[Loop]]:
        """Like `split`, but makes no loop of one step, so either part may be missing."""
        if factor == 1:
            return [loop], []
        if loop.is_fixed and loop.extent == factor:
            return [], [loop]
        outer, inner = self.split(loop, factor, inner_name)
        return [outer], [inner]

    def fuse(self, loops: Sequence[Loop], name: str) -> Loop:
        """One loop for all of these. Those of one step are left alone."""
        fused, *rest = [loop for loop in loops if not loop.is_single] or loops[-1:]
        name = self.fresh(name) if rest else name
        for inner in rest:
            both = Loop(name, fused.extent * inner.extent, fused.is_fixed and inner.is_fixed, inner.reduction)
            self.stage.fuse(fused.var, inner.var, both.var)
            first, second = sorted(map(self.current.index, (fused, inner)))
            self.current[first] = fused = both
            del self.current[second]
        return fused

    def rfactor(self, loop: Loop) -> tuple[Loops, Loop]:
        """The loops of the partial results, with the one that stands for `loop`. These loops are left to merge them."""
        part = Loop(self.fresh("part"), loop.extent, loop.is_fixed)
        partial = self.stage.rfactor(loop.var, part.var, self._partial_name)
        self._is_factored = True
        inherited = [part if each == loop else each for each in self.current]
        self.current = [each for each in self.current if not each.reduction] + [loop]
        inner = Loops(self.schedule, partial, 1, inherited, partial_name="")
        inner._names |= self._names
        return inner, part

    def arrange(
        self,
        blocks: Sequence[Loop] = (),
        threads: Sequence[Loop] = (),
        inner: Sequence[Loop] = (),
        unrolled: Sequence[Loop] = (),
        vector: Sequence[Loop] = (),
    ) -> None:
        """Puts the loops in this order and binds them. `unrolled` may repeat some of `inner`.

        Loops that aren't named go outermost if they are pure, and otherwise just inside the threads.
        """
        inside = list(dict.fromkeys((*inner, *unrolled, *vector)))
        rest = [loop for loop in self.current if loop not in (*blocks, *threads, *inside)]
        outside = [loop for loop in rest if not loop.reduction]
        order = [*outside, *blocks, *threads, *[loop for loop in rest if loop.reduction], *inside]
        if order != self.current or self._is_factored:
            self.stage.reorder(*[loop.var for loop in order])
            self.current = order
        if blocks:
            self.stage.gpu_blocks(*[loop.var for loop in (*outside, *blocks)])
        if threads:
            self.stage.gpu_threads(*[loop.var for loop in threads])
        for loop in unrolled:
            self.stage.unroll(loop.var)
        for loop in vector:
            self.stage.vectorize(loop.var)


def partial_name(work: Work) -> str:
    """For the Func of partial results, should its reduction be done in two kernels."""
    return f"{work.stage.field.name}_partial{work.stage.number - 1 or ''}"


def total(loops: Iterable[Loop]) -> int:
    return prod(loop.extent for loop in loops)
