"""Programs that depend on their data, and the standard library, all with no schedule written."""

from __future__ import annotations

import pumice as pu

from ..data_dependent import scattering
from ..registry import Case, benchmark


@benchmark("sort")
def sort(target: pu.Target) -> Case:
    """A stable sort of random u32 keys."""
    return scattering.sort_case(1 << (14 if target.is_cpu else 22))


@benchmark("compact")
def compact(target: pu.Target) -> Case:
    """The positive elements of a vector, by `compact`."""
    return scattering.compaction_case(1 << (16 if target.is_cpu else 24), by_hand=False)


@benchmark("compact_by_scan")
def compact_by_scan(target: pu.Target) -> Case:
    """The same, written as a scan and an assigning scatter."""
    return scattering.compaction_case(1 << (16 if target.is_cpu else 24), by_hand=True)


@benchmark("scattered_sum")
def scattered_sum(target: pu.Target) -> Case:
    """Floats added at random places, with the same result on every run."""
    return scattering.scattered_sum_case(*((1 << 16, 1 << 14) if target.is_cpu else (1 << 22, 1 << 20)))
