"""The normalizing product template: a small matrix product that normalises its own rows, and so saves a dispatch.

    normed[i, k] = (x[i, k] - mean[i]) * rsqrt(variance[i])
    total[i, j] = sum(normed[i, k] * weights[j, k], k)

    normed.compute_at(total, block).store_in("shared")
    mean.compute_at(normed, i).store_in("register")

A workgroup keeps whole rows in shared memory, where its tile reads them without staging them again. A softmax before a
product fits in the same way. The rows must be short enough to fit, and each workgroup along the columns repeats them.
"""

from __future__ import annotations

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
from ....tiling.resources import staged_bytes, tile_resources
from ...analysis.estimates import fixed_extent
from ...analysis.graph import is_external
from ...analysis.loop_nests import Dataflow, FusedNest
from ...choices import Decision
from ..context import SchedulingContext
from ..normalizations import NormalizationKernel, axes_along_row, match_normalization
from ..row_reductions import RowShape, split_row
from .matmul import CONFIGS_TO_TUNE, MatmulPlan, plan_matmul, tensorize

# These times are counted in dispatches, and were fitted on an H200. They are that of a norm's own kernel, and what a
# tile takes longer for each element that a thread normalises.
_NORM_KERNEL_TIME, _ELEMENT_TIME = 0.9, 0.0025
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
        if operand is None or not (norm := match_normalization(context, operand[0], flow)):
            continue
        (normed, reading_axes), rows, columns = operand, sides[side], sides[1 - side]
        if [reading_axes[axis] for axis in axes_along_row(context, normed, norm.rows)] == depth:
            plan = plan_matmul(context, nest)
            is_left = side == (1 - plan.streamed.side if plan.streamed else 0)
            if is_left and (config := _choose_tile(context, nest, plan, rows)):
                for member in norm.members:
                    member.fused_into = nest
                return NormalizingProduct(plan, config, normed, norm, reading_axes, rows, columns)
        for member in norm.members:  # The norm will be matched again, as a kernel of its own.
            member.fused_into = None
    return None


def _private_operand(nest: FusedNest, factor: Node, flow: Dataflow) -> tuple[FusedNest, dict[Axis, Axis]] | None:
    """The pointwise nest behind a factor and its `reading_axes`, if the product alone reads it, and reads all of it."""
    if not isinstance(factor, Call) or (producer := flow.fusable.get(factor.callee)) is None:
        return None
    is_free = producer.fused_into is None and producer not in flow.heads and not is_external(producer.output)
    is_private = flow.readers[producer.output] == [nest] and nest.reads_of(producer.output) == [factor]
    if not is_free or not is_private or producer.stage.number:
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
    context: SchedulingContext, nest: FusedNest, plan: MatmulPlan, rows: list[Axis]
) -> MatmulConfig | None:
    """The fastest tile that has room for whole rows, unless two kernels are faster."""
    problem, target, units = plan.problem, context.target, context.machine.compute_units
    key, decisions = context.tuning_key(nest), (Decision.NORMALIZE_IN_TILE, Decision.NORMALIZING_TILE)
    # A tuning record that is silent about these decisions was measured with two kernels.
    was_apart = context.is_tuned(nest) and not any((key, each) in context.graph.choices.overrides for each in decisions)
    if problem.operands.unit is None or problem.operands.is_integer or was_apart:
        return None
    rates, itemsize = rates_for(problem, target), problem.operands.itemsizes[0]
    apart = _NORM_KERNEL_TIME * rates.dispatch + timed_configs(problem, target, rates)[1].min(initial=np.inf)

    if rows[1:]:  # A tile is then a box, and may overhang the end of each line.
        length = context.sizes.extent(rows[-1])
        padded = round_up(length, min(ceil_power(length), _SMALLEST_SIDE))
        problem = replace(problem, rows=problem.rows // length * padded)
    tile, times = timed_configs(problem, target, rates, may_split=False)
    elements = problem.depth / 2 ** np.floor(np.log2(tile.threads / tile.rows))
    fits = tile.shared_bytes + tile.rows * staged_bytes(itemsize, 1, problem.depth) <= target.max_shared_bytes
    fits &= elements * _REGISTERS_PER_ELEMENT <= context.model.registers(target.subgroup_size)
    # A last K-tile that overhung the rows would have to be staged again, with zeros.
    fits &= (problem.depth % tile.depth == 0) & (tile.threads >= tile.rows)
    workgroups = problem.batch * np.ceil(problem.rows / tile.rows) * np.ceil(problem.columns / tile.columns)
    times = np.where(fits, times + np.ceil(workgroups / units) * elements * _ELEMENT_TIME * rates.dispatch, np.inf)
    if not (configs := fastest(tile, times, CONFIGS_TO_TUNE)):
        return None
    is_fused = context.choose(nest, Decision.NORMALIZE_IN_TILE, bool(times.min() < apart), (True, False))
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
    """A tile's sides along the last two axes. It is a box, since bounds inference gives the norm no other shape."""
    if not axes[1:]:
        return {axes[0]: rows}
    boxes = [{axes[-2]: rows // width, axes[-1]: width} for width in range(rows, 0, -1) if rows % width == 0]
    return min(boxes, key=lambda box: prod(ceil_div(context.sizes.extent(axis), box[axis]) for axis in box))


def _schedule_norm(
    context: SchedulingContext, kernel: NormalizingProduct, box: dict[Axis, int], level: tuple[StageSchedule, Var]
) -> None:
    """The tile's threads share its rows out, and take them all at once. The norm comes before its statistics."""
    normed, rows = kernel.normed, kernel.config.rows
    threads = tile_resources(kernel.config, kernel.plan.problem.operands, context.target).threads
    for member, row_axes in kernel.norm.members.items():
        loops, along = context.loops(member), axes_along_row(context, member, row_axes)
        shape = RowShape(rows, floor_power(threads / rows), context.vector_width(member, along[-1]))
        row, row_loops = split_row(loops, loops.over(along), shape), loops.over(row_axes)
        placed = context.schedule[member.output.source].compute_at(*level)
        if member is normed:
            # Rounding leaves room for a whole tile, even if the Func has fewer rows than that.
            sides = [box.get(kernel.reading_axes[axis], 1) for axis in row_axes]
            parts = [loops.split(loop, side, "row", tail="round") for loop, side in zip(row_loops, sides)]
            once, row_loops = [outer for outer, _ in parts], [inner for _, inner in parts]
            loops.bind([], [*row_loops, row.thread], row.rounds, row.unrolled, row.lanes)
            level = loops.stage, max(once, key=loops.current.index).var
            order = [Var(axis.name) for axis in sorted(normed.axes, key=lambda axis: axis in along)]
            padding = CHUNK_BYTES // normed.output.dtypes[0].itemsize
            placed.store_in("shared").reorder_storage(*order).pad_storage(order[-1], padding)
        else:
            loops.bind([], [*row_loops, row.thread], row.rounds, row.unrolled, row.lanes)
            placed.store_in("register")
