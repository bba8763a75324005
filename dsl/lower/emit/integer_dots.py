"""Integer dot products: multiplies four pairs of small integers, and adds them up, in one instruction.

    Σ f32(w >> 8*i & 15) * f32(x[i]),  for i < 4 and x of i8    becomes    f32(dot(w & 0x0F0F0F0F, the bytes of x))

Such a sum is exact in f32, so this changes no result. A device without the instruction simply keeps the sum as it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pumice.runtime.dtypes import i8, i32, u32

from ...ir import build
from ...ir.expressions import NativeCall
from ...ir.node import Node, Op
from ..kernel.bit_fields import BitField
from .code_products import as_code_products

_LANES, _ONES = 4, 0x01010101
_MOST_TERMS = 256  # More could add up to a number that f32 would have rounded.


def as_dot_products(terms: Sequence[Node]) -> Node | None:
    """The sum of these terms, if they are products whose codes lie a byte apart and fill whole words."""
    if len(terms) > _MOST_TERMS or not (found := as_code_products(terms, i8)):
        return None
    words: dict[BitField | int, dict[int, Node]] = {}
    for number, (code, byte) in enumerate(zip(found.codes, found.elements)):
        match code:
            case ():
                words.setdefault(number // _LANES, {})[number % _LANES] = byte
            case (field,) if field.place == 0 and field.start % 8 + field.width <= 8:
                words.setdefault(field._replace(start=field.start % 8), {})[field.start // 8] = byte
    if len(words) * _LANES != len(terms) or any(len(each) < _LANES for each in words.values()):
        return None
    offsets, products = list[Node](), list[Node]()
    for key, lanes in words.items():
        vector = _packed([lanes[lane] for lane in range(_LANES)])
        if isinstance(key, BitField):
            shifted = build.binary(Op.SHR, key.word, build.const(u32, key.start))
            codes = build.binary(Op.AND, shifted, build.const(u32, ((1 << key.width) - 1) * _ONES))
            products.append(NativeCall("DotBytes", i32, (vector, codes)))
        if found.offset:
            total = NativeCall("DotBytes", i32, (vector, build.const(u32, _ONES)))
            offsets.append(build.binary(Op.MUL, total, build.const(i32, found.offset)))
    # The offsets come first, since their sum is the same for every row.
    return build.cast(terms[0].dtype, reduce(lambda a, b: build.binary(Op.ADD, a, b), offsets + products))


def _packed(values: Sequence[Node]) -> Node:
    def placed(lane: int) -> Node:
        bits = build.binary(Op.AND, build.cast(u32, values[lane]), build.const(u32, 0xFF))
        return build.binary(Op.SHL, bits, build.const(u32, 8 * lane))

    return reduce(lambda a, b: build.binary(Op.OR, a, b), map(placed, range(_LANES)))
