"""What a Program needs of a device, as a list that both runtimes go through."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from ..target import FEATURES, MatrixShape, Target
from .parts import Kernel, ProgramData
from .spirv_scan import fragment_types, has_loop
from .values import bound_buffers, fixed_values


class DeviceNeed(NamedTuple):
    kind: str  # a pumice_need_kind, without its prefix
    text: str
    amounts: tuple[Any, ...] = (0,)
    feature: str | None = None


def needs(program: ProgramData) -> list[DeviceNeed]:
    """Lists what a program needs of a device at any sizes. Limits that every device meets are left out."""
    version = program.target.vulkan_version
    found = [DeviceNeed("VERSION", "Vulkan {}.{}".format(*version), version)]
    users: dict[DeviceNeed, list[str]] = {}
    for kernel in program.kernels:
        for need in _kernel_needs(kernel, program.target):
            users.setdefault(need, []).append(kernel.name)
    for need, (first, *others) in users.items():
        more = f" and {len(others)} more" if others else ""
        found.append(need._replace(text=f"{need.text} (kernel '{first}'{more})"))
    return found + list(_constant_needs(program))


def unmet_needs(program: ProgramData, device: Target, subgroup_sizes: Container[int]) -> list[str]:
    limits, unmet = _limits(device), []
    for need in needs(program):
        if need.kind in limits and need.amounts > (limits[need.kind],):
            unmet.append(f"{need.text}; the device allows {limits[need.kind]}")
        elif need.kind not in limits and not _is_met(need, device, subgroup_sizes):
            unmet.append(need.text)
    return unmet


def _limits(device: Target) -> dict[str, int]:
    return {
        "INVOCATIONS": device.max_invocations,
        **{f"WORKGROUP_{axis}": limit for axis, limit in zip("XYZ", device.max_workgroup_size)},
        "SUBGROUPS": device.max_subgroups,
        "SHARED_BYTES": device.max_shared_bytes,
        "STORAGE_BUFFERS": device.max_storage_buffers,
        "SAMPLED_IMAGES": device.max_sampled_images,
        "STORAGE_IMAGES": device.max_storage_images,
        "BUFFER_BYTES": device.max_buffer_bytes,
        "IMAGE_2D": device.max_image_2d,
        "IMAGE_3D": device.max_image_3d,
    }


def _is_met(need: DeviceNeed, device: Target, subgroup_sizes: Container[int]) -> bool:
    match need.kind:
        case "VERSION":
            return need.amounts <= device.vulkan_version
        case "FEATURE":
            return need.feature in device.features
        case "SUBGROUP_SIZE":
            return "subgroups" in device.features and need.amounts[0] in subgroup_sizes
        case "MATRIX":  # If the feature itself is missing, only that is reported.
            return "cooperative_matrix" not in device.features or MatrixShape(*need.amounts) in device.matrix_shapes
        case _:
            return "short_loops" not in device.quirks


def _kernel_needs(kernel: Kernel, target: Target) -> Iterator[DeviceNeed]:
    for feature in sorted(kernel.features):
        meaning = FEATURES.get(feature, "unknown to this version of Pumice")
        yield DeviceNeed("FEATURE", f"the feature {feature}: {meaning}", feature=feature)
    if kernel.subgroup_size:
        yield DeviceNeed("SUBGROUP_SIZE", f"subgroups of {kernel.subgroup_size}", (kernel.subgroup_size,))
    for shape in _matrix_shapes_used(kernel, target) if "cooperative_matrix" in kernel.features else ():
        amounts = shape.rows, shape.columns, shape.depth, shape.operand, shape.accumulator
        yield DeviceNeed("MATRIX", "{}x{}x{} matrices of {} into {}".format(*amounts), amounts)
    if "short_loops" not in target.quirks and has_loop(kernel.spirv):
        yield DeviceNeed(
            "LONG_LOOPS",
            "loops of any length, which this driver cuts short; `pumice driver install` fetches a better one",
        )
    invocations, least = math.prod(kernel.workgroup_size), Target.portable()
    subgroups = kernel.subgroup_size and invocations // kernel.subgroup_size
    for kind, what, amount, guaranteed in (
        ("INVOCATIONS", "invocations in a workgroup", invocations, least.max_invocations),
        *(
            (f"WORKGROUP_{axis.upper()}", f"invocations along {axis}", size, limit)
            for axis, size, limit in zip("xyz", kernel.workgroup_size, least.max_workgroup_size)
        ),
        ("SUBGROUPS", "subgroups in a workgroup", subgroups, 1),
        ("SHARED_BYTES", "bytes of shared memory", kernel.shared_bytes, least.max_shared_bytes),
        ("STORAGE_BUFFERS", "storage buffers", kernel.bindings.count("buffer"), least.max_storage_buffers),
        ("SAMPLED_IMAGES", "sampled images", kernel.bindings.count("sampled_image"), least.max_sampled_images),
        ("STORAGE_IMAGES", "storage images", kernel.bindings.count("storage_image"), least.max_storage_images),
    ):
        if amount > guaranteed:
            yield DeviceNeed(kind, f"{amount} {what}", (amount,))


def _matrix_shapes_used(kernel: Kernel, target: Target) -> Iterator[MatrixShape]:
    declared = fragment_types(kernel.spirv)
    for shape in target.matrix_shapes:
        left, right = (0, shape.rows, shape.depth, shape.operand), (1, shape.depth, shape.columns, shape.operand)
        if {left, right, (2, shape.rows, shape.columns, shape.accumulator)} <= declared:
            yield shape


def _constant_needs(program: ProgramData) -> Iterator[DeviceNeed]:
    for buffer in (program.buffers[i] for i in sorted(bound_buffers(program))):
        held = program.constants if buffer.kind == "constant" else program.states
        nbytes = held[buffer.source].nbytes if buffer.kind in ("constant", "state") else 0
        if nbytes > Target.max_buffer_bytes:
            yield DeviceNeed("BUFFER_BYTES", f"{nbytes:,} bytes in the {buffer.kind} '{buffer.name}'", (nbytes,))
    values = fixed_values(program)
    for image in program.images:
        if image.constant is not None:
            side = max(values[ref] for ref in image.extent)
            yield DeviceNeed(f"IMAGE_{len(image.extent)}D", f"a texture of {side} a side for '{image.name}'", (side,))
