"""The matrix-vector template: a product that reads each weight once, as a decoder does for each token.

Its time is that of streaming the matrix, plus that of a dispatch. So each thread keeps a run of the vector in registers
and multiplies several rows by it, and the small stages on either side join the product's kernel:

    normed[k] = x[k] * rsqrt(sum(x[j] ** 2, j))      every workgroup computes this again, in shared memory
    gate[n] = sum(dequantised(n, k) * normed[k], k)   a workgroup takes a few rows, and its threads share each
    out[n] = silu(gate[n]) * up[n]                    the workgroup goes on to its own rows of this

With packed weights, a thread's run is a block that has one scale, which `hoist_factors` takes out of the sum.

A vector that is normalised or long costs much to prepare. Then there are only as many workgroups as the device runs at
once. Each is persistent: it loops over its rows, and loads the next weights while it multiplies the current ones. So
that this loop has no barrier, each subgroup leaves its own sums in shared memory, and those are added up afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from pumice.runtime.format.program import CHUNK_BYTES

from ....frontend.directives import StageSchedule
from ....frontend.func import Func
from ....frontend.variables import Var
from ....ir import index as ix
from ....ir.bounds import Bounds, Interval, merge_boxes
from ....ir.node import Op
from ....lower.analysis.algorithm import Axis, Function
from ....tiling.integers import ceil_div, ceil_power, floor_power, round_up
from ...analysis.estimates import fixed_extent
from ...analysis.graph import is_accumulation, is_external
from ...analysis.loop_nests import Dataflow, FusedNest
from ...choices import Decision
from ..context import SchedulingContext
from ..loops import LoopVar, StageLoops
from ..row_reductions import RowShape, row_reduction_axis, split_row

_MIN_DEPTH, _MIN_ROWS = 128, 32
_MAX_RUN = 32
_MAX_VECTORS = 4  # A product with more than this is a matrix product.
_MAX_ROWS = 4  # More make a kernel's code so long that fetching it costs more than the rows save.
_NORM_OPERATIONS = 24  # What an element costs in each workgroup that recomputes a norm, with its loads and barriers.
_BINDINGS_WITH_PROLOGUE = 12
_RESIDENT_WORKGROUPS = 2  # How many of the largest a compute unit runs at once.
_PERSISTENT_ROWS, _MAX_ITERATIONS, _SMALLEST_SHARE = 2, 16, 0.25
Level = tuple[StageSchedule, Var]


class MatvecShape(NamedTuple):
    """A workgroup has `groups` of `threads`. Each group takes `rows` rows, of which a thread takes `run` neighbours.

    A persistent workgroup does all that for several `iterations`.
    """

    run: int
    threads: int
    groups: int
    rows: int
    iterations: int = 1

    @property
    def block(self) -> int:
        return self.iterations * self.groups * self.rows


@dataclass(frozen=True)
class Matvec:
    nest: FusedNest
    row: Axis
    depth: Axis
    sharing: list[Axis]  # Those along which the vector changes, and the matrix doesn't.
    vectors: list[Function]
    weights_per_chunk: int
    is_packed: bool


@dataclass
class MatvecKernel:
    """`root` is a product or a pointwise consumer, and `row` is its axis along which the products' rows lie."""

    root: FusedNest
    row: Axis
    products: list[Matvec]
    shape: MatvecShape
    # The vectors that each workgroup computes for itself, each with the reductions that it needs, producers first.
    prologues: dict[FusedNest, list[FusedNest]]


