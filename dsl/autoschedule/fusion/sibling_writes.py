"""Horizontal fusion of in-place updates: those of one shape that don't wait for each other share a kernel.

    keys[h, position, e] = new_key[h, e]            keys.update(0).fuse(h, e, point)....gpu_threads(thread)
    values[h, position, e] = new_value[h, e]        values.compute_with(keys.update(0), thread)

Such an update writes so little that its dispatch is most of its cost.
"""

from __future__ import annotations

from collections import defaultdict

from ...frontend.func import Func
from ...lower.analysis.algorithm import Function
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import Dataflow, FusedNest
from ..templates.context import SchedulingContext

_MAX_SERIAL_STEPS = 128
_MAX_SIBLINGS = 64


def match_sibling_writes(context: SchedulingContext, nests: list[FusedNest], flow: Dataflow) -> list[list[FusedNest]]:
    """Only nests that are equally many stages from the inputs are grouped, so no two groups can wait for each other."""
    depths: dict[Function, int] = {}
    groups: dict[object, list[list[FusedNest]]] = defaultdict(lambda: [[]])
    for nest in nests:
        depth = 1 + max((depths.get(each, 0) for each in (nest.output, *nest.producers)), default=0)
        depths[nest.output] = depth
        if _is_small_write(context, nest, flow):
            alike = groups[depth, tuple((context.sizes.extent(axis), fixed_extent(axis)) for axis in nest.pure_axes)]
            if len(alike[-1]) == _MAX_SIBLINGS or not _can_bind(context, [*alike[-1], nest]):
                alike.append([])
            alike[-1].append(nest)
    return [group for alike in groups.values() for group in alike if len(group) > 1]


def _is_small_write(context: SchedulingContext, nest: FusedNest, flow: Dataflow) -> bool:
    func, sizes = nest.output, context.sizes
    if func.updated_input is None or len(func.stages) != 2 or nest.nested or nest.is_ragged or nest.may_regroup:
        return False
    # Moving an update ahead of another reader of the old values would force a copy of them.
    (old,) = {call.callee for call in func.stages[0].calls}
    is_only_reader = all(each is nest for each in flow.readers.get(old, ()))
    is_few = sizes.count(nest.pure_axes) <= context.machine.busy_threads
    return is_only_reader and is_few and sizes.count(nest.reduction_axes) < _MAX_SERIAL_STEPS


def _can_bind(context: SchedulingContext, group: list[FusedNest]) -> bool:
    return context.can_bind({func for nest in group for func in (nest.output, *nest.producers)})


def schedule_sibling_write(context: SchedulingContext, nest: FusedNest, leader: FusedNest) -> None:
    loops, innermost = context.loops(nest), None
    if nest.pure_axes:
        blocks, threads = loops.spread_over_threads(loops.over(nest.pure_axes), context.machine.min_workgroup_threads)
        loops.bind(blocks, threads)
        innermost = threads[-1].var
    source, leading = nest.output.source, leader.output.source
    if nest is not leader and isinstance(leading, Func):
        context.schedule[source].compute_with(context.schedule[leading].update(0), innermost)
