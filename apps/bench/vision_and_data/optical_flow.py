"""Lucas and Kanade's dense optical flow between two grey frames, over a 9×9 window."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import PixelTile, c, funcs_of, lane, row, spread_over_workgroup, tile_over_gpu, x, xi, xo, y, yi

_REACH = 4
dy, dx = (pu.RVar(name, 2 * _REACH + 1, start=-_REACH) for name in ("dy", "dx"))


def algorithm() -> pu.Pipeline:
    before, after = pu.Input("before", pu.f32, ("H", "W")), pu.Input("after", pu.f32, ("H", "W"))
    first, second = pu.repeat_edge(before), pu.repeat_edge(after)
    slopes = pu.Func("slopes")
    slopes[y, x] = (
        (first[y, x + 1] - first[y, x - 1]) * 0.5,
        (first[y + 1, x] - first[y - 1, x]) * 0.5,
        second[y, x] - first[y, x],
    )
    gx, gy, gt = slopes[y + dy, x]
    columns, windows = pu.Func("columns"), pu.Func("windows")
    columns[y, x] = windows[y, x] = (0.0,) * 5
    columns[y, x] = [a + b for a, b in zip(columns[y, x], (gx * gx, gx * gy, gy * gy, gx * gt, gy * gt))]
    windows[y, x] = [a + b for a, b in zip(windows[y, x], columns[y, x + dx])]
    xx, xy, yy, xt, yt = windows[y, x]
    flow = pu.Func("flow", shape=(2, *before.shape))
    flow[c, y, x] = pu.select(c == 0, xy * yt - yy * xt, xy * xt - xx * yt) / (xx * yy - xy * xy + 0.1)
    return pu.Pipeline("optical_flow", [before, after], flow)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: PixelTile = PixelTile(8, 16, 1, 4),
    rows: int = 8,
    shared: bool = False,
) -> pu.Schedule:
    """One kernel. Column sums go through shared memory, and with `shared` so do the slopes."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile_over_gpu(s[f["flow"]], tile.fitted(target, shared_bytes=20 + 12 * shared, halo=2 * _REACH), unrolled=[c])
    s[f["windows"]].compute_at(f["flow"], xi).unroll(y).unroll(x)
    s[f["windows"]].update(0).reorder(dx, y, x).unroll(dx).unroll(y).vectorize(x)
    s[f["columns"]].compute_at(f["flow"], xo).store_in("shared")
    sums = s[f["columns"]].update(0).tile((y, x), (yi, xi), (row, lane), (rows, 1)).reorder(dy, row, lane)
    sums.gpu_threads(yi, xi).unroll(dy).unroll(row)
    if shared:
        spread_over_workgroup(s[f["slopes"]].compute_at(f["flow"], xo), lanes=4)
    return s
