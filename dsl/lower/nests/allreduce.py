"""Merges the partial results of a reduction over threads, so that each of them has the total."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, make
from ...ir.reducers import Reducer, Values
from ...ir.statements import Barrier, Body, Buffer, For, Let, LoopKind, Space, Statement, Store
from .instance import Instance
from .teams import linearised

# With this many partial results left, each thread merges them all itself, which saves the last rounds of barriers.
_READ_BY_ALL = 16


def assignment(buffers: Sequence[Buffer], index: Node, values: Values, guard: Node = ix.TRUE) -> Body:
    """Stores a tuple, all of whose values are evaluated before any is stored."""
    parts = [index, guard, *values]
    pinned = [n for n, part in enumerate(parts) if len(buffers) > 1 and not part.free.isdisjoint(buffers)]
    lets = [Let(build.local("next", parts[n].dtype), parts[n]) for n in pinned]
    for n, let in zip(pinned, lets):
        parts[n] = let.var
    return (*lets, *[Store(buffer, parts[0], (value,), parts[1]) for buffer, value in zip(buffers, parts[2:])])


def allreduce(
    instance: Instance,
    reducer: Reducer,
    partials: tuple[Buffer, ...],
    subgroup_size: int,
    on_device: Callable[[Node], Node],
) -> Body:
    """Subgroups merge by shuffles. What is left between subgroups goes through shared memory."""
    team, threads = instance.team, instance.threads
    stepping = [level for level in threads if level.loop.reduction]
    others = [level for level in threads if not level.loop.reduction]
    masks = _shuffle_masks(instance, subgroup_size)
    slot = ix.variable("slot", partials[0].size, len(instance.path) + 2)

    def each_slot(*body: Statement) -> Body:
        return (For(slot, partials[0].size, body, LoopKind.UNROLLED),)

    mine = tuple(build.load(buffer, slot) for buffer in partials)
    body: Body = ()
    for mask in masks:
        lets = [Let(build.local("other", v.dtype), make(Op.SHUFFLE_XOR, v.dtype, (v,), mask)) for v in mine]
        body += each_slot(*lets, *assignment(partials, slot, reducer.merge(mine, tuple(let.var for let in lets))))

    count = prod(level.extent.value for level in stepping) >> len(masks)
    if count <= 1:
        return body
    step = linearised([on_device(level.var) for level in stepping], [level.extent for level in stepping])
    group = linearised(
        [team.number, *[on_device(level.var) for level in others]], [1, *[level.extent for level in others]]
    )
    groups = team.count * prod(level.extent.value for level in others)
    name = f"{instance.nest.stage.field.name}.partial"
    scratch = [Buffer(name, each.dtype, Space.SHARED, ix.mul(each.size, groups * count)) for each in partials]
    place = ix.floordiv(step, 1 << len(masks))
    working = ix.less(team.member, prod(level.extent.value for level in threads))
    speaks = build.all_of((working, ix.less(ix.mod(step, 1 << len(masks)), 1)))

    def position(place: ix.Index) -> Node:
        # Neighbouring threads write neighbouring words, whichever kind of loop is hardware x.
        if threads[-1].loop.reduction:
            return linearised((slot, group, ix.const(place)), (1, groups, count))
        return linearised((slot, ix.const(place), group), (1, count, groups))

    def shared(place: ix.Index, guard: Node = ix.TRUE) -> Values:
        return tuple(build.load(buffer, position(place), guard) for buffer in scratch)

    if any(level.repeats for level in instance.path[: len(instance.outer) + instance.first_step]):
        body += (Barrier(),)  # the last round's results may still be being read
    body += (*each_slot(*assignment(scratch, position(place), mine, speaks)), Barrier())
    left = count
    while left > _READ_BY_ALL:
        half = -(-left // 2)
        merges = build.all_of((speaks, ix.less(place, left - half)))
        merged = reducer.merge(shared(place, merges), shared(ix.add(place, half), merges))
        body += (*each_slot(*assignment(scratch, position(place), merged, merges)), Barrier())
        left = half
    return body + each_slot(*assignment(partials, slot, reduce(reducer.merge, map(shared, range(left)))))


def _shuffle_masks(instance: Instance, subgroup_size: int) -> list[int]:
    """The bits of a lane's number that are the lowest bits of its place among the threads that reduce together."""
    masks: list[int] = []
    stride = 1
    for level in reversed(instance.threads):
        extent = level.extent.value
        bit = 1
        while level.loop.reduction and bit < extent:
            mask = stride * bit
            if extent % (2 * bit) or mask & (mask - 1) or 2 * mask > subgroup_size or instance.team.size % (2 * mask):
                return masks
            masks.append(mask)
            bit *= 2
        stride *= extent
    return masks
