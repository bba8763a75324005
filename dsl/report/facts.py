"""Everything that a report says, gathered once for the text and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pumice.runtime.execution.profile import Profile
from pumice.runtime.format.program import Dispatch, Kernel, Program
from pumice.runtime.format.values import Amount, amounts, walk

from ..frontend.pipeline import Pipeline
from ..frontend.schedule import Schedule
from ..ir import build
from ..ir import index as ix
from ..ir.node import Node, Op, index_type
from .loops import loop_nest
from .memory import Allocation, allocations
from .outline import Outline, outlines
from .roofs import Roofs
from .units import byte_count, scaled
from .work import Work, work_of


@dataclass(frozen=True)
class Launch:
    """One dispatch. A saved program has no outline or loops, and only a step that was timed has seconds and work."""

    number: int
    name: str
    kernel: Kernel
    grid: tuple[Amount, ...]
    outline: Outline | None
    loops: str
    notes: tuple[str, ...]
    seconds: float | None
    work: Work | None

    @property
    def shape(self) -> str:
        grid, threads = (" × ".join(map(str, _trimmed(each))) for each in (self.grid, self.kernel.workgroup_size[::-1]))
        shared = f", {byte_count(self.kernel.shared_bytes)} shared" if self.kernel.shared_bytes else ""
        is_known = all(isinstance(extent, int) for extent in self.grid)
        return f"{grid} " * is_known + f"workgroups of {threads}{shared}"

    @property
    def rates(self) -> list[str]:
        if not self.seconds or not self.work:
            return []
        return [scaled(count / self.seconds, unit) for count, unit in zip(self.work, ("op/s", "B/s"))]

    @property
    def speed(self) -> str:
        return ", ".join([scaled(self.seconds, "s"), *self.rates]) if self.seconds else ""


class Facts:
    def __init__(
        self,
        program: Program,
        pipeline: Pipeline | None = None,
        schedule: Schedule | None = None,
        profile: Profile | None = None,
        roofs: Roofs | None = None,
    ) -> None:
        self.program, self.pipeline, self.schedule, self.profile, self.roofs = (
            program,
            pipeline,
            schedule,
            profile,
            roofs,
        )
        self._known = amounts(program, profile.values if profile else ())
        named = {"size": program.sizes, "param": program.inputs}
        self.sizes = {
            named[value.op][value.operands[0]].name: number
            for value, number in zip(program.values, self._known)
            if value.op in named and isinstance(number, int)
        }
        self.allocations: list[Allocation] = allocations(program, self._known)
        self.arenas = [self._known[ref] for ref in program.arenas]
        found = outlines(pipeline, schedule, program.target) if pipeline and schedule is not None else []
        self.launches = list(self._launches(found))

    @property
    def summary(self) -> str:
        counts = (
            _counted(len(self.launches), "dispatch", "dispatches"),
            _counted(len(self.program.kernels), "kernel", "kernels"),
        )
        text = f"{counts[0]} of {counts[1]} for {self.program.target.name}"
        if self.profile:
            sizes = ", ".join(f"{name} = {number}" for name, number in self.sizes.items())
            text += f"; {scaled(self.profile.total, 's')} in all" + f" at {sizes}" * bool(sizes)
        return text

    def _launches(self, found: Sequence[Outline]) -> Iterator[Launch]:
        by_name: dict[str, list[Outline]] = {}
        for each in found:
            by_name.setdefault(each.kernel.name, []).append(each)
        steps = [step for step in walk(self.program.steps) if isinstance(step, Dispatch)]
        times = {(time.name, time.kernel): time for time in self.profile.steps} if self.profile else {}
        at_sizes, seen = _substituting(self.sizes), Counter[str]()
        for number, step in enumerate(steps):
            # The variants of a kernel share its name, and keep their order.
            variants = by_name.get(step.name, [])
            outline = variants[seen[step.name]] if seen[step.name] < len(variants) else None
            seen[step.name] += 1
            grid = tuple(self._known[ref] for ref in step.grid)
            time = None if 0 in grid else times.get((step.name, step.kernel))
            notes, work = list(outline.fallbacks()) if outline else [], None
            if outline and len(variants) > 1:
                notes.append(f"a variant that runs when {outline.condition}")
            if time and time.count > 1:
                notes.append(f"runs {time.count} times; the time is their sum")
            if outline and time:
                work = Work(*(count * time.count for count in work_of(outline, at_sizes)))
            # The only kernels that no schedule describes are those that fill textures.
            loops = loop_nest(outline, at_sizes) if outline else "copy a buffer into the texture" * bool(found)
            kernel, seconds = self.program.kernels[step.kernel], time.seconds if time else None
            yield Launch(number, step.name, kernel, grid[::-1], outline, loops, tuple(notes), seconds, work)


def _substituting(sizes: dict[str, int]) -> Callable[[Node], Node]:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_known = node.op in (Op.SIZE, Op.PARAM) and node.dtype is index_type and node.value.name in sizes
        return ix.const(sizes[node.value.name]) if is_known else None

    return build.Rewriter(rule)


def _trimmed(extents: Sequence[Amount]) -> list[Amount]:
    return [extent for extent in extents if extent != 1] or [1]


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"
