"""Targets and their device models as JSON, for building when the device isn't at hand. It needs no Vulkan."""

from __future__ import annotations

import json
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .device_model import MODEL_VERSION, DeviceModel, MatmulRates, StreamedRates
from .dtypes import DTYPES, DType, f16, f32
from .errors import FormatError
from .families import FAMILIES
from .named_targets import NAMED_TARGETS
from .target import FEATURES, MatrixShape, Target

PROFILES = {name: Target.named(name) for name in NAMED_TARGETS}
_MAY_BE_ZERO = {
    "subgroup_size",
    "subgroup_size_range",
    "reserved_registers",
    "tolerated_spills",
    "shared_bytes_per_unit",
    "min_tiled_iterations",
}


def target_to_json(target: Target) -> dict[str, Any]:
    """Plain lists and dicts, in an order that is the same in every process."""
    return {name: value for name, value in _plain_fields(target).items() if value is not None}


def _plain_fields(record: Any) -> dict[str, Any]:
    return {field.name: _plain(getattr(record, field.name)) for field in fields(record)}


def _plain(value: Any) -> Any:
    if isinstance(value, DeviceModel):
        return {"version": MODEL_VERSION} | _plain_fields(value)
    if isinstance(value, MatrixShape | MatmulRates | StreamedRates):
        return _plain_fields(value)
    if isinstance(value, tuple | frozenset):
        return list(map(_plain, value)) if isinstance(value, tuple) else sorted(value)
    return value.name if isinstance(value, DType) else value


def target_from_json(data: object) -> Target:
    """The Target that `target_to_json` described. A key that is left out has its portable value."""
    given = _read_fields(data, Target(), "target")
    if given.get("family"):
        _family(given["family"], "target.family")
    target = Target(**given)
    if unknown := sorted(target.features - FEATURES.keys()):
        raise FormatError(f"The target has the unknown feature {unknown[0]!r}. Features are {', '.join(FEATURES)}.")
    if "subgroups" in target.features and target.subgroup_size.bit_count() != 1:
        raise FormatError("The target has the feature 'subgroups', so its subgroup_size must be a power of two.")
    narrowest, widest = target.subgroup_size_range
    if widest and not (narrowest.bit_count() == 1 and narrowest <= target.subgroup_size <= widest):
        raise FormatError("The target's subgroup_size_range must start at a power of two, and hold its subgroup_size.")
    return target


def model_from_json(data: object, path: str = "calibration") -> DeviceModel:
    """A key that is left out has the value of the model's family."""
    if not isinstance(data, dict) or type(data.get("version")) is not int:
        raise FormatError(f"{path} is {data!r:.60}, but must be a JSON object with a version, from `pumice calibrate`.")
    if data["version"] != MODEL_VERSION:
        raise FormatError(
            f"{path} has version {data['version']}, but this Pumice reads version {MODEL_VERSION}. "
            "Calibrate the device again with this Pumice."
        )
    defaults = _family(data.get("family", "portable"), f"{path}.family")
    given = {key: value for key, value in data.items() if key != "version"}
    return replace(defaults, **_read_fields(given, defaults, path))


def _family(name: object, path: str) -> DeviceModel:
    if not isinstance(name, str) or name not in FAMILIES:
        raise FormatError(f"{path} is {name!r:.60}, but must be one of {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def _read_fields(data: object, example: Any, path: str) -> dict[str, Any]:
    names = [field.name for field in fields(example)]
    if not isinstance(data, dict):
        raise FormatError(f"{path} is {data!r:.60}, but must be a JSON object with the keys {', '.join(names)}.")
    if unknown := [key for key in data if key not in names]:
        raise FormatError(f"{path} has the unknown key {unknown[0]!r:.60}. Its keys are {', '.join(names)}.")
    return {key: _read(value, getattr(example, key), f"{path}.{key}") for key, value in data.items()}


def _read(value: Any, example: Any, path: str) -> Any:
    """`value` as the same kind of thing as `example`."""
    if example is None:  # A Target's calibration is its only optional field.
        return None if value is None else model_from_json(value, path)
    if isinstance(example, MatmulRates | StreamedRates):
        return replace(example, **_read_fields(value, example, path))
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
    elif type(example) is float:
        wanted = "a positive number"
        if type(value) in (int, float) and 0 < value < 1e12:
            return float(value)
    elif type(example) is int:
        least = 0 if path.rpartition(".")[2] in _MAY_BE_ZERO else 1
        wanted = f"an integer from {least} to {1 << 32}"
        if type(value) is int and least <= value <= 1 << 32:
            return value
    else:
        wanted = "text" if isinstance(example, str) else "true or false"
        if type(value) is type(example):
            return value
    raise FormatError(f"{path} is {value!r:.60}, but must be {wanted}.")


def find_target(name_or_path: str | os.PathLike[str]) -> Target:
    """A named target, or a JSON file: a target, or what `pumice devices --json` printed, for its chosen device."""
    if isinstance(name_or_path, str) and name_or_path in PROFILES:
        return PROFILES[name_or_path]
    try:
        data = json.loads(Path(name_or_path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(
            f"The target {os.fspath(name_or_path)!r} is neither a name ({', '.join(PROFILES)}) nor a readable JSON "
            f"file from `pumice devices --json` or `pumice calibrate`: {error}"
        ) from None
    if isinstance(data, list) and data and all(isinstance(entry, dict) for entry in data):
        data = next((entry for entry in data if entry.get("chosen")), data[0])
    try:
        return target_from_json(data.get("target", data) if isinstance(data, dict) else data)
    except FormatError as error:
        raise FormatError(f"{os.fspath(name_or_path)}: {error}") from None
