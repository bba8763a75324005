"""The covariance of the columns of a tall f16 table."""

from __future__ import annotations

import pumice as pu
from pumice.tiling import MatmulTile

from ...imaging.common import funcs_of

i, j, n, row_block, column_block = pu.vars("i j n row_block column_block")
_TILE = MatmulTile(128, 128, 32)


def algorithm(rows: int, columns: int) -> pu.Pipeline:
    table, k = pu.Input("table", pu.f16, (rows, columns)), pu.RVar("k", rows)
    total, centred, products = pu.Func("total"), pu.Func("centred"), pu.Func("products")
    total[j] = pu.sum(table[k, j], k)
    centred[n, j] = pu.cast(pu.f16, table[n, j] - total[j] * (1 / rows))
    products[i, j] = pu.sum(pu.cast(pu.f32, centred[k, i]) * pu.cast(pu.f32, centred[k, j]), k)
    covariance = pu.Func("covariance", shape=(columns, columns))
    covariance[i, j] = products[i, j] * (1 / (rows - 1))
    return pu.Pipeline("covariance", [table], covariance)


def schedule(
    pipeline: pu.Pipeline,
    target: pu.Target,
    *,
    tile: MatmulTile = _TILE,
    share: int = 2048,
    stored: bool = False,
) -> pu.Schedule:
    """Both sums are split over the rows to fill the device. Centring is the product's prologue, unless `stored`."""
    s, f = pu.Schedule(), funcs_of(pipeline)
    k, block, part, thread, column, lane, turn = pu.vars("k block part thread column lane turn")
    merge = s[f["total"]].compute_root().update(0).split(k, block, k, 256)
    strip = (
        s[merge.rfactor(block, part)].update(0).split(j, j, lane, 8).split(j, j, column, 32).split(k, turn, thread, 4)
    )
    strip.reorder(part, j, thread, column, turn, lane).gpu_blocks(part, j).gpu_threads(thread, column)
    strip.unroll(turn, 8).vectorize(lane)
    merge.split(j, j, column, 4).split(block, turn, thread, 32).reorder(j, thread, column, turn)
    merge.gpu_blocks(j).gpu_threads(thread, column).unroll(turn, 8)
    if stored:
        centring = s[f["centred"]].compute_root().split(j, j, lane, 8).fuse(n, j, n).gpu_tile(n, block, thread, 128)
        centring.vectorize(lane)

    s[f["covariance"]].epilogue_of(f["products"])
    merge = s[f["products"]].update(0).split(k, block, k, share)
    product = s[merge.rfactor(block, part)].update(0)
    tile.fitted(target, pu.f16).apply(product, pu.f16, i, j, k)
    product.gpu_blocks(part, row_block, column_block)
    merge.fuse(i, j, j).gpu_tile(j, j, thread, 128).reorder(j, thread, block).unroll(block, 8)
    return s
