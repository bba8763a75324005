"""FlashAttention's schedule, and the threads, shared memory and registers that it takes.

A workgroup takes a block of queries, and loops over blocks of keys. As in FlashAttention-2, its subgroups share the
queries out among themselves, so they never need to exchange their results:

    for each block of queries:                    a workgroup
        Q, row_max, row_sum, acc                  registers, kept for the whole loop
        for each block of keys:
            K, V                                  shared memory, loaded one block ahead
            S = Q @ K.T,  P = exp(S - row_max)    registers, laid out as the products' results are
            acc = acc * rescale + P @ V
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pumice.runtime.dtypes import DType, f16
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ..frontend.directives import StageSchedule
from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.sources import Source
from ..frontend.variables import RVar, Var
from ..lower.describe.tile_shapes import matrix_unit
from .integers import ceil_div, round_up
from .matmul import TileResources, staged_bytes

# For each subgroup, in case it must pass fragments or row totals through shared memory.
_SCRATCH_BYTES = 1600


class AttentionTile(NamedTuple):
    """A workgroup's subgroups and rows of queries. Tuning records store these tuples, so their order is fixed."""

    subgroups: int
    rows: int


class AttentionShape(NamedTuple):
    """One of the products in a step: rows of `depth` values in registers, times a matrix in shared memory."""

    left: DType
    right: DType
    depth: int
    columns: int
    is_transposed: bool  # Whether the matrix is stored as `columns` × `depth`, as the keys are.
    is_left_kept: bool = False  # Whether the rows stay in registers for the whole loop, as the queries do.

    @property
    def matrix_bytes(self) -> int:
        lines, length = (self.columns, self.depth) if self.is_transposed else (self.depth, self.columns)
        return staged_bytes(self.right.itemsize, lines, length)

    def uses_matrix_units(self, target: Target) -> bool:
        return self.left.is_float and matrix_unit(self.left, self.right, target) is not None

    def padded_columns(self, target: Target) -> int:
        return round_up(self.columns, 16 if self.columns <= 16 or self.uses_matrix_units(target) else 32)


def attention_resources(
    tile: AttentionTile, products: Sequence[AttentionShape], target: Target, buffers: int = 1
) -> TileResources:
    threads, shared_bytes = 32 * tile.subgroups, tile.subgroups * _SCRATCH_BYTES
    accumulators = kept_bytes = 0
    for product in products:
        depth, width, on_units = product.depth, product.padded_columns(target), product.uses_matrix_units(target)
        shared_bytes += buffers * product.matrix_bytes
        # The tile can't read a matrix in place if it is narrower than the tile, and so it stages a padded copy.
        copy_width = width if on_units else max(width, 32)
        if copy_width != product.columns:
            shared_bytes += staged_bytes(product.right.itemsize, max(depth, copy_width), min(depth, copy_width))
        # Only f16 on matrix units goes from registers straight into a product.
        if not on_units or product.left is not f16:
            shared_bytes += staged_bytes(product.left.itemsize, max(depth, tile.rows), min(depth, tile.rows))
        accumulators += tile.rows * width
        if product.is_left_kept:
            kept_bytes += tile.rows * depth * product.left.itemsize
    return TileResources(threads, shared_bytes, ceil_div(accumulators, threads), ceil_div(kept_bytes, 4 * threads))


class AttentionSchedule:
    """Writes the directives of an attention kernel, one Func at a time.

    `output_loops` are the output's Vars: any batch axes, and then its row and its column. `key_loop` is a state of the
    fold and the fold's RVar. `suffix` is added to the names of new loops, should the Funcs use those names already.
    """

    LOOP_NAMES = ("query_block", "query", "column_block", "column", "k_block", "k_step")

    def __init__(
        self, schedule: Schedule, output: Source, output_loops: Sequence[Var], key_loop: tuple[Func, Var | RVar],
        tile: AttentionTile, suffix: str = "",
    ) -> None:  # fmt: skip
        self._schedule, self._key_loop, self._tile = schedule, key_loop, tile
        loops = [Var(name + suffix) for name in self.LOOP_NAMES]
        self._outer, self._inner = loops[0::2], loops[1::2]
        *batch, row, column = output_loops
        self._output = schedule[output].split(row, self._outer[0], self._inner[0], tile.rows)
        self._output.gpu_blocks(*batch, self._outer[0]).gpu_matrix(self._inner[0], column)

    def load_each_step(self, func: Source, key: Var, column: Var, buffers: int = 1) -> None:
        """Keeps a block of keys or values in shared memory."""
        lanes = CHUNK_BYTES // func.dtypes[0].itemsize
        stage = self._schedule[func].compute_at(*self._key_loop).store_in("shared").pad_storage(column, lanes)
        stage.vectorize(column, lanes).gpu_threads(key, column).pipeline(buffers)

    def keep_across_steps(self, func: Source) -> StageSchedule:
        """Keeps the queries, or a state, in registers. The caller spreads it over threads with `gpu_matrix`."""
        return self._schedule[func].compute_at(self._output, self._outer[0]).store_in("register")

    def compute_each_step(self, func: Source) -> StageSchedule:
        """Keeps one step's result in registers. The caller spreads it over threads with `gpu_matrix` or `multiply`."""
        return self._schedule[func].compute_at(*self._key_loop).store_in("register")

    def multiply(
        self, update: StageSchedule, loops: Sequence[Var | RVar], columns: int, depth: int, matrix_units: bool
    ) -> None:
        """Tensorizes a product, whose `loops` are its row, its column and its sum."""
        row, column, k = self._inner
        update.tile(loops, self._outer, self._inner, (self._tile.rows, columns, depth))
        update.tensorize(row, column, k, matrix_units, (self._tile.subgroups, 1))
