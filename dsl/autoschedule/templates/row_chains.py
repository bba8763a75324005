"""The row chain template, for stages that each read anywhere along a row of the one before, but never in another row.

    first[row, i] = x[row, i ^ 1] + x[row, i]
    second[row, i] = first[row, i ^ 2] - first[row, i]
    out[row, i] = second[row, 1023 - i] * second[row, i]

No tile of `out` needs less than a whole row of its producers, so the stencil template can't fuse them. But a row is
small. A workgroup takes one or a few rows through all the stages in shared memory, and only the ends of the chain touch
device memory. Transforms, sorting networks and permutations along an axis have this form.

The "row" may have several dimensions, and needn't be contiguous: it is whatever isn't passed through unchanged. A stage
that is a butterfly has its results unrolled, so that they are computed together in registers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from ...frontend.variables import Var
from ...lower.analysis.algorithm import Axis, Function
from ...tiling.integers import ceil_div, floor_power
from ..analysis.butterflies import Butterfly
from ..analysis.estimates import fixed_extent, point_bytes
from ..analysis.graph import is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from ..analysis.permutations import reads_permuted
from ..choices import Decision
from ..machine import CACHE_LINE_BYTES, SECTOR_BYTES, count_instructions
from .context import SchedulingContext
from .loops import LoopVar, StageLoops

_BANK_BYTES = 128  # What shared memory delivers at once, if no two threads meet in a bank.
_MOST_PADDING = 16
_POINTS_PER_THREAD = 4  # In a stage that is no butterfly.
_MOST_INSTRUCTIONS = 400  # In such a stage, whose code is unrolled for each of a thread's points.
_LONGEST_ROW = 1 << 14

# For each nest of a chain, the axes that count rows. They correspond to each other by position.
RowAxes = Mapping[FusedNest, Sequence[Axis]]


@dataclass(frozen=True)
class RowChain:
    row_axes: RowAxes  # The consumer that heads the kernel comes first. In it, these axes are in the order of memory.
    rows_per_workgroup: int  # They are neighbours along the last of the row axes.


def match_row_chain(context: SchedulingContext, last: FusedNest, flow: Dataflow) -> RowChain | None:
    """Takes in producers for as long as their rows fit in shared memory. A butterfly matches even without any."""
    if not _is_pure(last):
        return None
    chain: RowAxes = {last: [axis for axis in context.layouts.output_axes(last) if not _is_unrolled(last, axis)]}
    waiting = last.producers if context.model.has_fast_shared_memory else []
    while waiting:
        func = max(waiting, key=lambda each: context.graph.position.get(each, -1))  # Its readers are decided by now.
        waiting = [each for each in waiting if each is not func]
        longer = _extended(context, chain, func, flow)
        if longer is not None and _fits(context, longer, _fewest_rows(context, longer)):
            chain = longer
            waiting += flow.fusable[func].producers
    producers = list(chain)[1:]
    mixes_rows = any(
        reads_permuted(context.sizes, reader.stage, producer.output) for reader in chain for producer in producers
    )
    fills_device = context.sizes.count(chain[last]) >= context.machine.compute_units
    if not (mixes_rows and fills_device) and not any(nest.butterfly for nest in chain):
        return None
    for producer in producers:
        producer.fused_into = last
    return RowChain(chain, _rows_per_workgroup(context, chain) if producers else 1)


def _is_pure(nest: FusedNest) -> bool:
    return len(nest.output.stages) == 1 and nest.output is nest.stage.function and not nest.nested


def _is_unrolled(nest: FusedNest, axis: Axis) -> bool:
    butterfly = nest.butterfly
    return butterfly is not None and butterfly.axis is axis


def _extended(context: SchedulingContext, chain: RowAxes, func: Function, flow: Dataflow) -> RowAxes | None:
    """The chain with the nest of `func` added, and with only those row axes left that all its reads pass through."""
    producer, readers = flow.fusable.get(func), flow.readers[func]
    if producer is None or producer.fused_into is not None or not _is_pure(producer):
        return None
    if is_external(func) or func.fold or next(iter(chain)).output.fold or any(each not in chain for each in readers):
        return None
    if not producer.butterfly and count_instructions(producer.expressions) > _MOST_INSTRUCTIONS:
        return None
    reads_reduction = any(nest.reduction_axes for each in producer.producers for nest in flow.writers.get(each, ()))
    if reads_reduction and not any(nest.butterfly for nest in (*chain, producer)):
        return None  # The normalization template may make one kernel of it and the reduction.
    passed: dict[int, Axis] = {}
    for position in range(len(chain[readers[0]])):
        reads = [(chain[reader][position].var, call.args) for reader in readers for call in reader.reads_of(func)]
        uses = {tuple((d, index is var) for d, index in enumerate(args) if var in index.free) for var, args in reads}
        match list(uses):
            case [[(dimension, True)]]:
                axis = next(axis for axis in producer.axes if axis.dimension == dimension)
                if not _is_unrolled(producer, axis):
                    passed[position] = axis
    kept = {nest: [axes[position] for position in passed] for nest, axes in chain.items()}
    return kept | {producer: list(passed.values())}


def _row_length(nest: FusedNest, chain: RowAxes) -> int | None:
    """The points in one row, if that is a constant."""
    extents = [fixed_extent(axis) for axis in nest.axes if axis not in chain[nest]]
    return None if None in extents else prod(extent or 0 for extent in extents)


def _fits(context: SchedulingContext, chain: RowAxes, rows: int, share: float = 1) -> bool:
    if not all(0 < (_row_length(nest, chain) or 0) <= _LONGEST_ROW for nest in chain):
        return False
    needs = []
    for nest in list(chain)[1:]:
        *outer, inner = [context.sizes.extent(axis) for axis in nest.axes if axis not in chain[nest]] or [1]
        padded = prod(outer) * (inner + _most_padding(inner, len(outer)))
        needs.append((rows * padded + 16) * point_bytes(nest.output))
    need = min(sum(needs), 2 * max(needs, default=0)) if _alternates(chain) else sum(needs)
    return need <= share * context.target.max_shared_bytes


def _alternates(chain: RowAxes) -> bool:
    """Whether only two stages are alive at a time, and have one type. Lowering then reuses two buffers for them all."""
    nests = list(chain)
    inside = {nest.output for nest in nests}
    is_linear = all(inside.intersection(nest.producers) == {before.output} for nest, before in pairwise(nests))
    return is_linear and len({nest.output.dtypes for nest in nests[1:]}) == 1


def _most_padding(length: int, outer_dimensions: int) -> int:
    return min(ceil_div(length, 8), _MOST_PADDING) if outer_dimensions else 0


def _rows_are_adjacent(context: SchedulingContext, chain: RowAxes) -> bool:
    """Whether the contiguous axis counts rows, as it does when the chain runs down the columns of an image."""
    last = next(iter(chain))
    return bool(chain[last]) and context.layouts.output_axes(last)[-1] is chain[last][-1]


def _rows_filling(context: SchedulingContext, chain: RowAxes, nbytes: int) -> int:
    last = next(iter(chain))
    return min(ceil_div(nbytes, point_bytes(last.output)), context.sizes.extent(chain[last][-1]))


def _fewest_rows(context: SchedulingContext, chain: RowAxes) -> int:
    # Where rows lie side by side in memory, a workgroup takes enough to fill a sector, and if it can a cache line.
    return _rows_filling(context, chain, SECTOR_BYTES) if _rows_are_adjacent(context, chain) else 1


def _threads_per_row(chain: RowAxes) -> int:
    """As many as the stage with the least parallelism can use."""

    def parallelism(nest: FusedNest) -> int:
        butterfly = nest.butterfly
        return ceil_div(_row_length(nest, chain) or 1, butterfly.results if butterfly else _POINTS_PER_THREAD)

    return min(map(parallelism, chain))


def _rows_per_workgroup(context: SchedulingContext, chain: RowAxes) -> int:
    """More rows fill a small workgroup, but they must leave room in shared memory for other workgroups."""
    last, fewest = next(iter(chain)), _fewest_rows(context, chain)
    if not chain[last]:
        return 1
    wanted = floor_power(max(context.machine.workgroup_threads // _threads_per_row(chain), 1))
    share = 0.25
    if _rows_are_adjacent(context, chain):
        wanted, share = max(wanted, _rows_filling(context, chain, CACHE_LINE_BYTES)), 0.5
    most = min(context.sizes.extent(chain[last][-1]), context.machine.workgroup_threads)
    counts = [fewest << doublings for doublings in range(most.bit_length())]
    options = [n for n in counts if n == fewest or (n <= most and _fits(context, chain, n))]
    best = max((n for n in options if n <= wanted and _fits(context, chain, n, share)), default=fewest)
    return context.choose(last, Decision.LINES_PER_WORKGROUP, best, [n for n in options if best / 2 <= n <= 2 * best])


def schedule_row_chain(context: SchedulingContext, chain: RowChain) -> None:
    last, *producers = chain.row_axes
    loops = context.loops(last)
    if not producers:
        parallel, results = _split_results(loops, context.layouts.output_axes(last), last.butterfly)
        blocks, threads = (
            loops.spread_over_threads(parallel, context.machine.workgroup_threads) if parallel else ([], [])
        )
        loops.bind(blocks, threads, unrolled=results)
        return
    block = _schedule_consumer(context, chain, loops)
    for nest in producers:
        shared = context.schedule[nest.output.source].compute_at(loops.stage, block.var).store_in("shared")
        order = _thread_order(context, chain, nest)
        shared.reorder_storage(*[Var(axis.name) for axis in order])
        if padding := _padding(context, chain, nest):
            shared.pad_storage(Var(padding[0].name), padding[1])
        own = context.loops(nest)
        parallel, results = _split_results(own, order, nest.butterfly)
        own.bind(threads=parallel, unrolled=results)


def _schedule_consumer(context: SchedulingContext, chain: RowChain, loops: StageLoops) -> LoopVar:
    """Returns the innermost loop over workgroups."""
    last = next(iter(chain.row_axes))
    rows = chain.row_axes[last]
    along = [axis for axis in context.layouts.output_axes(last) if axis not in rows]
    parallel, results = _split_results(loops, along, last.butterfly)
    if rows:
        *blocks, innermost = loops.over(rows)
        block, row = loops.split(innermost, chain.rows_per_workgroup, "row")
        row_threads = [row]
    else:  # There is one row, and so one workgroup.
        inside = parallel or results
        block, inside[0] = loops.split(inside[0], inside[0].extent, "row")
        blocks, row_threads = [], []
    rounds, threads = list[LoopVar](), list[LoopVar]()
    if parallel:
        point = loops.fuse(parallel, "point")
        rounds, threads = loops.split_if_needed(point, _threads_along_row(context, chain, point.extent), "thread")
    threads = [*threads, *row_threads] if _rows_are_adjacent(context, chain.row_axes) else [*row_threads, *threads]
    loops.bind([*blocks, block], threads, rounds, results)
    return block


def _threads_along_row(context: SchedulingContext, chain: RowChain, points: int) -> int:
    """In a butterfly the count divides `points`. An overhang would spill into the next result, and keep the selects."""
    last = next(iter(chain.row_axes))
    most = max(min(4 * context.machine.workgroup_threads, context.machine.max_threads) // chain.rows_per_workgroup, 1)
    counts = [n for n in range(1, min(most, points) + 1) if last.butterfly is None or points % n == 0]
    ideal = _threads_per_row(chain.row_axes)
    best, *others = [next((n for n in counts if n >= least), counts[-1]) for least in (ideal, 2 * ideal, ideal / 2)]
    return context.choose(last, Decision.THREADS_PER_ROW, best, others)


def _split_results(
    loops: StageLoops, axes: Sequence[Axis], butterfly: Butterfly | None
) -> tuple[list[LoopVar], list[LoopVar]]:
    """The loops over these axes that threads share, and the loop over a butterfly's results, if there is one."""
    parallel, results = loops.over(axes), []
    if butterfly is not None:
        position = axes.index(butterfly.axis)
        if butterfly.stride == 1:
            results = [parallel.pop(position)]
        else:
            result, parallel[position] = loops.split(parallel[position], butterfly.stride, "butterfly")
            results = [result]
    return parallel, results