def as_matvec(context: SchedulingContext, nest: FusedNest) -> Matvec | None:
    sizes, matrix, reducer = context.sizes, nest.accesses.largest_read, nest.stage.reducer
    depth = row_reduction_axis(context, nest)
    if depth is None or matrix is None or nest.contraction or nest.nested or nest.output.fold or not reducer:
        return None
    is_plain_sum = set(reducer.ops or (None,)) == {Op.ADD} and nest.reduction_axes == [depth]
    if not is_plain_sum or (fixed_extent(depth) or 0) < _MIN_DEPTH or not context.model.has_cheap_barriers:
        return None
    along_depth = [read for read in nest.accesses.loop_reads if read.uses(depth)]
    rows = [axis for axis in nest.pure_axes if matrix.uses(axis) and not all(read.uses(axis) for read in along_depth)]
    row = max(rows, key=sizes.extent, default=None)
    sharing = [axis for axis in nest.pure_axes if not matrix.uses(axis) and fixed_extent(axis) != 1]
    if row is None or sizes.extent(row) < _MIN_ROWS or sizes.count(sharing) > _MAX_VECTORS:
        return None
    vectors = list(dict.fromkeys(read.func for read in along_depth if not read.uses(row)))
    per_chunk = floor_power(CHUNK_BYTES / matrix.bytes_per_step(depth))
    is_packed = any(read.reuse((depth,)) > 1 for read in along_depth if read.uses(row))
    return Matvec(nest, row, depth, sharing, vectors, per_chunk, is_packed)


def match_matvec(context: SchedulingContext, root: FusedNest, flow: Dataflow) -> MatvecKernel | None:
    """Takes in the products that only `root` reads, and that it reads a few rows at a time."""
    own = as_matvec(context, root)
    if not own and (root.reduction_axes or root.nested or root.output.fold or not root.pure_axes):
        return None
    row = own.row if own else context.layouts.output_axes(root)[-1]
    found = private_products(context, root, flow)
    if not (own or found):
        return None
    first = own or found[0]
    has_prologue = any(_statistics(context, each, flow) for each in first.vectors)
    readers = {reader for vector in first.vectors for reader in flow.readers.get(vector, ())}
    siblings = readers - {root, *[each.nest for each in found]}
    sibling_rows = sum(context.sizes.count(each.pure_axes) for each in siblings)
    shape = _choose_shape(context, root, row, first, has_prologue, sibling_rows)
    block = shape.block
    inner = [each for each in found if not first.sharing and _stays_within(context, root, row, block, each)]
    products = [*inner, own] if own else inner
    vectors = dict.fromkeys(vector for each in products for vector in each.vectors)
    prologues = {flow.fusable[each]: needed for each in vectors if (needed := _statistics(context, each, flow))}
    if not (inner or prologues or (own and own.is_packed)):
        context.graph.choices.withdraw(context.tuning_key(root), [Decision.MATVEC_SHAPE])
        return None  # The row reduction template streams a plain matrix just as well.
    for each in inner:
        each.nest.fused_into = root
    return MatvecKernel(root, row, products, shape, prologues)


def private_products(context: SchedulingContext, reader: FusedNest, flow: Dataflow) -> list[Matvec]:
    """The products of one vector that only `reader` reads."""
    nests = [flow.fusable[func] for func in reader.producers if func in flow.fusable and flow.readers[func] == [reader]]
    found = [each for nest in nests if _is_free(nest) and (each := as_matvec(context, nest))]
    return [each for each in found if each.nest.indices == each.nest.stage.indices and not each.sharing]


def _is_free(nest: FusedNest) -> bool:
    return nest.fused_into is None and not is_external(nest.output) and not nest.output.fold


def _stays_within(context: SchedulingContext, root: FusedNest, row: Axis, block: int, producer: Matvec) -> bool:
    """Whether a block of the root's rows reads just as many of the producer's, and nothing is computed twice."""
    if context.sizes.count(root.pure_axes) != context.sizes.count(producer.nest.pure_axes):
        return False
    start = ix.add(row.span.lo, ix.mul(ix.variable("block", ix.ceildiv(row.span.extent, block), 1), block))
    bounds = Bounds({row.var: Interval.sized(start, block)})
    box = merge_boxes(tuple(map(bounds, call.args)) for call in root.reads_of(producer.nest.output))
    wanted = [block if index is producer.row.var else 1 for index in producer.nest.indices]
    is_in_loop = bool(root.reduction_axes) and any(call.callee is producer.nest.output for call in root.loop_reads)
    return not is_in_loop and [span.extent for span in box] == list(map(ix.const, wanted))


