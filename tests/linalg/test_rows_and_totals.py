import numpy as np
import pumice as pu
import pytest
from pumice.apps.linalg import LayerNorm, RmsNorm, RunningSum, Softmax, Total
from scipy.special import softmax


@pytest.mark.parametrize(
    ("dtype", "shape", "declared"),
    [(pu.f32, (3, 1000), None), (pu.f16, (2, 3, 77), None), (pu.f32, (50,), None), (pu.f32, (4, 1301), ("M", "N"))],
    ids=str,
)
def test_softmax(run, normal, close, dtype, shape, declared):
    rows = normal(dtype, *shape) + dtype.numpy.type(100)
    rows[..., 1] = -np.inf
    close(run(Softmax, rows, shapes=[declared or shape], kernels=1), softmax(rows.astype(np.float64), -1))


def test_layer_norm_about_a_large_mean(run, normal, close):
    rows, weight, bias = normal(pu.f32, 5, 777) + 30, normal(pu.f32, 777), normal(pu.f32, 777)
    centred = rows - rows.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * weight + bias
    close(run(LayerNorm, rows, weight, bias, kernels=1), expected)


def test_rms_norm_squares_in_f32(run, normal, close):
    rows, weight = normal(pu.f16, 5, 300) * np.float16(500), normal(pu.f16, 300)
    exact = rows.astype(np.float64)
    close(run(RmsNorm, rows, weight, kernels=1), exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5) * weight)


@pytest.mark.parametrize("length", [0, 1, 1024, 100_003])
@pytest.mark.parametrize("dtype", [pu.i8, pu.f32], ids=str)
def test_totals(run, normal, close, dtype, length):
    values = np.abs(normal(dtype, length))
    close(run(Total, values, shapes=[("N",)]), np.asarray(values.sum(dtype=np.float64)))
    close(run(RunningSum, values, shapes=[("N",)]), values.cumsum(dtype=np.float64))


def test_lanes_at_the_edge_of_an_unrolled_row_still_shuffle_with_the_rest(device, normal):
    i, block, turn, lane = pu.vars("i block turn lane")
    a, k, out, s = pu.Input("a", pu.i32, (4, 63)), pu.RVar("k", 63), pu.Func("out", (4,)), pu.Schedule()
    out[i] = pu.sum(a[i, k], k)
    rows = s[out].update(0).split(i, block, i, 2).split(k, turn, lane, 8).reorder(lane, turn)
    rows.gpu_blocks(block).unroll(i).gpu_lanes(lane).unroll(turn)
    x = normal(pu.i32, 4, 63)
    np.testing.assert_array_equal(pu.compile(out, schedule=s, device=device)(x), x.sum(1))
