"""The software-pipelined main loop of a tile whose operands are staged in shared memory.

    fetch K-tile 0 into registers
    for each K-tile:
        commit the registers to shared memory; barrier
        fetch the next K-tile into registers
        acc += A @ B, from shared memory

A large tile may fetch two K-tiles ahead instead. `tile_occupancy.py` says when.
"""

from __future__ import annotations

from functools import partial

from pumice.runtime.device_model import DeviceModel

from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Barrier, Body, For, If
from ..describe.description import KernelLoop
from .barriers import joined
from .loops import INNERMOST, loop_around
from .prefetch import at_step, fetch_for, fetch_next, split_fill
from .tile_operands import LoadedOperand
from .tile_products import ScalarProduct

# Pairing writes a step out up to four times: first, twice in the loop, and last. That pays only for a large, long tile.
_MIN_K_TILES_TO_PAIR, _MIN_SUMS_TO_PAIR = 128, 128


def staged_main_loop(
    k_tiles: KernelLoop, left: LoadedOperand, right: LoadedOperand, product: ScalarProduct, buffers: int,
    model: DeviceModel,
) -> Body:  # fmt: skip
    staged = [each for each in (left, right) if each.is_staged]
    reading, rest = product.multiply(left.operand, right.operand)
    reading = joined((*[each.fill for each in (left, right) if not each.is_staged], reading))
    if not staged:
        return loop_around(k_tiles, reading + rest)
    fetch, commit = split_fill(joined(each.fill for each in staged), [each.operand.buffer for each in staged])
    # The first barrier lets all threads see a commit. With one buffer, the second lets them finish reading it.
    after_commit: Body = (Barrier(),)
    before_commit: Body = (Barrier(),) if buffers == 1 and k_tiles.repeats else ()
    var, extent = k_tiles.var, k_tiles.extent
    if not rest or not k_tiles.repeats:
        first = fetch_for(ix.ZERO, fetch, var, extent)
        if model.prefetches_without_branch:
            ahead = fetch_next(fetch, var, extent)
        else:
            ahead = fetch_for(ix.add(var, 1), fetch, var, extent)
        step = joined((commit, after_commit, ahead, reading, rest, before_commit))
        is_large = extent.lo == extent.hi >= _MIN_K_TILES_TO_PAIR and int(product.totals.size) >= _MIN_SUMS_TO_PAIR
        if is_large and buffers == 2 and model.prefetches_without_branch:
            return first + _in_pairs(k_tiles, step)
        return first + loop_around(k_tiles, step)

    # On matrix units the loop is rotated: once a K-tile's last fragments are read, the next is committed while they are
    # multiplied. A branch would keep the driver from interleaving the two, so the last fetch repeats the one before it,
    # and the last K-tile is peeled off.
    at, last = partial(at_step, var), ix.sub(extent, 1)
    early = ix.variable(k_tiles.name, last, INNERMOST - 1)
    refill = at(ix.add(early, 1), commit) + at(ix.minimum(ix.add(early, 2), last), fetch)
    loop = For(early, last, joined((at(early, reading), before_commit, refill, rest, after_commit)))
    start = at(ix.ZERO, fetch + commit) + at(ix.minimum(1, last), fetch)
    body = joined((start, after_commit, (loop,), at(last, reading), rest))
    return body if last.lo >= 0 else (If(ix.nonnegative(last), body),)


def _in_pairs(k_tiles: KernelLoop, step: Body) -> Body:
    """The loop unrolled twice, after its first step, so that each copy has a fixed one of the two buffers.

    The driver moves some of the sums between registers after each iteration, and now does so half as often.
    """
    at, (pairs, is_odd) = partial(at_step, k_tiles.var), divmod(int(k_tiles.extent) - 1, 2)
    pair = ix.variable(k_tiles.name, pairs, INNERMOST - 1)
    both = joined(at(ix.add(ix.mul(pair, 2), n), step) for n in (1, 2))
    return (*at(0, step), For(pair, ix.const(pairs), both), *(at(2 * pairs + 1, step) if is_odd else ()))


def staged_main_loop_two_ahead(
    k_tiles: KernelLoop, left: LoadedOperand, right: LoadedOperand, product: ScalarProduct
) -> Body:
    """Like `staged_main_loop`, with two sets of registers that take turns. So each iteration covers two K-tiles.

    Step t fetches K-tile t + 2, multiplies K-tile t, and commits K-tile t + 1, which was fetched in the step before.
    """
    reading, rest = product.multiply(left.operand, right.operand)
    fill, targets = joined((left.fill, right.fill)), [left.operand.buffer, right.operand.buffer]
    fetches, commits = zip(split_fill(fill, targets), split_fill(fill, targets))
    last, wait = int(k_tiles.extent) - 1, (Barrier(holds_loads=True),)
    at = partial(at_step, k_tiles.var)

    def multiply(step: Node, commit: Body) -> Body:
        return joined((at(step, reading), wait, at(ix.add(step, 1), commit), rest, wait))

    pair, steps = ix.variable(k_tiles.name, last // 2, INNERMOST - 1), Body()
    for turn in (0, 1):
        step = ix.add(ix.mul(pair, 2), turn)
        steps += at(ix.minimum(ix.add(step, 2), last), fetches[turn]) + multiply(step, commits[1 - turn])
    start = at(0, fetches[0]) + at(1, fetches[1]) + at(0, commits[0])
    odd_step = multiply(ix.const(last - 1), commits[1]) if last % 2 else ()
    return joined((start, wait, (For(pair, ix.const(last // 2), steps),), odd_step, at(last, reading), rest))
