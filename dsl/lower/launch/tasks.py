"""The tasks of one call, before memory is planned, and the order that lets them share the fewest barriers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from pumice.runtime.format import program as pm

from ...ir.buffers import Buffer
from ...ir.node import Node
from ...ir.statements import KernelIR, buffers_used, walk_statements, written_buffer
from ..analysis.algorithm import FoldLoop
from ..describe.description import KernelDescription
from ..describe.kernel_plan import KernelPlan


@dataclass(frozen=True, eq=False)
class Launch:
    """The dispatch of one kernel. If the kernel has several variants, each call runs at most one of them.

    A launch starts with only `plans`. Its passes add `descriptions`, and then `kernels`. A launch that the compiler
    adds by itself, such as one that fills a texture, has only `kernels`.
    """

    plans: tuple[KernelPlan, ...] = ()
    descriptions: tuple[KernelDescription, ...] = ()
    kernels: tuple[KernelIR, ...] = ()
    also_writes: tuple[Buffer, ...] = ()
    # The buffers that it writes in place of textures, each with its texture. `store_textures` resolves these.
    textures: Mapping[Buffer, Buffer] = field(default_factory=dict)
    may_write_texels: bool = False  # whether it alone writes them, and each point once

    @property
    def name(self) -> str:
        return (self.plans or self.kernels)[0].name

    @cached_property
    def touched(self) -> list[Buffer]:
        """The device memory that its statements use, or until it has any, all that they may use."""
        if self.kernels:
            used = [buffer.within or buffer for kernel in self.kernels for buffer in buffers_used(kernel.body)]
        else:
            used = [buffer for plan in self.plans for each in plan.device_storage.values() for buffer in each.buffers]
        return list(dict.fromkeys(buffer for buffer in (*used, *self.also_writes) if buffer.is_on_device))

    @cached_property
    def written(self) -> set[Buffer]:
        stored = [written_buffer(each) for kernel in self.kernels for each in walk_statements(kernel.body)]
        return {buffer.within or buffer for buffer in stored if buffer and buffer.is_on_device}.union(self.also_writes)


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    kernel: pm.Kernel
    grid: tuple[Node, ...]
    bound: tuple[int, ...]  # for each binding, a position in its launch's `touched`
    uniforms: tuple[pm.Uniform, ...]
    values: tuple[pm.HostValue, ...]  # a table of its own, to which the uniforms and the work refer
    work: pm.Ref | None


@dataclass(frozen=True, eq=False)
class CompiledLaunch:
    """A launch that has SPIR-V in place of statements."""

    kernels: tuple[CompiledKernel, ...]
    touched: list[Buffer]
    written: set[Buffer]
    also_writes: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Relaunch:
    """Another launch's kernels, run with each of its buffers replaced."""

    name: str
    original: Launch | CompiledLaunch
    buffers: Mapping[Buffer, Buffer]
    # An earlier task that never runs beside this one, and whose scratch memory it uses. Otherwise it gets its own.
    shares_scratch_with: Launch | Relaunch | None = None

    @cached_property
    def touched(self) -> list[Buffer]:
        return [self.buffers[buffer] for buffer in self.original.touched]

    @cached_property
    def written(self) -> set[Buffer]:
        return {self.buffers[buffer] for buffer in self.original.written}


class CopiedRange(NamedTuple):
    source: Buffer
    source_offset: Node
    destination: Buffer
    destination_offset: Node
    nbytes: Node


@dataclass(frozen=True, eq=False)
class Transfer:
    """Copies between buffers that don't overlap."""

    copies: tuple[CopiedRange, ...]

    @property
    def touched(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for copy in self.copies for buffer in (copy.source, copy.destination)))

    @property
    def written(self) -> set[Buffer]:
        return {copy.destination for copy in self.copies}


@dataclass(frozen=True, eq=False)
class HostLoop:
    """The steps of a fold at the root, which the host repeats."""

    count: Node
    tasks: tuple[Task, ...]
    fold: FoldLoop

    @cached_property
    def touched(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for task in self.tasks for buffer in task.touched))

    @cached_property
    def written(self) -> set[Buffer]:
        return set().union(*[task.written for task in self.tasks])


Task = Launch | CompiledLaunch | Relaunch | Transfer | HostLoop


def launches_in(tasks: Iterable[Task]) -> Iterator[Launch]:
    for task in tasks:
        if isinstance(task, Launch):
            yield task
        elif isinstance(task, HostLoop):
            yield from launches_in(task.tasks)


def map_launches(tasks: Sequence[Task], change: Callable[[Launch], Sequence[Task]]) -> list[Task]:
    """Replaces each launch with the tasks that `change` gives. Its relaunches become the same, on their own buffers."""
    results: dict[Task, Sequence[Task]] = {}
    scratch: dict[Task, Mapping[Buffer, Buffer]] = {}

    def mapped(tasks: Sequence[Task]) -> Iterator[Task]:
        for task in tasks:
            match task:
                case Launch():
                    results[task], scratch[task] = change(task), {}
                    yield from results[task]
                case Relaunch():
                    result, owner = results[task.original], task.shares_scratch_with
                    scratch[task] = scratch[owner] if owner else _new_scratch(result, task)
                    yield from _on_other_buffers(result, task.name, {**task.buffers, **scratch[task]})
                case HostLoop():
                    yield replace(task, tasks=tuple(mapped(task.tasks)))
                case _:
                    yield task

    return list(mapped(tasks))


def _new_scratch(tasks: Sequence[Task], relaunch: Relaunch) -> dict[Buffer, Buffer]:
    """A buffer that the relaunch has no replacement for is the tasks' scratch memory, unless all launches share it."""
    known = {buffer for task in tasks if isinstance(task, CompiledLaunch) for buffer in task.also_writes}
    known.update(relaunch.buffers)
    return {old: replace(old) for task in tasks for old in task.touched if old not in known}


def _on_other_buffers(tasks: Sequence[Task], name: str, replacements: Mapping[Buffer, Buffer]) -> Iterator[Task]:
    new = {old: replacements.get(old, old) for task in tasks for old in task.touched}
    for task in tasks:
        if isinstance(task, Transfer):
            yield Transfer(tuple(c._replace(source=new[c.source], destination=new[c.destination]) for c in task.copies))
        else:
            assert isinstance(task, CompiledLaunch)
            yield Relaunch(name, task, new)


def in_waves(tasks: Sequence[Task]) -> list[list[Task]]:
    """Groups of tasks that may run together, so that a barrier is needed only between one group and the next.

    A first sweep puts each task in the earliest wave after those that it depends on, which gives the fewest waves. A
    second, backwards, moves each as late as its consumers allow, which shortens the lifetimes of its buffers.
    """
    last_writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = {}
    earlier: list[set[int]] = []
    wave: list[int] = []
    for number, task in enumerate(tasks):
        needs = {last_writer[buffer] for buffer in task.touched if buffer in last_writer}
        for buffer in task.touched:
            if buffer in task.written:
                needs.update(readers.pop(buffer, ()))
                last_writer[buffer] = number
            else:
                readers.setdefault(buffer, []).append(number)
        earlier.append(needs)
        wave.append(max([wave[other] + 1 for other in needs], default=0))
    latest: dict[int, int] = {}
    for number in reversed(range(len(tasks))):
        wave[number] = latest.get(number, wave[number])
        for other in earlier[number]:
            latest[other] = min(latest.get(other, wave[number]), wave[number] - 1)
    waves: list[list[Task]] = [[] for _ in range(max(wave, default=-1) + 1)]
    for task, position in zip(tasks, wave):
        waves[position].append(task)
    return waves
