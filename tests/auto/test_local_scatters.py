"""A batch of small integer scatters is computed a slice at a time, in shared memory."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.apps.algorithms import sort
from pumice.runtime.execution.executable import Executable

t, b, c = pu.vars("t b c")


def as_on_a_gpu(outputs, device, checked=False, **options):
    target = replace(device.target, is_cpu=False, family="nvidia")
    schedule = pu.autoschedule(outputs, target=target, **options)
    return Executable(pu.build(outputs, schedule=schedule, target=target, checked=checked), device), str(schedule)


def test_cumulative_histograms_of_tiles(device):
    pixels = pu.Input("pixels", pu.u8, ("T", "N", 2))
    r, step = pu.RVar("r", "N"), pu.RVar("step", 255, start=1)
    counts = pu.Func("counts", ("T", 256, 2))
    counts[t, b, c] = t
    counts[t, pixels[t, r, c], c] += pu.when(r % 3 > 0, 1)
    counts[t, step, c] += counts[t, step - 1, c]
    out = pu.Func("out", counts.shape)
    out[t, b, c] = 2 * counts[t, b, c]
    run, schedule = as_on_a_gpu(out, device, checked=True, estimates={"T": 500, "N": 2000})
    assert 'store_in("shared")' in schedule and "atomic()" in schedule and len(run.program.kernels) == 2
    for tiles, length in [(3, 2500), (1, 7), (2, 0), (0, 5)]:
        data = np.random.default_rng(0).integers(0, 256, (tiles, length, 2), np.uint8)
        taken = data[:, np.arange(length) % 3 > 0]
        plain = (taken[:, :, None] == np.arange(256)[:, None]).sum(1) + np.arange(tiles)[:, None, None]
        np.testing.assert_array_equal(run(data), 2 * plain.cumsum(1))


@pytest.mark.slow
def test_a_sort_keeps_its_blocks_in_shared_memory(device):
    keys = pu.Input("keys", pu.i16, (2, "N"))
    run, schedule = as_on_a_gpu(sort(keys), device)
    assert schedule.count('store_in("shared")') == 6
    data = np.random.default_rng(0).integers(-(2**15), 2**15, (2, 20_001), np.int16)
    np.testing.assert_array_equal(run(data), np.sort(data))
