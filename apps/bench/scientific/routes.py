"""A round of all-pairs shortest paths: the best route between two places by way of any third."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import PixelTile, funcs_of, lane, row, spread_over_workgroup, x, xi, xo, y, yi, yo


def algorithm() -> pu.Pipeline:
    direct = pu.Input("direct", pu.f32, ("N", "N"))
    via = pu.RVar("via", "N")
    there, onward, shortest = pu.Func("there"), pu.Func("onward"), pu.Func("shortest", shape=direct.shape)
    there[y, x] = onward[y, x] = direct[y, x]
    shortest[y, x] = pu.min_over(there[y, via] + onward[via, x], via)
    return pu.Pipeline("routes", [direct], shortest)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(16, 16, 8, 4), slab: int = 16
) -> pu.Schedule:
    """As for a matrix product: slabs of both legs pass through shared memory, and a thread keeps a tile of minima."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    via, step = pu.vars("via step")
    tile = tile.fitted(target)
    search = s[f["shortest"]].update(0).split(via, via, step, slab)
    search.tile((y, x), (y, x), (row, lane), tile[2:]).tile((y, x), (yo, xo), (yi, xi), tile[:2])
    search.reorder(yo, xo, yi, xi, via, step, row, lane).gpu_blocks(yo, xo).gpu_threads(yi, xi)
    search.unroll(step).unroll(row).vectorize(lane)
    for leg in ("there", "onward"):
        spread_over_workgroup(s[f[leg]].compute_at(search, via).pipeline(), lanes=4)
    return s
