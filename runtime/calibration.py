"""Stores the device model that `pumice calibrate` measured, so that later compiles for that device use it.

Each device has one JSON file under `calibration/` in the cache folder. PUMICE_CALIBRATION=0 ignores them all.
"""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path

from . import cache
from .errors import FormatError
from .families import has_counted_units
from .files import replacing
from .profiles import find_target, target_to_json
from .target import Target


def stored_path(target: Target) -> Path:
    """The driver's version is no part of the name, so that a calibration outlasts updates."""
    units = target.compute_units if has_counted_units(target.family) else 0  # AMD gives many sizes of GPU one name.
    return cache.directory() / "calibration" / f"{cache.key(target.name, str(units))[:16]}.json"


def store(target: Target) -> Path:
    path = stored_path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(target_to_json(target), indent=2).encode() + b"\n")
    return path


def with_stored_calibration(target: Target) -> Target:
    path = stored_path(target)
    if os.environ.get("PUMICE_CALIBRATION") == "0" or not os.path.isfile(path):
        return target
    try:
        stored = find_target(path)
    except FormatError as error:
        warnings.warn(f"The stored calibration is ignored. Run `pumice calibrate` again. {error}", stacklevel=3)
        return target
    return replace(target, calibration=stored.calibration, compute_units=stored.compute_units)
