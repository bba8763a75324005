"""Unsharp masking: the luma gains its difference from a Gaussian blur, and each colour is scaled to match."""

from __future__ import annotations

import math

import pumice as pu

from .common import PixelTile, c, funcs_of, luma, spread_over_workgroup, tile_over_gpu, total, x, xo, y

RADIUS = 3
DARKEST = 1e-4  # keeps black pixels from dividing by zero


def algorithm(sigma: float = 1.5) -> pu.Pipeline:
    bell = {offset: math.exp(-(offset**2) / (2 * sigma**2)) for offset in range(-RADIUS, RADIUS + 1)}
    taps = {offset: weight / sum(bell.values()) for offset, weight in bell.items()}

    image = pu.Input("image", pu.f32, (3, "H", "W"))
    gray = luma(pu.repeat_edge(image))
    down, blurred, gain = pu.Func("down"), pu.Func("blurred"), pu.Func("gain")
    down[y, x] = total(weight * gray[y + offset, x] for offset, weight in taps.items())
    blurred[y, x] = total(weight * down[y, x + offset] for offset, weight in taps.items())
    gain[y, x] = (2 * gray[y, x] - blurred[y, x]) / pu.maximum(gray[y, x], DARKEST)
    sharpened = pu.Func("sharpened", shape=image.shape)
    sharpened[c, y, x] = gain[y, x] * image[c, y, x]
    return pu.Pipeline("unsharp", [image], sharpened)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(8, 16, 2, 4), share_gray: bool = True
) -> pu.Schedule:
    """One kernel. With `share_gray`, a workgroup first puts the luma of its tile in shared memory."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile = tile.fitted(target, shared_bytes=4 if share_gray else 0, halo=2 * (RADIUS + tile.lanes), loads=12)
    tile_over_gpu(s[f["sharpened"]], tile, unrolled=[c])
    if share_gray:
        spread_over_workgroup(s[f["gray"]].compute_at(f["sharpened"], xo), lanes=tile.lanes)
    return s
