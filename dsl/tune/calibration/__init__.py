"""Calibration: measures a device, and fits the model by which schedules are chosen for it.

`probes` times the device's peaks and finds its limits, `products` times matrix products with many tiles, and `fitting`
turns those `measurements` into a DeviceModel.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pumice.runtime.calibration import store
from pumice.runtime.errors import ArgumentError
from pumice.runtime.execution.device import Device, DeviceLike, get_device
from pumice.runtime.families import PORTABLE
from pumice.runtime.target import Target
from tqdm import tqdm

from ...tiling.candidates import MatmulConfig
from ..candidates import executor_or_default
from .fitting import FULL_SPEED, fit, typical_error
from .measurements import Limits, Measurements
from .probes import WORKGROUP_THREADS, Probes, largest_workgroup
from .products import ProductTimer, next_config, shapes_to_time

_REGISTERS = (32, 64, 96, 128, 192, 256)
_LOADS = (32, 64, 128, 256, 512)
_DEPTHS = (16, 32, 64)
_BATCH = 8  # How many products are compiled, and then timed, together.


@dataclass(frozen=True)
class Calibration:
    """`target` is the device's, with the fitted model. `path` is where it was stored, if it was."""

    target: Target
    measurements: Measurements
    # The median relative error of the fitted model on the products that were timed, if there were any.
    error: float | None
    path: Path | None


def calibrate(
    device: DeviceLike = None, *, budget: float = 60, neutral: bool = False, progress: bool | None = None,
    save: bool = True,
) -> Calibration:  # fmt: skip
    """Measures a device for about `budget` seconds, and fits its model.

    The limits on registers and code are those of the device's family. They are measured too if it has no family, or
    with `neutral`. Devices that are opened later use the result, unless `save` is off. By default there is a progress
    bar only on a terminal.
    """
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 <= budget < math.inf:
        raise ArgumentError(f"budget= takes a number of seconds, not {budget!r}.")
    device, started = get_device(device), time.monotonic()
    start = replace(device.target, calibration=PORTABLE if neutral else None)
    is_hidden = None if progress is None else not progress  # None lets tqdm test for a terminal.
    layout = "Calibrating: {bar} {n:.0f}/{total:.0f} s{postfix}"
    with tqdm(total=max(budget, 1), bar_format=layout, disable=is_hidden) as bar:

        def report(activity: str) -> None:
            bar.n = min(time.monotonic() - started, max(budget, 1))
            bar.set_postfix_str(activity)

        measurements = _measure(device, start, started + budget, report)
        target = fit(start, measurements)
        report("done")
    error = typical_error(measurements.products, target) if measurements.products else None
    return Calibration(target, measurements, error, store(target) if save else None)


def _measure(device: Device, start: Target, deadline: float, report: Callable[[str], None]) -> Measurements:
    report("peaks")
    probes = Probes(device, start)
    measured = Measurements(probes.peaks(), _measure_limits(probes, start, report) if start.model is PORTABLE else None)
    if not start.model.has_cheap_barriers:
        return measured  # Such a device's products aren't tiled.
    with executor_or_default(None) as executor:
        timer = ProductTimer(device, probes, executor)
        if measured.limits is not None:
            report("depth of unrolling")
            measured.limits.by_depth = _measure_depths(timer, start, measured.peaks.operations_per_second)
        _time_products(timer, start, measured, deadline, report)
    return measured


def _until_slow(settings: Iterable[int], rate_at: Callable[[int], float]) -> dict[int, float]:
    """Stops at the first setting that is past a limit, since a driver may take minutes over a kernel far past it."""
    rates: dict[int, float] = {}
    for setting in settings:
        rates[setting] = rate_at(setting)
        if rates[setting] < FULL_SPEED * max(rates.values()):
            break
    return rates


def _measure_limits(probes: Probes, target: Target, report: Callable[[str], None]) -> Limits:
    def arithmetic_rate(registers: int, threads: int) -> float:
        report(f"{registers} registers in each of {threads} threads")
        return probes.arithmetic_rate(registers, threads)

    def load_rate(loads: int) -> float:
        report(f"{loads} loads in a thread")
        return probes.load_rate(loads)

    return Limits(
        _until_slow(_REGISTERS, lambda registers: arithmetic_rate(registers, WORKGROUP_THREADS)),
        _until_slow(_REGISTERS, lambda registers: arithmetic_rate(registers, largest_workgroup(target))),
        _until_slow(_LOADS, load_rate),
    )


def _measure_depths(timer: ProductTimer, target: Target, operations_per_second: float) -> dict[int, float]:
    shape = next(each for each in shapes_to_time(target, operations_per_second) if each.dtype == "f32")

    def rate(depth: int) -> float:
        (timed,) = timer.time([(shape, MatmulConfig(32, 32, depth, (2, 2), 1, 1))], target)
        return shape.rows * shape.columns * shape.depth / timed.seconds

    return _until_slow([depth for depth in _DEPTHS if 2 * 4 * 40 * depth <= target.max_shared_bytes], rate)


def _time_products(
    timer: ProductTimer, start: Target, measured: Measurements, deadline: float, report: Callable[[str], None]
) -> None:
    """Each round times one more tile for each shape. Every other round takes the current model at its word."""
    shapes, random = shapes_to_time(start, measured.peaks.operations_per_second), np.random.default_rng(0)
    batch_seconds = 0.0
    for is_exploring in itertools.cycle((False, True)):
        target = fit(start, measured)
        configs = [next_config(shape, target, measured.products, random if is_exploring else None) for shape in shapes]
        jobs = [(shape, config) for shape, config in zip(shapes, configs) if config is not None]
        if not jobs:
            return
        for first in range(0, len(jobs), _BATCH):
            if (batch_start := time.monotonic()) + batch_seconds >= deadline:
                return
            report(f"{len(measured.products)} products")
            measured.products += timer.time(jobs[first : first + _BATCH], target)
            batch_seconds = time.monotonic() - batch_start