def _thread_order(context: SchedulingContext, chain: RowChain, nest: FusedNest) -> list[Axis]:
    """A nest's axes, ending with the one that neighbouring threads go along. Its shared memory has this order too."""
    rows, is_last = list(chain.row_axes[nest]), nest is next(iter(chain.row_axes))
    along = [axis for axis in (context.layouts.output_axes(nest) if is_last else nest.axes) if axis not in rows]
    return [*rows[:-1], *along, rows[-1]] if _rows_are_adjacent(context, chain.row_axes) else [*rows, *along]


def _padding(context: SchedulingContext, chain: RowChain, producer: FusedNest) -> tuple[Axis, int] | None:
    """The padding with which the first threads of its first reader meet least in the banks of shared memory.

    Its own threads write neighbouring elements, which no padding disturbs.
    """
    rows, func = chain.row_axes[producer], producer.output
    order = [axis for axis in _thread_order(context, chain, producer) if axis not in rows[:-1]]
    along = [axis for axis in order if axis not in rows]
    if len(along) < 2:
        return None
    reader = next(nest for nest in chain.row_axes if nest.reads_of(func))
    banks = max(_BANK_BYTES // point_bytes(func), 1)
    read, sample = reader.reads_of(func)[0], context.sizes.sampler(_first_threads(context, chain, reader, banks))
    indices = {axis: sample(index) for axis, index in zip(producer.axes, read.args)}

    def conflicts(padding: int) -> int:
        address = np.zeros(banks, np.int64)
        for axis in order:
            extent = chain.rows_per_workgroup if axis in rows else context.sizes.extent(axis)
            address = address * (extent + (padding if axis is along[-1] else 0)) + indices[axis]
        return int(np.bincount(np.unique(address) % banks).max())

    best = min(range(_most_padding(context.sizes.extent(along[-1]), len(along) - 1) + 1), key=conflicts)
    return (along[-1], best) if best else None


def _first_threads(context: SchedulingContext, chain: RowChain, nest: FusedNest, count: int) -> dict[Axis, object]:
    """Where each of the first threads of a workgroup is along each axis of a nest."""
    rows, butterfly = chain.row_axes[nest], nest.butterfly
    rank, places = np.arange(count), dict[Axis, object]()
    for axis in reversed(_thread_order(context, chain, nest)):
        extent = context.sizes.extent(axis)
        if axis in rows:
            extent = chain.rows_per_workgroup if axis is rows[-1] else 1
        elif butterfly is not None and axis is butterfly.axis:
            extent = butterfly.stride
        rank, places[axis] = np.divmod(rank, extent)
    return places
