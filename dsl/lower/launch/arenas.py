"""Plans temporaries into arenas, so that buffers that are never alive together share memory."""

from __future__ import annotations

from collections.abc import Mapping

from pumice.runtime.program import ARENA_ALIGNMENT

from ...ir import index as ix
from ...ir.node import Node, Op
from ...ir.statements import Buffer

# Vulkan guarantees no larger allocation.
_LARGEST_ARENA = 1 << 30


def plan_arenas(lifetimes: Mapping[Buffer, range]) -> tuple[dict[Buffer, tuple[int, int]], list[Node]]:
    """Each buffer's arena and offset, and each arena's bytes. A lifetime is the waves in which a buffer is in use."""
    places: dict[Buffer, tuple[int, int]] = {}
    sizes = [
        ix.const(size) for size in _pack_fixed({b: w for b, w in lifetimes.items() if b.size.op is Op.CONST}, places)
    ]
    # Sizes unknown until the call can't be packed side by side, but each can take over a whole arena.
    free_from: dict[int, int] = {}
    for buffer in sorted((b for b in lifetimes if b not in places), key=lambda b: lifetimes[b].start):
        free = [arena for arena, wave in free_from.items() if wave <= lifetimes[buffer].start]
        arena = next((each for each in free if sizes[each] is buffer.nbytes), free[0] if free else len(sizes))
        sizes[arena : arena + 1] = [ix.maximum(buffer.nbytes, sizes[arena]) if free else buffer.nbytes]
        places[buffer], free_from[arena] = (arena, 0), lifetimes[buffer].stop
    return places, sizes


def _pack_fixed(lifetimes: Mapping[Buffer, range], places: dict[Buffer, tuple[int, int]]) -> list[int]:
    """Largest first, each in the lowest gap that the buffers alive with it leave."""
    sizes: list[int] = []
    taken: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by arena and wave
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.nbytes.value):
        need = max(-(-buffer.nbytes.value // ARENA_ALIGNMENT), 1) * ARENA_ALIGNMENT
        for arena in range(len(sizes) + 1):
            offset = 0
            for start, end in sorted({span for wave in lifetimes[buffer] for span in taken.get((arena, wave), ())}):
                if offset + need <= start:
                    break
                offset = max(offset, end)
            if offset == 0 or offset + need <= _LARGEST_ARENA:
                break
        sizes[arena : arena + 1] = [max([offset + need, *sizes[arena : arena + 1]])]
        places[buffer] = (arena, offset)
        for wave in lifetimes[buffer]:
            taken.setdefault((arena, wave), []).append((offset, offset + need))
    return sizes
