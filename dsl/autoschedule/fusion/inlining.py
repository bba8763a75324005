"""Decides which Funcs are stored and which are recomputed, from the outputs back to the inputs.

When a Func's turn comes, all its consumers are settled, so it is known at which indices each kernel reads it. Inlining
it passes those reads on to its producers.
"""

from __future__ import annotations

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ...lower.analysis.fields import Field, Stage
from ..analysis.contractions import as_contraction
from ..analysis.epilogues import Epilogue
from ..analysis.graph import Graph, is_view
from ..machine import LOAD, SHARED_ACCESS
from .costs import Costs

Reads = dict[Stage, dict[tuple[Node, ...], None]]  # the indices at which each stored stage reads a Func

_MOST_READS = 160  # of one inlined Func in one stage
_CLAMPS = 6  # operations for a read that meets a boundary
_MOST_COPIED = 1500  # operations that inlining one Func may add to the program's code


def choose_stored(graph: Graph, epilogues: dict[Field, Epilogue]) -> set[Field]:
    stored = {field for field in graph.funcs if graph.must_store(field) or field in epilogues}
    fused = {field for epilogue in epilogues.values() for field in epilogue.between}
    costs = Costs(graph, stored, epilogues)
    reads: dict[Field, Reads] = {field: {} for field in graph.funcs}
    hosts: dict[Stage, Stage] = {}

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
        if field not in fused and _is_worth_storing(graph, costs, field, own, hosts):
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


def _is_worth_storing(graph: Graph, costs: Costs, field: Field, reads: Reads, hosts: dict[Stage, Stage]) -> bool:
    """If it is best kept in shared memory, `hosts` learns whose kernel it will be in."""
    body, copies, most = costs.bodies[field], sum(map(len, reads.values())), max(map(len, reads.values()))
    if graph.sizes.bytes(field) > graph.target.max_buffer_bytes and most <= _MOST_READS:
        return False
    if is_view(field) and _regroups_for_window(graph, field, reads):
        return True
    # What a view of one Func shows is better stored in its own shape, in which its kernel can fuse.
    is_free = is_view(field) and (body.operations <= 1 or len(field.stages[0].calls) == 1)
    is_free = is_free and most <= 8 * _MOST_READS
    host, *others = {hosts.get(stage, stage) for stage in reads}
    can_share = not others and not field.fold and copies > 1 and _is_stencil(graph, host, reads)
    if (is_free and not (can_share and body.has_boundary)) or not body.size:
        return False
    points = costs.points(field)
    counts = {stage: costs.evaluations(stage, list(indices)) for stage, indices in reads.items()}
    is_bulky = body.loads > 1 and (most > _MOST_READS or (copies - 1) * body.size > _MOST_COPIED)
    if sum(counts.values()) <= points and not is_bulky:
        return False
    evaluations = sum(count * costs.idleness(stage) for stage, count in counts.items())
    at_edges = sum(
        costs.steps(stage) * costs.idleness(stage) * costs.edge_reads(field, len(indices))
        for stage, indices in reads.items()
    )
    inlined = costs.evaluating(field, evaluations + at_edges) + at_edges * _CLAMPS
    kept, shared = costs.storing(field) + evaluations * LOAD, costs.sharing(field) + evaluations * SHARED_ACCESS
    if can_share and (shared < kept or is_free):
        kept, hosts[field.stages[0]] = shared, host
    options = (True, False) if kept / 4 < inlined < 4 * kept and not is_bulky else ()
    return graph.choices.choose(field.name, "stored", is_bulky or kept < inlined, options)


def _regroups_for_window(graph: Graph, field: Field, reads: Reads) -> bool:
    """Whether it interleaves elements that a product reads many times, and could then read as vectors."""
    stage, sizes = field.stages[0], graph.sizes
    indices = [index for call in stage.calls for index in call.args]
    if not any(index.op is Op.MOD and index.args[:1] == stage.indices[-1:] for index in indices):
        return False
    for reader, points in reads.items():
        used = frozenset().union(*[index.free for point in points for index in point])
        visits = sizes.count(axis for axis in reader.axes if axis.var in used)
        if as_contraction(reader, sizes) and visits >= 4 * sizes.points(field):
            return True
    return False


def _is_stencil(graph: Graph, host: Stage, reads: Reads) -> bool:
    """Whether a large kernel reads it only around the points of its own last two axes."""
    sizes = graph.sizes
    pure = [axis for axis in host.axes if not axis.reduction and sizes.extent(axis) > 4]
    if graph.target.is_cpu or as_contraction(host, sizes) or len(pure) < 2:
        return False
    if sizes.extent(pure[-1]) < 64 or sizes.count(pure) < graph.machine.busy_threads:
        return False
    for stage, points in reads.items():
        tiled = {
            axis.var
            for axis in [each for each in stage.axes if each.dimension is not None and sizes.extent(each) > 4][-2:]
        }
        for indices in zip(*points):
            varying = {ix.split_constant(index)[0] for index in indices}
            if len(varying) > 1 or (len(set(indices)) > 1 and not varying <= tiled):
                return False
    return True
