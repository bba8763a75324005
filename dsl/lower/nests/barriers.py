"""Barriers between the stages of a kernel. Tails are guards, never branches, so every thread reaches every barrier."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ...ir.statements import (
    Barrier,
    Body,
    Buffer,
    Space,
    Statement,
    read_buffers,
    walk_statements,
    written_buffer,
)


def barrier_for(buffers: Iterable[Buffer]) -> Barrier:
    return Barrier(any(buffer.space is Space.GLOBAL for buffer in buffers))


def joined(parts: Iterable[Iterable[Statement]]) -> Body:
    """One part after another, with neighbouring barriers made one."""
    body: list[Statement] = []
    for statement in (statement for part in parts for statement in part):
        if isinstance(statement, Barrier) and body and isinstance(last := body[-1], Barrier):
            body[-1] = Barrier(last.global_memory or statement.global_memory)
        else:
            body.append(statement)
    return tuple(body)


def in_sequence(parts: Iterable[Body], communal: Container[Buffer]) -> Body:
    """`parts`, with a barrier before each that depends, through `communal` memory, on one since the last barrier."""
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
