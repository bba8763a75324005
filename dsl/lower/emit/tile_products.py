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
        rows, columns = self._held_positions()
        steps: list[Statement] = []
        for i, row in enumerate(rows):
            for j in range(len(columns)) if i % 2 else reversed(range(len(columns))):
                steps += step(row, columns[j], ix.const(i * len(columns) + j))
        return unrolled(k, tuple(steps)), ()

    def _held_positions(self) -> list[list[Node]]:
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
        unit, i, j, layout = self.unit, self._i, self._j, self.shape.layout
        depth_part, row_part, column_part, *_ = layout.position_of(self.rank)
        lefts = self._fragments(Fragment(unit.rows, unit.depth, "a", self._patch), a.buffer.dtype, self.high)
        rights = self._fragments(Fragment(unit.depth, unit.columns, "b"), b.buffer.dtype, self.wide)
        row = ix.linearised((row_part, i, ix.ZERO), (1, self.high, unit.rows))
        column = ix.linearised((column_part, j, ix.ZERO), (1, self.wide, unit.columns))
        products = self._for_each_fragment(FragmentMultiply(self.accumulator, lefts, rights, (self._slot, i, j)))

        def loads(step: int) -> Body:
            depth = ix.linearised((ix.const(step), depth_part, ix.ZERO), (1, layout.depth_parts, unit.depth))
            left = a.position(row, depth)
            if a.buffer.space is Space.REGISTER:  # These hold only the thread's own rows and depths.
                own_depth = ix.const(step * unit.depth // layout.columns.lanes)
                left = a.position(ix.mul(i, unit.rows // layout.rows.lanes), own_depth)
            load_left = FragmentMove(lefts, i, a.buffer, left, a.line_stride, column_major=a.depth_stride != 1)
            load_right = FragmentMove(
                rights, j, b.buffer, b.position(column, depth), b.line_stride, b.depth_stride == 1
            )
            return unrolled(i, (load_left,)) + unrolled(j, (load_right,))

        last = self.shape.depth // (unit.depth * layout.depth_parts) - 1
        return (*[each for step in range(last) for each in loads(step) + products], *loads(last)), products
