"""Convolutions with no written schedule: boxes that reuse their halo, small groups, and operands with a prologue."""

import random
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.apps import linalg
from pumice.runtime.execution.executable import Executable

n, y, x, c = pu.vars("n y x c")


def convolution(shape, outputs, taps, stride=1, padding=1, dilation=1, groups=1, prologue=lambda image: image):
    """A pipeline, a random image, and a function that gives NumPy's result. Small integers keep every sum exact."""
    rng, depth = np.random.default_rng(0), shape[3] // groups
    weights = rng.integers(-2, 3, (outputs, *taps, depth)).astype(np.float16)
    image = pu.Input("image", pu.f16, shape)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "dtype": pu.f32}
    out = linalg.Convolution(prologue(image), pu.constant(weights), **options).out

    def reference(array):
        padded = np.pad(array.astype(np.float32), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        total = 0
        for i, j in np.ndindex(taps):
            seen = padded[:, i * dilation :: stride, j * dilation :: stride][:, : out.shape[1], : out.shape[2]]
            filters = weights[:, i, j].reshape(groups, -1, depth)
            total = total + np.einsum("nyxgk,gok->nyxgo", seen.reshape(*seen.shape[:3], groups, depth), filters)
        return total.reshape(out.shape)

    return pu.Pipeline("layer", [image], out), rng.integers(-3, 4, shape).astype(np.float16), reference


def run_as_on_a_gpu(pipeline, device, array, mark):
    """The little shared memory keeps tiles small, which a software driver compiles far sooner."""
    target = replace(device.target, is_cpu=False, family="nvidia", compute_units=1, max_shared_bytes=5 << 10)
    schedule = pu.autoschedule(pipeline, target=target)
    assert mark in schedule.to_text(pipeline)
    return Executable(pu.build(pipeline, schedule=schedule, target=target), device)(array)


def needs_matrix_units(device):
    if not any(shape.operand is pu.f16 for shape in device.target.matrix_shapes):
        pytest.skip("The device has no matrix units.")


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "options"),
    [
        ((1, 13, 30, 24), 16, (3, 3), {}),
        pytest.param((16, 5, 5, 48), 48, (3, 3), {"groups": 2}, marks=slow),
        pytest.param((2, 12, 18, 20), 26, (3, 3), {"padding": 0}, marks=slow),
        pytest.param((1, 19, 32, 16), 16, (3, 3), {"padding": 2, "dilation": 2}, marks=slow),
        pytest.param((1, 30, 47, 16), 16, (5, 5), {"padding": 2, "stride": 2}, marks=slow),
        pytest.param((2, 9, 37, 32), 16, (1, 7), {"padding": 0}, marks=slow),
    ],
)
def test_boxes_give_numpys_result_and_keep_a_nan_to_its_windows(device, shape, outputs, taps, options):
    needs_matrix_units(device)
    pipeline, array, reference = convolution(shape, outputs, taps, **options)
    array[0, 2, -1, -1] = np.nan
    np.testing.assert_array_equal(run_as_on_a_gpu(pipeline, device, array, "side"), reference(array))


@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "stride"),
    [(16, 16, 4, 1), pytest.param(32, 32, 4, 2, marks=slow), pytest.param(12, 24, 4, 1, marks=slow)],
)
def test_small_groups_are_sliding_windows(device, channels, outputs, groups, stride):
    pipeline, array, reference = convolution((4, 15, 23, channels), outputs, (3, 3), stride, groups=groups)
    array[1, 0, 5, 0] = np.nan
    np.testing.assert_array_equal(run_as_on_a_gpu(pipeline, device, array, "point_of_strip"), reference(array))


def rotated_and_scaled(image):
    """A concatenation of two slices of the channels, with a scale for each channel and a ReLU."""
    result, scales = pu.Func("prologue", image.shape), pu.constant(np.arange(40, dtype=np.float16) % 3 - 1)
    result[n, y, x, c] = pu.maximum(pu.select(c < 16, image[n, y, x, c + 24], image[n, y, x, c - 16]) * scales[c], 0)
    return result


def test_a_prologue_is_computed_after_its_loads_are_prefetched(device, tmp_path, monkeypatch):
    needs_matrix_units(device)
    pipeline, array, reference = convolution((3, 9, 11, 40), 16, (1, 1), padding=0, prologue=rotated_and_scaled)
    monkeypatch.setenv("PUMICE_DUMP", str(tmp_path))
    found = run_as_on_a_gpu(pipeline, device, array, "tensorize")
    np.testing.assert_array_equal(found, reference(np.maximum(np.roll(array, 16, 3) * (np.arange(40) % 3 - 1), 0)))
    fetches = [
        line for line in max(tmp_path.iterdir()).read_text().splitlines() if line.strip().startswith("image.next")
    ]
    assert fetches and not any("max(" in line.replace("max(0", "") for line in fetches)


def test_a_small_images_edge_tiles_load_whole_vectors(tmp_path, monkeypatch):
    pipeline, _, _ = convolution((32, 28, 28, 96), 96, (5, 5), padding=2, groups=96)
    monkeypatch.setenv("PUMICE_DUMP", str(tmp_path))
    pu.build(pipeline, target="nvidia-hopper")
    assert "vectorized" not in max(tmp_path.iterdir()).read_text()


@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=slow) for seed in range(1, 40)]])
def test_a_box_fits_the_target_that_it_was_chosen_for(seed):
    """A box's im2col matrix would not fit shared memory, so this fails unless lowering finds each patch."""
    draw = random.Random(seed).choice
    groups, taps = draw([1, 1, 4]), draw([(3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (2, 2), (4, 4)])
    stride, dilation = draw([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (1, 6), (2, 2)])
    shape = (*draw([(32, 40, 40), (64, 38, 48), (1, 270, 481), (3, 160, 128)]), groups * draw([16, 24, 26, 64, 136]))
    pipeline, _, _ = convolution(shape, groups * draw([16, 26, 48, 128]), taps, stride, draw([0, 1]), dilation, groups)
    target = pu.Target.named(draw(["nvidia-hopper", "nvidia-hopper", "amd-rdna3"]))
    assert all(kernel.shared_bytes <= target.max_shared_bytes for kernel in pu.build(pipeline, target=target).kernels)
