"""Static memory planning: places temporaries in a few large allocations, called arenas, and reuses their space.

    a is alive in waves 0-1, b in 1-2, c in 2-3    becomes    a and c at offset 0, and b after them

Two buffers overlap only if there is no wave in which both are alive. A wave is the tasks between two barriers.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd

from pumice.runtime.format.program import ARENA_ALIGNMENT

from ...ir import index as ix
from ...ir.buffers import Buffer
from ...ir.node import Node, Op

# This is the largest allocation that every Vulkan device supports.
_LARGEST_ARENA = 1 << 30
# A family is buffers whose sizes are multiples of one unknown. A smaller one than this is not worth packing.
_LEAST_FAMILY = 16

Places = dict[Buffer, tuple[int, Node]]  # the arena, and the offset in it


def plan_arenas(lifetimes: Mapping[Buffer, range]) -> tuple[Places, list[Node]]:
    """Each buffer's place, and each arena's bytes. A lifetime is the waves in which a buffer is in use."""
    places: Places = {}
    arenas: list[Node] = []
    families: dict[Node, dict[Buffer, int]] = {}
    for buffer in lifetimes:
        count, unit = _as_multiple(buffer)
        families.setdefault(unit, {})[buffer] = count
    fixed = families.pop(ix.ONE, {})
    _pack(_rounded(fixed, ARENA_ALIGNMENT), ix.ONE, lifetimes, places, arenas)
    # Where nearly all sizes are multiples of one unknown, such as a batch, they pack as fixed ones do.
    for unit, counts in families.items():
        if len(counts) >= max(_LEAST_FAMILY, 0.8 * (len(lifetimes) - len(fixed))):
            # An offset is count × unit, and must be aligned. The counts are rounded up to a grain that wastes little,
            # and the unit is rounded up to supply the rest of the alignment.
            grain = min(1 << (max(counts.values()) // 128).bit_length(), ARENA_ALIGNMENT)
            whole = ix.round_up(ix.maximum(unit, 1), ARENA_ALIGNMENT // grain)
            _pack(_rounded(counts, grain), whole, lifetimes, places, arenas)
    # The remaining sizes can't be compared at build time. So each such buffer has an arena to itself while it is alive.
    free_from: dict[int, int] = {}
    for buffer in sorted((b for b in lifetimes if b not in places), key=lambda b: lifetimes[b].start):
        free = [arena for arena, wave in free_from.items() if wave <= lifetimes[buffer].start]
        arena = next((each for each in free if arenas[each] is buffer.nbytes), free[0] if free else len(arenas))
        arenas[arena : arena + 1] = [ix.maximum(buffer.nbytes, arenas[arena]) if free else buffer.nbytes]
        places[buffer], free_from[arena] = (arena, ix.ZERO), lifetimes[buffer].stop
    return places, arenas


def _as_multiple(buffer: Buffer) -> tuple[int, Node]:
    """A number and a unit whose product is the buffer's bytes, unless the call needs none of it."""
    size = buffer.size
    size = size.args[1] if size.op is Op.SELECT and size.args[2] is ix.ZERO else size
    terms, constant = ix.split_terms(size)
    factor = gcd(constant, *terms.values())
    return factor * buffer.dtype.itemsize, ix.floordiv(size, factor) if terms else ix.ONE


def _rounded(counts: Mapping[Buffer, int], grain: int) -> dict[Buffer, int]:
    return {buffer: max(-(-count // grain), 1) * grain for buffer, count in counts.items()}


def _pack(
    needs: Mapping[Buffer, int], unit: Node, lifetimes: Mapping[Buffer, range], places: Places, arenas: list[Node]
) -> None:
    """First fit, largest first: each buffer takes the lowest gap that stays free while it is alive.

    `needs` gives each buffer's size as a multiple of `unit`.
    """
    sizes: list[int] = []
    taken: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by arena and wave
    for buffer, need in sorted(needs.items(), key=lambda item: -item[1]):
        for arena in range(len(sizes) + 1):
            offset = 0
            for start, end in sorted({span for wave in lifetimes[buffer] for span in taken.get((arena, wave), ())}):
                if offset + need <= start:
                    break
                offset = max(offset, end)
            if offset == 0 or offset + need <= _LARGEST_ARENA:
                break
        sizes[arena : arena + 1] = [max([offset + need, *sizes[arena : arena + 1]])]
        places[buffer] = (len(arenas) + arena, ix.mul(unit, offset))
        for wave in lifetimes[buffer]:
            taken.setdefault((arena, wave), []).append((offset, offset + need))
    arenas += [ix.mul(unit, size) for size in sizes]
