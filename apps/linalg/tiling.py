"""The tile of a product that one workgroup computes."""

from __future__ import annotations

from typing import NamedTuple

import pumice as pu

from .common import power_of_two_above

_MATRIX_TYPES = (pu.f16, pu.bf16, pu.i8, pu.u8)
row_block, row, column_block, column, slab, depth = pu.vars("row_block row column_block column slab depth")


class Tile(NamedTuple):
    """`rows` × `columns` of the result, `depth` steps at a time, through one or two `buffers` of shared memory."""

    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...] | None = None
    buffers: int = 1

    @staticmethod
    def suiting(target: pu.Target, dtype: pu.DType, rows: int, columns: int, batch: int = 1) -> Tile:
        """The largest tile that fits the target and leaves a workgroup for each of its compute units."""
        if target.is_cpu or target.max_shared_bytes < 1 << 15:
            return Tile(16, 32, 16)
        on_matrix_units = any(shape.operand is dtype for shape in target.matrix_shapes)
        high = min(max(power_of_two_above(rows), 16), 256 if on_matrix_units and columns <= 128 else 128)
        wide = min(max(power_of_two_above(columns), 16), 256 if on_matrix_units else 128)
        while high * wide > 32 * 32 and batch * -(-rows // high) * -(-columns // wide) < target.compute_units:
            high, wide = (high // 2, wide) if high > wide else (high, wide // 2)
        if on_matrix_units:
            return Tile(high, wide, (64 if high * wide > 64 * 64 else 256) // dtype.itemsize)
        return Tile(high, wide, 8, (2, 2), 2) if high == wide == 128 and dtype.bits <= 32 else Tile(high, wide, 16)

    def apply(self, stage: pu.StageSchedule, dtype: pu.DType, i: pu.Var, j: pu.Var, k: pu.RVar | pu.Var) -> None:
        """Tensorizes a sum of products of `dtype`. The caller binds `row_block` and `column_block`."""
        stage.tile((i, j, k), (row_block, column_block, slab), (row, column, depth), self[:3])
        stage.tensorize(row, column, depth, dtype in _MATRIX_TYPES, self.subgroups).pipeline(self.buffers)
