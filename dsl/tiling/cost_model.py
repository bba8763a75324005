"""An analytical model of how long a tiled matrix product takes, which ranks the tiles that fit a target.

It has the usual three parts.

- **One step of the main loop** has a latency, which is how long one workgroup would take alone, and a throughput cost,
  which is how long it occupies its compute unit. The workgroups on a unit hide each other's latency, until the sum of
  their throughput costs takes over.
- **Occupancy** is how many workgroups a unit holds at once, given their registers and shared memory.
- **Wave quantisation**: the workgroups run in waves of that many on each unit, and the last wave may be part empty.

So a large product gets the largest tile, which loads least for each multiplication. A small one gets a tile that makes
about one workgroup for each unit. One with a small result and a long K is split along K. The constants are the
`MatmulRates` of the device model. A product with a streamed operand has its own model, in `streamed_cost_model.py`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.device_model import MatmulRates, StreamedRates
from pumice.runtime.target import Target

from ..lower.describe.sum_lengths import LONGEST_CHAIN
from ..lower.emit.tile_occupancy import MIN_K_TILES_TO_FETCH_TWO
from ..lower.emit.tile_streaming import MIN_K_TILES_TO_UNROLL
from .candidates import CROWDED_TILE, ConfigTable, MatmulConfig, fitting_configs
from .resources import THREAD_PATCH, MatmulProblem
from .streamed_cost_model import estimate_streamed_nanoseconds

# A tile that leaves the driver no spare register is this much slower than its size suggests.
_CROWDING = 1.15


@lru_cache(maxsize=1024)
def ranked_configs(problem: MatmulProblem, target: Target, count: int, may_split: bool = True) -> list[MatmulConfig]:
    """The `count` most promising, with the best first. There are none if the target is too small for any tile."""
    return rank_by_rates(problem, target, rates_for(problem, target), count, may_split)


def rates_for(problem: MatmulProblem, target: Target) -> MatmulRates | StreamedRates:
    model, operands = target.model, problem.operands
    return model.streamed_rates if operands.is_streamed else model.matmul_rates(operands.unit is not None)


def rank_by_rates(
    problem: MatmulProblem, target: Target, rates: MatmulRates | StreamedRates, count: int, may_split: bool = True
) -> list[MatmulConfig]:
    return fastest(*timed_configs(problem, target, rates, may_split), count)


def fastest(table: ConfigTable, times: NDArray[np.float64], count: int) -> list[MatmulConfig]:
    return [table.configs[n] for n in np.argsort(times, kind="stable")[:count] if np.isfinite(times[n])]


@lru_cache(maxsize=32)
def timed_configs(
    problem: MatmulProblem, target: Target, rates: MatmulRates | StreamedRates, may_split: bool = True
) -> tuple[ConfigTable, NDArray[np.float64]]:
    """The tiles that fit the target, and their nanoseconds. One that doesn't suit this problem takes forever."""
    table = fitting_configs(problem.operands, target)
    is_useful = (table.splits == 1) | (may_split & (problem.depth >= 2 * table.splits * table.depth))
    if isinstance(rates, StreamedRates):
        times = estimate_streamed_nanoseconds(problem, table, target, rates)
        # A second buffer needs an unrolled loop, and a single wave of workgroups doesn't repay fetching its long code.
        tiles = problem.batch * np.ceil(problem.rows / table.rows) * np.ceil(problem.columns / table.columns)
        can_unroll = problem.is_plain & (problem.depth >= MIN_K_TILES_TO_UNROLL * table.depth)
        is_useful &= (table.buffers == 1) | (can_unroll & (tiles > target.compute_units))
    else:
        times = estimate_nanoseconds(problem, table, target, rates)
        if not problem.is_plain or problem.depth < MIN_K_TILES_TO_FETCH_TWO * CROWDED_TILE.depth:
            is_useful &= ~table.is_crowded
    if not target.model.tolerated_spills:
        for may_spill in _has_long_sums(problem, table), _holds_whole_k_tile(problem, table, target):
            if (is_safe := is_useful & ~may_spill).any():
                is_useful = is_safe
    return table, np.where(is_useful, times, np.inf)


def _has_long_sums(problem: MatmulProblem, tile: ConfigTable) -> NDArray[np.bool_]:
    """Whether a workgroup's share of K is so long that lowering adds a second set of sums, which takes registers."""
    unit = problem.operands.unit
    additions = np.ceil(problem.depth / (tile.splits * tile.depth)) * tile.depth / (unit.depth if unit else 1)
    return np.asarray((additions > LONGEST_CHAIN) & (not problem.operands.is_integer))


