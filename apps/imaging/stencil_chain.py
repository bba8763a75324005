"""A long chain of 5×5 stencils on a 16-bit image, whose sums wrap. It tests the compiler, and makes no picture."""

from __future__ import annotations

import pumice as pu

from .common import PixelTile, funcs_of, tile_over_gpu, total, x, y


def algorithm(stages: int = 32) -> pu.Pipeline:
    image = pu.Input("image", pu.u16, ("H", "W"))
    weights = {(dy, dx): (dy + 3) * (dx + 3) for dy in range(-2, 3) for dx in range(-2, 3)}
    previous = pu.repeat_edge(image)
    for number in range(1, stages + 1):
        stage = pu.Func(f"stage{number}", shape=image.shape if number == stages else None)
        terms = (weight * pu.cast(pu.u32, previous[y + dy, x + dx]) for (dy, dx), weight in weights.items())
        stage[y, x] = pu.cast(pu.u16, total(terms))
        previous = stage
    return pu.Pipeline("stencil_chain", [image], previous)


def schedule(pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(4, 32, 1, 4)) -> pu.Schedule:
    """A kernel for each stage. Arithmetic is the limit, so fusing stages would only add work at the tiles' edges."""
    s = pu.Schedule()
    for name, func in funcs_of(pipeline).items():
        if name.startswith("stage"):
            tile_over_gpu(s[func].compute_root(), tile.fitted(target))
    return s
