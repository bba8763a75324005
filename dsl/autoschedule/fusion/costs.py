"""The cost model for fusion: what a Func costs if it is inlined, stored in device memory, or staged in shared memory.

For a Func of P points that its consumers read R times in all, the three costs are roughly:

    inlined    R evaluations
    stored     P evaluations + a dispatch + writing and reading P points + R loads
    shared     1.4 P evaluations + barriers + R shared loads

An evaluation includes the Func's own producers. They have not been placed yet, so each is assumed to get the cheapest
of the three, to a depth of a few Funcs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ...ir.node import Node, Op, walk
from ...lower.analysis.algorithm import Axis, Function, Stage
from ..analysis.contractions import as_contraction
from ..analysis.epilogues import Epilogue
from ..analysis.graph import FuncGraph, is_accumulation, is_view
from ..machine import LOAD_COST, count_operations

Indices = tuple[Node, ...]

_LOOKAHEAD = 3  # How many levels of producers an estimate looks through.
_THREAD_TILE = 4  # The points that a thread is likely to compute along each of its last two axes.
_MAX_UNROLLED_ITERATIONS = 32
# A tiled product evaluates an operand once for about 48 rows or columns. Its threads are too few to hide any latency,
# which makes each evaluation three times as dear.
_MATMUL_REUSE = 48 / 3
_HALO_FACTOR = 1.4  # The points of a stencil's producer that a workgroup computes, for each point of its own.
_BARRIER_COST = 12  # For each point.
_BORDER_POINTS = 300  # In each row of an image, about this many points lie in subgroups that touch a border.


@dataclass
class PointCost:
    """The cost of one point of a Func, including the producers that only it reads, and only once."""

    operations: int
    loads: int
    # The reads of each producer as they are written, and how many are left after neighbouring points share theirs.
    written_reads: dict[Function, int]
    distinct_reads: dict[Function, float]
    has_boundary_condition: bool
    # The reductions along its rows that it reads, such as a softmax's maximum. They could run in its kernel.
    row_statistics: set[Function]

    @property
    def code_size(self) -> int:
        return self.operations + LOAD_COST * self.loads


class FusionCosts:
    def __init__(self, graph: FuncGraph, stored: Collection[Function], epilogues: Mapping[Function, Epilogue]) -> None:
        self._graph, self._epilogues = graph, epilogues
        self.point_costs: dict[Function, PointCost] = {}
        self._computing_once: dict[Function, float] = {}
        for func in graph.funcs:
            if func not in stored:
                self.point_costs[func] = self._point_cost(func)
                count = self.points(func) * self.underuse(func.stages[0])
                self._computing_once[func] = self.evaluating(func, count)

    def evaluating(self, func: Function, count: float, depth: int = _LOOKAHEAD) -> float:
        """The cost of evaluating `func` this many times, if each of its producers gets its cheapest placement."""
        point = self.point_costs[func]
        cost = count * point.operations
        for producer, reads in point.distinct_reads.items():
            loading = count * reads * LOAD_COST
            if depth and producer in self.point_costs:
                keeping = self.storing(producer) / len(self._graph.consumers[producer])
                if point.written_reads[producer] > 1 and self._graph.machine.model.has_fast_shared_memory:
                    keeping = min(keeping, self.sharing(producer))
                evaluations = count * (reads + self.border_reads(producer, point.written_reads[producer]))
                loading = min(self.evaluating(producer, evaluations, depth - 1), loading + keeping)
            cost += loading
        return cost

    def storing(self, func: Function) -> float:
        """The cost of computing it in a kernel of its own, writing it to device memory, and reading it back."""
        machine = self._graph.machine
        added_dispatches = 1 - len(self.point_costs[func].row_statistics)  # Its kernel would absorb theirs.
        traffic = 2 * machine.model.byte_cost * self._graph.sizes.bytes(func)
        overhead = traffic + machine.dispatch_cost * added_dispatches
        return self._computing_once[func] + overhead * self._fold_steps(func)

    def sharing(self, func: Function) -> float:
        """The cost of computing it in shared memory, with a halo around each tile of its consumer."""
        return _HALO_FACTOR * self._computing_once[func] + _BARRIER_COST * self.points(func)

    def points(self, func: Function) -> int:
        return self._graph.sizes.points(func) * self._fold_steps(func)

    def iterations(self, stage: Stage) -> float:
        """How often a stored stage evaluates its own expression."""
        count = self._graph.sizes.count(stage.axes) * self._fold_steps(stage.function)
        return count * self._graph.reserved.get(stage.function, 1)

    def underuse(self, stage: Stage) -> float:
        """A factor on a stage's cost. One with too few points to fill the device takes as long as one with enough."""
        return max(self._graph.machine.busy_threads / self._graph.sizes.count(stage.axes), 1)

    def evaluations(self, stage: Stage, reads: Sequence[Indices]) -> float:
        """How often a stored stage would evaluate a Func that is inlined at these indices, away from any border."""
        sizes, iterations = self._graph.sizes, self.iterations(stage)
        if not as_contraction(stage, sizes):
            return iterations * self._distinct_reads(stage, reads) * self._window_reuse(stage, reads)
        used = frozenset().union(*[index.free for indices in reads for index in indices])
        possible_reuse = sizes.count(axis for axis in stage.axes if axis.var not in used)
        tile_reuse = _MATMUL_REUSE if self._graph.machine.model.has_cheap_barriers else _THREAD_TILE
        return iterations * len(reads) * max(1 / tile_reuse, 1.5 / possible_reuse)

    def border_reads(self, func: Function, count: int) -> float:
        """The extra evaluations of `func`, averaged over the points of a stage that inlines it `count` times.

        Inside an image, a thread's neighbouring points share their reads. Near a border each index is clamped on its
        own, and so they share nothing.
        """
        if count == 1 or not self.point_costs[func].has_boundary_condition:
            return 0
        share_near_border = _BORDER_POINTS / max(self._graph.sizes.shape(func), default=1)
        return count * min(max(share_near_border, 0.1), 0.6)

    def _fold_steps(self, func: Function) -> int:
        return prod(self._graph.sizes.extent(fold.axis) for fold in func.folds)

    def _point_cost(self, func: Function) -> PointCost:
        stage = func.stages[0]
        reads_of: dict[Function, list[Indices]] = {}
        for call in stage.calls:
            reads_of.setdefault(call.callee, []).append(call.args)
        indices = [index for call in stage.calls for index in call.args if not index.is_opaque]
        is_clamped = any(node.op in (Op.MIN, Op.MAX, Op.SELECT) for node in walk(indices))
        statistics = {producer for producer in reads_of if self._is_row_statistic(producer, func)}
        cost = PointCost(count_operations(stage.values), 0, {}, {}, is_clamped, statistics)
        for producer, reads in reads_of.items():
            inner = self.point_costs.get(producer)
            cost.has_boundary_condition |= inner is not None and inner.has_boundary_condition and is_view(producer)
            is_private = len(reads) == 1 and len(self._graph.consumers[producer]) == 1
            if inner is not None and is_private and len(inner.distinct_reads) < 16:
                # It is sure to be inlined. Merging it here keeps long elementwise chains within the lookahead.
                cost.operations += inner.operations
                cost.loads += inner.loads
                cost.row_statistics |= inner.row_statistics
                cost.has_boundary_condition |= inner.has_boundary_condition
                distinct, written = inner.distinct_reads, inner.written_reads
            else:
                cost.loads += len(reads)
                distinct = {producer: self._distinct_reads(stage, reads) if len(reads) > 1 else 1}
                written = {producer: len(reads)}
            for each in distinct:
                cost.distinct_reads[each] = cost.distinct_reads.get(each, 0) + distinct[each]
                cost.written_reads[each] = cost.written_reads.get(each, 0) + written[each]
        return cost

    def _distinct_reads(self, stage: Stage, reads: Sequence[Indices]) -> float:
        """The distinct reads for each point of a stage, within the tile that one thread is likely to get.

        A 3 × 3 stencil is written as 9 reads, but a tile of 4 × 4 points needs only 6 × 6, or 2.25 for each point.
        """
        sizes = self._graph.sizes
        if len(reads) == 1 and {axis.var for axis in stage.axes if sizes.extent(axis) > 1} <= set(reads[0]):
            return 1
        pure = [axis for axis in stage.axes if not axis.reduction and sizes.extent(axis) > 1]
        short = [axis for axis in pure if sizes.extent(axis) <= _THREAD_TILE]
        tile: dict[Axis, int] = {axis: sizes.extent(axis) for axis in short[:1]}
        if sizes.count(pure) >= 8 * self._graph.machine.busy_threads:
            tile |= dict.fromkeys([axis for axis in pure if axis not in short][-2:], _THREAD_TILE)
        return sizes.footprint(reads, stage.axes, tile) / prod(tile.values())

    def _window_reuse(self, stage: Stage, reads: Sequence[Indices]) -> float:
        """The fraction of a short reduction's iterations that read a new element. Unrolled, the others cost nothing."""
        sizes = self._graph.sizes
        window = {axis: sizes.extent(axis) for axis in stage.axes if axis.reduction}
        iterations = prod(window.values())
        is_unrolled = 1 < iterations <= _MAX_UNROLLED_ITERATIONS and self._graph.machine.model.unrolls_reductions
        return sizes.footprint(reads, stage.axes, window) / iterations if is_unrolled and len(reads) == 1 else 1

    def _is_row_statistic(self, producer: Function, consumer: Function) -> bool:
        """Whether `producer` reduces over as many points as `consumer` has, as a softmax's maximum does."""
        sizes = self._graph.sizes
        reduction = self._epilogues[producer].reduction if producer in self._epilogues else producer
        return (
            is_accumulation(reduction)
            and self._graph.machine.max_reduction_threads > 1
            and sizes.points(reduction) < sizes.points(consumer) == sizes.count(reduction.stages[1].axes)
            and len(self._graph.consumers[producer]) <= 3
        )
