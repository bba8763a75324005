"""Contractions as tiled matrix products: each kind of axis is fused into one loop, and the tile comes from a model."""

from __future__ import annotations

from ..lower.analysis.fields import Axis, calls_in
from ..lower.nests.tile_shapes import before_widening, matrix_unit
from .context import Context
from .loops import Loop, Loops
from .machine import ceil_div
from .maps import flat_threads
from .reductions import schedule_reduction
from .tiles import Problem, Tile, ranked_tiles
from .work import Work

_TILES_TO_TUNE = 24


def schedule_product(context: Context, work: Work) -> None:
    product, sizes = work.contraction, context.sizes
    assert product is not None
    a, b = (before_widening(factor).dtype for factor in product.factors)
    depth = _ordered_depth(context, work)
    counts = map(sizes.count, (product.batch, product.rows, product.columns, depth))
    unit, total = matrix_unit(a, b, context.target), work.stage.field.dtypes[0]
    unit = unit if unit is not None and unit.accumulator is total else None
    problem = Problem(*counts, sizes.extent(depth[-1]), (a.itemsize, b.itemsize), total.itemsize, unit)
    tiles = [] if context.target.is_cpu else ranked_tiles(problem, context.target)
    if not tiles:
        return schedule_reduction(context, work)
    tile = context.choose(work, "tile", tiles[0], tiles[:_TILES_TO_TUNE])

    loops, order = context.loops(work), context.layouts.pure_axes(work)
    batch, rows, columns = (
        loops.each(axis for axis in order if axis in axes) for axes in (product.batch, product.rows, product.columns)
    )
    step = loops.fuse(loops.each(depth), "depth")
    if tile.parts > 1:
        share = ceil_div(ceil_div(step.extent, tile.parts), tile.depth) * tile.depth
        piece, step = loops.split(step, share, "share", "piece")
        partial, part = loops.rfactor(piece)
        context.schedule[partial.source].compute_root()
        _merge(context, work, loops, partial, part, piece, order)
        loops, batch = partial, [part, *batch]
    return _tensorize(loops, batch, loops.fuse(rows, "rows"), loops.fuse(columns, "columns"), step, tile)


def _ordered_depth(context: Context, work: Work) -> list[Axis]:
    """The reduction axes, in the order in which the operands lie in memory."""
    assert work.contraction is not None
    axes = list(work.contraction.depth)
    reads = [context.main_read(work, calls_in((factor,))) for factor in work.contraction.factors]
    for read in sorted(filter(None, reads), key=lambda read: context.layouts.along(read, work) in axes):
        axes = context.layouts.sorted_axes(read.value[0], read.args, work, axes)
    return axes


def _tensorize(loops: Loops, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop, tile: Tile) -> None:
    down, row = loops.split(rows, tile.rows, "row")
    across, column = loops.split(columns, tile.columns, "column")
    steps, step = loops.split(depth, tile.depth, "step")
    # Workgroups that run together should share the larger operand, so that it is read from memory once.
    blocks = [down, across] if rows.extent >= columns.extent else [across, down]
    loops.arrange([*batch, *blocks], inner=[steps, row, column, step])
    loops.stage.tensorize(row.var, column.var, step.var, tile.subgroups is not None, tile.subgroups)


def _merge(
    context: Context, work: Work, loops: Loops, partial: Loops, part: Loop, piece: Loop, order: list[Axis]
) -> None:
    """Adds up the parts, which are laid out as the result is."""
    names = [axis.name for axis in order]
    written = [axis.name for axis in work.pure]
    if names != written:
        context.schedule[partial.source].reorder_storage(part.var, *[loops[axis].var for axis in order])
    pure = loops.each(order)
    outer, lane = loops.split(pure[-1], min(context.widest_vector(work, order[-1]), 4), "lane")
    serial, unrolled = ([], [piece]) if piece.is_fixed and piece.extent <= 16 else loops.peel(piece, 8, "burst")
    loops.arrange(*flat_threads(loops, [*pure[:-1], outer], context.machine.threads), serial, unrolled, [lane])
