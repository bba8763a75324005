"""Runs a fold inside the kernel that reads its result, instead of dispatching kernels for each step.

That takes axes along which its points never meet. Each thread then steps its own states in registers, or if they are
too many, each workgroup does in shared memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ...frontend.variables import Var
from ...ir.node import Node
from ...lower.analysis.fields import Axis, Field, FoldGroup
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import Work
from .context import Context
from .pointwise import flat_threads

Labels = dict[tuple[Field, int], Axis | None]  # the reader's axis that each dimension follows, if any
_MOST_PRIVATE = 48  # values in one thread
_LONGEST_LONE_STEP = 1 << 19  # operations, beyond which a few workgroups are slower than a dispatch


@dataclass(frozen=True)
class FoldForm:
    members: list[Work]
    independent: list[Axis]
    is_private: bool


def find_fold(
    context: Context, host: Work, writers: Mapping[Field, Sequence[Work]], readers: Mapping[Field, Sequence[Work]]
) -> FoldForm | None:
    folds = {call.value[0].fold: None for call in host.reads if call.value[0].fold}
    if len(folds) != 1 or host.stage.number or host.target.fold or len(host.target.stages) > 1 or not host.axes:
        return None
    (fold,) = folds
    fields = [field for field in context.graph.fold_members[fold] if field in writers]
    members = [work for field in fields for work in writers[field]]
    users = {work for field in fields for work in readers.get(field, ())}
    if users - {host, *members} or any(map(context.graph.is_given_out, fields)) or any(each.host for each in members):
        return None
    independent = list(host.axes)
    while isinstance(labels := _labels(fold, host, members, independent), set):
        if not labels:
            return None
        independent = [axis for axis in independent if axis not in labels]
    if any((field, d) not in labels for field in fields for d in range(len(field.region))):
        return None  # no reader reaches it

    def held(field: Field) -> int:
        return prod(max(span.extent.hi, 1) for d, span in enumerate(field.region) if labels[field, d] is None)

    sizes, lines = context.sizes, context.sizes.count(independent)
    form = FoldForm(members, independent, sum(map(held, fields)) <= _MOST_PRIVATE)
    if form.is_private:
        return form if independent or fixed_extent(host.axes[0]) else None
    room = sum(-(-held(field) * dtype.itemsize // 16) * 16 for field in fields for dtype in field.dtypes)
    step = sum(sizes.count(work.axes) * (work.operations + 1) for work in members) / lines
    is_quick = step <= _LONGEST_LONE_STEP or lines >= context.target.compute_units
    fits = room <= context.target.max_shared_bytes // 2 and (independent or fixed_extent(host.axes[0]))
    return form if fits and is_quick else None


def _labels(fold: FoldGroup, host: Work, members: list[Work], independent: list[Axis]) -> Labels | set[Axis]:
    """The label of every dimension, or else the axes that turn out not to be independent: none, if nothing helps."""
    labels: Labels = {}
    pending, seen = [host], {host}
    while pending:
        work = pending.pop()
        own: dict[Node, Axis | None] = {axis.var: axis for axis in independent}
        if work is not host:
            own = {index: labels[work.target, d] for d, index in enumerate(work.indices) if labels[work.target, d]}
            if {axis.var for axis in work.axes if axis.dimension is not None} != set(work.indices):
                return set()
        pure = {axis.var for axis in work.pure}
        for call in [*work.reads, *[each for each in work.stage.calls if each.value[0] is work.stage.field]]:
            field = work.target if call.value[0] is work.stage.field else call.value[0]
            if field.fold is not fold or (call.args == work.stage.indices and call.value[0] is work.stage.field):
                continue
            for d, index in enumerate(call.args):
                used = {axis for var, axis in own.items() if var in index.free and axis}
                label = own.get(index)
                if index not in pure and not pure.isdisjoint(index.free):
                    return used  # a shifted read could need more of a state at every step
                if labels.setdefault((field, d), label) is not label:
                    return used | {axis for axis in (labels[field, d],) if axis}
            joining = [each for each in members if each.target is field and each not in seen]
            seen.update(joining)
            pending += joining
    return labels


def schedule_fold(context: Context, host: Work, form: FoldForm) -> None:
    loops, machine = context.loops(host), context.machine
    outer = loops.each(axis for axis in context.layouts.pure_axes(host) if axis in form.independent)
    outer = outer or [loops.split(loops[host.axes[0]], loops[host.axes[0]].extent, "point", "whole")[0]]
    rest = [loop for loop in loops.current if loop not in outer]
    if form.is_private:
        is_sparse = prod(loop.extent for loop in outer) < machine.threads * context.target.compute_units
        blocks, threads = flat_threads(loops, outer, min(32, machine.threads) if is_sparse else machine.threads)
        loops.arrange(blocks, threads, rest)
        site = threads[-1]
    else:
        loops.arrange(outer, [], rest)
        site = outer[-1]
    fields = list(dict.fromkeys(work.target for work in form.members))
    state = next(field for field in fields if field.is_state)
    assert state.fold is not None
    for field in fields:
        level = (
            (loops.stage, site.var) if field.is_state else (context.schedule[state.source], Var(state.fold.axis.name))
        )
        context.schedule[field.source].compute_at(*level).store_in("register" if form.is_private else "shared")
