"""Back-projection of a scan: each pixel sums what the detector saw through it from every angle."""

from __future__ import annotations

import math

import pumice as pu

from ...imaging.common import PixelTile, funcs_of, lane, row, x, xi, xo, y, yi, yo

a = pu.Var("a")


def algorithm() -> pu.Pipeline:
    scan = pu.Input("scan", pu.f32, ("A", "W"))
    angles, width = scan.shape
    angle, middle = pu.RVar("angle", angles), pu.cast(pu.f32, width - 1) / 2
    heading, image = pu.Func("heading"), pu.Func("image", shape=(width, width))
    heading[a] = pu.cos(a * math.pi / angles), pu.sin(a * math.pi / angles)
    cosine, sine = heading[angle]
    place = (x - middle) * cosine + (y - middle) * sine + middle
    cell, share, seen = pu.cast(pu.i32, pu.floor(place)), place - pu.floor(place), pu.repeat_edge(scan)
    image[y, x] = pu.sum(seen[angle, cell] + share * (seen[angle, cell + 1] - seen[angle, cell]), angle)
    return pu.Pipeline("tomography", [scan], image)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(8, 8, 2, 1), burst: int = 4
) -> pu.Schedule:
    """The headings are tabled, and a thread's pixels share each one."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    angle, tile = pu.Var("angle"), tile.fitted(target)
    s[f["heading"]].compute_root()
    adding = s[f["image"]].update(0)
    adding.tile((y, x), (y, x), (row, lane), tile[2:]).tile((y, x), (yo, xo), (yi, xi), tile[:2])
    adding.reorder(yo, xo, yi, xi, angle, row, lane).gpu_blocks(yo, xo).gpu_threads(yi, xi)
    adding.unroll(angle, burst).unroll(row).unroll(lane)
    return s
