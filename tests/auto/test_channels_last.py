"""Kernels whose arrays have their channels last in memory load neighbouring channels together."""

import re
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

HOPPER = pu.Target.named("nvidia-hopper")
n, c, y, x, group = pu.vars("n c y x group")


def as_small_gpu(device):
    return replace(device.target, is_cpu=False, compute_units=2, calibration=HOPPER.model)


def group_sums(shape, groups):
    image, width, sums = pu.Input("image", pu.f16, shape), shape[2] // groups, pu.Func("sums")
    r, pixel = pu.RVar("r", width), pu.RVar("pixel", image.shape[1])
    sums[n, group] = pu.sum(pu.cast(pu.f32, image[n, pixel, group * width + r]), r, pixel)
    out = pu.Func("out", (image.shape[0], groups))
    out[n, group] = sums[n, group] - group
    return out


@pytest.mark.parametrize(
    ("shape", "has_columns"),
    [((32, 12544, 64), True), ((2, 4096, 320), True), ((32, 3136, 512), False), ((1, 196, 64), False)],
)
def test_neighbouring_threads_take_neighbouring_groups_if_those_are_narrow(shape, has_columns):
    out = group_sums(shape, 32)
    assert ("gpu_threads(thread, column)" in pu.autoschedule(out, target=HOPPER).to_text(out)) is has_columns


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 701, 24), 12), ((1, 9001, 30), 3), ((70, 40, 21), 7), (("N", "P", 28), 14)]
)
def test_sums_of_narrow_groups(device, shape, groups):
    out, target = group_sums(shape, groups), as_small_gpu(device)
    schedule = pu.autoschedule(out, target=target)
    assert "gpu_threads(thread, column)" in schedule.to_text(out)
    shape = [{"N": 5, "P": 333}.get(extent, extent) for extent in shape]
    data = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16)
    expected = data.sum(1, dtype=np.float32).reshape(shape[0], groups, -1).sum(2) - np.arange(groups)
    program = pu.build(out, schedule=schedule, target=target, checked=True)
    np.testing.assert_array_equal(pu.Executable(program, device)(data), expected)


def test_a_stencil_in_shared_memory_keeps_its_channels_last(device):
    """The Funcs are written channels first, as a PyTorch model's are."""
    image, dx = pu.Input("image", pu.f32, (31, 35, 64)), pu.RVar("dx", 3)
    window, out = pu.Func("window"), pu.Func("out", (31, 32, 64))
    window[c, y, x] = pu.sum(image[y, x + dx, c] * (2 * dx - 1), dx)
    out[y, x, c] = window[c, y, x] * window[c, y, x + 1]
    target = as_small_gpu(device)
    text = pu.autoschedule(out, target=target).to_text(out)
    assert 'store_in("shared").reorder_storage(y, x, c)' in text and re.search(r"gpu_threads\(y, x, c\)", text)
    data = np.random.default_rng(0).integers(-3, 4, image.shape).astype(np.float32)
    program = pu.build(out, target=target, checked=True)
    np.testing.assert_array_equal(pu.Executable(program, device)(data), pu.interpret(out, data))
