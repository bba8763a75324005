"""A model of how long a tiled matrix product takes, which ranks the tiles that fit a target.

A workgroup's step takes some time alone, mostly waiting. Others on its compute unit can use that time, until one of
the unit's resources is busy throughout. How many are there at once depends on their registers and shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.target import Target

from .candidates import Operands, Table, Tile, fitting_tiles

_REGISTER_FILE, _MOST_REGISTERS, _MOST_RESIDENT = 65536, 255, 16


class Rates(NamedTuple):
    """Nanoseconds for one of each, fitted to products of many shapes and tiles on an H200."""

    # What keeps a compute unit busy.
    product: float
    shared_byte: float
    fetched_byte: float
    fetched_line: float
    subgroup_step: float
    result: float
    # What one subgroup waits for.
    step: float
    own_product: float
    own_shared_byte: float
    own_fetched_byte: float
    own_result: float
    start: float
    # What the whole device does, with each byte shared among its compute units.
    dispatch: float
    memory_byte: float
    partial_byte: float
    # Plain factors.
    spare_registers: float
    double_buffered: float
    straddling: float  # for a slab that spans several runs, so that each fetch must work out its own place
    overlap: float


MATRIX_UNITS = Rates(
    product=8.8e-06, shared_byte=0.0049, fetched_byte=0.00037, fetched_line=0.71, subgroup_step=4.7, result=0.07,
    step=360, own_product=0.00017, own_shared_byte=0.028, own_fetched_byte=0.031, own_result=0.54, start=350,
    dispatch=3000, memory_byte=0.066, partial_byte=0.032,
    spare_registers=24, double_buffered=1, straddling=3, overlap=2.4,
)  # fmt: skip
SCALAR = Rates(
    product=0.0045, shared_byte=0.0061, fetched_byte=0.012, fetched_line=0.023, subgroup_step=5.9, result=0.16,
    step=200, own_product=0.00089, own_shared_byte=0.17, own_fetched_byte=0.0023, own_result=2.4, start=44,
    dispatch=3200, memory_byte=0.12, partial_byte=0.0016,
    spare_registers=23, double_buffered=0.62, straddling=1.5, overlap=3,
)  # fmt: skip


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    run: int  # the steps along the innermost reduction axis, after which another's index changes
    operands: Operands


@lru_cache(maxsize=1024)
def ranked_tiles(problem: Problem, target: Target, count: int) -> list[Tile]:
    """The most promising tiles, the best first. There are none if the target is too small for any."""
    table = fitting_tiles(problem.operands, target)
    is_useful = (table.parts == 1) | (problem.depth >= 2 * table.parts * table.depth)
    rates = SCALAR if problem.operands.unit is None else MATRIX_UNITS
    estimates = np.where(is_useful, nanoseconds(problem, table, target, rates), np.inf)
    return [table.tiles[n] for n in np.argsort(estimates, kind="stable")[:count] if is_useful[n]]


def nanoseconds(problem: Problem, tile: Table, target: Target, rates: Rates) -> NDArray[np.float64]:
    (left, right), units, subgroups = problem.operands.itemsizes, target.compute_units, tile.threads / 32
    share = np.ceil(np.ceil(problem.depth / tile.parts) / tile.depth)
    parts = np.ceil(problem.depth / (share * tile.depth))
    workgroups = parts * problem.batch * np.ceil(problem.rows / tile.rows) * np.ceil(problem.columns / tile.columns)
    products = tile.rows * tile.columns * tile.depth * min(left, 2) / 2
    fetched = (tile.rows * left + tile.columns * right) * tile.depth
    shared = (tile.rows * left * tile.across + tile.columns * right * tile.down) * tile.depth
    results = tile.rows * tile.columns * tile.depths

    def overlapped(a: Any, b: Any) -> Any:
        return (a**rates.overlap + b**rates.overlap) ** (1 / rates.overlap)

    busy = products * rates.product + shared * rates.shared_byte + fetched * rates.fetched_byte
    sides = zip((tile.rows, tile.columns), problem.operands.along_depth)
    lines = sum(side if along_depth else side * tile.depth / 64 for side, along_depth in sides)
    busy += lines * rates.fetched_line + subgroups * rates.subgroup_step
    own = products * rates.own_product + shared * rates.own_shared_byte + fetched * rates.own_fetched_byte
    own *= np.where((problem.run < problem.depth) & (problem.run % tile.depth > 0), rates.straddling, 1)
    alone = rates.step * np.where(tile.buffers > 1, rates.double_buffered, 1) + own / subgroups

    def wave(together: Any) -> Any:
        finish = overlapped(together * results * rates.result, rates.start + results * rates.own_result / subgroups)
        return (together > 0) * (share * overlapped(together * busy, alone) + finish)

    registers = np.minimum(rates.spare_registers + (results + fetched / 4 + shared / 8) / tile.threads, _MOST_REGISTERS)
    resident = np.minimum(_REGISTER_FILE // (registers * tile.threads), target.max_shared_bytes // tile.likely_bytes)
    resident = np.clip(resident, 1, _MOST_RESIDENT)
    waves, rest = np.divmod(np.ceil(workgroups / units), resident)
    outputs = problem.batch * problem.rows * problem.columns
    traffic = problem.batch * (problem.rows * left + problem.columns * right) * problem.depth + outputs * left
    main = overlapped(waves * wave(resident) + wave(rest), traffic * rates.memory_byte / units)
    merge = (tile.parts > 1) * (rates.dispatch + parts * outputs * 4 * rates.partial_byte / units)
    return np.asarray(rates.dispatch + main + merge)
