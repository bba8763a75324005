"""Recognises the terms of a quantised product: a few bits of a word, times an element of a vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pumice.runtime.dtypes import DType, f16, f32, i32

from ...ir import build
from ...ir.expressions import Const
from ...ir.node import Node, Op, walk
from ..kernel.bit_fields import BitField, bit_fields_of

_LARGEST_OFFSET = 256


class CodeProducts(NamedTuple):
    """Σ (code + `offset`) * element. Each code is made of bit fields, and is 0 if it has none."""

    codes: list[tuple[BitField, ...]]
    offset: int
    elements: list[Node]


def as_code_products(terms: Sequence[Node], dtype: DType) -> CodeProducts | None:
    """The terms taken apart, if all have one offset and elements that were widened from `dtype`."""
    found = [each for term in terms if (each := _taken_apart(term, dtype))]
    offsets = {offset for _, offset, _ in found}
    if len(found) < len(terms) or len(offsets) > 1 or len({bool(code) for code, _, _ in found}) > 1:
        return None
    if (offset := offsets.pop()) % 1 or abs(offset) > _LARGEST_OFFSET:
        return None
    return CodeProducts([code for code, _, _ in found], int(offset), [element for _, _, element in found])


def _taken_apart(term: Node, dtype: DType) -> tuple[tuple[BitField, ...], float, Node] | None:
    def is_element(node: Node) -> bool:
        return node.op is Op.CAST and node.args[0].dtype is dtype

    if term.dtype not in (f32, i32):
        return None
    if is_element(term):
        return (), 1, term.args[0]
    for level, element in (term.args, term.args[::-1]) if term.op is Op.MUL else ():
        offset = 0.0
        while level.dtype in (f32, i32) and (level.op is Op.CAST or _adds_constant(level)):
            if isinstance(constant := level.args[-1], Const):
                offset += constant.value if level.op is Op.ADD else -constant.value
            level = level.args[0]
        if is_element(element) and (code := bit_fields_of(level)):
            return tuple(code), offset, element.args[0]
    return None


def _adds_constant(node: Node) -> bool:
    """Only whole numbers count, since a cast to i32 would drop a fraction."""
    return node.op in (Op.ADD, Op.SUB) and isinstance(constant := node.args[1], Const) and constant.value % 1 == 0


def with_unrounded_weight(term: Node) -> Node:
    """`f32(w) * x` for an f16 `w` that is computed from a code, with that computation in f32. Other terms stay."""
    if term.op is not Op.MUL or term.dtype is not f32:
        return term

    def is_weight(node: Node) -> bool:
        is_half = node.op is Op.CAST and node.args[0].dtype is f16
        return is_half and any(map(bit_fields_of, walk((node,), lambda part: part.is_opaque)))

    return build.binary(Op.MUL, *[_widened(each.args[0]) if is_weight(each) else each for each in term.args])


def _widened(half: Node) -> Node:
    if half.op in (Op.ADD, Op.SUB, Op.MUL):
        return build.binary(half.op, *map(_widened, half.args))
    return build.cast(f32, half.args[0] if half.op is Op.CAST else half)
