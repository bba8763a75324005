"""Epilogue fusion: finds the elementwise Funcs after each reduction that can be computed from its accumulators.

    total[i, j] = sum(x[i, k] * w[j, k], k)
    biased[i, j] = total[i, j] + bias[j]
    out[i, j] = biased[i, j] * sigmoid(biased[i, j])

Here `out` is the epilogue of `total`, and `biased` is inlined into it. One kernel computes all three and stores only
`out`. The epilogue may also reshape or transpose, so long as each point of the reduction gives exactly one of its own.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from ...ir import build
from ...ir.expressions import Call
from ...ir.node import Node
from ...lower.analysis.algorithm import Function
from ...lower.plan.inverse_reads import inverse_of_read
from .contractions import as_contraction, is_sum_of_products
from .graph import FuncGraph, is_accumulation, is_external, is_loop_carried, is_view, updates_in_place

_MAX_CHAIN = 64  # The most Funcs between a reduction and its epilogue.


@dataclass(frozen=True)
class Epilogue:
    reduction: Function
    between: tuple[Function, ...]  # These must be inlined.


def find_epilogues(graph: FuncGraph) -> dict[Function, Epilogue]:
    """The longest epilogue of each reduction, keyed by its last Func, which is the one that is stored.

    Where a Func reads two reductions, it goes to the later one, by when the earlier is in memory.
    """
    found: dict[Function, Epilogue] = {}
    taken = set(graph.reserved)
    for reduction in reversed(graph.funcs):
        if not is_accumulation(reduction) or is_external(reduction) or reduction in graph.reserved:
            continue
        chain: tuple[Function, ...] = ()
        for longer in _chains(graph, reduction, taken):
            # Views at the end of a chain are left to their readers, into which they are inlined at no cost.
            if longer[-1].is_output or not all(map(is_view, longer[len(chain) :])):
                chain = longer
        if chain and not _is_only_written_on(graph, reduction, chain[-1]):
            found[chain[-1]] = Epilogue(reduction, chain[:-1])
            taken.update(chain)
    return found


def _is_only_written_on(graph: FuncGraph, reduction: Function, last: Function) -> bool:
    """Whether a matrix-vector product only goes into a cache. That update's kernel can take the whole product in."""
    readers = graph.consumers[last]
    is_copied = not is_external(last) and len(readers) == 1 and all(map(updates_in_place, readers))
    stage = reduction.stages[1]
    return is_copied and is_sum_of_products(stage) and not as_contraction(stage, graph.sizes)


def _chains(graph: FuncGraph, reduction: Function, taken: set[Function]) -> Iterator[tuple[Function, ...]]:
    """Yields each legal epilogue as its Funcs in order, from the shortest to the longest.

    The reduction's consumers are visited in topological order. A Func can end an epilogue when no other is waiting to
    be visited, because then every use of the reduction passes through it: it is a post-dominator.
    """
    # For each Func so far, the point of the reduction that its own point is computed from.
    sources = {reduction: reduction.stages[0].indices}
    waiting = sorted(graph.position[each] for each in graph.consumers[reduction])
    while waiting and len(sources) < _MAX_CHAIN:
        func = graph.funcs[heapq.heappop(waiting)]
        if func in taken or len(func.stages) > 1 or func.fold is not reduction.fold or is_loop_carried(func):
            return
        points = {_source_point(call, sources) for call in func.stages[0].calls if call.callee in sources}
        if len(points) != 1 or graph.sizes.points(func) != graph.sizes.points(reduction):
            return
        (sources[func],) = points
        if not waiting and inverse_of_read(func.stages[0], sources[func], reduction.stages[0]) is not None:
            yield tuple(sources)[1:]
        if is_external(func):
            return
        for position in {graph.position[each] for each in graph.consumers[func]}.difference(waiting):
            heapq.heappush(waiting, position)


def _source_point(call: Call[Function], sources: dict[Function, tuple[Node, ...]]) -> tuple[Node, ...]:
    producer = call.callee
    return tuple(map(build.substitution(dict(zip(producer.stages[0].indices, call.args))), sources[producer]))
