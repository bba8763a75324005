from dataclasses import replace
from functools import partial

import numpy as np
import pumice as pu
import pytest
from linalg.references import correlated, wide
from pumice.apps.linalg import Convolution, Matmul, Tile
from pumice.lower.emit import tile_main_loops
from pumice.runtime.execution.executable import Executable
from pumice.runtime.families import NVIDIA
from pumice.tiling import operand_copies
from scipy.special import erf

SMALL = Tile(16, 16, 16)


@pytest.mark.parametrize(
    ("dtype", "transpose_a", "transpose_b", "tile"),
    [
        (pu.f32, False, False, Tile(32, 32, 8, None, 2)),
        (pu.f32, True, True, Tile(16, 32, 4, (2, 2))),
        (pu.f16, False, True, SMALL),
        (pu.f16, True, False, Tile(32, 16, 8, (2, 1), 2)),
        (pu.f16, False, False, Tile(16, 16, 32, (1, 1, 2))),
        (pu.bf16, False, False, SMALL),
        (pu.i8, False, True, SMALL),
        (pu.u8, False, False, SMALL),
    ],
    ids=str,
)
def test_a_product_at_sizes_that_no_tile_divides(run, normal, close, dtype, transpose_a, transpose_b, tile):
    a, b = (normal(dtype if dtype is not pu.u8 else pu.i8, *s).view(dtype.numpy) for s in ((37, 75), (75, 21)))
    make = partial(Matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    result = run(make, a.T if transpose_a else a, b.T if transpose_b else b, tile=tile, splits=1, kernels=1)
    close(result, wide(a) @ wide(b))


@pytest.mark.parametrize("depth", [24, 29, 20_000])
def test_a_main_loop_that_is_unrolled_twice(device, normal, close, depth, monkeypatch):
    monkeypatch.setattr(tile_main_loops, "_MIN_K_TILES_TO_PAIR", 3)
    monkeypatch.setattr(tile_main_loops, "_MIN_SUMS_TO_PAIR", 1)
    a, b, target = normal(pu.f32, 37, depth), normal(pu.f32, depth, 40), replace(device.target, calibration=NVIDIA)
    product = Matmul(pu.Input("a", pu.f32, a.shape), pu.Input("b", pu.f32, b.shape))
    schedule = product.schedule(target, tile=Tile(32, 32, 8, (2, 2), 2), splits=1)
    close(Executable(pu.build(product.out, schedule=schedule, target=target), device)(a, b), wide(a) @ wide(b))


@pytest.fixture
def every_copy_pays(monkeypatch):
    monkeypatch.setattr(operand_copies, "_MIN_USES", 0)
    monkeypatch.setattr(operand_copies, "_MIN_MULTIPLIES_PER_UNIT", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("splits", "shapes", "kernels"), [(1, (), 3), (2, [(2, "K", "M"), ("K", "N")], None)], ids=["fixed", "symbolic"]
)
def test_8_bit_operands_are_transposed_once(run, normal, close, every_copy_pays, splits, shapes, kernels):
    a, b = normal(pu.i8, 2, 150, 37), normal(pu.i8, 150, 70)
    result = run(partial(Matmul, transpose_a=True), a, b, shapes=shapes, tile=SMALL, splits=splits, kernels=kernels)
    close(result, wide(a).mT @ wide(b))


@pytest.mark.parametrize(("side", "transpose_b", "copies"), [(4096, False, 1), (4096, True, 0), (256, False, 0)])
def test_only_a_large_product_copies_an_8_bit_operand(side, transpose_b, copies):
    product = Matmul(*[pu.Input(name, pu.i8, (side, side)) for name in "ab"], transpose_b=transpose_b)
    target = pu.Target.named("nvidia-hopper")
    for schedule in (product.schedule(target), pu.autoschedule(product.out, target=target)):
        assert str(schedule).count("stage(b") == copies


@pytest.mark.parametrize("depth", [96, pytest.param(100, marks=pytest.mark.slow)])
def test_a_large_tile_fetches_two_ahead_and_loads_its_epilogue_early(device, normal, close, depth):
    """The depths make an even and an odd number of K-tiles. The model is NVIDIA's, on a unit that holds few threads."""
    arrays = normal(pu.f16, 37, depth), normal(pu.f16, depth, 40), normal(pu.f16, 40), normal(pu.f16, 37, 40)
    a, b, bias, residual = inputs = [pu.Input(f"in{n}", pu.f16, each.shape) for n, each in enumerate(arrays)]
    product = Matmul(a, b, epilogue=lambda total, i, j: total + bias[j] + residual[i, j])
    target = replace(device.target, calibration=replace(NVIDIA, registers_per_unit=4096))
    schedule = product.schedule(target, Tile(32, 32, 8, (1, 2)), splits=1)
    program = pu.build(pu.Pipeline("layer", inputs, product.out), schedule=schedule, target=target, checked=True)
    close(Executable(program, device)(*arrays), wide(arrays[0]) @ wide(arrays[1]) + arrays[2] + arrays[3])


@pytest.mark.parametrize(("columns", "depth", "is_taken"), [(768, 3072, True), (768, "K", False), (4096, 3072, False)])
def test_a_tile_of_192_is_taken_where_it_fills_the_last_wave(columns, depth, is_taken):
    product = Matmul(pu.Input("a", pu.bf16, (6304, depth)), pu.Input("b", pu.bf16, (columns, depth)), transpose_b=True)
    assert ("row, 192" in str(pu.autoschedule(product.out, target="nvidia-hopper"))) is is_taken
    assert "row, 192" not in str(pu.autoschedule(product.out, target="amd-rdna3"))


def test_matrix_units_are_used_only_where_there_are_some(device, swiftshader):
    product = Matmul(pu.Input("a", pu.f16, (32, 32)), pu.Input("b", pu.f16, (32, 32)))
    schedule = product.schedule(device.target, SMALL)
    for target, expected in ((device.target, True), (swiftshader.target, False)):
        (kernel,) = pu.build(product.out, schedule=schedule, target=target).kernels
        assert ("cooperative_matrix" in kernel.features) is expected


@pytest.mark.parametrize("dtype", [pu.f16, pu.i8], ids=str)
def test_the_fallback_on_swiftshader(run, normal, close, swiftshader, dtype):
    a, b = normal(dtype, 19, 40), normal(dtype, 40, 23)
    close(run(Matmul, a, b, on=swiftshader, tile=Tile(16, 16, 16, (1, 1, 2))), wide(a) @ wide(b))


@pytest.mark.parametrize("sizes", [(5, 7, 33), (16, 32, 16), (3, 2, 0), (0, 4, 4)])
def test_sizes_given_at_the_call(run, normal, close, sizes):
    m, n, k = sizes
    a, b = normal(pu.f16, m, k), normal(pu.f16, k, n)
    close(run(Matmul, a, b, shapes=[("M", "K"), ("K", "N")], tile=SMALL, splits=1), wide(a) @ wide(b))


def test_batch_axes_broadcast(run, normal, close):
    a, b = normal(pu.f32, 2, 1, 9, 6), normal(pu.f32, 3, 6, 5)
    close(run(Matmul, a, b, tile=Tile(8, 8, 4)), wide(a) @ b)


def test_a_skinny_product_splits_its_sum(run, normal, close):
    a, b = normal(pu.f16, 9, 1100), normal(pu.f16, 1100, 7)
    close(run(Matmul, a, b, tile=SMALL, kernels=2), wide(a) @ wide(b))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(70, 1), (1, 70)])
