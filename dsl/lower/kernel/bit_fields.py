"""Bit field conversion: turns a few bits of a word into an f32 with a mask and an addition, and no conversion.

    f32(w >> 4 & 15) - 8    becomes    bitcast(f32, w & 0xF0 | bits of 2¹⁹) - (2¹⁹ + 8)

In a float of about 2¹⁹, bit 4 of the mantissa is worth exactly 1. So the field needn't even be shifted, and the result
is exact. This is what makes quantised weights cheap: an H200 converts integers at an eighth of its rate of additions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pumice.runtime.dtypes import f32, u32

from ...ir import build
from ...ir.expressions import Const, IntConst, NativeCall
from ...ir.node import Node, Op
from ...ir.statements import KernelIR, map_expressions
from .context import KernelContext

_MANTISSA_BITS, _EXPONENT_BIAS, _WIDEST = 23, 127, 12
_LARGEST_OFFSET = 1 << 22  # Up to here, adding it to the float's leading bit is exact.


class BitField(NamedTuple):
    """`width` bits of `word` from bit `start`, moved to bit `place` of the result."""

    word: Node
    start: int
    width: int
    place: int = 0


def convert_bit_fields(kernel: KernelIR, context: KernelContext) -> KernelIR:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.CAST and node.dtype is f32 and args[0].dtype.is_integer and args[0].is_opaque:
            return _converted(args[0])
        if node.op in (Op.ADD, Op.SUB) and node.dtype is f32 and node.args[0].op is Op.CAST:
            return _with_constant(args[0], args[1], node.op)
        return None

    return kernel.with_body(map_expressions(kernel.body, build.Rewriter(rule)))


def _converted(value: Node) -> Node | None:
    """`value` may add small integers to its fields, as a zero point is added."""
    offsets: list[Node] = []
    while not (fields := bit_fields_of(value)):
        if not _is_small(value):
            return None
        if value.op in (Op.ADD, Op.SUB) and _is_small(value.args[1]):
            offset = build.cast(f32, value.args[1])
            offsets.append(offset if value.op is Op.ADD else build.negate(offset))
        elif not _keeps_its_value(value):
            return None
        value = value.args[0]
    width = code_width(fields)
    if width > _WIDEST or len(offsets) > 2:
        return None
    # A word is shifted as seldom as possible, so that its fields share the shifts.
    start = fields[0].start - fields[0].place
    unit = next((start - shift for shift in (0, 16, 8) if 0 <= start - shift <= _MANTISSA_BITS - width), 0)
    bits = placed_in_mantissa(
        fields, unit, build.const(u32, (_EXPONENT_BIAS + _MANTISSA_BITS - unit) << _MANTISSA_BITS)
    )
    correction: Node = build.const(f32, -(1 << _MANTISSA_BITS - unit))
    for offset in offsets:
        correction = build.binary(Op.ADD, correction, offset)
    return build.native("StrictAdd", build.bitcast(f32, bits), correction)


def code_width(fields: Sequence[BitField]) -> int:
    """The bits of the number that these fields make together."""
    return max(field.place + field.width for field in fields)


def placed_in_mantissa(fields: Sequence[BitField], unit: int, bits: Node, copies: int = 1) -> Node:
    """`bits`, with the number that `fields` make from bit `unit` upwards. `copies` repeats the masks."""
    for word, start, width, place in fields:
        shift, mask = start - unit - place, ((1 << width) - 1 << unit + place) * copies
        moved = build.binary(Op.SHR if shift > 0 else Op.SHL, word, build.const(u32, abs(shift)))
        bits = build.binary(Op.OR, build.binary(Op.AND, moved, build.const(u32, mask)), bits)
    return bits


def _with_constant(converted: Node, constant: Node, op: Op) -> Node | None:
    """A whole number that is added to a converted field joins the correction."""
    if not isinstance(converted, NativeCall) or not isinstance(constant, Const) or converted.name != "StrictAdd":
        return None
    if converted.args[1].op is not Op.CONST or constant.value % 1 or abs(constant.value) > _LARGEST_OFFSET:
        return None
    return build.native("StrictAdd", converted.args[0], build.binary(op, converted.args[1], constant))


def bit_fields_of(value: Node) -> list[BitField]:
    """The fields that `value` is put together from, the lowest first, or none."""
    if value.dtype.bits != 32 or not value.args:
        return []
    first, last = value.args[0], value.args[-1]
    if value.op is Op.OR:
        parts = bit_fields_of(first), bit_fields_of(last)
        return sorted(parts[0] + parts[1], key=lambda field: field.place) if all(parts) else []
    if value.op is Op.SHL and isinstance(last, IntConst) and 0 <= last.value < _WIDEST:
        return [field._replace(place=field.place + last.value) for field in bit_fields_of(first)]
    if value.op is not Op.AND or not isinstance(last, IntConst) or last.value <= 0 or last.value & (last.value + 1):
        return []
    width, start = last.value.bit_length(), 0
    if first.op is Op.SHR and isinstance(count := first.args[1], IntConst) and 0 <= count.value <= 32 - width:
        first, start = first.args[0], count.value
    return [BitField(build.bitcast(u32, first), start, width)]


def _is_small(value: Node) -> bool:
    return value.lo >= -_LARGEST_OFFSET // 2 and value.hi <= _LARGEST_OFFSET // 2


def _keeps_its_value(node: Node) -> bool:
    source = node.args[0] if node.op is Op.CAST else None
    return source is not None and source.dtype.is_integer and (source.lo, source.hi) == (node.lo, node.hi)
