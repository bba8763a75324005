"""Decides which Funcs are stored and which are recomputed, from the outputs back to the inputs.

When a Func's turn comes, all its consumers are settled, so it is known at which indices each kernel reads it. Inlining
it passes those reads on to its producers.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from ..ir import build
from ..ir.node import Node
from ..lower.analysis.fields import Axis, Field, Stage
from .contractions import as_contraction
from .epilogues import Epilogue
from .graph import Graph, is_accumulation, is_view
from .machine import LOAD, operations

Reads = dict[Stage, dict[tuple[Node, ...], None]]  # the indices at which each stored stage reads a Func

_MOST_READS = 160  # of one inlined Func in one stage
_MOST_COPIED = 1500  # operations that inlining one Func may add to the program's code
_PRODUCT_TILE = 48  # how many rows or columns share an operand's value
_PROLOGUE_PENALTY = 3  # a product's few threads hide no latency
_THREAD_TILE = 4


@dataclass(frozen=True)
class _Body:
    """The cost of one point of a Func, with the producers that nothing else uses."""

    operations: int
    loads: int
    statistics: frozenset[Field] = frozenset()  # reductions along its rows, which could run in its kernel

    @property
    def cost(self) -> int:
        return self.operations + LOAD * self.loads


def choose_stored(graph: Graph, epilogues: dict[Field, Epilogue]) -> set[Field]:
    stored = {field for field in graph.funcs if graph.must_store(field) or field in epilogues}
    fused = {field for epilogue in epilogues.values() for field in epilogue.between}
    bodies = _bodies(graph, stored, epilogues)
    reads: dict[Field, Reads] = {field: {} for field in graph.funcs}

    def read_by(stage: Stage) -> None:
        for call in stage.calls:
            if call.value[0] in reads and call.value[0] not in stored:
                reads[call.value[0]].setdefault(stage, {})[call.args] = None

    for field in [field for field in graph.funcs if field in stored]:
        for stage in field.stages:
            read_by(stage)
    for field in reversed(graph.funcs):
        own = reads.pop(field)
        if field in stored or not own:
            continue
        if field not in fused and _is_worth_storing(graph, field, bodies[field], own):
            stored.add(field)
            read_by(field.stages[0])
            continue
        definition = field.stages[0]
        calls = [call for call in definition.calls if call.value[0] in reads and call.value[0] not in stored]
        for stage, points in own.items() if calls else ():
            for point in points:
                at = build.substitution(dict(zip(definition.indices, point)))
                for call in calls:
                    reads[call.value[0]].setdefault(stage, {})[tuple(map(at, call.args))] = None
    return stored


def _bodies(graph: Graph, stored: set[Field], epilogues: dict[Field, Epilogue]) -> dict[Field, _Body]:
    bodies: dict[Field, _Body] = {}
    for field in graph.funcs:
        if field in stored:
            continue
        stage = field.stages[0]
        count, loads = operations(stage.values), 0
        producers: dict[Field, int] = {}
        for call in stage.calls:
            producers[call.value[0]] = producers.get(call.value[0], 0) + 1
        statistics = {each for each in producers if _is_statistic(graph, epilogues, each, field)}
        for producer, times in producers.items():
            if producer in bodies and times == 1 and len(graph.consumers[producer]) == 1:
                count, loads = count + bodies[producer].operations, loads + bodies[producer].loads
                statistics |= bodies[producer].statistics
            else:
                loads += times
        bodies[field] = _Body(count, loads, frozenset(statistics))
    return bodies


def _is_statistic(graph: Graph, epilogues: dict[Field, Epilogue], producer: Field, field: Field) -> bool:
    """Whether `producer` reduces as many points as `field` has, as a softmax's maximum does."""
    reduction = epilogues[producer].reduction if producer in epilogues else producer
    points = graph.sizes.points(field)
    return (
        is_accumulation(reduction)
        and graph.sizes.points(reduction) < points == graph.sizes.count(reduction.stages[1].axes)
        and len(graph.consumers[producer]) <= 3
    )


def _is_worth_storing(graph: Graph, field: Field, body: _Body, reads: Reads) -> bool:
    copies, most = sum(map(len, reads.values())), max(map(len, reads.values()))
    if (is_view(field) and body.operations <= 1 and most <= 8 * _MOST_READS) or not body.cost:
        return False
    if body.loads > 1 and (most > _MOST_READS or (copies - 1) * body.cost > _MOST_COPIED):
        return True
    machine, points = graph.machine, graph.sizes.points(field) * _repeats(graph, field)
    evaluations = sum(_evaluations(graph, stage, list(indices)) for stage, indices in reads.items())
    if evaluations <= points:
        return False
    inlined = evaluations * body.cost
    traffic = 2 * machine.byte * graph.sizes.bytes(field) + machine.dispatch * (1 - len(body.statistics))
    kept = points * body.cost + evaluations * LOAD + traffic * _repeats(graph, field)
    is_close = kept / 4 < inlined < 4 * kept
    return graph.choices.choose(field.name, "stored", kept < inlined, (True, False) if is_close else ())


def _repeats(graph: Graph, field: Field) -> int:
    return graph.sizes.extent(field.fold.axis) if field.fold else 1


def _evaluations(graph: Graph, stage: Stage, reads: list[tuple[Node, ...]]) -> float:
    """How often a stage evaluates a Func inlined at these indices. A thread's neighbouring points share some."""
    sizes = graph.sizes
    total = sizes.count(stage.axes) * _repeats(graph, stage.field)
    if graph.target.is_cpu:
        return total * len(reads)
    if as_contraction(stage, sizes):
        used = frozenset().union(*[index.free for indices in reads for index in indices])
        sharing = sizes.count(axis for axis in stage.axes if axis.var not in used)
        return _PROLOGUE_PENALTY * total * len(reads) / min(sharing, _PRODUCT_TILE)
    if len(reads) == 1 and {axis.var for axis in stage.axes if sizes.extent(axis) > 1} <= set(reads[0]):
        return total
    tile = _likely_tile(graph, stage)
    return total * sizes.footprint(reads, stage.axes, tile) / prod(tile.values())


def _likely_tile(graph: Graph, stage: Stage) -> dict[Axis, int]:
    extent = graph.sizes.extent
    pure = [axis for axis in stage.axes if not axis.reduction and extent(axis) > 1]
    large = [axis for axis in pure if extent(axis) > _THREAD_TILE]
    small = [axis for axis in pure if axis not in large]
    side = _THREAD_TILE if graph.sizes.count(pure) >= 8 * graph.machine.busy_threads else 1
    return {axis: extent(axis) for axis in small[:1]} | dict.fromkeys(large[-2:], side)
