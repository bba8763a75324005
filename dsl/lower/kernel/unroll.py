"""Loop unrolling: replaces each unrolled or vectorized loop with a copy of its body for each iteration.

    unrolled i in 2: out[x + i] = a[x + i] + a[x + i + 1]    becomes    out[x] = a[x] + a[x + 1]
                                                                        out[x + 1] = a[x + 1] + a[x + 2]

Equal expressions are one node, so the copies share their loads and arithmetic with no further pass. Afterwards only
serial loops remain, except in the edge copy of a large tile, which `partition_loops.py` made and which rarely runs.
"""

from __future__ import annotations

from math import prod

from pumice.runtime.errors import ScheduleError

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.expressions import Local
from ...ir.node import Node, walk
from .context import KernelContext
from .partition_loops import unrolls_whole

MOST_UNROLLED_STATEMENTS = 1 << 16
MOST_UNROLLED_OPERATIONS = 1 << 20
# If a tile's edge copy would unroll to more nodes than this, it is left as a loop.
_LARGEST_EDGE_TILE = 400


def unroll_loops(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    sizes = {
        "statements": (_statements_after_unrolling(kernel.body), MOST_UNROLLED_STATEMENTS),
        "operations": (_operations_after_unrolling(kernel.body), MOST_UNROLLED_OPERATIONS),
    }
    for unit, (count, limit) in sizes.items():
        if count > limit:
            raise ScheduleError(
                f"{kernel.name} would unroll to {count} {unit}, and the limit is {limit}; "
                "split its loops, and unroll or vectorize only the inner parts"
            )
    # A driver that cuts loops short counts the iterations of all of them, so it gets as few loops as possible.
    return kernel.with_body(_unrolled(kernel.body, edges_too="short_loops" in context.target.quirks))


def _operations_after_unrolling(body: st.Body) -> int:
    """A node is copied once for each combination of values of the unrolled variables that it uses."""
    loops = [each for each in st.walk_statements(body) if isinstance(each, st.For)]
    copies = {loop.var: int(loop.extent) for loop in loops if loop.kind is not st.LoopKind.SERIAL}
    varying = walk(st.expressions(body), lambda node: not node.free.isdisjoint(copies)) if copies else ()
    return sum(prod(copies.get(item, 1) for item in node.free) for node in varying)


def _statements_after_unrolling(body: st.Body) -> int:
    count = 0
    for each in body:
        if isinstance(each, st.For):
            count += _statements_after_unrolling(each.body) * (
                1 if each.kind is st.LoopKind.SERIAL else int(each.extent)
            )
        else:
            count += _statements_after_unrolling(each.body) if isinstance(each, st.If) else 1
    return count


def _unrolled(body: st.Body, edges_too: bool) -> st.Body:
    result: list[st.Statement] = []
    for each in body:
        if isinstance(each, st.If) and each.otherwise and not edges_too and _is_large_tile(each.otherwise):
            result.append(st.If(each.condition, _unrolled(each.body, edges_too), each.otherwise))
        elif isinstance(each, st.For) and each.kind is not st.LoopKind.SERIAL:
            inner = _unrolled(each.body, edges_too)
            lets = [let.var for let in st.walk_statements(inner) if isinstance(let, st.Let)]
            for step in range(int(each.extent)):
                fresh = {var: build.local(var.name, var.dtype) for var in lets}
                copy = st.map_expressions(
                    inner, build.substitution(dict[Node, Node]([(each.var, ix.const(step)), *fresh.items()]))
                )
                result += _rebound(copy, fresh) if fresh else copy
        else:
            result.append(st.map_bodies(each, lambda inner: _unrolled(inner, edges_too)))
    return tuple(result)


def _is_large_tile(body: st.Body) -> bool:
    stores = sum(isinstance(each, st.Store | st.Atomic) for each in st.walk_statements(body))
    copies = _statements_after_unrolling(body) // max(stores, 1)
    return all(map(unrolls_whole, body)) and copies * sum(1 for _ in walk(st.expressions(body))) > _LARGEST_EDGE_TILE


def _rebound(body: st.Body, fresh: dict[Local, Local]) -> st.Body:
    return tuple(
        st.Let(fresh[each.var], each.value)
        if isinstance(each, st.Let)
        else st.map_bodies(each, lambda b: _rebound(b, fresh))
        for each in body
    )
