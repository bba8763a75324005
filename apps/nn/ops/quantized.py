"""Affine quantisation, where an integer q stands for (q - zero) * scale, and layers that multiply the integers.

A layer's sum is always `acc[...] = sum(cast(i32, a) * cast(i32, w))` over signed bytes, the form that int8 matrix
units take. Zero points, scales, bias and whatever follows are elementwise Funcs, which fuse into the same kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pumice as pu

from ..promotion import convert, map_elements
from ..registry import operator
from ..sizes import axis_of, fixed, same
from ..tensor import Index, Tensor, define, splat
from .convolution import convolution_margins, convolution_window, sliding_product
from .joining import padded
from .products import matrix_product
from .reductions import reduce_over
from .slicing import select
from .views import reshape, unsqueeze
from .windows import PerAxis

# A scale or a zero point. It is a number, or a tensor with either one element or one for each channel.
Parameter = Tensor | float | None
Reader = Callable[[Any], pu.Expr]


def _reader(given: Parameter, dtype: pu.DType, inverted: bool = False) -> Reader:
    """A function from a channel to its parameter, or with `inverted` to the reciprocal of that.

    PyTorch's parameters are 64 bits wide. Constant ones are narrowed here, so that the device needs no such type.
    """
    tensor = given if isinstance(given, Tensor) else Tensor.constant(np.array(given or 0))
    if tensor.data is not None:
        with np.errstate(divide="ignore"):
            values = 1 / tensor.data.astype(np.float64) if inverted else tensor.data
        tensor, inverted = Tensor.constant(values.astype(dtype.numpy), tensor.source.name), False
    flat = reshape(tensor, [tensor.numel])

    def read(channel: Any) -> pu.Expr:
        value = flat[0 if same(flat.numel, 1) else channel]
        return convert(1 / value if inverted else value, dtype)

    return read


def _channel(index: Index, axis: int | None) -> Any:
    return 0 if axis is None or not index else index[axis_of(axis, len(index))]


@operator("quantized_decomposed::quantize_per_channel")
def quantize(
    x: Tensor,
    scales: Parameter,
    zero_points: Parameter,
    axis: int | None,
    quant_min: int,
    quant_max: int,
    dtype: pu.DType,
) -> Tensor:
    inverse, zero = _reader(scales, pu.f32, inverted=True), _reader(zero_points, pu.f32)

    def element(i: Index) -> pu.Expr:
        steps = pu.rint(convert(x[i], pu.f32) * inverse(_channel(i, axis))) + zero(_channel(i, axis))
        return convert(pu.clamp(steps, quant_min, quant_max), dtype)

    return define(x.shape, element)


@operator("quantized_decomposed::quantize_per_tensor.default", "quantized_decomposed::quantize_per_tensor.tensor")
def quantize_per_tensor(
    x: Tensor, scale: Parameter, zero_point: Parameter, quant_min: int, quant_max: int, dtype: pu.DType
) -> Tensor:
    return quantize(x, scale, zero_point, None, quant_min, quant_max, dtype)


# Dequantising is never folded, so that weights stay integers on the device. As in PyTorch, it ignores the range.
@operator("quantized_decomposed::dequantize_per_channel", fold=False)
def dequantize(
    x: Tensor,
    scales: Parameter,
    zero_points: Parameter,
    axis: int | None,
    quant_min: int,
    quant_max: int,
    dtype: pu.DType,
    out_dtype: pu.DType | None = None,
) -> Tensor:
    working = pu.f64 if out_dtype is pu.f64 else pu.f32
    scale, zero = _reader(scales, working), _reader(zero_points, working)

    def element(i: Index) -> pu.Expr:
        channel = _channel(i, axis)
        return convert((convert(x[i], working) - zero(channel)) * scale(channel), out_dtype or pu.f32)

    return define(x.shape, element)


@operator(
    "quantized_decomposed::dequantize_per_tensor.default",
    "quantized_decomposed::dequantize_per_tensor.tensor",
    fold=False,
)
def dequantize_per_tensor(
    x: Tensor,
    scale: Parameter,
    zero_point: Parameter,
    quant_min: int,
    quant_max: int,
    dtype: pu.DType,
    out_dtype: pu.DType | None = None,
) -> Tensor:
    return dequantize(x, scale, zero_point, None, quant_min, quant_max, dtype, out_dtype)


@operator("pumice::quantized_relu")
def quantized_relu(
    x: Tensor,
    in_scale: float,
    in_zero: int,
    out_scale: float,
    out_zero: int,
    quant_min: int,
    quant_max: int,
    dtype: pu.DType,
) -> Tensor:
    """clamp(out_zero + round_half_even(max(x - in_zero, 0) * in_scale / out_scale)), for bytes.

    A table holds all 256 results, since a driver may regroup the two scalings and so break a tie the other way.
    """
    if x.dtype not in (pu.i8, pu.u8):
        raise pu.UnsupportedError(f"it needs int8 or uint8, not {x.dtype}")
    real = np.maximum(np.arange(x.dtype.min, x.dtype.max + 1) - in_zero, 0).astype(np.float32) * np.float32(in_scale)
    steps = np.rint(real * np.float32(1 / out_scale)).astype(np.float64) + out_zero
    table = Tensor.constant(np.clip(steps, quant_min, quant_max).astype(dtype.numpy), "relu_table")
    return define(x.shape, lambda i: table[pu.cast(pu.i32, x[i]) - x.dtype.min])


@dataclass
class _QuantizedOperand:
    """Signed bytes, with their scale and zero point for each channel."""

    values: Tensor
    scale: Reader
    zero: Reader
    is_symmetric: bool

    @staticmethod
    def of(values: Tensor, scale: Tensor, zero: Tensor) -> _QuantizedOperand:
        if values.dtype not in (pu.i8, pu.u8):
            raise pu.UnsupportedError(f"it needs int8 or uint8, not {values.dtype}")
        shift, read_zero = 128 if values.dtype is pu.u8 else 0, _reader(zero, pu.i32)
        if shift and values.data is not None:
            values = Tensor.constant((values.data ^ shift).view(np.int8), values.source.name)
        elif shift:
            values = map_elements(lambda value: pu.cast(pu.i8, value ^ shift), values, role="signed")
        return _QuantizedOperand(
            values, _reader(scale, pu.f32), lambda channel: read_zero(channel) - shift, zero.splat == shift
        )


def _channel_totals(weight: Tensor) -> Tensor:
    axes = range(1, weight.ndim)
    if weight.data is not None:
        return Tensor.constant(np.asarray(weight.data.sum(tuple(axes), np.int32)), f"{weight.source.name}_totals")
    return reduce_over(weight.shape, axes, pu.sum, lambda i: pu.cast(pu.i32, weight[i]), role="totals")


def _rescaled(
    acc: Tensor,
    axis: int,
    x: _QuantizedOperand,
    w: _QuantizedOperand,
    input_total: Callable[[Index], pu.Expr],
    bias: Tensor | None,
) -> Tensor:
    """Turns `acc`, the sums of products of the raw integers, into the layer's real result.

    The zero points zx and zw are applied after the sum, since sum((x - zx) * (w - zw)) equals
    sum(x * w) - zx * (sum(w) - depth * zw) - zw * sum(x).
    """
    depth = int(np.prod([fixed(extent, "the weight's shape") for extent in w.values.shape[1:]]))

    def element(i: Index) -> pu.Expr:
        channel, total = i[axis], acc[i]
        if not x.is_symmetric:
            total -= x.zero(0) * (_channel_totals(w.values)[channel] - depth * w.zero(channel))
        if not w.is_symmetric:
            total -= w.zero(channel) * input_total(i)
        real = pu.cast(pu.f32, total) * (x.scale(0) * w.scale(channel))
        return real if bias is None else real + bias[channel]

    return define(acc.shape, element)


@operator("pumice::quantized_linear")
def quantized_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """`linear` of the dequantised operands, in f32."""
    a, w = _QuantizedOperand.of(x, scale, zero), _QuantizedOperand.of(weight, weight_scale, weight_zero)

    def input_total(i: Index) -> pu.Expr:
        rows = reduce_over(x.shape, [x.ndim - 1], pu.sum, lambda at: pu.cast(pu.i32, a.values[at]), role="rows")
        return rows[i[:-1]]

    return _rescaled(matrix_product(a.values, w.values, transpose_b=True), -1, a, w, input_total, bias)


@operator("pumice::quantized_convolution")
def quantized_convolution(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Sequence[int],
    dilation: PerAxis,
    groups: int,
) -> Tensor:
    """`convolution` of the dequantised operands, in f32. `padding` lists (before, after) for each axis in turn."""
    if x.ndim < weight.ndim:
        parameters = scale, zero, weight, weight_scale, weight_zero, bias
        return select(quantized_convolution(unsqueeze(x, 0), *parameters, stride, padding, dilation, groups), 0, 0)
    a, w = _QuantizedOperand.of(x, scale, zero), _QuantizedOperand.of(weight, weight_scale, weight_zero)
    window = convolution_window(weight, stride, dilation)
    source, none = padded(a.values, list(zip(padding[::2], padding[1::2])), a.zero(0)), convolution_margins(window, 0)

    def input_total(i: Index) -> pu.Expr:
        windows = sliding_product(source, splat((groups, *weight.shape[1:]), 1, pu.i8), window, none, groups)
        return windows[(i[0], i[1] // (weight.shape[0] // groups), *i[2:])]

    return _rescaled(sliding_product(source, w.values, window, none, groups), 1, a, w, input_total, bias)
