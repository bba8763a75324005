"""The tuning database: what the tuner found, kept on disk for later compiles.

    tuning/TARGET/PIPELINE.json    the best schedule's text, for each set of sizes that was tuned
    tuning/TARGET/kernels.json     the best choices for each structure of kernel, which any pipeline can use

TARGET and PIPELINE are hashes. Released records must stay readable, so what goes into those hashes must never change.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pumice.runtime import cache
from pumice.runtime.files import replacing
from pumice.runtime.target import Target

from .. import __version__
from ..frontend.pipeline import Pipeline
from ..frontend.sources import Constant
from .choices import Key

FORMAT = 1
_KERNELS = "kernels"


@dataclass(frozen=True)
class TuningRecord:
    """The fastest schedule found for a pipeline at some sizes, and the choices that led to it."""

    sizes: dict[str, int]
    schedule: str
    seconds: float
    choices: list[list[Any]]


@dataclass(frozen=True)
class Tuned:
    """What one compile needs: the likely sizes, and either a tuned schedule or the tuned choices of known kernels."""

    sizes: tuple[tuple[str, int], ...]
    schedule: str | None = None
    choices: tuple[tuple[Key, Any], ...] = ()


def folder_of(target: Target) -> Path:
    """Only what makes a schedule legal is hashed, so that records outlast most updates of a driver.

    Release 0.1.0 gave some GPUs another subgroup size than they have now, or none. So if there is a folder for this
    device under another size, that one stays in use.
    """
    root = cache.directory() / "tuning"
    workgroup = target.max_invocations, target.max_workgroup_size, target.max_shared_bytes

    def folder(subgroup_size: int) -> Path:
        subgroups = subgroup_size, target.max_subgroups, bool(target.matrix_shapes)
        return root / _hash(json.dumps([target.name, target.is_cpu, workgroup, subgroups]))[:16]

    sizes = (target.subgroup_size, 0, 32, 128) if target.family and target.subgroup_size else ()
    return next(filter(Path.is_dir, map(folder, sizes)), folder(target.subgroup_size))


def look_up(pipeline: Pipeline, target: Target, estimates: Mapping[str, int]) -> Tuned:
    """Of a pipeline's records, the one whose sizes are nearest to `estimates` wins. The latest breaks a tie."""
    sizes = tuple(sorted(estimates.items()))
    if os.environ.get("PUMICE_TUNING") == "0" or not folder_of(target).is_dir():
        return Tuned(sizes)
    if records := read_records(pipeline, target):
        return Tuned(sizes, min(reversed(records), key=lambda each: _distance(each.sizes, estimates)).schedule)
    return Tuned(sizes, None, tuple(read_kernel_choices(target).items()))


def _distance(sizes: Mapping[str, int], others: Mapping[str, int]) -> float:
    """Sizes are compared by their ratio, since that is what changes the best schedule."""
    pairs = [(sizes[name], size) for name, size in others.items() if name in sizes]
    return sum(abs(math.log(1 + abs(a)) - math.log(1 + abs(b))) for a, b in pairs)


def read_records(pipeline: Pipeline, target: Target) -> list[TuningRecord]:
    shape = {"sizes": dict, "schedule": str, "seconds": float, "choices": list}

    def is_valid(entry: Any) -> bool:
        types = {name: type(value) for name, value in entry.items()}
        return types == shape and all(isinstance(size, int) for size in entry["sizes"].values())

    return [TuningRecord(**entry) for entry in _read(_path(pipeline, target), is_valid)]


def read_kernel_choices(target: Target) -> dict[Key, Any]:
    return from_rows(_read(folder_of(target) / f"{_KERNELS}.json", lambda row: len(from_rows([row])) == 1))


def save(pipeline: Pipeline, target: Target, record: TuningRecord, kernel_choices: Mapping[Key, Any]) -> Path:
    import filelock

    path = _path(pipeline, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.parent / "lock"):
        others = [each for each in read_records(pipeline, target) if each.sizes != record.sizes]
        _write(path, target, [asdict(each) for each in (*others, record)])
        _write(path.with_stem(_KERNELS), target, to_rows({**read_kernel_choices(target), **kernel_choices}))
    return path


def to_rows(choices: Mapping[Key, Any]) -> list[list[Any]]:
    return [[*key, value] for key, value in choices.items()]


def from_rows(rows: list[Any]) -> dict[Key, Any]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    valid = [row for row in rows if isinstance(row, list) and len(row) == 3 and not isinstance(row[2], dict)]
    return {(str(subject), str(name)): frozen(value) for subject, name, value in valid}


def _path(pipeline: Pipeline, target: Target) -> Path:
    """The name is a hash of the pipeline's text, because that stays the same from one release to the next."""
    from ..frontend.text.write_pipeline import write_pipeline  # Its parser is slow to import, and often not needed.

    return folder_of(target) / f"{_hash(write_pipeline(pipeline, _outline))[:32]}.json"


def _outline(source: Constant) -> str:
    """Stands for a constant in the pipeline's text. Its values are left out, as they don't change the best schedule."""
    return json.dumps([source.dtype.name, source.shape])


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _read(path: Path, is_valid: Callable[[Any], bool]) -> list[Any]:
    """A file's entries. There are none if it is missing, damaged, or in a later format."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            return []
        if all(map(is_valid, content["entries"])):
            return list(content["entries"])
    except OSError:
        return []
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    warnings.warn(f"The tuning record {path} is damaged, and is ignored. Delete it, or tune again.", stacklevel=2)
    return []


def _write(path: Path, target: Target, entries: list[Any]) -> None:
    content = {"format": FORMAT, "pumice": __version__, "device": target.name, "entries": entries}
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())
