"""Histogram equalisation of an 8-bit photo's luma. The chroma is kept."""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, c, funcs_of, lane, luma, tile_over_gpu, x, xi, xo, y

level = pu.Var("level")


def algorithm() -> pu.Pipeline:
    image = pu.Input("image", pu.u8, (3, "H", "W"))
    _, height, width = image.shape
    # In integers, so that no device's rounding can move a pixel to another bin.
    red, green, blue = (pu.cast(pu.u32, image[channel, y, x]) for channel in range(3))
    bin_of = pu.Func("bin_of")
    bin_of[y, x] = pu.cast(pu.u8, (299 * red + 587 * green + 114 * blue) // 1000)

    ry, rx, other = pu.RVar("ry", height), pu.RVar("rx", width), pu.RVar("other", 256)
    counts, cumulative = pu.Func("counts", shape=(256,)), pu.Func("cumulative")
    counts[level] = 0
    counts[bin_of[ry, rx]] += 1
    cumulative[level] = pu.sum(pu.select(other <= level, counts[other], 0), other)

    gray = luma(image)[y, x]
    new_gray = cumulative[bin_of[y, x]] * (255 / (pu.cast(pu.f32, height) * width))
    cr, cb = 0.713 * (red - gray), 0.564 * (blue - gray)
    chroma = pu.select(c == 0, 1.4 * cr, pu.select(c == 1, -0.343 * cb - 0.711 * cr, 1.765 * cb))
    equalized = pu.Func("equalized", shape=image.shape)
    equalized[c, y, x] = pu.cast(pu.u8, new_gray + chroma)
    return pu.Pipeline("hist", [image], equalized)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    strip_rows: int = 8,
    counters: PixelTile = PixelTile(1, 256, 1, 4),
    tile: PixelTile = PixelTile(4, 32, 1, 8),
) -> pu.Schedule:
    """Each workgroup counts a strip of rows in shared memory, and then adds its counts to the whole image's."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    ry, rx, other, strips, strip, strip_row, chunk = pu.vars("ry rx other strips strip strip_row chunk")
    threads = counters.fitted(target).width

    merge = s[f["counts"]].compute_root().update(0).split(ry, strips, strip_row, strip_rows)
    partial = merge.rfactor(strips, strip)
    merge.atomic().split(level, xo, xi, threads).reorder(strips, xi, xo).gpu_blocks(strips).gpu_threads(xi)
    s[partial].compute_at(merge, strips).store_in("shared").gpu_threads(level)
    count = s[partial].update(0).atomic().split(rx, chunk, lane, counters.lanes).split(chunk, xo, xi, threads)
    count.reorder(xi, strip_row, xo, lane).gpu_threads(xi).vectorize(lane)

    s[f["cumulative"]].compute_root().update(0).gpu_tile(level, xo, xi, 32).unroll(other, 32)
    tile_over_gpu(s[f["equalized"]], tile.fitted(target), unrolled=[c])
    return s
