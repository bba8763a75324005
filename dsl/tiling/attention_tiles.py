"""Chooses the form of an attention kernel, and how many queries and subgroups its workgroups have.

The form REGISTERS is the fastest, so it is taken wherever it fits. A written schedule gives its block of queries, and
`choose_attention_tile` shrinks that to fit. The autoscheduler knows the number of queries, and picks among
`candidate_tiles`.
"""

from __future__ import annotations

from collections.abc import Sequence

from pumice.runtime.dtypes import f16
from pumice.runtime.target import Target

from .attention import AttentionForm, AttentionShape, AttentionTile, attention_resources
from .resources import THREAD_PATCH

_MAX_ACCUMULATORS = 192  # In one thread, for all of a step's products.
_SUBGROUP_REGISTERS = 32 * 160  # The most that a subgroup spends on its queries, scores and accumulators.
# The tiles from the largest down, each with the rows that a compute unit must have for it to be the best.
_MATRIX_UNIT_TILES = {
    AttentionTile(4, 128): 1024,
    AttentionTile(4, 64): 32,
    AttentionTile(3, 48): 256,
    AttentionTile(2, 32): 0,
    AttentionTile(1, 16): 0,
}
_SCALAR_TILES = {AttentionTile(4, 64): 256, AttentionTile(4, 32): 0, AttentionTile(4, 16): 0}
_SLICED_TILES = [
    AttentionTile(subgroups, rows)
    for rows, counts in ((64, (4, 8)), (32, (4, 8)), (16, (4,)), (8, (2,)), (THREAD_PATCH[0], (1,)))
    for subgroups in counts
]


def candidate_tiles(
    products: Sequence[AttentionShape], target: Target, may_share: bool
) -> tuple[AttentionForm, dict[AttentionTile, int]]:
    """The form, and its tiles from the largest down, each with the rows that it wants on each compute unit."""
    on_units = all(product.uses_matrix_units(target) for product in products)
    legal, fitting = dict[AttentionTile, int](), dict[AttentionTile, int]()
    for tile, rows in (_MATRIX_UNIT_TILES if on_units else _SCALAR_TILES).items():
        needs = attention_resources(tile, products, target)
        if needs.is_legal(target) and needs.accumulators <= _MAX_ACCUMULATORS:
            legal[tile] = rows
            if needs.fits(target):
                fitting[tile] = rows
    if all(product.can_be_unrolled(target) for product in products) and (fitting or not legal):
        return AttentionForm.REGISTERS, fitting
    if may_share and (tiles := _sliced_tiles(products, target, AttentionForm.SHARED)):
        return AttentionForm.SHARED, {tile: 4 * tile.rows if tile.rows > 16 else 0 for tile in tiles}
    return AttentionForm.REGISTERS, dict(list(legal.items())[-1:])  # Even a kernel that spills beats one for each step.


def choose_attention_tile(
    products: Sequence[AttentionShape], target: Target, wanted: AttentionTile, buffers: int = 1
) -> tuple[AttentionTile, AttentionForm]:
    """The first form that fits the target, with as many of the `wanted` rows as a workgroup has room for.

    The tile's rows divide the wanted ones, which lets causal attention end its loop early for a whole workgroup.
    """
    if tile := _tile_in_registers(products, target, wanted, buffers):
        return tile, AttentionForm.REGISTERS
    for form in (AttentionForm.SHARED, AttentionForm.STREAMED):
        if tiles := [tile for tile in _sliced_tiles(products, target, form) if wanted.rows % tile.rows == 0]:
            return tiles[0], form
    return AttentionTile(1, min(wanted.rows, THREAD_PATCH[0])), AttentionForm.STREAMED


def _tile_in_registers(
    products: Sequence[AttentionShape], target: Target, wanted: AttentionTile, buffers: int
) -> AttentionTile | None:
    if not all(product.can_be_unrolled(target) for product in products):
        return None
    dtype, rows = products[0].left, wanted.rows
    unit_rows = max([shape.rows for shape in target.matrix_shapes if shape.operand is dtype], default=0)
    min_rows = max(unit_rows, THREAD_PATCH[0])
    while True:
        tile = AttentionTile(min(wanted.subgroups, max(rows // min_rows, 1)), rows)
        needs = attention_resources(tile, products, target, buffers)
        held = (needs.accumulators + needs.operand_registers) * needs.threads
        # Except for f16 on matrix units, the queries and probabilities pass through shared memory. They are allowed
        # about half of what the keys and values leave.
        shared_bytes = buffers * sum(product.matrix_bytes for product in products)
        if not (unit_rows and dtype is f16):
            shared_bytes += 2 * (rows + 8) * sum(product.depth + 8 for product in products) * dtype.itemsize
        has_registers = held <= wanted.subgroups * _SUBGROUP_REGISTERS and needs.registers <= needs.available_registers
        if has_registers and shared_bytes <= target.max_shared_bytes:
            return tile
        if rows <= min_rows:
            return tile if needs.fits(target) else None
        rows //= 2


def _sliced_tiles(products: Sequence[AttentionShape], target: Target, form: AttentionForm) -> list[AttentionTile]:
    """The tiles for the form SHARED or STREAMED that fit, from the largest down.

    If all would spill, this gives the legal one that would spill least, since that still beats storing the scores.
    """
    needs = {tile: attention_resources(tile, products, target, form=form) for tile in _SLICED_TILES}
    legal = [tile for tile in _SLICED_TILES if needs[tile].is_legal(target)]
    fitting = [tile for tile in legal if needs[tile].fits(target)]
    return fitting or sorted(legal, key=lambda tile: needs[tile].registers)[:1]
