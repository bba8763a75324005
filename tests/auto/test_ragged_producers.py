"""A reduction that a ragged one reads at each step runs inside its loop."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

rng = np.random.default_rng(0)


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.parametrize(("columns", "depth"), [((), 40), ((3,), 7), ((2, 36), "D")])
def test_inner_sums_are_never_stored(device, columns, depth, is_gpu):
    query, keys = pu.Input("query", pu.f32, ("R", depth)), pu.Input("keys", pu.f32, (500, depth))
    values, spans = pu.Input("values", pu.f32, (500, *columns)), pu.Input("spans", pu.i32, ("R", 2))
    row, index = pu.Var("row"), [pu.Var(f"c{n}") for n in range(len(columns))]
    t, d = pu.RVar("t", spans[row, 1], start=spans[row, 0], max=300), pu.RVar("d", depth)
    out = pu.Func("out", ("R", *columns))
    out[(row, *index)] = pu.sum(pu.tanh(pu.sum(query[row, d] * keys[t, d], d)) * values[(t, *index)], t)
    gpu = replace(device.target, calibration=pu.Target.named("nvidia-hopper").model)
    program = pu.build(pu.Pipeline("p", [query, keys, values, spans], out), target=gpu if is_gpu else device.target)
    assert len(program.kernels) == 1

    width = 19 if depth == "D" else depth
    q, k, v = (rng.normal(size=shape).astype(np.float32) for shape in [(4, width), (500, width), (500, *columns)])
    given = np.int32([[0, 0], [7, 1], [100, 300], [430, 70]])
    expected = [np.tensordot(np.tanh(k[a : a + n] @ each), v[a : a + n], 1) for each, (a, n) in zip(q, given)]
    np.testing.assert_allclose(pu.Executable(program)(q, k, v, given), expected, rtol=1e-4, atol=1e-4)
