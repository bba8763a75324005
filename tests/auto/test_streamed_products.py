"""Products with no written schedule whose weights are streamed. Small integers keep every sum exact."""

from dataclasses import replace
from random import Random

import numpy as np
import pumice as pu
import pytest
from auto.test_convolutions import convolution, needs_matrix_units
from pumice.apps import linalg
from pumice.autoschedule import choose_schedule
from pumice.autoschedule.choices import Choices, Decision
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.tiling import stream_right_operand, streaming

HOPPER = pu.Target.named("nvidia-hopper")
SEEDS = [0, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 60)]]


class RandomTiles(Choices):
    """Streams every product that can be, with any of its tiles, or on a software driver with the smallest."""

    def __init__(self, draw, is_cpu):
        super().__init__()
        self.draw, self.is_cpu = draw, is_cpu

    def choose(self, subject, decision, best, others):
        if decision == Decision.STREAM_WEIGHTS:
            return True
        if decision == Decision.STREAMED_MATMUL_TILE and self.is_cpu:
            return min(others, key=lambda tile: tile.rows * tile.columns * tile.depth / np.prod(tile.subgroups))
        is_tile = decision in (Decision.STREAMED_MATMUL_TILE, Decision.STREAMED_CONVOLUTION_TILE)
        return self.draw(others) if is_tile and not self.is_cpu else best


def run_streamed(pipeline, device, draw, *arrays):
    needs_matrix_units(device)
    target = device.target
    if target.is_cpu:  # The little shared memory keeps tiles small, which a software driver compiles far sooner.
        target = replace(target, is_cpu=False, compute_units=4, max_shared_bytes=4 << 10)
    target = replace(target, family="nvidia", calibration=None)
    schedule = choose_schedule(infer_bounds(pipeline), target, choices=RandomTiles(draw, device.target.is_cpu))
    assert "store_as_fragments" in schedule.to_text(pipeline)
    return pu.Executable(pu.build(pipeline, schedule=schedule, target=target, checked=True), device)(*arrays)


def integers(*shape):
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype(np.float16)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_dense_layers(device, seed):
    draw, scale = Random(seed).choice, 1 if device.target.is_cpu else 9
    rows, columns, depth = draw((7, 40, 65)) * scale, draw((9, 40, 64, 195)), draw((8, 27, 64, 200, 20000))
    batch, is_transposed = draw(((), (), (2,))), draw((True, False))
    x, weights, residual = integers(2, rows, depth), integers(*batch, depth, columns), integers(2, rows, columns)
    length = draw((rows, "M"))
    inputs = pu.Input("x", pu.f16, (2, length, depth)), pu.Input("residual", pu.f16, (2, length, columns))
    is_heavy = draw((True, False))

    def finish(total, added):
        return ((total % 7 - 3) * (total % 5) - total % 3) * 2 + added if is_heavy else total + added

    layer = linalg.Matmul(
        inputs[0], pu.constant(weights.mT if is_transposed else weights), transpose_b=is_transposed, dtype=pu.f32,
        epilogue=lambda total, *at: finish(total, inputs[1][at]),
    )  # fmt: skip
    found = run_streamed(pu.Pipeline("layer", inputs, layer.out), device, draw, x, residual)
    np.testing.assert_array_equal(found, finish(x.astype(np.float32) @ weights.astype(np.float32), residual))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_convolutions(device, seed):
    draw, scale = Random(seed).choice, 1 if device.target.is_cpu else 8
    groups = draw((1, 1, 2))
    shape = draw((1, 3)), draw((5, 9)) * scale, draw((8, 11)) * scale, draw((16, 48)) * groups
    outputs, taps = draw((64, 96) if groups > 1 else (40, 64, 130)) * groups, draw(((3, 3), (1, 3), (2, 2)))
    pipeline, image, reference = convolution(shape, outputs, taps, draw((1, 1, 2)), draw((0, 1)), 1, groups)
    np.testing.assert_array_equal(run_streamed(pipeline, device, draw, image), reference(image))


