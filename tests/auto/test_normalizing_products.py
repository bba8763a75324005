"""Small products with no written schedule, which normalise their own rows."""

from dataclasses import replace
from random import Random

import numpy as np
import pumice as pu
import pytest
from auto.test_convolutions import needs_matrix_units
from pumice.autoschedule import choose_schedule
from pumice.autoschedule.choices import Choices, Decision
from pumice.lower.analysis.bounds_inference import infer_bounds

HOPPER = pu.Target.named("nvidia-hopper")
SEEDS = [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8)]]


def normalized(x, rows, norm="layer"):
    """`x` has the axes `rows`, and then the one that is normalised."""
    depth, c = x.shape[-1], pu.Var("c")
    r, s = pu.RVar("r", depth), pu.RVar("s", depth)
    first, second, normed = pu.Func("first"), pu.Func("second"), pu.Func("normed", x.shape)

    def wide(at):
        return pu.cast(pu.f32, x[(*rows, at)])

    if norm == "layer":
        first[rows] = pu.sum(wide(r), r) / depth
        second[rows] = pu.rsqrt(pu.sum((wide(s) - first[rows]) ** 2, s) / depth + 1e-5)
        normed[(*rows, c)] = pu.cast(pu.f16, (wide(c) - first[rows]) * second[rows])
    else:
        first[rows] = pu.max_over(wide(r), r)
        second[rows] = pu.sum(pu.exp(wide(s) - first[rows]), s)
        normed[(*rows, c)] = pu.cast(pu.f16, pu.exp(wide(c) - first[rows]) / second[rows])
    return normed


def dense(shape, columns, norm="layer", also_returns_norm=False, is_swapped=False):
    """The pipeline, and a reference in float64."""
    x, rows = pu.Input("x", pu.f16, shape), tuple(pu.Var(f"i{n}") for n in range(len(shape) - 1))
    matrix = np.random.default_rng(0).standard_normal((columns, shape[-1])).astype(np.float16)
    weights, normed = pu.constant(matrix, name="weights"), normalized(x, rows, norm)
    j, k, out = pu.Var("j"), pu.RVar("k", shape[-1]), pu.Func("out", (*x.shape[:-1], columns))
    a, b = pu.cast(pu.f32, normed[(*rows, k)]), pu.cast(pu.f32, weights[j, k])
    out[(*rows, j)] = pu.sum(b * a if is_swapped else a * b, k)

    def reference(data):
        data = data.astype(np.float64)
        if norm == "layer":
            return (data - data.mean(-1, keepdims=True)) / np.sqrt(data.var(-1, keepdims=True) + 1e-5) @ matrix.T
        exponentials = np.exp(data - data.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True) @ matrix.T

    return pu.Pipeline("dense", [x], (out, normed) if also_returns_norm else out), reference


class AnyTile(Choices):
    """Fuses wherever that is legal, with any tile, or on a software driver with one of the smallest."""

    def __init__(self, seed, is_streamed, is_cpu):
        super().__init__()
        self.draw, self.is_streamed, self.is_cpu = Random(seed).choice, is_streamed, is_cpu

    def choose(self, subject, decision, best, others):
        if decision == Decision.NORMALIZING_TILE:
            tiles = sorted(others, key=lambda tile: tile.rows * tile.columns * tile.depth / np.prod(tile.subgroups))
            return self.draw(tiles[:4] if self.is_cpu else tiles)
        return {Decision.STREAM_WEIGHTS: self.is_streamed, Decision.NORMALIZE_IN_TILE: True}.get(decision, best)


def run_fused(pipeline, device, seed, is_streamed, *arrays, estimates=None):
    needs_matrix_units(device)
    target = replace(device.target, is_cpu=False, family="nvidia", calibration=None, compute_units=16)
    choices = AnyTile(seed, is_streamed, device.target.is_cpu)
    schedule = choose_schedule(infer_bounds(pipeline), target, estimates, choices)
    program = pu.build(pipeline, schedule=schedule, target=target, checked=True)
    assert len(program.kernels) == 1 and ("store_as_fragments" in schedule.to_text(pipeline)) == is_streamed
    return pu.Executable(program, device)(*arrays)


