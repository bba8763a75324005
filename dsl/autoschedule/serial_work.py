"""Warns of kernels that leave so much to one thread that a call would take far longer than its user expects."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import prod

from ..ir.node import Node
from ..lower.analysis.algorithm import Algorithm, ragged_axes
from ..lower.describe.description import KernelDescription, KernelLoop, StageInstance
from ..lower.driver import Review
from ..lower.plan.loops import SEQUENTIAL_ROLES
from ..lower.plan.scatters import why_not_deterministic
from .analysis.estimates import IndexSampler, typical_sizes

# A GPU takes about 10 ms for this many dependent steps through memory.
LARGE_FOR_ONE_THREAD = 100_000
LARGE_FOR_ANY_THREAD = 1_000_000_000


def serial_work_review(algorithm: Algorithm, estimates: Mapping[str, int] | None) -> Review:
    """A written schedule has no `estimates`. Only what is large at any size is then worth a warning."""
    sampler = IndexSampler({} if estimates is None else typical_sizes(algorithm, estimates), {})

    def likely(extent: Node) -> int:
        return int(sampler(extent)) if estimates is not None and extent.is_host else max(extent.lo, min(extent.hi, 2))

    def steps(instance: StageInstance, end_early: set[KernelLoop]) -> int:
        serial = [loop for loop in instance.path if loop.role in SEQUENTIAL_ROLES and loop not in end_early]
        return prod(max(likely(loop.extent), 0) for loop in serial)

    def review(kernel: KernelDescription) -> str | None:
        end_early = _loops_that_data_ends(kernel)
        longest = max(kernel.stages, key=partial(steps, end_early=end_early))
        threads = prod(likely(loop.extent) for loop in longest.path if loop.role not in SEQUENTIAL_ROLES)
        stage, count = longest.nest.stage, steps(longest, end_early)
        if count < (LARGE_FOR_ONE_THREAD if threads == 1 else LARGE_FOR_ANY_THREAD):
            return None
        who = "one thread takes all" if threads == 1 else "each thread takes"
        is_exact = all(loop.extent.lo == loop.extent.hi for loop in longest.path)
        sizes = "" if is_exact else " at the estimated sizes"
        return f"{stage.where}: {who} {count:,} steps of {stage.name}{sizes}, because {_reason(longest)}."

    return review


def _loops_that_data_ends(kernel: KernelDescription) -> set[KernelLoop]:
    """Their extents are only limits, and say nothing of how long they run."""
    found = {path[-1] for fold, path in kernel.fold_paths.items() if fold.stopped}
    for each in kernel.stages:
        if ragged := ragged_axes(each.nest.stage):
            found.update(loop for loop in each.loops if not ragged.isdisjoint(each.nest.axes_of(loop.origin)))
    return found


def _reason(instance: StageInstance) -> str:
    stage = instance.nest.stage
    if any(loop.fold_axis for loop in instance.path):
        return "the steps of a fold run in order. If they are associative, use pu.scan or a reduction"
    if not any(axis.reduction for axis in stage.axes):
        return "its loops aren't spread over the device. Bind them, as with gpu_tile"
    if reason := why_not_deterministic(stage):
        return f"{reason}. Write a recurrence with pu.scan, or allow a reduction's steps to be regrouped with rfactor"
    directive = "rfactor" if stage.reducer and stage.accumulates else "deterministic()"
    return f"its RVars are serial loops. Spread them over the device with {directive}"
