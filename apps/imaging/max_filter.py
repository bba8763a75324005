"""Dilation by a disc, at a cost that grows with its radius and not with its area.

The disc is cut into vertical columns of pixels. Any column is covered by two overlapping runs whose length is a power
of two. The maxima of such runs form a sparse table, in which each length is computed from two runs of half of it.
"""

from __future__ import annotations

import math
from functools import reduce

import pumice as pu

from .common import PixelTile, c, funcs_of, tile_over_gpu, x, y


def algorithm(radius: int = 26) -> pu.Pipeline:
    """The disc holds the pixels within radius + 1/4 of its centre."""
    image = pu.Input("image", pu.f32, (3, "H", "W"))
    runs = [pu.repeat_edge(image)]  # runs[n] is the maximum of 2**n pixels, from y down
    for n in range(1, (2 * radius + 1).bit_length()):
        runs.append(pu.Func(f"run{n}"))
        runs[n][c, y, x] = pu.maximum(runs[n - 1][c, y, x], runs[n - 1][c, y + 2 ** (n - 1), x])

    def column(dx: int) -> pu.Expr:
        reach = int(math.sqrt((radius + 0.25) ** 2 - dx**2))
        n = (2 * reach + 1).bit_length() - 1
        return pu.maximum(runs[n][c, y - reach, x + dx], runs[n][c, y + reach + 1 - 2**n, x + dx])

    dilated = pu.Func("dilated", shape=image.shape)
    dilated[c, y, x] = reduce(pu.maximum, map(column, range(-radius, radius + 1)))
    return pu.Pipeline("max_filter", [image], dilated)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: PixelTile = PixelTile(8, 32, 4, 1),
    run_tile: PixelTile = PixelTile(4, 32, 2, 4),
    shortest_stored: int = 3,
) -> pu.Schedule:
    """Runs of 2**shortest_stored pixels and more get a kernel each. Shorter ones are recomputed."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    for name, func in f.items():
        if name.startswith("run") and int(name.removeprefix("run")) >= shortest_stored:
            tile_over_gpu(s[func].compute_root(), run_tile.fitted(target), planes=[c])
    longest_run = 2 ** sum(name.startswith("run") for name in f)  # The disc has at most twice as many columns.
    tile_over_gpu(s[f["dilated"]], tile.fitted(target, loads=4 * longest_run), planes=[c])
    return s
