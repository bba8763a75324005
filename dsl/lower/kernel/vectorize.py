"""Vectorization of loads and stores: merges accesses to neighbouring elements into aligned ones of up to 16 bytes.

    out[4*x] = a[4*x] + 1; ...; out[4*x + 3] = a[4*x + 3] + 1    becomes    v = a[4*x :+4]
                                                                            out[4*x :+4] = v.0 + 1, ..., v.3 + 1

A GPU thread does scalar arithmetic anyway, so only the accesses need to be merged. Neighbouring taps of a stencil share
vector loads too. Every buffer is rounded up to whole chunks of 16 bytes, so an aligned vector is in bounds whenever any
of its elements is.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Load, Space
from ...ir.node import Node, walk
from .context import KernelContext


def vectorize_accesses(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    return kernel.with_body(_merged(kernel.body))


def _merged(body: st.Body) -> st.Body:
    result: list[st.Statement] = []
    for is_straight, group in groupby(body, lambda each: isinstance(each, st.Store | st.Atomic | st.Let)):
        if is_straight:
            result += [each for run in _runs(group) for each in _merge_stores(_merge_loads(run))]
        else:
            result += [st.map_bodies(each, _merged) for each in group]
    return tuple(result)


def _runs(statements: Iterable[st.Statement]) -> Iterator[st.Body]:
    """Cuts straight-line code wherever a `packed` register buffer goes from being written to being read, or back."""
    run: list[st.Statement] = []
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for each in statements:
        reads = {buffer for buffer in st.read_buffers(each) if buffer.packed}
        target = st.written_buffer(each)
        if target in read or reads & written:
            yield tuple(run)
            run, read, written = [], set(), set()
        run.append(each)
        read |= reads
        written.update([target] if target and target.packed else ())
    yield tuple(run)


def _has_vectors(buffer: Buffer) -> bool:
    return buffer.space is not Space.REGISTER or (buffer.packed and buffer.dtype.kind != "bool")


def _widest(buffer: Buffer, base: Node) -> int:
    chunk, known = CHUNK_BYTES // buffer.dtype.itemsize, ix.alignment(base)
    return min(chunk, known & -known) if known else chunk


def _merge_loads(run: st.Body) -> st.Body:
    written = set(map(st.written_buffer, run))
    chunks: dict[tuple[object, ...], list[tuple[int, Load]]] = {}
    for node in walk(st.expressions(run), lambda node: node.is_opaque):
        if isinstance(node, Load) and _has_vectors(buffer := node.buffer) and buffer not in written:
            base, offset = ix.split_constant(node.index)
            chunks.setdefault((buffer, base, node.guard, offset // _widest(buffer, base)), []).append((offset, node))
    places: dict[Load, tuple[int, int]] = {}
    for members in chunks.values():
        if len(members) > 1:
            offsets = [offset for offset, _ in members]
            # This is the narrowest aligned vector that holds them all.
            lanes = 1 << (min(offsets) ^ max(offsets)).bit_length()
            places |= {node: (offset % lanes, lanes) for offset, node in members}
    if not places:
        return run

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Load) or node not in places:
            return None
        lane, lanes = places[node]
        return build.lane(build.load(node.buffer, ix.sub(args[0], lane), args[1], lanes), lane)

    return st.map_expressions(run, build.Rewriter(rule, frozenset(node.buffer for node in places)))


def _merge_stores(run: st.Body) -> list[st.Statement]:
    read = set().union(*map(st.read_buffers, run))
    changing = read & set(map(st.written_buffer, run))
    by_buffer: dict[Buffer, list[st.Store]] = {}
    for each in run:
        if isinstance(each, st.Store) and _has_vectors(each.buffer) and each.buffer not in read:
            by_buffer.setdefault(each.buffer, []).append(each)
    vector_of = {store: vector for stores in by_buffer.values() for vector in _vectors(stores) for store in vector}

    result: list[st.Statement] = []
    values: dict[st.Store, Node] = {}
    for each in run:
        if not isinstance(each, st.Store) or each not in vector_of:
            result.append(each)
            continue
        values[each], vector = each.values[0], vector_of[each]
        if not changing.isdisjoint(values[each].free):  # The merged store comes later, so save the value now.
            let = st.Let(build.local("lane", each.buffer.dtype), values[each])
            result.append(let)
            values[each] = let.var
        if each is vector[-1]:
            result.append(st.Store(each.buffer, vector[0].index, tuple(values[store] for store in vector), each.guard))
    return result


def _vectors(stores: list[st.Store]) -> Iterator[list[st.Store]]:
    """Runs of successive stores that fill an aligned vector under one guard."""
    places = [ix.split_constant(store.index) for store in stores]
    position = 0
    while position < len(stores):
        first, (base, offset) = stores[position], places[position]
        lanes = 1 if base.is_opaque or first.guard.is_opaque else _widest(first.buffer, base)
        while lanes > 1 and (
            offset % lanes
            or places[position : position + lanes] != [(base, offset + lane) for lane in range(lanes)]
            or any(store.guard is not first.guard for store in stores[position : position + lanes])
        ):
            lanes //= 2
        if lanes > 1:
            yield stores[position : position + lanes]
        position += lanes
