"""Convolutions in f16 with no written schedule, checked against float64. Channels are innermost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pumice as pu
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ... import linalg
from ..registry import Case, benchmark

Array = NDArray[Any]
_TOLERANCE = 1e-3  # For each layer, as a share of the largest value.
_CORNER = 12  # The side of the corners of the result that are checked.


def _layers(shape: tuple[int, int, int, int], window: int, groups: int, count: int) -> Case:
    """`count` convolutions that keep the image's shape, each with a ReLU."""
    random, channels = np.random.default_rng(0), shape[-1]
    array, depth = random.standard_normal(shape, np.float32).astype(np.float16), channels // groups
    scale = (2 / depth) ** 0.5 / window
    filters = [random.normal(0, scale, (channels, window, window, depth)).astype(np.float16) for _ in range(count)]
    image = pu.Input("image", pu.f16, shape)
    result: pu.Source = image
    for weights in filters:
        result = linalg.Convolution(
            result, pu.constant(weights), padding=window // 2, groups=groups,
            epilogue=lambda total, *index: pu.maximum(total, 0),
        ).out  # fmt: skip
    assert isinstance(result, pu.Func)

    def check(found: Array) -> None:
        reach = _CORNER + count * (window // 2)
        for n, inputs, outputs in ((0, slice(reach), slice(_CORNER)), (-1, slice(-reach, None), slice(-_CORNER, None))):
            expected = _reference(array[n, inputs, inputs], filters, groups)[outputs, outputs]
            limit = _TOLERANCE * count**0.5 * expected.max()
            np.testing.assert_allclose(found[n, outputs, outputs], expected, rtol=0, atol=limit)

    on_device: list[Any] = []

    def peer(torch: Any, x: Any) -> Any:
        if not on_device:
            on_device.extend(torch.from_numpy(weights).cuda().permute(0, 3, 1, 2) for weights in filters)
        x = x.permute(0, 3, 1, 2)
        for weights in on_device:
            x = torch.nn.functional.conv2d(x, weights, padding=window // 2, groups=groups).relu_()
        return x

    return Case(
        "x".join(map(str, shape)), pu.Pipeline("convolutions", [image], result), None, [array], check,
        flops=2 * count * array.size * window**2 * depth, bytes=2 * count * array.nbytes,
        unit="f16" if depth >= 8 else "f32", peer=peer,
    )  # fmt: skip


def _reference(image: Array, filters: Sequence[Array], groups: int) -> Array:
    for weights in filters:
        outputs, window, _, depth = weights.shape
        margin = (window // 2, window // 2)
        padded = np.pad(image.astype(np.float64), (margin, margin, (0, 0)))
        windows = sliding_window_view(padded.reshape(*padded.shape[:2], groups, depth), (window, window), (0, 1))
        grouped = weights.astype(np.float64).reshape(groups, -1, window, window, depth)
        sums = np.einsum("yxgkij,goijk->yxgo", windows, grouped, optimize=True)
        image = np.maximum(sums.reshape(*sums.shape[:2], outputs), 0)
    return image


@benchmark("depthwise7x7")
def depthwise7x7(target: pu.Target) -> Case:
    """The first depthwise layer of ConvNeXt-T at batch 32."""
    return _layers((1, 28, 28, 32) if target.is_cpu else (32, 56, 56, 96), 7, 32 if target.is_cpu else 96, 1)


@benchmark("grouped3x3")
def grouped3x3(target: pu.Target) -> Case:
    """A layer of ResNeXt-50 at batch 32, with groups of 8 channels."""
    return _layers((1, 14, 14, 32) if target.is_cpu else (32, 28, 28, 256), 3, 4 if target.is_cpu else 32, 1)


@benchmark("conv3x3_chain")
def conv3x3_chain(target: pu.Target) -> Case:
    """16 layers of 64 channels on a video frame, as in super-resolution."""
    return _layers((1, 20, 36, 16), 3, 1, 2) if target.is_cpu else _layers((1, 360, 640, 64), 3, 1, 16)
