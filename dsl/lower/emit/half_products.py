"""Products in pairs of f16: multiplies two codes by two elements of a vector, and adds both, in one instruction.

    Σ f32(code[i]) * f32(x[i]),  for x of f16    becomes    pair = fma(codes, xs, pair), ...;  f32(pair.0) + f32(pair.1)

The sums are rounded to f16, so this is only for weights that were defined as f16. Two steps keep that rounding small.
Codes are centred on 0. And the run of `x` is scaled by a power of two that brings its largest element between 2 and 4,
so that no sum overflows or is subnormal. The rows that a thread multiplies by one run share that work.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pumice.runtime.dtypes import f16, f32, u32

from ...ir import build
from ...ir.expressions import NativeCall
from ...ir.node import Node, Op
from ..kernel.bit_fields import code_width
from ..kernel.pair_halves import BOTH_HALVES, converted_pair, upper_neighbour
from .code_products import as_code_products

_WIDEST_CODE = 8
_LONGEST_CHAIN = 16  # The rounding error grows with the number of additions in f16.
_EXPONENT_SHIFT, _EXPONENTS = 10, 31


def as_half_products(terms: Sequence[Node]) -> Node | None:
    """The sum of these terms, if they are products whose codes come in pairs that lie 16 bits apart."""
    if not (found := as_code_products(terms, f16)) or len(terms) % 2:
        return None
    neighbours = [_joined(*pair) for pair in zip(found.elements[::2], found.elements[1::2])]
    scale, unscale = _normalising_scale(neighbours)
    total = _chained([(_pair("PairScale", each, scale),) for each in neighbours])
    if not found.codes[0]:
        return build.binary(Op.MUL, total, unscale)
    elements = dict(zip(found.codes, found.elements))
    lower = [code for code in elements if code[0].start < 16 and upper_neighbour(code) in elements]
    width = max(map(code_width, elements))
    if 2 * len(lower) != len(terms) or width > _WIDEST_CODE:
        return None
    centre = 1 << width - 1
    xs = [_pair("PairScale", _joined(elements[code], elements[upper_neighbour(code)]), scale) for code in lower]
    result = _chained([(converted_pair(code, -centre), x) for code, x in zip(lower, xs)])
    if rest := centre + found.offset:
        result = build.binary(Op.ADD, result, build.binary(Op.MUL, total, build.const(f32, rest)))
    return build.binary(Op.MUL, result, unscale)


def _normalising_scale(pairs: Sequence[Node]) -> tuple[Node, Node]:
    """The power of two as a pair of f16, and its reciprocal as an f32."""

    def step(op: Op, word: Node, constant: int) -> Node:
        return build.binary(op, word, build.const(u32, constant))

    largest = reduce(lambda a, b: _pair("PairMax", a, b), [_pair("PairAbs", each) for each in pairs])
    halves = [step(Op.AND, step(Op.SHR, largest, _EXPONENT_SHIFT + start), _EXPONENTS) for start in (0, 16)]
    exponent = step(Op.MIN, step(Op.MAX, build.binary(Op.MAX, *halves), 1), _EXPONENTS - 1)
    scale = step(Op.MUL, step(Op.XOR, exponent, _EXPONENTS), BOTH_HALVES << _EXPONENT_SHIFT)
    return scale, build.bitcast(f32, step(Op.SHL, step(Op.ADD, exponent, 127 - 16), 23))


def _chained(products: Sequence[tuple[Node, ...]]) -> Node:
    """The sum, as an f32, of pairs or of products of two pairs."""
    sums = []
    for start in range(0, len(products), _LONGEST_CHAIN):
        first, *others = products[start : start + _LONGEST_CHAIN]
        pair = _pair("PairMul", *first) if first[1:] else first[0]
        for factors in others:
            pair = _pair("PairFma" if factors[1:] else "PairAdd", *factors, pair)
        sums += [build.cast(f32, NativeCall(half, f16, (pair,))) for half in ("LowHalf", "HighHalf")]
    return reduce(lambda a, b: build.binary(Op.ADD, a, b), sums)


def _joined(low: Node, high: Node) -> Node:
    return _pair("JoinHalves", low, high)


def _pair(name: str, *operands: Node) -> Node:
    return NativeCall(name, u32, operands)
