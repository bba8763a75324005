"""All-reduce: merges the partial results of a reduction over threads, so that each of them has the total.

Lanes of one subgroup merge by a butterfly of shuffles. What is left between subgroups goes through shared memory, as a
tree. Every thread merges in the same order, so all get the same bits, and so does every run.

If each thread has several partial results, as for several rows, a reduce-scatter comes first. Each round of it halves
how many a lane holds, so 8 rows on 32 lanes take 7 + 2 shuffles, where one row after another would take 40.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Shuffle
from ...ir.node import Node
from ...ir.reducers import Reducer, Values
from ...ir.statements import Barrier, Body, For, Let, LoopKind, Statement
from ..describe.description import StageInstance
from .loops import assignment

# With this many partial results left, each thread merges them all itself, which saves the last rounds of barriers.
_READ_BY_ALL = 16


def allreduce(
    instance: StageInstance,
    reducer: Reducer,
    partials: tuple[Buffer, ...],
    subgroup_size: int,
    on_device: Callable[[Node], Node],
    in_own_loop: bool = False,
    scattered: int = 1,
) -> Body:
    """`partials` are this thread's accumulators: a buffer for each value of a tuple, with a slot for each point.

    After a reduce-scatter, each run of `scattered` lanes has merged already, and holds as many different points.
    """
    group, threads = instance.group, instance.threads
    reducing = [loop for loop in threads if loop.reduction]
    pure = [loop for loop in threads if not loop.reduction]
    masks = shuffle_masks(instance, subgroup_size)
    slot = ix.variable("slot", partials[0].size, len(instance.path) + 2)

    def each_slot(*body: Statement) -> Body:
        return (For(slot, partials[0].size, body, LoopKind.UNROLLED),)

    mine = tuple(build.load(buffer, slot) for buffer in partials)
    body, commutes = Body(), reducer.commutes
    for mask in (mask for mask in masks if mask >= scattered or scattered == 1):
        lets = [Let(build.local("other", value.dtype), Shuffle(value, mask)) for value in mine]
        pair: tuple[Values, Values] = mine, tuple(let.var for let in lets)
        if not commutes:
            is_earlier = ix.less(ix.mod(ix.floordiv(group.rank, mask), 2), 1)
            pair = _either(is_earlier, *pair), _either(is_earlier, *pair[::-1])
        body += each_slot(*lets, *assignment(partials, slot, reducer.merge(*pair)))

    count = prod(int(loop.extent) for loop in reducing) >> len(masks)  # the partial results that remain of each total
    if count <= 1:
        return body
    step = ix.linearised([on_device(loop.var) for loop in reducing], [loop.extent for loop in reducing])
    total = ix.linearised([group.number, *[on_device(loop.var) for loop in pure]], [1, *[loop.extent for loop in pure]])
    total = ix.linearised((total, ix.mod(step, scattered)), (1, scattered))
    totals = group.count * prod(int(loop.extent) for loop in pure) * scattered
    name = f"{instance.nest.stage.function.name}.partial"
    scratch = [Buffer(name, each.dtype, Space.SHARED, ix.mul(each.size, totals * count)) for each in partials]
    place = ix.floordiv(step, 1 << len(masks))
    is_working = ix.less(group.rank, prod(int(loop.extent) for loop in threads))
    is_writer = build.all_of((is_working, ix.less(ix.mod(step, 1 << len(masks)), scattered)))

    def position(place: ix.Index) -> Node:
        # Neighbouring threads write neighbouring words, whichever kind of loop is hardware x.
        if threads[-1].reduction and scattered == 1:
            return ix.linearised((slot, total, ix.const(place)), (1, totals, count))
        return ix.linearised((slot, ix.const(place), total), (1, count, totals))

    def shared(place: ix.Index, guard: Node = ix.TRUE) -> Values:
        return tuple(build.load(buffer, position(place), guard) for buffer in scratch)

    if in_own_loop or any(loop.repeats for loop in instance.path[: len(instance.outer) + instance.reduction_start]):
        body += (Barrier(),)  # Slower threads may still be reading the results of the last iteration.
    body += (*each_slot(*assignment(scratch, position(place), mine, is_writer)), Barrier())
    left, spacing = count, 1
    while left > _READ_BY_ALL:
        half = -(-left // 2)
        if commutes:
            other, has_partner = ix.add(place, half), ix.less(place, left - half)
        else:  # Neighbours merge, so the results that are left move further apart.
            other, spacing = ix.add(place, spacing), 2 * spacing
            has_partner = build.all_of((ix.less(ix.mod(place, spacing), 1), ix.less(other, count)))
        merges = build.all_of((is_writer, has_partner))
        merged = reducer.merge(shared(place, merges), shared(other, merges))
        body += (*each_slot(*assignment(scratch, position(place), merged, merges)), Barrier())
        left = half
    last = map(shared, range(0, left * spacing, spacing))
    return body + each_slot(*assignment(partials, slot, reduce(reducer.merge, last)))


def can_scatter(instance: StageInstance, count: int, subgroup_size: int) -> bool:
    """Whether neighbouring lanes can share out this many partial results, one to each."""
    reducer, masks = instance.nest.stage.reducer, shuffle_masks(instance, subgroup_size)
    lowest = [1 << bit for bit in range(count.bit_length() - 1)]
    is_whole = count > 1 and count.bit_count() == 1 and masks[: len(lowest)] == lowest
    return is_whole and instance.threads[-1].extent.lo >= count and reducer is not None and reducer.commutes


def reduce_scatter(
    instance: StageInstance, reducer: Reducer, partials: tuple[Buffer, ...]
) -> tuple[Body, tuple[Buffer, ...]]:
    """Of each run of n lanes with n slots, lane i is left with their merged slot i, in new registers."""
    held = [tuple(build.load(buffer, ix.const(slot)) for buffer in partials) for slot in range(int(partials[0].size))]
    body, mask = Body(), 1
    while len(held) > 1:
        is_lower = ix.less(ix.mod(ix.floordiv(instance.group.rank, mask), 2), 1)
        pairs, held = zip(held[::2], held[1::2]), []
        for even, odd in pairs:
            lets = [Let(build.local("other", each.dtype), Shuffle(each, mask)) for each in _either(is_lower, odd, even)]
            held.append(reducer.merge(_either(is_lower, even, odd), tuple(let.var for let in lets)))
            body += tuple(lets)
        mask *= 2
    registers = tuple(replace(buffer, size=ix.ONE) for buffer in partials)
    return body + assignment(registers, ix.ZERO, held[0]), registers


def _either(condition: Node, if_true: Values, if_false: Values) -> Values:
    return tuple(build.select(condition, a, b) for a, b in zip(if_true, if_false))


def shuffle_masks(instance: StageInstance, subgroup_size: int) -> list[int]:
    """The bits of a lane's number that are the lowest bits of its place among the threads that reduce together."""
    masks: list[int] = []
    stride = 1
    for loop in reversed(instance.threads):
        extent, bit = int(loop.extent), 1
        while loop.reduction and bit < extent:
            mask = stride * bit
            if extent % (2 * bit) or mask & (mask - 1) or 2 * mask > subgroup_size or instance.group.size % (2 * mask):
                return masks
            masks.append(mask)
            bit *= 2
        stride *= extent
    return masks
