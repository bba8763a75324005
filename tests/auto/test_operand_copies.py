"""A large product reads an argument whose rows don't start on whole vectors from a padded copy."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from auto.test_convolutions import needs_matrix_units
from pumice.apps import linalg
from pumice.tiling import operand_copies, stage_aligned

HOPPER, RDNA3 = pu.Target.named("nvidia-hopper"), pu.Target.named("amd-rdna3")
WHOLE_VECTORS = pu.Size("K", multiple_of=8)


@pytest.mark.parametrize(
    ("target", "dtype", "sizes", "padded"),
    [
        (HOPPER, pu.f16, (4096, 2001, 4099), "a"),  # The right operand is copied into fragments anyway.
        (RDNA3, pu.f16, (4096, 2001, 4099), "ab"),
        (RDNA3, pu.f16, (4096, 2000, 4099), "b"),
        (HOPPER, pu.i8, (4096, 4088, 4096), "a"),
        (HOPPER, pu.bf16, (4096, "K", 4096), "a"),
        (HOPPER, pu.f16, (16384, 301, 304), "a"),
        (HOPPER, pu.f16, (16384, 300, 304), ""),
        (HOPPER, pu.f16, (4096, 2000, 4096), ""),
        (HOPPER, pu.f32, (4096, 2001, 4096), ""),
        (HOPPER, pu.f16, (1000, 333, 777), ""),
        (HOPPER, pu.f16, (1 << 16, 2001, 64), ""),
        (HOPPER, pu.f16, (4096, WHOLE_VECTORS, 4096), ""),
        (RDNA3, pu.f16, (4096, "K", 4096), ""),
    ],
)
def test_only_a_large_product_on_matrix_units_pads_its_arguments(target, dtype, sizes, padded):
    a, b = pu.Input("a", dtype, sizes[:2]), pu.Input("b", dtype, sizes[1:])
    product = linalg.Matmul(a, b)
    pipeline = pu.Pipeline("product", [a, b], product.out)
    automatic = pu.autoschedule(pipeline, target=target, estimates=dict.fromkeys(pipeline.sizes, 4096))
    for schedule in product.schedule(target), automatic:
        lines = [line.strip() for line in schedule.to_text(pipeline).splitlines() if "vectorize(lane)" in line]
        assert [name for name in "ab" if any(f"total_{name}" in line for line in lines)] == list(padded)


@pytest.mark.parametrize("is_written", [True, False])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_padding_never_reaches_a_sum(device, monkeypatch, is_written, is_transposed):
    needs_matrix_units(device)
    monkeypatch.setattr(operand_copies, "_MIN_MULTIPLIES_PER_UNIT_TO_ALIGN", 0)
    monkeypatch.setattr(operand_copies, "_MIN_USES_TO_ALIGN", 0)
    target = replace(device.target, is_cpu=False, family="amd-rdna3", calibration=None, max_shared_bytes=4 << 10)
    random = np.random.default_rng(0)
    left, right = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((2, 21, 43), (43, 27)))
    left[0, 5, 0] = np.nan  # A vector that ran past the end of the row before would pick this up.
    given = left.mT.copy() if is_transposed else left
    a, b = pu.Input("a", pu.f16, given.shape), pu.Input("b", pu.f16, right.shape)
    product = linalg.Matmul(a, b, transpose_a=is_transposed, dtype=pu.f32)
    pipeline, schedule = pu.Pipeline("product", [a, b], product.out), product.schedule(target) if is_written else None
    program = pu.build(pipeline, schedule=schedule, target=target, checked=True)
    assert {"total_a", "total_b"} <= {step.name for step in program.steps if hasattr(step, "kernel")}
    np.testing.assert_array_equal(pu.Executable(program, device)(given, right), left.astype(np.float32) @ right)


def test_an_argument_with_strides_is_left_to_its_aligned_variant():
    a, b = pu.Input("a", pu.f16, (4096, 2001), strides=("pitch", 1)), pu.Input("b", pu.f16, (2001, 4095))
    total, sizes = linalg.Matmul(a, b).total, {"elements": 1 << 23, "multiplies": 1 << 35}
    assert [stage_aligned(pu.Schedule(), HOPPER, total, each, **sizes) for each in (a, b)] == [False, True]


@pytest.mark.parametrize(
    ("shape", "index", "is_copied"),
    [
        ((3, 4096, 2049), lambda i, k: (1, i, k), True),
        ((4096, 2049, 9), lambda i, k: (i, k, 5), False),
        ((512, 512, 2049), lambda i, k: (i, i, k), False),
    ],
)
def test_a_copy_is_never_much_larger_than_what_is_read(shape, index, is_copied):
    (i, j), k = pu.vars("i j"), pu.RVar("k", 2049)
    a, b = pu.Input("a", pu.f16, shape), pu.Input("b", pu.f16, (2049, 8192))
    total = pu.Func("total", (shape[1] if is_copied else shape[0], 8192))
    total[i, j] = pu.sum(pu.cast(pu.f32, a[index(i, k)]) * pu.cast(pu.f32, b[k, j]), k)
    assert any(buffer.name.endswith("_a") for buffer in pu.build(total, target=HOPPER).buffers) is is_copied
