"""Software pipelining: a slab is fetched into registers while the one before it is used."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Body, Buffer, For, If, LoopKind, Space, Statement, Store, map_expressions
from ..plan.model import Placement
from .teams import linearised


def prefetch_buffers(placement: Placement) -> int:
    """The buffers that `pipeline` gives a stage, or 0. A tile's are for its operands, not for itself."""
    directive = placement.said.get("pipeline")
    return int(directive.args[0]) if directive and not placement.nests[-1].tile else 0


def split_fill(fill: Body, targets: Container[Buffer], loops: tuple[For, ...] = ()) -> tuple[Body, Body]:
    """Code that fills `targets`, as a fetch into registers and a stash from those. Its loops have constant extents."""
    fetch: list[Statement] = []
    stash: list[Statement] = []
    for statement in fill:
        if isinstance(statement, For):
            inner_fetch, inner_stash = split_fill(statement.body, targets, (*loops, statement))
            kind = LoopKind.UNROLLED if inner_stash and statement.kind is LoopKind.SERIAL else statement.kind
            fetch.append(replace(statement, body=inner_fetch, kind=kind))
            stash += [replace(statement, body=inner_stash, kind=kind)] * bool(inner_stash)
        elif isinstance(statement, Store) and statement.buffer in targets:
            extents = [loop.extent for loop in loops]
            name, dtype = f"{statement.buffer.name}.next", statement.buffer.dtype
            held = Buffer(name, dtype, Space.REGISTER, ix.product(extents), packed=True)
            slot = linearised([loop.var for loop in loops], extents)
            fetch.append(Store(held, slot, statement.values))
            stash.append(replace(statement, values=(build.load(held, slot),)))
        else:
            fetch.append(statement)
    return tuple(fetch), tuple(stash)


def fetch_for(step: Node, fetch: Body, var: Node, extent: Node) -> Body:
    """`fetch`, for this step of the loop over `var`, if there is such a step."""
    moved = map_expressions(fetch, build.substitution({} if var is ix.ZERO else {var: step}))
    exists = ix.less(step, extent)
    return moved if exists is ix.TRUE else () if exists is ix.FALSE else (If(exists, moved),)
