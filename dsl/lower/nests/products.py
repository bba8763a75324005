"""The two ways to multiply staged operands: on matrix units, or with a small tile in each thread's registers.

Each gives the code that clears the accumulators, the code that adds one slab's product, and the code that finishes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

from pumice.runtime.target import MatrixShape

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.statements import (
    Barrier,
    Body,
    Buffer,
    For,
    Fragment,
    FragmentFill,
    FragmentMove,
    FragmentMultiply,
    If,
    LoopKind,
    Space,
    Statement,
    Store,
)
from ..analysis.fields import Field
from .teams import Team, digits, linearised

DEPTH = 64  # orders the loops made here inside all others


@dataclass(frozen=True)
class Operand:
    """A slab of `side` rows or columns in shared memory."""

    buffer: Buffer
    base: Node
    stride: int
    depth_is_contiguous: bool
    side: int

    def position(self, along: Node, depth: Node) -> Node:
        line, offset = (along, depth) if self.depth_is_contiguous else (depth, along)
        return ix.add(self.base, ix.mul(line, self.stride), offset)


@dataclass(frozen=True)
class Product:
    a: Operand
    b: Operand
    depth: int
    grid: tuple[int, int]
    team: Team
    field: Field
    finish: Callable[[Node, Node, Node, Node], Body]  # (row, column, total, guard)


def _counter(name: str, extent: int, inner: int = 0) -> Node:
    return ix.variable(name, extent, DEPTH + inner)


def _unrolled(var: Node, *body: Statement, kind: LoopKind = LoopKind.UNROLLED) -> For:
    return For(var, ix.const(var.hi + 1), body, kind)


def over_team(team: Team, lines: int, length: int, widest: int, body: Callable[[Node, Node, Node], Body]) -> Body:
    """Runs body(line, position, guard) over a rectangle, with a vector of neighbouring positions for each thread."""
    lanes = gcd(length, widest)
    while lanes > 2 and lines * length < lanes * team.size:
        lanes //= 2
    per_line = length // lanes
    rounds = -(-lines * per_line // team.size)
    turn, lane = ix.variable("round", rounds, DEPTH + 1), ix.variable("lane", lanes, DEPTH + 2)
    number = ix.add(ix.mul(turn, team.size), team.member)
    line, position = ix.mod(ix.floordiv(number, per_line), lines), ix.add(ix.mul(ix.mod(number, per_line), lanes), lane)
    vector = For(lane, ix.const(lanes), body(line, position, ix.less(number, lines * per_line)), LoopKind.VECTORIZED)
    return (For(turn, ix.const(rounds), (vector,), LoopKind.UNROLLED),)


def matrix_product(product: Product, unit: MatrixShape, lanes: int, room: int, vector: int) -> tuple[Body, Body, Body]:
    a, b, (down, across), name = product.a, product.b, product.grid, product.field.name
    rows, columns = a.side // down, b.side // across  # of one subgroup
    high, wide = rows // unit.rows, columns // unit.columns  # in fragments
    my_row, my_column = digits(ix.mod(ix.floordiv(product.team.member, lanes), down * across), (down, across))
    i, j, k = _counter("i", high, 2), _counter("j", wide, 1), _counter("k", product.depth // unit.depth)

    def fragments(count: int, operand: Operand | None, shape: Fragment) -> Buffer:
        dtype = operand.buffer.dtype if operand else unit.accumulator
        return Buffer(f"{name}.{shape.use}", dtype, Space.FRAGMENT, ix.const(count), fragment=shape)

    totals = fragments(high * wide, None, Fragment(unit.rows, unit.columns, "accumulator"))
    lefts = fragments(high, a, Fragment(unit.rows, unit.depth, "a"))
    rights = fragments(1, b, Fragment(unit.depth, unit.columns, "b"))
    slot, at_depth = linearised((i, j), (high, wide)), ix.mul(k, unit.depth)
    left = a.position(linearised((my_row, i, ix.ZERO), (1, high, unit.rows)), at_depth)
    right = b.position(linearised((my_column, j, ix.ZERO), (1, wide, unit.columns)), at_depth)
    multiply = _unrolled(
        k,
        _unrolled(i, FragmentMove(lefts, i, a.buffer, left, ix.const(a.stride), not a.depth_is_contiguous)),
        _unrolled(
            j,
            FragmentMove(rights, ix.ZERO, b.buffer, right, ix.const(b.stride), b.depth_is_contiguous),
            _unrolled(i, FragmentMultiply(totals, lefts, rights, (slot, i, ix.ZERO))),
        ),
    )
    start = _unrolled(i, _unrolled(j, FragmentFill(totals, slot, build.const(unit.accumulator, 0))))

    # A fragment's layout is the driver's secret, so results leave through a window in shared memory, a strip at a time.
    def window_size(strip: int) -> int:
        return down * unit.rows * (across * strip * unit.columns + 4)

    fitting = [n for n in range(1, wide + 1) if wide % n == 0 and window_size(n) * unit.accumulator.itemsize <= room]
    strip = max([1, *[n for n in fitting if n * unit.columns <= 64]])
    width, strips = strip * unit.columns, wide // strip
    stride = across * width + 4
    window = Buffer(f"{name}.window", unit.accumulator, Space.SHARED, ix.const(window_size(strip)))
    turn, part = _counter("strip", high * strips), _counter("part", strip, 1)
    corner = ix.linear(((my_row, unit.rows * stride), (my_column, width), (part, unit.columns)))
    shown = [
        If(
            build.binary(Op.EQ, turn, ix.const(n)),
            (
                _unrolled(
                    part, FragmentMove(totals, ix.add(part, n * strip), window, corner, ix.const(stride), store=True)
                ),
            ),
        )
        for n in range(high * strips)
    ]

    def finish(line: Node, position: Node, guard: Node) -> Body:
        (which_row, row), (which_column, column) = digits(line, (down, unit.rows)), digits(position, (across, width))
        row = linearised((which_row, ix.floordiv(turn, strips), row), (1, high, unit.rows))
        column = linearised((which_column, ix.mod(turn, strips), column), (1, strips, width))
        return product.finish(row, column, build.load(window, ix.add(ix.mul(line, stride), position)), guard)

    epilogue = over_team(product.team, down * unit.rows, across * width, gcd(vector, width), finish)
    end = For(turn, ix.const(high * strips), (*shown, Barrier(), *epilogue, Barrier()))
    return (start,), (multiply,), (end,)


def scalar_product(product: Product) -> tuple[Body, Body, Body]:
    """Each thread takes groups of four neighbouring rows and columns, spaced so that a subgroup's reads are dense."""
    a, b, (down, across), dtype = product.a, product.b, product.grid, product.field.dtypes[0]
    member = ix.mod(product.team.member, down * across)
    # 32 consecutive threads make a patch of 4 × 8, which reads fewer distinct words than a line of them would.
    patch = (gcd(down, 4), gcd(across, 8))
    patch_row, patch_column, row, column = digits(member, (down // patch[0], across // patch[1], *patch))
    places = linearised((patch_row, row), (1, patch[0])), linearised((patch_column, column), (1, patch[1]))

    loops, positions = [], []
    for operand, threads, place in zip((a, b), product.grid, places):
        lanes = gcd(operand.side // threads, 4)
        group, lane = _counter("group", operand.side // threads // lanes, 1), _counter("lane", lanes, 2)
        loops += [group, lane]
        positions.append(linearised((group, place, lane), (1, threads, lanes)))

    def each(*body: Statement) -> For:
        return _unrolled(
            loops[0], _unrolled(loops[1], _unrolled(loops[2], _unrolled(loops[3], *body, kind=LoopKind.VECTORIZED)))
        )

    extents = [var.hi + 1 for var in loops]
    totals = Buffer(f"{product.field.name}.sum", dtype, Space.REGISTER, ix.product(extents))
    slot, k = linearised(loops, extents), _counter("k", product.depth)
    factors = [build.cast(dtype, build.load(x.buffer, x.position(at, k))) for x, at in zip((a, b), positions)]
    total = build.load(totals, slot)
    step = Store(totals, slot, (build.binary(Op.ADD, total, build.binary(Op.MUL, *factors)),))
    end = product.finish(positions[0], positions[1], total, ix.less(product.team.member, down * across))
    return (each(Store(totals, slot, (build.const(dtype, 0),))),), (_unrolled(k, each(step)),), (each(*end),)
