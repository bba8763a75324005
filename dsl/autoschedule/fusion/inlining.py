"""Inlining: decides which Funcs are stored, and which are recomputed wherever they are read.

Funcs are decided greedily, from the outputs back to the inputs. When a Func is reached, all of its consumers have been
decided, so it is known at which indices each kernel reads it. Inlining it passes those reads on to its producers:

    out[y, x] = rows[y - 1, x] + rows[y + 1, x]       out reads rows at 2 points
    rows[y, x] = gray[y, x - 1] + gray[y, x + 1]      if rows is inlined, out reads gray at 4

So `gray` is decided knowing that inlining it would make four copies. `costs.py` prices the alternatives.

Many small steps, each of which pays, can add up to a kernel that takes the driver seconds to compile, as the levels of
a pyramid do. So each kernel's code is counted as it grows, and a Func whose copies don't fit is stored.
"""

from __future__ import annotations

from pumice.runtime.dtypes import i8

from ...ir import build
from ...ir import index as ix
from ...ir.expressions import Call
from ...ir.node import Op, walk
from ...lower.analysis.algorithm import Function, Stage
from ..analysis.blocked_scans import results_between_scans
from ..analysis.butterflies import as_butterfly, stays_butterfly
from ..analysis.contractions import as_contraction, is_sum_of_products
from ..analysis.epilogues import Epilogue
from ..analysis.graph import FuncGraph, is_accumulation, is_view
from ..analysis.packed_constants import unpacking_funcs
from ..analysis.partial_reads import cheap_partly_read_funcs
from ..analysis.permutations import continues_row_chain
from ..choices import Decision
from ..machine import LOAD_COST, SHARED_LOAD_COST, count_instructions
from .costs import FusionCosts, Indices

# The distinct indices at which each stored stage reads one Func, as an ordered set.
Uses = dict[Stage, dict[Indices, None]]

_MAX_COPIES = 160  # Of one inlined Func in one stage.
_MAX_CODE_GROWTH = 1500  # The operations that inlining one Func may add to the program.
_MAX_KERNEL_CODE = 2000  # The instructions for one point of a kernel, past which nothing more is copied into it.
_HIGH_REUSE = 64
_CLAMP_COST = 6  # For each read near a border.
_TUNING_RANGE = 4  # The tuner may reverse a decision if the two costs are within this factor of each other.


def choose_stored(graph: FuncGraph, epilogues: dict[Function, Epilogue]) -> set[Function]:
    """The Funcs that are not inlined. Whether one goes to shared or to device memory is settled by the templates."""
    stored = {func for func in graph.funcs if graph.must_store(func) or func in epilogues}
    if graph.machine.model.has_fast_shared_memory:
        stored |= results_between_scans(graph)
    inside_epilogues = {func for epilogue in epilogues.values() for func in epilogue.between}
    too_dear_to_store = unpacking_funcs(graph) | cheap_partly_read_funcs(graph)
    quantized = _quantized_vectors(graph)
    stored.update(quantized.values())
    too_dear_to_store |= quantized.keys()
    costs = FusionCosts(graph, stored, epilogues)
    undecided: dict[Function, Uses] = {func: {} for func in graph.funcs if func not in stored}
    shared_by: dict[Stage, Stage] = {}
    code: dict[Stage, int] = {}  # The instructions of each stored stage, with all that has been inlined so far.

    def record_reads(stage: Stage) -> None:
        code[stage] = count_instructions(stage.expressions)
        for call in stage.calls:
            if call.callee in undecided:
                undecided[call.callee].setdefault(stage, {})[call.args] = None

    def pass_reads_on(definition: Stage, uses: Uses) -> None:
        calls = [call for call in definition.calls if call.callee in undecided]
        if not calls:
            return
        for consumer, points in uses.items():
            for point in points:
                at_point = build.substitution(dict(zip(definition.indices, point)))
                for call in calls:
                    undecided[call.callee].setdefault(consumer, {})[tuple(map(at_point, call.args))] = None

    for stage in [stage for func in graph.funcs if func in stored for stage in func.stages]:
        record_reads(stage)
    while undecided:
        func, uses = undecided.popitem()  # The last, so consumers go first.
        if not uses:
            continue
        # Each copy takes the place of a load.
        size = count_instructions(func.stages[0].values) - LOAD_COST
        grown = {stage: code[stage] + size * len(points) for stage, points in uses.items()}
        fills_kernel = any(grown[stage] > _MAX_KERNEL_CODE and len(points) > 1 for stage, points in uses.items())
        is_inlined = func in inside_epilogues or (func in too_dear_to_store and not fills_kernel)
        if not is_inlined and _is_worth_storing(graph, costs, func, uses, shared_by, fills_kernel):
            stored.add(func)
            record_reads(func.stages[0])
        else:
            code |= grown
            pass_reads_on(func.stages[0], uses)
    return stored


