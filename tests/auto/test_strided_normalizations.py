"""A small array is normalised in one kernel, even along an axis that isn't contiguous."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

HOPPER = pu.Target.named("nvidia-hopper")


def softmax_along_middle_axis(shape, dtype=pu.f32):
    x, (n, c, i) = pu.Input("x", dtype, shape), pu.vars("n c i")
    r, row_max, row_sum, out = pu.RVar("r", x.shape[1]), pu.Func("row_max"), pu.Func("row_sum"), pu.Func("out", x.shape)
    row_max[n, i] = pu.max_over(pu.cast(pu.f32, x[n, r, i]), r)
    row_sum[n, i] = pu.sum(pu.exp(x[n, r, i] - row_max[n, i]), r)
    out[n, c, i] = pu.exp(x[n, c, i] - row_max[n, i]) / row_sum[n, i]
    return out


@pytest.mark.parametrize(
    ("shape", "is_fused"),
    [
        ((49, 49, 8), True),
        ((1, 1000, 64), True),
        ((1, 256, 4096), False),
        ((1, 16384, 8), False),
        (("N", 150, 8), False),
    ],
)
def test_only_a_small_array_is_fused(shape, is_fused):
    assert (len(pu.build(softmax_along_middle_axis(shape), target=HOPPER).kernels) == 1) is is_fused


@pytest.mark.parametrize("dtype", [pu.f16, pu.f32])
@pytest.mark.parametrize("shape", [(7, 99, 8), (1, 150, 37), (2, 1001, 3)])
def test_matches_float64(device, shape, dtype):
    target = replace(device.target, is_cpu=False, compute_units=132, calibration=HOPPER.model)
    program = pu.build(softmax_along_middle_axis(shape, dtype), target=target, checked=True)
    assert len(program.kernels) == 1
    data = np.random.default_rng(0).normal(50, 4, shape).astype(dtype.numpy)
    data[0, 5, 1] = np.nan
    exponentials = np.exp(data.astype(np.float64))
    expected = exponentials / exponentials.sum(1, keepdims=True)
    np.testing.assert_allclose(pu.Executable(program, device)(data), expected, rtol=2e-5)
