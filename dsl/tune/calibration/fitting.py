"""Derives a device model from measurements.

Limits are read off the points where a rate falls, and most speeds are ratios of peaks. The rates of the products' cost
model are fitted by regularised least squares. The fit works on logarithms, so that rates stay positive and errors are
relative, and it pulls each rate gently towards its starting value, which settles those that the data says little about.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.device_model import DeviceModel, MatmulRates
from pumice.runtime.families import has_counted_units, with_speeds
from pumice.runtime.target import Target

from ...tiling.candidates import ConfigTable
from ...tiling.cost_model import estimate_nanoseconds
from .measurements import Limits, Measurements, Peaks, ProductTime
from .probes import WORKGROUP_THREADS, largest_workgroup
from .products import problem_of

Vector = NDArray[np.float64]

FULL_SPEED = 0.7  # A rate that is at least this fraction of the best has not hit a limit.
_OPERATIONS_PER_LOAD = 5  # In a typical unrolled stencil.
_PULL = 0.05  # The error in one time that weighs as much as moving one rate by a factor of e.
_OUTLIER = 0.1  # Larger relative errors count linearly, since a tile that spills fits no model.
_SHARED_ERROR = 0.7  # How much to forgive of an error that all tiles of a shape share, which doesn't alter their order.
_ITERATIONS = 25


def fit(start: Target, measured: Measurements) -> Target:
    """`start` with a calibration. Whatever wasn't measured keeps the value that it has in `start.model`."""
    target = replace(start, compute_units=_compute_units(start, measured.peaks))
    model = _with_peaks(start.model, target.compute_units, measured.peaks)
    if measured.limits is not None:
        model = _with_limits(model, largest_workgroup(start), measured.limits)
    target = replace(target, calibration=model)

    def rates(on_matrix_units: bool) -> MatmulRates:
        times = [each for each in measured.products if _uses_matrix_units(each, target) == on_matrix_units]
        guesses = model.matmul_rates(on_matrix_units), start.model.matmul_rates(on_matrix_units)
        return _fit_rates(times, target, guesses) if times else guesses[0]

    return replace(target, calibration=replace(model, scalar_rates=rates(False), matrix_unit_rates=rates(True)))


def typical_error(times: Sequence[ProductTime], target: Target) -> float:
    """The median relative error of the target's cost model on these times."""
    errors = [
        _log_errors(group, target)(target.model.matmul_rates(_uses_matrix_units(group[0], target)))
        for group in _by_shape(times)
    ]
    return float(np.expm1(np.median(np.abs(np.concatenate(errors)))))


def _uses_matrix_units(time: ProductTime, target: Target) -> bool:
    return problem_of(time.shape, target).operands.unit is not None


def _compute_units(target: Target, peaks: Peaks) -> int:
    if target.is_cpu or has_counted_units(target.family):
        return target.compute_units
    return max(round(peaks.operations_per_second / peaks.workgroup_operations_per_second), 1)


def _with_peaks(model: DeviceModel, units: int, peaks: Peaks) -> DeviceModel:
    operations, memory_bytes = (rate * 1e-9 / units for rate in (peaks.operations_per_second, peaks.bytes_per_second))
    model = with_speeds(model, operations, memory_bytes, peaks.dispatch_seconds * 1e9)
    if not model.has_cheap_barriers:
        return model  # A CPU runs one workgroup at a time on each core, so more threads hide no latency.
    busy_threads = min(_at_full_speed(peaks.bandwidth_by_threads))
    return replace(model, busy_threads_per_unit=max(busy_threads // units, WORKGROUP_THREADS))


def _at_full_speed(rates: Mapping[int, float], best: float = 0) -> list[int]:
    return [setting for setting, rate in rates.items() if rate >= FULL_SPEED * (best or max(rates.values()))]


def _with_limits(model: DeviceModel, widest: int, limits: Limits) -> DeviceModel:
    """Limits are only ever raised, because the neutral model's already suit the smallest GPUs."""
    registers = max(model.registers_per_thread, *_at_full_speed(limits.by_registers))
    in_widest = _at_full_speed(limits.by_registers_in_largest_workgroup, max(limits.by_registers.values()))
    loads = max(_at_full_speed(limits.by_loads))
    return replace(
        model,
        registers_per_thread=registers,
        registers_per_unit=max(model.registers_per_unit, WORKGROUP_THREADS * registers, widest * max([0, *in_widest])),
        max_workgroup_threads=max(model.max_workgroup_threads, widest if in_widest else 0),
        max_loads_per_thread=max(model.max_loads_per_thread, loads),
        max_unrolled_operations=max(model.max_unrolled_operations, _OPERATIONS_PER_LOAD * loads),
        max_unrolled_depth=max([model.max_unrolled_depth, *_at_full_speed(limits.by_depth)]),
    )


def _by_shape(times: Sequence[ProductTime]) -> list[list[ProductTime]]:
    return [[each for each in times if each.shape == shape] for shape in dict.fromkeys(each.shape for each in times)]


def _log_errors(times: Sequence[ProductTime], target: Target) -> Callable[[MatmulRates], Vector]:
    """For the times of one shape, the logarithms of estimated over measured, as a function of the rates."""
    problem, measured = problem_of(times[0].shape, target), np.array([each.seconds * 1e9 for each in times])
    table = ConfigTable.of([each.config for each in times], problem.operands, target)
    return lambda rates: np.log(estimate_nanoseconds(problem, table, target, rates) / measured)


def _rates_from(logarithms: Vector) -> MatmulRates:
    rates = MatmulRates(*np.exp(logarithms).tolist())
    return replace(rates, overlap=min(max(rates.overlap, 1.0), 8.0))


def _fit_rates(times: Sequence[ProductTime], target: Target, guesses: Sequence[MatmulRates]) -> MatmulRates:
    """Fits from each guess, and keeps the best result."""
    shapes = [_log_errors(group, target) for group in _by_shape(times)]

    def fitted(guess: MatmulRates) -> tuple[float, Vector]:
        start = np.log(astuple(guess))

        def residuals(logarithms: Vector) -> Vector:
            rates = _rates_from(logarithms)
            errors = np.concatenate([(each := of_shape(rates)) - _SHARED_ERROR * each.mean() for of_shape in shapes])
            return np.concatenate([errors / (1 + (errors / _OUTLIER) ** 2) ** 0.25, _PULL * (logarithms - start)])

        return _least_squares(residuals, start)

    return _rates_from(min(map(fitted, guesses), key=lambda result: result[0])[1])


def _least_squares(residuals: Callable[[Vector], Vector], point: Vector) -> tuple[float, Vector]:
    """Levenberg and Marquardt's method. Returns the least sum of squares that it found, and where."""
    current, damping, step = residuals(point), 0.1, 0.02
    identity = np.eye(len(point))
    for _ in range(_ITERATIONS):
        jacobian = np.array([residuals(point + step * axis) - current for axis in identity]).T / step
        while damping < 1e3:
            moved = point - np.linalg.solve(jacobian.T @ jacobian + damping * identity, jacobian.T @ current)
            if (found := residuals(moved)) @ found < current @ current:
                break
            damping *= 4
        else:
            break
        has_settled = found @ found > 0.998 * (current @ current)
        point, current, damping = moved, found, damping / 4
        if has_settled:
            break
    return float(current @ current), point
