"""Matrix-vector products with persistent workgroups, scheduled as for a GPU and run on the test device."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

SMALL_GPU = replace(pu.Target.named("nvidia-hopper"), compute_units=2)
n = pu.Var("n")


def product(name, rows, vector):
    """A matrix of 4-bit codes with a scale for each block, its random arrays, and its values."""
    (depth,), rng = vector.shape, np.random.default_rng(len(name))
    codes, scales = pu.Input(name, pu.u32, (rows, depth // 8)), pu.Input(f"{name}_scales", pu.f32, (rows, depth // 32))
    k, out = pu.RVar("k", depth), pu.Func(f"{name}_product", (rows,))
    code = codes[n, k // 8] >> pu.cast(pu.u32, k % 8 * 4) & 15
    out[n] = pu.sum((pu.cast(pu.f32, code) - 8) * scales[n, k // 32] * vector[k], k)
    arrays = rng.integers(0, 2**32, codes.shape, np.uint32), rng.standard_normal(scales.shape, np.float32) / depth**0.5
    values = ((arrays[0][..., None] >> np.arange(0, 32, 4) & 15).reshape(rows, depth) - 8.0) * arrays[1].repeat(32, 1)
    return out, [codes, scales], arrays, values


def run_persistently(device, inputs, out, arrays):
    pipeline = pu.Pipeline("layer", inputs, out)
    schedule = pu.autoschedule(pipeline, target=SMALL_GPU)
    assert "iteration" in str(schedule) and len(pu.build(pipeline, schedule=schedule, target=SMALL_GPU).steps) == 1
    return pu.compile(pipeline, schedule=schedule, device=device)(*arrays)


@pytest.mark.parametrize(("rows", "depth"), [(45, 8192 + 96), pytest.param(64, 14336, marks=pytest.mark.slow)])
def test_a_long_vector(device, rows, depth):
    x, given = pu.Input("x", pu.f32, (depth,)), np.random.default_rng(0).standard_normal(depth, np.float32)
    out, inputs, arrays, values = product("down", rows, x)
    np.testing.assert_allclose(run_persistently(device, [x, *inputs], out, [given, *arrays]), values @ given, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "depth"), [(256, 2048), (333, 1056), (1500, 160)])
def test_two_products_of_a_normalised_vector(device, rows, depth):
    x, given = pu.Input("x", pu.f32, (depth,)), np.random.default_rng(0).standard_normal(depth, np.float32)
    j, squares, normed, out = (
        pu.RVar("j", depth),
        pu.Func("squares"),
        pu.Func("normed", x.shape),
        pu.Func("out", (rows,)),
    )
    squares[()] = pu.sum(x[j] * x[j], j)
    normed[n] = x[n] * pu.rsqrt(squares[()] / depth)
    funcs, inputs, arrays, values = zip(*[product(name, rows, normed) for name in ("gate", "up")])
    out[n] = pu.tanh(funcs[0][n]) * funcs[1][n]
    gate, up = values @ (given / np.sqrt(np.mean(given**2)))
    found = run_persistently(device, [x, *inputs[0], *inputs[1]], out, [given, *arrays[0], *arrays[1]])
    np.testing.assert_allclose(found, np.tanh(gate) * up, atol=2e-4)
