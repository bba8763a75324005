"""GGUF's quantised formats, and the one packed layout that all of them are turned into on the device.

Every format stores a row as blocks, and a weight as `scale * (code - zero) + offset`. In the K formats a block has
groups, each of which multiplies the block's scale and offset by small integers. A file interleaves all of these, at odd
addresses. The packed layout gives each its own array, called a plane, with a row for each row of the matrix:

    low      u32         the codes' low 2, 4 or 8 bits
    high     u32         their remaining 1 or 2 bits, if they have 3, 5 or 6
    scales   f16 or u32  each block's scale, with its offset in the upper half if it has one
    groups   i8, u8, u16 each group's factor of the scale, with that of the offset in the upper half if it has one

A word has its even codes in its lower half and its odd ones in its upper half. So one shift and one mask leave two
neighbouring codes where a pair of f16 values keeps its mantissas.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import pumice as pu

b, i, g = pu.vars("b i g")  # A block, a weight in that block, and a group in that block.
FLOATS = {"F32": pu.f32, "F16": pu.f16, "BF16": pu.bf16}


class BlockFields(NamedTuple):
    """What block `b` holds, for weight `i` and group `g`."""

    code: pu.Expr
    scale: pu.Expr
    offset: pu.Expr | None = None
    group: pu.Expr | None = None


class BlockReader:
    """Reads the bytes of block `b`."""

    def __init__(self, blocks: pu.Input) -> None:
        self._blocks = blocks

    def byte(self, at: pu.Expr | int) -> pu.Expr:
        return pu.cast(pu.u32, self._blocks[b, at])

    def half(self, at: int) -> pu.Expr:
        return pu.bitcast(pu.f16, pu.cast(pu.u16, self.byte(at) | self.byte(at + 1) << 8))

    def bits(self, start: int, index: pu.Expr, width: int, run: int) -> pu.Expr:
        """An element of `width` bits, from an array that fills the low bits of `run` bytes, then their next bits."""
        in_byte = 8 // width
        byte = self.byte(start + index // (run * in_byte) * run + index % run)
        return byte >> pu.cast(pu.u32, index // run % in_byte * width) & (1 << width) - 1


@dataclass(frozen=True, eq=False)
class BlockFormat:
    block: int  # The weights in a block.
    nbytes: int  # A block's size in the file.
    low_bits: int
    read: Callable[[BlockReader], BlockFields]
    high_bits: int = 0
    zero: int = 0
    group: int = 0  # The weights in a group, if blocks have groups.
    levels: tuple[int, ...] = ()  # What each code stands for, if they aren't evenly spaced.


def _signed(value: pu.Expr, zero: int = 0) -> pu.Expr:
    return pu.cast(pu.i8, value - zero)


def _six_bit_pair(r: BlockReader) -> pu.Expr:
    """Q4_K's factors. Groups 0 to 3 have 6 bits of a byte. The rest have a nibble, and those bytes' top bits."""
    scale, offset, nibbles = (r.byte(start + g % 4) for start in (4, 8, 12))
    late = (nibbles & 15 | scale >> 6 << 4) | (nibbles >> 4 | offset >> 6 << 4) << 8
    return pu.cast(pu.u16, pu.select(g < 4, scale & 63 | (offset & 63) << 8, late))


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

FORMATS = {
    "Q8_0": BlockFormat(32, 34, 8, zero=128, read=lambda r: BlockFields(r.byte(2 + i) ^ 128, r.half(0))),
    "Q4_0": BlockFormat(32, 18, 4, zero=8, read=lambda r: BlockFields(r.bits(2, i, 4, 16), r.half(0))),
    "Q4_1": BlockFormat(32, 20, 4, read=lambda r: BlockFields(r.bits(4, i, 4, 16), r.half(0), r.half(2))),
    "Q5_0": BlockFormat(32, 22, 4, high_bits=1, zero=16, read=lambda r: BlockFields(
        r.bits(6, i, 4, 16) | r.bits(2, i, 1, 1) << 4, r.half(0))),
    "Q5_1": BlockFormat(32, 24, 4, high_bits=1, read=lambda r: BlockFields(
        r.bits(8, i, 4, 16) | r.bits(4, i, 1, 1) << 4, r.half(0), r.half(2))),
    "Q2_K": BlockFormat(256, 84, 2, group=16, read=lambda r: BlockFields(
        r.bits(16, i, 2, 32), r.half(80), -r.half(82), pu.cast(pu.u8, r.byte(g)))),
    "Q3_K": BlockFormat(256, 110, 2, high_bits=1, zero=4, group=16, read=lambda r: BlockFields(
        r.bits(32, i, 2, 32) | r.bits(0, i, 1, 32) << 2, r.half(108),
        group=_signed(r.bits(96, g, 4, 8) | r.bits(104, g, 2, 4) << 4, 32))),
    "Q4_K": BlockFormat(256, 144, 4, group=32, read=lambda r: BlockFields(
        r.bits(16, i, 4, 32), r.half(0), -r.half(2), _six_bit_pair(r))),
    "Q5_K": BlockFormat(256, 176, 4, high_bits=1, group=32, read=lambda r: BlockFields(
        r.bits(48, i, 4, 32) | r.bits(16, i, 1, 32) << 4, r.half(0), -r.half(2), _six_bit_pair(r))),
    "Q6_K": BlockFormat(256, 210, 4, high_bits=2, zero=32, group=16, read=lambda r: BlockFields(
        r.bits(0, i, 4, 64) | r.bits(128, i, 2, 32) << 4, r.half(208), group=_signed(r.byte(192 + g)))),
    "IQ4_NL": BlockFormat(32, 18, 4, levels=_IQ4_LEVELS, read=lambda r: BlockFields(r.bits(2, i, 4, 16), r.half(0))),
    "IQ4_XS": BlockFormat(256, 136, 4, levels=_IQ4_LEVELS, group=32, read=lambda r: BlockFields(
        r.bits(8, i, 4, 16), r.half(0), group=_signed(r.bits(4, g, 4, 1) | r.bits(2, g, 2, 1) << 4, 32))),
}  # fmt: skip


def _quantize_q8_0(values: pu.Func) -> BlockFields:
    k, scale = pu.RVar("k", 32), pu.Func("scale")
    scale[b] = pu.max_over(abs(values[b, k]), k) / 127
    code = pu.round(values[b, i] * _reciprocal(scale[b])) + 128
    return BlockFields(pu.cast(pu.u32, code), pu.cast(pu.f16, scale[b]))


def _quantize_q4_0(values: pu.Func) -> BlockFields:
    k, scale = pu.RVar("k", 32), pu.Func("scale")
    scale[b] = values[b, pu.clamp(pu.argmax(abs(values[b, k]), k), 0, 31)] / -8
    code = pu.minimum(values[b, i] * _reciprocal(scale[b]) + 8.5, 15)
    return BlockFields(pu.cast(pu.u32, code), pu.cast(pu.f16, scale[b]))


def _reciprocal(scale: pu.Expr) -> pu.Expr:
    return pu.select(scale == 0, 0, 1 / scale)


QUANTIZERS = {"Q8_0": _quantize_q8_0, "Q4_0": _quantize_q4_0}


def repacking(stored: str, packed: str) -> tuple[pu.Input, dict[str, pu.Func]]:
    """The planes of the format `packed`, from blocks of the type `stored`, which is that format or a float type.

    The Input and every plane have a row for each block.
    """
    form = FORMATS[packed]
    if stored in FLOATS:
        blocks, values = pu.Input("blocks", FLOATS[stored], ("B", form.block)), pu.Func("values")
        values[b, i] = pu.cast(pu.f32, blocks[b, i])
        fields = QUANTIZERS[packed](values)
    else:
        blocks = pu.Input("blocks", pu.u8, ("B", form.nbytes))
        fields = form.read(BlockReader(blocks))
    codes, planes = pu.Func("codes"), {}
    codes[b, i] = fields.code

    def define(name: str, extent: int, index: pu.Var, value: pu.Expr) -> None:
        planes[name] = pu.Func(name, ("B", extent))
        planes[name][b, index] = value

    for name, skipped, width in (("low", 0, form.low_bits), ("high", form.low_bits, form.high_bits)):
        if width:
            count = 32 // width
            parts = [(codes[b, i * count + j] >> skipped & (1 << width) - 1) << _shift(j, width) for j in range(count)]
            define(name, form.block // count, i, reduce(operator.or_, parts))
    define("scales", 1, i, fields.scale if fields.offset is None else _bits(fields.scale) | _bits(fields.offset) << 16)
    if fields.group is not None:
        define("groups", form.block // form.group, g, fields.group)
    return blocks, planes


def _bits(half: pu.Expr) -> pu.Expr:
    return pu.cast(pu.u32, pu.bitcast(pu.u16, half))


def _shift(j: pu.Expr | int, width: int) -> pu.Expr | int:
    """Where a word keeps its code number `j`."""
    return j // 2 * width + j % 2 * 16


def dequantized(
    form: BlockFormat, planes: Mapping[str, pu.Source], row: pu.Expr, k: pu.Expr, dtype: pu.DType = pu.f32
) -> pu.Expr:
    """Weight `k` of a row. In f32 it is exact, and in f16 the compiler takes two weights at a time."""

    def field(plane: str, width: int) -> pu.Expr:
        count = 32 // width
        word: pu.Expr = planes[plane][row, k // count]
        return word >> pu.cast(pu.u32, _shift(k % count, width)) & (1 << width) - 1

    code = field("low", form.low_bits)
    if form.high_bits:
        code |= field("high", form.high_bits) << form.low_bits
    level: pu.Expr = pu.constant(form.levels, dtype)[code] if form.levels else pu.cast(dtype, code) - form.zero

    block = planes["scales"][row, k // form.block]
    group = planes["groups"][row, k // form.group] if form.group else None
    if block.dtype is pu.f16:
        scale = pu.cast(pu.f32, block)
        return pu.cast(dtype, scale if group is None else scale * group) * level
    scale, offset = (pu.cast(pu.f32, pu.bitcast(pu.f16, pu.cast(pu.u16, half))) for half in (block, block >> 16))
    if group is not None:
        width = group.dtype.bits // 2
        scale, offset = scale * (group & (1 << width) - 1), offset * (group >> width)
    return pu.cast(dtype, scale) * level + pu.cast(dtype, offset)
