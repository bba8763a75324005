"""What sorting and compaction share: both count the elements that go before each one, and then scatter it there.

They count by ballots. One u32 holds a bit for each of 32 neighbours, so `popcount` counts any set of them at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

BALLOT = 32  # elements
# Counts are summed in blocks of this many.
_FAN = 32

# Gives the value at a position along one axis. Other axes are Vars, or are fixed by whoever made it.
Reader = Callable[[Any], Any]


def checked_shape(caller: str, main: object, *others: object) -> tuple[Any, ...]:
    """The shape that these arguments share."""
    shapes = []
    for each in (main, *others):
        if not isinstance(each, pu.Source):
            raise pu.DefinitionError(f"{caller} takes Inputs or Funcs with shapes, not {each!r:.60}")
        shapes.append(each.shape)
        if [*map(str, each.shape)] != [*map(str, shapes[0])]:
            raise pu.DefinitionError(
                f"{caller} needs arrays of one shape, but {each.name}'s is {each.shape}, not {shapes[0]}"
            )
    return tuple(shapes[0])


def ceil_div(count: Any, size: int) -> Any:
    return (count + size - 1) // size


def bits_below(ballot: pu.Expr, position: Any) -> pu.Expr:
    """How many of a ballot's bits are set below `position`, which may lie beyond either end."""
    above = pu.cast(pu.u32, 0xFFFFFFFF) << pu.cast(pu.u32, pu.maximum(position, 0))
    return pu.cast(pu.i32, pu.popcount(ballot & ~above))


def sums_before(counts: pu.Func, indices: Sequence[pu.Var], axis: int, levels: int) -> tuple[pu.Func, pu.Func]:
    """The exclusive running sums of `counts` along an axis, and its totals, which lack that axis.

    Each of `levels` sums blocks of the level below. Every result then adds up what precedes it in its block, on its
    own. That repeats a little work, but no thread waits for a chain of stores as in `pu.scan`, so it is quick.
    """
    shape, at, length = counts.shape, indices[axis], counts.shape[axis]
    others = (*indices[:axis], *indices[axis + 1 :])

    def key(position: Any) -> tuple[Any, ...]:
        return (*indices[:axis], position, *indices[axis + 1 :])

    before = pu.Func(f"{counts.name}_before", shape)
    if levels == 0 or (isinstance(length, int) and length <= _FAN):
        total, step = pu.Func(f"{counts.name}_total", (*shape[:axis], *shape[axis + 1 :])), pu.RVar("step", length)
        total[others] = pu.sum(counts[key(step)], step)
        before[key(at)] = pu.sum(pu.select(step < at, counts[key(step)], 0), step)
        return before, total
    padded, step = pu.constant_exterior(counts, 0), pu.RVar("step", _FAN)
    blocks = pu.Func(f"{counts.name}_blocks", (*shape[:axis], ceil_div(length, _FAN), *shape[axis + 1 :]))
    blocks[key(at)] = pu.sum(padded[key(_FAN * at + step)], step)
    before_block, total = sums_before(blocks, indices, axis, levels - 1)
    # This sum is written out, so that one thread does all of it, and its neighbouring results share their loads.
    in_block = sum(pu.select(n < at % _FAN, padded[key(at // _FAN * _FAN + n)], 0) for n in range(_FAN - 1))
    before[key(at)] = before_block[key(at // _FAN)] + in_block
    return before, total
