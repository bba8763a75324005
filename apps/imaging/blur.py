"""A 3×3 box blur of a 16-bit grey image, as two passes that each round down."""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, funcs_of, tile_over_gpu, x, y


def algorithm() -> pu.Pipeline:
    image = pu.Input("image", pu.u16, ("H", "W"))
    wide = pu.Func("wide")
    wide[y, x] = pu.cast(pu.u32, pu.repeat_edge(image)[y, x])
    across = pu.Func("across")
    across[y, x] = (wide[y, x - 1] + wide[y, x] + wide[y, x + 1]) // 3
    blurred = pu.Func("blurred", shape=image.shape)
    blurred[y, x] = pu.cast(pu.u16, (across[y - 1, x] + across[y, x] + across[y + 1, x]) // 3)
    return pu.Pipeline("blur", [image], blurred)


def schedule(pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(4, 32, 4, 4)) -> pu.Schedule:
    """Everything is inlined: a thread's pixels share their loads and their first pass in registers."""
    s = pu.Schedule()
    tile_over_gpu(s[funcs_of(pipeline)["blurred"]], tile.fitted(target))
    return s
