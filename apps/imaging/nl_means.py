"""Buades, Coll and Morel's non-local means: each pixel becomes an average of those nearby whose patches look alike."""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, c, funcs_of, spread_over_workgroup, tile_over_gpu, total, x, xi, y

dy, dx = pu.vars("dy dx")


def algorithm(patch: int = 7, search: int = 7) -> pu.Pipeline:
    image, sigma = pu.Input("image", pu.f32, (3, "H", "W")), pu.Param("sigma", pu.f32)
    edge = pu.repeat_edge(image)
    offsets = range(-(patch // 2), patch - patch // 2)

    difference, column, weight = pu.Func("difference"), pu.Func("column"), pu.Func("weight")
    difference[dy, dx, y, x] = total((edge[i, y, x] - edge[i, y + dy, x + dx]) ** 2 for i in range(3))
    column[dy, dx, y, x] = total(difference[dy, dx, y + d, x] for d in offsets)
    distance = total(column[dy, dx, y, x + d] for d in offsets)
    weight[dy, dx, y, x] = pu.fast_exp(distance * (-1 / (sigma * patch) ** 2))

    # A fourth channel sums the weights themselves.
    sy, sx = (pu.RVar(name, search, start=-(search // 2)) for name in ("sy", "sx"))
    sums = pu.Func("sums")
    sums[c, y, x] = pu.sum(weight[sy, sx, y, x] * pu.select(c < 3, edge[c, y + sy, x + sx], 1.0), sy, sx)
    denoised = pu.Func("denoised", shape=image.shape)
    denoised[c, y, x] = pu.clamp(sums[c, y, x] / sums[3, y, x], 0, 1)
    return pu.Pipeline("nl_means", [image, sigma], denoised)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(8, 16, 2, 4), column_rows: int = 16
) -> pu.Schedule:
    """One kernel, with the sums in registers. For each offset, a workgroup shares the patches' column sums."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    sy, sx = pu.vars("sy sx")
    tile_over_gpu(s[f["denoised"]], tile.fitted(target, shared_bytes=4, halo=8, loads=8), unrolled=[c])
    s[f["sums"]].compute_at(f["denoised"], xi).unroll(c).unroll(y).unroll(x)
    s[f["sums"]].update(0).reorder(sy, sx, c, y, x).unroll(c).unroll(y).vectorize(x)
    spread_over_workgroup(s[f["column"]].compute_at(f["sums"], sx), rows=column_rows)
    return s
