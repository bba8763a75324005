"""The normalizing product template: a small matrix product that normalises its own rows, and so saves a dispatch.

    normed[i, k] = (x[i, k] - mean[i]) * rsqrt(variance[i])
    total[i, j] = sum(normed[i, k] * weights[j, k], k)

    normed.compute_at(total, block).store_in("shared")
    mean.compute_at(normed, i).store_in("register")

A workgroup keeps whole rows in shared memory, where its tile reads them without staging them again. A softmax before a
product fits in the same way. The rows must be short enough to fit, and every tile along the columns normalises the
same rows again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from pumice.runtime.format.program import CHUNK_BYTES

from ....frontend.directives import StageSchedule
from ....frontend.variables import Var
from ....ir import build
from ....ir import index as ix
from ....ir.expressions import Call
from ....ir.node import Node
from ....lower.analysis.algorithm import Axis
from ....lower.describe.tile_shapes import before_widening
from ....tiling.candidates import MatmulConfig
from ....tiling.cost_model import fastest, rates_for, timed_configs
from ....tiling.integers import ceil_div, ceil_power, floor_power, round_up
from ....tiling.resources import MatmulProblem, staged_bytes, tile_resources
from ...analysis.estimates import fixed_extent
from ...analysis.graph import is_external
from ...analysis.loop_nests import Dataflow, FusedNest
from ...choices import Decision
from ..context import SchedulingContext
from ..loops import LoopVar, StageLoops
from ..normalizations import NormalizationKernel, axes_along_row, find_normalization
from ..row_reductions import RowShape, split_row
from .matmul import CONFIGS_TO_TUNE, MatmulPlan, plan_matmul, tensorize

# The next two times are counted in dispatches, and were fitted on an H200.
_NORM_KERNEL_TIME = 0.9  # The time of a separate kernel for the norm.
_ELEMENT_TIME = 0.005  # A tile's extra time for each element that one of its threads normalises.
# A larger product loses more by a tile that must have room for whole rows than it gains by saving a kernel.
_MAX_MULTIPLIES_PER_UNIT = 2_000_000
_REGISTERS_PER_ELEMENT = 4
_SMALLEST_SIDE = 16


@dataclass(frozen=True)
class NormalizingProduct:
    plan: MatmulPlan
    config: MatmulConfig
    normed: FusedNest
    norm: NormalizationKernel
    # For each of the normalised Func's axes, the product's axis that indexes it. Axes of one element are left out.
    reading_axes: dict[Axis, Axis]
    rows: list[Axis]
    columns: list[Axis]


def match_normalizing_product(context: SchedulingContext, nest: FusedNest, flow: Dataflow) -> NormalizingProduct | None:
    product = nest.contraction
    assert product is not None
    depth = [axis for axis in product.depth if fixed_extent(axis) != 1]
    has_whole_rows = len(depth) == 1 and fixed_extent(depth[0]) and not product.group
    is_small = context.sizes.count(nest.axes) <= _MAX_MULTIPLIES_PER_UNIT * context.machine.compute_units
    if not has_whole_rows or not is_small or nest.output.fold or not context.model.has_cheap_barriers:
        return None
    sides = [
        [axis for axis in context.layouts.output_axes(nest) if axis in own and fixed_extent(axis) != 1]
        for own in (product.rows, product.columns)
    ]
    for side, factor in enumerate(product.factors):
        operand = _private_operand(nest, before_widening(factor), flow)
        if operand is None or not (norm := find_normalization(context, operand[0], flow)):
            continue
        (normed, reading_axes), rows, columns = operand, sides[side], sides[1 - side]
        is_along_depth = [reading_axes[axis] for axis in axes_along_row(context, normed, norm.rows)] == depth
        arrays = {func for each in (nest, *norm.members) for func in each.producers}
        if not is_along_depth or not context.can_bind({nest.output, *arrays} - {each.output for each in norm.members}):
            continue
        plan = plan_matmul(context, nest)
        if side and not plan.streamed:  # The norm becomes the left operand, as it already is beside a streamed one.
            plan = plan._replace(problem=plan.problem.transposed())
        if config := _choose_tile(context, nest, normed, plan.problem, rows):
            return NormalizingProduct(plan, config, normed, norm.fuse_into(nest), reading_axes, rows, columns)
    return None


def _private_operand(nest: FusedNest, factor: Node, flow: Dataflow) -> tuple[FusedNest, dict[Axis, Axis]] | None:
    """The pointwise nest behind a factor and its `reading_axes`, if the product alone reads it, and reads all of it."""
    if not isinstance(factor, Call) or (producer := flow.fusable.get(factor.callee)) is None:
        return None
    is_free = producer.fused_into is None and producer not in flow.heads and not is_external(producer.output)
    is_private = flow.readers[producer.output] == [nest] and nest.reads_of(producer.output) == [factor]
    is_16_bit = [dtype.itemsize for dtype in producer.output.dtypes] == [2]
    if not is_free or not is_private or not is_16_bit or producer.stage.number:
        return None
    # The taps of a 1 × 1 convolution are in its indices, but never move.
    at_first_tap = build.substitution({axis.var: axis.span.lo for axis in nest.axes if axis.span.extent is ix.ONE})
    axis_of: dict[Node, Axis] = {axis.var: axis for axis in nest.axes}
    reading_axes = {}
    for own, index in zip(producer.axes, factor.args):
        if fixed_extent(own) != 1:
            reader = axis_of.pop(at_first_tap(index), None)
            if reader is None or reader.span != own.span:
                return None
            reading_axes[own] = reader
    return producer, reading_axes


def _choose_tile(
    context: SchedulingContext, nest: FusedNest, normed: FusedNest, problem: MatmulProblem, rows: list[Axis]
) -> MatmulConfig | None:
    """The fastest tile that has room for whole rows, unless two kernels are faster."""
    if problem.operands.unit is None:
        return None
    target, units = context.target, context.machine.compute_units
    rates, itemsize = rates_for(problem, target), problem.operands.itemsizes[0]
    unfused_time = _NORM_KERNEL_TIME * rates.dispatch + timed_configs(problem, target, rates)[1].min(initial=np.inf)

    if rows[1:]:  # A tile is then a box, and may overhang the end of each line.
        length = context.sizes.extent(rows[-1])
        padded = round_up(length, min(ceil_power(length), _SMALLEST_SIDE))
        problem = replace(problem, rows=problem.rows // length * padded)
    table, times = timed_configs(problem, target, rates, may_split=False)
    elements = problem.depth / 2 ** np.floor(np.log2(table.threads / table.rows))
    fits = table.shared_bytes + table.rows * staged_bytes(itemsize, 1, problem.depth) <= target.max_shared_bytes
    fits &= elements * _REGISTERS_PER_ELEMENT <= context.model.registers(target.subgroup_size)
    # A last K-tile that overhung the rows would have to be staged again, with zeros.
    fits &= (problem.depth % table.depth == 0) & (table.threads >= table.rows)
    workgroups = problem.batch * np.ceil(problem.rows / table.rows) * np.ceil(problem.columns / table.columns)
    times = np.where(fits, times + np.ceil(workgroups / units) * elements * _ELEMENT_TIME * rates.dispatch, np.inf)
    if not (configs := fastest(table, times, CONFIGS_TO_TUNE)):
        return None
    # A tuning record that names a tile of the plain product was measured with two kernels.
    was_unfused = context.is_tuned(nest, Decision.MATMUL_TILE, Decision.STREAMED_MATMUL_TILE)
    pays = bool(times.min() < unfused_time) and not was_unfused
    is_fused = context.graph.choices.choose(normed.output.name, Decision.NORMALIZE_IN_TILE, pays, (True, False))
    return context.choose(nest, Decision.NORMALIZING_TILE, configs[0], configs) if is_fused else None


def schedule_normalizing_product(context: SchedulingContext, nest: FusedNest, kernel: NormalizingProduct) -> None:
    plan, config, loops = kernel.plan, kernel.config, context.loops(nest)
    if plan.streamed:
        plan.streamed.lay_out(context, nest, plan.k_axes, plan.k_axes[-1])
    box = _box_of_rows(context, kernel.rows, config.rows)
    row_blocks, sides = zip(*[loops.split(loops[axis], side, "row") for axis, side in box.items()])
    column_block, column = loops.split(loops.fuse(loops.over(kernel.columns), "columns"), config.columns, "column")
    row, k = loops.fuse(sides, "rows", with_trivial=True), loops.fuse(loops.over(plan.k_axes), "depth")
    tensorize(loops, [*row_blocks, column_block], row, column, k, config, on_units=True)
    loops.stage.load_early()
    _schedule_norm(context, kernel, box, (loops.stage, column_block.var))


def _box_of_rows(context: SchedulingContext, axes: list[Axis], rows: int) -> dict[Axis, int]:
    """A tile's sides along the last two axes. It is a box, since bounds inference gives only rectangular regions."""
    if not axes[1:]:
        return {axes[0]: rows}
    boxes = [{axes[-2]: rows // width, axes[-1]: width} for width in range(rows, 0, -1) if rows % width == 0]
    return min(boxes, key=lambda box: prod(ceil_div(context.sizes.extent(axis), box[axis]) for axis in box))


def _schedule_norm(
    context: SchedulingContext, kernel: NormalizingProduct, box: dict[Axis, int], level: tuple[StageSchedule, Var]
) -> None:
    """The tile's threads share its rows out, and take them all at once."""
    normed, rows = kernel.normed, kernel.config.rows
    threads = tile_resources(kernel.config, kernel.plan.problem.operands, context.target).threads

    def bind(member: FusedNest, loops: StageLoops, row_loops: Sequence[LoopVar]) -> None:
        along = axes_along_row(context, member, kernel.norm.members[member])
        shape = RowShape(rows, floor_power(threads / rows), context.vector_width(member, along[-1]))
        row = split_row(loops, loops.over(along), shape)
        loops.bind([], [*row_loops, row.thread], row.rounds, row.unrolled, row.lanes)

    # Rounding leaves room for a whole tile, even if the Func has fewer rows than that.
    loops, sides = context.loops(normed), {axis: box.get(kernel.reading_axes[axis], 1) for axis in kernel.norm.rows}
    outer, inner = zip(*[loops.split(loops[axis], side, "row", tail="round") for axis, side in sides.items()])
    bind(normed, loops, inner)
    (depth,) = axes_along_row(context, normed, kernel.norm.rows)
    order = [Var(axis.name) for axis in sorted(normed.axes, key=lambda axis: axis is depth)]
    stored = context.schedule[normed.output.source].compute_at(*level).store_in("shared").reorder_storage(*order)
    stored.pad_storage(order[-1], CHUNK_BYTES // normed.output.dtypes[0].itemsize)

    around_threads = max(outer, key=loops.current.index)
    for statistic, row_axes in kernel.norm.members.items():
        if statistic is not normed:
            own = context.loops(statistic)
            bind(statistic, own, own.over(row_axes))
            context.schedule[statistic.output.source].compute_at(loops.stage, around_threads.var).store_in("register")
