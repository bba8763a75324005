"""The normalization template: fuses row reductions with the kernel that uses them, as in softmax and layer norm.

    row_max[i] = max_over(x[i, k], k)
    row_sum[i] = sum(exp(x[i, k] - row_max[i]), k)
    out[i, j] = exp(x[i, j] - row_max[i]) / row_sum[i]

    out.gpu_blocks(i)
    row_max.compute_at(out, i).store_in("register")
    row_sum.compute_at(out, i).store_in("register")

The same threads share a row in every stage. Each pass after the first finds the row in the cache.

Threads gain nothing from sharing a row that is very short, or that isn't contiguous. If such a row fits in registers,
one thread takes all of it. But a small array costs less to read across its rows than two more dispatches would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from ...ir.expressions import Call
from ...ir.node import Node
from ...lower.analysis.algorithm import Axis, Function
from ..analysis.estimates import fixed_extent
from ..analysis.graph import is_accumulation, is_external
from ..analysis.loop_nests import Dataflow, FusedNest
from .context import SchedulingContext
from .row_reductions import MIN_ROW_LENGTH, choose_row_shape, row_reduction_axis, split_row

# If there are too few rows to fill the device, a longer row than this is better split over several workgroups.
_MAX_UNSPLIT_ROW = 1 << 15
_MAX_SHORT_ROW = 64
# These limit an array whose rows aren't contiguous, so that each element takes a memory transaction of its own.
_MAX_STRIDED_ROW, _MAX_STRIDED_POINTS_PER_UNIT = 4096, 1024


@dataclass
class NormalizationKernel:
    rows: list[Axis]  # The consumer's axes that count rows.
    members: dict[FusedNest, list[Axis]]  # The consumer and then its reductions, each with its own axes for `rows`.

    def fuse_into(self, head: FusedNest) -> NormalizationKernel:
        for member in self.members.keys() - {head}:
            member.fused_into = head
        return self


def match_normalization(context: SchedulingContext, consumer: FusedNest, flow: Dataflow) -> NormalizationKernel | None:
    kernel = find_normalization(context, consumer, flow)
    return kernel and kernel.fuse_into(consumer)


def find_normalization(context: SchedulingContext, consumer: FusedNest, flow: Dataflow) -> NormalizationKernel | None:
    """The row reductions that only this kernel reads, and only for the row that it is working on."""
    is_pure = not consumer.stage.number and len(consumer.output.stages) == 1
    if consumer.output.fold or consumer.contraction:
        return None
    if not is_pure and not (row_reduction_axis(context, consumer) and consumer.init_and_epilogue):
        return None
    return _with_statistics(context, consumer, flow, lambda nest, _: bool(row_reduction_axis(context, nest)))


def match_short_normalization(
    context: SchedulingContext, consumer: FusedNest, flow: Dataflow
) -> NormalizationKernel | None:
    """Like `match_normalization`, for rows that are short enough for one thread."""
    if not _is_plain_map(consumer):
        return None
    model = context.model

    def is_short(nest: FusedNest, kernel: NormalizationKernel) -> bool:
        length = prod(fixed_extent(axis) or _MAX_SHORT_ROW + 1 for axis in nest.reduction_axes)
        fits = length * max(len(nest.loop_reads), len(consumer.reads)) <= model.max_loads_per_thread
        fits &= length * max(nest.operations, consumer.operations) <= model.max_unrolled_operations
        results = prod(fixed_extent(axis) or 0 for axis in consumer.axes if axis not in kernel.rows)
        return 1 < length == results <= _MAX_SHORT_ROW and fits and bool(kernel.rows)

    kernel = _with_statistics(context, consumer, flow, is_short) if model.unrolls_reductions else None
    return kernel and kernel.fuse_into(consumer)


def match_strided_normalization(
    context: SchedulingContext, consumer: FusedNest, flow: Dataflow
) -> NormalizationKernel | None:
    """Like `match_normalization`, for a small array whose rows may run in any direction."""
    sizes, machine = context.sizes, context.machine
    if not _is_plain_map(consumer):
        return None

    def is_small(nest: FusedNest) -> bool:
        is_fixed = all(fixed_extent(axis) for axis in nest.axes)
        return is_fixed and sizes.count(nest.axes) <= _MAX_STRIDED_POINTS_PER_UNIT * machine.compute_units

    def suits(nest: FusedNest, _: NormalizationKernel) -> bool:
        is_row = nest.is_reduction and MIN_ROW_LENGTH <= sizes.count(nest.reduction_axes) <= _MAX_STRIDED_ROW
        return is_row and is_small(nest)

    if not context.model.has_cheap_barriers or not is_small(consumer):
        return None
    kernel = _with_statistics(context, consumer, flow, suits, may_cross_rows=True)
    return kernel and kernel.fuse_into(consumer)


def _is_plain_map(nest: FusedNest) -> bool:
    """Whether it is the only definition of its Func, and is neither in a fold nor a butterfly."""
    return not (nest.output.fold or len(nest.output.stages) > 1 or nest.stage.number or nest.butterfly)


def _with_statistics(
    context: SchedulingContext,
    consumer: FusedNest,
    flow: Dataflow,
    suits: Callable[[FusedNest, NormalizationKernel], bool],
    may_cross_rows: bool = False,
) -> NormalizationKernel | None:
    kernel: NormalizationKernel | None = None
    pending = [consumer]
    while pending:
        for call in pending.pop().reads:
            producer = flow.fusable.get(call.callee)
            if producer is None or not is_statistic(producer) or (kernel and producer in kernel.members):
                continue
            candidate = kernel or _start_kernel(context, consumer, call, may_cross_rows)
            rows = _rows_read_by(candidate, producer, flow) if candidate and suits(producer, candidate) else None
            if candidate and rows is not None and _fills_device(context, consumer, candidate, producer):
                kernel = candidate
                kernel.members[producer] = list(rows)
                pending += kernel.members  # A producer that had a reader outside the kernel may have none now.
    return kernel


def is_statistic(nest: FusedNest) -> bool:
    if nest.fused_into is not None or is_external(nest.output) or nest.output.fold or nest.contraction:
        return False
    only_permutes = set(nest.indices) == set(nest.stage.indices) and len(nest.indices) == len(nest.stage.indices)
    return only_permutes and is_accumulation(nest.stage.function)


def _start_kernel(
    context: SchedulingContext, consumer: FusedNest, call: Call[Function], may_cross_rows: bool
) -> NormalizationKernel | None:
    """The first statistic that the consumer reads shows which of its axes count rows: those that index it."""
    axes = context.layouts.output_axes(consumer)
    rows = [axis for axis in axes if axis.var in call.args and fixed_extent(axis) != 1]
    columns = [axis for axis in axes if axis not in rows and fixed_extent(axis) != 1]
    if len(axes) == len(columns):
        return None  # There would be no loop to compute the statistics at.
    suits = not columns if consumer.reduction_axes else bool(columns) and (may_cross_rows or axes[-1] is columns[-1])
    return NormalizationKernel(rows, {consumer: rows}) if suits else None


def _rows_read_by(kernel: NormalizationKernel, producer: FusedNest, flow: Dataflow) -> tuple[Axis, ...] | None:
    """The producer's axes that count rows, if all its readers are in the kernel and agree on them."""
    readers = flow.readers[producer.output]
    if not all(reader in kernel.members for reader in readers):
        return None
    found = {
        _matching_axes(producer, call, kernel.members[reader])
        for reader in readers
        for call in reader.reads_of(producer.output)
    }
    return found.pop() if len(found) == 1 else None


