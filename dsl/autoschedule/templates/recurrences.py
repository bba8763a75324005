"""The recurrence template, for an update whose steps each read what the last ones wrote, along long lines.

    blur[y, r] = a * blur[y, r - 1] + (1 - a) * image[y, r]

    blur.update(0).split(r, r, run, 4).split(r, r, sharer, 32).split(y, y, line, 4)
        .gpu_blocks(y).gpu_threads(line, sharer).unroll(run)

If the step is linear, threads share each line by a parallel scan. Neighbouring threads go along whichever axis is
contiguous, so loads coalesce along rows and down columns alike. Any other step leaves each line to one thread, which
gets long runs, since it waits for memory once in each.
"""

from __future__ import annotations

from ...lower.analysis.recurrences import Recurrence, as_recurrence
from ...tiling.integers import ceil_div, ceil_power, floor_power
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from ..machine import LOAD_COST
from .context import SchedulingContext
from .loops import LoopVar

_MIN_LENGTH = 64
_LONGEST_RUN = 32
_NARROW = 8  # lines


def match_recurrence(context: SchedulingContext, nest: FusedNest) -> Recurrence | None:
    recurrence = as_recurrence(nest.stage) if context.model.has_cheap_barriers and not nest.nested else None
    if recurrence is None or context.sizes.extent(recurrence.axis) < _MIN_LENGTH:
        return None
    if recurrence.writes_each_step:
        return recurrence
    is_short_of_lines = 4 * context.sizes.count(nest.pure_axes) <= context.machine.busy_threads
    return recurrence if is_short_of_lines and _may_scan(context, nest, recurrence) else None


def _may_scan(context: SchedulingContext, nest: FusedNest, recurrence: Recurrence) -> bool:
    """A state of several values makes a scan dear, and in floats accurate only if the device has f64."""
    if len(recurrence.state) > 1:
        is_accurate = not recurrence.state[0].dtype.is_float or "float64" in context.target.features
        if not is_accurate or 16 * context.sizes.count(nest.pure_axes) > context.machine.busy_threads:
            return False
    return recurrence.scan_op is not None


def schedule_recurrence(context: SchedulingContext, nest: FusedNest, recurrence: Recurrence) -> None:
    machine, loops, axis = context.machine, context.loops(nest), recurrence.axis
    lines, length = context.sizes.count(nest.pure_axes), context.sizes.extent(axis)
    main = nest.accesses.write if recurrence.writes_each_step else nest.accesses.largest_read
    is_along_memory = main is not None and context.layouts.is_contiguous(main, axis)
    threads = 1
    if _may_scan(context, nest, recurrence):
        threads = _threads_per_line(context, nest, recurrence, is_along_memory)
    # Down columns, neighbouring lines make each load coalesce. Fewer of them still fill a sector, and reach more units.
    is_wide = threads == 1 or lines >= machine.subgroup_threads * machine.compute_units
    together = 1 if is_along_memory else min(machine.subgroup_threads if is_wide else _NARROW, ceil_power(lines))
    filling = min(machine.workgroup_threads // threads, floor_power(lines / machine.compute_units))
    together = max(together, filling, min(machine.subgroup_threads // threads, ceil_power(lines)), 1)
    threads = min(threads, max(_most_threads(context, recurrence) // together, 1))

    longest = _LONGEST_RUN if threads == 1 else 4 if is_along_memory else 16
    values = len(nest.loop_reads) + 2 * len(nest.output.dtypes)
    step_size = (nest.operations + LOAD_COST * values) * (1 + len(recurrence.state) * min(threads - 1, 1))
    registers = min(context.model.registers(context.target.subgroup_size), 65536 // (threads * together))
    most = min(context.model.max_unrolled_operations / step_size, registers / (2 * values), length / threads)
    best = floor_power(min(longest, most))
    run_length = context.choose(nest, Decision.RUN_LENGTH, best, [n for n in (best // 2, 2 * best) if 1 <= n <= most])

    pure = loops.over(context.layouts.output_axes(nest))
    blocks, line_threads = loops.spread_over_threads(pure, together) if pure else ([], [])
    rounds, run = loops.split(loops[axis], run_length, "run")
    sharers = list[LoopVar]()
    if threads > 1:
        rounds, sharer = loops.split(rounds, threads, "sharer")
        sharers = [sharer]
    # The loops of the steps must keep their order, so the threads are bound apart from that.
    loops.bind(blocks, [], [*line_threads, rounds, *sharers], [run])
    if bound := [*line_threads, *sharers] if is_along_memory else [*sharers, *line_threads]:
        loops.stage.gpu_threads(*[loop.var for loop in bound])


def _threads_per_line(
    context: SchedulingContext, nest: FusedNest, recurrence: Recurrence, is_along_memory: bool
) -> int:
    """Enough to fill the device, and along rows enough that loads coalesce."""
    machine, sizes = context.machine, context.sizes
    wanted = ceil_power(ceil_div(machine.busy_threads, sizes.count(nest.pure_axes)))
    wanted = max(wanted, machine.subgroup_threads if is_along_memory else 1)
    most = min(floor_power(sizes.extent(recurrence.axis) / 4), _most_threads(context, recurrence))
    best = min(wanted, most)
    return context.choose(nest, Decision.THREADS_PER_ROW, best, [n for n in (best // 2, 2 * best) if 1 <= n <= most])


def _most_threads(context: SchedulingContext, recurrence: Recurrence) -> int:
    """In a workgroup. Each may need room in shared memory for a summary, of values of up to 8 bytes."""
    size = len(recurrence.state)
    return min(context.machine.max_threads, floor_power(context.target.max_shared_bytes / (8 * size * (size + 2))))
