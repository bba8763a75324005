"""The matmul template: runs a contraction as a tiled matrix product, which for a convolution is an implicit GEMM.

The axes of each kind are fused into one loop, and `tiling.cost_model` picks the tile:

    total.update(0).fuse(y, x, rows).fuse(dy, dx, depth).fuse(depth, k, depth)
         .split(rows, rows, row, 128).split(c, c, column, 64).split(depth, depth, step, 32)
         .gpu_blocks(rows, c).tensorize(row, column, step, subgroups=(4, 2))
"""

from __future__ import annotations

from typing import NamedTuple

from ....frontend.func import Func
from ....frontend.sources import Input
from ....ir.expressions import Call
from ....ir.node import Node
from ....lower.analysis.algorithm import Axis
from ....lower.describe.tile_shapes import before_widening, matrix_unit
from ....tiling.candidates import MatmulConfig
from ....tiling.cost_model import ranked_configs
from ....tiling.integers import ceil_div, ceil_power, round_up
from ....tiling.operand_copies import stage_aligned, stage_k_major
from ....tiling.resources import MatmulOperands, MatmulProblem
from ...analysis.accesses import Access, largest
from ...analysis.contractions import Contraction
from ...analysis.estimates import fixed_extent
from ...analysis.loop_nests import FusedNest
from ...choices import Decision
from ..context import SchedulingContext
from ..loops import LoopVar, StageLoops
from ..reductions import schedule_reduction
from .streaming import StreamedFactor, match_streamed

CONFIGS_TO_TUNE = 40
_MAX_READ_FACTOR = 2  # Counting more would leave no tile at all on a GPU with few registers.


class MatmulPlan(NamedTuple):
    """What is settled before a tile is chosen."""

    problem: MatmulProblem
    k_axes: list[Axis]
    padded: int | None  # The extent to which the last of those is rounded up, if it is.
    streamed: StreamedFactor | None
    staged_reads: list[Access]  # Those of the operands that reach the tile as they lie in memory.


def plan_matmul(context: SchedulingContext, nest: FusedNest) -> MatmulPlan:
    product, sizes = nest.contraction, context.sizes
    assert product is not None
    reads = [largest(nest.accesses.reads_in(factor)) for factor in product.factors]
    streamed = match_streamed(context, nest)
    if streamed:  # It can be laid out in any order, so the other operand alone orders the sum.
        k_axes = _order_k_axes(context, product, [reads[1 - streamed.side]])
    if not streamed or not streamed.suits(context, nest, k_axes[-1]):
        streamed, k_axes = None, _order_k_axes(context, product, reads)
    padded = _padded_innermost_extent(context, k_axes)
    innermost = padded or sizes.extent(k_axes[-1])
    is_k_major = [read is None or context.layouts.contiguous_axis(read) in product.depth for read in reads]
    staged_reads = []
    for side, read in enumerate(reads):
        if read is not None and not is_k_major[side] and _transpose_once(context, nest, product, read, k_axes[-1]):
            is_k_major[side] = True
        elif read is not None and not (streamed and streamed.side == side):
            staged_reads.append(read)
    operands = describe_operands(context, nest, product, (is_k_major[0], is_k_major[1]))
    depth = sizes.count(k_axes[:-1]) * innermost
    are_arrays = all(isinstance(before_widening(factor), Call) for factor in product.factors)
    is_plain = are_arrays and [fixed_extent(axis) for axis in k_axes if fixed_extent(axis) != 1] == [depth]
    problem = MatmulProblem(*product.counts(sizes), depth, innermost, operands, is_plain)
    return MatmulPlan(streamed.problem(problem) if streamed else problem, k_axes, padded, streamed, staged_reads)


