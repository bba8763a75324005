"""What lowering does for other makers' GPUs, run on the software driver with a target that asks for it."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.apps import linalg
from pumice.runtime.format.requirements import unmet_needs

y, x, yo, xo, yi, xi, ko, ki = pu.vars("y x yo xo yi xi ko ki")
rng = np.random.default_rng(0)


def with_a_choice_of_sizes(device):
    """Like Intel's GPUs, whose usual subgroups are twice the narrowest and leave a thread half the registers."""
    size = device.target.subgroup_size
    model = replace(device.target.model, registers_per_thread=128, registers_per_subgroup=128 * size)
    return replace(
        device.target, subgroup_size=2 * size, subgroup_size_range=(size, 2 * size), matrix_shapes=(), calibration=model
    )


def product(dtype, rows=64, depth=48, columns=64):
    return linalg.Matmul(pu.Input("a", dtype, (rows, depth)), pu.Input("b", dtype, (depth, columns)))


def test_a_tile_without_matrix_units_is_not_pinned(device):
    layer, target = product(pu.f32), with_a_choice_of_sizes(device)
    program = pu.build(layer.out, schedule=layer.schedule(target), target=target)
    assert [(kernel.subgroup_size, "subgroups" in kernel.features) for kernel in program.kernels] == [(0, False)]
    a, b = rng.integers(-9, 9, (64, 48)).astype(np.float32), rng.integers(-9, 9, (48, 64)).astype(np.float32)
    np.testing.assert_array_equal(pu.Executable(program, device)(a, b), a @ b)


def test_a_tile_on_matrix_units_keeps_its_size():
    layer, target = product(pu.f16), pu.Target.named("intel-lunar-lake")
    assert pu.build(layer.out, schedule=layer.schedule(target), target=target).kernels[0].subgroup_size == 16


def row_sums(rows_in_a_thread, target):
    a, k, out, s = pu.Input("a", pu.i32, (960, 20)), pu.RVar("k", 20), pu.Func("out", (960,)), pu.Schedule()
    out[y] = pu.sum(a[y, k], k)
    update = s[out].update(0).split(y, y, xi, rows_in_a_thread).split(y, yo, yi, 32).split(k, ko, ki, 2)
    update.reorder(yo, yi, ki, ko, xi).gpu_blocks(yo).gpu_threads(yi, ki).unroll(xi)
    return pu.build(out, schedule=s, target=target)


def test_shuffles_take_narrower_subgroups_only_when_registers_are_short(device):
    target = with_a_choice_of_sizes(device)
    assert row_sums(2, target).kernels[0].subgroup_size == target.subgroup_size
    program, data = row_sums(40, target), rng.integers(0, 99, (960, 20), np.int32)
    assert program.kernels[0].subgroup_size == device.target.subgroup_size
    np.testing.assert_array_equal(pu.Executable(program, device)(data), data.sum(1))


def test_a_program_needs_only_the_matrix_shapes_that_it_uses():
    newer, older = pu.Target.named("amd-rdna4"), pu.Target.named("amd-rdna3")

    def unmet(dtype, device):
        layer = product(dtype)
        return unmet_needs(pu.build(layer.out, schedule=layer.schedule(newer), target=newer), device, (32, 64))

    assert unmet(pu.f16, older) == unmet(pu.i8, older) == []
    assert any("bf16" in need for need in unmet(pu.bf16, older))
    without_f32_sums = replace(older, matrix_shapes=tuple(s for s in older.matrix_shapes if s.accumulator != pu.f32))
    assert unmet(pu.f16, without_f32_sums) == ["16x16x16 matrices of f16 into f32 (kernel 'out')"]


@pytest.mark.parametrize("can_alias", [False, True])
def test_shared_vectors_with_the_quirk_forced_on(device, can_alias):
    layer, features = product(pu.f32, 256, 64, 1), device.target.features
    plain = replace(device.target, features=features if can_alias else features - {"shared_aliasing"})
    forced = replace(plain, quirks=plain.quirks | {"shrinks_shared_vectors"})
    schedule = layer.schedule(plain, pu.tiling.MatmulTile(32, 32, 16))
    before, after = (pu.build(layer.out, schedule=schedule, target=target) for target in (plain, forced))
    assert before.kernels[0].spirv != after.kernels[0].spirv
    a, b = rng.integers(-9, 9, (256, 64)).astype(np.float32), rng.integers(-9, 9, (64, 1)).astype(np.float32)
    np.testing.assert_array_equal(pu.Executable(after, device)(a, b), a @ b)
