"""Sums and running sums of a whole array."""

from __future__ import annotations

import pumice as pu

from .common import VECTOR_BYTES, widened

x, part, block, turn, thread, lane = pu.vars("x part block turn thread lane")


class Total:
    """The sum of a vector, in at least 32 bits. It uses no atomics, so it repeats bit for bit."""

    def __init__(self, source: pu.Source) -> None:
        self.k = pu.RVar("k", source.shape[0])
        self.out = pu.Func("out", ())
        self.out[()] = pu.sum(widened(source[self.k]), self.k)
        self._lanes = VECTOR_BYTES // source.dtype.itemsize

    def schedule(self, target: pu.Target, turns: int = 16) -> pu.Schedule:
        """Each workgroup sums a stretch, and then one sums their results."""
        s, threads = pu.Schedule(), min(256, target.max_invocations)
        merge = s[self.out].update(0).split(self.k, part, self.k, turns * threads * self._lanes)
        stretch = s[merge.rfactor(part, block)].update(0)
        stretch.split(self.k, turn, lane, self._lanes).split(turn, turn, thread, threads).reorder(thread, turn, lane)
        stretch.gpu_blocks(block).gpu_threads(thread).unroll(turn).vectorize(lane)
        merge.split(part, turn, thread, threads).reorder(thread, turn).gpu_threads(thread).unroll(turn, 8)
        return s


class RunningSum:
    """Element i is the sum of elements 0 to i of a vector, in at least 32 bits."""

    def __init__(self, source: pu.Source) -> None:
        wide = pu.Func("wide", source.shape)
        wide[x] = widened(source[x])
        self.out = pu.scan(wide)

    def schedule(self, target: pu.Target) -> pu.Schedule:
        return pu.Schedule()
