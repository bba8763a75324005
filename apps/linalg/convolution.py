"""Convolution as a product whose left operand is gathered from the image as it is needed."""

from __future__ import annotations

import pumice as pu

from .common import VECTOR_BYTES, Epilogue, estimate, finished, require_equal, require_positive, require_rank, widened
from .tiling import Tile, column_block, row_block

n, y, x, c, g, pixel = pu.vars("n y x c g pixel")
Pair = int | tuple[int, int]


class Convolution:
    """Cross-correlates `image[n, y, x, c]` with `weights[out, y, x, c]`, and gives `out[n, y, x, c]`.

    With `groups`, each of that many parts of the outputs sees its own part of the channels. The padding is zeros.
    `epilogue(total, n, y, x, c)` runs in the same kernel. For another layout, pass Funcs that reorder the axes.
    """

    def __init__(
        self, image: pu.Source, weights: pu.Source, *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1,
        groups: int = 1, epilogue: Epilogue | None = None, dtype: pu.DType | None = None,
    ) -> None:  # fmt: skip
        require_rank(image, 4, 4)
        require_rank(weights, 4, 4)
        strides, pads, gaps = ((v, v) if isinstance(v, int) else v for v in (stride, padding, dilation))
        require_positive("strides, dilations and groups", *strides, *gaps, groups)
        batch, *plane, channels = image.shape
        outputs, *window, inputs = weights.shape
        require_equal(f"the channels of {image.name} and of {groups} × {weights.name}", channels, inputs * groups)
        if groups > 1 and (not isinstance(outputs, int) or outputs % groups):
            raise pu.DefinitionError(f"{outputs} outputs can't be shared by {groups} groups; give a multiple of that")
        height, width = (
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, gap in zip(plane, window, strides, pads, gaps)
        )
        self.taps = dy, dx = pu.RVar("dy", window[0]), pu.RVar("dx", window[1])
        self.k = k = pu.RVar("k", inputs)
        each = outputs // groups

        down, across = (at * strides[d] + self.taps[d] * gaps[d] - pads[d] for d, at in enumerate((y, x)))
        seen = pu.constant_exterior(image, 0)[n, down, across, c // each * inputs + k if groups > 1 else k]
        self.total = pu.Func("total", (batch, height, width, outputs))
        self.total[n, y, x, c] = pu.sum(widened(seen) * widened(weights[c, dy, dx, k]), dy, dx, k)
        self.out = finished(self.total, (n, y, x, c), epilogue, dtype or image.dtype)

        self._operand = image.dtype if image.dtype is weights.dtype else self.total.dtype
        self._groups, self._each, self._inputs = groups, each, inputs
        self._pixels = estimate(batch * height * width)

    def schedule(self, target: pu.Target, tile: Tile | None = None) -> pu.Schedule:
        s = pu.Schedule()
        s[self.out].epilogue_of(self.total)
        stage = s[self.total].update(0)
        if tile is None and self._groups > 1 and estimate(self._inputs) == 1:
            self._schedule_depthwise(stage, target)
            return s
        tile = tile or Tile.suiting(target, self._operand, self._pixels, estimate(self._each), self._groups)
        stage.fuse(n, y, pixel).fuse(pixel, x, pixel)
        if self._groups > 1:
            stage.split(c, g, c, self._each).reorder(g, pixel)
        if estimate(self._inputs) < tile.depth:  # too few channels to fill a slab, so it takes in the taps too
            stage.fuse(self.taps[1], self.k, self.k).fuse(self.taps[0], self.k, self.k)
        tile.apply(stage, self._operand, pixel, c, self.k)
        stage.gpu_blocks(*[g] * (self._groups > 1), row_block, column_block)
        return s

    def _schedule_depthwise(self, stage: pu.StageSchedule, target: pu.Target, run: int = 4) -> None:
        """Nothing is summed over channels, so each thread takes a vector of them along a `run` of pixels."""
        along, lane, block, thread = pu.vars("along lane block thread")
        stage.split(x, x, along, run).split(c, c, lane, min(VECTOR_BYTES // self._operand.itemsize, 4))
        stage.reorder(n, y, x, c, *self.taps, self.k, along, lane)
        stage.fuse(n, y, pixel).fuse(pixel, x, pixel).fuse(pixel, c, pixel)
        stage.gpu_tile(pixel, block, thread, min(128, target.max_invocations)).unroll(along).vectorize(lane)
        stage.unroll(self.taps[1]).unroll(self.k)
