"""The tile of a matrix product that one workgroup computes, and the threads, shared memory and registers that it takes.

In CUTLASS's terms, `MatmulTile(128, 256, 32, subgroups=(2, 4))` is a threadblock tile of M × N × K = 128 × 256 × 32,
with warp tiles of 64 × 64. Each step of the main loop multiplies one K-tile of each operand from shared memory, while
the next K-tiles are loaded into registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from pumice.runtime.dtypes import DType, bf16, f16, i8, u8
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import MatrixShape, Target

from ..frontend.directives import StageSchedule
from ..frontend.variables import RVar, Var
from ..lower.describe.tile_shapes import matrix_unit
from .integers import ceil_div, ceil_power, round_up

# Without matrix units, a rectangle of this many threads stands for each of a tile's subgroups.
THREAD_PATCH = (4, 8)
_WINDOW_PADDING = 8
_MATRIX_TYPES = (f16, bf16, i8, u8)


class MatmulTile(NamedTuple):
    """`rows` × `columns` of the result, summed `depth` steps at a time through one or two `buffers` of shared memory.

    `subgroups` is how many subgroups share the rows, the columns and perhaps the depth. None leaves that to lowering.
    """

    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...] | None = None
    buffers: int = 1

    @staticmethod
    def suiting(target: Target, dtype: DType, rows: int, columns: int, batch: int = 1) -> MatmulTile:
        """The largest tile that fits the target, and still leaves a workgroup for each of its compute units."""
        if not target.model.has_cheap_barriers or target.max_shared_bytes < 1 << 15:
            return MatmulTile(16, 32, 16)
        on_matrix_units = any(shape.operand is dtype for shape in target.matrix_shapes)
        high = min(max(ceil_power(rows), 16), 256 if on_matrix_units and columns <= 128 else 128)
        wide = min(max(ceil_power(columns), 16), 256 if on_matrix_units else 128)
        while high * wide > 32 * 32 and batch * ceil_div(rows, high) * ceil_div(columns, wide) < target.compute_units:
            high, wide = (high // 2, wide) if high > wide else (high, wide // 2)
        if on_matrix_units:
            return MatmulTile(high, wide, (64 if high * wide > 64 * 64 else 256) // dtype.itemsize)
        if high == wide == 128 and dtype.bits <= 32:
            return MatmulTile(high, wide, 8, (2, 2), 2)
        return MatmulTile(high, wide, 16)

    def apply(self, stage: StageSchedule, dtype: DType, i: Var, j: Var, k: RVar | Var) -> None:
        """Tensorizes a sum of products of `dtype`. The caller binds the outer loops, `row_block` and `column_block`."""
        outer, inner = [*map(Var, ("row_block", "column_block", "slab"))], [*map(Var, ("row", "column", "depth"))]
        stage.tile((i, j, k), outer, inner, (self.rows, self.columns, self.depth))
        stage.tensorize(inner[0], inner[1], inner[2], dtype in _MATRIX_TYPES, self.subgroups).pipeline(self.buffers)


@dataclass(frozen=True)
class MatmulOperands:
    """What a tile's needs depend on, besides its shape."""

    itemsizes: tuple[int, int]
    unit: MatrixShape | None  # The matrix unit that multiplies them, if there is one.
    # Whether each is contiguous along K, which decides how it is laid out in shared memory. None if it isn't known.
    is_k_major: tuple[bool, bool] | None = None

    @staticmethod
    def of(target: Target, a: DType, b: DType) -> MatmulOperands:
        return MatmulOperands((a.itemsize, b.itemsize), matrix_unit(a, b, target))


class TileResources(NamedTuple):
    threads: int
    shared_bytes: int
    # In each thread: the sums that it holds, and the registers for the operands that it holds from step to step.
    accumulators: int
    operand_registers: int


def tile_resources(tile: MatmulTile, operands: MatmulOperands, target: Target) -> TileResources:
    """What a workgroup needs for a tile whose `subgroups` are given. With unknown layouts, it is an upper bound."""
    assert tile.subgroups is not None
    unit, (down, across, *along_k) = operands.unit, tile.subgroups
    threads = prod(tile.subgroups) * subgroup_threads(unit is not None, target)
    shared_bytes = loaded_bytes = 0
    for n, (side, itemsize) in enumerate(zip((tile.rows, tile.columns), operands.itemsizes)):
        k_major, k_minor = staged_bytes(itemsize, side, tile.depth), staged_bytes(itemsize, tile.depth, side)
        if operands.is_k_major is None:
            shared_bytes += tile.buffers * max(k_major, k_minor)
        else:  # Matrix units load either layout. Threads need their rows or columns side by side.
            shared_bytes += tile.buffers * (k_major if unit and operands.is_k_major[n] else k_minor)
        loaded_bytes += side * tile.depth * itemsize
    if unit is not None:
        # The sums leave their fragments through shared memory, at least one fragment of each subgroup at a time.
        padding = _WINDOW_PADDING * prod(along_k) * max(down * unit.rows, across * unit.columns)
        window = 4 * (prod(tile.subgroups) * unit.rows * unit.columns + padding)
        shared_bytes = max(shared_bytes, window) if target.can_alias_shared else shared_bytes + window
    accumulators = tile.rows * tile.columns * prod(along_k) // threads
    return TileResources(threads, shared_bytes, accumulators, ceil_div(loaded_bytes, 4 * threads))


def subgroup_threads(on_matrix_units: bool, target: Target) -> int:
    return target.subgroup_size if on_matrix_units else prod(THREAD_PATCH)


def staged_bytes(itemsize: int, lines: int, length: int) -> int:
    """The shared memory for a matrix of `lines` × `length`. Each line is padded by a vector, against bank conflicts."""
    return lines * (round_up(length * itemsize, CHUNK_BYTES) + CHUNK_BYTES)
