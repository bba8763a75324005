"""Quantisation by blocks, as torchao does it: each block of codes has a scale and a zero point of its own.

A constant's codes stay packed on the device. Dequantising is a Func that a product or a lookup inlines:

    weight[n, k] = (((words[n, k // 8] >> k % 8 * 4) & 15) - 8 - zeros[n, k // 32]) * scales[n, k // 32]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..promotion import convert, promote_types, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, Shape, same, smaller
from ..tensor import Index, Tensor, define, reduction_vars
from .views import reshape

_WORD_BITS = 32
_CODE_BITS = (2, 4)  # Wider codes are stored as the bytes that they are.


def packed(codes: Tensor) -> Tensor:
    """The same integers. If they are constants that need less than a byte each, they are read from 32-bit words."""
    data = codes.data
    if data is None or codes.splat is not None or not codes.ndim or not codes.dtype.is_integer:
        return codes
    low, high = int(data.min()), int(data.max())
    # Only whole signed and unsigned ranges are used, so that all the layers of a model can share one kernel.
    ranges = [(bits, lowest) for bits in _CODE_BITS for lowest in (-(1 << bits - 1), 0)]
    for bits, lowest in ranges:
        per_word = _WORD_BITS // bits
        if lowest <= low and high < lowest + (1 << bits) and data.shape[-1] >= per_word:
            return _unpacked(Tensor.constant(_words(data, bits, lowest), codes.source.name), codes.shape, bits, lowest)
    return codes


def _words(codes: NDArray[Any], bits: int, lowest: int) -> NDArray[np.uint32]:
    """Packs along the last axis, with the first code in the lowest bits."""
    per_byte, per_word = 8 // bits, _WORD_BITS // bits
    padded = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // per_word) * per_word), np.uint8)
    padded[..., : codes.shape[-1]] = codes - lowest
    octets = padded[..., ::per_byte].copy()
    for place in range(1, per_byte):
        octets |= padded[..., place::per_byte] << place * bits
    return octets.view("<u4").astype(np.uint32, copy=False)


def _unpacked(words: Tensor, shape: Shape, bits: int, lowest: int) -> Tensor:
    per_word = _WORD_BITS // bits

    def code(i: Index) -> pu.Expr:
        word = words[(*i[:-1], i[-1] // per_word)]
        field = (word >> pu.cast(pu.u32, i[-1] % per_word * bits)) & ((1 << bits) - 1)
        return pu.cast(pu.i32, field) + lowest

    return define(shape, code, "codes")


def _block_counts(shape: Shape, block_size: Sequence[Extent]) -> list[Extent]:
    sides = zip(shape, block_size)
    return [1 if same(extent, side) else extent if same(side, 1) else extent // side for extent, side in sides]


def _block_reader(given: Tensor, shape: Shape, block_size: Sequence[Extent]) -> Callable[[Index], pu.Expr]:
    """A function from an index into `shape` to the element of `given` that belongs to its block."""
    counts = _block_counts(shape, block_size)
    grid = reshape(given, counts)

    def read(index: Index) -> pu.Expr:
        axes = zip(index, counts, block_size)
        return grid[tuple(0 if same(count, 1) else i if same(side, 1) else i // side for i, count, side in axes)]

    return read


@operator("pumice::dequantize")
def dequantize_blocks(
    codes: Tensor, block_size: Sequence[Extent], scale: Tensor | None, zero_point: Tensor | None, dtype: pu.DType
) -> Tensor:
    """(codes - zero_point) * scale. As in PyTorch, the difference is rounded to `dtype` before it is scaled."""
    integers, shape = packed(codes), codes.shape
    read_scale = None if scale is None else _block_reader(scale, shape, block_size)
    read_zero = None
    if zero_point is not None and zero_point.splat != 0:
        read_zero = _block_reader(packed(zero_point), shape, block_size)

    def element(i: Index) -> pu.Expr:
        value = convert(integers[i], dtype)
        if read_zero is not None:
            value = value - convert(read_zero(i), dtype)
        return value if read_scale is None else convert(widen(value) * widen(read_scale(i)), dtype)

    return define(shape, element)


@operator("torchao::dequantize_affine", fold=False)
def dequantize_affine(
    x: Tensor,
    block_size: Sequence[Extent],
    scale: Tensor,
    zero_point: Tensor | None,
    input_dtype: pu.DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
    output_dtype: pu.DType | int = pu.f32,
) -> Tensor:
    """As in torchao, the range of the codes is ignored."""
    return dequantize_blocks(x, block_size, scale, zero_point, _given_or_f32(output_dtype))


@operator("quantized_decomposed::dequantize_per_channel_group", fold=False)
def dequantize_groups(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: pu.DType,
    group_size: int = 128,
    output_dtype: pu.DType | int = pu.f32,
) -> Tensor:
    block_size = 1, smaller(group_size, x.shape[1])
    return to_dtype(dequantize_blocks(x, block_size, scales, zero_points, pu.f32), _given_or_f32(output_dtype))


def _given_or_f32(dtype: pu.DType | int) -> pu.DType:
    """Where the model leaves the type out, the schema's default of float32 arrives as PyTorch's number for it."""
    return pu.f32 if isinstance(dtype, int) else dtype


def _code_range(dtype: pu.DType, quant_min: float | None, quant_max: float | None) -> tuple[float, float]:
    if not dtype.is_integer:
        raise pu.UnsupportedError(f"its codes must be integers, not {dtype}")
    return dtype.min if quant_min is None else quant_min, dtype.max if quant_max is None else quant_max


@operator("torchao::quantize_affine")
def quantize_affine(
    x: Tensor,
    block_size: Sequence[Extent],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: pu.DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
) -> Tensor:
    lowest, highest = _code_range(output_dtype, quant_min, quant_max)
    read_scale, read_zero = (_block_reader(each, x.shape, block_size) for each in (scale, zero_point))
    working = promote_types(x.dtype, scale.dtype)

    def element(i: Index) -> pu.Expr:
        steps = pu.rint(convert(x[i], working) * convert(1 / read_scale(i), working))
        return convert(pu.clamp(widen(steps + convert(read_zero(i), working)), lowest, highest), output_dtype)

    return define(x.shape, element)


@operator("torchao::choose_qparams_affine")
def choose_parameters(
    x: Tensor,
    mapping_type: str,
    block_size: Sequence[Extent],
    target_dtype: pu.DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
    eps: float | None = None,
    scale_dtype: pu.DType | None = None,
    zero_point_dtype: pu.DType | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which each block's range, widened to hold 0, fits the codes' range."""
    lowest, highest = _code_range(target_dtype, quant_min, quant_max)
    counts, over = _block_counts(x.shape, block_size), reduction_vars(block_size)
    smallest_scale = eps if eps is not None else 2.0**-14 if x.dtype is pu.f16 else 2.0**-126
    is_symmetric = mapping_type != "ASYMMETRIC"

    def extreme(reducer: Callable[..., Any], role: str) -> Tensor:
        def element(block: Index) -> Any:
            axes = zip(block, counts, block_size, over)
            return reducer(x[tuple(r if same(count, 1) else b * side + r for b, count, side, r in axes)], over)

        return define(counts, element, role)

    least, greatest = extreme(pu.min_over, "least"), extreme(pu.max_over, "greatest")

    def step(block: Index) -> pu.Expr:
        below, above = pu.minimum(least[block], 0), pu.maximum(greatest[block], 0)
        if mapping_type == "SYMMETRIC":
            size = pu.maximum(-below, above) / ((highest - lowest) / 2)
        elif is_symmetric:
            size = pu.maximum(below / float(lowest), above / float(highest))
        else:
            size = (above - below) / float(highest - lowest)
        return pu.maximum(size, smallest_scale)

    steps = define(counts, step, "scale")

    def zero(block: Index) -> pu.Expr:
        if is_symmetric:
            return convert(int((highest + lowest + 1) / 2), zero_point_dtype or x.dtype)
        offset = lowest - pu.rint(pu.minimum(least[block], 0) / steps[block])
        return convert(pu.clamp(offset, lowest, highest), zero_point_dtype or pu.i32)

    # Without `keepdim`, an axis goes if a single block of several elements covers it.
    kept = [count for count, side in zip(counts, block_size) if keepdim or same(side, 1) or not same(count, 1)]
    scales = define(counts, lambda block: convert(steps[block], scale_dtype or x.dtype))
    return reshape(scales, kept), reshape(define(counts, zero, "zero"), kept)
