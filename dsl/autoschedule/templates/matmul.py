"""Contractions as tiled matrix products: each kind of axis is fused into one loop, and the tile comes from a model."""

from __future__ import annotations

from ...ir.node import Node
from ...lower.analysis.fields import Axis, calls_in
from ...lower.nests.tile_shapes import before_widening, matrix_unit
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import Work
from ..machine import ceil_div, ceil_power
from ..tiling.candidates import Operands, Tile
from ..tiling.cost_model import Problem, ranked_tiles
from .context import Context
from .loops import Loop, Loops
from .pointwise import flat_threads
from .reductions import schedule_reduction

_TILES_TO_TUNE = 40


def schedule_product(context: Context, work: Work) -> None:
    product, sizes = work.contraction, context.sizes
    assert product is not None
    a, b = (before_widening(factor).dtype for factor in product.factors)
    unit = matrix_unit(a, b, context.target)
    unit = unit if unit is not None and unit.accumulator is work.stage.field.dtypes[0] else None
    depth = _ordered_depth(context, work)
    run = _padded_run(context, depth)
    inner = run or sizes.extent(depth[-1])
    left, right = (read is None or context.layouts.along(read, work) in depth for read in _main_reads(context, work))
    problem = Problem(
        *product.counts(sizes),
        sizes.count(depth[:-1]) * inner,
        inner,
        Operands((a.itemsize, b.itemsize), unit, (left, right)),
    )
    tiles = [] if context.target.is_cpu else ranked_tiles(problem, context.target, _TILES_TO_TUNE)
    if not tiles:
        return schedule_reduction(context, work)
    tile = context.choose(work, "tile", tiles[0], tiles)

    loops, order = context.loops(work), context.layouts.pure_axes(work)
    steps = loops.each(depth)
    if run:
        steps[-1] = loops.split(steps[-1], run, "tap")[1]
    step, parts = loops.fuse(steps, "depth"), list[Loop]()
    if tile.parts > 1:
        share = ceil_div(ceil_div(step.extent, tile.parts), tile.depth) * tile.depth
        piece, step = loops.split(step, share, "share", "piece")
        partial, part = loops.rfactor(piece)
        context.schedule[partial.source].compute_root()
        _merge(context, work, loops, partial, part, piece, order)
        loops, parts = partial, [part]
    batch, rows, columns = (
        loops.each(axis for axis in order if axis in axes) for axes in (product.batch, product.rows, product.columns)
    )
    if product.group is not None:
        axis, size = product.group
        side = rows if axis in product.rows else columns
        position = side.index(loops[axis])
        group, side[position] = loops.split(side[position], size, "member")
        batch.append(group)
    fused = loops.fuse(rows, "rows"), loops.fuse(columns, "columns"), step
    return _tensorize(loops, [*parts, *batch], *fused, tile, unit is not None)


def _padded_run(context: Context, depth: list[Axis]) -> int | None:
    """A short innermost axis, such as a filter's 7 taps, is rounded up so that no vector straddles two runs."""
    extent = fixed_extent(depth[-1])
    if extent is None or context.sizes.count(depth) == extent:
        return None
    padded = ceil_power(extent) if extent < 8 else ceil_div(extent, 8) * 8
    return padded if extent < padded <= 1.35 * extent else None


def _main_reads(context: Context, work: Work) -> list[Node | None]:
    assert work.contraction is not None
    return [context.main_read(work, calls_in((factor,))) for factor in work.contraction.factors]


def _ordered_depth(context: Context, work: Work) -> list[Axis]:
    """The reduction axes, in the order in which the operands lie in memory."""
    assert work.contraction is not None
    axes = list(work.contraction.depth)
    for read in sorted(
        filter(None, _main_reads(context, work)), key=lambda read: context.layouts.along(read, work) in axes
    ):
        axes = context.layouts.sorted_axes(read.value[0], read.args, work, axes)
    return axes


def _tensorize(
    loops: Loops, batch: list[Loop], rows: Loop, columns: Loop, depth: Loop, tile: Tile, on_units: bool
) -> None:
    down, row = loops.split(rows, tile.rows, "row")
    across, column = loops.split(columns, tile.columns, "column")
    steps, step = loops.split(depth, tile.depth, "step")
    # Workgroups that run together should share the larger operand, so that it is read from memory once.
    blocks = [down, across] if rows.extent >= columns.extent else [across, down]
    loops.arrange([*batch, *blocks], inner=[steps, row, column, step])
    loops.stage.tensorize(row.var, column.var, step.var, on_units, tile.subgroups)
    if tile.buffers > 1:
        loops.stage.pipeline(tile.buffers)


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
