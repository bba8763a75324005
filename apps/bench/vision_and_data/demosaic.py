"""Develops a 10-bit RGGB mosaic: Malvar, He and Cutler's interpolation, a colour matrix, and a tone curve."""

from __future__ import annotations

import numpy as np
import pumice as pu

from ...imaging.common import PixelTile, c, funcs_of, lane, row, spread_over_workgroup, total, x, xi, xo, y, yi, yo

_TOP = 1023
_COLOURS = ((410, -110, -44), (-60, 380, -64), (-12, -130, 398))  # in 256ths


def algorithm() -> pu.Pipeline:
    raw = pu.Input("raw", pu.u16, ("H", "W"))
    level = pu.Func("level")
    level[y, x] = pu.cast(pu.i32, pu.mirror_interior(raw)[y, x])

    def pair(dy: int, dx: int) -> pu.Expr:
        return total((level[y - dy, x - dx], level[y + dy, x + dx]))

    own, corners, far = level[y, x], pair(1, 1) + pair(1, -1), pair(0, 2) + pair(2, 0)
    cross = 8 * own + 4 * (pair(0, 1) + pair(1, 0)) - 2 * far
    beside = 10 * own + 8 * pair(0, 1) - 2 * (corners + pair(0, 2)) + pair(2, 0)
    above = 10 * own + 8 * pair(1, 0) - 2 * (corners + pair(2, 0)) + pair(0, 2)
    diagonal = 12 * own + 4 * corners - 3 * far

    def by_site(*values: pu.Expr) -> pu.Expr:
        upper, lower = (pu.select(x % 2 == 0, *values[n : n + 2]) for n in (0, 2))
        return pu.select(y % 2 == 0, upper, lower) >> 4

    linear = pu.Func("linear")
    linear[y, x] = (
        by_site(16 * own, beside, above, diagonal),
        by_site(cross, 16 * own, 16 * own, cross),
        by_site(diagonal, above, beside, 16 * own),
    )
    red, green, blue = (total(w * value for w, value in zip(weights, linear[y, x])) for weights in _COLOURS)
    curve = pu.constant(np.round(255 * np.linspace(0, 1, _TOP + 1) ** (1 / 2.2)), pu.u8, name="curve")
    developed = pu.Func("developed", shape=(*raw.shape, 3))
    developed[y, x, c] = curve[pu.clamp(pu.select(c == 0, red, pu.select(c == 1, green, blue)) >> 8, 0, _TOP)]
    return pu.Pipeline("demosaic", [raw], developed)


def schedule(
    pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(8, 32, 2, 2), shared: bool = True
) -> pu.Schedule:
    """Each thread takes whole squares of the mosaic, so that the choices between sites fold away."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile = tile.fitted(target, shared_bytes=4, halo=12)
    stage = s[f["developed"]].tile((y, x), (y, x), (row, lane), tile[2:]).tile((y, x), (yo, xo), (yi, xi), tile[:2])
    stage.reorder(yo, xo, yi, xi, row, lane, c).gpu_blocks(yo, xo).gpu_threads(yi, xi)
    stage.unroll(row).unroll(lane).vectorize(c)
    if shared:
        spread_over_workgroup(s[f["level"]].compute_at(f["developed"], xo), lanes=4)
    return s
