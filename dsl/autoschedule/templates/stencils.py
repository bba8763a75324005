"""The stencil template: overlapped tiling. A workgroup computes what it needs of its producers in shared memory.

    rows[y, x] = image[y, x - 1] + image[y, x] + image[y, x + 1]
    out[y, x] = rows[y - 1, x] + rows[y, x] + rows[y + 1, x]

    out.gpu_tile((y, x), (yo, xo), (yi, xi), (32, 64))
    rows.compute_at(out, xo).store_in("shared").gpu_threads(y, x)

Each workgroup computes 34 × 64 points of `rows`: its tile and a halo, which its neighbours compute again. A producer is
fused in this way if the halo costs less than a dispatch and a trip through device memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...frontend.variables import Var
from ...ir import index as ix
from ...ir.bounds import Bounds, Interval, union
from ...ir.node import Node
from ...ir.prover import upper_bound
from ...lower.analysis.algorithm import Axis, Function
from ...tiling.integers import ceil_div
from ..analysis.estimates import point_bytes
from ..analysis.graph import is_accumulation, is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from ..choices import Decision
from ..machine import LOAD_COST
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .pointwise import PointwiseShape, bind_pointwise, choose_shape, unroll_reduction
from .row_reductions import row_reduction_axis
from .thread_tiles import ThreadCost, ThreadTile, is_unrolled_window, split_off_channels

VariableRanges = dict[Node, Interval]  # The values that a nest's variables take within one workgroup.

_MIN_WIDTH = 64
_MAX_REDUNDANCY = 5  # How many times over a producer may be computed, halos included.
_MAX_WINDOW_OPERATIONS = 200
_ROW_PADDING = 16  # An allowance, in elements, for lowering's alignment of each row in shared memory.
_STENCIL_DECISIONS = Decision.STENCIL_VECTOR_WIDTH, Decision.STENCIL_THREAD_ROWS, Decision.STENCIL_WORKGROUP_SHAPE


@dataclass
class StencilKernel:
    shape: PointwiseShape
    # The extents of the region that a workgroup computes of each producer.
    producers: dict[FusedNest, list[int]]
    # Whether the producers are computed again at each iteration of the consumer's reduction, instead of once before it.
    is_inside_reduction: bool


def match_stencils(context: SchedulingContext, consumer: FusedNest, flow: Dataflow) -> StencilKernel | None:
    """Takes in the producers that cost less to recompute around each tile than to send through device memory."""
    sizes, (axes, _) = context.sizes, split_off_channels(context, consumer)
    long_axes = [axis for axis in axes if sizes.extent(axis) > 4]
    if not context.model.has_fast_shared_memory or consumer.output.fold or not _is_pointwise(context, consumer):
        return None
    if len(long_axes) < 2 or long_axes[-1] is not axes[-1] or sizes.extent(axes[-1]) < _MIN_WIDTH:
        return None
    candidates = [func for func in consumer.producers if _can_be_staged(context, flow.fusable.get(func))]
    if not candidates or sizes.count(consumer.pure_axes) < context.machine.busy_threads:
        return None
    shape = choose_shape(context, consumer, long_axes[-2], *_largest_thread_tile(candidates))
    has_serial_loop = bool(consumer.reduction_axes) and not is_unrolled_window(consumer) and not consumer.nested
    for is_inside_reduction in (False, True) if has_serial_loop else (False,):
        kernel = StencilKernel(shape, {}, is_inside_reduction)
        _add_producers(context, consumer, kernel, flow)
        if kernel.producers:
            return kernel
    context.graph.choices.withdraw(context.tuning_key(consumer), _STENCIL_DECISIONS)
    return None


def _is_pointwise(context: SchedulingContext, nest: FusedNest) -> bool:
    """Whether each of its points is left to one thread."""
    if not nest.stage.number:
        return True
    return nest.is_reduction and not nest.contraction and not row_reduction_axis(context, nest)


def _largest_thread_tile(producers: Sequence[Function]) -> tuple[int, int]:
    """The most rows and lanes for a thread of the consumer.

    Wide values get fewer rows, to leave shared memory for other workgroups. More lanes than one vector holds would
    cause bank conflicts.
    """
    widest_point = max(map(point_bytes, producers))
    widest_element = max(dtype.itemsize for each in producers for dtype in each.dtypes)
    return 4 if widest_point <= 4 else 2 if widest_point <= 8 else 1, CHUNK_BYTES // widest_element


def _can_be_staged(context: SchedulingContext, nest: FusedNest | None) -> bool:
    if nest is None or nest.fused_into is not None or is_external(nest.output) or nest.output.fold:
        return False
    if nest.indices != nest.stage.indices or not nest.indices:
        return False
    if not nest.stage.number:
        return True
    is_short = context.sizes.count(nest.reduction_axes) * nest.operations <= _MAX_WINDOW_OPERATIONS
    return is_short and nest.is_reduction and not nest.contraction and is_accumulation(nest.stage.function)


def _add_producers(context: SchedulingContext, consumer: FusedNest, kernel: StencilKernel, flow: Dataflow) -> None:
    """Adds producers to the kernel, and then their producers, for as long as they fit and pay.

    This is bounds inference on one workgroup's tile, whose corner is symbolic. A producer's region is known only when
    all of its readers are in the kernel, and it grows by a halo with each level.
    """
    sizes, tile = context.sizes, kernel.shape.workgroup_tile
    ranges = {consumer: _tile_ranges(consumer, kernel)}
    tiles = prod(ceil_div(sizes.extent(axis), tile.get(axis, 1)) for axis in consumer.pure_axes)
    if kernel.is_inside_reduction:
        tiles *= sizes.count(consumer.reduction_axes)
    rectangle = [axis for axis in (kernel.shape.row_axis, kernel.shape.axes[-1]) if axis is not None]
    planes = tiles // prod(ceil_div(sizes.extent(axis), tile[axis]) for axis in rectangle)
    free_bytes = budget = context.target.max_shared_bytes * 3 // 4
    pending = [consumer]
    while pending:
        for func in pending.pop().producers:
            producer, readers = flow.fusable.get(func), flow.readers[func]
            if producer is None or not _can_be_staged(context, producer) or any(each not in ranges for each in readers):
                continue
            if kernel.is_inside_reduction and any(call.callee is func for call in consumer.epilogue_reads):
                continue
            region = _required_region(func, {reader: ranges[reader] for reader in readers})
            if not region:
                continue
            extents = [max(upper_bound(span.extent), 1) for span in region]
            stored, whole = ([each[d] for d in context.layouts.order(func)] for each in (extents, sizes.shape(func)))
            size = prod(stored[:-1]) * (stored[-1] + _ROW_PADDING) * point_bytes(func)
            passes, in_use = planes * prod(stored[:-2]) / prod(whole[:-2]), 1 - (free_bytes - size) / budget
            if size <= free_bytes and _pays(context, producer, tiles * prod(extents), passes, in_use):
                producer.fused_into, kernel.producers[producer] = consumer, extents
                free_bytes -= size
                spans = [Interval.sized(span.lo, extent) for span, extent in zip(region, extents)]
                ranges[producer] = dict(zip(producer.indices, spans))
                ranges[producer] |= {axis.var: axis.span for axis in producer.reduction_axes}
                pending += ranges


def _tile_ranges(consumer: FusedNest, kernel: StencilKernel) -> VariableRanges:
    tile, ranges = kernel.shape.workgroup_tile, VariableRanges()
    for axis in consumer.axes:
        corner = ix.add(axis.span.lo, ix.variable(axis.name, axis.span.extent, 1))
        ranges[axis.var] = Interval.sized(corner, tile.get(axis, 1))
    whole = consumer.nested_axes + ([] if kernel.is_inside_reduction else consumer.reduction_axes)
    return ranges | {axis.var: axis.span for axis in whole}


def _required_region(func: Function, readers: Mapping[FusedNest, VariableRanges]) -> list[Interval] | None:
    """Returns None unless every index is affine, because only then is lowering sure to find bounds as tight."""
    spans: list[list[Interval]] = [[] for _ in func.region]
    for reader, ranges in readers.items():
        bounds = Bounds(ranges)
        for found, indices in zip(spans, zip(*[call.args for call in reader.reads_of(func)])):
            if not all(atom in ranges for index in indices for atom in ix.split_terms(index)[0]):
                return None
            found += map(bounds, dict.fromkeys(indices))
    return list(map(union, spans))


def _pays(
    context: SchedulingContext, producer: FusedNest, computed_points: int, passes: float, shared_in_use: float
) -> bool:
    """Whether staging a producer saves more than it adds.

    `passes` is how often each of the producer's planes is computed. It is 3 for a stencil that reaches the planes above
    and below. The workgroups of different planes run too far apart to share a cache, so each pass reads memory again.

    `shared_in_use` is the fraction of the shared memory budget that the kernel would then take. Beyond a third, too few
    workgroups fit on a compute unit to hide each other's waiting.
    """
    sizes, points = context.sizes, context.sizes.points(producer.output)
    if producer.output in context.graph.must_share:
        return True
    if computed_points > _MAX_REDUNDANCY * points:
        return False
    iterations = sizes.count(producer.reduction_axes)
    point_cost = producer.operations * iterations + LOAD_COST * (len(producer.reads) * iterations) ** 0.5
    # Arithmetic and traffic overlap, so a kernel with much arithmetic would have hidden most of its traffic anyway.
    traffic = 2 * context.model.byte_cost * sizes.bytes(producer.output)
    saved = context.machine.dispatch_cost + max(traffic - point_cost * points / 2, traffic / 4)
    halos, barriers = (computed_points - points) * point_cost, 4 * points
    added = halos + barriers + points * point_cost * max(shared_in_use - 1 / 3, 0)
    added += max(round(passes) - 1, 0) * traffic / 2
    options = (True, False) if added < 4 * saved else ()
    return context.graph.choices.choose(producer.output.name, Decision.STAGE_IN_SHARED_MEMORY, added < saved, options)


def schedule_stencils(context: SchedulingContext, consumer: FusedNest, kernel: StencilKernel) -> None:
    loops = context.loops(consumer)
    block, reduction = bind_pointwise(context, consumer, loops, kernel.shape, may_unroll=not kernel.is_inside_reduction)
    level = reduction[-1] if kernel.is_inside_reduction else block
    for producer, extents in kernel.producers.items():
        own = context.loops(producer)
        own.current[: len(extents)] = [LoopVar(loop.name, extent, False) for loop, extent in zip(own.current, extents)]
        shared = context.schedule[producer.output.source].compute_at(loops.stage, level.var).store_in("shared")
        # Its threads and its storage follow the order that it would have in memory, such as channels last.
        order = context.layouts.order(producer.output)
        axes = [next(axis for axis in producer.pure_axes if axis.var is producer.indices[d]) for d in order]
        if context.layouts.is_reordered(producer.output):
            shared.reorder_storage(*[Var(producer.output.axis_names[d]) for d in order])
        tile = _choose_producer_tile(context, consumer, producer, axes, own, prod(kernel.shape.workgroup))
        inner = [own.split(own[axis], n, f"{axis.name}_inner")[1] for axis, n in tile.items() if n > 1]
        lanes = [inner.pop()] if tile[axes[-1]] > 1 else []
        serial, unrolled = unroll_reduction(context, producer, own, prod(tile.values()))
        own.bind([], own.over(axes), serial, [*unrolled, *inner], lanes)


def _choose_producer_tile(
    context: SchedulingContext, consumer: FusedNest, producer: FusedNest, axes: list[Axis], loops: StageLoops,
    threads: int,
) -> ThreadTile:  # fmt: skip
    """A thread takes one vector of a producer at a time, or several rows of it if they share many of their reads."""
    cost = ThreadCost(context, producer)
    lanes = min(context.vector_width(producer, axes[-1]), 4)
    vector = {axes[-1]: lanes}
    if len(axes) == 1 or cost.loads_per_point(vector | {axes[-2]: 4}) >= 0.7 * cost.loads_per_point(vector):
        return vector

    def time_to_fill(shape: tuple[int, int]) -> float:
        tile = dict(zip(axes[-2:], shape))
        rounds = ceil_div(prod(ceil_div(loops[axis].extent, tile.get(axis, 1)) for axis in axes), threads)
        return rounds * (cost.code_size(tile) + LOAD_COST * cost.loads(tile))

    shapes = [(rows, n) for rows in (1, 2, 4, 8, 16) for n in {1, lanes} if rows * n <= 16]
    shapes.sort(key=lambda shape: (time_to_fill(shape), shape))
    shape = context.choose(consumer, f"{Decision.PRODUCER_TILE} {producer.structure}", shapes[0], shapes[:5])
    return dict(zip(axes[-2:], shape))
