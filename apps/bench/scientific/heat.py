"""Two steps of heat spreading through a volume, each from a point's six neighbours."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import PixelTile, funcs_of, tile_over_gpu, total, x, xi, y

RATE = 0.125
z = pu.Var("z")


def _step(before: pu.Source, after: pu.Func) -> pu.Func:
    around = total(before[z + n, y, x] + before[z, y + n, x] + before[z, y, x + n] for n in (-1, 1))
    after[z, y, x] = (1 - 6 * RATE) * before[z, y, x] + RATE * around
    return after


def algorithm() -> pu.Pipeline:
    volume = pu.Input("volume", pu.f32, ("D", "H", "W"))
    halfway = _step(pu.repeat_edge(volume), pu.Func("halfway"))
    return pu.Pipeline("heat", [volume], _step(halfway, pu.Func("later", shape=volume.shape)))


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: PixelTile = PixelTile(8, 16, 2, 4),
    planes: int = 4,
    held: bool = False,
) -> pu.Schedule:
    """One kernel, in which a thread takes a small box. Its first step is inlined, or `held` in registers."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    plane, tile = pu.Var("plane"), tile.fitted(target, loads=8 * planes)
    tile_over_gpu(s[f["later"]].split(z, z, plane, planes), tile, planes=[z], unrolled=[plane])
    if held:
        s[f["halfway"]].compute_at(f["later"], xi).unroll(z).unroll(y).unroll(x)
    return s
