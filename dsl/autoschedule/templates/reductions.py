"""The reduction template: chooses how threads share an associative reduction.

    out[i] = sum(a[i, k], k)      a row reduction: neighbouring threads take neighbouring k
    out[j] = sum(a[k, j], k)      a column reduction: neighbouring threads take neighbouring j

Both choices make the loads coalesce. With enough results to fill the device, or very little to reduce, no thread needs
help, and the pointwise template is used. With too few results, the reduction is split over more workgroups, and a
second kernel merges their partial results.
"""

from __future__ import annotations

from math import gcd

from ...ir import index as ix
from ...lower.analysis.algorithm import Axis
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from ..machine import SECTOR_BYTES
from .column_reductions import schedule_column_reduction, schedule_without_barriers
from .context import SchedulingContext
from .loops import LoopVar, StageLoops
from .pointwise import schedule_pointwise
from .row_reductions import MIN_ROW_LENGTH, choose_row_shape, row_reduction_axis, schedule_row_reduction
from .thread_tiles import is_unrolled_window, split_off_channels
from .windows import match_window, schedule_window

_BARRIER_OPERATIONS = 256  # A thread does this many operations in less time than a barrier takes.
_RUN_ELEMENTS = 8  # A thread takes enough short runs to load about this many neighbours.
_MIN_POINTS_PER_UNIT_FOR_RUNS = 8192  # In a smaller array, wasted loads cost less than a second kernel may.


def schedule_reduction(context: SchedulingContext, nest: FusedNest) -> None:
    if window := match_window(context, nest):
        return schedule_window(context, nest, window)
    sizes, row_axis = context.sizes, row_reduction_axis(context, nest)
    results, length = sizes.count(nest.pure_axes), sizes.count(nest.reduction_axes)
    _, channels = split_off_channels(context, nest)
    is_tiny = length < MIN_ROW_LENGTH and length * nest.operations <= _BARRIER_OPERATIONS
    if is_tiny or (row_axis is None and _suits_serial_loops(context, nest, channels)):
        return schedule_pointwise(context, nest)

    loops, axes = context.loops(nest), context.layouts.output_axes(nest)
    reduction = loops.over(context.reduction_order(nest))
    if row_axis is not None and (groups := _axis_of_short_runs(context, nest, row_axis)):
        run, lanes = reduction.pop(), max(_RUN_ELEMENTS // sizes.extent(row_axis), 1)
        pure = loops.over(sorted(axes, key=lambda axis: axis is groups))
        return schedule_column_reduction(context, nest, loops, pure, [], reduction, gcd(lanes, pure[-1].extent), [run])
    if row_axis is None and not context.model.has_cheap_barriers:
        return schedule_without_barriers(context, loops, loops.over(axes), reduction)
    if row_axis is not None or not axes:
        lanes = context.vector_width(nest, row_axis) if row_axis else 1
        shape = choose_row_shape(context, nest, results, length, lanes)
        pure, per_thread = _results_per_thread(context, nest, loops, axes, axes)
        return schedule_row_reduction(context, nest, loops, pure, per_thread, reduction, shape)

    innermost, lanes = context.streamed_axis(nest), 1
    if channels is not None and innermost in (None, channels):
        innermost, lanes = channels, sizes.extent(channels)
    elif innermost is not None and results * length >= 1 << 16:
        lanes = min(context.vector_width(nest, innermost), 4)
    axes = sorted(axes, key=lambda axis: axis is innermost)
    pure, per_thread = _results_per_thread(context, nest, loops, axes, axes[:-1] if lanes > 1 else axes)
    return schedule_column_reduction(context, nest, loops, pure, per_thread, reduction, lanes)


def _axis_of_short_runs(context: SchedulingContext, nest: FusedNest, row_axis: Axis) -> Axis | None:
    """The pure axis whose results take turns along each row in memory, if each has less than a sector of it.

    A group norm with its channels last is the usual case: `sum(x[pixel, 4*group + r], pixel, r)`. A workgroup that took
    one result would use a small part of each sector that it loads.
    """
    sizes, read, run = context.sizes, nest.accesses.largest_read, fixed_extent(row_axis)
    assert read is not None
    if not run or run * read.itemsize >= SECTOR_BYTES or context.reduction_order(nest)[-1] is not row_axis:
        return None
    is_long = sizes.count(nest.reduction_axes) >= run * MIN_ROW_LENGTH
    is_large = sizes.count(nest.axes) >= _MIN_POINTS_PER_UNIT_FOR_RUNS * context.machine.compute_units
    if not (is_long and is_large and context.model.has_cheap_barriers):
        return None
    if context.is_tuned(nest, Decision.THREADS_PER_ROW):  # Such a record was measured with a workgroup for each row.
        return None
    index = read.indices[context.layouts.order(read.func)[-1]]
    return next((axis for axis in nest.pure_axes if ix.coefficient_of(index, axis.var) == run), None)


def _suits_serial_loops(context: SchedulingContext, nest: FusedNest, channels: Axis | None) -> bool:
    """Whether each result can be left to one thread: the results fill the device, or the reduction is short."""
    sizes, has_cheap_barriers = context.sizes, context.model.has_cheap_barriers
    length, needed = sizes.count(nest.reduction_axes), context.machine.busy_threads
    if has_cheap_barriers and length >= 64:
        needed *= 4
    if channels is not None:
        needed *= sizes.extent(channels)
    is_short = is_unrolled_window(nest) or (not has_cheap_barriers and length < 4096)
    return is_short or sizes.count(nest.pure_axes) >= needed


def _results_per_thread(
    context: SchedulingContext, nest: FusedNest, loops: StageLoops, axes: list[Axis], candidates: list[Axis]
) -> tuple[list[LoopVar], list[LoopVar]]:
    """Gives each thread a few results that share the largest read, as the rows of a thin product share the matrix.

    Returns the loops of `axes`, and a list with the loop over one thread's results, which is empty if it has only one.
    """
    sizes, read, pure = context.sizes, nest.accesses.largest_read, loops.over(axes)
    sharing = [axis for axis in candidates if read is not None and not read.uses(axis) and sizes.extent(axis) > 1]
    if not sharing or nest.operations > 100:
        return pure, []
    axis = min(sharing, key=sizes.extent)
    most, affordable = min(sizes.extent(axis), 4), sizes.count(nest.axes) // (16 * context.machine.busy_threads)
    count = context.choose(nest, Decision.RESULTS_PER_THREAD, most if most <= affordable else 1, (1, 2, most))
    if count == 1:
        return pure, []
    pure[axes.index(axis)], inner = loops.split(loops[axis], count, "point")
    return pure, [inner]
