"""Unrolls loops. Equal expressions are one node, so the copies share their loads and arithmetic at once."""

from __future__ import annotations

from pumice.runtime.errors import ScheduleError

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.node import Node, walk
from .interior import is_tile

MOST_UNROLLED_STATEMENTS = 1 << 16
# The edge copy of a larger tile than this many nodes is left for the driver to unroll: it runs rarely.
_LARGEST_EDGE_TILE = 400


def unroll(kernel: st.KernelIR) -> st.Body:
    if (count := _statements_after_unrolling(kernel.body)) > MOST_UNROLLED_STATEMENTS:
        raise ScheduleError(
            f"{kernel.name} would unroll to {count} statements, and the limit is {MOST_UNROLLED_STATEMENTS}; "
            "split its loops, and unroll or vectorize only the inner parts"
        )
    return _unrolled(kernel.body)


def _statements_after_unrolling(body: st.Body) -> int:
    count = 0
    for each in body:
        if isinstance(each, st.For):
            count += _statements_after_unrolling(each.body) * (
                1 if each.kind is st.LoopKind.SERIAL else each.extent.value
            )
        else:
            count += _statements_after_unrolling(each.body) if isinstance(each, st.If) else 1
    return count


def _unrolled(body: st.Body) -> st.Body:
    result: list[st.Statement] = []
    for each in body:
        if isinstance(each, st.If) and each.otherwise and _is_large_tile(each.otherwise):
            result.append(st.If(each.condition, _unrolled(each.body), each.otherwise))
        elif isinstance(each, st.For) and each.kind is not st.LoopKind.SERIAL:
            inner = _unrolled(each.body)
            lets = [let.var for let in st.walk_statements(inner) if isinstance(let, st.Let)]
            for step in range(each.extent.value):
                fresh = {var: build.local(var.value.name, var.dtype) for var in lets}
                copy = st.map_expressions(inner, build.substitution({each.var: ix.const(step), **fresh}))
                result += _rebound(copy, fresh) if fresh else copy
        else:
            result.append(st.map_bodies(each, _unrolled))
    return tuple(result)


def _is_large_tile(body: st.Body) -> bool:
    stores = sum(isinstance(each, st.Store | st.Atomic) for each in st.walk_statements(body))
    copies = _statements_after_unrolling(body) // max(stores, 1)
    return all(map(is_tile, body)) and copies * sum(1 for _ in walk(st.expressions(body))) > _LARGEST_EDGE_TILE


def _rebound(body: st.Body, fresh: dict[Node, Node]) -> st.Body:
    return tuple(
        st.Let(fresh[each.var], each.value)
        if isinstance(each, st.Let)
        else st.map_bodies(each, lambda b: _rebound(b, fresh))
        for each in body
    )
