"""The built-in targets, as the keyword arguments of Target. Each is what one real device reports.

Those for AMD, Intel, Adreno, Apple, Mali and PowerVR are from Mesa 26.1. Other drivers for the same hardware may offer
less, so for a particular machine, `pumice devices --json` is the safer source.
"""

from __future__ import annotations

from typing import Any

from .dtypes import bf16, f16, f32, i8, i32, u8, u32

_PRESERVE_NAN = frozenset({"preserve_nan16", "preserve_nan32", "preserve_nan64"})
# What all of these have, unless it is taken out below.
_USUAL = _PRESERVE_NAN | {
    "int8", "int16", "int64", "float16", "float64", "round_even16", "round_even32", "round_even64", "shared_aliasing",
    "subgroups", "integer_dot", "atomic_int64",
}  # fmt: skip
_WITHOUT_F64 = _USUAL - {"float64", "preserve_nan64", "round_even64"}
_SHRINKING = frozenset({"shrinks_shared_vectors"})


def _descriptors(count: int) -> dict[str, int]:
    return {"max_storage_buffers": count, "max_sampled_images": count, "max_storage_images": count}


def _images(side_2d: int, side_3d: int) -> dict[str, int]:
    return {"max_image_2d": side_2d, "max_image_3d": side_3d}


_LARGE: dict[str, Any] = {"vulkan_version": (1, 3), "max_invocations": 1024, "max_workgroup_size": (1024, 1024, 1024)}
_AMD = _LARGE | _descriptors(8388606) | _images(16384, 8192) | {
    "features": _USUAL, "max_workgroups": (2**32 - 1, 65535, 65535), "max_shared_bytes": 65536,
    "max_buffer_bytes": 2**32 - 1, "subgroup_size": 64, "max_subgroups": 2**32 - 1,
    "subgroup_size_range": (32, 64), "quirks": _SHRINKING,
}  # fmt: skip
_AMD_INTEGER_SHAPES = [(16, 16, 16, operand, total) for operand in (u8, i8) for total in (u32, i32)]
_INTEL = _LARGE | _descriptors(1 << 25) | _images(16384, 2048) | {
    "features": _USUAL - {"float64", "round_even64"}, "max_workgroups": (2**31 - 1, 65535, 65535),
    "max_shared_bytes": 49152, "max_buffer_bytes": 1 << 31, "subgroup_size": 16, "max_subgroups": 128,
    "subgroup_size_range": (8, 32),
}  # fmt: skip

