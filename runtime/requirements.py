"""Whether a device can run a Program. Needs no Vulkan."""

from __future__ import annotations

from collections.abc import Container, Iterator

from .program import Kernel, Program
from .target import FEATURES, Target

_HEADER_WORDS, _OP_LOOP_MERGE = 5, 246


def unmet_needs(program: Program, device: Target, subgroup_sizes: Container[int]) -> list[str]:
    """Everything that the program needs and the device lacks, whatever the sizes of a call."""
    needs = []
    if program.target.vulkan_version > device.vulkan_version:
        needs.append(
            "Vulkan {}.{}; the device has {}.{}".format(*program.target.vulkan_version, *device.vulkan_version)
        )
    needs += [f"an image format for {image.dtype}" for image in program.images if image.dtype.bits > 32]
    users: dict[str, list[str]] = {}
    for kernel in program.kernels:
        for need in _kernel_needs(kernel, program.target, device, subgroup_sizes):
            users.setdefault(need, []).append(kernel.name)
    for need, names in users.items():
        needs.append(f"{need} (kernel '{names[0]}'" + (f" and {len(names) - 1} more)" if names[1:] else ")"))
    return needs


def _kernel_needs(kernel: Kernel, built_for: Target, device: Target, subgroup_sizes: Container[int]) -> Iterator[str]:
    for feature in sorted(kernel.features - device.features):
        yield f"the feature {feature}: {FEATURES.get(feature, 'unknown to this version of Pumice')}"
    if kernel.subgroup_size and not ("subgroups" in device.features and kernel.subgroup_size in subgroup_sizes):
        yield f"subgroups of {kernel.subgroup_size}"
    if "cooperative_matrix" in kernel.features & device.features:
        for shape in built_for.matrix_shapes:
            if shape not in device.matrix_shapes:
                yield f"{shape.rows}x{shape.columns}x{shape.depth} matrices of {shape.operand} into {shape.accumulator}"
    if "short_loops" in device.quirks - built_for.quirks and has_loop(kernel.spirv):
        yield "loops of any length, which this driver cuts short; `pumice driver install` fetches one that doesn't"
    x, y, z = kernel.workgroup_size
    reserved = device.workgroup_matrix_reserved_bytes if "workgroup_matrix" in kernel.features else 0
    for what, need, limit in (
        ("invocations in a workgroup", x * y * z, device.max_invocations),
        *zip((f"invocations along {axis}" for axis in "xyz"), kernel.workgroup_size, device.max_workgroup_size),
        ("subgroups in a workgroup", kernel.subgroup_size and x * y * z // kernel.subgroup_size, device.max_subgroups),
        ("bytes of shared memory", kernel.shared_bytes, device.max_shared_bytes - reserved),
        ("storage buffers", kernel.bindings.count("buffer"), device.max_storage_buffers),
        ("sampled images", kernel.bindings.count("sampled_image"), device.max_sampled_images),
        ("storage images", kernel.bindings.count("storage_image"), device.max_storage_images),
    ):
        if need > limit:
            yield f"{need} {what}; the device allows {limit}"


def has_loop(spirv: bytes) -> bool:
    words, position = memoryview(spirv).cast("I"), _HEADER_WORDS
    while position < len(words):
        if words[position] & 0xFFFF == _OP_LOOP_MERGE:
            return True
        position += max(words[position] >> 16, 1)
    return False
