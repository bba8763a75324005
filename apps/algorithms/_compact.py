"""Stream compaction: each element that is kept moves to the position that counts the kept ones before it."""

from __future__ import annotations

import pumice as pu

from ._counting import BALLOT, bits_below, ceil_div, checked_shape, sums_before


def compact(values: pu.Source, keep: pu.Source) -> tuple[pu.Func, pu.Func]:
    """The vector `values[keep]` of NumPy, and how many elements that has, as an i32 of rank 0.

    `values` and `keep` are vectors of one length, and an element is kept where `keep` isn't zero. The host can't know
    the count, so the result is as long as `values`, and is zero from the count on. `values` may hold tuples.
    """
    shape = checked_shape("compact", values, keep)
    if len(shape) != 1 or len(keep.dtypes) != 1:
        raise pu.DefinitionError(
            f"compact takes vectors, and one flag for each element, but {keep.name} has the shape {shape} and holds "
            f"{len(keep.dtypes)} value(s); define a Func that reads it along one axis"
        )
    (length,), name, i = shape, f"{values.name}_kept", pu.Var("i")
    lane, r = pu.RVar("lane", BALLOT), pu.RVar("r", length)
    ballots = pu.Func(f"{name}_ballots", (ceil_div(length, BALLOT),))
    is_kept = pu.cast(pu.bool_, pu.constant_exterior(keep, 0)[BALLOT * i + lane])
    ballots[i] = pu.sum(pu.cast(pu.u32, is_kept) << pu.cast(pu.u32, lane), lane)
    counts = pu.Func(f"{name}_count", ballots.shape)
    counts[i] = pu.cast(pu.i32, pu.popcount(ballots[i]))
    before, count = sums_before(counts, (i,), 0, levels=2)

    kept, ballot = pu.Func(name, shape, values.value_types), ballots[r // BALLOT]
    kept[i] = (0,) * len(values.value_types)
    place = pu.clamp(before[r // BALLOT] + bits_below(ballot, r % BALLOT), 0, length - 1)
    kept[place] = pu.when(ballot >> pu.cast(pu.u32, r % BALLOT) & 1 == 1, values[r])
    return kept, count