def _statistics(context: SchedulingContext, vector: Function, flow: Dataflow) -> list[FusedNest]:
    """The reductions behind a normalised vector, producers first, if its readers could all compute it themselves."""
    nest, sizes = flow.fusable.get(vector), context.sizes
    if nest is None or not _is_free(nest) or nest.stage.number or not nest.axes:
        return []
    if fixed_extent(nest.axes[-1]) != sizes.points(vector) or any(fixed_extent(axis) != 1 for axis in nest.axes[:-1]):
        return []
    statistics, pending = list[FusedNest](), [nest]
    while pending:
        for producer in filter(None, map(flow.fusable.get, pending.pop().producers)):
            is_statistic = is_accumulation(producer.stage.function) and row_reduction_axis(context, producer)
            if is_statistic and _is_free(producer) and sizes.count(producer.axes) == sizes.points(vector):
                statistics = [producer, *[each for each in statistics if each is not producer]]
                pending.append(producer)
    is_private = all(set(flow.readers[each.output]) <= {nest, *statistics} for each in statistics)
    products = [as_matvec(context, reader) for reader in flow.readers[vector]]
    feeds_products = all(each and vector in each.vectors and not each.sharing for each in products)
    fits = sizes.bytes(vector) <= context.target.max_shared_bytes // 2
    # With few bindings, the kernel would have to copy a large source, such as an embedding, or its own matrix.
    is_large = any(sizes.bytes(each) > 4 * sizes.bytes(vector) for each in nest.producers)
    fits = fits and (not is_large or context.target.max_storage_buffers >= _BINDINGS_WITH_PROLOGUE)
    return statistics if is_private and feeds_products and fits else []


def settle_prologue(
    context: SchedulingContext, kernels: Sequence[MatvecKernel], vector: FusedNest, flow: Dataflow
) -> list[FusedNest]:
    """The nests that need no kernel, if recomputing `vector` in all its readers' workgroups is cheaper than one."""
    takers, sizes = [kernel for kernel in kernels if vector in kernel.prologues], context.sizes
    served = {each.nest for kernel in takers for each in kernel.products}
    workgroups = sum(sizes.count(each.root.pure_axes) / each.shape.block for each in takers)
    is_cheaper = _beats_a_dispatch(context, workgroups * sizes.points(vector.output))
    is_alone = all(len(kernel.prologues) == 1 for kernel in takers)
    if takers and is_cheaper and is_alone and served.issuperset(flow.readers[vector.output]):
        return [vector, *takers[0].prologues[vector]]
    for kernel in takers:
        del kernel.prologues[vector]
    return []


def _beats_a_dispatch(context: SchedulingContext, recomputed_elements: float) -> bool:
    return recomputed_elements * _NORM_OPERATIONS < context.machine.dispatch_cost


