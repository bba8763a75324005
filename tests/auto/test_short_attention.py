"""Plainly written attention of a few queries to a few keys."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "is_transposed"), [(9, 256, 64, False), (3, 77, 20, False), (64, 64, 8, True)]
)
def test_it_is_one_kernel_unless_a_query_reads_anothers_row(device, queries, keys, depth, is_transposed):
    q, k, v = (pu.Input(name, pu.f32, (rows, depth)) for name, rows in zip("qkv", (queries, keys, keys)))
    (i, j, e), d, t = pu.vars("i j e"), pu.RVar("d", depth), pu.RVar("t", keys)
    scores, row_max, row_sum, out = pu.Func("scores"), pu.Func("row_max"), pu.Func("row_sum"), pu.Func("out", q.shape)
    scores[i, j] = pu.sum(q[i, d] * k[j, d], d)
    row_max[i] = pu.max_over(scores[t, i] if is_transposed else scores[i, t], t)
    row_sum[i] = pu.sum(pu.exp(scores[i, t] - row_max[i]), t)
    out[i, e] = pu.sum(pu.exp(scores[i, t] - row_max[i]) * v[t, e], t) / row_sum[i]

    like_a_gpu = replace(device.target, is_cpu=False, family="nvidia", compute_units=132)
    program, rng = pu.build(out, target=like_a_gpu), np.random.default_rng(0)
    given = [rng.standard_normal(each.shape, np.float32) for each in (q, k, v)]
    weights = np.exp(np.float64(given[0]) @ given[1].T)
    expected = weights / weights.sum(1, keepdims=True) @ given[2]
    np.testing.assert_allclose(pu.Executable(program, device)(*given), expected, atol=1e-4)
    assert (len(program.kernels) == 1) != is_transposed
