"""Convolutions in one to three dimensions, in plain (batch, channel, position) indices: layout is the schedule's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import pumice as pu

from ..promotion import convert
from ..registry import operator
from ..sizes import Extent, fixed
from ..tensor import Index, Tensor, define
from .joining import padded
from .products import multiplied, operand
from .views import select, unsqueeze
from .windows import PerAxis, Window, per_axis, times


def _input_channel(output_channel: Any, k: Any, groups: int, inputs: int, outputs: int) -> Any:
    """`inputs` and `outputs` count the channels of one group. The usual cases need no division."""
    if groups == 1:
        return k
    group = output_channel if outputs == 1 else output_channel // outputs
    return group if inputs == 1 else group * inputs + k


def sliding_product(
    x: Tensor, weight: Tensor, window: Window, margins: Sequence[tuple[Extent, Extent]], groups: int
) -> Tensor:
    """The sums of a batched convolution, not yet rounded."""
    channels, depth = weight.shape[:2]
    source = padded(x, margins)
    taps = window.taps()
    k = pu.RVar("kc", depth)

    def element(i: Index) -> pu.Expr:
        channel = _input_channel(i[1], k, groups, fixed(depth, "the weight's shape"), channels // groups)
        return pu.sum(multiplied(source[(i[0], channel, *window.at(i[2:], taps))], weight[(i[1], k, *taps)]), taps, k)

    return define((x.shape[0], channels, *window.positions(source.shape[2:])), element, "acc")


def _transposed_product(
    x: Tensor, weight: Tensor, window: Window, padding: Sequence[int], extra: Sequence[int], groups: int
) -> Tensor:
    depth, outputs = fixed(weight.shape[0], "the weight's shape") // groups, weight.shape[1]
    # Without dilation, only every stride-th tap lands on an input, and which ones follows from the position.
    steps = [s if d == 1 else 1 for s, d in zip(window.stride, window.dilation)]
    taps = Window([-(-size // step) for size, step in zip(window.size, steps)], steps, steps).taps()
    k = pu.RVar("kc", depth)

    def element(i: Index) -> pu.Expr:
        reads, kernel, hits = [], [], []
        for axis, (position, r) in enumerate(zip(i[2:], taps)):
            stride, size, shifted = window.stride[axis], window.size[axis], position + padding[axis]
            if steps[axis] > 1:
                read, tap = shifted // stride - r, shifted % stride + r * stride
                hits += [tap < size] if size % stride else []
            else:
                offset, tap = shifted - times(r, window.dilation[axis]), r
                read = offset // stride
                hits += [offset % stride == 0] if stride > 1 else []
            hits += [read >= 0, read < x.shape[2 + axis]]
            reads.append(read)
            kernel.append(pu.minimum(tap, size - 1))
        channel = _input_channel(i[1], k, groups, depth, outputs)
        value = pu.select(reduce(and_, hits), x[(i[0], channel, *reads)], convert(0, x.dtype))
        return pu.sum(multiplied(value, weight[(channel, i[1] if groups == 1 else i[1] % outputs, *kernel)]), taps, k)

    axes = zip(x.shape[2:], window.stride, window.reach, padding, extra)
    extents = [(n - 1) * stride + (reach - 2 * pad + more) for n, stride, reach, pad, more in axes]
    return define((x.shape[0], outputs * groups, *extents), element, "acc")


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