def schedule_matmul(context: SchedulingContext, nest: FusedNest) -> None:
    """Where no tile fits, or barriers are too dear for one, the product is scheduled as any other reduction."""
    product, (problem, k_axes, padded, streamed, staged_reads) = nest.contraction, plan_matmul(context, nest)
    assert product is not None
    configs = ranked_configs(problem, context.target, CONFIGS_TO_TUNE) if context.model.has_cheap_barriers else []
    if not configs:
        return schedule_reduction(context, nest)
    config = context.choose(
        nest, Decision.STREAMED_MATMUL_TILE if streamed else Decision.MATMUL_TILE, configs[0], configs
    )
    if streamed:
        streamed.lay_out(context, nest, k_axes, k_axes[-1])
    for read in staged_reads:
        _align_once(context, nest, product, read)

    loops, output_axes = context.loops(nest), context.layouts.output_axes(nest)
    k_loops = loops.over(k_axes)
    if padded:
        k_loops[-1] = loops.split(k_loops[-1], padded, "tap")[1]
    k, outermost = loops.fuse(k_loops, "depth"), list[LoopVar]()
    if config.splits > 1:
        split, k = loops.split(k, round_up(ceil_div(k.extent, config.splits), config.depth), "share", "piece")
        partial, part = loops.rfactor_to_kernel(split)
        if output_axes != nest.pure_axes:  # The partial sums are laid out as the result is.
            context.schedule[partial.source].reorder_storage(part.var, *[each.var for each in loops.over(output_axes)])
        _schedule_merge(context, nest, loops, split)
        loops, outermost = partial, [part]
    batch, rows, columns = (
        loops.over(axis for axis in output_axes if axis in axes)
        for axes in (product.batch, product.rows, product.columns)
    )
    if product.group is not None:
        axis, group_size = product.group
        grouped = rows if axis in product.rows else columns
        position = grouped.index(loops[axis])
        group, grouped[position] = loops.split(grouped[position], group_size, "member")
        batch.append(group)
    m, n = loops.fuse(rows, "rows"), loops.fuse(columns, "columns")
    m, n = (n, m) if streamed and streamed.side == 0 else (m, n)
    m_block, row = loops.split(m, config.rows, "row")
    n_block, column = loops.split(n, config.columns, "column")
    # Workgroups that run together should share a tile of the larger operand, so that it is read from memory only once.
    blocks = [m_block, n_block] if m.extent >= n.extent else [n_block, m_block]
    return tensorize(loops, [*outermost, *batch, *blocks], row, column, k, config, problem.operands.unit is not None)


def _transpose_once(context: SchedulingContext, nest: FusedNest, product: Contraction, read: Access, k: Axis) -> bool:
    """Has the product read a K-major copy of an 8-bit argument, if that pays. Other Funcs get that layout by voting."""
    is_strided_along_k = k.var in read.indices[:-1] and not context.layouts.is_reordered(read.func)
    if not is_strided_along_k or not _is_copyable(context, nest, product, read):
        return False
    consumer = nest.stage.function.source
    assert isinstance(consumer, Func)
    return stage_k_major(
        context.schedule, context.target, consumer, read.func.source, read.indices.index(k.var),
        elements=read.bytes // read.itemsize, multiplies=context.sizes.count(nest.axes),
    )  # fmt: skip


def _align_once(context: SchedulingContext, nest: FusedNest, product: Contraction, read: Access) -> None:
    """Has the product read a copy of an argument with padded rows, if that pays. Other Funcs are padded as they are."""
    # The copy covers the box around what is read, which is no larger only if each axis of the product is one index.
    moving = [index for index in read.indices if index.free]
    are_distinct_axes = len(moving) == len({axis.var for axis in nest.axes}.intersection(moving))
    moves_along_rows = any(index.free for index in read.indices[-1:])
    if are_distinct_axes and moves_along_rows and _is_copyable(context, nest, product, read):
        consumer = nest.stage.function.source
        assert isinstance(consumer, Func)
        stage_aligned(
            context.schedule, context.target, consumer, read.func.source,
            elements=read.bytes // read.itemsize, multiplies=context.sizes.count(nest.axes),
        )  # fmt: skip


