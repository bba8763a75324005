"""Packed f16 arithmetic: computes two neighbouring values of a vector store with one instruction an operation.

    out[i :+2] = a.0 * s + b.0, a.1 * s + b.1    becomes    out[i :+2] = the halves of  (a.0, a.1) * (s, s) + (b.0, b.1)

This is superword-level parallelism, from the stores upwards. A pair is held as a u32. Two bit fields that lie 16 bits
apart in one word are converted together too, as `bit_fields.py` converts one, with 1024 as the leading bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pumice.runtime.dtypes import f16, u32

from ...ir import build
from ...ir import statements as st
from ...ir.expressions import NativeCall
from ...ir.node import Node, Op
from .bit_fields import BitField, bit_fields_of, code_width, placed_in_mantissa
from .context import KernelContext

_PACKED = {Op.ADD: "PairAdd", Op.SUB: "PairSub", Op.MUL: "PairMul"}
_MANTISSA_BITS, BOTH_HALVES = 10, 0x00010001
_DEEPEST = 32


def pair_halves(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    pairs: dict[tuple[Node, Node], Node] = {}

    def paired(a: Node, b: Node, depth: int = 0) -> Node:
        if (a, b) not in pairs:
            if _is_packable(a, b) and depth < _DEEPEST:
                operands = tuple(paired(x, y, depth + 1) for x, y in zip(a.args, b.args))
                pairs[a, b] = NativeCall(_PACKED[a.op], u32, operands)
            else:
                pairs[a, b] = _converted_together(a, b) or NativeCall("JoinHalves", u32, (a, b))
        return pairs[a, b]

    def rewritten(store: st.Store | st.Atomic) -> st.Statement:
        if not isinstance(store, st.Store) or store.buffer.dtype is not f16 or len(store.values) % 2:
            return store
        values: list[Node] = []
        for a, b in zip(store.values[::2], store.values[1::2]):
            is_packed = _is_packable(a, b)
            values += (
                [NativeCall(half, f16, (paired(a, b),)) for half in ("LowHalf", "HighHalf")] if is_packed else (a, b)
            )
        return replace(store, values=tuple(values))

    body = st.map_writes(kernel.body, rewritten)
    return kernel.with_body(body) if pairs else kernel


def _is_packable(a: Node, b: Node) -> bool:
    return a.op is b.op and a.op in _PACKED


def _converted_together(a: Node, b: Node) -> Node | None:
    if a.op is not Op.CAST or b.op is not Op.CAST or not a.args[0].dtype.is_integer:
        return None
    lower, upper = (tuple(bit_fields_of(each.args[0])) for each in (a, b))
    fits = lower and code_width(lower) <= _MANTISSA_BITS
    return converted_pair(lower) if fits and upper == upper_neighbour(lower) else None


def upper_neighbour(code: Sequence[BitField]) -> tuple[BitField, ...]:
    return tuple(field._replace(start=field.start + 16) for field in code)


def converted_pair(code: Sequence[BitField], offset: int = 0) -> Node:
    """A code and its upper neighbour as f16, with `offset` added to each. That may be minus half their range."""
    unit = (code[0].start - code[0].place) % 8
    if unit + code_width(code) > _MANTISSA_BITS:
        unit = 0
    leading = 1 << _MANTISSA_BITS - unit
    return NativeCall(
        "PairSub", u32, (placed_in_mantissa(code, unit, _twice(leading), BOTH_HALVES), _twice(leading - offset))
    )


def _twice(value: int) -> Node:
    return build.const(u32, int(np.float16(value).view(np.uint16)) * BOTH_HALVES)
