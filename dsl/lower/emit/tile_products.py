"""The two ways to multiply one K-tile: with a small tile in each thread's registers, or on matrix units."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pumice.runtime.dtypes import DType

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Fragment, Space
from ...ir.node import Node, Op
from ...ir.statements import Body, FragmentFill, FragmentMove, FragmentMultiply, Statement, Store
from ..describe.tile_shapes import TileShape
from .loops import counter, for_each_held, unrolled


@dataclass(frozen=True)
class TileOperand:
    """One K-tile of an operand in shared memory, or each thread's own part of one in registers.

    Its outer axis is the product's rows for the left operand, and its columns for the right one.
    """

    buffer: Buffer
    base: Node
    outer_stride: int
    depth_stride: int

    def position(self, outer: Node, depth: Node) -> Node:
        return ix.add(self.base, ix.mul(outer, self.outer_stride), ix.mul(depth, self.depth_stride))

    @property
    def line_stride(self) -> Node:
        return ix.const(max(self.outer_stride, self.depth_stride))


class ScalarProduct:
    """`totals` is what this thread holds of the result, and `accumulator` is what the products are added to."""

    def __init__(self, shape: TileShape, rank: Node, name: str, dtype: DType) -> None:
        self.shape, self.rank = shape, rank
        self._held_rows = shape.layout.rows.held(shape.rows)
        self._held_columns = shape.layout.columns.held(shape.columns)
        self.totals = Buffer(f"{name}.sum", dtype, Space.REGISTER, ix.const(self._held_rows * self._held_columns))
        self.accumulator = self.totals

    def for_each_total(self, body: Callable[[Node, Node, Node], Body]) -> Body:
        """Runs body(row, column, slot) for each of this thread's totals."""
        return for_each_held(self.shape.layout, self.rank, self.shape.rows, self.shape.columns, body)

    def start_at_zero(self) -> Body:
        zero = build.const(self.totals.dtype, 0)
        return self.for_each_total(lambda row, column, slot: (Store(self.totals, slot, (zero,)),))

    def start_at_totals(self) -> Body:
        return ()

    def multiply(self, a: TileOperand, b: TileOperand) -> tuple[Body, Body]:
        """The code that adds one K-tile's product: up to its last read of the operands, and from there on."""
        k = counter("k", self.shape.depth)

        def step(row: Node, column: Node, slot: Node) -> Body:
            factors = [build.load(x.buffer, x.position(at, k)) for x, at in ((a, row), (b, column))]
            term = build.binary(Op.MUL, *[build.cast(self.totals.dtype, factor) for factor in factors])
            return (Store(self.totals, slot, (build.binary(Op.ADD, build.load(self.totals, slot), term),)),)

        # Every other row runs backwards, so that each multiplication shares an operand with the one before it.
        rows, columns = self.held_positions()
        steps: list[Statement] = []
        for i, row in enumerate(rows):
            for j in range(len(columns)) if i % 2 else reversed(range(len(columns))):
                steps += step(row, columns[j], ix.const(i * len(columns) + j))
        return unrolled(k, tuple(steps)), ()

    def held_positions(self) -> list[list[Node]]:
        """The rows of the tile that this thread holds, and then its columns."""
        layout, positions = self.shape.layout, []
        _, *place = layout.position_of(self.rank)
        sides = (layout.rows, self._held_rows), (layout.columns, self._held_columns)
        for (axis, count), part, lane in zip(sides, place[:2], place[2:]):
            radices = (1, count // axis.vector, axis.lanes, axis.vector)
            digits = [(part, ix.const(n // axis.vector), lane, ix.const(n % axis.vector)) for n in range(count)]
            positions.append([ix.linearised(each, radices) for each in digits])
        return positions

    def end_in_totals(self) -> Body:
        return ()


class MatrixProduct(ScalarProduct):
    """The accumulator is a grid of fragments, `high` × `wide` of them for each subgroup."""

    def __init__(self, shape: TileShape, rank: Node, name: str, dtype: DType) -> None:
        super().__init__(shape, rank, name, dtype)
        assert shape.unit is not None
        self.unit, layout, self._name = shape.unit, shape.layout, name
        self.high = shape.rows // (layout.rows.parts * self.unit.rows)
        self.wide = shape.columns // (layout.columns.parts * self.unit.columns)
        self._patch = layout.rows.lanes, layout.columns.lanes, layout.columns.vector
        self._i, self._j = counter("i", self.high, 2), counter("j", self.wide, 1)
        self._slot = ix.linearised((self._i, self._j), (self.high, self.wide))
        kind = Fragment(self.unit.rows, self.unit.columns, "accumulator", self._patch)
        self.accumulator = self._fragments(kind, dtype, self.high * self.wide)
        kind = Fragment(self.unit.rows, self.unit.depth, "a", self._patch)
        self._lefts = self._fragments(kind, self.unit.operand, self.high)
        self.steps = shape.depth // (self.unit.depth * layout.depth_parts)  # of the matrix unit, in one K-tile

    def _fragments(self, kind: Fragment, dtype: DType, count: int) -> Buffer:
        return Buffer(f"{self._name}.{kind.use}", dtype, Space.FRAGMENT, ix.const(count), fragment=kind)

    def _for_each_fragment(self, statement: Statement) -> Body:
        return unrolled(self._j, unrolled(self._i, (statement,)))

    def start_at_zero(self) -> Body:
        return self._for_each_fragment(FragmentFill(self.accumulator, self._slot, build.const(self.totals.dtype, 0)))

    def start_at_totals(self) -> Body:
        return self._move_totals(store=False)

    def end_in_totals(self) -> Body:
        return self._move_totals(store=True)

    def _move_totals(self, store: bool) -> Body:
        rows, columns = self._held_rows // self.high, self._held_columns // self.wide
        corner, stride = ix.linear(((self._i, rows * self._held_columns), (self._j, columns))), self._held_columns
        move = FragmentMove(self.accumulator, self._slot, self.totals, corner, ix.const(stride), store=store)
        return self._for_each_fragment(move)

    def multiply(self, a: TileOperand, b: TileOperand) -> tuple[Body, Body]:
        rights = self._fragments(Fragment(self.unit.depth, self.unit.columns, "b"), b.buffer.dtype, self.wide)
        column_part = self.shape.layout.position_of(self.rank)[2]
        column = ix.linearised((column_part, self._j, ix.ZERO), (1, self.wide, self.unit.columns))

        def loads(step: int) -> Body:
            position = b.position(column, self.shape.step_depth(self.rank, step))
            move = FragmentMove(rights, self._j, b.buffer, position, b.line_stride, b.depth_stride == 1)
            return self.load_left(a, step) + unrolled(self._j, (move,))

        products, last = self._products(rights), self.steps - 1
        return (*[each for step in range(last) for each in loads(step) + products], *loads(last)), products

    def load_left(self, a: TileOperand, step: int) -> Body:
        unit, i, layout = self.unit, self._i, self.shape.layout
        if a.buffer.space is Space.REGISTER:  # These hold only the thread's own rows and depths.
            own_depth = ix.const(step * unit.depth // layout.columns.lanes)
            position = a.position(ix.mul(i, unit.rows // layout.rows.lanes), own_depth)
        else:
            row = ix.linearised((layout.position_of(self.rank)[1], i, ix.ZERO), (1, self.high, unit.rows))
            position = a.position(row, self.shape.step_depth(self.rank, step))
        move = FragmentMove(self._lefts, i, a.buffer, position, a.line_stride, column_major=a.depth_stride != 1)
        return unrolled(i, (move,))

    def multiply_by_registers(self, registers: Buffer, start: int) -> Body:
        """Multiplies the left fragments by right ones, of which each lane has its own elements from `start` on."""
        kind = Fragment(self.unit.depth, self.unit.columns, "b", self._patch)
        rights, (lines, length) = self._fragments(kind, registers.dtype, self.wide), kind.held
        move = FragmentMove(
            rights, self._j, registers, ix.add(start, ix.mul(self._j, lines * length)), ix.const(length)
        )
        return unrolled(self._j, (move,)) + self._products(rights)

    def right_depths(self) -> list[Node]:
        """The depths of a right fragment that this lane holds, in each of its columns."""
        (_, across, vector), lane = self._patch, self.shape.layout.position_of(self.rank)[4]
        return [
            ix.linearised((ix.const(n // vector), lane, ix.const(n % vector)), (1, across, vector))
            for n in range(self.unit.depth // across)
        ]

    def _products(self, rights: Buffer) -> Body:
        slots = self._slot, self._i, self._j
        return self._for_each_fragment(FragmentMultiply(self.accumulator, self._lefts, rights, slots))
