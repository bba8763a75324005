"""epilogue_of takes any consumer that reads each point of its reduction exactly once, and no other."""

import numpy as np
import pumice as pu
import pytest
from auto.catalogue import b, func, i, j

DATA = np.random.default_rng(0).integers(0, 99, (6, 10, 7), np.int32)
SUMS = DATA.sum(axis=2, dtype=np.int32)


def fused(indices, read, shape, device):
    source, k = pu.Input("source", pu.i32, DATA.shape), pu.RVar("k", 7)
    total = func("total", (i, j), pu.sum(source[i, j, k], k), SUMS.shape)
    out, schedule = func("out", indices, total[read] + indices[0], shape), pu.Schedule()
    schedule[out].epilogue_of(total)
    return pu.compile(out, schedule=schedule, device=device, checked=True)


@pytest.mark.parametrize(
    ("indices", "read", "expected"),
    [
        ((i,), (i // 10, i % 10), SUMS.reshape(60)),
        ((i,), (i % 6, i // 6), SUMS.T.reshape(60)),
        ((b, i, j), (i, j), SUMS[None]),
        ((b, i, j), (i, 5 * b + j), SUMS.reshape(6, 2, 5).transpose(1, 0, 2)),
        ((i, j), (i // 2, i % 2 * 5 + j), SUMS.reshape(12, 5)),
    ],
)
def test_a_reshape_is_fused(indices, read, expected, device):
    compiled = fused(indices, read, expected.shape, device)
    assert len(compiled.program.kernels) == 1
    np.testing.assert_array_equal(compiled(DATA), expected + np.indices(expected.shape)[0])


@pytest.mark.parametrize(
    ("read", "shape"),
    [((i, j), (6, 9)), ((i, j // 2), (6, 10)), ((i, j % 5 * 2), (6, 10)), ((i // 2, j), (12, 5)), ((0, j), (6, 10))],
)
def test_a_read_that_skips_or_repeats_points_is_refused(read, shape, device):
    with pytest.raises(pu.ScheduleError, match="epilogue_of"):
        fused((i, j), read, shape, device)
