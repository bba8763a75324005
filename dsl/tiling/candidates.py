"""The search space for matrix products: every tile that fits a target, as columns of NumPy arrays.

A few thousand tiles fit a large GPU. In this form, the cost model estimates the times of all of them at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.target import MatrixShape, Target

from ..lower.describe.fragment_order import FRAGMENTS_IN_BLOCK
from ..lower.emit.tile_occupancy import TileOccupancy
from .resources import RING_REGISTERS, THREAD_PATCH, MatmulOperands, subgroup_threads, tile_resources

_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)
_MAX_SUBGROUPS = 8
# These bound the search on any GPU, and the device model may bound it further. Each is for one thread.
_MAX_SUMS = 128
_MAX_SCALAR_SUM_BYTES = 512  # This leaves half as many sums of 64 bits.
_MAX_PREFETCHED, _MAX_PREFETCHED_IF_CROWDED = 48, 16  # Registers that hold the next K-tiles.
# The subgroups of a streamed tile: down, across, and perhaps along K.
_STREAMED_GRIDS = (
    *[(1, across) for across in (2, 3, 4, 5, 6, 8, 12)], (2, 1), (4, 1), (2, 2), (4, 2), (2, 3), (2, 4),
    (1, 1, 4), (1, 1, 8), (1, 2, 2), (1, 2, 4), (1, 4, 2),
)  # fmt: skip
_MAX_STREAMED_ROWS = 256
_OTHER_REGISTERS = 24
_MAX_STREAMED_STEP = 112 * 128  # A thread's sums times its depth. Past that, the driver runs out of registers.
_MANY_STREAMED_SUMS, _MAX_PREFETCHED_BESIDE_MANY = 80, 32  # A tile with more of both is faster at half its depth.


class MatmulConfig(NamedTuple):
    """A MatmulTile's fields, and then split-K. Tuning records store these tuples, so the order must never change."""

    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...]
    buffers: int
    # How many workgroups share the K of each tile. If there are several, a second kernel adds their partial sums.
    splits: int


# This tile has more sums than `_MAX_SUMS`, and runs well only if lowering has it fetch two K-tiles ahead. It is there
# for results that 256 divides into too few columns of tiles, such as a transformer's 768.
CROWDED_TILE = MatmulConfig(192, 192, 32, (2, 4), 1, 1)
# The one streamed tile that gains from a second buffer. It has a compute unit to itself, which idles at each barrier.
DOUBLE_BUFFERED_TILE = MatmulConfig(128, 256, 64, (1, 8), 2, 1)


@dataclass(frozen=True)
class ConfigTable:
    """`configs`, and an array for each of their properties."""

    configs: list[MatmulConfig]
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    depth: NDArray[np.int64]
    buffers: NDArray[np.int64]
    subgroups_down: NDArray[np.int64]
    subgroups_across: NDArray[np.int64]
    subgroups_along_k: NDArray[np.int64]
    threads: NDArray[np.int64]
    shared_bytes: NDArray[np.int64]
    splits: NDArray[np.int64]

    @property
    def is_crowded(self) -> NDArray[np.bool_]:
        return np.asarray(self.rows * self.columns * self.subgroups_along_k > _MAX_SUMS * self.threads)

    @staticmethod
    def of(configs: list[MatmulConfig], operands: MatmulOperands, target: Target) -> ConfigTable:
        # The cache's key leaves out `splits`, the last field, so that all splits of a tile share one computation.
        @cache
        def properties(*fields: Any) -> tuple[int, ...]:
            tile = MatmulConfig(*fields)
            needs, grid = tile_resources(tile, operands, target), (*tile.subgroups[:2], prod(tile.subgroups[2:]))
            return tile.rows, tile.columns, tile.depth, tile.buffers, *grid, needs.threads, needs.shared_bytes

        rows = [(*properties(*config[:-1], 1), config.splits) for config in configs]
        return ConfigTable(configs, *np.array(rows, np.int64).reshape(-1, 10).T)


@lru_cache(maxsize=32)
def fitting_configs(operands: MatmulOperands, target: Target) -> ConfigTable:
    if operands.is_streamed:
        streamed = [config for tile in _streamed_tiles(operands, target) for config in _with_each_split(tile)]
        if DOUBLE_BUFFERED_TILE._replace(buffers=1) in streamed and _fits(DOUBLE_BUFFERED_TILE, operands, target):
            streamed.append(DOUBLE_BUFFERED_TILE)
        return ConfigTable.of(streamed, operands, target)
    unit, max_depth = operands.unit, target.model.max_unrolled_depth
    sides = (16, 32, 48, 64, 96, 128, 256) if unit else (16, 32, 64, 128, 256)
    depths = (16, 32, 64, 128, 256) if unit else [n for n in (8, 16, 32, 64) if n <= max_depth]
    configs: list[MatmulConfig] = []
    for rows, columns, depth, buffers in product(sides, sides, depths, (1,) if unit else (1, 2)):
        if (rows * operands.itemsizes[0] + columns * operands.itemsizes[1]) * depth > target.max_shared_bytes:
            continue
        for subgroups in _subgroup_grids(rows, columns, depth, unit, target):
            tile = MatmulConfig(rows, columns, depth, subgroups, buffers, 1)
            if _fits(tile, operands, target):
                configs += _with_each_split(tile)
    if unit and operands.itemsizes == (2, 2) and _can_crowd(operands, target):
        configs.append(CROWDED_TILE)
    return ConfigTable.of(configs, operands, target)


