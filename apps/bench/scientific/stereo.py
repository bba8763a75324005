"""Depth from two grey views: at each pixel, the shift whose 5×5 window differs least."""

from __future__ import annotations

import pumice as pu

from ...imaging.common import PixelTile, funcs_of, lane, row, spread_over_workgroup, total, x, xi, xo, y, yi, yo

SHIFTS, REACH = 32, 2
d = pu.Var("d")
shift = pu.RVar("shift", SHIFTS)


def algorithm() -> pu.Pipeline:
    left, right = pu.Input("left", pu.u8, ("H", "W")), pu.Input("right", pu.u8, ("H", "W"))
    first, second, gap = pu.Func("first"), pu.Func("second"), pu.Func("gap")
    first[y, x] = pu.cast(pu.i32, pu.repeat_edge(left)[y, x])
    second[y, x] = pu.cast(pu.i32, pu.repeat_edge(right)[y, x])
    gap[d, y, x] = pu.abs(first[y, x] - second[y, x - d])
    across, cost, depth = pu.Func("across"), pu.Func("cost"), pu.Func("depth", shape=left.shape)
    across[d, y, x] = total(gap[d, y, x + dx] for dx in range(-REACH, REACH + 1))
    cost[d, y, x] = total(across[d, y + dy, x] for dy in range(-REACH, REACH + 1))
    depth[y, x] = pu.cast(pu.u8, pu.argmin(cost[shift, y, x], shift))
    return pu.Pipeline("stereo", [left, right], depth)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(4, 32, 4, 2), burst: int = 4
) -> pu.Schedule:
    """Both views wait in shared memory, and a thread's pixels share the sums of their rows."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile = tile.fitted(target, shared_bytes=12, halo=2 * REACH, loads=6 * burst)
    s[f["depth"]].epilogue_of(f["depth_argmin"])
    search = s[f["depth_argmin"]].update(0)
    search.tile((y, x), (y, x), (row, lane), tile[2:]).tile((y, x), (yo, xo), (yi, xi), tile[:2])
    search.reorder(yo, xo, yi, xi, shift, row, lane).gpu_blocks(yo, xo).gpu_threads(yi, xi)
    search.unroll(shift, burst).unroll(row).unroll(lane)
    for view in ("first", "second"):
        spread_over_workgroup(s[f[view]].compute_at(search, xo))
    return s
