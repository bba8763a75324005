"""The convolution template: a product on matrix units whose tile is a box of pixels, so that it can reuse its halo.

    total.update(0).split(y, y, side, 16).split(x, x, side_, 16).split(k, k, step, 16)
         .fuse(side, side_, row).fuse(dy, dx, depth).fuse(depth, step, depth)
         .gpu_blocks(n, y, x, c).tensorize(row, column, depth, subgroups=(4, 2))

A convolution that is too small to fill the device with such boxes is left to the matmul template, whose tiles can be
any run of pixels and can split K.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from math import prod

from ....ir import index as ix
from ....ir.node import Node, Op, walk
from ....lower.analysis.algorithm import Axis
from ....tiling.convolution import ConvolutionProblem, ConvolutionTile, Slide, ranked_tiles
from ...analysis.accesses import Access, largest
from ...analysis.contractions import Contraction
from ...analysis.estimates import fixed_extent
from ...analysis.loop_nests import FusedNest
from ...choices import Decision
from ..context import SchedulingContext
from .matmul import describe_operands
from .streaming import match_streamed

_TILES_TO_TUNE = 12
_MIN_OVERLAP = 2.5  # How many windows each pixel of the image must lie in.
_MIN_RESULTS_PER_UNIT = 5000
_LARGEST_STEP = 8
_MANY_OUTPUTS, _LARGE_TILE = 128, 192 * 64
# With so few outputs, all subgroups would stream the same weights, and do better to share them in shared memory.
_FEW_OUTPUTS = 32
_MANY_RESULTS_PER_UNIT = 48_000


@dataclass(frozen=True)
class _Axes:
    pixels: list[Axis]
    taps: list[Axis | None]  # The reduction axis that slides along each of `pixels`, if there is one.
    slides: tuple[Slide, ...]
    inputs: Axis
    outputs: Axis
    weights: Access | None


@dataclass(frozen=True)
class ConvolutionKernel:
    axes: _Axes
    tile: ConvolutionTile


def match_convolution(context: SchedulingContext, nest: FusedNest) -> ConvolutionKernel | None:
    product, sizes = nest.contraction, context.sizes
    assert product is not None
    if not context.model.has_cheap_barriers or not all(map(fixed_extent, nest.axes)) or sizes.count(product.batch) > 1:
        return None
    if sizes.count(nest.pure_axes) < _MIN_RESULTS_PER_UNIT * context.machine.compute_units:
        return None
    operands = describe_operands(context, nest, product, (True, True))
    if operands.unit is None or operands.is_integer:
        return None
    found = _find_axes(context, nest, product, image_side=0) or _find_axes(context, nest, product, image_side=1)
    if found is None:
        return None
    outputs = product.group[1] if product.group else sizes.extent(found.outputs)
    streamed = match_streamed(context, nest) if outputs > _FEW_OUTPUTS else None
    if streamed and not (streamed.column is found.outputs and streamed.suits(context, nest, found.inputs)):
        streamed = None
    operands = streamed.operands(operands) if streamed else operands
    problem = ConvolutionProblem(found.slides, product.counts(sizes)[0], sizes.extent(found.inputs), outputs, operands)
    tiles = ranked_tiles(problem, context.target, _TILES_TO_TUNE)
    if not tiles:
        return None
    # A K-tile has only a few channels of each tap, so whole cache lines of weights can be read only along the outputs.
    lays_out = found.weights is not None and not product.group and context.layouts.is_free_constant(found.weights.func)
    pays = _beats_implicit_gemm(context, nest, problem, tiles[0], lays_out)
    decision = Decision.STREAMED_CONVOLUTION_TILE if streamed else Decision.CONVOLUTION_TILE
    if (tile := context.choose(nest, decision, tiles[0] if pays else None, [*tiles, None])) is None:
        return None
    if streamed:
        streamed.lay_out(context, nest, [found.inputs, *filter(None, found.taps)], found.inputs)
    elif found.weights is not None and lays_out:
        context.layouts.make_contiguous(found.weights, found.outputs)
    return ConvolutionKernel(found, tile)


def _beats_implicit_gemm(
    context: SchedulingContext, nest: FusedNest, problem: ConvolutionProblem, tile: ConvolutionTile, lays_out: bool
) -> bool:
    """With many outputs, an implicit GEMM shares each staged pixel well enough, and fills the device better."""
    if problem.operands.is_streamed:
        is_large = context.sizes.count(nest.pure_axes) >= _MANY_RESULTS_PER_UNIT * context.machine.compute_units
        return problem.outputs < _MANY_OUTPUTS or (problem.outputs == _MANY_OUTPUTS and is_large)
    # A tuning record that names a tile of the matmul template was measured with that template.
    if context.is_tuned(nest, Decision.MATMUL_TILE):
        return False
    return problem.outputs < _MANY_OUTPUTS or (lays_out and tile.rows * tile.columns >= _LARGE_TILE)


def _find_axes(context: SchedulingContext, nest: FusedNest, product: Contraction, image_side: int) -> _Axes | None:
    """The convolution's axes, if this factor is an image with its channels innermost, under overlapping windows."""
    extent, factor = context.sizes.extent, product.factors[image_side]
    *sides, depth = ([a for a in axes if extent(a) > 1] for axes in (product.rows, product.columns, product.depth))
    image, weights = (largest(nest.accesses.reads_in(each)) for each in (factor, product.factors[1 - image_side]))
    inputs, outputs = image and context.layouts.contiguous_axis(image), sides[1 - image_side]
    if image is None or inputs is None or inputs not in depth or len(outputs) != 1:
        return None
    pixels = [axis for axis in context.layouts.output_axes(nest) if axis in sides[image_side]]
    windows = [_window_along(image, axis, depth, extent(axis)) for axis in pixels]
    taps, slides = [tap for tap, _ in windows], tuple(slide for _, slide in windows)
    if Counter([*filter(None, taps), inputs]) != Counter(depth):
        return None
    if prod(slide.taps / slide.stride for slide in slides) < _MIN_OVERLAP:
        return None
    if not all(_uses_only_sum(factor, pixel, *window) for pixel, window in zip(pixels, windows)):
        return None
    return _Axes(pixels, taps, slides, inputs, outputs[0], weights)


