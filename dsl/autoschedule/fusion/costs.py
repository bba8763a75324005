"""What it costs to evaluate a Func some number of times, supposing that its producers are then placed well."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ...ir.node import Node, Op, walk
from ...lower.analysis.fields import Axis, Field, Stage
from ..analysis.contractions import as_contraction
from ..analysis.epilogues import Epilogue
from ..analysis.graph import Graph, is_accumulation, is_view
from ..machine import LOAD, operations

_PRODUCT_TILE = 48  # how many rows or columns share an operand's value
_PROLOGUE_PENALTY = 3  # a product's few threads hide no latency
_THREAD_TILE = 4
_UNROLLED_STEPS = 32
_LOOKAHEAD = 3
_HALO = 1.4  # what a workgroup computes of a stencil's producer, for each point of its own
_BARRIER = 12  # for each point
_EDGE = 300  # the points of each row whose subgroups meet a boundary, where neighbouring points share nothing


@dataclass
class Body:
    """One point of a Func, together with the producers that only it reads, and only once."""

    operations: int
    loads: int  # as written
    reads: dict[Field, float]  # of each producer, allowing for what neighbouring points share
    counts: dict[Field, int]  # the same, as written
    has_boundary: bool
    statistics: set[Field]  # reductions along its rows, which could run in its kernel

    @property
    def size(self) -> int:
        return self.operations + LOAD * self.loads


class Costs:
    def __init__(self, graph: Graph, stored: Collection[Field], epilogues: Mapping[Field, Epilogue]) -> None:
        self._graph, self._epilogues = graph, epilogues
        self.bodies: dict[Field, Body] = {}
        self._once: dict[Field, float] = {}
        for field in graph.funcs:
            if field not in stored:
                self.bodies[field] = self._body(field)
                self._once[field] = self.evaluating(field, self.points(field) * self.idleness(field.stages[0]))

    def points(self, field: Field) -> int:
        return self._graph.sizes.points(field) * self._repeats(field)

    def idleness(self, stage: Stage) -> float:
        """A stage with too few points to fill the device takes as long as one with enough."""
        return max(self._graph.machine.busy_threads / self._graph.sizes.count(stage.axes), 1)

    def evaluating(self, field: Field, count: float, depth: int = _LOOKAHEAD) -> float:
        body = self.bodies[field]
        cost = count * body.operations
        for producer, times in body.reads.items():
            loading = count * times * LOAD
            if depth and producer in self.bodies:
                share = self.storing(producer) / len(self._graph.consumers[producer])
                if body.counts[producer] > 1 and not self._graph.target.is_cpu:
                    share = min(share, self.sharing(producer))
                inlined = count * (times + self.edge_reads(producer, body.counts[producer]))
                loading = min(self.evaluating(producer, inlined, depth - 1), loading + share)
            cost += loading
        return cost

    def storing(self, field: Field) -> float:
        """Computing it in a kernel of its own, and the traffic of writing it and reading it back."""
        machine, kernels = self._graph.machine, 1 - len(self.bodies[field].statistics)
        traffic = 2 * machine.byte * self._graph.sizes.bytes(field) + machine.dispatch * kernels
        return self._once[field] + traffic * self._repeats(field)

    def sharing(self, field: Field) -> float:
        """Computing it in shared memory, around each tile of its consumer."""
        return _HALO * self._once[field] + _BARRIER * self.points(field)

    def edge_reads(self, field: Field, count: int) -> float:
        """What the edges add, for each point of a stage that inlines `field` this many times."""
        if count == 1 or not self.bodies[field].has_boundary:
            return 0
        return count * min(max(_EDGE / max(self._graph.sizes.shape(field), default=1), 0.1), 0.6)

    def steps(self, stage: Stage) -> float:
        """How often a stored stage evaluates its own expression."""
        count = self._graph.sizes.count(stage.axes) * self._repeats(stage.field)
        return count * self._graph.claimed.get(stage.field, 1)

    def evaluations(self, stage: Stage, reads: Sequence[tuple[Node, ...]]) -> float:
        """How often a stored stage evaluates a Func that is inlined at these indices, away from any boundary."""
        sizes, total = self._graph.sizes, self.steps(stage)
        if not as_contraction(stage, sizes):
            return total * self._each(stage, reads) * self._fresh_steps(stage, reads)
        used = frozenset().union(*[index.free for indices in reads for index in indices])
        sharing = sizes.count(axis for axis in stage.axes if axis.var not in used)
        tile = _THREAD_TILE if self._graph.target.is_cpu else _PRODUCT_TILE / _PROLOGUE_PENALTY
        return total * len(reads) * max(1 / tile, 1.5 / sharing)

    def _fresh_steps(self, stage: Stage, reads: Sequence[tuple[Node, ...]]) -> float:
        """The share of a short reduction's steps that read a new point. Unrolled, the others cost nothing."""
        sizes = self._graph.sizes
        steps = {axis: sizes.extent(axis) for axis in stage.axes if axis.reduction}
        if len(reads) > 1 or not 1 < prod(steps.values()) <= _UNROLLED_STEPS or self._graph.target.is_cpu:
            return 1
        return sizes.footprint(reads, stage.axes, steps) / prod(steps.values())

    def _repeats(self, field: Field) -> int:
        return self._graph.sizes.extent(field.fold.axis) if field.fold else 1

    def _body(self, field: Field) -> Body:
        stage = field.stages[0]
        calls: dict[Field, list[tuple[Node, ...]]] = {}
        for call in stage.calls:
            calls.setdefault(call.value[0], []).append(call.args)
        indices = [index for reads in calls.values() for read in reads for index in read if not index.is_opaque]
        has_boundary = any(node.op in (Op.MIN, Op.MAX, Op.SELECT) for node in walk(indices))
        statistics = {each for each in calls if self._is_statistic(each, field)}
        body = Body(operations(stage.values), 0, {}, {}, has_boundary, statistics)
        for producer, reads in calls.items():
            inner = self.bodies.get(producer)
            body.has_boundary |= inner is not None and inner.has_boundary and is_view(producer)
            is_private = len(reads) == 1 and len(self._graph.consumers[producer]) == 1
            if inner is not None and is_private and len(inner.reads) < 16:
                body.operations, body.loads = body.operations + inner.operations, body.loads + inner.loads
                body.statistics |= inner.statistics
                body.has_boundary |= inner.has_boundary
                added, counts = inner.reads, inner.counts
            else:
                body.loads += len(reads)
                added = {producer: self._each(stage, reads) if len(reads) > 1 else 1}
                counts = {producer: len(reads)}
            for each, times in added.items():
                body.reads[each] = body.reads.get(each, 0) + times
                body.counts[each] = body.counts.get(each, 0) + counts[each]
        return body

    def _each(self, stage: Stage, reads: Sequence[tuple[Node, ...]]) -> float:
        """The distinct reads for each point of a stage, in the tile that a thread is likely to get."""
        sizes = self._graph.sizes
        if len(reads) == 1 and {axis.var for axis in stage.axes if sizes.extent(axis) > 1} <= set(reads[0]):
            return 1
        pure = [axis for axis in stage.axes if not axis.reduction and sizes.extent(axis) > 1]
        large = [axis for axis in pure if sizes.extent(axis) > _THREAD_TILE]
        tile: dict[Axis, int] = {axis: sizes.extent(axis) for axis in [each for each in pure if each not in large][:1]}
        if sizes.count(pure) >= 8 * self._graph.machine.busy_threads:
            tile |= dict.fromkeys(large[-2:], _THREAD_TILE)
        return sizes.footprint(reads, stage.axes, tile) / prod(tile.values())

    def _is_statistic(self, producer: Field, field: Field) -> bool:
        """Whether `producer` reduces as many points as `field` has, as a softmax's maximum does."""
        sizes = self._graph.sizes
        reduction = self._epilogues[producer].reduction if producer in self._epilogues else producer
        return (
            is_accumulation(reduction)
            and self._graph.machine.row_threads > 1
            and sizes.points(reduction) < sizes.points(field) == sizes.count(reduction.stages[1].axes)
            and len(self._graph.consumers[producer]) <= 3
        )
