"""The gradients of a bilinear warp, which is PyTorch's `grid_sample` with border padding and aligned corners."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..registry import Case
from ..timers import call_and_wait

Array = NDArray[Any]


def algorithm(channels: int, height: int, width: int) -> pu.Pipeline:
    image, cotangent = (pu.Input(name, pu.f32, (channels, height, width)) for name in ("image", "cotangent"))
    grid = pu.Input("grid", pu.f32, (height, width, 2))
    c, y, x = pu.vars("c y x")
    across, down = (grid[y, x, 0] + 1) * ((width - 1) / 2), (grid[y, x, 1] + 1) * ((height - 1) / 2)
    left, top = pu.cast(pu.i32, pu.floor(across)), pu.cast(pu.i32, pu.floor(down))
    edge = pu.repeat_edge(image)
    rows = [pu.lerp(edge[c, row, left], edge[c, row, left + 1], across - pu.floor(across)) for row in (top, top + 1)]
    warped = pu.Func("warped", image.shape)
    warped[c, y, x] = pu.lerp(rows[0], rows[1], down - pu.floor(down))
    return pu.Pipeline("warp_gradients", [image, grid, cotangent], pu.grad(warped, [image, grid], cotangent))


def reference(image: Array, grid: Array, cotangent: Array) -> tuple[Array, Array]:
    channels, height, width = image.shape
    scale = np.array([width - 1, height - 1], np.float32) / 2
    place = (grid + 1) * scale
    corner, fraction = np.floor(place).astype(int), (place - np.floor(place)).astype(np.float64)
    by_image, by_grid = np.zeros(image.shape), np.zeros(grid.shape)
    for down, right in np.ndindex(2, 2):
        row, column = np.clip(corner[..., 1] + down, 0, height - 1), np.clip(corner[..., 0] + right, 0, width - 1)
        weights = np.abs(1 - np.array([right, down]) - fraction)
        for channel in range(channels):
            terms = cotangent[channel] * weights.prod(-1)
            by_image[channel] += np.bincount((row * width + column).ravel(), terms.ravel(), row.size).reshape(row.shape)
        pull = (cotangent * image[:, row, column]).sum(0, keepdims=True, dtype=np.float64).transpose(1, 2, 0)
        by_grid += pull * weights[..., ::-1] * scale * [2 * right - 1, 2 * down - 1]
    return by_image, by_grid


def _by_grid_sample(torch: Any, image: Any, grid: Any) -> Any:
    return torch.nn.functional.grid_sample(image[None], grid[None], padding_mode="border", align_corners=True)[0]


def _by_indexing(torch: Any, image: Any, grid: Any) -> Any:
    """The formula of `algorithm`, for PyTorch to differentiate as `pu.grad` does. Its sums are repeatable too."""
    _, height, width = image.shape
    across, down = (grid[..., 0] + 1) * ((width - 1) / 2), (grid[..., 1] + 1) * ((height - 1) / 2)
    columns = [(across.floor().long() + step).clamp(0, width - 1) for step in (0, 1)]
    rows = [(down.floor().long() + step).clamp(0, height - 1) for step in (0, 1)]
    lines = [torch.lerp(*[image[:, row, column] for column in columns], across - across.floor()) for row in rows]
    return torch.lerp(*lines, down - down.floor())


def case(height: int, width: int) -> Case:
    """A smooth displacement of up to 20 pixels, as in optical flow, of an RGB image."""
    random = np.random.default_rng(0)
    image, cotangent = (
        random.random((3, height, width), np.float32),
        random.standard_normal((3, height, width), np.float32),
    )
    y, x = np.mgrid[:height, :width]
    places = np.stack([x + 20 * np.sin(y / 97 + x / 211), y + 20 * np.cos(x / 131 - y / 173)], -1)
    # No sample lies so near to a pixel that rounding could decide which side of it the slope is taken from.
    places = np.floor(places) + np.clip(places % 1, 0.01, 0.99)
    grid = (places / [(width - 1) / 2, (height - 1) / 2] - 1).astype(np.float32)

    def check(*results: Array) -> None:
        for result, expected in zip(results, reference(image, grid, cotangent), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=2e-4 * np.abs(expected).max())

    def peer(torch: Any, image: Any, grid: Any, cotangent: Any) -> Any:
        bilinear, border = 0, 1
        arrays = cotangent[None], image[None], grid[None]
        return torch.ops.aten.grid_sampler_2d_backward(*arrays, bilinear, border, True, [True, True])

    def extras(device: pu.Device, torch: Any) -> Iterator[tuple[str, float]]:
        if torch is None:
            return
        leaves = [torch.from_numpy(each).cuda().requires_grad_() for each in (image, grid)]
        weights = torch.from_numpy(cotangent).cuda()
        for name, forward in {"the same formula": _by_indexing, "grid_sample": _by_grid_sample}.items():
            backward = partial(torch.autograd.grad, forward(torch, *leaves), leaves, weights, retain_graph=True)
            yield f"PyTorch's backward pass of {name}, ms", call_and_wait(backward, torch.cuda.synchronize) * 1e3

    moved = 3 * image.nbytes + 2 * grid.nbytes
    pipeline, arguments = algorithm(3, height, width), [image, grid, cotangent]
    return Case(f"3x{height}x{width}", pipeline, None, arguments, check, bytes=moved, peer=peer, extras=extras)


def with_atomics(unscheduled: Case) -> Case:
    """A thread takes all the channels and corners of two pixels, one above the other, whose corners mostly meet."""
    assert isinstance(unscheduled.pipeline, pu.Pipeline)
    by_image, by_grid = unscheduled.pipeline.outputs
    d0, d1, d2, ry, rx, row, tap, point, block, thread, lane = pu.vars("d0 d1 d2 ry rx row tap point block thread lane")
    s = pu.Schedule()
    s[by_image].split(d2, d2, lane, 4).fuse(d0, d1, point).fuse(point, d2, point).gpu_tile(point, block, thread, 128)
    s[by_image].vectorize(lane)
    scatter = s[by_image].update(0).atomic().split(ry, ry, row, 2).fuse(ry, rx, point).split(point, block, thread, 128)
    scatter.reorder(block, thread, d0, row, tap).gpu_blocks(block).gpu_threads(thread).unroll(d0).unroll(row).unroll(
        tap
    )
    s[by_grid].fuse(d0, d1, point).gpu_tile(point, block, thread, 128).unroll(d2)
    for slope in unscheduled.pipeline.uses(by_grid):
        if isinstance(slope, pu.Func):
            s[slope].compute_at(by_grid, thread).update(0).unroll(pu.Var("rc"))
    return replace(unscheduled, schedule=s, extras=None)
