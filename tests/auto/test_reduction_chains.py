"""Chains of small reductions with no written schedule, which become one kernel."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.toolkit import Copy

HOPPER = pu.Target.named("nvidia-hopper")


def squeeze_and_excite(batch, pixels, channels, hidden_size, channels_last=True, also_returns_hidden=False):
    """The pipeline, its argument, and its result in float64."""
    random = np.random.default_rng(0)
    data = random.standard_normal((batch, pixels, channels), np.float32) + 1
    down = random.standard_normal((hidden_size, channels), np.float32) / channels**0.5
    up = random.standard_normal((channels, hidden_size), np.float32) / hidden_size**0.5
    given = data if channels_last else data.transpose(0, 2, 1).copy()

    x, first, second = pu.Input("x", pu.f32, given.shape), pu.constant(down, name="down"), pu.constant(up, name="up")
    (n, c, h), mean = pu.vars("n c h"), pu.Func("mean")
    hidden, gate = pu.Func("hidden", (batch, hidden_size)), pu.Func("gate", (batch, channels))
    p, k, m = pu.RVar("p", pixels), pu.RVar("k", channels), pu.RVar("m", hidden_size)
    mean[n, c] = pu.sum(x[n, p, c] if channels_last else x[n, c, p], p) / pixels
    hidden[n, h] = pu.maximum(pu.sum(first[h, k] * mean[n, k], k), 0)
    gate[n, c] = pu.tanh(pu.sum(second[c, m] * hidden[n, m], m))
    expected = np.tanh(np.maximum(data.astype(np.float64).mean(1) @ down.T, 0) @ up.T)
    return pu.Pipeline("excite", [x], (gate, hidden) if also_returns_hidden else gate), given, expected


@pytest.mark.parametrize(
    ("batch", "pixels", "channels", "hidden", "channels_last"),
    [(1, 49, 208, 52, True), (1, 196, 96, 24, False), (3, 25, 37, 11, True), (2, 1000, 8, 19, True)],
)
def test_matches_float64(device, batch, pixels, channels, hidden, channels_last):
    pipeline, data, expected = squeeze_and_excite(batch, pixels, channels, hidden, channels_last)
    target = replace(device.target, is_cpu=False, family="nvidia", calibration=None, compute_units=132)
    program = pu.build(pipeline, target=target, checked=True)
    assert len(program.kernels) == 1
    np.testing.assert_allclose(pu.Executable(program, device)(data), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("pixels", "channels", "hidden", "also_returns_hidden", "kernels"),
    [(49, 256, 64, False, 1), (784, 512, 32, False, 2), (49, 256, 64, True, 2), (196, 2048, 512, False, 3)],
)
def test_only_small_private_stages_are_fused(pixels, channels, hidden, also_returns_hidden, kernels):
    pipeline, *_ = squeeze_and_excite(1, pixels, channels, hidden, also_returns_hidden=also_returns_hidden)
    assert len(pu.build(pipeline, target=HOPPER).kernels) == kernels


def test_a_device_with_few_bindings_gets_no_copies():
    pipeline, *_ = squeeze_and_excite(1, 16, 64, 16)
    assert not any(isinstance(step, Copy) for step in pu.build(pipeline, target="portable").steps)


@pytest.mark.parametrize(("rows", "channels", "results"), [(100, 8, 256), (16, 64, 32)])
def test_searches_leave_room_to_merge_their_partial_results(device, rows, channels, results):
    x, weights = pu.Input("x", pu.f32, (rows, channels)), pu.Input("weights", pu.f32, (channels, results))
    (c, j), r, k = pu.vars("c j"), pu.RVar("r", rows), pu.RVar("k", channels)
    first, second = pu.Func("first"), pu.Func("second", (results,))
    first[c] = pu.argmax(x[r, c], r)
    second[j] = pu.argmax(weights[k, j] * pu.cast(pu.f32, first[k]), k)
    data, matrix = (np.random.default_rng(0).standard_normal(each.shape, np.float32) for each in (x, weights))
    target = replace(device.target, is_cpu=False, family="nvidia", calibration=None, compute_units=132)
    found = pu.Executable(pu.build(pu.Pipeline("searches", [x, weights], second), target=target), device)(data, matrix)
    np.testing.assert_array_equal(found, (matrix * np.float32(data.argmax(0))[:, None]).argmax(0))
