"""Calibration: the fit on simulated devices, and the command on the real one."""

import json
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from click.testing import CliRunner
from pumice.apps.cli import main
from pumice.runtime import calibration
from pumice.runtime.families import FAMILIES, PORTABLE
from pumice.tiling.candidates import ConfigTable
from pumice.tiling.cost_model import estimate_nanoseconds, ranked_configs
from pumice.toolkit import find_target
from pumice.tune import calibrate
from pumice.tune.calibration.fitting import fit
from pumice.tune.calibration.measurements import Limits, Measurements, Peaks, ProductShape, ProductTime
from pumice.tune.calibration.products import next_config, problem_of, shapes_to_time

HOPPER = pu.Target.named("nvidia-hopper")
PEAKS = Peaks(30e12, 4e12, 2e-6, 30e12 / 20, {20 << 8: 1e12, 20 << 9: 2e12, 20 << 10: 3.5e12, 20 << 11: 4e12})
NO_LIMITS = Limits({32: 1.0, 128: 1.0, 256: 0.9}, {32: 1.0, 64: 1.0, 96: 0.2}, {32: 1.0, 512: 1.0}, {16: 1.0, 64: 1.0})


def simulated_seconds(shape, config):
    """The shipped model stands in for the device."""
    problem = problem_of(shape, HOPPER)
    table, rates = ConfigTable.of([config], problem.operands, HOPPER), HOPPER.model.matmul_rates(shape.dtype == "f16")
    return float(estimate_nanoseconds(problem, table, HOPPER, rates)[0]) * 1e-9


def test_a_fit_from_neutral_defaults_picks_good_tiles_for_other_shapes():
    start, measured, random = (
        replace(HOPPER, calibration=PORTABLE),
        Measurements(PEAKS, NO_LIMITS),
        np.random.default_rng(0),
    )
    unfitted = fit(start, measured)
    for _ in range(4):
        for shape in shapes_to_time(start, PEAKS.operations_per_second):
            config = next_config(shape, unfitted, measured.products, random)
            noisy = simulated_seconds(shape, config) * random.lognormal(0, 0.03)
            measured.products.append(ProductTime(shape, config, noisy))
    sizes = [(4096, 4096, 4096), (197, 768, 3072), (128, 384, 384), (3136, 64, 576), (49, 512, 4608), (64, 64, 65536)]
    shapes = [ProductShape(dtype, *size, True) for size in sizes for dtype in ("f16", "f32")]

    def mean_seconds(target):
        picks = [simulated_seconds(each, ranked_configs(problem_of(each, target), target, 1)[0]) for each in shapes]
        return np.exp(np.log(picks).mean())

    assert mean_seconds(fit(start, measured)) < 1.04 * mean_seconds(HOPPER) < mean_seconds(unfitted)


def test_limits_are_read_off_where_a_rate_falls():
    limits = Limits({32: 9.0, 64: 10.0, 128: 8.0, 192: 3.0}, {32: 9.0, 64: 9.0, 96: 2.0}, {32: 5.0, 256: 4.0, 512: 1.0})
    model = fit(replace(HOPPER, calibration=PORTABLE), Measurements(PEAKS, limits)).model
    assert (model.registers_per_thread, model.registers_per_unit, model.max_loads_per_thread) == (128, 65536, 256)


def test_a_known_family_keeps_its_limits_and_gets_its_units_counted(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    m1 = pu.Target.named("apple-m1")
    fitted = fit(m1, Measurements(PEAKS, None))
    assert (fitted.compute_units, fitted.model.busy_threads_per_unit, fitted.model.byte_cost) == (20, 1024, 7.5)
    assert fitted.model.dispatch_cost_per_unit == 2e-6 * 30e12 / 20
    assert fitted.model.registers_per_thread == FAMILIES["apple"].registers_per_thread
    calibration.store(fitted)
    assert calibration.with_stored_calibration(m1) == fitted
    assert fit(HOPPER, Measurements(PEAKS, None)).compute_units == HOPPER.compute_units


def test_the_command_stores_a_model_and_writes_a_target(device, monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    target, times = tmp_path / "gpu.json", tmp_path / "times.json"
    words = ["calibrate", "-d", str(device.info.index), "-b", "0", "-o", str(target), "--measurements", str(times)]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output
    peaks = json.loads(times.read_text())["peaks"]
    with pu.Device(device.info) as reopened:
        assert reopened.target == find_target(target)
        expected = peaks["operations_per_second"] / peaks["bytes_per_second"]
        assert reopened.target.calibration.byte_cost == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_a_neutral_calibration_measures_limits_and_products(device):
    result = calibrate(device, budget=40, neutral=True, save=False)
    assert result.path is None and result.target.model.family == "portable"
    assert min(result.measurements.limits.by_registers.values()) > 0
    assert min(result.measurements.limits.by_depth.values()) > 0


def test_bad_arguments_are_refused_before_anything_is_measured(tmp_path):
    with pytest.raises(pu.ArgumentError, match="budget= takes a number of seconds"):
        calibrate(budget=float("nan"))
    result = CliRunner().invoke(main, ["calibrate", "-o", str(tmp_path / "missing" / "gpu.json")])
    assert result.exit_code == 2 and "no folder" in result.output
