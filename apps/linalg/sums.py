"""The sum of a vector as a two-pass reduction, and its prefix sum as reduce-then-scan.

total, prefix = Total(x), RunningSum(x)
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import pumice as pu

from .common import VECTOR_BYTES, require_rank, widened

x, part, block, iteration, thread, lane = pu.vars("x part block iteration thread lane")
# A block of a running sum has three levels: a run of elements in each thread, threads in a group, and the groups.
_RUN, _GROUP, _GROUPS = 8, 16, 8


class Total:
    """The sum of a vector, in at least 32 bits. It uses no atomics, so it repeats bit for bit."""

    def __init__(self, source: pu.Source) -> None:
        require_rank(source, 1, 1)
        self.k = pu.RVar("k", source.shape[0])
        self.out = pu.Func("out", ())
        self.out[()] = pu.sum(widened(source[self.k]), self.k)
        self._lanes = VECTOR_BYTES // source.dtype.itemsize

    def schedule(self, target: pu.Target, turns: int = 16) -> pu.Schedule:
        """Each workgroup sums a stretch, in which a thread loads `turns` vectors. One workgroup then adds them up."""
        s, threads = pu.Schedule(), min(256, target.max_invocations)
        merge = s[self.out].update(0).split(self.k, part, self.k, turns * threads * self._lanes)
        stretch = s[merge.rfactor(part, block)].update(0)
        stretch.split(self.k, iteration, lane, self._lanes).split(iteration, iteration, thread, threads).reorder(
            thread, iteration, lane
        )
        stretch.gpu_blocks(block).gpu_threads(thread).unroll(iteration).vectorize(lane)
        merge.split(part, iteration, thread, threads).reorder(thread, iteration).gpu_threads(thread).unroll(
            iteration, 8
        )
        return s


class RunningSum:
    """Element i is the sum of elements 0 to i of a vector, in at least 32 bits.

    The vector is read twice and written once: first for the sums of its blocks, and then to add up within each.
    """

    def __init__(self, source: pu.Source) -> None:
        require_rank(source, 1, 1)
        (length,), size = source.shape, _RUN * _GROUP * _GROUPS
        padded, self.k = pu.constant_exterior(source, 0), pu.RVar("k", size)
        self.block_sums = pu.Func("block_sums", ((length + size - 1) // size,))
        self.block_sums[block] = pu.sum(widened(padded[block * size + self.k]), self.k)
        blocks_before = pu.select(block > 0, pu.scan(self.block_sums)[pu.maximum(block - 1, 0)], 0)

        def before(read: Callable[[Any], pu.Expr], position: pu.Expr, count: int) -> pu.Expr:
            """The sum of the first `position` of `count` values, written without a loop."""
            return reduce(add, [pu.select(n < position, read(n), 0) for n in range(count)])

        def element(n: Any) -> pu.Expr:
            return widened(padded[block * size + thread * _RUN + n])

        self.runs, self.groups, whole = pu.Func("runs"), pu.Func("groups"), pu.Func("whole")
        self.runs[block, thread] = reduce(add, map(element, range(_RUN)))
        self.groups[block, thread] = reduce(add, [self.runs[block, thread * _GROUP + n] for n in range(_GROUP)])
        group = thread // _GROUP
        whole[block, thread, lane] = (
            blocks_before
            + before(lambda n: self.groups[block, n], group, _GROUPS)
            + before(lambda n: self.runs[block, group * _GROUP + n], thread % _GROUP, _GROUP)
            + before(element, lane + 1, _RUN)
        )
        self.out = pu.Func("out", source.shape)
        self.out[x] = whole[x // size, x % size // _RUN, x % _RUN]

    def schedule(self, target: pu.Target) -> pu.Schedule:
        s, threads = pu.Schedule(), _GROUP * _GROUPS
        sums = (
            s[self.block_sums]
            .compute_root()
            .update(0)
            .split(self.k, iteration, lane, 4)
            .split(iteration, iteration, thread, threads)
        )
        sums.reorder(thread, iteration, lane).gpu_blocks(block).gpu_threads(thread).unroll(iteration).vectorize(lane)
        s[self.out].split(x, x, lane, _RUN).vectorize(lane).gpu_tile(x, block, thread, threads)
        for shared in (self.runs, self.groups):
            s[shared].compute_at(self.out, block).gpu_threads(thread)
        return s
