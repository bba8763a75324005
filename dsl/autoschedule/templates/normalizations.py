"""Row kernels, such as softmax and the norms: a workgroup reduces its rows, perhaps twice, and then maps them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...frontend.func import Func
from ...ir.node import Node
from ...lower.analysis.fields import Axis, Field
from ..analysis.estimates import fixed_extent
from ..analysis.graph import is_accumulation
from ..analysis.loop_nests import Work
from .context import Context
from .reductions import RowShape, ordered_steps, row_axis, row_shape, spread_along_row

_LONGEST_LONE_ROW = 1 << 15  # with too few rows to fill the device, longer ones are better spread over it


@dataclass
class RowGroup:
    """For each member, its axes that stand for the host's `rows`."""

    rows: list[Axis]
    members: dict[Work, list[Axis]]


def find_row_group(
    context: Context, host: Work, makers: Mapping[Field, Work], readers: Mapping[Field, Sequence[Work]]
) -> RowGroup | None:
    """The reductions that only this kernel reads, and only at its own rows."""
    is_map = not host.stage.number and len(host.target.stages) == 1
    if host.target.fold or host.contraction or not (is_map or (row_axis(context, host) and host.edge)):
        return None
    group: RowGroup | None = None
    pending = [host]
    while pending:
        reader = pending.pop()
        for call in reader.reads:
            guest = makers.get(call.value[0])
            if guest is None or guest.host is not None or not _may_join(context, guest):
                continue
            trial = group or _first_rows(context, host, call)
            if trial is None or not all(each in trial.members for each in readers[guest.target]):
                continue
            found = {_rows_of(guest, each, trial.members[user]) for user in readers[guest.target] for each in user.reads
                     if each.value[0] is guest.target}  # fmt: skip
            rows = found.pop() if len(found) == 1 else None
            if rows is not None and _is_balanced(context, host, trial, guest):
                group, guest.host = trial, host
                group.members[guest] = list(rows)
                pending += group.members
    return group


def _may_join(context: Context, guest: Work) -> bool:
    is_plain = set(guest.indices) == set(guest.stage.indices) and len(guest.indices) == len(guest.stage.indices)
    is_own = not context.graph.is_given_out(guest.target) and guest.target.fold is None
    return (
        is_plain
        and is_own
        and is_accumulation(guest.stage.field)
        and not guest.contraction
        and bool(row_axis(context, guest))
    )


def _first_rows(context: Context, host: Work, call: Node) -> RowGroup | None:
    axes = context.layouts.pure_axes(host)
    rows = [axis for axis in axes if axis.var in call.args and fixed_extent(axis) != 1]
    columns = [axis for axis in axes if axis not in rows and fixed_extent(axis) != 1]
    if len(axes) == len(columns):
        return None  # no loop would be left to compute them at
    is_along_rows = not columns if host.steps else bool(columns) and axes[-1] is columns[-1]
    return RowGroup(rows, {host: rows}) if is_along_rows else None


def _rows_of(guest: Work, call: Node, rows: Sequence[Axis]) -> tuple[Axis, ...] | None:
    """The guest's axes that a read indexes by each of `rows`, if that is all of them."""
    own = {axis.var: axis for axis in guest.pure}
    found = {index: own[var] for index, var in zip(call.args, guest.indices) if fixed_extent(own[var]) != 1}
    singles = [index for index, var in zip(call.args, guest.indices) if fixed_extent(own[var]) == 1]
    if len(found) + len(singles) < len(call.args) or found.keys() != {axis.var for axis in rows}:
        return None
    is_same = all(found[axis.var].span == axis.span for axis in rows) and all(index.lo == index.hi for index in singles)
    return tuple(found[axis.var] for axis in rows) if is_same else None


def _is_balanced(context: Context, host: Work, group: RowGroup, guest: Work) -> bool:
    sizes = context.sizes
    rows = sizes.count(group.rows)
    longest = max(sizes.count(host.axes) // rows, sizes.count(guest.steps))
    return longest <= _LONGEST_LONE_ROW or rows >= context.target.compute_units


def schedule_rows(context: Context, host: Work, group: RowGroup) -> None:
    sizes = context.sizes
    along = {work: _along(context, work, rows) for work, rows in group.members.items()}
    lanes = {work: context.widest_vector(work, axes[-1]) for work, axes in along.items()}
    length = max(sizes.count(axes) for axes in along.values())
    shape = row_shape(context, host, sizes.count(group.rows), length, max(lanes.values()))
    together = min(shape.rows, sizes.extent(group.rows[-1])) if group.rows else 1
    site = None
    for work, rows in group.members.items():
        loops = context.loops(work)
        own = RowShape(together, shape.threads, min(lanes[work], shape.lanes))
        outer = loops.each(axis for axis in work.pure if axis not in rows and axis not in along[work]) + loops.each(
            rows
        )
        thread, rounds, unrolled, lane = spread_along_row(loops, loops.each(along[work]), own)
        row = []
        if together > 1 and work is host:
            outer[-1], inner = loops.split(outer[-1], together, "row")
            row = [inner]
        elif together > 1:
            row = [outer.pop()]
        loops.arrange(outer if work is host else [], [*row, thread], rounds, unrolled, lane)
        if work is host:
            site = loops.stage, outer[-1].var
        else:
            assert site is not None and isinstance(work.target.source, Func)
            context.schedule[work.target.source].compute_at(*site).store_in("register")


def _along(context: Context, work: Work, rows: Sequence[Axis]) -> list[Axis]:
    if work.steps:
        return ordered_steps(context, work)
    return [axis for axis in context.layouts.pure_axes(work) if axis not in rows and fixed_extent(axis) != 1]