def _is_worth_storing(
    graph: FuncGraph, costs: FusionCosts, func: Function, uses: Uses, shared_by: dict[Stage, Stage], fills_kernel: bool
) -> bool:
    """Settles the clear cases by rule, and the rest by comparing costs.

    `shared_by` maps each stage that is expected to go to shared memory to the consumer whose kernel will compute it.
    This function adds to it, so that a chain of stencils is seen to end up in one kernel.
    """
    point, copies, most_copies = costs.point_costs[func], sum(map(len, uses.values())), max(map(len, uses.values()))
    kernel, *other_kernels = {shared_by.get(stage, stage) for stage in uses}
    can_share = not other_kernels and not func.fold and copies > 1 and _is_read_as_stencil(graph, kernel, uses)
    max_loads = graph.machine.model.max_loads_per_thread
    would_spill = most_copies > 1 and point.loads > 1 and most_copies * point.loads > max_loads
    if graph.exceeds_buffer(func) and most_copies <= _MAX_COPIES:
        if not (would_spill and can_share and graph.may_rely_on_shared_memory):
            return False
        graph.must_share.add(func)
        shared_by[func.stages[0]] = kernel
        return True
    if _unpacks_weights(graph, func):
        return False
    if butterfly := as_butterfly(func.stages[0]):
        # Inlined anywhere but in an elementwise consumer, each point would cost a whole butterfly.
        (consumer, points), *_ = uses.items()
        return copies > 1 or not stays_butterfly(butterfly, func.stages[0], consumer, next(iter(points)))
    if len(uses) == 1 and not func.fold and continues_row_chain(graph, func, *next(iter(uses.items()))):
        return True
    if is_view(func) and _is_interleaved_operand(graph, func, uses):
        return True

    # If anything behind a plain view is stored, it is better stored in its own shape, where its kernel can fuse.
    is_plain_view = is_view(func) and (point.operations <= 1 or len(func.stages[0].calls) == 1)
    is_plain_view = is_plain_view and most_copies <= 8 * _MAX_COPIES
    if (is_plain_view and not (can_share and point.has_boundary_condition)) or not point.code_size:
        return False

    code_growth = (copies - 1) * point.code_size
    is_too_large = would_spill or (point.loads > 1 and (most_copies > _MAX_COPIES or code_growth > _MAX_CODE_GROWTH))
    is_too_large |= fills_kernel and not is_plain_view
    counts = {stage: costs.evaluations(stage, list(points)) for stage, points in uses.items()}
    if sum(counts.values()) <= costs.points(func) and not is_too_large:
        return False  # Inlining recomputes nothing.

    if sum(counts.values()) >= _HIGH_REUSE * costs.points(func) and _follows_reduction(graph, func):
        return True

    evaluations = sum(count * costs.underuse(stage) for stage, count in counts.items())
    at_borders = sum(
        costs.iterations(stage) * costs.underuse(stage) * costs.border_reads(func, len(points))
        for stage, points in uses.items()
    )
    inlined = costs.evaluating(func, evaluations + at_borders) + at_borders * _CLAMP_COST
    stored = costs.storing(func) + evaluations * LOAD_COST
    shared = costs.sharing(func) + evaluations * SHARED_LOAD_COST
    if can_share and (shared < stored or is_plain_view):
        stored, shared_by[func.stages[0]] = shared, kernel
    is_close = stored / _TUNING_RANGE < inlined < _TUNING_RANGE * stored and not is_too_large
    options = (True, False) if is_close else ()
    return graph.choices.choose(func.name, Decision.STORE, is_too_large or stored < inlined, options)