def test_a_matrix_and_a_vector(run, normal, close, shape, transposed):
    a, b = normal(pu.f16, shape[0], 333), normal(pu.f16, 333, shape[1])
    make = partial(Matmul, transpose_a=transposed, transpose_b=transposed)
    close(run(make, *((a.T, b.T) if transposed else (a, b)), kernels=1), wide(a) @ wide(b))


def test_a_prologue_and_an_epilogue_share_the_kernel(run, normal, close):
    def make(a, packed, scales, bias, residual):
        (k, j), weights = pu.vars("k j"), pu.Func("weights", packed.shape)
        weights[k, j] = pu.cast(pu.f16, packed[k, j]) * scales[j]

        def epilogue(total, i, j):
            return (total + bias[j]) * (1 + pu.erf((total + bias[j]) * 0.5**0.5)) / 2 + residual[i, j]

        return Matmul(a, weights, epilogue=epilogue, dtype=pu.f32)

    a, packed, scales = normal(pu.f16, 20, 30), normal(pu.i8, 30, 18), normal(pu.f16, 18) / np.float16(64)
    bias, residual = normal(pu.f32, 18), normal(pu.f32, 20, 18)
    total = wide(a) @ wide(packed.astype(np.float16) * scales) + bias
    result = run(make, a, packed, scales, bias, residual, tile=SMALL, kernels=1)
    close(result, total * (1 + erf(total * 0.5**0.5)) / 2 + residual)


def test_a_nan_past_a_partial_tile_stays_out(run, normal):
    a, b = normal(pu.f16, 5, 20), normal(pu.f16, 20, 6)
    a[2, 0], b[0, 3] = np.nan, np.inf
    bad = np.zeros((5, 6), bool)
    bad[2], bad[:, 3] = True, True
    np.testing.assert_array_equal(~np.isfinite(run(Matmul, a, b, tile=SMALL)), bad)


def test_operands_that_disagree_are_refused():
    with pytest.raises(pu.DefinitionError, match="summed axes of a and b are 4 and 5"):
        Matmul(pu.Input("a", pu.f32, (3, 4)), pu.Input("b", pu.f32, (5, 6)))


@pytest.mark.parametrize(
    ("dtype", "channels", "outputs", "tile", "options"),
    [
        (pu.f16, 16, 10, SMALL, dict(padding=1)),
        (pu.f16, 3, 8, SMALL, dict(stride=2, padding=(2, 1))),
        (pu.f32, 12, 6, Tile(16, 8, 4), dict(dilation=(2, 1), groups=2)),
        (pu.f16, 10, 10, None, dict(padding=1, stride=(1, 2), groups=10)),
        (pu.f32, 3, 6, None, dict(padding=2, dilation=2, groups=3)),
    ],
    ids=str,
)
def test_convolution(run, normal, close, dtype, channels, outputs, tile, options):
    image, weights = (
        normal(dtype, 2, 7, 9, channels),
        normal(dtype, outputs, 3, 2, channels // options.get("groups", 1)),
    )
    result = run(partial(Convolution, **options), image, weights, tile=tile, kernels=1)
    close(result, correlated(image, weights, **options))
