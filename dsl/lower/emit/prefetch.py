"""Software pipelining: the next tile of data is loaded into registers while the current one is used.

    for k:                               fetch(0)
        shared = a[k]                    for k:
        barrier                  ->          shared = registers; barrier
        use(shared)                          fetch(k + 1): registers = a[k + 1]
        barrier                              use(shared); barrier

The loads are then in flight during `use`, which hides their latency.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Load, Space
from ...ir.node import Node, walk
from ...ir.statements import Body, For, If, LoopKind, Statement, Store, map_expressions, walk_statements

# More values than this can't stay in registers, so unrolling the loops that index them would only bloat the kernel.
_MOST_REGISTERS = 128


def split_fill(fill: Body, targets: Container[Buffer], loops: tuple[For, ...] = ()) -> tuple[Body, Body]:
    """Splits code that fills `targets` into a fetch into registers, and a commit from those to the targets.

    Its loops must have constant extents, since each iteration gets a register of its own.
    """
    fetch: list[Statement] = []
    commit: list[Statement] = []
    for statement in fill:
        if isinstance(statement, For) and (words := _packed_words(statement, targets)):
            held = {word: _held(word.buffer, loops) for word in words}
            fetch += [Store(*held[word], (word,)) for word in words]
            commit += map_expressions((statement,), build.substitution({w: build.load(*held[w]) for w in words}))
        elif isinstance(statement, For):
            inner_fetch, inner_commit = split_fill(statement.body, targets, (*loops, statement))
            registers = [
                each.buffer for each in walk_statements(inner_fetch) if isinstance(each, Store) and each.buffer.packed
            ]
            unrolls = inner_commit and all(int(each.size) <= _MOST_REGISTERS for each in registers)
            kind = LoopKind.UNROLLED if unrolls and statement.kind is LoopKind.SERIAL else statement.kind
            fetch.append(replace(statement, body=inner_fetch, kind=kind))
            if inner_commit:
                commit.append(replace(statement, body=inner_commit, kind=kind))
        elif isinstance(statement, Store) and statement.buffer in targets:
            place = _held(statement.buffer, loops)
            fetch.append(Store(*place, statement.values))
            commit.append(replace(statement, values=(build.load(*place),)))
        else:
            fetch.append(statement)
    return tuple(fetch), tuple(commit)


def _held(like: Buffer, loops: tuple[For, ...]) -> tuple[Buffer, Node]:
    """New registers with a slot for each iteration of `loops`, and the current one's slot."""
    extents = [loop.extent for loop in loops]
    registers = Buffer(f"{like.name}.next", like.dtype, Space.REGISTER, ix.product(extents), packed=True)
    return registers, ix.linearised([loop.var for loop in loops], extents)


def _packed_words(vector: For, targets: Container[Buffer]) -> list[Load]:
    """The loads of a vector that is unpacked from a few words. Those are fetched, and unpacked only at the commit.

    Unpacking them at once would make the thread wait for them, and would take more registers.
    """
    (store, *others) = vector.body
    if others or vector.kind is not LoopKind.VECTORIZED or not isinstance(store, Store) or store.buffer not in targets:
        return []
    loads = [node for node in walk(store.values) if isinstance(node, Load)]
    is_packed = all(each.buffer.is_on_device and vector.var not in each.free for each in loads)
    return loads if is_packed and any(each.dtype.is_integer for each in loads) else []


def fetch_for(step: Node, fetch: Body, var: Node, extent: Node) -> Body:
    """`fetch`, for this step of the loop over `var`, if there is such a step."""
    moved = map_expressions(fetch, build.substitution({} if var is ix.ZERO else {var: step}))
    exists = ix.less(step, extent)
    return moved if exists is ix.TRUE else () if exists is ix.FALSE else (If(exists, moved),)