def _holds_whole_k_tile(problem: MatmulProblem, tile: ConfigTable, target: Target) -> NDArray[np.bool_]:
    """Whether a thread could end up with too many operands in registers, because the main loop has only one step.

    With no loop around it, a driver may move the arithmetic into the epilogue's branch, and leave all its loads before.
    """
    held = tile.rows / (tile.subgroups_down * THREAD_PATCH[0]) + tile.columns / (
        tile.subgroups_across * THREAD_PATCH[1]
    )
    is_one_step = (problem.depth <= tile.splits * tile.depth) & (problem.operands.unit is None)
    return np.asarray(is_one_step & (held * tile.depth > target.model.max_loads_per_thread))


def estimate_nanoseconds(
    problem: MatmulProblem, tile: ConfigTable, target: Target, rates: MatmulRates
) -> NDArray[np.float64]:
    """The time of the whole product with each row of the table. Every variable here is an array over those rows."""
    (a_size, b_size), model, units = problem.operands.itemsizes, target.model, target.compute_units
    subgroups = tile.threads / 32

    def overlapped(a: Any, b: Any) -> Any:
        return (a**rates.overlap + b**rates.overlap) ** (1 / rates.overlap)

    # What a workgroup does in one step. An 8-bit multiplication counts as half of one.
    multiplies = tile.rows * tile.columns * tile.depth * min(a_size, 2) / 2
    global_bytes = (tile.rows * a_size + tile.columns * b_size) * tile.depth
    shared_bytes = tile.rows * a_size * tile.subgroups_across * tile.depth
    shared_bytes += tile.columns * b_size * tile.subgroups_down * tile.depth
    sides = zip((tile.rows, tile.columns), problem.operands.is_k_major or (True, True))
    global_lines = sum(side if is_k_major else side * tile.depth / 64 for side, is_k_major in sides)
    results = tile.rows * tile.columns * tile.subgroups_along_k

    throughput = multiplies * rates.multiply + shared_bytes * rates.shared_byte + global_bytes * rates.global_byte
    throughput += global_lines * rates.global_line + subgroups * rates.subgroup_step
    waiting = multiplies * rates.multiply_latency + shared_bytes * rates.shared_byte_latency
    waiting += global_bytes * rates.global_byte_latency
    straddles = (problem.innermost_depth < problem.depth) & (problem.innermost_depth % tile.depth > 0)
    waiting *= np.where(straddles, rates.straddling, 1)
    latency = rates.step_latency * np.where(tile.buffers > 1, rates.double_buffering, 1) + waiting / subgroups

    steps = np.ceil(np.ceil(problem.depth / tile.splits) / tile.depth)
    splits = np.ceil(problem.depth / (steps * tile.depth))
    workgroups = splits * problem.batch * np.ceil(problem.rows / tile.rows) * np.ceil(problem.columns / tile.columns)

    def wave(resident: Any) -> Any:
        """The time that a compute unit takes to run this many workgroups together."""
        epilogue_latency = rates.start_latency + results * rates.result_latency / subgroups
        epilogue = overlapped(resident * results * rates.result, epilogue_latency)
        return np.where(resident > 0, steps * overlapped(resident * throughput, latency) + epilogue, 0)

    registers = rates.spare_registers + (results + global_bytes / 4 + shared_bytes / 8) / tile.threads
    by_registers = model.registers_per_unit // (np.minimum(registers, model.registers_per_thread) * tile.threads)
    by_shared_memory = max(model.shared_bytes_per_unit, target.max_shared_bytes) // tile.shared_bytes
    occupancy = np.clip(np.minimum(by_registers, by_shared_memory), 1, model.workgroups_per_unit)
    full_waves, last_wave = np.divmod(np.ceil(workgroups / units), occupancy)

    # However it is tiled, a product must read its operands and write its result once.
    outputs = problem.batch * problem.rows * problem.columns
    traffic = problem.batch * (problem.rows * a_size + problem.columns * b_size) * problem.depth + outputs * a_size
    main = overlapped(full_waves * wave(occupancy) + wave(last_wave), traffic * rates.memory_byte / units)
    merge = np.where(tile.splits > 1, rates.dispatch + splits * outputs * 4 * rates.split_k_byte / units, 0)
    # Without matrix units, a tile is also crowded once its sums take half of all the unit's registers.
    fills_unit = model.delays_prefetches and problem.operands.unit is None and 2 * results >= model.registers_per_unit
    return np.asarray(rates.dispatch + main * np.where(tile.is_crowded | fills_unit, _CROWDING, 1) + merge)
