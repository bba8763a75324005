"""What a Program needs of a device, as a list that the C runtime only has to go through.

It covers what pumice.runtime.requirements checks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from pumice.runtime.dtypes import DType
from pumice.runtime.pmx.structure import fixed_values
from pumice.runtime.program import Dispatch, Kernel, Program
from pumice.runtime.requirements import has_loop
from pumice.runtime.target import FEATURES, Target
from pumice.runtime.values import walk


class Need(NamedTuple):
    kind: str  # a pumice_need_kind, without its prefix
    text: str
    amounts: tuple[int | DType, ...] = (0,)
    feature: str | None = None


def bound_buffers(program: Program) -> set[int]:
    return {
        resource
        for step in walk(program.steps)
        if isinstance(step, Dispatch)
        for resource, kind in zip(step.resources, program.kernels[step.kernel].bindings)
        if kind == "buffer"
    }


def needs(program: Program) -> list[Need]:
    version = program.target.vulkan_version
    found = [Need("VERSION", "Vulkan {}.{}".format(*version), version)]
    users: dict[Need, list[str]] = {}
    for kernel in program.kernels:
        for need in _kernel_needs(kernel, program.target):
            users.setdefault(need, []).append(kernel.name)
    for need, (first, *others) in users.items():
        more = f" and {len(others)} more" if others else ""
        found.append(need._replace(text=f"{need.text} (kernel '{first}'{more})"))
    return found + list(_constant_needs(program))


def _kernel_needs(kernel: Kernel, target: Target) -> Iterator[Need]:
    for feature in sorted(kernel.features):
        meaning = FEATURES.get(feature, "unknown to this version of Pumice")
        yield Need("FEATURE", f"the feature {feature}: {meaning}", feature=feature)
    if kernel.subgroup_size:
        yield Need("SUBGROUP_SIZE", f"subgroups of {kernel.subgroup_size}", (kernel.subgroup_size,))
    for shape in target.matrix_shapes if "cooperative_matrix" in kernel.features else ():
        amounts = shape.rows, shape.columns, shape.depth, shape.operand, shape.accumulator
        yield Need("MATRIX", "{}x{}x{} matrices of {} into {}".format(*amounts), amounts)
    if "short_loops" not in target.quirks and has_loop(kernel.spirv):
        yield Need("LONG_LOOPS", "loops of any length, which this driver cuts short")
    invocations, least = math.prod(kernel.workgroup_size), Target.portable()
    subgroups = kernel.subgroup_size and invocations // kernel.subgroup_size
    shared = "SHARED_BYTES_BESIDE_MATRICES" if "workgroup_matrix" in kernel.features else "SHARED_BYTES"
    for kind, what, amount, guaranteed in (
        ("INVOCATIONS", "invocations in a workgroup", invocations, least.max_invocations),
        *(
            (f"WORKGROUP_{axis.upper()}", f"invocations along {axis}", size, limit)
            for axis, size, limit in zip("xyz", kernel.workgroup_size, least.max_workgroup_size)
        ),
        ("SUBGROUPS", "subgroups in a workgroup", subgroups, 1),
        (shared, "bytes of shared memory", kernel.shared_bytes, least.max_shared_bytes),
        ("STORAGE_BUFFERS", "storage buffers", kernel.bindings.count("buffer"), least.max_storage_buffers),
        ("SAMPLED_IMAGES", "sampled images", kernel.bindings.count("sampled_image"), least.max_sampled_images),
        ("STORAGE_IMAGES", "storage images", kernel.bindings.count("storage_image"), least.max_storage_images),
    ):
        if amount > guaranteed:
            yield Need(kind, f"{amount} {what}", (amount,))


def _constant_needs(program: Program) -> Iterator[Need]:
    for buffer in (program.buffers[i] for i in sorted(bound_buffers(program))):
        nbytes = program.constants[buffer.source].nbytes if buffer.kind == "constant" else 0
        if nbytes > Target.max_buffer_bytes:
            yield Need("BUFFER_BYTES", f"{nbytes:,} bytes in the constant '{buffer.name}'", (nbytes,))
    values = fixed_values(program)
    for image in program.images:
        if image.constant is not None:
            side = max(values[ref] for ref in image.extent)
            yield Need(f"IMAGE_{len(image.extent)}D", f"a texture of {side} a side for '{image.name}'", (side,))
