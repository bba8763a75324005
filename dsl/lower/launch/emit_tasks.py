"""Kernel emission: turns each launch's descriptions into statements, and then redirects stores to textures.

    Launch(description of f)    becomes    Launch(description of f, statements of f)

`lower/emit` does the work for one kernel. Afterwards every launch has its `kernels`.
"""

from __future__ import annotations

from dataclasses import replace

from ...progress import with_progress
from ..emit.kernel import emit_statements
from ..kernel.textures import store_texels, texture_filler
from .loop_limits import loop_limits
from .program_ir import ProgramIR
from .tasks import Launch, launches_in, map_launches


def emit_kernels(program: ProgramIR) -> None:
    launches = [launch for launch in launches_in(program.tasks) if launch.descriptions]
    emitted: dict[Launch, Launch] = {}
    for launch in with_progress(launches, len(launches), f"Emitting {program.plan.algorithm.pipeline.name}"):
        emitted[launch] = replace(launch, kernels=tuple(map(emit_statements, launch.descriptions)))
        for description, kernel in zip(launch.descriptions, emitted[launch].kernels):
            program.requirements += loop_limits(description, kernel)
    program.tasks = map_launches(program.tasks, lambda launch: [emitted.get(launch, launch)])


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
