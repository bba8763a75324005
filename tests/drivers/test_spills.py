"""Each family's model keeps its driver from spilling, on the kernels that once did."""

import pumice as pu
import pytest
from auto.test_reduction_chains import squeeze_and_excite
from drivers import cases
from drivers.compilers import Compiler
from pumice.apps import linalg
from pumice.apps.llm.loading import ModelDefinition
from pumice.apps.llm.random_models import random_checkpoint

CASES = {case.name: case for suite in (cases.benchmarks, cases.portable) for case in suite()}
SLOW = pytest.mark.slow


def check(compiler, program):
    for kernel in program.kernels:
        result = compiler.compile(kernel)
        assert (result.failure, result.spills) == (None, 0), f"{program.name} {kernel.name}"


@pytest.mark.parametrize(
    ("gpu", "names"),
    [
        ("dg2", "matmul_f32 auto_matmul_f16 auto_matmul_f32_ragged max_filter fft_rows"),
        ("navi31", "matmul_f16 auto_conv3x3"),
        pytest.param("tgl", "matmul_f32 auto_matmul_skinny covariance", marks=SLOW),
        ("a740", "auto_attention auto_nl_means auto_covariance"),
        pytest.param("lnl", "auto_matmul_f16_4000 conv3x3 attention", marks=SLOW),
        pytest.param("m1", "auto_covariance auto_matmul_i8 fft_rows", marks=SLOW),
        pytest.param("g610", "auto_matmul_f32 auto_conv3x3 auto_harris harris unsharp", marks=SLOW),
        pytest.param("pvr", "portable_nl_means portable_max_filter", marks=SLOW),
    ],
)
def test_benchmarks(gpu, names):
    with Compiler(gpu) as compiler:
        for name in names.split():
            check(compiler, CASES[name].build(compiler.target).program)


@SLOW
@pytest.mark.parametrize("gpu", ["navi31", "dg2", "a740"])
@pytest.mark.parametrize(("size", "mix"), [("8b", "Q4_K_M"), ("1b", "F16"), ("135m", "Q8_0")])
def test_language_models(gpu, size, mix):
    with Compiler(gpu) as compiler:
        model = ModelDefinition(random_checkpoint(size, mix, layers=2), None, None, compiler.target)
        for entry in pu.build(model.module, target=compiler.target, estimates=model.estimates).entries.values():
            check(compiler, entry)


def test_short_loops_over_shared_memory_stay_rolled_on_intel():
    product = linalg.Matmul(pu.Input("a", pu.f16, (196, 40)), pu.Input("b", pu.f16, (240, 40)), transpose_b=True)
    with Compiler("dg2") as compiler:
        schedule = product.schedule(compiler.target, pu.tiling.MatmulTile(32, 64, 16, (4, 4)))
        check(compiler, pu.build(product.out, schedule=schedule, target=compiler.target))


@SLOW
@pytest.mark.parametrize(("rows", "columns", "depth"), [(128, 384, 1536), (128, 1152, 384), (100, 768, 256)])
def test_tiles_that_threads_share_unevenly_on_lunar_lake(rows, columns, depth):
    a, b = pu.Input("a", pu.f16, (rows, depth)), pu.Input("b", pu.f16, (columns, depth))
    with Compiler("lnl") as compiler:
        check(compiler, pu.build(linalg.Matmul(a, b, transpose_b=True).out, target=compiler.target))


def test_a_product_with_one_k_tile_and_ragged_edges_on_intel():
    image, weights = pu.Input("image", pu.f32, (1, 56, 56, 16)), pu.Input("weights", pu.f32, (72, 1, 1, 16))
    bias = pu.Input("bias", pu.f32, (72,))
    layer = linalg.Convolution(image, weights, epilogue=lambda total, *index: pu.maximum(total + bias[index[-1]], 0))
    with Compiler("dg2") as compiler:
        check(compiler, pu.build(layer.out, target=compiler.target))


@pytest.mark.parametrize("gpu", ["dg2", pytest.param("tgl", marks=SLOW)])
def test_chains_of_small_reductions_on_intel(gpu):
    with Compiler(gpu) as compiler:
        for sizes in (49, 288, 72), (196, 144, 40):
            program = pu.build(squeeze_and_excite(1, *sizes)[0], target=compiler.target)
            assert len(program.kernels) == 1
            check(compiler, program)
