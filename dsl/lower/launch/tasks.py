"""The work of one call, before memory is planned, and the order that lets it share the fewest barriers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...ir.node import Node
from ...ir.statements import Buffer, KernelIR, buffers_used, walk_statements, written_buffer


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel, or the variants of one, each with its grid. At most one of the grids is not empty."""

    variants: tuple[tuple[KernelIR, tuple[Node, ...]], ...]
    also_writes: tuple[Buffer, ...] = ()

    @cached_property
    def touched(self) -> list[Buffer]:
        used = [buffer.within or buffer for kernel, _ in self.variants for buffer in buffers_used(kernel.body)]
        return list(dict.fromkeys(buffer for buffer in (*used, *self.also_writes) if buffer.is_on_device))

    @cached_property
    def written(self) -> set[Buffer]:
        statements = [each for kernel, _ in self.variants for each in walk_statements(kernel.body)]
        stored = {
            buffer.within or buffer for buffer in map(written_buffer, statements) if buffer and buffer.is_on_device
        }
        return stored.union(self.also_writes)


@dataclass(frozen=True, eq=False)
class Twin:
    """Another launch's kernels, run with each of its buffers replaced."""

    name: str
    original: Launch
    buffers: Mapping[Buffer, Buffer]

    @cached_property
    def touched(self) -> list[Buffer]:
        return [self.buffers[buffer] for buffer in self.original.touched]

    @cached_property
    def written(self) -> set[Buffer]:
        return {self.buffers[buffer] for buffer in self.original.written}


@dataclass(frozen=True, eq=False)
class Transfer:
    """Copies of (source, offset, destination, offset, bytes) that don't overlap."""

    copies: tuple[tuple[Buffer, Node, Buffer, Node, Node], ...]

    @property
    def touched(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for copy in self.copies for buffer in (copy[0], copy[2])))

    @property
    def written(self) -> set[Buffer]:
        return {copy[2] for copy in self.copies}


@dataclass(frozen=True, eq=False)
class HostLoop:
    counter: Node
    count: Node
    tasks: tuple[Task, ...]

    @cached_property
    def touched(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for task in self.tasks for buffer in task.touched))

    @cached_property
    def written(self) -> set[Buffer]:
        return set().union(*[task.written for task in self.tasks])


Task = Launch | Twin | Transfer | HostLoop


def twins_of(tasks: Sequence[Launch | Transfer], name: str, buffers: Mapping[Buffer, Buffer]) -> list[Task]:
    """These tasks on other buffers. Those without a replacement are their scratch memory, and get new ones."""
    new = {old: buffers.get(old) or replace(old) for task in tasks for old in task.touched}
    return [
        Twin(name, task, new)
        if isinstance(task, Launch)
        else Transfer(tuple((new[source], a, new[target], b, n) for source, a, target, b, n in task.copies))
        for task in tasks
    ]


def in_waves(tasks: Sequence[Task]) -> list[list[Task]]:
    """Groups of tasks that may run together. Each task is as late as its consumers allow, to shorten lifetimes."""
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
