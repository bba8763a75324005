"""The sum of a vector as a two-pass reduction, and its prefix sum as reduce-then-scan.

total, prefix = Total(x), RunningSum(x)
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

import pumice as pu

from .common import VECTOR_BYTES, require_rank, widened

x, part, block, run, iteration, thread, lane = pu.vars("x part block run iteration thread lane")
# A block of a running sum is a workgroup's, and is made of runs that are each one thread's vector.
_RUN, _RUNS = 4, 2048
_BLOCK = _RUN * _RUNS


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
        (length,), padded = source.shape, pu.constant_exterior(source, 0)
        count = (length + _BLOCK - 1) // _BLOCK
        # The last block goes first, so that the second pass starts with what is still in the cache.
        self._k, self._totals = pu.RVar("k", _BLOCK), pu.Func("totals", (count,))
        self._totals[block] = pu.sum(widened(padded[(count - 1 - block) * _BLOCK + self._k]), self._k)
        self._later_block, self._carried = pu.RVar("later", pu.maximum(count - 1, 0), 1), pu.Func("carried", (count,))
        self._carried[block] = pu.select(block > 0, self._totals[count - pu.maximum(block, 1)], 0)
        self._carried[self._later_block] += self._carried[self._later_block - 1]

        def element(n: Any) -> pu.Expr:
            return widened(padded[block * _BLOCK + run * _RUN + n])

        self._later_run, self._runs = pu.RVar("later", _RUNS - 1, 1), pu.Func("runs", (count, _RUNS))
        self._runs[block, run] = reduce(add, map(element, range(_RUN)))
        self._runs[block, self._later_run] += self._runs[block, self._later_run - 1]
        whole, self.out = pu.Func("whole"), pu.Func("out", source.shape)
        whole[block, run, lane] = (
            self._carried[block]
            + pu.select(run > 0, self._runs[block, pu.maximum(run - 1, 0)], 0)
            + reduce(add, [pu.select(n <= lane, element(n), 0) for n in range(_RUN)])
        )
        self.out[x] = whole[x // _BLOCK, x % _BLOCK // _RUN, x % _RUN]

    def schedule(self, target: pu.Target) -> pu.Schedule:
        s, threads = pu.Schedule(), min(256, target.max_invocations)
        totals = s[self._totals].compute_root().update(0).split(self._k, iteration, lane, _RUN)
        totals.split(iteration, iteration, thread, threads).reorder(thread, iteration, lane)
        totals.gpu_blocks(block).gpu_threads(thread).unroll(iteration).vectorize(lane)

        carried = s[self._carried].compute_root().gpu_tile(block, block, thread, threads).update(0)
        carried.split(self._later_block, iteration, lane, 16).split(iteration, iteration, thread, threads)
        carried.gpu_threads(thread).unroll(lane)

        # With fewer threads, each would hold more runs than some GPUs have room for.
        threads = min(512, target.max_invocations)
        out = s[self.out].split(x, x, lane, _RUN).split(x, block, run, _RUNS).split(run, iteration, thread, threads)
        out.reorder(thread, iteration, lane).gpu_blocks(block).gpu_threads(thread).unroll(iteration).vectorize(lane)
        runs = s[self._runs].compute_at(self.out, block).store_in("shared")
        runs.split(run, iteration, thread, threads).reorder(thread, iteration).gpu_threads(thread).unroll(iteration)
        scanned = runs.update(0).split(self._later_run, iteration, lane, _RUNS // threads)
        scanned.split(iteration, iteration, thread, threads).gpu_threads(thread).unroll(lane)
        return s
