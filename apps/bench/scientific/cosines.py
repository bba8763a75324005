"""The cosine transform of each 8×8 block of an image, weighted as JPEG would before it rounds."""

from __future__ import annotations

import numpy as np
import pumice as pu

from ...imaging.common import PixelTile, funcs_of, tile_over_gpu, total, x, xi, y

SIDE = 8
_steps = np.arange(SIDE)
BASIS = np.cos(np.outer(_steps, 2 * _steps + 1) * np.pi / (2 * SIDE)) * np.where(_steps, 0.5, 0.125**0.5)[:, None]
WEIGHTS = 1 / (8 + 4 * np.add.outer(_steps, _steps))


def algorithm() -> pu.Pipeline:
    image = pu.Input("image", pu.f32, (pu.Size("H", multiple_of=SIDE), pu.Size("W", multiple_of=SIDE)))
    basis, weights = pu.constant(BASIS, pu.f32), pu.constant(WEIGHTS, pu.f32)
    rows, spectrum = pu.Func("rows"), pu.Func("spectrum", shape=image.shape)
    rows[y, x] = total(basis[x % SIDE, n] * image[y, x // SIDE * SIDE + n] for n in range(SIDE))
    both = total(basis[y % SIDE, n] * rows[y // SIDE * SIDE + n, x] for n in range(SIDE))
    spectrum[y, x] = both * weights[y % SIDE, x % SIDE]
    return pu.Pipeline("cosines", [image], spectrum)


def schedule(pipeline: pu.Pipeline, target: pu.Target, *, tile: PixelTile = PixelTile(2, 32, SIDE, 4)) -> pu.Schedule:
    """A thread takes some columns of a block, and keeps their first pass in registers."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    tile_over_gpu(s[f["spectrum"]], tile.fitted(target))
    s[f["rows"]].compute_at(f["spectrum"], xi).unroll(y).unroll(x)
    return s
