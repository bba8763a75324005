"""Kernel emission: turns each launch's descriptions into statements, and then redirects stores to textures.

    Launch(description of f)    becomes    Launch(description of f, statements of f)

`lower/emit` does the work for one kernel. Afterwards every launch has its `kernels`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import processes
from ...frontend.variables import Param
from ...ir.node import Node, walk
from ...ir.statements import KernelIR, expressions
from ...progress import with_progress
from ..emit.kernel import emit_statements
from ..kernel.textures import store_texels, texture_filler
from .loop_limits import loop_limits
from .program_ir import ProgramIR
from .tasks import Launch, launches_in, map_launches
from .workers import map_in_workers


def emit_kernels(program: ProgramIR) -> None:
    launches = [launch for launch in launches_in(program.tasks) if launch.descriptions]
    # A worker that isn't forked would have to be sent the descriptions, and with them all of a model's weights.
    in_workers = map_in_workers(_Emitted.of, launches, _shared_objects(program, launches))
    results = in_workers if processes.CAN_FORK else map(_Emitted.of, launches)
    label, emitted = f"Emitting {program.plan.algorithm.pipeline.name}", dict[Launch, Launch]()
    for result, launch in zip(with_progress(results, len(launches), label), launches):
        emitted[launch] = replace(launch, kernels=result.kernels)
        for description, kernel in zip(launch.descriptions, result.kernels):
            program.requirements += loop_limits(description, kernel)
    program.tasks = map_launches(program.tasks, lambda launch: [emitted.get(launch, launch)])


class _Emitted:
    """The kernels of one launch, in a form that a worker can send back."""

    def __init__(self, kernels: tuple[KernelIR, ...]) -> None:
        self.kernels = kernels

    @staticmethod
    def of(launch: Launch) -> _Emitted:
        return _Emitted(tuple(map(emit_statements, launch.descriptions)))

    def __getstate__(self) -> tuple[list[Node], tuple[KernelIR, ...]]:
        """Pickle recurses into what it hasn't met yet, and expressions can be very deep. So their nodes go first."""
        return list(walk(root for kernel in self.kernels for root in expressions(kernel.body))), self.kernels

    def __setstate__(self, state: tuple[list[Node], tuple[KernelIR, ...]]) -> None:
        self.kernels = state[1]


def _shared_objects(program: ProgramIR, launches: list[Launch]) -> Iterator[object]:
    """What the statements of different kernels may have in common, and what is known only by its identity."""
    pipeline = program.plan.algorithm.pipeline
    yield from (each.node.parameter for each in pipeline.inputs if isinstance(each, Param))
    for description in (each for launch in launches for each in launch.descriptions):
        yield from (buffer for storage in description.device_storage.values() for buffer in storage.buffers)
        yield from (fold.counter for fold in description.root.function.folds)


def store_textures(program: ProgramIR) -> None:
    """A kernel that stores whole texels writes its texture directly. After any other, a second kernel fills it."""

    def resolved(launch: Launch) -> list[Launch]:
        if not launch.textures:
            return [launch]
        if launch.may_write_texels:
            bodies = [store_texels(kernel.body, launch.textures) for kernel in launch.kernels]
            direct = tuple(kernel.with_body(body) for kernel, body in zip(launch.kernels, bodies) if body)
            if len(direct) == len(bodies):
                return [Launch(launch.descriptions, direct)]
        fillers = [Launch(kernels=(texture_filler(buffer, texture),)) for buffer, texture in launch.textures.items()]
        return [Launch(launch.descriptions, launch.kernels), *fillers] if launch.kernels else fillers

    program.tasks = map_launches(program.tasks, resolved)
