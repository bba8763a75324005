"""Funcs whose updates work along short lines, such as a scan's blocks or a grid's columns.

A workgroup takes some lines through all their definitions in shared memory, and then writes them out. That is one
kernel and one coalesced pass over memory, however the updates jump about.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ...frontend.variables import Var
from ...ir.node import Op
from ..analysis.loop_nests import Work
from ..machine import floor_power
from .context import Context
from .loops import Loop, Loops
from .pointwise import serial_steps

_FEWEST_LINES = 8


def lines_per_workgroup(context: Context, works: Sequence[Work]) -> tuple[int, int] | None:
    """The dimension along which a workgroup takes several lines, and how many, if the Func suits this form."""
    field, sizes = works[0].target, context.sizes
    if context.target.is_cpu or context.graph.is_given_out(field) or field.fold or any(each.reduces for each in works):
        return None
    if len(works) < 2 or len(works) != len(field.stages) or context.layouts.is_changed(field):
        return None
    shape = sizes.shape(field)
    free = [d for d in range(len(shape)) if all(any(a.dimension == d for a in each.axes) for each in works)]
    across = max([d for d in free if shape[d] > 4], default=None)
    if across is None:
        return None
    held = [d for d in range(len(shape)) if d not in free or d > across]
    if any(field.region[d].extent.hi > 1 << 12 for d in held) or not any(d > across and d not in free for d in held):
        return None  # if neighbouring lines are neighbours in memory, threads are coalesced as they are
    if any(field.region[d].extent.op is not Op.CONST for d in held if d in free):
        return None
    length = prod(field.region[d].extent.hi + 1 for d in held) * sum(dtype.itemsize for dtype in field.dtypes)
    fitting = floor_power(context.target.max_shared_bytes * 3 // 4 // max(length, 1))
    busy = floor_power(prod(shape[d] for d in free if d <= across) / (2 * context.target.compute_units))
    is_long = sizes.count(works[-1].axes) > 2 * prod(shape)
    count = min(
        fitting, context.machine.threads // (4 if is_long else 2), max(busy, _FEWEST_LINES), floor_power(shape[across])
    )
    if fitting < _FEWEST_LINES:
        return None
    options = [n for n in (count // 2, 2 * count, count // 4) if 4 <= n <= min(fitting, context.machine.threads)]
    return across, context.choose(works[-1], "lines", count, options)


def schedule_lines(context: Context, works: Sequence[Work], across: int, count: int) -> None:
    field, schedule = works[0].target, context.schedule
    source, shape = field.source, context.sizes.shape(field)
    copy = schedule.stage(source, name=f"{field.name}_stored")
    loops = Loops(schedule, copy, 0, [Loop(name, n, False) for name, n in zip(field.axis_names, shape)], "")
    pure = [d for d in range(across) if all(any(a.dimension == d for a in each.axes) for each in works)]
    outer, lines, held = [loops.current[d] for d in pure], loops.current[across], []
    for d, loop in enumerate(list(loops.current)):
        extent = field.region[d].extent
        if d not in pure and d != across:  # a fixed length keeps the lines of one workgroup apart from the next's
            held.append(loop if extent.op is Op.CONST else loops.split(loop, max(extent.hi, 1), "place")[1])
    block, line = loops.split(lines, count, "line")
    # Threads beyond one for each line idle during the updates, so there are more only to move the lines quickly.
    threads = min(
        max(count, 32) * (1 if context.sizes.count(works[-1].axes) > 2 * prod(shape) else 2), context.machine.threads
    )
    rounds, thread = loops.split(loops.fuse([line, *held], "held"), threads, "thread", "round")
    loops.stage.compute_root()
    rounds, burst = loops.split(rounds, min(rounds.extent, 4), "burst")
    loops.arrange([*outer, block], [thread], [rounds, burst], [burst])

    kept = schedule[source].compute_at(loops.stage, block.var).store_in("shared")
    # With the lines innermost, threads never meet in a bank, wherever along its line each of them is.
    names = field.axis_names
    kept.reorder_storage(*map(Var, (*names[across + 1 :], names[across]))).pad_storage(Var(names[across]), 1)
    for work in works:
        own = context.loops(work)
        # What lies further along a line than the updates reach is left to the thread that has the line.
        trailing = [axis for axis in work.pure if work.steps and (axis.dimension or 0) > across]
        small = trailing if context.sizes.count(trailing) <= 4 else []
        inner = [own.split(own[axis], context.sizes.extent(axis), "part")[1] for axis in small]
        steps, unrolled = serial_steps(context, work, own, context.sizes.count(small))
        own.arrange([], own.each(work.pure), steps, [*unrolled, *inner])
    context.graph.choices.subjects[copy.name] = context.structure(works[-1])
