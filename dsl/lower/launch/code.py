"""Takes each kernel from loop nests to SPIR-V. The results are plain data, so other processes can share the work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pumice.runtime.format import program as pm
from pumice.runtime.target import Target

from ...frontend.pipeline import Pipeline
from ...ir.node import Node, Parameter
from ...ir.statements import Buffer, KernelIR
from ...progress import with_progress
from ..emulate import emulate_types
from ..kernel.checked import trap_stray_accesses
from ..kernel.passes import optimise
from ..kernel.uniforms import hoist_uniforms
from .effort import dispatch_work
from .host import HostValues
from .tasks import HostLoop, Launch, Task
from .workers import map_in_workers

# A kernel's code, and the buffers that it binds.
Backend = Callable[[KernelIR, Target], tuple[pm.Kernel, tuple[Buffer, ...]]]
# A kernel, its launch, and the depth of each loop that the host runs around it.
Job = tuple[KernelIR, Launch, Mapping[Node, int]]


@dataclass(frozen=True)
class Code:
    kernel: pm.Kernel
    bound: tuple[int, ...]  # positions among the buffers that its launch touches
    uniforms: tuple[pm.Uniform, ...]
    values: tuple[pm.HostValue, ...]  # a table of its own, to which the uniforms and the work refer
    work: pm.Ref | None


class CodeWriter:
    def __init__(
        self,
        pipeline: Pipeline,
        positions: Mapping[Parameter, int],
        target: Target,
        backend: Backend,
        trap: Buffer | None,
    ) -> None:
        self._pipeline, self._positions, self._target = pipeline, positions, target
        self._backend, self._trap = backend, trap
        self.traps: dict[str, int] = {}

    def write_all(self, tasks: Sequence[Task]) -> dict[KernelIR, Code]:
        jobs = list(_jobs(tasks, {}))
        # Traps are numbered across the program, so one process must see them all.
        written = map(self._write, jobs) if self._trap else map_in_workers(self._write, jobs)
        shown = with_progress(written, len(jobs), f"Compiling {self._pipeline.name}")
        return {kernel: code for code, (kernel, _, _) in zip(shown, jobs)}

    def _write(self, job: Job) -> Code:
        kernel, launch, counters = job
        host, uniforms = HostValues(list(self._pipeline.sizes), self._positions), list[pm.Uniform]()
        hoist = partial(hoist_uniforms, uniforms=uniforms, counters=counters, host=host, positions=self._positions)
        body = optimise(kernel, self._target, hoist).body

        def trap_code(buffer: Buffer) -> int:
            message = f"{kernel.name} accessed {buffer.name} out of range. This is a fault in Pumice; please report it."
            return self.traps.setdefault(message, len(self.traps) + 1)

        if self._trap is not None:
            body = hoist(trap_stray_accesses(body, self._trap, trap_code))
        work = dispatch_work(kernel, next(grid for each, grid in launch.variants if each is kernel))
        work_ref = None if work is None else host(work)
        if work is not None and work.hi > pm.SUBMISSION_WORK * self._target.compute_units:
            kernel = replace(kernel, offset_grid=True)
        native, originals = emulate_types(replace(kernel, body=body, uniform_words=len(uniforms)), self._target)
        compiled, bound = self._backend(native, self._target)
        buffers = [originals.get(buffer, buffer) for buffer in bound]
        positions = tuple(launch.touched.index(buffer.within or buffer) for buffer in buffers)
        return Code(compiled, positions, tuple(uniforms), tuple(host.table), work_ref)


def _jobs(tasks: Sequence[Task], counters: Mapping[Node, int]) -> Iterator[Job]:
    for task in tasks:
        if isinstance(task, Launch):
            yield from [(kernel, task, counters) for kernel, _ in task.variants]
        elif isinstance(task, HostLoop):
            yield from _jobs(task.tasks, {**counters, task.counter: len(counters)})
