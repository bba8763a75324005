"""Finds, for each reduction, the furthest elementwise Func that can be computed from its accumulators."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir import build
from ...ir.node import Node, Op
from ...lower.analysis.fields import Field
from ...lower.plan.reshaped import inverse_of_read
from .graph import Graph, is_accumulation, is_view

_LONGEST = 64  # Funcs between a reduction and its epilogue


@dataclass(frozen=True)
class Epilogue:
    reduction: Field
    between: tuple[Field, ...]  # these must be inlined


def find_epilogues(graph: Graph) -> dict[Field, Epilogue]:
    """Keyed by the Func that is stored. Of two reductions that meet, the later takes what follows."""
    found: dict[Field, Epilogue] = {}
    taken = set(graph.claimed)
    for field in reversed(graph.funcs):
        if is_accumulation(field) and not graph.is_given_out(field) and field not in graph.claimed:
            best, reached = None, 0
            for last, between in _candidates(graph, field, taken):
                # A view is better left to its readers, unless there is work behind it.
                if last.is_output or not all(map(is_view, (*between[reached:], last))):
                    best, reached = (last, between), len(between) + 1
            if best is not None:
                found[best[0]] = Epilogue(field, best[1])
                taken.update((best[0], *best[1]))
    return found


def _candidates(graph: Graph, reduction: Field, taken: set[Field]) -> Iterator[tuple[Field, tuple[Field, ...]]]:
    """The Funcs that every use of `reduction` passes through, each point by one point, and the Funcs before each."""
    reads = {reduction: reduction.stages[0].indices}  # the point of the reduction that each Func's point uses
    waiting = sorted(graph.position[each] for each in graph.consumers[reduction])
    while waiting and len(reads) < _LONGEST:
        field = graph.funcs[heapq.heappop(waiting)]
        if field in taken or len(field.stages) > 1 or field.fold is not reduction.fold or graph.is_carried(field):
            return
        points = {_composed(call, reads) for call in field.stages[0].calls if call.value[0] in reads}
        if len(points) != 1 or graph.sizes.points(field) != graph.sizes.points(reduction):
            return
        (point,) = points
        if not waiting and inverse_of_read(field.stages[0], point, reduction.stages[0]) is not None:
            yield field, tuple(reads)[1:]
        if graph.is_given_out(field):
            return
        reads[field] = point
        for position in {graph.position[each] for each in graph.consumers[field]}.difference(waiting):
            heapq.heappush(waiting, position)


def _composed(call: Node, reads: dict[Field, tuple[Node, ...]]) -> tuple[Node, ...]:
    assert call.op is Op.CALL
    field = call.value[0]
    return tuple(map(build.substitution(dict(zip(field.stages[0].indices, call.args))), reads[field]))
