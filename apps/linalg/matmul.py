"""Matrix products."""

from __future__ import annotations

from math import prod

import pumice as pu

from .common import (
    VECTOR_BYTES,
    Epilogue,
    batch_vars,
    broadcast,
    estimate,
    finished,
    require_equal,
    require_rank,
    widened,
)
from .tiling import Tile, column_block, row_block

i, j = pu.vars("i j")
_LEAST_SPLIT_DEPTH = 256


class Matmul:
    """`a @ b` over the last two axes, accumulated in at least 32 bits. Leading axes broadcast.

    An operand may be a Func, such as a dequantisation, which is computed as it is read. `epilogue(total, *indices)`
    runs in the same kernel. Float results are narrowed to `dtype`, by default that of `a`.
    """

    def __init__(
        self, a: pu.Source, b: pu.Source, *, transpose_a: bool = False, transpose_b: bool = False,
        epilogue: Epilogue | None = None, dtype: pu.DType | None = None,
    ) -> None:  # fmt: skip
        require_rank(a, 2)
        require_rank(b, 2)
        rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
        other_depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
        require_equal(f"the summed axes of {a.name} and {b.name}", depth, other_depth)
        leading = _broadcast_shapes(a, b)
        self.batch, self.k = batch, k = batch_vars(len(leading)), pu.RVar("k", depth)

        left = broadcast(a, batch, k, i) if transpose_a else broadcast(a, batch, i, k)
        right = broadcast(b, batch, j, k) if transpose_b else broadcast(b, batch, k, j)
        self.total = pu.Func("total", (*leading, rows, columns))
        self.total[(*batch, i, j)] = pu.sum(widened(left) * widened(right), k)
        self.out = finished(self.total, (*batch, i, j), epilogue, dtype or a.dtype)

        self._operand = a.dtype if a.dtype is b.dtype else self.total.dtype
        self._transposed = transpose_a, transpose_b
        self._sizes = prod(map(estimate, leading)), estimate(rows), estimate(columns), estimate(depth)

    def schedule(self, target: pu.Target, tile: Tile | None = None, splits: int | None = None) -> pu.Schedule:
        """Tiles of the result, or with `splits` that many partial sums of each, added by a second kernel."""
        batch, rows, columns, depth = self._sizes
        s = pu.Schedule()
        s[self.out].epilogue_of(self.total)
        stage = s[self.total].update(0)
        if tile is None and splits is None and min(rows, columns) == 1:
            self._schedule_for_vector(stage, target)
            return s
        tile = tile or Tile.suiting(target, self._operand, rows, columns, batch)
        if splits is None:
            workgroups = max(batch * -(-rows // tile.rows) * -(-columns // tile.columns), 1)
            splits = min(target.compute_units // workgroups, depth // _LEAST_SPLIT_DEPTH)
        blocks: tuple[pu.Var, ...] = (*self.batch, row_block, column_block)
        if splits > 1:
            part, share = pu.vars("part share")
            stage.split(self.k, part, self.k, max(-(-depth // (splits * tile.depth)), 1) * tile.depth)
            stage, blocks = s[stage.rfactor(part, share)].update(0), (share, *blocks)
        tile.apply(stage, self._operand, i, j, self.k)
        stage.gpu_blocks(*blocks)
        return s

    def _schedule_for_vector(self, stage: pu.StageSchedule, target: pu.Target, lines: int = 4, turns: int = 4) -> None:
        """Each element of the matrix is used once, so all that matters is to read it in long runs."""
        block, line, slab, turn, thread, lane = pu.vars("block line slab turn thread lane")
        is_a_matrix = self._sizes[2] == 1
        along, single = (i, j) if is_a_matrix else (j, i)
        lanes, threads = VECTOR_BYTES // self._operand.itemsize, min(256, target.max_invocations)
        if self._transposed[0] != is_a_matrix if is_a_matrix else self._transposed[1]:  # the sum runs along memory
            stage.split(along, block, line, lines).split(self.k, slab, lane, lanes)
            stage.split(slab, slab, thread, threads // lines).split(slab, slab, turn, turns)
            stage.reorder(single, block, line, thread, slab, turn, lane)
            stage.gpu_threads(line, thread)
        else:
            stage.split(along, block, lane, lanes).split(block, block, line, 2 * lines)
            stage.split(self.k, slab, thread, threads // (2 * lines)).split(slab, slab, turn, turns)
            stage.reorder(single, block, thread, line, slab, turn, lane)
            stage.gpu_threads(thread, line)
        stage.gpu_blocks(*self.batch, single, block).unroll(turn).vectorize(lane)


def _broadcast_shapes(a: pu.Source, b: pu.Source) -> list[int | pu.Expr]:
    rank = max(a.ndim, b.ndim)
    shape: list[int | pu.Expr] = []
    for pair in zip(*[(*[1] * (rank - x.ndim), *x.shape[:-2]) for x in (a, b)]):
        extents = [n for n in pair if not isinstance(n, int) or n != 1] or [1]
        require_equal(f"the batch axes of {a.name} and {b.name}", extents[0], extents[-1])
        shape.append(extents[0])
    return shape