def _is_copyable(context: SchedulingContext, nest: FusedNest, product: Contraction, read: Access) -> bool:
    """Whether a factor is nothing but this read of an argument, so that a `stage()` copy can take its place."""
    factors = [before_widening(factor) for factor in product.factors]
    is_plain = any(isinstance(each, Call) and each.callee is read.func for each in factors)
    is_read_once = sum(each.func is read.func for each in nest.accesses.reads) == 1
    is_direct = nest.stage.function in context.graph.consumers[read.func] and factors[0].dtype is factors[1].dtype
    return is_plain and is_read_once and is_direct and isinstance(read.func.source, Input)


def describe_operands(
    context: SchedulingContext, nest: FusedNest, product: Contraction, is_k_major: tuple[bool, bool]
) -> MatmulOperands:
    a, b = (before_widening(factor).dtype for factor in product.factors)
    unit = matrix_unit(a, b, context.target)
    if unit is not None and unit.accumulator is not nest.stage.function.dtypes[0]:
        unit = None
    factors = (
        _read_factor(nest, product.factors[0], product.rows),
        _read_factor(nest, product.factors[1], product.columns),
    )
    return MatmulOperands((a.itemsize, b.itemsize), unit, not a.is_float, is_k_major, factors)


def _read_factor(nest: FusedNest, factor: Node, own_axes: tuple[Axis, ...]) -> int:
    """The bytes that are read for an element of this operand, over its own. Reads of a row's one value don't count."""
    reads = [read for read in nest.accesses.reads_in(factor) if any(map(read.uses, own_axes))]
    read_bytes = sum(read.itemsize for read in reads if any(map(read.uses, nest.reduction_axes)))
    return min(max(read_bytes // before_widening(factor).dtype.itemsize, 1), _MAX_READ_FACTOR)


def _order_k_axes(context: SchedulingContext, product: Contraction, reads: list[Access | None]) -> list[Axis]:
    """The reduction axes, in the order in which the operands lie in memory. A K-major operand has the last word."""
    layouts, axes = context.layouts, list(product.depth)
    for read in sorted(filter(None, reads), key=lambda read: layouts.contiguous_axis(read) in product.depth):
        axes = layouts.sort_by_stride(read, axes)
    return axes


def _padded_innermost_extent(context: SchedulingContext, k_axes: list[Axis]) -> int | None:
    """Rounds up a short innermost axis, such as a filter's 7 taps, so that no vector straddles two of its runs."""
    extent = fixed_extent(k_axes[-1])
    if extent is None or context.sizes.count(k_axes) == extent:
        return None
    padded = ceil_power(extent) if extent < 8 else round_up(extent, 8)
    return padded if extent < padded <= 1.35 * extent else None


def tensorize(
    loops: StageLoops, blocks: list[LoopVar], row: LoopVar, column: LoopVar, k: LoopVar, config: MatmulConfig,
    on_units: bool,
) -> None:  # fmt: skip
    k_block, step = loops.split(k, config.depth, "step")
    loops.bind(blocks, serial=[k_block, row, column, step])
    loops.stage.tensorize(row.var, column.var, step.var, on_units, config.subgroups)
    if config.buffers > 1:
        loops.stage.pipeline(config.buffers)


def _schedule_merge(context: SchedulingContext, nest: FusedNest, loops: StageLoops, split: LoopVar) -> None:
    """The second kernel of split-K, which adds up the partial sums and computes the epilogue."""
    axes = context.layouts.output_axes(nest)
    pure = loops.over(axes)
    vectors, lane = loops.split(pure[-1], min(context.vector_width(nest, axes[-1]), 4), "lane")
    is_short = split.is_fixed and split.extent <= 16
    serial, unrolled = ([], [split]) if is_short else loops.split_if_needed(split, 8, "burst")
    blocks, threads = loops.spread_over_threads([*pure[:-1], vectors], context.machine.workgroup_threads)
    loops.bind(blocks, threads, serial, unrolled, [lane])
