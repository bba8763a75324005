"""A large tile whose depth is a named size tests for the end of the sum only in its last K-tiles."""

import re
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from dumps import ir_after
from pumice.apps.linalg import Matmul
from pumice.lower.emit import tiles
from pumice.tiling import MatmulTile, streaming

HOPPER = pu.Target.named("nvidia-hopper")
DEPTHS = [0, 1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 129, 300]


def main_loops(text):
    """The bodies of the loops over K-tiles, in the first kernel that has any."""
    kernel = next(each for each in text.split("\nkernel ") if "for slab" in each)
    return [loop.split("\n") for loop in kernel.split("for slab")[1:]]


@pytest.mark.parametrize("dtype", [pu.f16, pu.f32])
def test_the_first_loop_never_tests_its_step(dtype):
    a, b = pu.Input("a", dtype, (4096, "K")), pu.Input("b", dtype, ("K", 4096))
    product = Matmul(a, b)
    steady, tail = main_loops(ir_after("emit_kernels", product.out, schedule=product.schedule(HOPPER), target=HOPPER))

    def tests_of_depth(loop):
        indent = len(loop[1]) - len(loop[1].lstrip())
        inside = [line for line in loop[1:] if line.startswith(" " * indent)]
        return [line for line in inside if re.search(r"slab[^\[\]]*>= 0", line)]

    assert tests_of_depth(tail) and not tests_of_depth(steady)


@pytest.mark.parametrize(
    ("dtype", "buffers", "is_streamed"),
    [(pu.f32, 1, False), (pu.f32, 2, False), (pu.f16, 1, True), (pu.f16, 2, True)],
)
@pytest.mark.parametrize("splits", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_every_depth_around_the_end_of_the_steady_state(device, monkeypatch, dtype, buffers, is_streamed, splits):
    if is_streamed and not device.target.matrix_shapes:
        pytest.skip("The device has no matrix units.")
    monkeypatch.setattr(tiles, "_SUMS_FOR_STEADY_STATE", 0)
    target = replace(device.target, calibration=HOPPER.model)
    a, b = pu.Input("a", dtype, (19, "K")), pu.Input("b", dtype, ("K", 35))
    product = Matmul(a, b, dtype=pu.f32)
    side = target.matrix_shapes[0].rows if target.matrix_shapes else 8  # A software driver is slow with larger tiles.
    schedule = product.schedule(target, MatmulTile(side, 2 * side, 2 * side, (1, 1), buffers), splits)
    if is_streamed:
        staged = pu.Schedule()
        streaming.stage_as_fragments(staged, target, product.total, b, 1, 0)
        schedule.directives[:0] = staged.directives
    pipeline, random = pu.Pipeline("product", [a, b], product.out), np.random.default_rng(0)
    if splits == 1:
        assert len(main_loops(ir_after("emit_kernels", pipeline, schedule=schedule, target=target))) == 2
    run = pu.Executable(pu.build(pipeline, schedule=schedule, target=target, checked=True), device)
    for depth in DEPTHS:
        left, right = (random.integers(-2, 3, shape).astype(dtype.numpy) for shape in ((19, depth), (depth, 35)))
        left[7, :1] = np.nan  # A load that ran past the end of the row before would pick this up.
        np.testing.assert_array_equal(run(left, right), left.astype(np.float32) @ right.astype(np.float32))
