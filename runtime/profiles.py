"""Targets as JSON, and named profiles to build for when the device isn't at hand. Needs no Vulkan."""

from __future__ import annotations

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from .dtypes import DTYPES, DType, bf16, f16, f32, i8, i32, u8, u32
from .errors import FormatError
from .target import FEATURES, MatrixShape, Target

_PRESERVE_NAN = frozenset({"preserve_nan16", "preserve_nan32", "preserve_nan64"})
_COMMON_FEATURES = _PRESERVE_NAN | {
    "int8", "int16", "int64", "float16", "float64", "round_even16", "atomic_float_add", "shared_aliasing", "subgroups",
    "cooperative_matrix",
}  # fmt: skip

PROFILES = {
    target.name: target
    for target in (
        Target.portable(),
        Target(
            name="nvidia-hopper",  # as an H200 reports with driver 580
            vulkan_version=(1, 3),
            features=_COMMON_FEATURES | {"bfloat16_matrix"},
            max_invocations=1024,
            max_workgroup_size=(1024, 1024, 64),
            max_workgroups=(2**31 - 1, 65535, 65535),
            max_shared_bytes=49152,
            max_storage_buffers=1 << 20,
            max_buffer_bytes=2**32 - 1,
            max_sampled_images=1 << 20,
            max_storage_images=1 << 20,
            max_image_2d=32768,
            max_image_3d=16384,
            subgroup_size=32,
            matrix_shapes=(
                *[MatrixShape(16, n, k, f16, total) for total in (f16, f32) for n, k in ((16, 16), (8, 16), (8, 8))],
                *[MatrixShape(16, n, 32, *pair) for n in (16, 8) for pair in ((u8, u32), (i8, i32))],
                MatrixShape(16, 16, 16, bf16, f32),
            ),
            compute_units=132,
        ),
        Target(
            name="lavapipe",  # Mesa 26 on a processor with 256-bit vectors
            vulkan_version=(1, 3),
            features=_COMMON_FEATURES,
            max_invocations=1024,
            max_workgroup_size=(1024, 1024, 1024),
            max_shared_bytes=32768,
            max_storage_buffers=1015808,
            max_sampled_images=1015808,
            max_storage_images=1015808,
            max_image_2d=16384,
            max_image_3d=4096,
            subgroup_size=8,
            matrix_shapes=tuple(MatrixShape(8, 8, 8, *pair) for pair in ((f16, f16), (f16, f32), (u8, u32), (i8, i32))),
            is_cpu=True,
        ),
        Target(
            name="swiftshader",
            vulkan_version=(1, 3),
            features=_PRESERVE_NAN | {"subgroups"},
            max_invocations=256,
            max_workgroup_size=(256, 256, 64),
            max_shared_bytes=32768,
            max_storage_buffers=30,
            max_buffer_bytes=1 << 30,
            max_sampled_images=200,
            max_storage_images=16,
            max_image_2d=16384,
            max_image_3d=2048,
            subgroup_size=4,
            max_subgroups=64,
            is_cpu=True,
        ),
    )
}


def target_to_json(target: Target) -> dict[str, Any]:
    """Plain lists and dicts, in an order that is the same in every process."""
    return {field.name: _plain(getattr(target, field.name)) for field in fields(target)}


def _plain(value: Any) -> Any:
    if isinstance(value, MatrixShape):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple | frozenset):
        return list(map(_plain, value)) if isinstance(value, tuple) else sorted(value)
    return value.name if isinstance(value, DType) else value


def target_from_json(data: object) -> Target:
    """The Target that `target_to_json` described. A key that is left out has its portable value."""
    target = Target(**_read_fields(data, Target(), "target"))
    if unknown := sorted(target.features - FEATURES.keys()):
        raise FormatError(f"The target has the unknown feature {unknown[0]!r}. Features are {', '.join(FEATURES)}.")
    if "subgroups" in target.features and target.subgroup_size.bit_count() != 1:
        raise FormatError("The target has the feature 'subgroups', so its subgroup_size must be a power of two.")
    return target


def _read_fields(data: object, example: Any, path: str) -> dict[str, Any]:
    names = [field.name for field in fields(example)]
    if not isinstance(data, dict):
        raise FormatError(f"{path} is {data!r:.60}, but must be a JSON object with the keys {', '.join(names)}.")
    if unknown := [key for key in data if key not in names]:
        raise FormatError(f"{path} has the unknown key {unknown[0]!r:.60}. Its keys are {', '.join(names)}.")
    return {key: _read(value, getattr(example, key), f"{path}.{key}") for key, value in data.items()}


def _read(value: Any, example: Any, path: str) -> Any:
    """`value` as the same kind of thing as `example`."""
    if example == ():
        wanted, shape = (
            "a list of objects with rows, columns, depth, operand and accumulator",
            MatrixShape(1, 1, 1, f16, f32),
        )
        if isinstance(value, list):
            entries = [_read_fields(entry, shape, f"{path}[{i}]") for i, entry in enumerate(value)]
            if all(len(entry) == len(fields(shape)) for entry in entries):
                return tuple(MatrixShape(**entry) for entry in entries)
    elif isinstance(example, tuple):
        wanted = f"a list of {len(example)} integers"
        if isinstance(value, list) and len(value) == len(example):
            return tuple(_read(item, default, path) for item, default in zip(value, example))
    elif isinstance(example, frozenset):
        wanted = "a list of names"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return frozenset(value)
    elif isinstance(example, DType):
        wanted = f"one of {', '.join(DTYPES)}"
        if isinstance(value, str) and value in DTYPES:
            return DTYPES[value]
    elif type(example) is int:
        least = min(example, 1)
        wanted = f"an integer from {least} to {1 << 32}"
        if type(value) is int and least <= value <= 1 << 32:
            return value
    else:
        wanted = "text" if isinstance(example, str) else "true or false"
        if type(value) is type(example):
            return value
    raise FormatError(f"{path} is {value!r:.60}, but must be {wanted}.")


def find_target(name_or_path: str | os.PathLike[str]) -> Target:
    """A named profile, or a JSON file: a target, or what `pumice devices --json` printed, for its chosen device."""
    if isinstance(name_or_path, str) and name_or_path in PROFILES:
        return PROFILES[name_or_path]
    try:
        data = json.loads(Path(name_or_path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(
            f"The target {os.fspath(name_or_path)!r} is neither a profile ({', '.join(PROFILES)}) nor a readable JSON "
            f"file from `pumice devices --json`: {error}"
        ) from None
    if isinstance(data, list) and data and all(isinstance(entry, dict) for entry in data):
        data = next((entry for entry in data if entry.get("chosen")), data[0])
    try:
        return target_from_json(data.get("target", data) if isinstance(data, dict) else data)
    except FormatError as error:
        raise FormatError(f"{os.fspath(name_or_path)}: {error}") from None
