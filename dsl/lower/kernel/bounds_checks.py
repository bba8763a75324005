"""Bounds checking, for `checked=True`: an access outside its buffer is skipped and reported.

    out[i] = 1    becomes    trap[0] = the number of a message if u32(i) >= size
                             out[i] = 1 if u32(i) < size

Earlier passes have already guarded every access that needs it, so these checks fail only if the compiler is wrong. The
fuzzers rely on them. Afterwards no load or store depends on the prover for its safety.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from pumice.runtime.dtypes import bool_, u32
from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, BufferRead
from ...ir.expressions import IntConst
from ...ir.node import Node, Op, make, walk
from .context import KernelContext
from .uniforms import hoist_uniforms


def insert_bounds_checks(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    if not context.checked or context.trap is None:
        return kernel

    def code_for(buffer: Buffer) -> int:
        message = f"{kernel.name} accessed {buffer.name} out of range. This is a fault in Pumice; please report it."
        return context.trap_code(message)

    # The checks bring in the sizes of the buffers, which the host must supply too.
    return hoist_uniforms(kernel.with_body(_checked(kernel.body, context.trap, code_for)), context)


def _checked(body: st.Body, trap: Buffer, code_for: Callable[[Buffer], int]) -> st.Body:
    def guarded(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, BufferRead):
            return None
        return node.with_args((*args[:-1], build.all_of((args[-1], _in_range(node.buffer, args[:-1], node.lanes)))))

    safe = build.Rewriter(guarded)

    def check(body: st.Body) -> st.Body:
        result: list[st.Statement] = []
        seen: set[Node] = set()
        for each in body:
            loads = [node for node in walk(st.operands(each), lambda n: n not in seen) if isinstance(node, BufferRead)]
            seen.update(load for load in loads if not any(arg.is_opaque for arg in load.args))
            tests = [(n.buffer, n.guard, _in_range(n.buffer, n.args[:-1], n.lanes)) for n in loads]
            if isinstance(each, st.GuardedWrite):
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


def _in_range(buffer: Buffer, at: tuple[Node, ...], lanes: int) -> Node:
    size = ix.round_up(buffer.size, CHUNK_BYTES // buffer.dtype.itemsize) if lanes > 1 else buffer.size
    tests: list[Node] = []
    for index, extent in zip(at, buffer.texels or (size,)):
        if isinstance(index, IntConst) and isinstance(extent, IntConst):
            tests.append(build.const(bool_, 0 <= index.value < extent.value))
        else:
            # An index comparison would be simplified away by the very ranges that are under test, so compare as u32.
            tests.append(make(Op.LT, bool_, (make(Op.CAST, u32, (index,)), build.cast(u32, extent))))
    return build.all_of(tests)
