"""Short reductions that one kernel reads once at each point. Its threads compute them, in registers."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ...frontend.schedule import Schedule, StageSchedule
from ...frontend.variables import Var
from ...ir import build
from ...ir.node import Node, Op
from ...lower.analysis.fields import Field
from ..analysis.estimates import fixed_extent
from ..analysis.graph import Graph, is_accumulation
from ..analysis.loop_nests import Work

_MOST_STEPS = 32
_MOST_OPERATIONS = 800
_MOST_REPEATS = 4  # of the reader's points that need one value, which a thread can take together


def nest_reductions(graph: Graph, works: list[Work]) -> list[Work]:
    """`works`, where each reader of such reductions now stands for them too."""
    readers: dict[Field, list[Work]] = {}
    for work in works:
        for field in dict.fromkeys(call.value[0] for call in work.reads):
            readers.setdefault(field, []).append(work)
    taken: dict[Work, list[Work]] = {}
    for guest in reversed(works):
        hosts = readers.get(guest.target, [])
        if len(hosts) == 1 and hosts[0].host is None and _is_short(graph, guest) and _can_host(graph, hosts[0], guest):
            guest.host = hosts[0]
            taken.setdefault(hosts[0], []).append(guest)
    return [_with_nested(work, taken[work]) if work in taken else work for work in works]


def _is_short(graph: Graph, guest: Work) -> bool:
    target, steps = guest.target, prod(fixed_extent(axis) or _MOST_STEPS + 1 for axis in guest.steps)
    if graph.is_given_out(target) or target.fold or target in graph.claimed or guest.contraction:
        return False
    is_plain = is_accumulation(guest.stage.field) and guest.indices == guest.stage.indices and bool(guest.indices)
    return is_plain and steps <= _MOST_STEPS and steps * guest.operations <= _MOST_OPERATIONS


def _can_host(graph: Graph, host: Work, guest: Work) -> bool:
    sizes, target = graph.sizes, host.target
    is_map = (len(target.stages) == 1 and not host.stage.number) or (host.reduces and is_accumulation(host.stage.field))
    if not is_map or not host.pure or host.contraction or target.fold or target in graph.claimed:
        return False
    if host.steps and sizes.count(host.pure) < graph.machine.busy_threads:
        return False  # its threads had better share its steps
    calls = [call for call in host.reads if call.value[0] is guest.target]
    own, used = {axis.var for axis in host.axes}, list[Node]()
    for indices in map(set, zip(*[call.args for call in calls])):
        moving = [index for index in indices if index.op is not Op.CONST]
        is_short = all(0 <= index.lo <= index.hi < _MOST_REPEATS for index in indices)
        if len(moving) > 1 or not own.issuperset(moving) or not (is_short or moving == list(indices)):
            return False
        used += moving
    repeats = sizes.count(axis for axis in host.pure if axis.var not in used)
    steps = sizes.count(axis for axis in host.steps if axis.var not in used) if _in_steps(host, guest) else 1
    return len(set(used)) == len(used) and repeats <= _MOST_REPEATS and steps == 1


def _in_steps(host: Work, guest: Work) -> bool:
    calls = [call for call in host.stage.calls if call.value[0] is guest.target]
    return any(axis.var in call.free for call in calls for axis in host.steps)


def _with_nested(host: Work, guests: list[Work]) -> Work:
    inside: list[Node] = []
    for guest in guests:
        for point in dict.fromkeys(call.args for call in host.reads if call.value[0] is guest.target):
            at = build.substitution(dict(zip(guest.indices, point)))
            inside += map(at, (*guest.stage.values, guest.stage.condition, *guest.edge))
    return replace(host, nested=tuple(guests), inside=tuple(inside))


def steps_host_nested(host: Work) -> bool:
    return any(_in_steps(host, guest) for guest in host.nested)


def place_nested(schedule: Schedule, host: Work, stage: StageSchedule, thread: Var, step: Var | None) -> None:
    for guest in host.nested:
        site = step if step is not None and _in_steps(host, guest) else thread
        schedule[guest.target.source].compute_at(stage, site).store_in("register")
        update, loops = schedule[guest.stage.field.source].update(0), [Var(a.name) for a in (*guest.steps, *guest.pure)]
        update.reorder(*loops)
        for loop in loops[:-1]:
            update.unroll(loop)
        update.vectorize(loops[-1])
