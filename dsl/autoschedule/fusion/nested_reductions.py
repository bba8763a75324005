"""Computes a short reduction inside the thread that reads it, as Halide's `compute_at` on a thread loop does.

    window[y, x] = sum(image[y + dy, x + dx], dy, dx)
    peak[y, x] = max_over(image[y + dy, x + dx], dy, dx)
    out[y, x] = window[y, x] / peak[y, x]

A Func with an update can't be inlined, and `out` can be the epilogue of only one of these. The other is nested in the
same kernel: it is unrolled, and kept in registers. That needs a single consumer, which reads each point once.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ...frontend.directives import StageSchedule
from ...frontend.schedule import Schedule
from ...frontend.variables import Var
from ...ir import build
from ...ir.node import Node, Op
from ..analysis.estimates import fixed_extent
from ..analysis.graph import FuncGraph, is_accumulation, is_external
from ..analysis.loop_nests import Dataflow, FusedNest

_MAX_ITERATIONS = 32
_MAX_OPERATIONS = 800
# This many of the consumer's points may read the same value, as a pixel's channels do, since one thread can take all.
_MAX_BROADCAST = 4


def nest_reductions(graph: FuncGraph, nests: list[FusedNest]) -> list[FusedNest]:
    """Returns `nests`, in which each consumer of such reductions is replaced by a nest that includes them."""
    readers = Dataflow(nests).readers
    nested: dict[FusedNest, list[FusedNest]] = {}
    for producer in reversed(nests):
        match readers.get(producer.output):
            case [consumer] if _is_short(graph, producer) and _can_nest(graph, consumer, producer):
                producer.fused_into = consumer
                nested.setdefault(consumer, []).append(producer)
    return [_with_nested(nest, nested[nest]) if nest in nested else nest for nest in nests]


def _is_short(graph: FuncGraph, producer: FusedNest) -> bool:
    output = producer.output
    if is_external(output) or output.fold or output in graph.reserved or producer.contraction:
        return False
    if (
        not is_accumulation(producer.stage.function)
        or producer.indices != producer.stage.indices
        or not producer.indices
    ):
        return False
    iterations = prod(fixed_extent(axis) or _MAX_ITERATIONS + 1 for axis in producer.reduction_axes)
    return iterations <= _MAX_ITERATIONS and iterations * producer.operations <= _MAX_OPERATIONS


def _can_nest(graph: FuncGraph, consumer: FusedNest, producer: FusedNest) -> bool:
    """Whether each thread of the consumer works alone, and no two threads would compute the same point."""
    sizes, output = graph.sizes, consumer.output
    is_pure = len(output.stages) == 1 and not consumer.stage.number
    if not (is_pure or (consumer.is_reduction and is_accumulation(consumer.stage.function))) or not consumer.pure_axes:
        return False
    if consumer.fused_into or consumer.contraction or output.fold or output in graph.reserved:
        return False
    if consumer.reduction_axes and sizes.count(consumer.pure_axes) < graph.machine.busy_threads:
        return False  # It has so few results that several threads should share each one.
    # Each index must be one of the consumer's own variables, or else stay within a few values.
    variables, used = {axis.var for axis in consumer.axes}, list[Node]()
    for indices in map(set, zip(*[call.args for call in consumer.reads_of(producer.output)])):
        moving = [index for index in indices if index.op is not Op.CONST]
        is_short = all(0 <= index.lo <= index.hi < _MAX_BROADCAST for index in indices)
        if len(moving) > 1 or not variables.issuperset(moving) or not (is_short or moving == list(indices)):
            return False
        used += moving
    if len(set(used)) < len(used):
        return False
    unused = [axis for axis in consumer.axes if axis.var not in used]
    if _is_read_in_reduction(consumer, producer):
        # It would be computed inside the reduction's loop, where the initial value and the epilogue can't see it.
        is_read_outside = any(call.callee is producer.output for call in consumer.epilogue_reads)
        if is_read_outside or sizes.count(axis for axis in unused if axis.reduction) > 1:
            return False
    return sizes.count(axis for axis in unused if not axis.reduction) <= _MAX_BROADCAST


def _is_read_in_reduction(consumer: FusedNest, producer: FusedNest) -> bool:
    """Whether the consumer reads a different point of the producer at each iteration of its own reduction."""
    calls = [call for call in consumer.stage.calls if call.callee is producer.output]
    return any(axis.var in call.free for call in calls for axis in consumer.reduction_axes)


def _with_nested(consumer: FusedNest, producers: list[FusedNest]) -> FusedNest:
    values: list[Node] = []
    for producer in producers:
        for point in dict.fromkeys(call.args for call in consumer.reads_of(producer.output)):
            at_point = build.substitution(dict(zip(producer.indices, point)))
            values += map(at_point, (*producer.stage.values, producer.stage.condition, *producer.init_and_epilogue))
    return replace(consumer, nested=tuple(producers), nested_values=tuple(values))


def has_nested_in_reduction(consumer: FusedNest) -> bool:
    return any(_is_read_in_reduction(consumer, producer) for producer in consumer.nested)


def schedule_nested(
    schedule: Schedule, consumer: FusedNest, stage: StageSchedule, thread_loop: Var, reduction_loop: Var | None
) -> None:
    """Places the consumer's nested reductions at one of these two loops of `stage`, and unrolls them."""
    for producer in consumer.nested:
        level = thread_loop
        if reduction_loop is not None and _is_read_in_reduction(consumer, producer):
            level = reduction_loop
        schedule[producer.output.source].compute_at(stage, level).store_in("register")
        loops = [Var(axis.name) for axis in (*producer.reduction_axes, *producer.pure_axes)]
        update = schedule[producer.stage.function.source].update(0).reorder(*loops)
        for loop in loops[:-1]:
            update.unroll(loop)
        update.vectorize(loops[-1])