NAMED_TARGETS: dict[str, dict[str, Any]] = {
    "portable": {},
    # An H200, with driver 580.
    "nvidia-hopper": _LARGE | _descriptors(1 << 20) | _images(32768, 16384) | {
        "family": "nvidia", "compute_units": 132,
        "features": _USUAL - {"round_even32", "round_even64"}
        | {"atomic_float_add", "cooperative_matrix", "bfloat16_matrix"},
        "max_workgroup_size": (1024, 1024, 64), "max_workgroups": (2**31 - 1, 65535, 65535), "max_shared_bytes": 49152,
        "max_buffer_bytes": 2**32 - 1, "subgroup_size": 32,
        "matrix_shapes": [
            *[(16, n, k, f16, total) for total in (f16, f32) for n, k in ((16, 16), (8, 16), (8, 8))],
            *[(16, n, 32, *types) for n in (16, 8) for types in ((u8, u32), (i8, i32))],
            (16, 16, 16, bf16, f32),
        ],
    },
    # A Radeon RX 580.
    "amd-gcn": _AMD | _images(16384, 2048) | {
        "family": "amd-gcn", "compute_units": 36, "subgroup_size_range": (0, 0),
        "features": _USUAL - {"float16", "preserve_nan16", "round_even16"},
    },
    # A Radeon RX 6800.
    "amd-rdna2": _AMD | {"family": "amd-rdna2", "compute_units": 60},
    # Navi 31, as in the Radeon RX 7900 XTX.
    "amd-rdna3": _AMD | {
        "family": "amd-rdna3", "compute_units": 96, "features": _USUAL | {"atomic_float_add", "cooperative_matrix"},
        "matrix_shapes": [*_AMD_INTEGER_SHAPES, (16, 16, 16, f16, f16), (16, 16, 16, f16, f32)],
    },
    # Navi 48, as in the Radeon RX 9070 XT.
    "amd-rdna4": _AMD | _images(32768, 16384) | {
        "family": "amd-rdna4", "compute_units": 64,
        "features": _USUAL | {"atomic_float_add", "cooperative_matrix", "bfloat16_matrix"},
        "matrix_shapes": [
            *_AMD_INTEGER_SHAPES,
            *[(16, 16, 16, *types) for types in ((f16, f16), (bf16, bf16), (f16, f32), (bf16, f32))],
        ],
    },
    # Iris Xe, in Tiger Lake.
    "intel-xe-lp": _INTEL | _descriptors(201326592) | {
        "family": "intel-xe-lp", "compute_units": 6, "max_subgroups": 64,
    },
    # An Arc A770M. It reports matrix units too, but Pumice doesn't use them on this generation.
    "intel-arc": _INTEL | {"family": "intel-xe-hpg", "compute_units": 32, "max_buffer_bytes": 2**32 - 1},
    "intel-lunar-lake": _INTEL | {
        "family": "intel-xe2", "compute_units": 8, "features": _USUAL | {"cooperative_matrix", "bfloat16_matrix"},
        "subgroup_size_range": (16, 32),
        "matrix_shapes": [
            *[(8, 16, 16, operand, total) for operand in (f16, bf16) for total in (operand, f32)],
            (8, 16, 32, i8, i32),
            (8, 16, 32, u8, u32),
        ],
    },
    "adreno-740": _LARGE | _descriptors(1 << 24) | _images(16384, 2048) | {
        "family": "adreno", "compute_units": 6, "features": _WITHOUT_F64, "max_invocations": 2048,
        "max_shared_bytes": 32768, "subgroup_size": 64, "max_subgroups": 16, "subgroup_size_range": (64, 128),
        "quirks": _SHRINKING,
    },
    "apple-m1": _LARGE | _descriptors(1 << 20) | _images(16384, 16384) | {
        "family": "apple", "compute_units": 8, "features": _WITHOUT_F64 - {"atomic_int64"}, "subgroup_size": 32,
        "max_workgroup_size": (1024, 1024, 64), "max_workgroups": (2**31 - 1, 65535, 65535), "max_shared_bytes": 32768,
        "max_buffer_bytes": 2**31 - 1,
    },
    "mali-g610": _LARGE | _descriptors(1 << 20) | _images(16383, 512) | {
        "family": "mali", "compute_units": 4, "features": _WITHOUT_F64 - {"shared_aliasing"},
        "max_shared_bytes": 32768, "max_buffer_bytes": 2**32 - 1, "subgroup_size": 16, "max_subgroups": 64,
    },
    # A BXS-4-64, which offers little more than Vulkan's minimum.
    "powervr": {
        "family": "powervr", "compute_units": 1, "vulkan_version": (1, 2), "features": _PRESERVE_NAN | {"round_even32"},
        "max_storage_buffers": 8,
    },
    # Mesa 26, on a processor with 256-bit vectors.
    "lavapipe": _LARGE | _descriptors(1015808) | _images(16384, 4096) | {
        "is_cpu": True, "features": _USUAL | {"atomic_float_add", "cooperative_matrix"}, "max_shared_bytes": 32768,
        "subgroup_size": 8,
        "matrix_shapes": [(8, 8, 8, *types) for types in ((f16, f16), (f16, f32), (u8, u32), (i8, i32))],
    },
    "swiftshader": _images(16384, 2048) | {
        "is_cpu": True, "vulkan_version": (1, 3), "features": _PRESERVE_NAN | {"subgroups", "integer_dot"},
        "max_invocations": 256,
        "max_workgroup_size": (256, 256, 64), "max_shared_bytes": 32768, "max_storage_buffers": 30,
        "max_buffer_bytes": 1 << 30, "max_sampled_images": 200, "max_storage_images": 16, "subgroup_size": 4,
        "max_subgroups": 64,
    },
}  # fmt: skip
