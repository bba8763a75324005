"""The template for a batch of small integer scatters, such as a histogram for each tile of an image.

    counts[tile, bin] = 0
    counts[tile, image[tile, r]] += 1
    counts[tile, step] += counts[tile, step - 1]

No definition reaches beyond its own slice of the leading axes. So a workgroup computes all the definitions of one slice
in shared memory, where scattered atomics are cheap, and then writes the slice out with coalesced stores. Another such
Func that only this one reads, slice by slice, stays in shared memory beside it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod

from ...frontend.variables import Var
from ...ir.node import Op
from ...lower.analysis.algorithm import Axis, Function
from ...lower.plan.scatters import has_exact_atomics
from ...tiling.integers import ceil_power
from ..analysis.estimates import point_bytes
from ..analysis.graph import is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .pointwise import unroll_reduction

_THREADS = 256
_BYTES_PER_THREAD = 96
_MAX_STEPS = 1 << 15  # In one slice, if there are too few slices to fill the device.
_MAX_SERIAL_STEPS = 256
_UNROLLED_ROUNDS = 4


@dataclass(frozen=True)
class LocalScatter:
    funcs: Mapping[Function, Sequence[FusedNest]]  # The one that is written out comes first.
    batch_rank: int  # How many leading dimensions say which slice it is.


def match_local_scatter(context: SchedulingContext, last: FusedNest, flow: Dataflow) -> LocalScatter | None:
    """If `last` is the last definition of a Func that suits this template, it takes in the others."""
    func = last.output
    if last is not flow.writers[func][-1] or not (rank := _batch_rank(context, func, flow)):
        return None
    funcs, members = {func: flow.writers[func]}, list(flow.writers[func])
    for nest in members:  # The list grows meanwhile.
        for producer in nest.producers:
            if producer in funcs or _batch_rank(context, producer, flow) != rank:
                continue
            fits = sum(_slice_bytes(each, rank) for each in (*funcs, producer)) <= _shared_budget(context)
            if fits and all(
                each in members and _reads_own_slice(each, producer, rank) for each in flow.readers[producer]
            ):
                funcs[producer] = flow.writers[producer]
                members += funcs[producer]
    for nest in members:
        nest.fused_into = last
    return LocalScatter(funcs, rank)


def _batch_rank(context: SchedulingContext, func: Function, flow: Dataflow) -> int:
    """How many leading dimensions count the Func's slices, or 0 if it doesn't suit this template."""
    nests, sizes = flow.writers.get(func, []), context.sizes
    if not context.model.has_fast_shared_memory or is_external(func) or func.fold:
        return 0
    scatters = [nest for nest in nests if _is_scatter(nest)]
    if not scatters or len(nests) != len(func.stages) or any(nest.nested or nest.fused_into for nest in nests):
        return 0

    def is_batch(dimension: int) -> bool:
        return all(any(axis.dimension == dimension for axis in nest.axes) for nest in nests)

    rank = len(list(takewhile(is_batch, range(len(func.region)))))
    extents = [span.extent for span in func.region[rank:]]
    if not rank or not extents or any(extent.op is not Op.CONST or extent.hi < 1 for extent in extents):
        return 0
    steps = max(sizes.count(_within_slice(nest, rank)) for nest in scatters)
    fills_device = prod(sizes.shape(func)[:rank]) >= 2 * context.machine.compute_units
    if steps < _THREADS or (steps > _MAX_STEPS and not fills_device):
        return 0
    if any(sizes.count(nest.reduction_axes) > _MAX_SERIAL_STEPS for nest in nests if nest not in scatters):
        return 0
    return rank if _slice_bytes(func, rank) <= _shared_budget(context) else 0


def _slice_bytes(func: Function, batch_rank: int) -> int:
    *outer, last = [span.extent.hi for span in func.region[batch_rank:]]
    return prod(outer) * (last + 1) * point_bytes(func)


def _shared_budget(context: SchedulingContext) -> int:
    return context.target.max_shared_bytes * 3 // 4


def _reads_own_slice(reader: FusedNest, func: Function, batch_rank: int) -> bool:
    return all(call.args[:batch_rank] == reader.indices[:batch_rank] for call in reader.reads_of(func))


def _is_scatter(nest: FusedNest) -> bool:
    return (
        bool(nest.reduction_axes) and any(index.is_opaque for index in nest.indices) and has_exact_atomics(nest.stage)
    )


def _within_slice(nest: FusedNest, batch_rank: int) -> list[Axis]:
    return [axis for axis in nest.axes if axis.dimension is None or axis.dimension >= batch_rank]


def schedule_local_scatter(context: SchedulingContext, kernel: LocalScatter) -> None:
    func, rank = next(iter(kernel.funcs)), kernel.batch_rank
    # Few workgroups with large slices fit on a compute unit, so each needs more threads to hide their waiting.
    wanted = ceil_power(sum(_slice_bytes(each, rank) for each in kernel.funcs) / _BYTES_PER_THREAD)
    threads = min(max(wanted, _THREADS), context.machine.max_threads)
    copy, shape = context.schedule.stage(func.source, name=f"{func.name}_stored"), context.sizes.shape(func)
    dimensions = [LoopVar(name, extent, d >= rank) for d, (name, extent) in enumerate(zip(func.axis_names, shape))]
    copying = StageLoops(context.schedule, copy, 0, dimensions)
    row, lanes = copying.split_lanes(dimensions[-1], 4 if shape[-1] % 4 == 0 else 1)
    rounds, thread = copying.split(copying.fuse([*dimensions[rank:-1], row], "held"), threads, "thread", "round")
    copying.stage.compute_root()
    copying.bind(dimensions[:rank], [thread], [rounds], vectorized=lanes)
    for each, nests in kernel.funcs.items():
        shared = context.schedule[each.source].compute_at(copying.stage, dimensions[rank - 1].var).store_in("shared")
        *outer, length = context.sizes.shape(each)[rank:]
        if outer and length < 32 and length % 2 == 0:  # Its columns would share a few banks.
            shared.pad_storage(Var(each.axis_names[-1]), 1)
        for nest in nests:
            _spread_over_workgroup(context, nest, _within_slice(nest, rank), threads)
    context.graph.choices.subjects[copy.name] = context.tuning_key(kernel.funcs[func][-1])


def _spread_over_workgroup(context: SchedulingContext, nest: FusedNest, axes: list[Axis], threads: int) -> None:
    loops = context.loops(nest)
    if not _is_scatter(nest):
        serial, unrolled = unroll_reduction(context, nest, loops, 1)
        loops.bind([], loops.over(axis for axis in context.layouts.output_axes(nest) if axis in axes), serial, unrolled)
        return
    loops.stage.atomic()
    steps = loops.fuse(loops.over(axis for axis in axes if axis.dimension is None), "steps")
    rounds, thread = loops.split(steps, threads, "thread", "round")
    rounds, burst = loops.split(rounds, min(rounds.extent, _UNROLLED_ROUNDS), "burst")
    loops.bind([], [thread], [rounds], [burst])
