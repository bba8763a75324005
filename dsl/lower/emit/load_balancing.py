"""Load balancing for a ragged loop: the whole workgroup takes the rows that are too long for their own threads.

A *row* is one setting of the thread loops that the loop's extent depends on. With `balance(k, 4)`:

    for k in extent(row):              mark the row in shared memory if extent(row) > 4
        acc += a[row, k]      ->       for long in the marked rows:
                                           for k in row, row + rows, ... below extent(long): part += a[long, k]
                                           merge all the threads' parts into the acc of `long`
                                       for k in (0 if marked else extent(row)): acc += a[row, k]

A thread that helps keeps its place along the other thread loops, so its loads coalesce as before. Which thread takes
which step depends only on the extents, so float sums still repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from types import MappingProxyType
from typing import NamedTuple

from pumice.runtime.dtypes import u32

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Local, MathCall
from ...ir.node import Node, Op, index_type
from ...ir.statements import Atomic, Barrier, Body, For, Let, Store
from ..analysis.algorithm import ragged_bounds
from ..describe.description import KernelLoop, StageInstance
from ..plan.errors import schedule_error
from ..plan.loops import Loop, Role
from .access import Iteration
from .loops import INNERMOST, loop_around
from .ragged_loops import trimmed_extents, without_branches

_WORD_BITS = 32


class LongRow(NamedTuple):
    """One thread's share of a long row. In `at.instance`, the loops over rows count as reduction loops."""

    at: Iteration
    enclose: Callable[[Sequence[KernelLoop], Body], Body]
    is_first: Node  # whether this is the first of the row's own threads that share one result


def without_long_rows(instance: StageInstance, extents: Mapping[KernelLoop, Node]) -> Mapping[KernelLoop, Node]:
    """The trimmed extents, in which a row that the workgroup takes leaves nothing to its own threads."""
    if (request := instance.nest.balanced) is None or (loop := instance.loop_of.get(request.loop)) not in extents:
        return extents
    assert loop is not None
    return {**extents, loop: build.select(ix.less(request.iterations, extents[loop]), ix.ZERO, extents[loop])}


def for_each_long_row(at: Iteration, on_device: Callable[[Node], Node], work: Callable[[LongRow], Body]) -> Body:
    """Finds the workgroup's long rows, and has all its threads do `work` on each. It is empty without `balance`."""
    instance, request = at.instance, at.instance.nest.balanced
    if request is None:
        return ()
    loop, rows = _checked_loops(at)
    extent = trimmed_extents(at, {}).get(loop)
    if extent is None or extent.hi <= request.iterations or not rows:
        return ()
    radices = [int(each.extent) for each in rows]
    count, own = prod(radices), ix.linearised([on_device(each.var) for each in rows], radices)
    row, turn = ix.variable("row", count, 2), ix.variable(loop.name, ix.ceildiv(loop.extent, count), loop.var.order[0])
    moved = {each.var: digit for each, digit in zip(rows, ix.digits(row, radices))}
    move = build.substitution(moved | {loop.var: ix.add(ix.mul(turn, count), own)})
    helping = Iteration(_reducing_over(instance, rows), at.memory, lambda node: on_device(move(node)))
    extents = trimmed_extents(helping, {})

    def enclose(loops: Sequence[KernelLoop], body: Body) -> Body:
        for each in reversed(loops):
            body = without_branches(helping, each, body) if each in extents else body
            if each is loop:
                body = (For(turn, ix.ceildiv(ix.sub(extents[loop], own), count), body),)
            else:
                body = loop_around(replace(each, extent=extents.get(each, each.extent)), body)
        return body

    is_first = {each: ix.less(on_device(each.var), 1) for each in instance.threads if each not in rows}
    is_own = ix.less_equal(own, row), ix.less_equal(row, own)
    takes_total = build.all_of((*is_own, *[test for each, test in is_first.items() if each.reduction]))
    steps = {each.var for each in instance.loops if each.repeats}
    exists = [test for test in build.conjuncts(at.in_tile) if steps.isdisjoint(test.free)]
    is_long = build.all_of((*exists, *is_first.values(), ix.less(request.iterations, extent)))
    marks = Buffer("long_rows", u32, Space.SHARED, ix.ceildiv(count, _WORD_BITS))
    return _marking(marks, own, is_long, instance.group.rank) + _visiting(
        marks, row, work(LongRow(helping, enclose, takes_total))
    )


