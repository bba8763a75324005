"""Quantisation, and products of integers. Weights stay on the device in the bits that the file has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.ops.products import matrix_product
from ...nn.promotion import compute_type, convert, map_elements
from ...nn.sizes import replaced
from ...nn.tensor import Tensor, define
from ..builder import GraphBuilder, shape_of, type_of
from ..sizes import ceil_div
from ..table import reads
from ..tensors import PackedNibbles, element_type
from .axes import checked_axis
from .convolution import conv
from .creation import rounded_quotient
from .elementwise import binary
from .indexing import take
from .products import aligned_factors
from .shapes import padded_with, run_of
from .windows import AutoPad, Numbers

_BYTES = pu.i8, pu.u8


def _repeated_in_blocks(x: Tensor, shape: Sequence[Any], axis: int, block_size: int) -> Tensor:
    return define(shape, lambda i: x[replaced(i, axis, i[axis] // block_size)])


def _is_single(graph: GraphBuilder, parameter: TensorValue | None) -> bool:
    return parameter is None or (len(parameter.shape) < 2 and graph.facts.is_equal(math.prod(shape_of(parameter)), 1))


def _spread(graph: GraphBuilder, parameter: TensorValue | None, x: TensorValue, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if parameter is None or _is_single(graph, parameter):
        return parameter and graph.reshape(parameter, [])
    shape = shape_of(x)
    axis = checked_axis(axis, len(shape))
    if block_size > 0:
        blocks = graph.shaped_as(parameter, replaced(shape, axis, ceil_div(shape[axis], block_size)), "a parameter")
        return graph.apply(_repeated_in_blocks, blocks, shape, axis, block_size, folds=False)
    return graph.reshape(
        graph.shaped_as(parameter, [shape[axis]], "a parameter"), [shape[axis], *[1] * (len(shape) - axis - 1)]
    )


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | int, dtype: pu.DType, precision: pu.DType) -> Tensor:
    def element(value: pu.Expr, step: pu.Expr, shift: Any) -> pu.Expr:
        operands = [convert(convert(each, precision), compute_type(precision)) for each in (value, step)]
        steps = pu.rint(convert(convert(rounded_quotient(*operands), precision), compute_type(precision)))
        return pu.saturating_cast(dtype, steps + convert(shift, steps.dtype))

    return map_elements(element, x, scale, zero)


@reads("QuantizeLinear com.microsoft::QuantizeLinear")
def quantize(
    graph: GraphBuilder,
    x: TensorValue,
    scale: TensorValue,
    zero: TensorValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # It applies only to floats of 8 bits, which are refused.
) -> Any:
    dtype = type_of(zero) if zero else element_type(output_dtype) if output_dtype else pu.u8
    working = element_type(precision) if precision else type_of(scale) if scale.dtype.is_float else pu.f32
    scale, shift = (_spread(graph, each, x, axis, block_size) for each in (scale, zero))
    return graph.apply(_quantized, x, scale, shift or 0, dtype, working)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | int, dtype: pu.DType) -> Tensor:
    def element(code: pu.Expr, step: pu.Expr, shift: Any) -> pu.Expr:
        return convert(convert(convert(code, pu.i32) - convert(shift, pu.i32), pu.f32) * convert(step, pu.f32), dtype)

    return map_elements(element, x, scale, zero)


def _in_blocks(
    graph: GraphBuilder,
    codes: TensorValue,
    sides: Sequence[Any],
    scale: TensorValue,
    zero: TensorValue | None,
    dtype: pu.DType,
) -> Any:
    """`pumice::dequantize`, which keeps narrow codes packed. It takes only whole blocks, so a last one is padded."""
    shape = shape_of(codes)
    whole = [ceil_div(extent, side) * side if side != 0 else 0 for extent, side in zip(shape, sides)]
    if whole != shape:
        codes = graph.apply(padded_with, codes, [(0, wanted - extent) for wanted, extent in zip(whole, shape)])
    result = graph.apply("pumice::dequantize.default", codes, sides, scale, zero, dtype, folds=False)
    for axis, extent in enumerate(shape):
        result = run_of(graph, result, axis, 0, extent)
    return result


@reads("DequantizeLinear com.microsoft::DequantizeLinear", takes_any_value=True)
def dequantize(
    graph: GraphBuilder,
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    is_packed = type(x) is PackedNibbles
    x, zero = (each.codes if type(each) is PackedNibbles else each for each in (x, zero))
    if not all(isinstance(each, TensorValue) for each in (x, scale, zero or x)) or x.dtype.is_float:
        raise pu.FormatError("its inputs must be tensors, and the first must hold integers")
    dtype = element_type(output_dtype) if output_dtype else type_of(scale)
    spread = [_spread(graph, each, x, axis, block_size) for each in (scale, zero)]
    if is_packed or (x.dtype in _BYTES and block_size):
        sides = [1] * len(x.shape) if block_size and not _is_single(graph, scale) else shape_of(x)
        if not _is_single(graph, scale):
            sides[axis] = block_size or 1
        return _in_blocks(graph, x, sides, scale, zero, dtype)
    if x.dtype not in _BYTES:
        return graph.apply(_dequantized, x, spread[0], spread[1] or 0, dtype, folds=False)
    # These are the forms that the rewrites turn into layers of integers.
    limits = x.dtype.min, x.dtype.max, x.dtype, dtype
    if _is_single(graph, scale) and _is_single(graph, zero):
        return graph.apply("quantized_decomposed::dequantize_per_tensor.tensor", x, *spread, *limits)
    return graph.apply("quantized_decomposed::dequantize_per_channel.default", x, scale, zero, axis, *limits)


def _range_parameters(low: Tensor, high: Tensor) -> list[Tensor]:
    def scale_of(least: pu.Expr, most: pu.Expr) -> pu.Expr:
        span = pu.maximum(most, 0) - pu.minimum(least, 0)
        return pu.select(span == 0, 1, rounded_quotient(span, pu.cast(pu.f32, 255)))

    def zero_of(least: pu.Expr, step: pu.Expr) -> pu.Expr:
        return pu.saturating_cast(pu.u8, pu.rint(rounded_quotient(-pu.minimum(least, 0), step)))

    scale = map_elements(scale_of, low, high, role="scale")
    return [scale, map_elements(zero_of, low, scale, role="zero")]


@reads("DynamicQuantizeLinear")
def dynamic_quantize(graph: GraphBuilder, x: TensorValue) -> Any:
    scale, zero = graph.apply(_range_parameters, graph.apply("amin", x), graph.apply("amax", x))
    return quantize(graph, x, scale, zero), scale, zero


def _signed_bytes(x: Tensor) -> Tensor:
    return map_elements(lambda code: pu.cast(pu.i8, code ^ 128), x, role="signed")


def _as_signed(graph: GraphBuilder, x: TensorValue, zero: TensorValue | None) -> tuple[TensorValue, TensorValue]:
    """Signed bytes, which matrix units take, and the i32 zero point that goes with them."""
    if x.dtype not in _BYTES:
        raise pu.FormatError(f"it multiplies bytes, not {x}")
    shift = graph.cast(zero, pu.i32) if zero else graph.constant(0, pu.i32)
    return (x, shift) if x.dtype is pu.i8 else (graph.apply(_signed_bytes, x), graph.apply("sub.Tensor", shift, 128))


def _per_row(graph: GraphBuilder, parameter: TensorValue | None) -> Any:
    """A vector for the left factor has an entry for each row."""
    return graph.reshape(parameter, [*shape_of(parameter), 1]) if parameter and len(parameter.shape) == 1 else parameter


@reads("MatMulInteger")
def matmul_integer(
    graph: GraphBuilder,
    a: TensorValue,
    b: TensorValue,
    a_zero: TensorValue | None = None,
    b_zero: TensorValue | None = None,
) -> Any:
    """sum((a - za) * (b - zb)) is sum(a * b) - za * (sum(b) - depth * zb) - zb * sum(a)."""
    if min(len(a.shape), len(b.shape)) < 2:
        raise pu.UnsupportedError("its factors must be matrices")
    a, b = aligned_factors(graph, a, b)
    (a, a_shift), (b, b_shift) = _as_signed(graph, a, _per_row(graph, a_zero)), _as_signed(graph, b, b_zero)
    rank = len(b.shape)
    total = graph.apply(matrix_product, a, graph.permute(b, [*range(rank - 2), rank - 1, rank - 2]), True)

    def minus(x: TensorValue, shift: TensorValue, factor: Callable[[], TensorValue]) -> TensorValue:
        is_zero = shift.array is not None and not shift.array.any()
        return x if is_zero else binary(graph, "sub.Tensor", x, binary(graph, "mul.Tensor", shift, factor()))

    def column_sums() -> TensorValue:
        sums = graph.apply("sum.dim_IntList", b, [-2], True, pu.i32)
        return minus(sums, b_shift, lambda: graph.of_sizes(shape_of(a)[-1], pu.i32))

    return minus(
        minus(total, a_shift, column_sums), b_shift, lambda: graph.apply("sum.dim_IntList", a, [-1], True, pu.i32)
    )


def _requantized(graph: GraphBuilder, total: TensorValue, scales: Sequence[TensorValue], zero: TensorValue) -> Any:
    """`scales` are those of the two factors and of the result."""
    left, right, out = (graph.cast(each, pu.f32) for each in scales)
    real = binary(graph, "mul.Tensor", graph.cast(total, pu.f32), binary(graph, "mul.Tensor", left, right))
    return graph.apply(_quantized, *graph.aligned(real, out, zero), type_of(zero), pu.f32)


@reads("QLinearMatMul")
def quantized_matmul(graph: GraphBuilder, *inputs: TensorValue) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = matmul_integer(graph, a, b, a_zero, b_zero)
    return _requantized(
        graph, total, [_per_row(graph, a_scale), b_scale, _per_row(graph, scale)], _per_row(graph, zero)
    )


def _centred(codes: Tensor, zero: Tensor | int) -> Tensor:
    return map_elements(lambda code, shift: convert(code, pu.i32) - convert(shift, pu.i32), codes, zero)


@reads("ConvInteger")
def conv_integer(
    graph: GraphBuilder,
    x: TensorValue,
    weight: TensorValue,
    x_zero: TensorValue | None = None,
    weight_zero: TensorValue | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    x = graph.apply(_centred, x, graph.reshape(x_zero, []) if x_zero else 0)
    weight = graph.apply(_centred, weight, _spread(graph, weight_zero, weight, 0) or 0, folds=False)
    return conv(
        graph, x, weight, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip


@reads("QLinearConv")
def quantized_conv(
    graph: GraphBuilder,
    *inputs: TensorValue,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *biases = inputs
    total = conv_integer(
        graph, x, weight, x_zero, weight_zero, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    for bias in filter(None, biases):
        total = binary(graph, "add.Tensor", total, _spread(graph, bias, total, 1))
    return _requantized(graph, total, [x_scale, _spread(graph, weight_scale, total, 1), scale], zero)


def _fields(graph: GraphBuilder, packed: TensorValue, rows: int, count: int, bits: int) -> TensorValue:
    """The first `count` numbers of each row, where a byte holds several, from its lowest bits up."""
    octets = graph.reshape(packed, [rows, math.ceil(count * bits / 8)]).array
    if octets is None or octets.dtype != np.uint8:
        raise pu.UnsupportedError("its weights and zero points must be uint8 initializers")
    fields = octets[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1 if bits < 8 else octets
    return graph.constant(fields.reshape(rows, -1)[:, :count])


@reads("com.microsoft::MatMulNBits")
def matmul_n_bits(
    graph: GraphBuilder,
    a: TensorValue,
    codes: TensorValue,
    scales: TensorValue,
    zeros: TensorValue | None = None,
    groups: TensorValue | None = None,
    bias: TensorValue | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # It is the least precision that is allowed, and full precision meets every level.
) -> Any:
    if groups:
        raise pu.UnsupportedError("it reorders its blocks with g_idx; quantise the model without act-order")
    if min(K, N, block_size) < 1:
        raise pu.FormatError("its K, N and block_size must be positive")
    blocks = math.ceil(K / block_size)
    if zeros is None:
        zeros = graph.constant(np.broadcast_to(np.uint8(1 << bits - 1), (N, blocks)))
    else:
        zeros = graph.reshape(zeros, [N, blocks]) if zeros.dtype.is_float else _fields(graph, zeros, N, blocks, bits)
    codes, scales = _fields(graph, codes, N, blocks * block_size, bits), graph.reshape(scales, [N, blocks])
    weight = run_of(graph, _in_blocks(graph, codes, [1, block_size], scales, zeros, type_of(a)), 1, 0, K)
    a = graph.shaped_as(a, [*shape_of(a)[:-1], K], "its input")
    return graph.apply("linear", a, weight, bias and graph.shaped_as(bias, [N], "its bias"))


@reads("com.microsoft::GatherBlockQuantized", takes_any_value=True)
def gather_quantized(
    graph: GraphBuilder,
    table: Any,
    indices: TensorValue,
    scales: TensorValue,
    zeros: Any = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    """The table has a type of 4 bits, or else it is a matrix of bytes that are packed as for `MatMulNBits`."""
    if block_size < 1:
        raise pu.FormatError("its block_size must be positive")
    if type(table) is PackedNibbles:
        real = dequantize(graph, table, scales, zeros, axis=quantize_axis, block_size=block_size)
    elif len(table.shape) == 2 and quantize_axis in (1, -1):
        rows, count = table.shape[0], table.shape[1] * 8 // bits
        blocks = math.ceil(count / block_size)
        middle = graph.constant(np.broadcast_to(np.uint8(1 << bits - 1), (rows, blocks)))
        codes, zeros = _fields(graph, table, rows, count, bits), zeros and _fields(graph, zeros, rows, blocks, bits)
        scales = graph.reshape(scales, [rows, blocks])
        real = _in_blocks(graph, codes, [1, block_size], scales, zeros or middle, type_of(scales))
    else:
        raise pu.UnsupportedError("a table of bytes must be a matrix whose blocks lie along its rows")
    return take(graph, real, indices, axis=gather_axis)
