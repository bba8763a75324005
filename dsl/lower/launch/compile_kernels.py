"""Takes each kernel through its passes to SPIR-V. The results are plain data, so other processes can share the work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pumice.runtime.format import program as pm
from pumice.runtime.target import Target

from ...ir.buffers import Buffer
from ...ir.expressions import Parameter, ParamRef
from ...ir.statements import KernelIR, UniformSource
from ...progress import with_progress
from ..kernel.context import KernelContext
from .host_values import HostValues
from .tasks import Task, launches_in
from .work_estimate import dispatch_work
from .workers import map_in_workers

# A back end writes a finished kernel's code, and lists the buffers that it binds.
Backend = Callable[[KernelIR, Target], tuple[pm.Kernel, tuple[Buffer, ...]]]


@dataclass(frozen=True)
class CompiledKernel:
    kernel: pm.Kernel
    bound: tuple[int, ...]  # for each binding, a position in its launch's `touched`
    uniforms: tuple[pm.Uniform, ...]
    values: tuple[pm.HostValue, ...]  # a table of its own, to which the uniforms and the work refer
    work: pm.Ref | None


@dataclass(frozen=True)
class KernelCompiler:
    run_passes: Callable[[KernelIR, KernelContext], KernelIR]
    backend: Backend
    context: KernelContext
    sizes: Sequence[str]  # the names of the program's sizes
    positions: Mapping[Parameter, int]  # of its Params, among its inputs

    def compile_all(self, tasks: Sequence[Task], name: str, in_one_process: bool) -> dict[KernelIR, CompiledKernel]:
        jobs = [(kernel, launch.touched) for launch in launches_in(tasks) for kernel in launch.kernels]
        # The messages of bounds checks are numbered across the program, so one process must see them all.
        compiled = (
            map(self.compile, jobs) if in_one_process or self.context.checked else map_in_workers(self.compile, jobs)
        )
        return {
            kernel: code for code, (kernel, _) in zip(with_progress(compiled, len(jobs), f"Compiling {name}"), jobs)
        }

    def compile(self, job: tuple[KernelIR, list[Buffer]]) -> CompiledKernel:
        kernel, touched = job
        target, work = self.context.target, dispatch_work(kernel)
        if work is not None and work.hi > pm.SUBMISSION_WORK * target.compute_units:
            kernel = replace(kernel, offset_grid=True)  # The runtime may have to cut it into pieces.
        kernel = self.run_passes(kernel, self.context)
        code, bound = self.backend(kernel, target)
        host = HostValues(self.sizes, self.positions)
        uniforms = tuple(
            pm.Uniform(source.kind, self._uniform_index(source, kernel, host)) for source in kernel.uniforms
        )
        work_ref = None if work is None else host(work)
        positions = tuple(touched.index(buffer.within or buffer) for buffer in bound)
        return CompiledKernel(code, positions, uniforms, tuple(host.table), work_ref)

    def _uniform_index(self, source: UniformSource, kernel: KernelIR, host: HostValues) -> int:
        if source.kind == "value":
            return host(source.node)
        if isinstance(source.node, ParamRef):
            return self.positions[source.node.parameter]
        return kernel.host_counters.index(source.node)
