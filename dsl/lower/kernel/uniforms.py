"""Uniform hoisting: moves to the host every expression that depends only on a call's sizes and Params.

    a[y * ((W + 3) // 4) + x] * gain    becomes    a[y * uniform[0] + x] * bitcast(uniform[1])

The host evaluates them at each call, and passes the results in a uniform buffer. Afterwards a kernel mentions no size,
Param or counter of a loop that the host runs. The pass comes before unrolling, while each expression has one copy.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import bool_, integer_type, u32, u64

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import ParamRef, SizeRef, UniformWord
from ...ir.node import Node, Op, index_type, walk
from ...ir.statements import KernelIR, UniformSource, expressions, map_expressions
from .context import KernelContext


def hoist_uniforms(kernel: KernelIR, context: KernelContext) -> KernelIR:
    roots = expressions(kernel.body)
    symbols = {
        item
        for item in frozenset().union(*[root.free for root in roots])
        if isinstance(item, SizeRef | ParamRef) or item in kernel.host_counters
    }
    if not symbols:
        return kernel
    uniforms = list(kernel.uniforms)
    replacements: dict[Node, Node] = {}

    def index_word(source: UniformSource) -> Node:
        uniforms.append(source)
        lo, hi = max(source.node.lo, index_type.min), min(source.node.hi, index_type.max)
        return UniformWord(index_type, len(uniforms) - 1, min(lo, hi), hi)

    def raw_word(source: UniformSource) -> Node:
        uniforms.append(source)
        return UniformWord(u32, len(uniforms) - 1, u32.min, u32.max)

    def parameter(node: Node) -> Node:
        bits = raw_word(UniformSource("param", node))
        if node.dtype.bits == 64:
            high = build.cast(u64, raw_word(UniformSource("param_high", node)))
            bits = build.binary(Op.OR, build.cast(u64, bits), build.binary(Op.SHL, high, build.const(u64, 32)))
        return build.bitcast(node.dtype, build.cast(integer_type(node.dtype.bits, False), bits))

    def look_inside(node: Node) -> bool:
        if symbols.isdisjoint(node.free):
            return False
        if node in kernel.host_counters:
            replacements[node] = index_word(UniformSource("counter", node))
        elif node.op is Op.PARAM and node.dtype is not index_type:
            replacements[node] = parameter(node)
        # A sum stays in the kernel, because its coefficients tell later passes how it is aligned.
        elif node.is_host and node.free <= symbols and node.op is not Op.SUM:
            value = index_word(UniformSource("value", node))
            replacements[node] = ix.less(0, value) if node.dtype is bool_ else value
        return node not in replacements

    for _ in walk(roots, look_inside):
        pass
    body = map_expressions(kernel.body, build.substitution(replacements))
    return replace(kernel, body=body, uniforms=tuple(uniforms))