@pytest.mark.parametrize("is_transposed", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_fixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_argument_is_copied_into_fragments(device, monkeypatch, is_transposed, is_fixed):
    monkeypatch.setattr(streaming, "_MULTIPLIES_PER_UNIT_TO_COPY", 0)
    monkeypatch.setattr(streaming, "_MIN_USES", 0)
    depth, columns = (43, 70) if is_fixed else ("K", "N")
    a, b = pu.Input("a", pu.f16, (20, depth)), pu.Input("b", pu.f16, (columns, depth)[:: 1 if is_transposed else -1])
    pipeline = pu.Pipeline("product", [a, b], linalg.Matmul(a, b, transpose_b=is_transposed, dtype=pu.f32).out)
    left, right = integers(20, 43), integers(43, 70)
    found = run_streamed(pipeline, device, Random(0).choice, left, right.T.copy() if is_transposed else right)
    np.testing.assert_array_equal(found, left.astype(np.float32) @ right.astype(np.float32))


def dense(name, rows, weights):
    x = pu.Input("x", pu.f16, (rows, 512))
    return pu.Pipeline(name, [x], linalg.Matmul(x, weights, transpose_b=True).out)


@pytest.mark.parametrize(
    ("target", "rows", "streams"),
    [(HOPPER, 4096, True), (HOPPER, 16, False), (pu.Target.named("amd-rdna3"), 4096, False)],
)
def test_only_a_large_product_on_a_known_layout_is_streamed(target, rows, streams):
    pipeline = dense("layer", rows, pu.constant(integers(512, 512)))
    assert ("store_as_fragments" in pu.autoschedule(pipeline, target=target).to_text(pipeline)) == streams


def test_weights_that_entries_share_are_not_stored_as_fragments():
    weights = pu.constant(integers(512, 512))
    module = pu.Module("model", [dense("prefill", 4096, weights), dense("chunk", 2048, weights)])
    for name, schedule in pu.autoschedule(module, target=HOPPER).items():
        assert "store_as_fragments" not in schedule.to_text(module[name])


def test_a_row_of_odd_length_between_products_is_padded(device):
    x, first, second = pu.Input("x", pu.f16, (20, 16)), integers(16, 19), integers(19, 8)
    hidden = linalg.Matmul(x, pu.constant(first)).out
    pipeline = pu.Pipeline("layers", [x], linalg.Matmul(hidden, pu.constant(second), dtype=pu.f32).out)
    schedule = pu.autoschedule(pipeline, target=HOPPER)
    assert "pad_storage(j, 5)" in schedule.to_text(pipeline)
    array = integers(20, 16)
    found = pu.compile(pipeline, schedule=schedule, device=device, checked=True)(array)
    np.testing.assert_array_equal(found, array.astype(np.float32) @ first @ second)


def test_the_summed_axis_of_a_copied_operand_may_count_from_the_end():
    a, b = pu.Input("a", pu.f16, (4096, 4096)), pu.Input("b", pu.f16, (4096, 4096))
    product = linalg.Matmul(a, b, transpose_b=True)

    def copied(k_axis):
        s = pu.Schedule()
        stream_right_operand(s, HOPPER, product.total, b, k_axis, sizes=(1, 4096, 4096, 4096))
        return str(s)

    assert "store_as_fragments(d0, d1)" in copied(-1)
    with pytest.raises(pu.ScheduleError, match="last two axes of b"):
        copied(2)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "is_double_buffered"),
    [
        (4096, 4096, 4096, True),
        (4000, 20001, 4000, True),
        (4096, 512, 4096, False),
        (6304, 3072, 768, False),
        (8320, 2048, 512, False),
        (4096, "K", 4096, False),
    ],
)
def test_only_a_long_fixed_sum_of_many_waves_has_two_buffers(rows, depth, columns, is_double_buffered):
    a, b = pu.Input("a", pu.f16, (rows, depth)), pu.Input("b", pu.f16, (depth, columns))
    product = linalg.Matmul(a, b)
    pipeline = pu.Pipeline("product", [a, b], product.out)
    for schedule in product.schedule(HOPPER), pu.autoschedule(pipeline, target=HOPPER):
        assert ("pipeline(2)" in schedule.to_text(pipeline)) is is_double_buffered
    assert pu.build(pipeline, schedule=schedule, target=HOPPER, checked=True).kernels


def test_a_sliced_tile_whose_fragments_would_need_a_second_wave_is_avoided():
    """Its left fragments leave room for two workgroups on a unit, and 12 × 23 of them don't fit on 132 units."""
    x = pu.Input("x", pu.f16, (361, 728))
    out = linalg.Matmul(x, pu.constant(integers(728, 728)), transpose_b=True).out
    text = pu.autoschedule(out, target=HOPPER).to_text(out)
    assert "store_as_fragments" in text and "subgroups=(1, 1, 4)" not in text
