"""Products with one vector or a few, as a decoder has them: packed weights, with norms before and gates after."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution.executable import Executable
from pumice.runtime.format.program import BarrierStep, Dispatch

t, n, j, h, e = pu.vars("t n j h e")
RNG = np.random.default_rng(0)


@pytest.fixture
def like_a_gpu(device):
    """The device's own limits, with an H200's choices."""
    return replace(device.target, is_cpu=False, family="nvidia", compute_units=132)


def packed_matrix(rows, depth, bits=4, group=32, offsets=True):
    """A Func that dequantises, and its values."""
    count = 32 // bits
    codes = RNG.integers(0, 1 << bits, (rows, depth), np.uint32)
    words = np.bitwise_or.reduce(codes.reshape(rows, -1, count) << np.arange(0, 32, bits, np.uint32), axis=2)
    scales, lows = (RNG.uniform(0.01, 0.02, (2, rows, depth // group)) / 2**bits * [[[16]], [[-(2**bits) * 8]]]).astype(
        "f2"
    )
    code = pu.constant(words)[n, j // count] >> pu.cast(pu.u32, j % count * bits) & (1 << bits) - 1
    matrix, scale = pu.Func("matrix", (rows, depth)), pu.cast(pu.f32, pu.constant(scales)[n, j // group])
    if offsets:
        matrix[n, j] = scale * pu.cast(pu.f32, code) + pu.cast(pu.f32, pu.constant(lows)[n, j // group])
        return matrix, codes * np.repeat(scales, group, 1).astype("f8") + np.repeat(lows, group, 1)
    matrix[n, j] = pu.cast(pu.f32, pu.cast(pu.i32, code) - (1 << bits - 1)) * scale
    return matrix, (codes.astype("f8") - (1 << bits - 1)) * np.repeat(scales, group, 1)


def linear(matrix, x):
    out, k = pu.Func("product", (x.shape[0], matrix.shape[0])), pu.RVar("k", matrix.shape[1])
    out[t, n] = pu.sum(matrix[n, k] * x[t, k], k)
    return out


def normalised(x, subtracts_mean):
    k, mean, out = pu.RVar("k", x.shape[1]), pu.Func("mean"), pu.Func("normed", x.shape)
    mean[t] = pu.sum(x[t, k], k) / x.shape[1] if subtracts_mean else 0.0
    out[t, n] = (x[t, n] - mean[t]) * pu.rsqrt(pu.sum((x[t, k] - mean[t]) ** 2, k) / x.shape[1])
    return out


def steps_of(program, kind):
    return sum(isinstance(step, kind) for step in program.steps)


@pytest.mark.parametrize(
    ("tokens", "rows", "depth", "bits", "group", "offsets"),
    [(1, 256, 1024, 4, 32, True), (1, 77, 576, 8, 32, False), (3, 130, 160, 2, 16, True), (40, 70, 256, 4, 64, False)],
)
def test_packed_products(device, like_a_gpu, tokens, rows, depth, bits, group, offsets):
    (matrix, values), x = packed_matrix(rows, depth, bits, group, offsets), pu.Input("x", pu.f32, (tokens, depth))
    program, given = pu.build(linear(matrix, x), target=like_a_gpu), RNG.standard_normal((tokens, depth), np.float32)
    np.testing.assert_allclose(Executable(program, device)(given), given @ values.T, atol=2e-5)
    assert not any(each.name == "matrix" for each in program.buffers)


@pytest.mark.parametrize("columns", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_a_tile_of_packed_weights_with_several_vectors_for_each_thread(device, columns):
    (matrix, values), x = packed_matrix(100, 128), pu.Input("x", pu.f16, (20, 128))
    out, k, s = pu.Func("out", (20, 100)), pu.RVar("k", 128), pu.Schedule()
    out[t, n] = pu.sum(pu.cast(pu.f32, pu.cast(pu.f16, matrix[n, k])) * pu.cast(pu.f32, x[t, k]), k)
    to, ti, no, ni, ko, ki = pu.vars("to ti no ni ko ki")
    update = s[out].update(0).split(t, to, ti, 16).split(n, no, ni, columns).split(k, ko, ki, 32)
    update.reorder(to, no, ko, ti, ni, ki).gpu_blocks(to, no).tensorize(ti, ni, ki)
    given = RNG.standard_normal((20, 128)).astype(np.float16)
    expected = given.astype("f8") @ values.astype("f4").astype("f2").astype("f8").T
    np.testing.assert_allclose(pu.compile(out, schedule=s)(given), expected, atol=2e-5)


@pytest.mark.parametrize("subtracts_mean", [False, True])
def test_a_norm_two_products_and_a_gate_are_one_kernel(device, like_a_gpu, subtracts_mean):
    x, out = pu.Input("x", pu.f32, (1, 512)), pu.Func("out", (1, 200))
    (gate, gates), (up, ups), normed = packed_matrix(200, 512), packed_matrix(200, 512), normalised(x, subtracts_mean)
    out[t, n] = pu.sigmoid(linear(gate, normed)[t, n]) * linear(up, normed)[t, n]
    program, given = pu.build(out, target=like_a_gpu), RNG.standard_normal((1, 512), np.float32) + 1
    centred = given - given.mean() * subtracts_mean
    vector = centred / np.sqrt((centred**2).mean())
    expected = vector @ ups.T / (1 + np.exp(-vector @ gates.T))
    np.testing.assert_allclose(Executable(program, device)(given), expected, atol=2e-5)
    assert steps_of(program, Dispatch) == 1


def test_products_that_share_a_norm_and_write_caches_run_side_by_side(device, like_a_gpu):
    x, position = pu.Input("x", pu.f32, (1, 256)), pu.Param("position", pu.i32)
    normed, weights, updates = normalised(x, False), RNG.standard_normal((2, 128, 256), np.float32), []
    for name, matrix in zip("kv", weights):
        flat, heads = linear(pu.constant(matrix), normed), pu.Func("heads", (2, 64))
        heads[h, e] = (
            flat[0, h * 64 + e // 2 * 2] - flat[0, h * 64 + e // 2 * 2 + 1] if name == "k" else 2 * flat[0, h * 64 + e]
        )
        updates.append(pu.Func(f"new_{name}", updates=pu.Input(name, pu.f32, (2, 5, 64))))
        updates[-1][h, position, e] = heads[h, e]
    program, given = pu.build(updates, target=like_a_gpu), RNG.standard_normal((1, 256), np.float32)
    caches = np.zeros((2, 2, 5, 64), np.float32)
    Executable(program, device)(given, 3, *caches)
    keys, values = (weights @ (given[0] / np.sqrt((given**2).mean()))).reshape(2, 2, 64)
    np.testing.assert_allclose(caches[0, :, 3], np.repeat(keys[:, ::2] - keys[:, 1::2], 2, 1), atol=1e-4)
    np.testing.assert_allclose(caches[1, :, 3], 2 * values, atol=1e-4)
    assert (steps_of(program, Dispatch), steps_of(program, BarrierStep)) == (2, 0)
