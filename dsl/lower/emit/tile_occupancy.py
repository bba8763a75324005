"""What a tile on matrix units can do about the latency of memory, given how it fills its compute unit.

Where many threads share a unit, some compute while others wait, and every extra register would only make them fewer.
A large tile leaves room for few threads. It has registers to spare, and must have its own loads in flight for longer.
"""

from __future__ import annotations

from dataclasses import dataclass

from pumice.runtime.target import Target

# Fetching two K-tiles ahead triples the code of the main loop, which pays only if that is long and the tile is large.
MIN_K_TILES_TO_FETCH_TWO = 12
_MIN_SUMS_TO_FETCH_TWO = 48
# What an epilogue needs for the values and the addresses of the strip that it is working on.
_EPILOGUE_REGISTERS = 24


@dataclass(frozen=True)
class TileOccupancy:
    target: Target
    threads: int
    sums: int  # in each thread
    staged_bytes: int

    @property
    def workgroups_by_shared_memory(self) -> int:
        return max(self.target.model.shared_bytes_per_unit, self.target.max_shared_bytes) // max(self.staged_bytes, 1)

    @property
    def has_few_threads(self) -> bool:
        """Whether a unit holds too few to hide latency. A thread has about twice as many registers as sums."""
        model = self.target.model
        by_registers = model.registers_per_unit // (2 * self.sums * self.threads)
        return min(by_registers, self.workgroups_by_shared_memory) * self.threads < model.busy_threads_per_unit

    @property
    def _registers(self) -> int:
        model = self.target.model
        limit = min(model.registers(self.target.subgroup_size), model.registers_per_unit // self.threads)
        return limit - model.reserved_registers

    @property
    def epilogue_registers(self) -> int:
        """How many can hold the epilogue's loads: about what the main loop's operands took."""
        free = self._registers - self.target.model.accumulator_copies * self.sums - _EPILOGUE_REGISTERS
        return min(3 * self.sums // 4, free) if self.has_few_threads else 0

    def can_fetch_two_ahead(self, k_tile_bytes: int) -> bool:
        """Whether to have two K-tiles in flight, in two sets of registers, and to keep the driver from moving them.

        A driver that delays prefetches does so when it is short of registers, for the tile itself or for one more
        workgroup. A tile whose sums take exactly half of the unit's registers is safe from both, and runs faster when
        the driver is left to place its loads.
        """
        model, prefetched = self.target.model, -(-k_tile_bytes // (4 * self.threads))
        is_at_risk = model.delays_prefetches and 2 * self.sums * self.threads != model.registers_per_unit
        has_room = self.sums + 2 * prefetched <= 3 * (self._registers + 1) // 4
        return is_at_risk and has_room and self.has_few_threads and self.sums >= _MIN_SUMS_TO_FETCH_TWO
