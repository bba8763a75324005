"""Funcs whose updates work along short lines, such as a scan's blocks or a grid's columns.

A workgroup takes some lines through all their definitions in shared memory, and then writes them out. That is one
kernel and one coalesced pass over memory, however the updates jump about.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from ..frontend.variables import Var
from ..ir.node import Op
from .context import Context
from .loops import Loop, Loops
from .machine import floor_power
from .maps import serial_steps
from .work import Work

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
    count = min(fitting, context.machine.threads, max(busy, _FEWEST_LINES), floor_power(shape[across]))
    if fitting < _FEWEST_LINES:
        return None
    return across, context.choose(works[-1], "lines", count, [n for n in (count // 2, count // 4) if n >= 4])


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
    rounds, thread = loops.split(loops.fuse([line, *held], "held"), context.machine.threads, "thread", "round")
    loops.stage.compute_root()
    loops.arrange([*outer, block], [thread], [rounds])

    kept = schedule[source].compute_at(loops.stage, block.var).store_in("shared")
    if prod(shape[across + 1 :]) % 2 == 0 and len(shape) == across + 2:
        kept.pad_storage(Var(field.axis_names[-1]), 1)  # lines then start in different banks
    for work in works:
        own = context.loops(work)
        own.current = [each if each.reduction else replace(each, is_fixed=False) for each in own.current]
        steps, unrolled = serial_steps(context, work, own, 1)
        own.arrange([], own.each(work.pure), steps, unrolled)
    context.graph.choices.subjects[copy.name] = context.structure(works[-1])
