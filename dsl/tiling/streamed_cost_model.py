"""How long a product takes if its right operand is streamed, which ranks the tiles of such a product.

It has the waves of `cost_model.py`, but little passes through shared memory here, and other things set the pace:

- A compute unit has a few **schedulers**, each with its own matrix unit and registers. The subgroups on a scheduler
  take turns to issue instructions, so the fullest scheduler decides.
- Each step waits for the left operand's next K-tile, which takes longer if that operand is too large for the cache.
  A driver that is short of registers issues those loads later, and so hides less of that.

A wave takes a little longer than the greater of the two. The constants are the `StreamedRates` of the device model.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.device_model import StreamedRates
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from .candidates import ConfigTable
from .resources import PREFETCH_REGISTERS, RING_REGISTERS, MatmulProblem

_SCHEDULERS = 4
_FRAGMENT_REGISTERS = 4
_DOUBLE_BUFFERING = 0.94  # The factor on a tile that has one barrier in a step, and hides that behind its products.
_OVERLAP = 5  # Two times overlap as (a^p + b^p)^(1/p) with this p, which is a little more than the longer one.


def estimate_streamed_nanoseconds(
    problem: MatmulProblem, tile: ConfigTable, target: Target, rates: StreamedRates
) -> NDArray[np.float64]:
    """The time of the whole product with each row of the table. Every variable here is an array over those rows."""
    unit, model, units = problem.operands.unit, target.model, target.compute_units
    assert unit is not None
    subgroups, itemsize = tile.threads // target.subgroup_size, unit.operand.itemsize
    # A subgroup's part of a K-tile, in fragments.
    high, wide = tile.rows / (tile.subgroups_down * unit.rows), tile.columns / (tile.subgroups_across * unit.columns)
    deep = tile.depth / (tile.subgroups_along_k * unit.depth)

    sums = tile.rows * tile.columns * tile.subgroups_along_k / tile.threads
    prefetched = tile.rows * tile.depth * itemsize / (CHUNK_BYTES * tile.threads) * PREFETCH_REGISTERS
    registers = rates.base_registers + sums + prefetched + wide * RING_REGISTERS + deep * rates.step_registers
    # If subgroups split K, the driver loads all rows of left fragments at once, which takes more registers.
    registers += np.where(tile.subgroups_along_k > 1, (high - 1) * deep * _FRAGMENT_REGISTERS, 0)
    scheduler_registers = model.registers_per_unit // (_SCHEDULERS * target.subgroup_size)
    available = np.minimum(scheduler_registers // np.ceil(subgroups / _SCHEDULERS), model.registers_per_thread)

    steps = np.ceil(np.ceil(problem.depth / tile.splits) / tile.depth)
    splits = np.ceil(problem.depth / (steps * tile.depth))
    # The last K-tile of an unsplit sum skips the multiplications that lie beyond it, but not its barriers.
    steps = np.where(tile.splits > 1, steps, (steps + problem.depth / tile.depth) / 2)
    workgroups = splits * problem.batch * np.ceil(problem.rows / tile.rows) * np.ceil(problem.columns / tile.columns)

    # A convolution reads each element of its image for several taps, but only the first read misses the cache.
    left_bytes = problem.batch * problem.rows * problem.innermost_depth * itemsize
    miss_rate = left_bytes**2 / (left_bytes**2 + (rates.cache_bytes * units) ** 2)
    memory_latency = rates.memory_latency + np.maximum(registers - available, 0) * rates.crowding_latency
    issuing_step = deep * wide * (high * rates.multiply + rates.fragment_load) + rates.step
    issuing = steps * issuing_step + sums * rates.result
    waiting = steps * (issuing_step * rates.exposed_issue + rates.step_latency + miss_rate * memory_latency)
    waiting += rates.start_latency + sums * rates.result_latency

    def wave(resident: Any) -> Any:
        """The time that a compute unit takes to run this many workgroups together."""
        time = _overlapped(np.ceil(resident * subgroups / _SCHEDULERS) * issuing, waiting)
        barriers = np.where((resident == 1) & (subgroups > _SCHEDULERS), rates.lone_workgroup, 1)
        return np.where(resident > 0, time * np.where(tile.buffers > 1, _DOUBLE_BUFFERING, barriers), 0)

    def all_waves(registers: Any) -> Any:
        on_each_scheduler = scheduler_registers // np.minimum(registers, model.registers_per_thread)
        occupancy = np.clip(_SCHEDULERS * on_each_scheduler // subgroups, 1, model.workgroups_per_unit)
        full_waves, last_wave = np.divmod(np.ceil(workgroups / units), occupancy)
        return full_waves * wave(occupancy) + wave(last_wave)

    # Only the driver knows the true count of registers, so a tile that is fast only if they just fit is a poor bet.
    waves = (all_waves(registers) + all_waves(registers + rates.register_margin)) / 2
    outputs = problem.batch * problem.rows * problem.columns
    traffic = left_bytes + (problem.batch * problem.columns * problem.depth + outputs) * itemsize
    main = _overlapped(waves, traffic * rates.memory_byte / units)
    merge = np.where(tile.splits > 1, rates.dispatch + splits * outputs * 4 * rates.split_k_byte / units, 0)
    return np.asarray(rates.dispatch + main + merge)


def _overlapped(a: Any, b: Any) -> Any:
    return (a**_OVERLAP + b**_OVERLAP) ** (1 / _OVERLAP)