def _with_each_split(tile: MatmulConfig) -> list[MatmulConfig]:
    return [MatmulConfig(*tile[:-1], splits) for splits in _SPLITS]


def _streamed_tiles(operands: MatmulOperands, target: Target) -> Iterator[MatmulConfig]:
    """Each subgroup has a strip of one or two blocks of columns, and of any number of fragments' rows."""
    unit = operands.unit
    assert unit is not None
    for subgroups, high, blocks, steps in product(_STREAMED_GRIDS, range(1, 11), (1, 2), (2, 4, 8)):
        down, across, *along_k = subgroups
        rows, columns = down * high * unit.rows, across * blocks * FRAGMENTS_IN_BLOCK * unit.columns
        tile = MatmulConfig(rows, columns, prod(along_k) * steps * unit.depth, subgroups, 1, 1)
        if rows > _MAX_STREAMED_ROWS or (along_k and high * blocks > 4) or prod(subgroups) > target.max_subgroups:
            continue
        needs = tile_resources(tile, replace(operands, is_k_major=None), target)
        # Besides its sums and the left operand's prefetch, a thread has a ring of the right one's fragments.
        registers = needs.accumulators + needs.operand_registers * operands.read_factors[0]
        registers += blocks * FRAGMENTS_IN_BLOCK * RING_REGISTERS
        available = min(target.model.registers_per_thread, target.model.registers_per_unit // needs.threads)
        is_short = needs.accumulators * steps * unit.depth <= _MAX_STREAMED_STEP
        is_short &= needs.accumulators < _MANY_STREAMED_SUMS or needs.operand_registers <= _MAX_PREFETCHED_BESIDE_MANY
        if needs.fits(target) and registers + _OTHER_REGISTERS <= available and is_short:
            yield tile


def _can_crowd(operands: MatmulOperands, target: Target) -> bool:
    needs = tile_resources(CROWDED_TILE, replace(operands, is_k_major=None), target)
    occupancy = TileOccupancy(target, needs.threads, needs.accumulators, needs.shared_bytes)
    return needs.is_legal(target) and occupancy.can_fetch_two_ahead(4 * needs.threads * needs.operand_registers)


def _fits(tile: MatmulConfig, operands: MatmulOperands, target: Target) -> bool:
    # The operands' layouts are only a guess, so the tile must fit with either.
    needs = tile_resources(tile, replace(operands, is_k_major=None), target)
    is_scalar = operands.unit is None
    most_sums = min(_MAX_SUMS, _MAX_SCALAR_SUM_BYTES // max(operands.itemsizes)) if is_scalar else _MAX_SUMS
    # Without matrix units a thread also holds its rows and columns, so the largest tiles leave less for prefetching.
    is_crowded = is_scalar and needs.accumulators > _MAX_SUMS // 2
    most_prefetched = _MAX_PREFETCHED_IF_CROWDED if is_crowded else _MAX_PREFETCHED
    has_registers = needs.accumulators <= most_sums and needs.operand_registers <= most_prefetched
    return has_registers and needs.fits(target)


def max_tile_subgroups(on_matrix_units: bool, target: Target) -> int:
    """Eight, or more if a compute unit can hold more without taking any registers from each thread."""
    model, lanes = target.model, subgroup_threads(on_matrix_units, target)
    wanted = max(_MAX_SUBGROUPS, model.registers_per_unit // (model.registers_per_thread * lanes))
    max_threads = min(target.max_invocations, target.max_workgroup_size[0], model.max_workgroup_threads)
    return min(wanted, target.max_subgroups, max_threads // lanes)


def _subgroup_grids(
    rows: int, columns: int, depth: int, unit: MatrixShape | None, target: Target
) -> Iterator[tuple[int, ...]]:
    """For each number of subgroups, the grid that gives each the squarest part of the tile, and so the fewest loads.

    A small tile may also be shared along K, which CUTLASS calls sliced-K. The slices must be added up afterwards.
    """
    most = max_tile_subgroups(unit is not None, target)
    high, wide, deep = (unit.rows, unit.columns, unit.depth) if unit else (2 * THREAD_PATCH[0], 2 * THREAD_PATCH[1], 1)
    fragments = rows // high * (columns // wide)
    fewest = 1 if fragments <= 4 or most <= 2 else 3
    for slices in (1, 2, 4, 8) if unit and fragments <= 16 else (1,):
        by_count: dict[int, list[tuple[int, int]]] = {}
        for down, across in product((1, 2, 3, 4, 8), repeat=2):
            if rows % (down * high) == 0 and columns % (across * wide) == 0 and depth % (slices * deep) == 0:
                by_count.setdefault(down * across * slices, []).append((down, across))
        for count, grids in by_count.items():
            if fewest <= count <= most:
                squarest = min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])
                yield (*squarest, slices) if slices > 1 else squarest
