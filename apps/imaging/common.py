"""What the pipelines share: their indices, luma, and the way that a stage is tiled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import pumice as pu

c, y, x = pu.vars("c y x")
# The loops of a tiled stage: workgroups, their threads, and each thread's own pixels.
yo, xo, yi, xi, row, lane = pu.vars("yo xo yi xi row lane")


def total(terms: Iterable[pu.Expr]) -> pu.Expr:
    """A sum written out in full, unlike the loop of `pu.sum`."""
    return reduce(add, terms)


def luma(rgb: pu.Source) -> pu.Func:
    gray = pu.Func("gray")
    gray[y, x] = 0.299 * rgb[0, y, x] + 0.587 * rgb[1, y, x] + 0.114 * rgb[2, y, x]
    return gray


def funcs_of(pipeline: pu.Pipeline) -> dict[str, pu.Func]:
    return {source.name: source for source in pipeline.sources if isinstance(source, pu.Func)}


class PixelTile(NamedTuple):
    """A workgroup of `height` × `width` threads, each of which computes `rows` × `lanes` neighbouring pixels."""

    height: int
    width: int
    rows: int = 1
    lanes: int = 1

    def fitted(self, target: pu.Target, shared_bytes: int = 0, halo: int = 0, loads: int = 0) -> PixelTile:
        """This tile, halved until it fits the target.

        The target must have its threads, and `shared_bytes` for each pixel of the tile and its halo. A thread does
        about `loads` loads for each of its pixels, and gets no more pixels than it has the registers for.
        """
        height, width, rows, lanes = self
        if rows * lanes > 1 and rows * lanes * loads > target.model.max_loads_per_thread:
            fewer = self._replace(rows=rows // 2) if rows > 1 else self._replace(lanes=lanes // 2)
            return fewer.fitted(target, shared_bytes, halo, loads)
        fits = height * width <= target.max_invocations and width <= target.max_workgroup_size[0]
        fits &= (height * rows + halo) * (width * lanes + halo) * shared_bytes <= target.max_shared_bytes
        if fits or height == width == 1:
            return self
        is_tall = width == 1 or (height > 1 and height * rows >= width * lanes // 2)
        smaller = self._replace(height=height // 2) if is_tall else self._replace(width=width // 2)
        return smaller.fitted(target, shared_bytes, halo)


def tile_over_gpu(
    stage: pu.StageSchedule, tile: PixelTile, planes: Sequence[pu.Var] = (), unrolled: Sequence[pu.Var] = ()
) -> None:
    """Tiles y and x. Each value of `planes` gets its own workgroups, and each thread does all values of `unrolled`."""
    thread_y, thread_x = pu.vars("thread_y thread_x")
    stage.tile((y, x), (thread_y, thread_x), (row, lane), (tile.rows, tile.lanes))
    stage.tile((thread_y, thread_x), (yo, xo), (yi, xi), (tile.height, tile.width))
    stage.reorder(*planes, yo, xo, yi, xi, *unrolled, row, lane).gpu_blocks(*planes, yo, xo).gpu_threads(yi, xi)
    for loop in (*unrolled, row):
        stage.unroll(loop)
    stage.vectorize(lane)


def spread_over_workgroup(stage: pu.StageSchedule, rows: int = 1, lanes: int = 1) -> None:
    """Keeps a stage in shared memory, with `rows` × `lanes` of its pixels at a time going to each thread."""
    stage.store_in("shared").tile((y, x), (yi, xi), (row, lane), (rows, lanes))
    stage.gpu_threads(yi, xi).unroll(row).vectorize(lane)
