"""Integer dot products: multiplies four pairs of small integers, and adds them up, in one instruction.

    Σ f32(w >> 8*i & 15) * f32(x[i]),  for i < 4 and x of i8    becomes    f32(dot(w & 0x0F0F0F0F, the bytes of x))

Such a sum is exact in f32, so this changes no result. A device without the instruction simply keeps the sum as it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pumice.runtime.dtypes import f32, i8, i32, u32

from ...ir import build
from ...ir.expressions import Const, NativeCall
from ...ir.node import Node, Op
from ..kernel.bit_fields import BitField, bit_fields_of

_LANES, _ONES = 4, 0x01010101
_MOST_TERMS = 256  # More could add up to a number that f32 would have rounded.


class ByteProduct(NamedTuple):
    """(`code` + `offset`) * `byte`, where a missing code is 0."""

    code: BitField | None
    offset: int
    byte: Node


def as_dot_products(terms: Sequence[Node]) -> Node | None:
    """The sum of these terms, if all are such products and their codes fill whole words."""
    products = [each for each in map(_as_byte_product, terms) if each]
    if len(products) < len(terms) or len(terms) > _MOST_TERMS or len({each.offset for each in products}) > 1:
        return None
    words: dict[BitField | int, dict[int, ByteProduct]] = {}
    for number, each in enumerate(products):
        key = each.code._replace(start=each.code.start % 8) if each.code else number // _LANES
        words.setdefault(key, {})[each.code.start // 8 if each.code else number % _LANES] = each
    if len(words) * _LANES != len(products) or any(len(each) < _LANES for each in words.values()):
        return None
    parts, offset = list[Node](), products[0].offset
    for key, lanes in words.items():
        vector = _packed([lanes[lane].byte for lane in range(_LANES)])
        if isinstance(key, BitField):
            shifted = build.binary(Op.SHR, key.word, build.const(u32, key.start))
            codes = build.binary(Op.AND, shifted, build.const(u32, ((1 << key.width) - 1) * _ONES))
            parts.append(NativeCall("DotBytes", i32, (vector, codes)))
        if offset:
            total = NativeCall("DotBytes", i32, (vector, build.const(u32, _ONES)))
            parts.append(build.binary(Op.MUL, total, build.const(i32, offset)))
    # The offsets come first, since their sum is the same for every row.
    parts.sort(key=lambda part: isinstance(part, NativeCall) and part.args[1].op is not Op.CONST)
    return build.cast(terms[0].dtype, reduce(lambda a, b: build.binary(Op.ADD, a, b), parts))


def _as_byte_product(term: Node) -> ByteProduct | None:
    if term.dtype not in (f32, i32):
        return None
    if _is_widened_byte(term):
        return ByteProduct(None, 1, term.args[0])
    for level, byte in (term.args, term.args[::-1]) if term.op is Op.MUL else ():
        offset = 0.0
        while level.op is Op.CAST or (level.op in (Op.ADD, Op.SUB) and isinstance(level.args[1], Const)):
            if level.dtype not in (f32, i32):
                return None
            if isinstance(constant := level.args[-1], Const):
                offset += constant.value if level.op is Op.ADD else -constant.value
            level = level.args[0]
        match bit_fields_of(level):
            case [code] if code.place == 0 and code.start % 8 + code.width <= 8 and _is_widened_byte(byte):
                return ByteProduct(code, int(offset), byte.args[0]) if offset % 1 == 0 and abs(offset) < 256 else None
    return None


def _is_widened_byte(node: Node) -> bool:
    return node.op is Op.CAST and node.args[0].dtype is i8


def _packed(values: Sequence[Node]) -> Node:
    def placed(lane: int) -> Node:
        bits = build.binary(Op.AND, build.cast(u32, values[lane]), build.const(u32, 0xFF))
        return build.binary(Op.SHL, bits, build.const(u32, 8 * lane))

    return reduce(lambda a, b: build.binary(Op.OR, a, b), map(placed, range(_LANES)))
