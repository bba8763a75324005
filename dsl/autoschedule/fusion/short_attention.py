"""Attention of a few queries to a few keys, written plainly, as one kernel with a workgroup for each query.

    scores[q, t] = sum(query[q, d] * key[t, d], d)
    row_max[q] = max_over(scores[q, t], t)
    out[q, e] = sum(exp(scores[q, t] - row_max[q]) * value[t, e], t)

Such stages take less time than the dispatches between them. So each workgroup keeps its scores and their statistics in
shared memory, and loads its keys and values all at once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...tiling.integers import ceil_power, floor_power
from ..analysis.estimates import fixed_extent
from ..analysis.graph import is_accumulation, is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from ..templates.context import SchedulingContext
from ..templates.loops import LoopVar, trip_count

_KEYS, _MAX_DEPTH = range(64, 513), 256
_THREADS, _LANES = 512, 8
_REGISTERS_PER_VECTOR = 12
# Where compute units would idle, this many workgroups share a query's columns. Each computes all its scores.
_PARTS = 4


@dataclass
class ShortAttention:
    scores: FusedNest
    statistics: list[FusedNest]


def match_short_attention(context: SchedulingContext, nest: FusedNest, flow: Dataflow) -> ShortAttention | None:
    if not context.model.has_cheap_barriers or not _is_fixed_reduction(nest) or len(nest.pure_axes) != 2:
        return None
    query, column, key = nest.axes
    keys, sizes = context.sizes.extent(key), context.sizes
    queries, columns = fixed_extent(query) or math.inf, fixed_extent(column) or math.inf
    if keys not in _KEYS or queries > context.machine.compute_units or columns > _MAX_DEPTH:
        return None
    reads = [call for call in nest.reads if call.args in ((query.var, key.var), (query.var,))]
    members = list(dict.fromkeys(flow.fusable[call.callee] for call in reads if call.callee in flow.fusable))
    statistics = [each for each in members if len(each.pure_axes) == 1]
    scores = [each for each in members if each not in statistics]
    if len(scores) != 1 or not statistics or sizes.count(scores[0].reduction_axes) > _MAX_DEPTH:
        return None
    for each in members:
        is_private = not is_external(each.output) and set(flow.readers[each.output]) <= {nest, *statistics}
        if not is_private or not _is_fixed_reduction(each) or each.indices != each.stage.indices:
            return None
    outputs = {each.output for each in members}
    for each in (nest, *statistics):
        if any(call.callee in outputs and call.args[0] is not each.axes[0].var for call in each.reads):
            return None  # It reads the row of another query.
    for each in members:
        each.fused_into = nest
    return ShortAttention(scores[0], statistics)


def _is_fixed_reduction(nest: FusedNest) -> bool:
    is_plain = nest.fused_into is None and not nest.nested and not nest.output.fold and len(nest.reduction_axes) == 1
    return is_plain and is_accumulation(nest.stage.function) and nest.may_regroup and bool(fixed_extent(nest.axes[-1]))


def schedule_short_attention(context: SchedulingContext, nest: FusedNest, kernel: ShortAttention) -> None:
    machine, loops, (query, column, key) = context.machine, context.loops(nest), nest.axes
    threads = min(_THREADS, machine.max_threads, machine.max_reduction_threads)
    blocks, columns, widest = [loops[query]], loops[column], _LANES
    if _PARTS * loops[query].extent <= machine.compute_units and columns.extent % (_PARTS * _LANES) == 0:
        part, columns = loops.split(columns, columns.extent // _PARTS, "column", "part")
        blocks, widest = [*blocks, part], _LANES // _PARTS
    columns, lanes = loops.split_lanes(columns, min(context.vector_width(nest, column), widest))
    width = min(ceil_power(columns.extent), threads)
    once, across = loops.split(columns, width, "across")
    steps, sharers = loops.split(loops[key], min(threads // width, floor_power(loops[key].extent)), "sharer")
    loops.bind(blocks, [sharers, across], [once, steps], _if_short(context, once, steps), lanes)
    loops.stage.load_early()

    _bind_scores(context, kernel.scores, context.sizes.extent(key), sharers.extent * width)
    for each in kernel.statistics:
        inner = context.loops(each)
        steps, lane = inner.split(inner[each.axes[-1]], min(machine.subgroup_threads, threads), "lane")
        inner.bind([], [lane], [steps], _if_short(context, steps))
    for each in (kernel.scores, *kernel.statistics):
        context.schedule[each.output.source].compute_at(loops.stage, blocks[-1].var).store_in("shared")


def _bind_scores(context: SchedulingContext, nest: FusedNest, count: int, threads: int) -> None:
    loops, (_, key, depth) = context.loops(nest), nest.axes
    vectors, lanes = loops.split_lanes(loops[depth], min(context.vector_width(nest, depth), _LANES))
    steps, helpers = loops.split(vectors, min(floor_power(vectors.extent), 4, threads), "helper")
    # A mask may leave fewer keys than `count` to compute. This split gives their loops constant extents all the same.
    once, padded = loops.split(loops[key], count, "padded")
    rounds, keys = loops.split(padded, threads // helpers.extent, "key")
    loops.bind([], [keys, helpers], [once, rounds, steps], _if_short(context, rounds, steps), lanes)


def _if_short(context: SchedulingContext, *loops: LoopVar) -> list[LoopVar]:
    """The loops to unroll: all of these, if the registers hold what they load."""
    registers = context.model.registers(context.target.subgroup_size)
    return list(loops) if trip_count(loops) * _REGISTERS_PER_VECTOR <= registers else []