def _choose_shape(
    context: SchedulingContext, root: FusedNest, row: Axis, first: Matvec, has_prologue: bool, sibling_rows: int
) -> MatvecShape:
    """`sibling_rows` are those of other kernels that multiply the same vector, and so run beside this one."""
    machine, sizes = context.machine, context.sizes
    depth, vectors = sizes.extent(first.depth), sizes.count(first.sharing)
    total_rows, most = sizes.count(root.pure_axes) // vectors, min(machine.max_reduction_threads, 512)
    lanes, registers = min(machine.subgroup_threads, most), context.model.registers(context.target.subgroup_size)

    def threads_for(run: int, rounds: int) -> int:
        wanted = ceil_div(depth, run * rounds)
        return round_up(wanted, lanes) if wanted > lanes else ceil_power(wanted)

    # Each row of a thread takes 4 registers of weights, and its run takes one for each element.
    run = min(first.weights_per_chunk, _MAX_RUN, floor_power(registers / 4))
    while run > 1 and (depth % run or (run > 8 and total_rows * depth // run < machine.busy_threads // 2)):
        run //= 2
    threads = next(n for rounds in range(1, depth + 1) if (n := threads_for(run, rounds)) <= most)
    most_rows = floor_power(min(registers / 16, _MAX_ROWS) / vectors)
    rows = min(most_rows, floor_power(total_rows * threads / machine.busy_threads))
    rows = max(rows, min(2, most_rows))
    # Larger workgroups recompute a norm less often, but are otherwise slower.
    few, many = (max(min(machine.workgroup_threads * n, most) // threads, 1) for n in (1, 4))
    recomputes = has_prologue and _beats_a_dispatch(context, total_rows / (many * rows) * depth)
    best = MatvecShape(run, threads, many if recomputes else few, rows)
    runs = [each for each in (run, run // 2, run // 4, 2 * run) if 4 <= each <= _MAX_RUN and depth % each == 0]
    options = [
        MatvecShape(each, count, groups, rows)
        for each, rounds, groups, rows in product(runs, (1, 2, 4, 7, 8), (1, 2, 4, 8), (1, 2, 4, 8, 16))
        if lanes <= (count := threads_for(each, rounds)) * groups <= most and rows <= 2 * most_rows
    ]
    # A persistent thread holds the weights of two iterations, and all of its part of the vector.
    if not first.sharing and most_rows >= 2 * _PERSISTENT_ROWS and depth <= run * threads:
        resident, all_rows = _RESIDENT_WORKGROUPS * machine.compute_units, total_rows + sibling_rows
        # A small sibling gets more than its share of the device, so that it isn't the last to end.
        blocks = int(resident * max(total_rows / all_rows, _SMALLEST_SHARE) * sizes.extent(row) / total_rows)
        iterations = min(ceil_div(sizes.extent(row), max(blocks, 1) * many * _PERSISTENT_ROWS), _MAX_ITERATIONS)
        options.append(persistent := MatvecShape(run, threads, many, _PERSISTENT_ROWS, iterations))
        needs_waves = all_rows * threads / most_rows > resident * most
        saves_dispatch = has_prologue and _beats_a_dispatch(context, total_rows / persistent.block * depth)
        is_long = threads > machine.workgroup_threads
        if first.is_packed and iterations > 1 and needs_waves and (saves_dispatch or is_long):
            best = persistent
    return context.choose(root, Decision.MATVEC_SHAPE, best, options)


def schedule_matvec(context: SchedulingContext, kernel: MatvecKernel) -> None:
    root, shape = kernel.root, kernel.shape
    stages = {nest: context.loops(nest) for nest in (root, *[each.nest for each in kernel.products])}
    loops, is_persistent = stages[root], shape.iterations > 1
    # These Funcs do the multiplying.
    products = [
        _subgroup_sums(context, each, stages[each.nest], shape) if is_persistent else stages[each.nest].source
        for each in kernel.products
    ]
    block, own_rows = loops.split(loops[kernel.row], shape.block, "row")
    sharing = [axis for each in kernel.products if each.nest is root for axis in each.sharing]
    blocks = [*loops.over(axis for axis in root.pure_axes if axis not in (kernel.row, *sharing)), block]
    level = loops.stage, block.var
    for each, func in zip(kernel.products, products):
        stage = stages[each.nest]
        outer, rows = (blocks, own_rows) if each.nest is root else ([], stage[each.row])
        if is_persistent:
            context.schedule[func].compute_at(*level).store_in("shared")
            _bind_rows(stage, outer, rows, shape)
        else:
            _bind_product(context, each, stage, outer, rows, shape)
        if each.nest is not root:
            context.schedule[each.nest.output.source].compute_at(*level).store_in("shared")
    if not root.reduction_axes:
        _bind_rows(loops, blocks, own_rows, shape)
    for vector, statistics in kernel.prologues.items():
        readers = [func for each, func in zip(kernel.products, products) if vector.output in each.vectors]
        _schedule_prologue(context, shape, vector, statistics, readers, level)
    if is_persistent or kernel.prologues or len(kernel.products) > 1 or not root.reduction_axes:
        loops.stage.load_early()


def _bind_rows(loops: StageLoops, blocks: list[LoopVar], rows: LoopVar, shape: MatvecShape) -> None:
    """Gives each row one thread. The products need more threads than there are rows, so the rest are idle."""
    once, thread = loops.split(rows, max(shape.groups * shape.threads, shape.block), "thread")
    loops.bind(blocks, [thread], unrolled=[once, *[loop for loop in loops.current if loop.reduction]])


def _subgroup_sums(context: SchedulingContext, matvec: Matvec, merge: StageLoops, shape: MatvecShape) -> Func:
    """Factors each subgroup's part of every row out of the product, which is left to add those up."""
    runs, element = merge.split(merge[matvec.depth], shape.run, "element")
    rounds, thread = merge.split(runs, shape.threads, "thread", "round")
    subgroup, lane = merge.split(thread, min(context.machine.subgroup_threads, shape.threads), "lane", "subgroup")
    loops, part = merge.rfactor(subgroup)
    groups, row = loops.split(loops[matvec.row], shape.rows, "own", "group")
    _, group = loops.split(groups, shape.groups, "group", "iteration")
    _bind_runs(matvec, loops, [], [group, part, lane], [], [rounds, row], element)
    return loops.source


def _bind_product(
    context: SchedulingContext, matvec: Matvec, loops: StageLoops, blocks: list[LoopVar], rows: LoopVar,
    shape: MatvecShape,
) -> None:  # fmt: skip
    group, row = loops.split(rows, shape.rows, "own", "group")
    vectors: list[LoopVar] = []
    for loop in loops.over(matvec.sharing):
        outer, inner = loops.split(loop, loop.extent, "vector")
        blocks, vectors = [outer, *blocks], [*vectors, inner]
    runs, element = loops.split(loops[matvec.depth], shape.run, "element")
    rounds, thread = loops.split(runs, shape.threads, "thread", "round")
    # Several rounds are unrolled so that their loads are in flight together, as far as the registers allow.
    room = context.model.registers(context.target.subgroup_size) // 16
    serial, unrolled = loops.split_if_needed(rounds, min(rounds.extent, max(room // shape.rows, 1)), "burst")
    _bind_runs(matvec, loops, blocks, [group, thread], serial, [*unrolled, row, *vectors], element)


def _bind_runs(
    matvec: Matvec, loops: StageLoops, blocks: list[LoopVar], threads: list[LoopVar], serial: list[LoopVar],
    unrolled: list[LoopVar], element: LoopVar,
) -> None:  # fmt: skip
    if matvec.is_packed:
        loops.bind(blocks, threads, [*serial, *unrolled, element], unrolled)
        loops.stage.hoist_factors(element.var)
    else:
        loops.bind(blocks, threads, serial, unrolled, [element])


def _schedule_prologue(
    context: SchedulingContext, shape: MatvecShape, vector: FusedNest, statistics: list[FusedNest], readers: list[Func],
    level: Level,
) -> None:  # fmt: skip
    schedule, threads = context.schedule, shape.groups * shape.threads
    clones: list[Func] = []
    for nest in (vector, *reversed(statistics)):
        source = nest.stage.function.source
        clone = schedule.clone(source, clones or readers)
        clones.append(clone)
        loops = StageLoops(schedule, clone, nest.stage.number, context.loops(nest).current)
        along = loops.over(context.reduction_order(nest) or nest.axes[-1:])
        lanes = min(context.vector_width(nest, nest.axes[-1]), floor_power(prod(a.extent for a in along) / threads))
        row = split_row(loops, along, RowShape(1, threads, lanes))
        loops.bind([], [row.thread], row.rounds, row.unrolled, row.lanes)
        schedule[clone].compute_at(*level).store_in("shared" if nest is vector else "register")
    # Threads read runs that are a whole number of chunks apart. An odd number spreads them over all the banks.
    chunk, run = CHUNK_BYTES // vector.output.dtypes[0].itemsize, shape.run
    if run > chunk:
        schedule[clones[0]].pad_storage(Var(vector.output.axis_names[-1]), chunk, every=run)
