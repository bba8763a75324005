"""Matrix products (GEMM), with split-K for a small result of a long sum, and a GEMV form for a vector operand.

layer = Matmul(x, weights, transpose_b=True, epilogue=lambda total, i, j: total + bias[j])
"""

from __future__ import annotations

from math import prod

import pumice as pu
from pumice.tiling import MatmulTile, stage_aligned, stage_k_major, stream_right_operand

from .common import (
    VECTOR_BYTES,
    EpilogueFunction,
    apply_epilogue,
    batch_vars,
    broadcast,
    likely_extent,
    require_equal,
    require_rank,
    widened,
)

i, j, row_block, column_block = pu.vars("i j row_block column_block")
_LEAST_SPLIT_DEPTH = 256


class Matmul:
    """`a @ b` over the last two axes, accumulated in at least 32 bits. Leading axes broadcast.

    An operand may be a Func, such as a dequantisation, which is computed as it is read. `epilogue(total, *indices)`
    runs in the same kernel. Float results are narrowed to `dtype`, by default that of `a`.
    """

    def __init__(
        self, a: pu.Source, b: pu.Source, *, transpose_a: bool = False, transpose_b: bool = False,
        epilogue: EpilogueFunction | None = None, dtype: pu.DType | None = None,
    ) -> None:  # fmt: skip
        require_rank(a, 2)
        require_rank(b, 2)
        rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
        other_depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
        require_equal(f"The summed axes of {a.name} and {b.name}", depth, other_depth)
        leading = _broadcast_shapes(a, b)
        self.batch, self.k = batch, k = batch_vars(len(leading)), pu.RVar("k", depth)

        left = broadcast(a, batch, k, i) if transpose_a else broadcast(a, batch, i, k)
        right = broadcast(b, batch, j, k) if transpose_b else broadcast(b, batch, k, j)
        self.total = pu.Func("total", (*leading, rows, columns))
        self.total[(*batch, i, j)] = pu.sum(widened(left) * widened(right), k)
        self.out = apply_epilogue(self.total, (*batch, i, j), epilogue, dtype or a.dtype)

        self._operand = a.dtype if a.dtype is b.dtype else self.total.dtype
        self._operands, self._transposed = (a, b), (transpose_a, transpose_b)
        self._sizes = prod(map(likely_extent, leading)), *map(likely_extent, (rows, columns, depth))

    def schedule(self, target: pu.Target, tile: MatmulTile | None = None, splits: int | None = None) -> pu.Schedule:
        """A workgroup computes each tile. With `splits`, that many share its sum, and a second kernel adds theirs."""
        batch, rows, columns, depth = self._sizes
        s = pu.Schedule()
        s[self.out].epilogue_of(self.total)
        stage = s[self.total].update(0)
        if tile is None and splits is None and min(rows, columns) == 1:
            self._schedule_gemv(stage, target)
            return s
        copied = self._transpose_operands(s, target)
        if tile is None:
            tile = self._stream_right_operand(s, target)
            streamed = {self._operands[1]} if tile else set()
            self._align_operands(s, target, copied | streamed)
        tile = tile or MatmulTile.suiting(target, self._operand, rows, columns, batch)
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

    def _transpose_operands(self, s: pu.Schedule, target: pu.Target) -> set[pu.Source]:
        """A large product may copy an 8-bit operand whose summed axis isn't its last. Returns those that it does."""
        (a, b), (transpose_a, transpose_b) = self._operands, self._transposed
        is_k_major = {a: not transpose_a}
        is_k_major[b] = transpose_b or is_k_major.get(b, False)  # In `a @ a`, both factors would read the copy.
        multiplies, copied = prod(self._sizes), set()
        for operand in is_k_major:
            if not is_k_major[operand] and operand.dtype is self._operand:
                k_axis, elements = operand.ndim - 2, prod(map(likely_extent, operand.shape))
                if stage_k_major(s, target, self.total, operand, k_axis, elements=elements, multiplies=multiplies):
                    copied.add(operand)
        return copied

    def _align_operands(self, s: pu.Schedule, target: pu.Target, copied: set[pu.Source]) -> None:
        """A large product may copy an operand whose rows don't start on whole vectors, if it has no copy yet."""
        for operand in dict.fromkeys(self._operands):
            if operand not in copied and operand.dtype is self._operand:
                elements = prod(map(likely_extent, operand.shape))
                stage_aligned(s, target, self.total, operand, elements=elements, multiplies=prod(self._sizes))

    def _stream_right_operand(self, s: pu.Schedule, target: pu.Target) -> MatmulTile | None:
        """A large product of f16 may copy an array into the order of the matrix units' fragments."""
        a, b = self._operands
        if a is b or isinstance(b, pu.Func) or b.dtype is not self._operand:
            return None
        k_axis = b.ndim - (1 if self._transposed[1] else 2)
        return stream_right_operand(s, target, self.total, b, k_axis, sizes=self._sizes)

    def _schedule_gemv(self, stage: pu.StageSchedule, target: pu.Target, rows: int = 4, unroll: int = 4) -> None:
        """Each element of the matrix is used once, so all that matters is that neighbouring threads read neighbours."""
        block, row, step, unrolled, thread, lane = pu.vars("block row step unrolled thread lane")
        is_left_the_matrix = self._sizes[2] == 1
        result, single = (i, j) if is_left_the_matrix else (j, i)
        is_k_major = not self._transposed[0] if is_left_the_matrix else self._transposed[1]
        lanes, threads = VECTOR_BYTES // self._operand.itemsize, min(256, target.max_invocations)
        if is_k_major:  # A row reduction: each thread's lanes run along the sum.
            stage.split(result, block, row, rows).split(self.k, step, lane, lanes)
            stage.split(step, step, thread, threads // rows).split(step, step, unrolled, unroll)
            stage.reorder(single, block, row, thread, step, unrolled, lane)
            stage.gpu_threads(row, thread)
        else:  # A column reduction: each thread's lanes are neighbouring results.
            stage.split(result, block, lane, lanes).split(block, block, row, 2 * rows)
            stage.split(self.k, step, thread, threads // (2 * rows)).split(step, step, unrolled, unroll)
            stage.reorder(single, block, thread, row, step, unrolled, lane)
            stage.gpu_threads(thread, row)
        stage.gpu_blocks(*self.batch, single, block).unroll(unrolled).vectorize(lane)


def _broadcast_shapes(a: pu.Source, b: pu.Source) -> list[int | pu.Expr]:
    rank = max(a.ndim, b.ndim)
    shape: list[int | pu.Expr] = []
    for pair in zip(*[(1,) * (rank - x.ndim) + x.shape[:-2] for x in (a, b)]):
        extents = [n for n in pair if not isinstance(n, int) or n != 1] or [1]
        require_equal(f"The batch axes of {a.name} and {b.name}", extents[0], extents[-1])
        shape.append(extents[0])
    return shape
