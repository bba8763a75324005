"""The tiles that a matrix product could use on a target, as a table that a model of their speed can rank at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import MatrixShape, Target

from ..machine import ceil_div

_PATCH = (4, 8)  # the threads that stand for a subgroup where there are no matrix units
_MOST_FETCHED = 192  # bytes that one thread can hold in registers for the next slab


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...]
    buffers: int = 1
    parts: int = 1  # workgroups that share the depth, and leave partial sums to a second kernel


@dataclass(frozen=True)
class Operands:
    itemsizes: tuple[int, int]
    unit: MatrixShape | None
    along_depth: tuple[bool, bool]  # whether each seems to be contiguous along the depth


@dataclass(frozen=True)
class Table:
    """A column for each property of `tiles`."""

    tiles: list[Tile]
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    depth: NDArray[np.int64]
    down: NDArray[np.int64]
    across: NDArray[np.int64]
    depths: NDArray[np.int64]
    buffers: NDArray[np.int64]
    parts: NDArray[np.int64]
    threads: NDArray[np.int64]
    likely_bytes: NDArray[np.int64]  # of shared memory

    @staticmethod
    def of(tiles: list[Tile], operands: Operands, target: Target) -> Table:
        lines = [
            (
                *(tile.rows, tile.columns, tile.depth, *tile.subgroups[:2], prod(tile.subgroups[2:]), *tile[4:]),
                *(_threads(tile, operands, target), _shared_bytes(tile, operands, target, operands.along_depth)),
            )
            for tile in tiles
        ]
        return Table(tiles, *np.array(lines, np.int64).reshape(-1, 10).T)


@lru_cache(maxsize=32)
def fitting_tiles(operands: Operands, target: Target) -> Table:
    unit, tiles = operands.unit, []
    sides = (16, 32, 48, 64, 96, 128, 256) if unit else (16, 32, 64, 128, 256)
    depths = (16, 32, 64, 128, 256) if unit else (8, 16, 32, 64)
    for rows, columns, depth, buffers in product(sides, sides, depths, (1,) if unit else (1, 2)):
        fetched = (rows * operands.itemsizes[0] + columns * operands.itemsizes[1]) * depth
        for subgroups in _grids(rows, columns, depth, unit, target) if fetched <= target.max_shared_bytes else ():
            tile = Tile(rows, columns, depth, subgroups, buffers)
            threads = _threads(tile, operands, target)
            held = rows * columns * prod(subgroups[2:]) // threads
            # Without matrix units, a thread also holds its operands, so the largest tiles leave it less for fetching.
            room = _MOST_FETCHED // 3 if held > 64 and not unit else _MOST_FETCHED
            fits = held <= 128 and fetched <= threads * room and (unit or held * max(operands.itemsizes) <= 512)
            if fits and _shared_bytes(tile, operands, target) <= target.max_shared_bytes:
                tiles += [tile._replace(parts=parts) for parts in (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)]
    return Table.of(tiles, operands, target)


def _grids(rows: int, columns: int, depth: int, unit: MatrixShape | None, target: Target) -> Iterator[tuple[int, ...]]:
    """Ways to share a tile among subgroups. Only a small one is shared by depth, as its parts must be added up."""
    lanes = target.subgroup_size if unit else prod(_PATCH)
    most = min(target.max_subgroups, min(target.max_invocations, target.max_workgroup_size[0]) // lanes)
    high, wide, deep = (unit.rows, unit.columns, unit.depth) if unit else (2 * _PATCH[0], 2 * _PATCH[1], 1)
    pieces = rows // high * (columns // wide)
    for depths in (1, 2, 4, 8) if unit and pieces <= 16 else (1,):
        by_count: dict[int, list[tuple[int, int]]] = {}
        for down, across in product((1, 2, 3, 4, 8), repeat=2):
            if rows % (down * high) == 0 and columns % (across * wide) == 0 and depth % (depths * deep) == 0:
                by_count.setdefault(down * across * depths, []).append((down, across))
        for count, grids in by_count.items():
            if count <= min(most, 8) and (count > 2 or pieces <= 4 or most <= 2):
                squarest = min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])
                yield squarest + (depths,) * (depths > 1)


def _threads(tile: Tile, operands: Operands, target: Target) -> int:
    return prod(tile.subgroups) * (target.subgroup_size if operands.unit else prod(_PATCH))


def _shared_bytes(tile: Tile, operands: Operands, target: Target, along_depth: Sequence[bool] = ()) -> int:
    """Without `along_depth`, an upper bound, whichever way round the operands are staged."""
    size, unit = 0, operands.unit
    for n, (side, itemsize) in enumerate(zip((tile.rows, tile.columns), operands.itemsizes)):
        chunk = CHUNK_BYTES // itemsize
        by_side, by_depth = (a * (ceil_div(b, chunk) + 1) * chunk for a, b in ((side, tile.depth), (tile.depth, side)))
        elements = (by_side if along_depth[n] and unit else by_depth) if along_depth else max(by_side, by_depth)
        size += tile.buffers * itemsize * elements
    if unit is not None:
        down, across, *depths = tile.subgroups
        padding = 8 * prod(depths) * max(down * unit.rows, across * unit.columns)
        window = 4 * (prod(tile.subgroups) * unit.rows * unit.columns + padding)
        size = max(size, window) if target.can_alias_shared else size + window
    return size
