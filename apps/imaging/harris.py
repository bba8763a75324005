"""Harris and Stephens' corner response, from Sobel gradients summed over a 3×3 window."""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, funcs_of, luma, spread_over_workgroup, tile_over_gpu, total, x, xo, y


def window_sum(name: str, a: pu.Func, b: pu.Func) -> pu.Expr:
    column = pu.Func(name)
    column[y, x] = total(a[y + dy, x] * b[y + dy, x] for dy in (-1, 0, 1))
    return total(column[y, x + dx] for dx in (-1, 0, 1))


def algorithm(sensitivity: float = 0.04) -> pu.Pipeline:
    image = pu.Input("image", pu.f32, (3, "H", "W"))
    gray = luma(pu.repeat_edge(image))
    sobel = {-1: 1 / 12, 0: 2 / 12, 1: 1 / 12}
    slope_x, slope_y = pu.Func("slope_x"), pu.Func("slope_y")
    slope_x[y, x] = total(weight * (gray[y + d, x + 1] - gray[y + d, x - 1]) for d, weight in sobel.items())
    slope_y[y, x] = total(weight * (gray[y + 1, x + d] - gray[y - 1, x + d]) for d, weight in sobel.items())
    xx = window_sum("xx", slope_x, slope_x)
    xy = window_sum("xy", slope_x, slope_y)
    yy = window_sum("yy", slope_y, slope_y)
    response = pu.Func("response", shape=image.shape[1:])
    response[y, x] = xx * yy - xy * xy - sensitivity * (xx + yy) ** 2
    return pu.Pipeline("harris", [image], response)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: PixelTile = PixelTile(8, 32, 4, 2),
    share_gray: bool = True,
    gray_rows: int = 6,
) -> pu.Schedule:
    """One kernel. With `share_gray`, a workgroup first puts the luma of its tile in shared memory.

    A thread stages `gray_rows` rows of it at once: enough for one pass, so that memory is waited for only once.
    """
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile = tile.fitted(target, shared_bytes=4 if share_gray else 0, halo=2 * (2 + tile.lanes), loads=6)
    tile_over_gpu(s[f["response"]], tile)
    if share_gray:
        spread_over_workgroup(s[f["gray"]].compute_at(f["response"], xo), gray_rows, tile.lanes)
    return s
