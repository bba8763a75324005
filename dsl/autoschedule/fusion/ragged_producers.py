"""Computes a reduction inside the ragged loop that reads it, so that it too costs only the steps that are taken.

    out[q, e] = sum(exp(sum(query[q, d] * key[t, d], d)) * value[t, e], t)      with t ragged

On its own, the inner sum would be computed for every t up to `max`. Here a workgroup takes one q, and goes through t in
rounds. In each round its threads first compute the inner sums into shared memory, and then spread over t and e.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...lower.analysis.algorithm import Axis, ragged_axes, ragged_bounds
from ...tiling.integers import ceil_power, floor_power
from ..analysis.estimates import fixed_extent
from ..analysis.graph import is_accumulation, is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from ..templates.context import SchedulingContext
from ..templates.loops import LoopVar

_STEPS_PER_THREAD = 4  # in each round
_WORKGROUP_FACTOR = 2
_MAX_COLUMNS = 1024
_MAX_UNROLLED_VECTORS = 8


@dataclass
class RaggedKernel:
    rows: list[Axis]  # The consumer's axes that its extent or its producers depend on. They count workgroups.
    columns: list[Axis]
    producers: dict[FusedNest, Axis]  # Each with its own axis for the ragged one.
    operands: list[FusedNest]  # What the producers read alike at every step, as they do the query.


def match_ragged_producers(context: SchedulingContext, nest: FusedNest, flow: Dataflow) -> RaggedKernel | None:
    reducer, ragged = nest.stage.reducer, ragged_axes(nest.stage)
    if not nest.may_regroup or reducer is None or not reducer.commutes or nest.reduction_axes != list(ragged):
        return None
    if len(ragged) != 1 or nest.nested or nest.output.fold:
        return None
    (step,), variables = nest.reduction_axes, {axis.var for axis in nest.axes}
    producers: dict[FusedNest, Axis] = {}
    used = {each for _, count in ragged_bounds(nest.stage) for each in count.free}
    for call in nest.loop_reads:
        producer = flow.fusable.get(call.callee)
        if producer is None or step.var not in call.args or not variables.issuperset(call.args):
            continue
        if (
            _is_private_reduction(producer)
            and flow.readers[call.callee] == [nest]
            and nest.reads_of(call.callee) == [call]
        ):
            own = producer.indices[call.args.index(step.var)]
            producers[producer] = next(axis for axis in producer.pure_axes if axis.var is own)
            used.update(call.args)
    axes = context.layouts.output_axes(nest)
    columns = [axis for axis in axes if axis.var not in used and fixed_extent(axis) != 1]
    rows = [axis for axis in axes if axis not in columns]
    if not producers or not all(map(fixed_extent, columns)) or context.sizes.count(columns) > _MAX_COLUMNS:
        return None
    for producer in producers:
        producer.fused_into = nest
    operands = [each for producer, axis in producers.items() for each in _row_operands(context, producer, axis, flow)]
    for operand in operands if rows else ():
        operand.fused_into = nest
    return RaggedKernel(rows, columns, producers, operands if rows else [])


def _row_operands(context: SchedulingContext, producer: FusedNest, step: Axis, flow: Dataflow) -> list[FusedNest]:
    """The elementwise nests of which only this producer reads one short line for each row."""
    found, (depth,) = [], producer.reduction_axes
    variables = {axis.var for axis in producer.axes if axis is not step}
    for call in producer.loop_reads:
        nest = flow.fusable.get(call.callee)
        if nest is None or nest.fused_into or nest.stage.number or is_external(nest.output) or nest.output.fold:
            continue
        is_line = call.args[-1:] == (depth.var,) and all(each in variables or each.lo == each.hi for each in call.args)
        is_private = flow.readers[call.callee] == [producer] and producer.reads_of(call.callee) == [call]
        if is_line and is_private and 0 < (fixed_extent(depth) or 0) <= _MAX_COLUMNS:
            found.append(nest)
    return found


def _is_private_reduction(nest: FusedNest) -> bool:
    if nest.fused_into is not None or is_external(nest.output) or not is_accumulation(nest.stage.function):
        return False
    return nest.is_reduction and nest.indices == nest.stage.indices and len(nest.reduction_axes) == 1


def schedule_ragged_producers(context: SchedulingContext, nest: FusedNest, kernel: RaggedKernel) -> None:
    loops, machine, sizes = context.loops(nest), context.machine, context.sizes
    has_cheap_barriers = context.model.has_cheap_barriers
    threads = min(
        int(_WORKGROUP_FACTOR * machine.workgroup_threads) if has_cheap_barriers else machine.subgroup_threads,
        machine.max_threads,
    )
    serial, across, lanes = list[LoopVar](), list[LoopVar](), list[LoopVar]()
    if kernel.columns:
        *outer, last = loops.over(kernel.columns)
        last, lanes = loops.split_lanes(last, min(context.vector_width(nest, kernel.columns[-1]), 4))
        column = loops.fuse([*outer, last], "column")
        serial, across = loops.split_if_needed(column, min(ceil_power(column.extent), threads), "across")
    width = across[0].extent if across else 1
    sharers = max(
        min(threads // width, machine.max_reduction_threads // width, ceil_power(sizes.extent(nest.reduction_axes[0]))),
        1,
    )
    length = max(sharers * _STEPS_PER_THREAD, 1 if has_cheap_barriers else threads)
    rounds, step = loops.split(loops[nest.reduction_axes[0]], length, "step", "round")
    steps, sharing = loops.split_if_needed(step, sharers, "sharer")
    blocks = loops.over(kernel.rows)
    is_short = length == sharers * _STEPS_PER_THREAD
    loops.bind(blocks, [*sharing, *across], [rounds, *steps], [*(steps if is_short else ()), *serial], lanes)
    for producer, axis in kernel.producers.items():
        _bind_producer(context, producer, axis, length, sharers * width)
        context.schedule[producer.output.source].compute_at(loops.stage, rounds.var).store_in("shared")
    for operand in kernel.operands:
        own = context.loops(operand)
        passes, thread = own.split(own[operand.pure_axes[-1]], sharers * width, "thread")
        own.bind([], [thread], [passes])
        context.schedule[operand.output.source].compute_at(loops.stage, blocks[-1].var).store_in("shared")


def _bind_producer(context: SchedulingContext, nest: FusedNest, axis: Axis, length: int, threads: int) -> None:
    """The threads that are left after each of a round's steps has one share that step's reduction."""
    loops, (depth,) = context.loops(nest), nest.reduction_axes
    along, lanes = loops.split_lanes(loops[depth], min(context.vector_width(nest, depth), 4))
    helpers = floor_power(min(threads / length, along.extent, context.machine.max_reduction_threads))
    rest, sharing = loops.split_if_needed(along, helpers, "helper")
    _, step = loops.split(loops[axis], min(length, threads), "place")
    is_short = all(each.is_fixed and each.extent <= _MAX_UNROLLED_VECTORS for each in rest)
    loops.bind([], [step, *sharing], rest, rest if is_short else [], lanes)
