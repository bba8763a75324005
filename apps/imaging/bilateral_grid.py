"""Edge-preserving smoothing with Chen, Paris and Durand's bilateral grid, for a grey image in [0, 1].

Pixels fall into a coarse grid over position and brightness. The grid is blurred, then sampled at each pixel.
"""

from __future__ import annotations

from collections.abc import Callable

import pumice as pu

from .common import PixelTile, c, funcs_of, row, tile_over_gpu, total, x, xi, xo, y, yi, yo

z = pu.Var("z")


def binomial(at: Callable[[int], pu.Expr]) -> pu.Expr:
    return total(weight * at(offset) for offset, weight in enumerate((1, 4, 6, 4, 1), start=-2))


def algorithm(cell: int = 8, range_sigma: float = 0.1) -> pu.Pipeline:
    image = pu.Input("image", pu.f32, ("H", "W"))
    value = pu.Func("value")
    value[y, x] = pu.clamp(pu.repeat_edge(image)[y, x], 0, 1)

    # Channel 0 of the grid sums values, and channel 1 counts them.
    dy, dx = pu.RVar("dy", cell), pu.RVar("dx", cell)
    sample = value[y * cell + dy - cell // 2, x * cell + dx - cell // 2]
    nearest = pu.clamp(pu.cast(pu.i32, sample * (1 / range_sigma) + 0.5), 0, int(1 / range_sigma + 0.5))
    grid = pu.Func("grid")
    grid[y, x, z, c] = 0.0
    grid[y, x, nearest, c] += pu.select(c == 0, sample, 1.0)

    blur_z, blur_x, blur_y = pu.Func("blur_z"), pu.Func("blur_x"), pu.Func("blur_y")
    blur_z[y, x, z, c] = binomial(lambda d: grid[y, x, z + d, c])
    blur_x[y, x, z, c] = binomial(lambda d: blur_z[y, x + d, z, c])
    blur_y[y, x, z, c] = binomial(lambda d: blur_x[y + d, x, z, c])

    depth = value[y, x] * (1 / range_sigma)
    below = pu.clamp(pu.cast(pu.i32, depth), 0, int(1 / range_sigma))

    def along_z(top: pu.Expr, left: pu.Expr) -> pu.Expr:
        return pu.lerp(blur_y[top, left, below, c], blur_y[top, left, below + 1, c], depth - below)

    def along_x(top: pu.Expr) -> pu.Expr:
        return pu.lerp(along_z(top, x // cell), along_z(top, x // cell + 1), x % cell * (1 / cell))

    sliced = pu.Func("sliced")
    sliced[y, x, c] = pu.lerp(along_x(y // cell), along_x(y // cell + 1), y % cell * (1 / cell))
    smoothed = pu.Func("smoothed", shape=image.shape)
    smoothed[y, x] = sliced[y, x, 0] / sliced[y, x, 1]
    return pu.Pipeline("bilateral_grid", [image], smoothed)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    cells: PixelTile = PixelTile(2, 32),
    blur_tile: PixelTile = PixelTile(8, 12, 4),
    tile: PixelTile = PixelTile(4, 32, 4, 1),
) -> pu.Schedule:
    """Three kernels: each thread fills one column of the grid and blurs it in z; the blur in x and y; the slicing."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    cells = cells.fitted(target, shared_bytes=128)
    s[f["blur_z"]].compute_root().gpu_tile((y, x), (yo, xo), (yi, xi), cells[:2]).unroll(z).vectorize(c)
    # With x innermost, there are no bank conflicts, whichever z the threads' pixels fall into.
    s[f["grid"]].compute_at(f["blur_z"], xo).store_in("shared").reorder_storage(z, c, y, x).gpu_threads(y, x).unroll(c)
    dy, dx = pu.vars("dy dx")
    s[f["grid"]].update(0).reorder(y, x, dy, dx, c).gpu_threads(y, x).unroll(dx).unroll(c)

    # The grid's rows are contiguous over x and z together, so the blur's threads span both.
    zo, zi = pu.vars("zo zi")
    across, deep, rows, _ = blur_tile.fitted(target)
    blur = s[f["blur_y"]].compute_root().tile((y, x, z), (yo, xo, zo), (row, xi, zi), (rows, across, deep))
    blur.reorder(xi, zi, row).gpu_blocks(yo, xo, zo).gpu_threads(xi, zi).unroll(row).vectorize(c)
    tile_over_gpu(s[f["smoothed"]], tile.fitted(target))
    return s