def _window_along(image: Access, pixel: Axis, depth: list[Axis], extent: int) -> tuple[Axis | None, Slide]:
    for index in image.indices:
        sliding = [axis for axis in depth if {pixel.var, axis.var} <= index.free]
        if len(sliding) == 1:
            steps = [ix.coefficient_of(index, axis.var) or 0 for axis in (pixel, *sliding)]
            if all(0 < step <= _LARGEST_STEP for step in steps):
                return sliding[0], Slide(extent, image.sizes.extent(sliding[0]), *steps)
    return None, Slide(extent)


def _uses_only_sum(factor: Node, pixel: Axis, tap: Axis | None, slide: Slide) -> bool:
    """Whether the pixel and the tap appear only in sums, in the ratio of the stride to the dilation."""
    if tap is None:
        return True
    users = [node for node in walk((factor,)) if pixel.var in node.args or tap.var in node.args]
    weights = [ix.split_terms(node)[0] for node in users if node.op is Op.SUM]
    in_ratio = all(each.get(pixel.var, 0) * slide.dilation == each.get(tap.var, 0) * slide.stride for each in weights)
    return len(weights) == len(users) and in_ratio


def schedule_convolution(context: SchedulingContext, nest: FusedNest, kernel: ConvolutionKernel) -> None:
    loops, axes, tile = context.loops(nest), kernel.axes, kernel.tile
    group = nest.contraction and nest.contraction.group
    boxes, sides = map(list, zip(*[loops.split(loops[axis], n, "side") for axis, n in zip(axes.pixels, tile.box)]))
    sides.append(sides.pop(tile.last))
    outputs = loops[axes.outputs]
    if group:
        # Neighbouring workgroups take neighbouring groups, which share their cache lines.
        groups, outputs = loops.split(outputs, group[1], "member")
        boxes.append(groups)
    column_block, column = loops.split(outputs, tile.columns, "column")
    chunk, step = loops.split(loops[axes.inputs], tile.channels, "step")
    outer_taps, inner_taps = (
        loops.over(filter(None, each)) for each in (axes.taps[: tile.outer_taps], axes.taps[tile.outer_taps :])
    )
    row, depth = loops.fuse(sides, "row"), loops.fuse([*inner_taps, step], "depth")
    loops.bind([*boxes, column_block], serial=[chunk, *outer_taps, row, column, depth])
    loops.stage.tensorize(row.var, column.var, depth.var, True, tile.subgroups)
