"""The template for a batch of small integer scatters, such as a histogram for each tile of an image.

    counts[tile, bin] = 0
    counts[tile, image[tile, r]] += 1
    counts[tile, step] += counts[tile, step - 1]

No definition reaches beyond its own slice of the leading axes. So a workgroup computes all the definitions of one slice
in shared memory, where scattered atomics are cheap, and then writes the slice out with coalesced stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod

from ...frontend.variables import Var
from ...ir.node import Op
from ...lower.analysis.algorithm import Axis
from ...lower.plan.scatters import has_exact_atomics
from ..analysis.estimates import point_bytes
from ..analysis.graph import is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .pointwise import unroll_reduction

_THREADS = 256
_MAX_STEPS = 1 << 15  # In one slice, if there are too few slices to fill the device.
_MAX_SERIAL_STEPS = 256
_UNROLLED_ROUNDS = 4


@dataclass(frozen=True)
class LocalScatter:
    nests: Sequence[FusedNest]  # One for each definition of the Func.
    batch_rank: int  # How many leading dimensions say which slice it is.


def match_local_scatter(context: SchedulingContext, last: FusedNest, flow: Dataflow) -> LocalScatter | None:
    """If `last` is the last definition of a Func that suits this template, it takes in the others."""
    func, nests, sizes = last.output, flow.writers[last.output], context.sizes
    if not context.model.has_fast_shared_memory or last is not nests[-1] or is_external(func) or func.fold:
        return None
    scatters = [nest for nest in nests if _is_scatter(nest)]
    if not scatters or len(nests) != len(func.stages) or any(nest.nested or nest.fused_into for nest in nests):
        return None

    def is_batch(dimension: int) -> bool:
        return all(any(axis.dimension == dimension for axis in nest.axes) for nest in nests)

    rank = len(list(takewhile(is_batch, range(len(func.region)))))
    extents = [span.extent for span in func.region[rank:]]
    if not rank or not extents or any(extent.op is not Op.CONST or extent.hi < 1 for extent in extents):
        return None
    padded = prod(extent.hi for extent in extents[:-1]) * (extents[-1].hi + 1)
    if padded * point_bytes(func) > context.target.max_shared_bytes * 3 // 4:
        return None
    steps = max(sizes.count(_within_slice(nest, rank)) for nest in scatters)
    fills_device = prod(sizes.shape(func)[:rank]) >= 2 * context.machine.compute_units
    if steps < _THREADS or (steps > _MAX_STEPS and not fills_device):
        return None
    if any(sizes.count(nest.reduction_axes) > _MAX_SERIAL_STEPS for nest in nests if nest not in scatters):
        return None
    for nest in nests:
        nest.fused_into = last
    return LocalScatter(nests, rank)


def _is_scatter(nest: FusedNest) -> bool:
    return (
        bool(nest.reduction_axes) and any(index.is_opaque for index in nest.indices) and has_exact_atomics(nest.stage)
    )


def _within_slice(nest: FusedNest, batch_rank: int) -> list[Axis]:
    return [axis for axis in nest.axes if axis.dimension is None or axis.dimension >= batch_rank]


def schedule_local_scatter(context: SchedulingContext, kernel: LocalScatter) -> None:
    func, rank, threads = kernel.nests[0].output, kernel.batch_rank, min(_THREADS, context.machine.max_threads)
    copy, shape = context.schedule.stage(func.source, name=f"{func.name}_stored"), context.sizes.shape(func)
    dimensions = [LoopVar(name, extent, d >= rank) for d, (name, extent) in enumerate(zip(func.axis_names, shape))]
    copying = StageLoops(context.schedule, copy, 0, dimensions)
    row, lanes = copying.split_lanes(dimensions[-1], 4 if shape[-1] % 4 == 0 else 1)
    rounds, thread = copying.split(copying.fuse([*dimensions[rank:-1], row], "held"), threads, "thread", "round")
    copying.stage.compute_root()
    copying.bind(dimensions[:rank], [thread], [rounds], vectorized=lanes)
    shared = context.schedule[func.source].compute_at(copying.stage, dimensions[rank - 1].var).store_in("shared")
    if len(shape) > rank + 1 and shape[-1] < 32 and shape[-1] % 2 == 0:  # Its columns would share a few banks.
        shared.pad_storage(Var(func.axis_names[-1]), 1)
    for nest in kernel.nests:
        _spread_over_workgroup(context, nest, _within_slice(nest, rank), threads)
    context.graph.choices.subjects[copy.name] = context.tuning_key(kernel.nests[-1])


def _spread_over_workgroup(context: SchedulingContext, nest: FusedNest, axes: list[Axis], threads: int) -> None:
    loops = context.loops(nest)
    if not _is_scatter(nest):
        serial, unrolled = unroll_reduction(context, nest, loops, 1)
        loops.bind([], loops.over(axis for axis in axes if not axis.reduction), serial, unrolled)
        return
    loops.stage.atomic()
    steps = loops.fuse(loops.over(axis for axis in axes if axis.dimension is None), "steps")
    rounds, thread = loops.split(steps, threads, "thread", "round")
    rounds, burst = loops.split(rounds, min(rounds.extent, _UNROLLED_ROUNDS), "burst")
    loops.bind([], [thread], [rounds], [burst])
