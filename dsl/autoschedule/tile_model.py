"""A model of how long a tiled matrix product takes, in cycles of one compute unit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.target import Target

from .tiles import Operands, Table, Tile, fitting_tiles


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    operands: Operands


@lru_cache(maxsize=1024)
def ranked_tiles(problem: Problem, target: Target, count: int) -> list[Tile]:
    """The most promising tiles, the best first. There are none if the target is too small for any."""
    table = fitting_tiles(problem.operands, target)
    is_useful = (table.parts == 1) | (problem.depth >= 2 * table.parts * table.depth)
    estimates = np.where(is_useful, cycles(problem, table, target.compute_units), np.inf)
    return [table.tiles[n] for n in np.argsort(estimates, kind="stable")[:count] if is_useful[n]]


def cycles(problem: Problem, tile: Table, units: int) -> NDArray[np.float64]:
    """A workgroup's step waits for memory, unless other workgroups on its compute unit have work meanwhile."""
    left, right = problem.operands.itemsizes
    area, threads = tile.rows * tile.columns, tile.threads
    workgroups = (
        tile.parts * problem.batch * np.ceil(problem.rows / tile.rows) * np.ceil(problem.columns / tile.columns)
    )
    steps = np.ceil(np.ceil(problem.depth / tile.parts) / tile.depth)
    fetched = (tile.rows * left + tile.columns * right) * tile.depth
    if problem.operands.unit is None:
        arithmetic = area * tile.depth / 110 * (1 + 2.5 / (area / threads) ** 0.5)
    else:
        arithmetic = (
            area * tile.depth / 1300 + (tile.rows * tile.across + tile.columns * tile.down) * tile.depth * left / 200
        )
    busy = arithmetic + fetched / 40 + 150
    registers = 40 + (area * 4 + fetched) / 4 / threads * 1.2
    resident = np.clip(np.minimum(65536 // (registers * threads), 200_000 // tile.shared_bytes), 1, 16)
    per_unit = np.ceil(workgroups / units)
    alone = np.maximum(500, busy * np.maximum(1, 128 / threads)) + 100 + fetched / threads * 2
    step = np.maximum(per_unit * busy, np.ceil(per_unit / resident) * alone)
    finish = per_unit * area / 8 + area / threads * 15
    merge = (tile.parts > 1) * (5000 + tile.parts * problem.batch * problem.rows * problem.columns / units / 4)
    return np.asarray(steps * step + finish + merge)
