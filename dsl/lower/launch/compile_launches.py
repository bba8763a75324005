"""Takes each launch through its passes, and each of its kernels through theirs, to SPIR-V.

No launch depends on another, and the results are nearly plain data, so several processes can share the work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.runtime.format import program as pm
from pumice.runtime.target import Target

from ... import processes
from ...ir.buffers import Buffer
from ...ir.expressions import Parameter, ParamRef
from ...ir.statements import KernelIR, UniformSource
from ...progress import with_progress
from ..analysis.algorithm import Requirement
from ..kernel.context import KernelContext
from .host_values import HostValues
from .program_ir import ProgramIR
from .tasks import CompiledKernel, CompiledLaunch, Launch, Transfer, launches_in, map_launches
from .work_estimate import dispatch_work
from .workers import map_in_workers

# A back end writes a finished kernel's code, and lists the buffers that it binds.
Backend = Callable[[KernelIR, Target], tuple[pm.Kernel, tuple[Buffer, ...]]]


class LoweredLaunch(NamedTuple):
    """What one launch has become, and what that adds to the program."""

    tasks: Sequence[Launch | CompiledLaunch | Transfer]
    requirements: Sequence[Requirement]
    warnings: Sequence[str]


def compile_launches(
    program: ProgramIR, lower: Callable[[Launch], LoweredLaunch], compiler: KernelCompiler, in_one_process: bool
) -> None:
    """Afterwards the program has a CompiledLaunch wherever it had a Launch."""
    launches = list(launches_in(program.tasks))
    shared = _shared_objects(launches, compiler)
    results: Iterable[LoweredLaunch]
    # The messages of bounds checks are numbered across the program, so one process must see them all.
    if in_one_process or program.context.checked:
        results = map(compiler.compile_launch, map(lower, launches))
    elif processes.CAN_FORK:
        results = map_in_workers(lambda launch: compiler.compile_launch(lower(launch)), launches, shared)
    else:  # Such a worker would have to be sent the kernels' plans, and with them all of a model's weights.
        results = map_in_workers(compiler.compile_launch, list(map(lower, launches)), shared)
    label, compiled = f"Compiling {program.plan.algorithm.pipeline.name}", dict[Launch, LoweredLaunch]()
    for result, launch in zip(with_progress(results, len(launches), label), launches):
        compiled[launch] = result
        program.requirements += result.requirements
        program.warnings += result.warnings
    program.tasks = map_launches(program.tasks, lambda launch: compiled[launch].tasks)


def _shared_objects(launches: Sequence[Launch], compiler: KernelCompiler) -> Iterator[object]:
    """What the results of different launches may have in common, and what is known only by its identity."""
    yield from compiler.positions
    if compiler.context.trap:
        yield compiler.context.trap
    for launch in launches:
        yield from (*launch.touched, *launch.textures, *launch.textures.values())


@dataclass(frozen=True)
class KernelCompiler:
    run_passes: Callable[[KernelIR, KernelContext], KernelIR]
    backend: Backend
    context: KernelContext
    sizes: Sequence[str]  # the names of the program's sizes
    positions: Mapping[Parameter, int]  # of its Params, among its inputs

    def compile_launch(self, lowered: LoweredLaunch) -> LoweredLaunch:
        def compiled(launch: Launch) -> CompiledLaunch:
            kernels = tuple(self._compile(kernel, launch.touched) for kernel in launch.kernels)
            return CompiledLaunch(kernels, launch.touched, launch.written, launch.also_writes)

        return lowered._replace(tasks=[compiled(each) if isinstance(each, Launch) else each for each in lowered.tasks])

    def _compile(self, kernel: KernelIR, touched: list[Buffer]) -> CompiledKernel:
        target, grid, work = self.context.target, kernel.grid, dispatch_work(kernel)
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
        return CompiledKernel(kernel.name, code, grid, positions, uniforms, tuple(host.table), work_ref)

    def _uniform_index(self, source: UniformSource, kernel: KernelIR, host: HostValues) -> int:
        if source.kind == "value":
            return host(source.node)
        if isinstance(source.node, ParamRef):
            return self.positions[source.node.parameter]
        return kernel.host_counters.index(source.node)
