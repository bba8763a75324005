"""Barrier insertion: puts a barrier between two stages of a kernel wherever one could race with the other.

shared[t] = a[t]; out[t] = shared[t + 1]    becomes    shared[t] = a[t]; barrier; out[t] = shared[t + 1]
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from ...ir.buffers import Buffer, Space
from ...ir.statements import Barrier, Body, Statement, read_buffers, walk_statements, written_buffer


def barrier_for(buffers: Iterable[Buffer]) -> Barrier:
    return Barrier(any(buffer.space is Space.GLOBAL for buffer in buffers))


def joined(parts: Iterable[Iterable[Statement]]) -> Body:
    """One part after another, with neighbouring barriers made one."""
    body: list[Statement] = []
    for statement in (statement for part in parts for statement in part):
        if isinstance(statement, Barrier) and body and isinstance(last := body[-1], Barrier):
            holds_loads = last.holds_loads or statement.holds_loads
            body[-1] = Barrier(last.global_memory or statement.global_memory, holds_loads=holds_loads)
        else:
            body.append(statement)
    return tuple(body)


def in_sequence(parts: Iterable[Body], communal: Container[Buffer]) -> Body:
    """The parts in order, with a barrier before each one that conflicts with a part since the last barrier.

    A `communal` buffer is one through which threads pass values to each other. Two parts conflict if one writes such a
    buffer, and the other reads or writes it.
    """
    pieces: list[Body] = []
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for part in parts:
        statements = list(walk_statements(part))
        reads = {buffer for each in statements for buffer in read_buffers(each) if buffer in communal}
        writes = {buffer for each in statements if (buffer := written_buffer(each)) and buffer in communal}
        if written & (reads | writes) or read & writes:
            pieces.append((barrier_for(written | read),))
            read, written = set(), set()
        pieces.append(part)
        read |= reads
        written |= writes
    return joined(pieces)
