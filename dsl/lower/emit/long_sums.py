"""Blocked, compensated summation: keeps the rounding error of an f32 sum bounded, however many terms a thread adds.

One accumulator's error grows with every addition, and a sum of ones stops growing altogether at 2²⁴. A schedule may
give a thread any number of terms, and with sizes that vary nobody knows how many. So past LONGEST_CHAIN additions, the
accumulator is emptied into a second one after each block of them:

    for k in n:                 total = 0
        acc += a[k]       ->    for block in ceil(n / 1024):
                                    for k in min(1024, n - 1024*block): acc += a[1024*block + k]
                                    total, acc = total + acc, the rounding error of that addition
                                acc += total

If the number of terms depends on the call, the new statements run only in calls where it is too large. A thread with
many accumulators keeps the second ones in device memory, so that its inner loop has as many registers as before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pumice.runtime.dtypes import f32

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.node import Node, Op
from ...ir.statements import (
    Barrier,
    Body,
    For,
    FragmentAdd,
    FragmentFill,
    FragmentMove,
    FragmentMultiply,
    If,
    Let,
    Statement,
    Store,
    map_bodies,
    map_expressions,
    walk_statements,
)
from ..analysis.algorithm import Stage
from ..describe.description import StageInstance
from ..describe.sum_lengths import (
    ADDITIONS_PER_MATRIX_STEP,
    LONGEST_CHAIN,
    has_several_accumulators,
    host_bound,
    summed_components,
)
from .allocation import KernelMemory
from .loops import counter, unrolled

_BLOCK = 1 << 10
# A thread keeps this many second accumulators in registers, at most.
_MOST_IN_REGISTERS = 16
# The code that clears a second accumulator, that empties the first into it, and that adds it back at the end.
_Phases = tuple[Body, Body, Body]


def summed_in_f32(stage: Stage, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Of the buffers for a stage's values, those that it only adds f32 terms to."""
    return [buffers[component] for component in summed_components(stage)]


def is_long_sum(loops: Body, accumulator: Buffer) -> Node:
    """The host condition under which `loops` add to one element of `accumulator` too many times."""
    return ix.less(LONGEST_CHAIN, _additions(loops, accumulator))


