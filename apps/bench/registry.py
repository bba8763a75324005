"""What a benchmark is, and how they are found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NoReturn

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from . import suites
from .result import Result

BANDWIDTH = "bandwidth"
# The names that these suites had in release 0.1.0.
_SUITE_ALIASES = {"further": "vision_and_data", "held_out": "scientific"}


@dataclass(frozen=True)
class SweepSetting:
    device: pu.Device
    has_peer: bool
    seed: int
    limits: Mapping[str, float]  # the measured rates of BANDWIDTH, "f32" and "f16"


@dataclass(frozen=True)
class Case:
    """One benchmark at one size."""

    size: str
    pipeline: pu.Pipeline | pu.Program | None  # a Program is timed as it is; with None, `extras` measures everything
    schedule: pu.Schedule | None = None
    # In the pipeline's order. Without them, only the build is timed.
    arguments: Sequence[Any] | None = None
    # Gets the outputs as NumPy arrays, and raises AssertionError unless they match an independent reference.
    check: Callable[..., object] | None = None
    flops: float = 0
    bytes: float = 0  # the least that must be read and written
    unit: str = "f32"  # the limit that `flops` is compared with
    # Gets the torch module, then the arguments with arrays as CUDA tensors, and does the same work.
    peer: Callable[..., object] | None = None
    # Gets the device, and the torch module if peers are timed. Yields further figures, each with its name.
    # One that is named like a field of a Result fills that.
    extras: Callable[[pu.Device, Any], Iterable[tuple[str, float]]] | None = None
    # In place of all the above: measures many things together, and yields a Result for each.
    sweep: Callable[[SweepSetting], Iterable[Result]] | None = None


@dataclass(frozen=True)
class Benchmark:
    name: str
    suite: str
    summary: str
    make: Callable[[pu.Target], Case]
    measures: str | None = None


_registered: dict[str, Benchmark] = {}
Maker = Callable[[pu.Target], Case]


def benchmark(name: str, *, measures: str | None = None, summary: str | None = None) -> Callable[[Maker], Maker]:
    """Registers a function from a Target to a Case, which should be small if `target.is_cpu`.

    One that `measures` BANDWIDTH, or a Case's `unit`, sets that limit of the roofline with its own rate.
    """

    def register(make: Maker) -> Maker:
        suite = make.__module__.rpartition(".")[2]
        _registered[name] = Benchmark(name, suite, summary or (make.__doc__ or "").partition("\n")[0], make, measures)
        return make

    return register


@cache
def _suite(name: str) -> list[Benchmark]:
    """A suite that can't be imported is one failing benchmark, so that the others still run."""
    try:
        import_module(f".{name}", suites.__name__)
    except Exception as error:

        def fail(target: pu.Target, error: Exception = error) -> NoReturn:
            raise error

        return [Benchmark(name, name, f"can't be loaded: {error}", fail)]
    return [each for each in _registered.values() if each.suite == name]


def select(patterns: Sequence[str]) -> list[Benchmark]:
    """The benchmarks that these suites, names or wildcards stand for; all of them if there are none."""
    names = [module.name for module in iter_modules(suites.__path__)]
    chosen = []
    for pattern in [_SUITE_ALIASES.get(each, each) for each in patterns] or names:
        candidates = _suite(pattern) if pattern in names else [each for name in names for each in _suite(name)]
        matches = [each for each in candidates if pattern in names or fnmatchcase(each.name, pattern)]
        if not matches and pattern not in names:
            raise pu.ArgumentError(
                f"There is no benchmark {pattern!r}. The suites are {', '.join(names)}, "
                f"and the benchmarks {', '.join(each.name for each in candidates)}."
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def measuring(limit: str) -> Benchmark | None:
    """The benchmark that measures a limit."""
    _suite("basics")
    _suite("linalg")
    return next((each for each in _registered.values() if each.measures == limit), None)


def sampled_rows(count: int, samples: int = 32) -> NDArray[np.intp]:
    """The first and last rows and some between, for a reference that is too slow to compute in full."""
    return np.unique([0, count - 1, *np.random.default_rng(count).integers(0, count, samples)])


def checked_case(
    pipeline: pu.Pipeline, schedule: pu.Schedule, arrays: list[NDArray[Any]], reference: Callable[[], NDArray[Any]],
    tolerance: float, sample: Any = Ellipsis,
) -> Case:  # fmt: skip
    """`reference` gives the `sample` of the result, and `tolerance` is a share of its largest value."""

    def check(result: NDArray[Any]) -> None:
        expected = reference()
        np.testing.assert_allclose(result[sample], expected, rtol=0, atol=tolerance * np.abs(expected).max())

    return Case("x".join(map(str, arrays[0].shape)), pipeline, schedule, arrays, check)