def _unpacks_weights(graph: FuncGraph, func: Function) -> bool:
    """Whether it expands several values from each word of a large array, as dequantisation does.

    Storing those would give up the smaller size, and write and read more than the whole product otherwise does.
    """
    sizes, stage = graph.sizes, func.stages[0]
    sources = {call.callee for call in stage.calls}
    if any(each.stages for each in sources) or 2 * sum(map(sizes.bytes, sources)) > sizes.bytes(func):
        return False
    shifts = [node.args for node in walk(stage.values) if node.op is Op.SHR]
    return any(isinstance(word, Call) and count.op is not Op.CONST for word, count in shifts)


def _quantized_vectors(graph: FuncGraph) -> dict[Function, Function]:
    """The Funcs `scale * codes` that only matrix-vector products read, each with the Func of its i8 codes.

    If the codes are stored and the rest is inlined, those products can be integer dot products.
    """
    found = {}
    for func in graph.funcs:
        value = func.stages[0].values[0]
        widened = [each.args[0] for each in value.args if each.op is Op.CAST] if value.op is Op.MUL else []
        codes = [each.callee for each in widened if isinstance(each, Call) and each.dtype is i8 and each.callee.stages]
        readers = (each.stages[-1] for each in graph.consumers[func])
        if len(codes) == 1 and all(
            is_sum_of_products(each) and not as_contraction(each, graph.sizes) for each in readers
        ):
            found[func] = codes[0]
    return found


def _follows_reduction(graph: FuncGraph, func: Function) -> bool:
    """Whether it alone reads a reduction of its own size, whose kernel can then compute it without another dispatch."""
    producer = func
    while len(found := _private_producers(graph, producer)) == 1:
        (producer,) = found
        if is_accumulation(producer):
            return True
    return False


def _private_producers(graph: FuncGraph, func: Function) -> set[Function]:
    callees = {call.callee for call in func.stages[0].calls if call.callee.stages}
    size = graph.sizes.points(func)
    return {each for each in callees if len(graph.consumers[each]) == 1 and graph.sizes.points(each) == size}


def _is_interleaved_operand(graph: FuncGraph, view: Function, uses: Uses) -> bool:
    """Whether a view interleaves its last axis, as space-to-depth does, for a product that reads it many times.

    Inlined, it would make the product gather single elements. Stored, it can be read in vectors.
    """
    stage, sizes = view.stages[0], graph.sizes
    indices = [index for call in stage.calls for index in call.args]
    if not any(index.op is Op.MOD and index.args[:1] == stage.indices[-1:] for index in indices):
        return False
    for consumer, points in uses.items():
        used = frozenset().union(*[index.free for point in points for index in point])
        visits = sizes.count(axis for axis in consumer.axes if axis.var in used)
        if as_contraction(consumer, sizes) and visits >= 4 * sizes.points(view):
            return True
    return False


def _is_read_as_stencil(graph: FuncGraph, kernel: Stage, uses: Uses) -> bool:
    """Whether the kernel is large and two-dimensional, and its reads differ only by offsets along its last two axes."""
    sizes = graph.sizes
    pure = [axis for axis in kernel.axes if not axis.reduction and sizes.extent(axis) > 4]
    if not graph.machine.model.has_fast_shared_memory or as_contraction(kernel, sizes) or len(pure) < 2:
        return False
    if sizes.extent(pure[-1]) < 64 or sizes.count(pure) < graph.machine.busy_threads:
        return False
    for stage, points in uses.items():
        long_axes = [axis for axis in stage.axes if axis.dimension is not None and sizes.extent(axis) > 4]
        tiled = {axis.var for axis in long_axes[-2:]}
        for indices in zip(*points):
            bases = {ix.split_constant(index)[0] for index in indices}
            if len(bases) > 1 or (len(set(indices)) > 1 and not bases <= tiled):
                return False
    return True