def far_from_zero(*shape):
    """Rows whose means are large, and differ, so that one row's statistics won't do for another."""
    random = np.random.default_rng(1)
    return (random.standard_normal(shape) + 30 * random.standard_normal((*shape[:-1], 1))).astype(np.float16)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("shape", "columns", "norm", "is_streamed"),
    [
        ((37, 96), 200, "layer", False),
        ((21, 64), 264, "layer", True),
        ((7, 7, 64), 256, "layer", False),
        ((2, 3, 19, 32), 256, "softmax", False),
    ],
)
def test_matches_float64(device, seed, shape, columns, norm, is_streamed):
    (pipeline, reference), data = dense(shape, columns, norm), far_from_zero(*shape)
    assert_close(run_fused(pipeline, device, seed, is_streamed, data), reference(data))


@pytest.mark.parametrize("rows", [1, 50])
def test_rows_that_the_call_sizes(device, rows):
    (pipeline, reference), data = dense(("rows", 64), 256), far_from_zero(rows, 64)
    assert_close(run_fused(pipeline, device, 0, False, data, estimates={"rows": 100}), reference(data))


def test_a_row_of_nan_spoils_no_other(device):
    (pipeline, reference), data = dense((20, 64), 256), far_from_zero(20, 64)
    data[3, 5] = np.nan
    found = run_fused(pipeline, device, 0, False, data)
    assert np.isnan(found[3]).all()
    assert_close(np.delete(found, 3, 0), reference(np.delete(data, 3, 0)))


@pytest.mark.parametrize(
    ("shape", "columns", "also_returns_norm", "kernels"),
    [
        ((197, 192), 768, False, 1),
        ((28, 28, 192), 768, False, 1),
        ((197, 192), 768, True, 2),
        ((32 * 197, 768), 3072, False, 2),
        ((64, 4096), 4096, False, 2),
    ],
)
def test_only_a_small_private_norm_is_fused(shape, columns, also_returns_norm, kernels):
    pipeline, _ = dense(shape, columns, also_returns_norm=also_returns_norm)
    assert len(pu.build(pipeline, target=HOPPER).kernels) == kernels


def test_a_fused_norm_prefers_wide_tiles_which_repeat_it_less():
    pipeline, _ = dense((197, 384), 1536)
    assert "column, 128)" in pu.autoschedule(pipeline, target=HOPPER).to_text(pipeline)


def test_a_record_that_was_measured_with_two_kernels_keeps_them():
    (pipeline, _), apart = dense((197, 192), 768), Choices()
    choose_schedule(algorithm := infer_bounds(pipeline), HOPPER, choices=apart)
    (key,) = [subject for subject, decision in apart.options if decision == Decision.NORMALIZING_TILE]
    record = Choices({(key, Decision.MATMUL_TILE): (32, 32, 64, (2, 2), 1, 1)})
    assert (
        len(pu.build(pipeline, schedule=choose_schedule(algorithm, HOPPER, choices=record), target=HOPPER).kernels) == 2
    )


def test_the_norm_may_be_the_second_factor(device):
    (pipeline, reference), data = dense((37, 96), 200, is_swapped=True), far_from_zero(37, 96)
    assert_close(run_fused(pipeline, device, 0, False, data), reference(data))


def test_a_norm_with_two_values_keeps_its_kernel():
    """Its rows would need three times the shared memory."""
    x, weights = pu.Input("x", pu.f16, (37, 512)), pu.Input("weights", pu.f16, (512, 512))
    (i, j, c), r, k = pu.vars("i j c"), pu.RVar("r", 512), pu.RVar("k", 512)
    total, normed, out = pu.Func("total"), pu.Func("normed"), pu.Func("out", (37, 512))
    total[i] = pu.sum(pu.exp(pu.cast(pu.f32, x[i, r])), r)
    share = pu.exp(pu.cast(pu.f32, x[i, c])) / total[i]
    normed[i, c] = pu.cast(pu.f16, share), share
    out[i, j] = pu.sum(pu.cast(pu.f32, normed[i, k][0]) * pu.cast(pu.f32, weights[j, k]), k)
    assert len(pu.build(out, target=HOPPER).kernels) == 2


def test_the_tuner_times_the_whole_call_when_it_tries_two_kernels():
    """It would otherwise compare the fused kernel with the product alone."""
    choices = Choices()
    choose_schedule(infer_bounds(dense((197, 192), 768)[0]), HOPPER, choices=choices)
    (subject,) = [subject for subject, decision in choices.options if decision == Decision.NORMALIZE_IN_TILE]
    assert subject not in choices.subjects.values()
