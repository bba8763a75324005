"""Softmax and norms along the last axis. A workgroup keeps its row in registers, so memory is read once."""

from __future__ import annotations

import pumice as pu

from .common import VECTOR_BYTES, batch_vars, power_of_two_above, require_equal, require_rank, widened

x, turn, thread, lane = pu.vars("x turn thread lane")
_MOST_HELD = 64  # values in one thread's registers


class _RowKernel:
    """Reads `row`, takes `statistics` of it, perhaps through other `held` rows, and writes `out`."""

    def __init__(self, source: pu.Source, *vectors: pu.Source) -> None:
        require_rank(source, 1)
        for vector in vectors:
            require_rank(vector, 1, 1)
            require_equal(f"the lengths of {vector.name} and of a row", vector.shape[0], source.shape[-1])
        self.batch, self.length = batch_vars(source.ndim - 1), source.shape[-1]
        self.k = pu.RVar("k", self.length)
        self.row, self.out = pu.Func("row"), pu.Func("out", source.shape)
        self.row[self._at(x)] = widened(source[self._at(x)])
        self.held, self.statistics = [self.row], list[pu.Func]()
        self._lanes = VECTOR_BYTES // source.dtype.itemsize

    def _at(self, position: pu.Expr) -> tuple[pu.Expr, ...]:
        return (*self.batch, position)

    def _statistic(self, name: str, value: pu.Expr) -> pu.Expr:
        self.statistics.append(pu.Func(name))
        self.statistics[-1][self.batch] = value
        result: pu.Expr = self.statistics[-1][self.batch]
        return result

    def schedule(self, target: pu.Target, threads: int | None = None) -> pu.Schedule:
        """A workgroup for each row. One too long for registers, or of unbounded length, is read again from cache."""
        longest = self.length if isinstance(self.length, int) else self.length.node.hi
        threads = threads or min(max(power_of_two_above(longest // 16), 32), 256, target.max_invocations)
        turns = max(-(-longest // (threads * self._lanes)), 1)
        is_held = turns * self._lanes <= _MOST_HELD
        s, blocks = pu.Schedule(), self.batch or (pu.Var("block"),)
        if not self.batch:  # a lone row still needs a loop for its statistics to be computed in
            s[self.out].split(x, blocks[0], x, min(turns * threads * self._lanes, 1 << 24))

        def spread(stage: pu.StageSchedule, along: pu.Var | pu.RVar) -> pu.StageSchedule:
            stage.split(along, turn, lane, self._lanes).split(turn, turn, thread, threads).reorder(thread, turn, lane)
            return stage.gpu_threads(thread).vectorize(lane).unroll(turn, turns if is_held else 1)

        spread(s[self.out], x).gpu_blocks(*blocks)
        for statistic in self.statistics:
            spread(s[statistic].compute_at(self.out, blocks[-1]).store_in("register").update(0), self.k)
        for each in self.held if is_held else ():
            spread(s[each].compute_at(self.out, blocks[-1]).store_in("register"), x)
        return s


class Softmax(_RowKernel):
    def __init__(self, source: pu.Source) -> None:
        super().__init__(source)
        at, k, weights = self._at, self.k, pu.Func("weights")
        top = self._statistic("top", pu.max_over(self.row[at(k)], k))
        weights[at(x)] = pu.exp(self.row[at(x)] - top)
        mass = self._statistic("mass", pu.sum(weights[at(k)], k))
        self.out[at(x)] = pu.cast(source.dtype, weights[at(x)] * (1 / mass))
        self.held.append(weights)


class LayerNorm(_RowKernel):
    """The variance is taken about the mean, so a large mean costs no accuracy."""

    def __init__(self, source: pu.Source, weight: pu.Source, bias: pu.Source, epsilon: float = 1e-5) -> None:
        super().__init__(source, weight, bias)
        at, k, row = self._at, self.k, self.row
        mean = self._statistic("total", pu.sum(row[at(k)], k)) / self.length
        centred = row[at(k)] - mean
        variance = self._statistic("squares", pu.sum(centred * centred, k)) / self.length
        normal = (row[at(x)] - mean) * pu.rsqrt(variance + epsilon)
        self.out[at(x)] = pu.cast(source.dtype, normal * widened(weight[x]) + widened(bias[x]))


class RmsNorm(_RowKernel):
    def __init__(self, source: pu.Source, weight: pu.Source, epsilon: float = 1e-5) -> None:
        super().__init__(source, weight)
        at, k, row = self._at, self.k, self.row
        mean_square = self._statistic("squares", pu.sum(row[at(k)] * row[at(k)], k)) / self.length
        self.out[at(x)] = pu.cast(source.dtype, row[at(x)] * pu.rsqrt(mean_square + epsilon) * widened(weight[x]))
