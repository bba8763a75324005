"""Everything that a report says, gathered once for the text and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from textwrap import indent

from pumice.runtime.execution.profile import Profile, StepTime
from pumice.runtime.format.program import Dispatch, Kernel, Program, Repeat, Step
from pumice.runtime.format.values import Amount, amounts

from ..frontend.pipeline import Pipeline
from ..frontend.schedule import Schedule
from ..ir import build
from ..ir import index as ix
from ..ir.expressions import ParamRef, SizeRef
from ..ir.node import Node, index_type
from ..lower.describe.description import KernelDescription
from ..lower.describe.outline import format_loops
from .kernels import fallbacks
from .memory import BufferFacts, allocations
from .roofs import Roofs
from .units import byte_count, scaled
from .work import KernelWork, work_of

Repeats = tuple[Amount, ...]


@dataclass(frozen=True)
class DispatchFacts:
    """One dispatch. A saved program has no description or loops, and only a timed step has seconds and work."""

    number: int
    name: str
    kernel: Kernel
    grid: tuple[Amount, ...]
    description: KernelDescription | None
    repeats: Repeats  # the steps of each loop that the host runs around it
    loops: str
    notes: tuple[str, ...]
    seconds: float | None
    work: KernelWork | None

    @property
    def shape(self) -> str:
        grid, threads = (" × ".join(map(str, _trimmed(each))) for each in (self.grid, self.kernel.workgroup_size[::-1]))
        shared = f", {byte_count(self.kernel.shared_bytes)} shared" if self.kernel.shared_bytes else ""
        is_known = all(isinstance(extent, int) for extent in self.grid)
        return f"{grid} workgroups of {threads}{shared}" if is_known else f"workgroups of {threads}{shared}"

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
        descriptions: Sequence[KernelDescription] = (),
    ) -> None:
        self.program, self.pipeline, self.schedule = program, pipeline, schedule
        self.profile, self.roofs = profile, roofs
        self._known = amounts(program, profile.values if profile else ())
        named = {"size": program.sizes, "param": program.inputs}
        self.sizes = {
            named[value.op][value.operands[0]].name: number
            for value, number in zip(program.values, self._known)
            if value.op in named and isinstance(number, int)
        }
        self.allocations: list[BufferFacts] = allocations(program, self._known)
        self.arenas = [self._known[ref] for ref in program.arenas]
        self.launches = list(self._launches(descriptions))

    @property
    def summary(self) -> str:
        kernels = _counted(len(self.program.kernels), "kernel", "kernels")
        text = f"{self._dispatch_count()} of {kernels} for {self.program.target.name}"
        if self.profile:
            text += f"; {scaled(self.profile.total, 's')} in all"
            if self.sizes:
                text += " at " + ", ".join(f"{name} = {number}" for name, number in self.sizes.items())
        return text

    def _dispatch_count(self) -> str:
        """A dispatch inside a loop counts once for each step, as a formula if their number isn't known."""
        terms = Counter[tuple[str, ...]]({(): 0})
        for launch in self.launches:
            unknown = tuple(steps for steps in launch.repeats if isinstance(steps, str))
            terms[unknown] += prod(steps for steps in launch.repeats if isinstance(steps, int))
        if len(terms) == 1:
            return _counted(terms[()], "dispatch", "dispatches")
        return " + ".join(" × ".join([f"{count:,}", *unknown]) for unknown, count in terms.items()) + " dispatches"

    def _dispatches(self, steps: Sequence[Step], repeats: Repeats) -> Iterator[tuple[Dispatch, Repeats]]:
        for step in steps:
            if isinstance(step, Dispatch):
                yield step, repeats
            elif isinstance(step, Repeat):
                yield from self._dispatches(step.steps, (*repeats, self._known[step.count]))

    def _launches(self, descriptions: Sequence[KernelDescription]) -> Iterator[DispatchFacts]:
        by_name: dict[str, list[KernelDescription]] = {}
        for each in descriptions:
            by_name.setdefault(each.name, []).append(each)
        times = _times_by_kernel(self.profile.steps if self.profile else ())
        at_sizes, seen = _substituting(self.sizes), Counter[str]()
        for number, (step, repeats) in enumerate(_merged(self._dispatches(self.program.steps, ()))):
            # The variants of a kernel share its name, and keep their order.
            variants = by_name.get(step.name, [])
            description = variants[seen[step.name]] if seen[step.name] < len(variants) else None
            seen[step.name] += 1
            grid = tuple(self._known[ref] for ref in step.grid)
            time = None if 0 in grid else times.get((step.name, step.kernel))
            notes, work = list(fallbacks(description)) if description else [], None
            if description and len(variants) > 1:
                notes.append(f"a variant that runs when {description.runs}")
            if repeats:
                folds = description.root.function.folds[: len(repeats)] if description else ()
                axes = " and ".join(fold.axis.name for fold in folds)
                loop = f"the host's loop over {axes}" if folds else "a loop that the host runs"
                notes.append(f"dispatched {' × '.join(map(str, repeats))} times, in {loop}")
            if time and time.count > 1:
                notes.append(f"runs {time.count} times; the time is their sum")
            if description and time:
                work = KernelWork(*(count * time.count for count in work_of(description, at_sizes)))
            if description:
                loops = _inside_host_loop(format_loops(description, at_sizes), description, repeats)
            else:  # The only kernels that a schedule doesn't describe are those that fill textures.
                loops = "copy a buffer into the texture" if descriptions else ""
            kernel, seconds = self.program.kernels[step.kernel], time.seconds if time else None
            yield DispatchFacts(
                number, step.name, kernel, grid[::-1], description, repeats, loops, tuple(notes), seconds, work
            )


def _merged(dispatches: Iterable[tuple[Dispatch, Repeats]]) -> list[tuple[Dispatch, Repeats]]:
    """A fold that swaps its buffers dispatches each kernel from several places. They are shown as one."""
    places: dict[object, tuple[Dispatch, list[Repeats]]] = {}
    for number, (step, repeats) in enumerate(dispatches):
        places.setdefault((step.name, step.kernel, step.grid) if repeats else number, (step, []))[1].append(repeats)
    return [
        (step, each[0] if len(each) == 1 else (*each[0][:-1], _total([r[-1] for r in each])))
        for step, each in places.values()
    ]


def _times_by_kernel(steps: Iterable[StepTime]) -> dict[tuple[str, int | None], StepTime]:
    found: dict[tuple[str, int | None], StepTime] = {}
    for step in steps:
        earlier = found.get((step.name, step.kernel), replace(step, count=0, seconds=0))
        found[step.name, step.kernel] = replace(
            step, count=earlier.count + step.count, seconds=earlier.seconds + step.seconds
        )
    return found


def _total(counts: Sequence[Amount]) -> Amount:
    known = [count for count in counts if isinstance(count, int)]
    return sum(known) if len(known) == len(counts) else f"({' + '.join(map(str, counts))})"


def _inside_host_loop(loops: str, description: KernelDescription, repeats: Repeats) -> str:
    for fold, count in reversed(list(zip(description.root.function.folds, repeats))):
        loops = f"for {fold.axis.name} < {count}, on the host:\n{indent(loops, '  ')}"
    return loops


def _substituting(sizes: dict[str, int]) -> Callable[[Node], Node]:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node, SizeRef | ParamRef) and node.dtype is index_type and node.name in sizes:
            return ix.const(sizes[node.name])
        return None

    return build.Rewriter(rule)


def _trimmed(extents: Sequence[Amount]) -> list[Amount]:
    return [extent for extent in extents if extent != 1] or [1]


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"
