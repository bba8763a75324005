"""Convolution as an implicit GEMM: a matrix product whose left operand is gathered from the image as it is needed.

M counts the pixels, N the output channels, and K the filter's taps and the input channels.

    layer = Convolution(image, weights, padding=1, epilogue=lambda total, n, y, x, c: pu.maximum(total, 0))
"""

from __future__ import annotations

import pumice as pu
from pumice.tiling import MatmulTile

from .common import (
    VECTOR_BYTES,
    EpilogueFunction,
    apply_epilogue,
    likely_extent,
    require_equal,
    require_positive,
    require_rank,
    widened,
)

n, y, x, c, g, pixel, row_block, column_block = pu.vars("n y x c g pixel row_block column_block")
IntOrPair = int | tuple[int, int]


class Convolution:
    """Cross-correlates `image[n, y, x, c]` with `weights[out, y, x, c]`, and gives `out[n, y, x, c]`.

    With `groups`, each of that many parts of the outputs sees its own part of the channels. The padding is zeros.
    `epilogue(total, n, y, x, c)` runs in the same kernel. For another layout, pass Funcs that reorder the axes.
    """

    def __init__(
        self, image: pu.Source, weights: pu.Source, *, stride: IntOrPair = 1, padding: IntOrPair = 0,
        dilation: IntOrPair = 1, groups: int = 1, epilogue: EpilogueFunction | None = None,
        dtype: pu.DType | None = None,
    ) -> None:  # fmt: skip
        require_rank(image, 4, 4)
        require_rank(weights, 4, 4)
        strides, pads, dilations = ((v, v) if isinstance(v, int) else v for v in (stride, padding, dilation))
        require_positive("Strides, dilations and groups", *strides, *dilations, groups)
        batch, *plane, channels = image.shape
        outputs, *window, inputs = weights.shape
        require_equal(f"The channels of {image.name} and of {groups} × {weights.name}", channels, inputs * groups)
        if groups > 1 and (not isinstance(outputs, int) or outputs % groups):
            raise pu.DefinitionError(
                f"{outputs} outputs can't be shared by {groups} groups. Give a multiple of {groups}."
            )
        height, width = (
            (size + 2 * pad - spacing * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, spacing in zip(plane, window, strides, pads, dilations)
        )
        self.taps = dy, dx = pu.RVar("dy", window[0]), pu.RVar("dx", window[1])
        self.k = k = pu.RVar("k", inputs)
        group_outputs = outputs // groups

        image_y, image_x = (at * strides[d] + self.taps[d] * dilations[d] - pads[d] for d, at in enumerate((y, x)))
        sample = pu.constant_exterior(image, 0)[
            n, image_y, image_x, c // group_outputs * inputs + k if groups > 1 else k
        ]
        self.total = pu.Func("total", (batch, height, width, outputs))
        self.total[n, y, x, c] = pu.sum(widened(sample) * widened(weights[c, dy, dx, k]), dy, dx, k)
        self.out = apply_epilogue(self.total, (n, y, x, c), epilogue, dtype or image.dtype)

        self._operand = image.dtype if image.dtype is weights.dtype else self.total.dtype
        self._groups, self._group_outputs, self._group_inputs = groups, group_outputs, inputs
        self._pixels = likely_extent(batch * height * width)

    def schedule(self, target: pu.Target, tile: MatmulTile | None = None) -> pu.Schedule:
        s = pu.Schedule()
        s[self.out].epilogue_of(self.total)
        stage = s[self.total].update(0)
        if tile is None and self._groups > 1 and likely_extent(self._group_inputs) == 1:
            self._schedule_depthwise(stage, target)
            return s
        tile = tile or MatmulTile.suiting(
            target, self._operand, self._pixels, likely_extent(self._group_outputs), self._groups
        )
        stage.fuse(n, y, pixel).fuse(pixel, x, pixel)
        blocks = [row_block, column_block]
        if self._groups > 1:
            stage.split(c, g, c, self._group_outputs).reorder(g, pixel)
            blocks.insert(0, g)
        if likely_extent(self._group_inputs) < tile.depth:  # The channels can't fill a K-tile, so it spans taps too.
            stage.fuse(self.taps[1], self.k, self.k).fuse(self.taps[0], self.k, self.k)
        tile.apply(stage, self._operand, pixel, c, self.k)
        stage.gpu_blocks(*blocks)
        return s

    def _schedule_depthwise(self, stage: pu.StageSchedule, target: pu.Target, run: int = 4) -> None:
        """Nothing is summed over channels, so each thread takes a vector of them along a `run` of pixels."""
        along, lane, block, thread = pu.vars("along lane block thread")
        stage.split(x, x, along, run).split(c, c, lane, min(VECTOR_BYTES // self._operand.itemsize, 4))
        stage.reorder(n, y, x, c, *self.taps, self.k, along, lane)
        stage.fuse(n, y, pixel).fuse(pixel, x, pixel).fuse(pixel, c, pixel)
        stage.gpu_tile(pixel, block, thread, min(128, target.max_invocations)).unroll(along).vectorize(lane)
        stage.unroll(self.taps[1]).unroll(self.k)
