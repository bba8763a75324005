"""Moves all that depends only on a call's sizes and Params to the host, which passes it in the uniform buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pumice.runtime.dtypes import bool_, integer_type, u32, u64
from pumice.runtime.format.program import Ref, Uniform

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.node import Node, Op, Parameter, UniformWord, index_type, make, walk


def hoist_uniforms(
    body: st.Body,
    uniforms: list[Uniform],
    counters: Mapping[Node, int],
    host: Callable[[Node], Ref],
    positions: Mapping[Parameter, int],
) -> st.Body:
    """Adds to `uniforms`. `counters` gives the depth of each loop that the host runs."""
    replacements: dict[Node, Node] = {}
    roots = st.expressions(body)
    symbols = {
        item
        for item in frozenset().union(*[root.free for root in roots])
        if isinstance(item, Node) and (item.op in (Op.SIZE, Op.PARAM) or item in counters)
    }

    def word(source: Uniform, like: Node | None = None) -> Node:
        uniforms.append(source)
        lo, hi = (max(like.lo, index_type.min), min(like.hi, index_type.max)) if like else (u32.min, u32.max)
        return make(Op.UNIFORM, index_type if like else u32, (), UniformWord(len(uniforms) - 1, min(lo, hi), hi))

    def parameter(node: Node) -> Node:
        bits = word(Uniform("param", positions[node.value]))
        if node.dtype.bits == 64:
            high = build.cast(u64, word(Uniform("param_high", positions[node.value])))
            bits = build.binary(Op.OR, build.cast(u64, bits), build.binary(Op.SHL, high, build.const(u64, 32)))
        return build.bitcast(node.dtype, build.cast(integer_type(node.dtype.bits, False), bits))

    def look_inside(node: Node) -> bool:
        if symbols.isdisjoint(node.free):
            return False
        if node in counters:
            replacements[node] = word(Uniform("counter", counters[node]), node)
        elif node.op is Op.PARAM and node.dtype is not index_type:
            replacements[node] = parameter(node)
        elif node.is_host and node.free <= symbols and node.op is not Op.SUM:  # coefficients still tell of alignment
            value = word(Uniform("value", host(node)), node)
            replacements[node] = ix.less(0, value) if node.dtype is bool_ else value
        return node not in replacements

    for _ in walk(roots, look_inside):
        pass
    return st.map_expressions(body, build.substitution(replacements)) if symbols else body