def _matching_axes(producer: FusedNest, call: Call[Function], rows: Sequence[Axis]) -> tuple[Axis, ...] | None:
    """The producer's axis that a read indexes with each of `rows`. Its other axes must have only one element."""
    axis_of: dict[Node, Axis] = {axis.var: axis for axis in producer.pure_axes}
    indexed = [(index, axis_of[var]) for index, var in zip(call.args, producer.indices)]
    long = {index: axis for index, axis in indexed if fixed_extent(axis) != 1}
    single = [index for index, axis in indexed if fixed_extent(axis) == 1]
    if len(long) + len(single) < len(call.args) or long.keys() != {axis.var for axis in rows}:
        return None
    if any(long[axis.var].span != axis.span for axis in rows) or any(index.lo != index.hi for index in single):
        return None
    return tuple(long[axis.var] for axis in rows)


def _fills_device(
    context: SchedulingContext, consumer: FusedNest, kernel: NormalizationKernel, producer: FusedNest
) -> bool:
    sizes = context.sizes
    rows = sizes.count(kernel.rows)
    length = max(sizes.count(consumer.axes) // rows, sizes.count(producer.reduction_axes))
    return length <= _MAX_UNSPLIT_ROW or rows >= context.machine.compute_units


def schedule_normalization(context: SchedulingContext, consumer: FusedNest, kernel: NormalizationKernel) -> None:
    sizes = context.sizes
    along = {nest: axes_along_row(context, nest, rows) for nest, rows in kernel.members.items()}
    lanes = {nest: context.vector_width(nest, axes[-1]) for nest, axes in along.items()}
    length = max(sizes.count(axes) for axes in along.values())
    shape = choose_row_shape(context, consumer, sizes.count(kernel.rows), length, max(lanes.values()))
    rows_per_workgroup = min(shape.rows, sizes.extent(kernel.rows[-1])) if kernel.rows else 1
    for nest, rows in kernel.members.items():
        loops = context.loops(nest)
        outer = loops.over([*[axis for axis in nest.pure_axes if axis not in (*rows, *along[nest])], *rows])
        row = split_row(loops, loops.over(along[nest]), replace(shape, lanes=min(lanes[nest], shape.lanes)))
        threads = [row.thread]
        if nest is consumer:
            if rows_per_workgroup > 1:
                outer[-1], own_row = loops.split(outer[-1], rows_per_workgroup, "row")
                threads.insert(0, own_row)
            loops.bind(outer, threads, row.rounds, row.unrolled, row.lanes)
            level = loops.stage, outer[-1].var
        else:
            if rows_per_workgroup > 1:
                threads.insert(0, outer[-1])
            loops.bind([], threads, row.rounds, row.unrolled, row.lanes)
            context.schedule[nest.output.source].compute_at(*level).store_in("register")


def schedule_short_normalization(context: SchedulingContext, consumer: FusedNest, kernel: NormalizationKernel) -> None:
    """Neighbouring threads take rows that are neighbours in the largest array that the consumer reads."""
    loops, read = context.loops(consumer), consumer.accesses.largest_read
    assert read is not None
    *outer, innermost = axes_along_row(context, consumer, kernel.rows)
    vectors, lanes = loops.split_lanes(loops[innermost], context.vector_width(consumer, innermost))
    is_few = context.sizes.count(kernel.rows) < context.machine.busy_threads
    size = context.machine.min_workgroup_threads if is_few else context.machine.workgroup_threads
    blocks, threads = loops.spread_over_threads(loops.over(context.layouts.sort_by_stride(read, kernel.rows)), size)
    loops.bind(blocks, threads, unrolled=[*loops.over(outer), vectors], vectorized=lanes)
    for nest in (each for each in kernel.members if each is not consumer):
        own = context.loops(nest)
        *outer_steps, last = own.over(nest.reduction_axes)
        own.bind(unrolled=outer_steps, vectorized=[last])
        context.schedule[nest.output.source].compute_at(loops.stage, threads[-1].var).store_in("register")


def axes_along_row(context: SchedulingContext, nest: FusedNest, rows: Sequence[Axis]) -> list[Axis]:
    if nest.reduction_axes:
        return context.reduction_order(nest)
    return [axis for axis in context.layouts.output_axes(nest) if axis not in rows and fixed_extent(axis) != 1]
