"""Convolutions."""

from __future__ import annotations

from typing import Any

import pumice as pu

from ...nn.importer.graph import TensorValue
from ..builder import GraphBuilder, shape_of
from ..sizes import larger
from ..table import reads
from .axes import require_length, require_rank
from .shapes import padded_with
from .windows import AutoPad, Geometry, Numbers, halves


def _checked_weight(graph: GraphBuilder, weight: TensorValue, kernel_shape: Numbers, group: int) -> TensorValue:
    require_rank(weight.shape, [3, 4, 5], "its weight")
    weight = graph.with_fixed_axes(weight)
    if (kernel_shape and tuple(kernel_shape) != weight.shape[2:]) or group < 1 or weight.shape[0] % group:
        raise pu.ArgumentError(f"its weight {weight} doesn't fit its kernel_shape and group")
    return weight


def _with_channels(graph: GraphBuilder, x: TensorValue, channels: int) -> TensorValue:
    graph.facts.require_equal(shape_of(x)[1], channels, "the channels of its input and those that its weight takes")
    return graph.with_fixed_axes(x, [1])


@reads("Conv")
def conv(
    graph: GraphBuilder,
    x: TensorValue,
    weight: TensorValue,
    bias: TensorValue | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    weight = _checked_weight(graph, weight, kernel_shape, group)
    window = Geometry.of(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    x, bias = (
        _with_channels(graph, x, weight.shape[1] * group),
        bias and graph.shaped_as(bias, weight.shape[:1], "its bias"),
    )
    for extent, margin, reach in zip(shape_of(x)[2:], window.margins, window.reach):
        if not graph.facts.is_at_most(reach, extent + sum(margin)):
            raise pu.ArgumentError(
                f"its window spans {reach}, but its input only {graph.facts.hint(extent + sum(margin))}"
            )
    padding = [before for before, _ in window.margins]
    if not all(isinstance(before, int) and before == after for before, after in window.margins):
        x, padding = graph.apply(padded_with, x, window.margins), [0] * len(padding)
    return graph.apply("convolution", x, weight, bias, window.strides, padding, window.dilations, False, [0], group)


@reads("ConvTranspose")
def conv_transpose(
    graph: GraphBuilder,
    x: TensorValue,
    weight: TensorValue,
    bias: TensorValue | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    output_padding: Numbers = (),
    output_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    weight = _checked_weight(graph, weight, kernel_shape, group)
    window = Geometry.of(x, weight.shape[2:], strides, dilations, pads, "VALID" if auto_pad == "VALID" else "NOTSET")
    x, rank = _with_channels(graph, x, weight.shape[0]), len(window.kernel)
    bias, extra = bias and graph.shaped_as(bias, [weight.shape[1] * group], "its bias"), output_padding or [0] * rank
    require_length(extra, rank, "output_padding")
    full = [
        (n - 1) * s + reach + more for n, s, reach, more in zip(shape_of(x)[2:], window.strides, window.reach, extra)
    ]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * stride for n, stride in zip(shape_of(x)[2:], window.strides)]
        require_length(wanted, rank, "output_shape")
        cut = [halves(larger(whole - n, 0), auto_pad)[0] for whole, n in zip(full, wanted)]
    else:
        wanted, cut = (
            [n - sum(margin) for n, margin in zip(full, window.margins)],
            [before for before, _ in window.margins],
        )
    before = [*map(graph.facts.fixed, cut)]
    # The definition crops both ends alike, and then adds its own output padding, which may be negative.
    beyond = [
        graph.facts.fixed(n - (whole - more - 2 * pad)) for n, whole, more, pad in zip(wanted, full, extra, before)
    ]
    return graph.apply("convolution", x, weight, bias, window.strides, before, window.dilations, True, beyond, group)