def with_bounded_error(
    loops: Body, accumulators: Sequence[Buffer], instance: StageInstance, memory: KernelMemory
) -> Body:
    """`loops` must do nothing to these registers, or fragments, but add to them."""
    is_long = is_long_sum(loops, accumulators[0]) if accumulators else ix.FALSE
    if is_long is ix.FALSE or (memory.kernel.wide_sums_are_short and has_several_accumulators(instance)):
        return loops
    # Fragments keep no rounding errors, so their two levels of sum are made about equally long instead.
    are_fragments = accumulators[0].space is Space.FRAGMENT
    second, block = (_second_fragments, LONGEST_CHAIN // 2) if are_fragments else (_second_accumulators, _BLOCK)
    start, flush, finish = (
        _only_if(is_long, tuple(statement for part in parts for statement in part))
        for parts in zip(*[second(each, memory) for each in accumulators])
    )
    return (*start, *_in_blocks(loops, accumulators[0], block, flush), *finish)


def _only_if(condition: Node, body: Body) -> Body:
    return body if condition is ix.TRUE else (If(condition, body),)


def _second_accumulators(partial: Buffer, memory: KernelMemory) -> _Phases:
    size, zero, name = int(partial.size), build.const(f32, 0), f"{partial.name}.total"
    slot, threads = counter("slot", size), memory.kernel.workgroup.group
    if size > _MOST_IN_REGISTERS:
        total, base = memory.scratch_for_workgroups(name, f32, size * threads.size)
        position = ix.add(base, ix.mul(slot, threads.size), threads.rank)
    else:
        total, position = replace(partial, name=name), slot
    high, low, rounded = build.load(total, position), build.load(partial, slot), build.local("rounded", f32)
    # This is Dekker's Fast2Sum. Its error term would be NaN for an infinite sum, which has none.
    error = build.native("StrictAdd", build.native("StrictSub", high, rounded), low)
    is_finite = build.binary(Op.LE, build.native("FAbs", rounded), build.const(f32, float(np.finfo(np.float32).max)))
    flush = (
        Let(rounded, build.native("StrictAdd", high, low)),
        Store(partial, slot, (build.select(is_finite, error, zero),)),
        Store(total, position, (rounded,)),
    )
    finish = Store(partial, slot, (build.native("StrictAdd", high, low),))
    return unrolled(slot, (Store(total, position, (zero,)),)), unrolled(slot, flush), unrolled(slot, (finish,))


def _second_fragments(partial: Buffer, memory: KernelMemory) -> _Phases:
    assert partial.fragment is not None
    workgroup, count, zero = memory.kernel.workgroup, int(partial.size), build.const(f32, 0)
    area, subgroups = partial.fragment.rows * partial.fragment.columns, workgroup.group.size // workgroup.subgroup_size
    total, base = memory.scratch_for_workgroups(f"{partial.name}.total", f32, subgroups * count * area)
    slot, subgroup = counter("slot", count), ix.floordiv(workgroup.group.rank, workgroup.subgroup_size)
    position = ix.add(base, ix.mul(ix.linearised((subgroup, slot), (subgroups, count)), area))
    loaded = replace(partial, name=total.name, size=ix.ONE)
    load = FragmentMove(loaded, ix.ZERO, total, position, ix.const(partial.fragment.columns))
    add, wait = FragmentAdd(partial, slot, loaded), Barrier(global_memory=True, subgroup=True)
    put_away = replace(load, fragments=partial, slot=slot, store=True), FragmentFill(partial, slot, zero)
    # The barriers order the loads and stores, and also keep the driver from loading all the fragments at once.
    start, flush, finish = put_away, (wait, load, add, wait, *put_away), (wait, load, add)
    return unrolled(slot, start), unrolled(slot, flush), unrolled(slot, finish)


def _in_blocks(body: Body, accumulator: Buffer, block: int, flush: Body) -> Body:
    """Strip-mines the innermost loops that add over `block` times, and runs `flush` after each strip."""
    result: list[Statement] = []
    for each in body:
        if _additions((each,), accumulator).hi <= block:
            result.append(each)
        elif isinstance(each, For) and not any(_additions((s,), accumulator).hi > block for s in each.body):
            result.append(_strip_mined(each, max(block // _additions(each.body, accumulator).hi, 1), flush))
        else:
            result.append(map_bodies(each, lambda inner: _in_blocks(inner, accumulator, block, flush)))
    return tuple(result)


def _strip_mined(loop: For, steps: int, flush: Body) -> For:
    var, strips = loop.var, ix.ceildiv(loop.extent, steps)
    outer, inner = ix.variable(f"{var.name}.block", strips, var.depth), ix.variable(var.name, steps, var.depth)
    body = map_expressions(loop.body, build.substitution({var: ix.add(ix.mul(outer, steps), inner)}))
    length = ix.minimum(steps, ix.sub(loop.extent, ix.mul(outer, steps)))
    return For(outer, strips, (For(inner, length, body), *flush))


def _additions(body: Body, accumulator: Buffer) -> Node:
    """An upper bound, which the host can evaluate, on how often `body` adds to any one element."""
    counts = []
    for each in body:
        if isinstance(each, For):
            inner = _additions(each.body, accumulator)
            repeats = inner is not ix.ZERO and not _selects_element(each, accumulator)
            counts.append(ix.mul(host_bound(each.extent), inner) if repeats else inner)
        elif isinstance(each, If):
            counts.append(ix.maximum(_additions(each.body, accumulator), _additions(each.otherwise, accumulator)))
        elif _element_added_to(each, accumulator) is not None:
            counts.append(ix.const(ADDITIONS_PER_MATRIX_STEP if isinstance(each, FragmentMultiply) else 1))
    return ix.add(*counts)


def _selects_element(loop: For, accumulator: Buffer) -> bool:
    """Whether each iteration adds to elements of its own."""
    elements = filter(None, (_element_added_to(each, accumulator) for each in walk_statements(loop.body)))
    return all(ix.coefficient_of(element, loop.var) for element in elements)


def _element_added_to(statement: Statement, accumulator: Buffer) -> Node | None:
    if isinstance(statement, Store) and statement.buffer is accumulator:
        return statement.index
    if isinstance(statement, FragmentMultiply) and statement.accumulator is accumulator:
        return statement.slots[0]
    return None
