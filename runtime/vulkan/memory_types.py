"""Choosing among a device's types of memory. The C runtime makes the same choice in pumice_memory.c.

A discrete GPU has memory of its own, so data reaches it through staging buffers that the host can map. Other devices
share the host's memory, and there the host writes directly into the buffers that kernels use. It reads them directly
too, unless they are uncached, as on AMD's APUs: uncached reads are many times slower, so kernels then write their
results into cached memory instead.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

# These are combinations of VkMemoryPropertyFlagBits. Visible memory is coherent too, so it never needs flushing.
LOCAL, VISIBLE, CACHED = 0b0001, 0b0110, 0b1110


class MemoryType(NamedTuple):
    flags: int
    heap_bytes: int

    def has(self, flags: int) -> bool:
        return self.flags & flags == flags


class MemoryChoice(NamedTuple):
    device: int  # This type holds kernels' buffers.
    host: int  # This type is the best for the host to read.
    is_unified: bool  # The host maps kernels' buffers, and kernels may use the host's type.
    reads_in_place: bool  # The host also reads kernels' buffers where they are.


def first_type(types: Mapping[int, MemoryType], *preferences: int) -> int:
    """Returns the first type that has the flags of the earliest preference that any type meets."""
    return next(index for flags in preferences for index, entry in types.items() if entry.has(flags))


def choose_memory(types: Mapping[int, MemoryType], kind: str, quirks: Collection[str]) -> MemoryChoice:
    """Vulkan promises that some type is LOCAL and that some type is VISIBLE."""
    local, host = first_type(types, LOCAL, 0), first_type(types, CACHED, VISIBLE)
    # Some drivers let the host see only a small window of the device's memory.
    roomy = {index: entry for index, entry in types.items() if entry.heap_bytes >= types[local].heap_bytes}
    shared = first_type(roomy, LOCAL | CACHED, LOCAL | VISIBLE, 0)
    is_shareable = types[shared].has(LOCAL | (VISIBLE if kind == "integrated" else CACHED))
    if kind == "discrete" or "staged_transfers" in quirks or not is_shareable:
        return MemoryChoice(local, host, is_unified=False, reads_in_place=False)
    is_slow = "uncached_memory" in quirks or (types[host].has(CACHED) and not types[shared].has(CACHED))
    return MemoryChoice(shared, host, is_unified=True, reads_in_place=not is_slow)
