"""The tile of a matrix product that one workgroup computes.

In CUTLASS's terms, `MatmulTile(128, 256, 32, subgroups=(2, 4))` is a threadblock tile of M × N × K = 128 × 256 × 32,
with warp tiles of 64 × 64. Each step of the main loop multiplies one K-tile of each operand from shared memory, while
the next K-tiles are loaded into registers.
"""

from __future__ import annotations

from typing import NamedTuple

from pumice.runtime.dtypes import DType, bf16, f16, i8, u8
from pumice.runtime.target import Target

from ..frontend.directives import StageSchedule
from ..frontend.variables import RVar, Var
from .cost_model import ranked_configs
from .integers import ceil_div, ceil_power
from .resources import MatmulOperands, MatmulProblem, tile_resources

_TYPICAL_DEPTH = 1024
_LARGE_SIDE = 4096
_MATRIX_TYPES = (f16, bf16, i8, u8)


class MatmulTile(NamedTuple):
    """`rows` × `columns` of the result, summed `depth` steps at a time through one or two `buffers` of shared memory.

    `subgroups` is how many subgroups share the rows, the columns and perhaps the depth. None leaves that to lowering.
    """

    rows: int
    columns: int
    depth: int
    subgroups: tuple[int, ...] | None = None
    buffers: int = 1

    @staticmethod
    def suiting(target: Target, dtype: DType, rows: int, columns: int, batch: int = 1) -> MatmulTile:
        """The largest tile that fits the target's registers, and leaves a workgroup for each of its compute units."""
        large = _large_tile(target, dtype, rows, columns, batch)
        return large._or_cheapest(target, dtype, batch, max(rows, 1), max(columns, 1))

    def fitted(self, target: Target, dtype: DType) -> MatmulTile:
        """This tile if it suits the target, and otherwise the best that does for a large product."""
        return self._or_cheapest(target, dtype, 1, _LARGE_SIDE, _LARGE_SIDE)

    def _or_cheapest(self, target: Target, dtype: DType, batch: int, rows: int, columns: int) -> MatmulTile:
        if not target.model.has_cheap_barriers:
            return _SMALL_TILE
        operands = MatmulOperands.of(target, dtype, dtype)
        is_unrollable = operands.unit is not None or self.depth <= target.model.max_unrolled_depth
        if is_unrollable and tile_resources(self, operands, target).fits(target):
            return self
        problem = MatmulProblem(batch, rows, columns, _TYPICAL_DEPTH, _TYPICAL_DEPTH, operands)
        best = ranked_configs(problem, target, 1, may_split=False)
        return MatmulTile(*best[0][:5]) if best else _SMALL_TILE

    def apply(self, stage: StageSchedule, dtype: DType, i: Var, j: Var, k: RVar | Var) -> None:
        """Tensorizes a sum of products of `dtype`. The caller binds the outer loops, `row_block` and `column_block`."""
        # The loop over K-tiles keeps its released name, since a user's schedule may place a Func at it.
        outer, inner = [*map(Var, ("row_block", "column_block", "slab"))], [*map(Var, ("row", "column", "depth"))]
        stage.tile((i, j, k), outer, inner, (self.rows, self.columns, self.depth))
        stage.tensorize(inner[0], inner[1], inner[2], dtype in _MATRIX_TYPES, self.subgroups).pipeline(self.buffers)


_SMALL_TILE = MatmulTile(16, 32, 16)


def _large_tile(target: Target, dtype: DType, rows: int, columns: int, batch: int) -> MatmulTile:
    """The rule of thumb for a GPU with many registers. Where its tile doesn't fit, the cost model picks another."""
    on_matrix_units = any(shape.operand is dtype for shape in target.matrix_shapes)
    high = min(max(ceil_power(rows), 16), 256 if on_matrix_units and columns <= 128 else 128)
    wide = min(max(ceil_power(columns), 16), 256 if on_matrix_units else 128)
    while high * wide > 32 * 32 and batch * ceil_div(rows, high) * ceil_div(columns, wide) < target.compute_units:
        high, wide = (high // 2, wide) if high > wide else (high, wide // 2)
    if on_matrix_units:
        return MatmulTile(high, wide, (64 if high * wide > 64 * 64 else 256) // dtype.itemsize)
    if high == wide == 128 and dtype.bits <= 32:
        return MatmulTile(high, wide, 8, (2, 2), 2)
    return MatmulTile(high, wide, 16)
