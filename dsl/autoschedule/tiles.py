"""A model of how long a tiled matrix product takes, and the tiles that it ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from pumice.runtime.program import CHUNK_BYTES
from pumice.runtime.target import MatrixShape, Target

from .machine import ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...] | None  # None without matrix units
    parts: int = 1  # workgroups that share the depth, and leave partial sums to a second kernel


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    run: int  # the depth's contiguous stretch
    itemsizes: tuple[int, int]
    total_itemsize: int
    unit: MatrixShape | None


@lru_cache(maxsize=1024)
def ranked_tiles(problem: Problem, target: Target) -> list[Tile]:
    """The tiles that fit the target, the most promising first."""
    return sorted(_tiles(problem, target), key=lambda tile: cycles(problem, tile, target))


def shared_bytes(problem: Problem, tile: Tile) -> int:
    """An upper bound, whichever way round the operands are staged."""
    size = 0
    for side, itemsize in zip((tile.rows, tile.columns), problem.itemsizes):
        chunk = CHUNK_BYTES // itemsize
        layouts = ((side, tile.depth), (tile.depth, side))
        size += itemsize * max(lines * (ceil_div(length, chunk) + 1) * chunk for lines, length in layouts)
    if problem.unit is not None and tile.subgroups is not None:
        down, across, *depths = tile.subgroups
        window = prod(tile.subgroups) * problem.unit.rows * problem.unit.columns
        size += 4 * (window + prod(depths) * 8 * max(down * problem.unit.rows, across * problem.unit.columns))
    return size


def _tiles(problem: Problem, target: Target) -> Iterator[Tile]:
    unit = problem.unit
    sides, depths = ((16, 32, 64, 128, 256), (16, 32, 64, 128, 256)) if unit else ((16, 32, 64, 128), (8, 16, 32, 64))

    def useful(sizes: tuple[int, ...], extent: int, multiple: int) -> list[int]:
        fitting = [size for size in sizes if size % multiple == 0]
        return [size for size in fitting if size < 2 * extent] or fitting[:1]

    for rows, columns, depth in product(
        useful(sides, problem.rows, unit.rows if unit else 1),
        useful(sides, problem.columns, unit.columns if unit else 1),
        useful(depths, problem.depth, unit.depth if unit else 1),
    ):
        for subgroups in dict.fromkeys(_grids(rows, columns, depth, unit, target)) if unit else [None]:
            tile = Tile(rows, columns, depth, subgroups)
            threads = _threads(tile, target)
            if shared_bytes(problem, tile) > target.max_shared_bytes or rows * columns * prod(
                (subgroups or ())[2:]
            ) > threads * (128 if unit else 64):
                continue
            if (rows * problem.itemsizes[0] + columns * problem.itemsizes[1]) * depth > threads * 256:
                continue  # too much to fetch ahead into registers
            workgroups = problem.batch * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
            yield tile
            for parts in (2, 4, 8, 16, 32, 64, 128):
                if workgroups * parts <= 4 * target.compute_units and problem.depth >= 2 * parts * depth:
                    yield tile._replace(parts=parts)


def _grids(rows: int, columns: int, depth: int, unit: MatrixShape, target: Target) -> Iterator[tuple[int, ...]]:
    """Ways to share a tile among subgroups. Only a small one is shared by depth, as its parts must be added up."""
    most = min(target.max_subgroups, min(target.max_invocations, target.max_workgroup_size[0]) // target.subgroup_size)
    fragments = rows // unit.rows * (columns // unit.columns)
    for count, depths in product((2, 4, 8), (1, 2, 4, 8) if fragments <= 16 else (1,)):
        count = min(count, most, fragments * depths)
        grids = [(down, count // depths // down) for down in (1, 2, 4, 8) if down * depths <= count]
        grids = [(d, a) for d, a in grids if rows % (d * unit.rows) == 0 and columns % (a * unit.columns) == 0]
        if grids and depth % (depths * unit.depth) == 0 and (count > 2 or fragments <= 4 or most <= 2):
            yield min(grids, key=lambda grid: rows // grid[0] + columns // grid[1]) + (depths,) * (depths > 1)


def _threads(tile: Tile, target: Target) -> int:
    if tile.subgroups is None:
        return min(max(128, tile.rows * tile.columns // 64), 256, target.max_invocations)
    return prod(tile.subgroups) * target.subgroup_size


def cycles(problem: Problem, tile: Tile, target: Target) -> float:
    """A workgroup's step waits for memory, unless other workgroups on its compute unit have work meanwhile."""
    rows, columns, depth, subgroups, parts = tile
    threads = _threads(tile, target)
    workgroups = parts * problem.batch * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
    steps = ceil_div(ceil_div(problem.depth, parts), depth)
    fetched = (rows * problem.itemsizes[0] + columns * problem.itemsizes[1]) * depth
    if subgroups is None:
        each = rows * columns / threads
        arithmetic = rows * columns * depth / 110 * (1 + 2.5 / each**0.5)
    else:
        fragments = (rows * subgroups[1] + columns * subgroups[0]) * depth * problem.itemsizes[0]
        arithmetic = rows * columns * depth / 1300 + fragments / 200
    busy = arithmetic + fetched / 64 + 150
    registers = 40 + (rows * columns * 4 + fetched) // 4 // threads * 1.2
    resident = max(min(65536 // (registers * threads), 200_000 // shared_bytes(problem, tile), 16), 1)
    per_unit = ceil_div(workgroups, target.compute_units)
    alone = max(500, busy * max(1, 128 / threads)) + 100 + fetched / threads * 2
    step = max(per_unit * busy, -(-per_unit // resident) * alone)
    finish = per_unit * rows * columns / 8 + rows * columns / threads * 15
    merge = 5000 + parts * problem.batch * problem.rows * problem.columns / target.compute_units / 4 if parts > 1 else 0
    return steps * step + finish + merge
