"""The passes that take one launch from its kernels' plans to their statements.

    Launch(plan of f)    becomes    Launch(description of f)    and then    Launch(statements of f)

`lower/describe` and `lower/emit` do the work for one kernel.
"""

from __future__ import annotations

from dataclasses import replace

from ..describe.description import KernelDescription
from ..describe.kernel_plan import KernelPlan
from ..describe.realize import describe_kernel
from ..describe.sum_lengths import split_by_sum_length
from ..emit.kernel import emit_statements
from ..kernel.textures import store_texels, texture_filler
from .program_ir import ProgramIR
from .ragged_demand import skipping_unused
from .tasks import Launch


def describe_kernels(launch: Launch, program: ProgramIR) -> list[Launch]:
    return [replace(launch, descriptions=tuple(each for plan in launch.plans for each in descriptions_of(plan)))]


def descriptions_of(plan: KernelPlan) -> list[KernelDescription]:
    return split_by_sum_length(skipping_unused(describe_kernel(plan), plan))


def emit_kernels(launch: Launch, program: ProgramIR) -> list[Launch]:
    return [replace(launch, kernels=launch.kernels or tuple(map(emit_statements, launch.descriptions)))]


def store_textures(launch: Launch, program: ProgramIR) -> list[Launch]:
    """A kernel that stores whole texels writes its texture directly. After any other, a second kernel fills it."""
    if not launch.textures:
        return [launch]
    resolved = replace(launch, textures={})
    if launch.may_write_texels:
        bodies = [store_texels(kernel.body, launch.textures) for kernel in launch.kernels]
        direct = tuple(kernel.with_body(body) for kernel, body in zip(launch.kernels, bodies) if body)
        if len(direct) == len(bodies):
            return [replace(resolved, kernels=direct)]
    fillers = [Launch(kernels=(texture_filler(buffer, texture),)) for buffer, texture in launch.textures.items()]
    return [resolved, *fillers] if launch.kernels else fillers
