"""A fragment's layout is the driver's own, so results leave through a window in shared memory, a strip at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from math import gcd

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.statements import Barrier, Body, Buffer, For, FragmentMove, If, Space
from .products import MatrixProduct
from .teams import Team, digits, linearised
from .tile_layout import counter, unrolled
from .tile_operands import over_team

_PADDING = 8  # a fragment's rows then start in different banks


def through_window(
    product: MatrixProduct,
    team: Team,
    room: int,
    phase: str | None,
    vector: int,
    finish: Callable[[Node, Node, Node, Node], Body],
) -> Body:
    """Runs finish(row, column, total, guard) over the tile, on `vector` neighbours at once, within `room` bytes."""
    layout, unit, dtype = product.shape.layout, product.unit, product.totals.dtype
    down, across = layout.rows.parts, layout.columns.parts

    def window_size(strip: tuple[int, int]) -> int:
        return layout.depths * down * strip[0] * unit.rows * (across * strip[1] * unit.columns + _PADDING)

    strips = [(1, n) for n in range(1, product.wide + 1) if product.wide % n == 0]  # in fragments
    strips += [(n, product.wide) for n in range(2, product.high + 1) if product.high % n == 0]
    high, wide = strip = max([(1, 1), *[each for each in strips if window_size(each) * dtype.itemsize <= room]])
    height, width = high * unit.rows, wide * unit.columns
    turns, stride = (product.high // high, product.wide // wide), across * width + _PADDING
    window = Buffer(f"{product.totals.name}.window", dtype, Space.SHARED, ix.const(window_size(strip)), phase=phase)
    turn, i, j = counter("strip", turns[0] * turns[1]), counter("i", high, 1), counter("j", wide, 2)
    share, my_row, my_column, *_ = layout.place(team.member)
    top = linearised((share, my_row, i, ix.ZERO), (1, down, high, unit.rows))
    corner = ix.add(ix.mul(top, stride), linearised((my_column, j, ix.ZERO), (1, wide, unit.columns)))

    def show(number: int) -> Body:
        turn_row, turn_column = map(ix.const, divmod(number, turns[1]))
        slot = linearised((turn_row, i, turn_column, j), (1, high, turns[1], wide))
        move = FragmentMove(product.fragments, slot, window, corner, ix.const(stride), store=True)
        # Subgroups beyond the grid have only repeated its work.
        wanted = build.all_of((build.binary(Op.EQ, turn, ix.const(number)), ix.less(team.member, layout.threads)))
        moves = unrolled(i, unrolled(j, (move,)))
        return moves if wanted is ix.TRUE else (If(wanted, moves),)

    def leave(line: Node, position: Node, guard: Node) -> Body:
        (part_row, row), (part_column, column) = digits(line, (down, height)), digits(position, (across, width))
        turn_row, turn_column = digits(turn, turns)
        at = ix.add(ix.mul(line, stride), position)
        shares = [build.load(window, ix.add(at, n * down * height * stride)) for n in range(layout.depths)]
        return finish(
            linearised((part_row, turn_row, row), (1, turns[0], height)),
            linearised((part_column, turn_column, column), (1, turns[1], width)),
            reduce(partial(build.binary, Op.ADD), shares),
            guard,
        )

    shown = [each for number in range(turns[0] * turns[1]) for each in show(number)]
    body = (*shown, Barrier(), *over_team(team, down * height, across * width, gcd(vector, width), leave))
    return body if turn is ix.ZERO else (For(turn, ix.const(turn.hi + 1), (*body, Barrier())),)
