"""The checked build: an access outside its buffer is skipped and reported, to test the rest of the compiler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pumice.runtime.dtypes import bool_, u32
from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.node import Node, Op, make, walk


def trap_stray_accesses(body: st.Body, trap: st.Buffer, code_for: Callable[[st.Buffer], int]) -> st.Body:
    def guarded(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in (Op.LOAD, Op.TEXEL):
            return None
        guard = build.all_of((args[-1], _in_range(node.value[0], args[:-1], node.value[1])))
        return make(node.op, node.dtype, (*args[:-1], guard), node.value)

    safe = build.Rewriter(guarded)

    def check(body: st.Body) -> st.Body:
        result: list[st.Statement] = []
        seen: set[Node] = set()
        for each in body:
            loads = [
                node for node in walk(st.operands(each), lambda n: n not in seen) if node.op in (Op.LOAD, Op.TEXEL)
            ]
            seen.update(load for load in loads if not any(arg.is_opaque for arg in load.args))
            tests = [(n.value[0], n.args[-1], _in_range(n.value[0], n.args[:-1], n.value[1])) for n in loads]
            if isinstance(each, st.Store | st.Atomic | st.StoreTexel):
                at = each.coordinates if isinstance(each, st.StoreTexel) else (each.index,)
                inside = _in_range(each.buffer, at, len(each.values) if isinstance(each, st.Store) else 1)
                tests.append((each.buffer, each.guard, inside))
                each = replace(each, guard=build.all_of((each.guard, inside)))
            for buffer, guard, inside in tests:
                if (strays := safe(build.all_of((guard, build.invert(inside))))) is not ix.FALSE:
                    result.append(st.Store(trap, ix.ZERO, (build.const(u32, code_for(buffer)),), strays))
            result.append(st.map_bodies(st.map_operands(each, safe), check))
        return tuple(result)

    return check(body)


def _in_range(buffer: st.Buffer, at: tuple[Node, ...], lanes: int) -> Node:
    size = ix.round_up(buffer.size, CHUNK_BYTES // buffer.dtype.itemsize) if lanes > 1 else buffer.size
    tests = []
    for index, extent in zip(at, buffer.texels or (size,)):
        if index.op is extent.op is Op.CONST:
            tests.append(build.const(bool_, 0 <= index.value < extent.value))
        else:
            # An unsigned comparison of values, which doesn't rest on the ranges under test.
            tests.append(make(Op.LT, bool_, (make(Op.CAST, u32, (index,)), build.cast(u32, extent))))
    return build.all_of(tests)
