"""Small builders of loops and assignments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer
from ...ir.expressions import Local
from ...ir.node import Node
from ...ir.reducers import Values
from ...ir.statements import Body, For, Let, LoopKind, Store, map_expressions
from ..describe.description import KernelLoop
from ..describe.layouts import element_index
from ..describe.thread_groups import ThreadGroup
from ..describe.tile_layout import TileLayout
from ..plan.loops import Role

INNERMOST = 64  # a depth that orders the variables of a tile's loops after all others
_KINDS = {Role.SERIAL: LoopKind.SERIAL, Role.UNROLLED: LoopKind.UNROLLED, Role.VECTORIZED: LoopKind.VECTORIZED}


def loop_around(loop: KernelLoop, body: Body) -> Body:
    """A block or thread loop needs no statement, as the hardware gives its variable."""
    is_trimmed = loop.role is Role.SERIAL and isinstance(loop.var, Local)  # Even one iteration must bind the variable.
    if not loop.repeats and not is_trimmed:
        return body
    assert isinstance(loop.var, Local)
    return (For(loop.var, loop.extent, body, _KINDS[loop.role]),)


def loops_around(loops: Sequence[KernelLoop], body: Body) -> Body:
    for loop in reversed(loops):
        body = loop_around(loop, body)
    return body


def counter(name: str, extent: int, inner: int = 0) -> Node:
    """A variable for `unrolled`, or zero if the loop would run once."""
    return ix.variable(name, extent, INNERMOST + inner) if extent > 1 else ix.ZERO


def unrolled(var: Node, body: Body, kind: LoopKind = LoopKind.UNROLLED) -> Body:
    return (For(var, ix.const(var.hi + 1), body, kind),) if isinstance(var, Local) else body


def assignment(buffers: Sequence[Buffer], index: Node, values: Values, guard: Node = ix.TRUE) -> Body:
    """Stores a tuple, all of whose values are evaluated before any is stored."""
    parts = [index, guard, *values]
    changing = [n for n, part in enumerate(parts) if len(buffers) > 1 and not part.free.isdisjoint(buffers)]
    lets = [Let(build.local("next", parts[n].dtype), parts[n]) for n in changing]
    for n, let in zip(changing, lets):
        parts[n] = let.var
    places = [(buffer, element_index(buffers, component, parts[0])) for component, buffer in enumerate(buffers)]
    return (*lets, *[Store(*place, (value,), parts[1]) for place, value in zip(places, parts[2:])])


def for_each_held(
    layout: TileLayout, rank: Node, rows: int, columns: int, body: Callable[[Node, Node, Node], Body]
) -> Body:
    """Runs body(row, column, slot) for each element of a tile that this thread holds. Slots count along its rows."""
    place, counters, positions = layout.position_of(rank), [], []
    for axis, extent, part, lane in zip((layout.rows, layout.columns), (rows, columns), place[1:3], place[3:]):
        repeats = axis.held(extent) // axis.vector
        repeat, element = counter("repeat", repeats, 1), counter("element", axis.vector, 2)
        positions.append(ix.linearised((part, repeat, lane, element), (1, repeats, axis.lanes, axis.vector)))
        counters += [repeat, element]
    inner = body(positions[0], positions[1], ix.linearised(counters, [var.hi + 1 for var in counters]))
    inner = unrolled(counters[3], inner, LoopKind.VECTORIZED)
    return unrolled(counters[0], unrolled(counters[1], unrolled(counters[2], inner)))


def cooperatively(
    group: ThreadGroup, lines: int, length: int, widest: int, body: Callable[[Node, Node, Node], Body],
    swizzle: bool = False, is_packed: bool = False,
) -> Body:  # fmt: skip
    """Runs body(line, position, guard) over a rectangle, with a vector of neighbouring positions for each thread.

    Each vector is a loop of its own, so a guard that holds or fails for a whole one needs no second copy of the code.
    If the data `is_packed`, a thread takes neighbouring vectors, which share their scales and have adjacent words.
    """
    lanes = gcd(length, widest)
    while lanes > 2 and lines * length < lanes * group.size:
        lanes //= 2
    per_line = length // lanes
    round_, lane = counter("round", -(-lines * per_line // group.size), 1), counter("lane", lanes, 2)
    in_a_row = gcd(round_.hi + 1, per_line) if is_packed else 1
    later, neighbour = ix.floordiv(round_, in_a_row), ix.mod(round_, in_a_row)
    number = ix.linearised((later, group.rank, neighbour), (1, group.size, in_a_row))
    line, position = ix.mod(ix.floordiv(number, per_line), lines), ix.add(ix.mul(ix.mod(number, per_line), lanes), lane)
    if swizzle and per_line == 4 and lines % 8 == 0:
        # Eight threads write two or more padded lines at once. Lines four apart share no bank of shared memory.
        eight, pair, odd, near = ix.digits(line, (1, 4 // in_a_row, 2, in_a_row))
        line = ix.linearised((eight, odd, pair, near), (1, 2, 4 // in_a_row, in_a_row))
    vector = unrolled(lane, body(line, position, ix.less(number, lines * per_line)), LoopKind.VECTORIZED)
    rounds = [build.substitution({round_: ix.const(n)}) for n in range(round_.hi + 1)]
    return tuple(statement for at in rounds for statement in map_expressions(vector, at))
