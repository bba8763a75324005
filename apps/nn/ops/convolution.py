"""Convolutions in one to three dimensions.

They are all defined over (batch, channel, position) indices. The layout in memory is left to the schedule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pumice as pu

from ..promotion import convert
from ..registry import operator
from ..sizes import Extent, fixed
from ..tensor import Index, Tensor, define
from .joining import padded
from .products import multiplied, operand
from .slicing import select
from .views import unsqueeze
from .windows import PerAxis, Window, per_axis, times

_PIXEL = 4  # An interleaved image is padded to this many channels.


def _input_channel(output_channel: Any, k: Any, groups: int, inputs: int, outputs: int) -> Any:
    """The `k`th input channel that an output channel reads. `inputs` and `outputs` count the channels of one group."""
    if groups == 1:
        return k
    group = output_channel if outputs == 1 else output_channel // outputs
    return group if inputs == 1 else group * inputs + k


def sliding_product(
    x: Tensor, weight: Tensor, window: Window, margins: Sequence[tuple[Extent, Extent]], groups: int
) -> Tensor:
    """The sums of a batched convolution, not yet rounded."""
    if _suits_interleaving(x, weight, window, groups):
        return _interleaved_product(x, weight, window, margins)
    channels, depth = weight.shape[:2]
    source = padded(x, margins)
    taps = window.taps()
    k = pu.RVar("kc", depth)

    def element(i: Index) -> pu.Expr:
        channel = _input_channel(i[1], k, groups, fixed(depth, "the weight's shape"), channels // groups)
        return pu.sum(multiplied(source[(i[0], channel, *window.at(i[2:], taps))], weight[(i[1], k, *taps)]), taps, k)

    return define((x.shape[0], channels, *window.positions(source.shape[2:])), element, "acc")


def _interleaved_product(x: Tensor, weight: Tensor, window: Window, margins: Sequence[tuple[Extent, Extent]]) -> Tensor:
    """The convolution of an image with very few channels, such as the first layer of a CNN.

    Three channels are too few to fill a vector. So the image is interleaved, and each pixel is padded to four
    channels. One row of the window is then a run of adjacent elements, which can be read as whole vectors.
    """
    channels, depth, _, width = weight.shape
    length, step = -(-width // 2) * 2 * _PIXEL, window.stride[1] * _PIXEL

    source = padded(x, margins)
    whole = padded(source, [(0, _PIXEL - depth), (0, 0), (0, 2 - source.shape[3] % 2)])
    shape = (whole.shape[0], whole.shape[2], whole.shape[3] * _PIXEL)
    rows = define(shape, lambda i: whole[i[0], i[2] % _PIXEL, i[1], i[2] // _PIXEL], "rows")
    assert weight.data is not None
    packed = np.zeros((channels, window.size[0], length // _PIXEL, _PIXEL), weight.data.dtype)
    packed[:, :, :width, :depth] = weight.data.transpose(0, 2, 3, 1)
    filters = Tensor.constant(packed.reshape(channels, -1, length), weight.source.name)
    down, across = pu.RVar("ky", window.size[0]), pu.RVar("kx", length)

    def element(i: Index) -> pu.Expr:
        value = rows[i[0], window.at(i[2:3], [down])[0], i[3] * step + across]
        # A row is padded to an even number of taps. The extra one is masked, since a zero weight would let a NaN in.
        return pu.sum(
            multiplied(pu.select(across < width * _PIXEL, value, 0), filters[i[1], down, across]), down, across
        )

    return define((x.shape[0], channels, *window.positions(source.shape[2:])), element, "acc")


def _suits_interleaving(x: Tensor, weight: Tensor, window: Window, groups: int) -> bool:
    if groups > 1 or weight.ndim != 4 or weight.data is None or x.dtype is not pu.f16 or x.is_empty:
        return False
    reuse = math.prod(window.size) / math.prod(window.stride)
    return 1 < weight.shape[1] <= _PIXEL and weight.shape[0] >= 16 and window.dilation[1] == 1 and reuse >= 6


def _transposed_product(
    x: Tensor, weight: Tensor, window: Window, padding: Sequence[int], extra: Sequence[int], groups: int
) -> Tensor:
    """The sums of a transposed convolution, by polyphase decomposition.

    An output position's phase is its remainder by the stride. Without dilation, the phase decides which taps land on
    an input: with a stride of 2, even positions use taps 0, 2, ... and odd ones use taps 1, 3, ... Each phase is
    therefore an ordinary convolution, and so a matrix product. A last Func interleaves the phases.
    """
    depth, outputs = fixed(weight.shape[0], "the weight's shape") // groups, weight.shape[1]
    phases = [s if d == 1 else 1 for s, d in zip(window.stride, window.dilation)]
    taps = Window([-(-size // count) for size, count in zip(window.size, phases)], phases, phases).taps()
    padded_weight = padded(weight, [(0, -size % count) for size, count in zip(window.size, phases)])
    k = pu.RVar("kc", depth)

    def element(i: Index) -> pu.Expr:
        reads, kernel, conditions = [], [], []
        for axis, (phase, cell, r) in enumerate(zip(i[2:], i[2 + len(taps) :], taps)):
            stride = window.stride[axis] // phases[axis]
            offset = cell - times(r, window.dilation[axis])
            reads.append(offset // stride)
            conditions += [reads[-1] >= 0, reads[-1] < x.shape[2 + axis]]
            if stride > 1:
                conditions.append(offset % stride == 0)
            kernel.append(r if phases[axis] == 1 else phase + r * phases[axis])
            if window.size[axis] % phases[axis]:  # A padding tap is masked, or it would let a NaN in.
                conditions.append(kernel[-1] < window.size[axis])
        channel = _input_channel(i[1], k, groups, depth, outputs)
        value = pu.select(reduce(and_, conditions), x[(i[0], channel, *reads)], convert(0, x.dtype))
        return pu.sum(
            multiplied(value, padded_weight[(channel, i[1] if groups == 1 else i[1] % outputs, *kernel)]), taps, k
        )

    axes = zip(x.shape[2:], window.stride, window.reach, padding, extra)
    extents = [(n - 1) * stride + (reach - 2 * pad + more) for n, stride, reach, pad, more in axes]
    cells = [(n + pad + count - 1) // count for n, pad, count in zip(extents, padding, phases)]
    acc = define((x.shape[0], outputs * groups, *phases, *cells), element, "acc")

    def interleaved(i: Index) -> pu.Expr:
        shifted = [(position + pad, count) for position, pad, count in zip(i[2:], padding, phases)]
        return acc[(*i[:2], *[at % count for at, count in shifted], *[at // count for at, count in shifted])]

    return define((*acc.shape[:2], *extents), interleaved, "woven")


def convolution_window(weight: Tensor, stride: PerAxis, dilation: PerAxis) -> Window:
    rank = weight.ndim - 2
    return Window(weight.shape[2:], per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation"))


def convolution_margins(window: Window, padding: PerAxis | str) -> list[tuple[Extent, Extent]]:
    if padding == "same":
        return [((reach - 1) // 2, reach // 2) for reach in window.reach]
    if isinstance(padding, str) and padding != "valid":
        raise pu.UnsupportedError(f"there is no padding '{padding}'")
    return [(pad, pad) for pad in per_axis(0 if isinstance(padding, str) else padding, len(window.size), "padding")]


@operator("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    groups: int = 1,
) -> Tensor:
    if x.ndim < weight.ndim:
        batched = convolution(
            unsqueeze(x, 0), weight, bias, stride, padding, dilation, transposed, output_padding, groups
        )
        return select(batched, 0, 0)
    window = convolution_window(weight, stride, dilation)
    margins = convolution_margins(window, padding)
    if transposed:
        extra = per_axis(output_padding, len(margins), "output_padding")
        acc = _transposed_product(operand(x), operand(weight), window, [pad for pad, _ in margins], extra, groups)
    else:
        acc = sliding_product(operand(x), operand(weight), window, margins, groups)
    return define(
        acc.shape, lambda i: convert(acc[i] if bias is None else acc[i] + convert(bias[i[1]], acc.dtype), x.dtype)
    )


@operator("conv1d", "conv2d", "conv3d")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, groups=groups)


@operator("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)
