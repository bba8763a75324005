"""Softmax, layer norm and RMS norm along the last axis.

Each is one kernel with a workgroup for each row. The workgroup keeps its row in registers, so memory is read only once.

    norm = LayerNorm(x, weight, bias)
    compiled = pu.compile(norm.out, schedule=norm.schedule(device.target), device=device)
"""

from __future__ import annotations

import math

import pumice as pu

from .common import VECTOR_BYTES, batch_vars, recorded_name, require_equal, require_rank, widened

x, iteration, thread, lane = pu.vars("x iteration thread lane")


class _Normalization:
    """Reads `row`, reduces it to `statistics`, and writes `out`. The rows in `held` go in registers if they fit."""

    def __init__(self, source: pu.Source, *vectors: pu.Source) -> None:
        require_rank(source, 1)
        for vector in vectors:
            require_rank(vector, 1, 1)
            require_equal(f"The lengths of {vector.name} and of a row", vector.shape[0], source.shape[-1])
        self.batch, self.length = batch_vars(source.ndim - 1), source.shape[-1]
        self.k = pu.RVar("k", self.length)
        self.row, self.out = pu.Func("row"), pu.Func("out", source.shape)
        self.row[self._at(x)] = widened(source[self._at(x)])
        self.held, self.statistics = [self.row], list[pu.Func]()
        self._lanes = VECTOR_BYTES // source.dtype.itemsize

    def _at(self, position: pu.Expr) -> tuple[pu.Expr, ...]:
        return (*self.batch, position)

    def _statistic(self, name: str, value: pu.Expr) -> pu.Expr:
        self.statistics.append(pu.Func(recorded_name(name)))
        self.statistics[-1][self.batch] = value
        result: pu.Expr = self.statistics[-1][self.batch]
        return result

    def schedule(self, target: pu.Target, threads: int | None = None) -> pu.Schedule:
        """A row that is too long for registers, or whose length has no bound, is read again from the cache."""
        longest = self.length if isinstance(self.length, int) else self.length.node.hi
        # About 16 values for each thread, rounded up to a power of two of threads.
        threads = threads or min(1 << max(longest // 16 - 1, 31).bit_length(), 256, target.max_invocations)
        iterations = max(-(-longest // (threads * self._lanes)), 1)
        # A quarter of the registers may hold the row. That leaves room for a second row of results, and for the rest.
        fits_in_registers = iterations * self._lanes <= math.ceil(target.model.registers(target.subgroup_size) / 4)
        s, blocks = pu.Schedule(), self.batch or (pu.Var("block"),)
        if not self.batch:  # A single row still needs a loop for its statistics to be computed at.
            s[self.out].split(x, blocks[0], x, min(iterations * threads * self._lanes, 1 << 24))

        def spread(stage: pu.StageSchedule, along: pu.Var | pu.RVar) -> pu.StageSchedule:
            stage.split(along, iteration, lane, self._lanes).split(iteration, iteration, thread, threads).reorder(
                thread, iteration, lane
            )
            return stage.gpu_threads(thread).vectorize(lane).unroll(iteration, iterations if fits_in_registers else 1)

        spread(s[self.out], x).gpu_blocks(*blocks)
        for statistic in self.statistics:
            spread(s[statistic].compute_at(self.out, blocks[-1]).store_in("register").update(0), self.k)
        for each in self.held if fits_in_registers else ():
            spread(s[each].compute_at(self.out, blocks[-1]).store_in("register"), x)
        return s


class Softmax(_Normalization):
    def __init__(self, source: pu.Source) -> None:
        super().__init__(source)
        at, k, weights = self._at, self.k, pu.Func("weights")
        row_max = self._statistic("row_max", pu.max_over(self.row[at(k)], k))
        weights[at(x)] = pu.exp(self.row[at(x)] - row_max)
        row_sum = self._statistic("row_sum", pu.sum(weights[at(k)], k))
        self.out[at(x)] = pu.cast(source.dtype, weights[at(x)] * (1 / row_sum))
        self.held.append(weights)


class LayerNorm(_Normalization):
    """The variance is taken about the mean, so a large mean costs no accuracy."""

    def __init__(self, source: pu.Source, weight: pu.Source, bias: pu.Source, epsilon: float = 1e-5) -> None:
        super().__init__(source, weight, bias)
        at, k, row = self._at, self.k, self.row
        mean = self._statistic("total", pu.sum(row[at(k)], k)) / self.length
        centred = row[at(k)] - mean
        variance = self._statistic("squares", pu.sum(centred * centred, k)) / self.length
        normal = (row[at(x)] - mean) * pu.rsqrt(variance + epsilon)
        self.out[at(x)] = pu.cast(source.dtype, normal * widened(weight[x]) + widened(bias[x]))


class RmsNorm(_Normalization):
    def __init__(self, source: pu.Source, weight: pu.Source, epsilon: float = 1e-5) -> None:
        super().__init__(source, weight)
        at, k, row = self._at, self.k, self.row
        mean_square = self._statistic("squares", pu.sum(row[at(k)] * row[at(k)], k)) / self.length
        self.out[at(x)] = pu.cast(source.dtype, row[at(x)] * pu.rsqrt(mean_square + epsilon) * widened(weight[x]))