def _marking(marks: Buffer, row: Node, is_long: Node, rank: Node) -> Body:
    """Sets a bit for each long row."""
    clear = Store(marks, rank, (build.const(u32, 0),), ix.less(rank, marks.size))
    mark = Atomic(marks, ix.floordiv(row, _WORD_BITS), Op.OR, _bit(ix.mod(row, _WORD_BITS)), is_long)
    return clear, Barrier(), mark, Barrier()


def _visiting(marks: Buffer, row: Local, body: Body) -> Body:
    """Runs `body` with `row` at each bit that is set. All threads read the same bits, so it may hold barriers."""
    word, left = ix.variable("word", marks.size, INNERMOST), Buffer("unvisited", u32, Space.REGISTER, ix.ONE)
    bits, unvisited = build.load(marks, word), build.load(left, ix.ZERO)
    highest = ix.sub(_WORD_BITS - 1, build.cast(index_type, MathCall("clz", u32, (unvisited,))))
    visit = (
        Let(row, ix.add(ix.mul(word, _WORD_BITS), highest)),
        Store(left, ix.ZERO, (build.binary(Op.XOR, unvisited, _bit(ix.mod(row, _WORD_BITS))),)),
        *body,
    )
    count = build.cast(index_type, MathCall("popcount", u32, (bits,)))
    visits = For(ix.variable("visit", _WORD_BITS, INNERMOST), count, visit)
    return (For(word, marks.size, (Store(left, ix.ZERO, (bits,)), visits)),)


def _bit(position: Node) -> Node:
    return build.binary(Op.SHL, build.const(u32, 1), build.cast(u32, position))


def _reducing_over(instance: StageInstance, rows: Sequence[KernelLoop]) -> StageInstance:
    """The instance as it is on a long row, where the threads of all rows add to the same results."""
    changed = {each: replace(each, origin=Loop(each.name, reduction=True)) for each in rows}
    loop_of = {origin: changed.get(each, each) for origin, each in instance.loop_of.items()}
    return replace(instance, loop_of=MappingProxyType(loop_of))


def _checked_loops(at: Iteration) -> tuple[KernelLoop, list[KernelLoop]]:
    """The balanced loop, and the thread loops that its extent depends on."""
    instance, nest = at.instance, at.instance.nest
    assert nest.balanced is not None
    name, loop, directive = nest.balanced.loop.name, instance.loop_of.get(nest.balanced.loop), nest.balanced.directive
    if loop is None or loop.role is not Role.SERIAL:
        raise schedule_error(
            directive, f"{name} must stay a serial loop", nest, ["balance after splitting and binding"]
        )
    if len(at.memory.kernel.stages) > 1:
        problem = f"threads take over each other's steps, so {nest.stage.name} must be the only stage in its kernel"
        raise schedule_error(directive, problem, nest, ["compute_root() for it and for what it reads"])
    if outside := [each for each in instance.loops[: instance.loops.index(loop)] if each.repeats]:
        problem = f"{name} must be the outermost serial loop, but {outside[0].name} is outside it"
        raise schedule_error(directive, problem, nest, [f"bind {outside[0].name} to the GPU"])
    place = build.substitution(instance.coordinates)
    counts = [place(count) for counter, count in ragged_bounds(nest.stage) if loop.var in place(counter).free]
    return loop, [each for each in instance.threads if any(each.var in count.free for count in counts)]
