"""The two ways to multiply a slab: on matrix units, or with a small tile in each thread's registers."""

from __future__ import annotations

from dataclasses import dataclass

from pumice.runtime.dtypes import DType

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.statements import Body, Buffer, Fragment, FragmentFill, FragmentMove, FragmentMultiply, Space, Store
from .teams import linearised
from .tile_layout import counter, unrolled
from .tile_shapes import TileShape


@dataclass(frozen=True)
class Operand:
    """A slab in shared memory, or each invocation's own part of one in registers."""

    buffer: Buffer
    base: Node
    side_stride: int
    depth_stride: int

    def position(self, along: Node, depth: Node) -> Node:
        return ix.add(self.base, ix.mul(along, self.side_stride), ix.mul(depth, self.depth_stride))


class ScalarProduct:
    """`totals` is what this invocation holds of the result."""

    def __init__(self, shape: TileShape, member: Node, name: str, dtype: DType) -> None:
        self.shape, self.member = shape, member
        self._held_rows, self._held_columns = (
            shape.layout.rows.held(shape.rows),
            shape.layout.columns.held(shape.columns),
        )
        self.totals = Buffer(f"{name}.sum", dtype, Space.REGISTER, ix.const(self._held_rows * self._held_columns))

    def clear(self) -> Body:
        zero = build.const(self.totals.dtype, 0)
        return self.shape.each_held(self.member, lambda row, column, slot: (Store(self.totals, slot, (zero,)),))

    def resume(self) -> Body:
        """Makes the sum start from what is in `totals`."""
        return ()

    def multiply(self, a: Operand, b: Operand) -> tuple[Body, Body]:
        """The code that adds a slab's product: up to its last read of the operands, and from there on."""
        k = counter("k", self.shape.depth)

        def step(row: Node, column: Node, slot: Node) -> Body:
            factors = [build.load(x.buffer, x.position(at, k)) for x, at in ((a, row), (b, column))]
            term = build.binary(Op.MUL, *[build.cast(self.totals.dtype, factor) for factor in factors])
            return (Store(self.totals, slot, (build.binary(Op.ADD, build.load(self.totals, slot), term),)),)

        return unrolled(k, self.shape.each_held(self.member, step)), ()

    def publish(self) -> Body:
        """Leaves the sum in `totals`."""
        return ()


class MatrixProduct(ScalarProduct):
    """The sum is kept in `fragments`, `high` × `wide` of them for each subgroup."""

    def __init__(self, shape: TileShape, member: Node, name: str, dtype: DType) -> None:
        super().__init__(shape, member, name, dtype)
        assert shape.unit is not None
        self.unit, layout, self._name = shape.unit, shape.layout, name
        self.high = shape.rows // (layout.rows.parts * self.unit.rows)
        self.wide = shape.columns // (layout.columns.parts * self.unit.columns)
        self._patch = layout.rows.lanes, layout.columns.lanes, layout.columns.vector
        self._i, self._j = counter("i", self.high, 2), counter("j", self.wide, 1)
        self._slot = linearised((self._i, self._j), (self.high, self.wide))
        kind = Fragment(self.unit.rows, self.unit.columns, "accumulator", self._patch)
        self.fragments = self._fragments(kind, dtype, self.high * self.wide)

    def _fragments(self, kind: Fragment, dtype: DType, count: int) -> Buffer:
        return Buffer(f"{self._name}.{kind.use}", dtype, Space.FRAGMENT, ix.const(count), fragment=kind)

    def _each_fragment(self, body: Body) -> Body:
        return unrolled(self._j, unrolled(self._i, body))

    def clear(self) -> Body:
        return self._each_fragment((FragmentFill(self.fragments, self._slot, build.const(self.totals.dtype, 0)),))

    def resume(self) -> Body:
        return self._move_totals(store=False)

    def publish(self) -> Body:
        return self._move_totals(store=True)

    def _move_totals(self, store: bool) -> Body:
        rows, columns = self._held_rows // self.high, self._held_columns // self.wide
        corner, stride = ix.linear(((self._i, rows * self._held_columns), (self._j, columns))), self._held_columns
        move = FragmentMove(self.fragments, self._slot, self.totals, corner, ix.const(stride), store=store)
        return self._each_fragment((move,))

    def multiply(self, a: Operand, b: Operand) -> tuple[Body, Body]:
        unit, i, j, layout = self.unit, self._i, self._j, self.shape.layout
        share, my_row, my_column, *_ = layout.place(self.member)
        lefts = self._fragments(Fragment(unit.rows, unit.depth, "a", self._patch), a.buffer.dtype, self.high)
        rights = self._fragments(Fragment(unit.depth, unit.columns, "b"), b.buffer.dtype, self.wide)
        row = linearised((my_row, i, ix.ZERO), (1, self.high, unit.rows))
        column = linearised((my_column, j, ix.ZERO), (1, self.wide, unit.columns))
        products = self._each_fragment((FragmentMultiply(self.fragments, lefts, rights, (self._slot, i, j)),))

        def loads(step: int) -> Body:
            depth = linearised((ix.const(step), share, ix.ZERO), (1, layout.depths, unit.depth))
            left = a.position(row, depth)
            if a.buffer.space is Space.REGISTER:
                own_depth = ix.const(step * unit.depth // layout.columns.lanes)
                left = a.position(ix.mul(i, unit.rows // layout.rows.lanes), own_depth)
            moves = (
                FragmentMove(lefts, i, a.buffer, left, _line_stride(a), column_major=a.depth_stride != 1),
                FragmentMove(rights, j, b.buffer, b.position(column, depth), _line_stride(b), b.depth_stride == 1),
            )
            return unrolled(i, moves[:1]) + unrolled(j, moves[1:])

        last = self.shape.depth // (unit.depth * layout.depths) - 1
        return (*[each for step in range(last) for each in loads(step) + products], *loads(last)), products


def _line_stride(operand: Operand) -> Node:
    return ix.const(max(operand.side_stride, operand.depth_stride))
