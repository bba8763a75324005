"""Shared memory reuse: buffers whose lifetimes don't overlap become one, as variables share a register.

    a = ...; barrier; b = f(a); barrier; c = g(b)    becomes    a = ...; barrier; b = f(a); barrier; a = g(b)

A lifetime is counted in the stretches between barriers, so a barrier always lies between the last read of the old
contents and the first write of the new. Only buffers of one type are merged, which needs no feature of the device.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Load, Space
from ...ir.node import Node


def reuse_shared_memory(body: st.Body, fresh_in: Mapping[Buffer, Set[Node]]) -> st.Body:
    """`fresh_in` has, for some buffers, the variables of the loops in which no iteration reads what another wrote."""
    by_fragments = {each.buffer for each in st.walk_statements(body) if isinstance(each, st.FragmentMove)}
    shared = [each for each in st.buffers_used(body) if each.space is Space.SHARED and not each.phase]
    return _merged(body, {each: fresh_in.get(each, frozenset()) for each in shared if each not in by_fragments})


def _merged(body: st.Body, candidates: dict[Buffer, Set[Node]]) -> st.Body:
    """Merges within each loop first. Seen from outside, a buffer then lives throughout any loop that uses it."""
    statements = list(body)
    for position, each in enumerate(body):
        if isinstance(each, st.For) and _ends_with_barrier(each.body):
            inner = {buffer: loops for buffer, loops in candidates.items() if each.var in loops}
            statements[position] = replace(each, body=_merged(each.body, inner))
            candidates |= inner
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    stretch = 0
    for each in statements:
        stretch += _is_workgroup_barrier(each)
        for buffer in (buffer for buffer in st.buffers_used((each,)) if buffer in candidates):
            lifetimes[buffer] = lifetimes.get(buffer, (stretch,))[0], stretch
    renamed: dict[Buffer, Buffer] = {}
    for tenants in _linear_scan(lifetimes):
        if len(tenants) > 1:
            name, size = "/".join(each.name for each in tenants), max(int(each.size) for each in tenants)
            merged = replace(tenants[0], name=name, size=ix.const(size))
            renamed |= dict.fromkeys(tenants, merged)
            candidates[merged] = frozenset.intersection(*[frozenset(candidates[each]) for each in tenants])
    return _renamed(tuple(statements), renamed) if renamed else tuple(statements)


def _linear_scan(lifetimes: Mapping[Buffer, tuple[int, int]]) -> list[list[Buffer]]:
    """Groups buffers, which come in order of first use. Each joins the free group that is nearest to it in size."""
    groups: list[list[Buffer]] = []
    for buffer, (start, _) in lifetimes.items():
        free = [each for each in groups if each[0].dtype is buffer.dtype and lifetimes[each[-1]][1] < start]
        if free:
            min(free, key=lambda group: abs(max(int(each.size) for each in group) - int(buffer.size))).append(buffer)
        else:
            groups.append([buffer])
    return groups


def _is_workgroup_barrier(statement: st.Statement) -> bool:
    return isinstance(statement, st.Barrier) and not statement.subgroup


def _ends_with_barrier(body: st.Body) -> bool:
    return any(map(_is_workgroup_barrier, body[-1:]))


def _renamed(body: st.Body, new: Mapping[Buffer, Buffer]) -> st.Body:
    def load(node: Node, args: tuple[Node, ...]) -> Node | None:
        return build.load(new[node.buffer], args[0], args[1]) if isinstance(node, Load) and node.buffer in new else None

    return st.map_writes(
        st.map_expressions(body, build.Rewriter(load, frozenset(new))),
        lambda write: replace(write, buffer=new.get(write.buffer, write.buffer)),
    )
