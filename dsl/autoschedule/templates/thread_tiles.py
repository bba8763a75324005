"""Register tiling, or thread coarsening: chooses the block of neighbouring points that one thread computes.

A larger block fills vectors and lets its points share reads. For a 3 × 3 stencil:

    1 × 1 points     9 loads     9 for each point
    1 × 4 points    18 loads     4.5
    4 × 4 points    36 loads     2.25

But it also needs more registers and more code, and leaves fewer threads to fill the device.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir.node import Op, walk
from ...lower.analysis.algorithm import Axis
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import FusedNest
from ..choices import Decision
from ..machine import LOAD_COST, count_operations, node_instructions, node_operations
from .context import SchedulingContext

ThreadTile = dict[Axis, int]  # How many points a thread takes along each axis. An axis that is left out has one.

_MAX_CHANNELS = 4
_MAX_WINDOW = 32  # The most iterations of a reduction that is unrolled completely.
_MAX_POINTS = 32
_MAX_INSTRUCTIONS = 5000
# The unrolled operations in a whole pipeline, beyond which extra rows cost more to compile than they save.
_PIPELINE_CODE_BUDGET = 10_000
_WORTHWHILE_REUSE = 0.85  # Extra rows must cut the loads for each point to this fraction.


def split_off_channels(context: SchedulingContext, nest: FusedNest) -> tuple[list[Axis], Axis | None]:
    """The pure axes in the order of memory, and apart from them a very short last one, such as a pixel's channels.

    One thread takes all of such an axis, so that neighbouring threads take neighbouring pixels.
    """
    axes, extent = context.layouts.output_axes(nest), context.sizes.extent
    has_channels = len(axes) > 1 and 2 <= (fixed_extent(axes[-1]) or 0) <= _MAX_CHANNELS < extent(axes[-2])
    return (axes[:-1], axes[-1]) if has_channels and _is_worth_tiling(context, nest) else (axes, None)


def _is_worth_tiling(context: SchedulingContext, nest: FusedNest) -> bool:
    is_large = context.sizes.count(nest.axes) >= context.model.min_tiled_iterations
    # A subgroup waits for its longest loop, and points that are further apart differ more.
    return is_large and (not nest.stage.number or nest.is_reduction) and not nest.has_while_loop


def is_unrolled_window(nest: FusedNest) -> bool:
    """Whether it is a reduction short enough to unroll completely, such as a filter's window."""
    iterations = prod(fixed_extent(axis) or _MAX_WINDOW + 1 for axis in nest.reduction_axes)
    if not nest.is_reduction or nest.nested or iterations > _MAX_WINDOW:
        return False
    # Unrolling folds away each select on the reduction's own variables, so such a body may start out larger.
    variables = {axis.var for axis in nest.reduction_axes}
    nodes = walk(nest.stage.values, lambda node: node.is_opaque)
    will_shrink = any(node.op is Op.SELECT and node.args[0].free <= variables for node in nodes)
    return iterations * nest.operations <= (6000 if will_shrink else 600)


class ThreadCost:
    """The loads and the code of one thread, as a function of its tile. What its points have in common counts once."""

    def __init__(self, context: SchedulingContext, nest: FusedNest) -> None:
        self._nest = nest
        unrolled = nest.nested_axes + (nest.reduction_axes if is_unrolled_window(nest) else [])
        self._unrolled = {axis: context.sizes.extent(axis) for axis in unrolled}
        self._epilogue_size = count_operations(nest.init_and_epilogue) + LOAD_COST * len(nest.epilogue_reads)
        self._load_counts = context.load_counts.setdefault(context.tuning_key(nest), {})
        self._operations: dict[frozenset[Axis], int] = {}  # By the axes that they depend on.
        self._instructions: dict[frozenset[Axis], int] = {}
        for node in walk(nest.expressions, lambda node: node.is_opaque):
            axes = frozenset(axis for axis in nest.axes if axis.var in node.free)
            self._operations[axes] = self._operations.get(axes, 0) + node_operations(node)
            self._instructions[axes] = self._instructions.get(axes, 0) + node_instructions(node)

    def loads(self, tile: Mapping[Axis, int]) -> int:
        key = tuple(tile.get(axis, 1) for axis in self._nest.axes)
        if key not in self._load_counts:
            self._load_counts[key] = self._nest.accesses.loads({**tile, **self._unrolled})
        return self._load_counts[key]

    def loads_per_point(self, tile: Mapping[Axis, int]) -> float:
        return (self.loads(tile) + 1e-9) / prod(tile.values())  # It is never zero, so that ratios are defined.

    def code_size(self, tile: Mapping[Axis, int]) -> float:
        """The operations after unrolling."""
        return self.loads(tile) + self._unrolled_sum(self._operations, tile) + prod(tile.values()) * self._epilogue_size

    def instructions(self, tile: Mapping[Axis, int]) -> float:
        """The length of the code, with that of one more point for the copy that runs at the borders."""
        return self._unrolled_sum(self._instructions, tile) + self._unrolled_sum(self._instructions, {})

    def _unrolled_sum(self, counts: Mapping[frozenset[Axis], int], tile: Mapping[Axis, int]) -> float:
        """Points that share reads are taken to share some arithmetic on them too."""
        unrolled = {**tile, **self._unrolled}
        total = sum(n * prod(unrolled.get(axis, 1) for axis in axes) for axes, n in counts.items())
        return float(total * min(self.loads_per_point(tile) / self.loads_per_point({}), 1) ** 0.5)


def choose_thread_tile(
    context: SchedulingContext, nest: FusedNest, stencil_rows: Axis | None, max_rows: int, max_lanes: int
) -> tuple[ThreadTile, Axis | None]:
    """A thread's tile, and its row axis: the one besides the innermost along which neighbours share reads, if any.

    The tile is grown greedily: first by whole short axes, then by vector lanes, and then by rows. A kernel that stages
    stencils in shared memory has its row axis already, and gives it as `stencil_rows`. The tuner may exceed the maxima.
    """
    if not _is_worth_tiling(context, nest):
        return {}, stencil_rows
    return _ThreadTiler(context, nest, stencil_rows).choose(max_rows, max_lanes)


class _ThreadTiler:
    def __init__(self, context: SchedulingContext, nest: FusedNest, stencil_rows: Axis | None) -> None:
        self._context, self._nest, self._stencil_rows = context, nest, stencil_rows
        self._cost, self._busy_threads = ThreadCost(context, nest), context.machine.busy_threads
        self._axes, self._channels = split_off_channels(context, nest)
        self._tile: ThreadTile = {self._channels: context.sizes.extent(self._channels)} if self._channels else {}

    def choose(self, max_rows: int, max_lanes: int) -> tuple[ThreadTile, Axis | None]:
        self._add_short_axes()
        self._add_lanes(max_lanes)
        return self._tile, self._add_rows(max_rows)

    def _fits(self, axis: Axis, count: int, min_threads: float) -> bool:
        """Whether the tile can take `count` points along `axis`, and still leave the kernel `min_threads` threads."""
        tile = self._tile | {axis: count}
        points = prod(tile.values())
        if points > _MAX_POINTS or self._context.sizes.count(self._nest.pure_axes) < points * min_threads:
            return False
        model = self._context.model
        is_compact = self._cost.code_size(tile) <= model.max_unrolled_operations
        is_compact = is_compact and self._cost.instructions(tile) <= _MAX_INSTRUCTIONS
        return is_compact and self._cost.loads(tile) <= model.max_loads_per_thread

    def _add_short_axes(self) -> None:
        """Takes all of a short axis, such as an image's colour planes, if its points share reads."""
        loads_per_point = self._cost.loads_per_point
        for axis in self._axes[:-1]:
            extent = fixed_extent(axis) or 1
            is_short = 1 < extent <= 2 * _MAX_CHANNELS and axis is not self._stencil_rows
            if is_short and self._fits(axis, extent, self._busy_threads):
                needed = 0.95 if extent <= _MAX_CHANNELS else 0.7
                if loads_per_point(self._tile | {axis: extent}) < needed * loads_per_point(self._tile):
                    self._tile[axis] = extent

    def _add_lanes(self, max_lanes: int) -> None:
        context, nest, innermost = self._context, self._nest, self._axes[-1]
        widest = context.vector_width(nest, innermost)
        if self._channels:  # It takes this many pixels to make whole vectors.
            pixel_bytes = self._tile[self._channels] * nest.output.dtypes[0].itemsize
            widest = min(CHUNK_BYTES // gcd(CHUNK_BYTES, pixel_bytes), 4)
        widths = [n for n in dict.fromkeys((widest, 8, 4, 2, 1)) if widest % n == 0]
        # An element or two is too little for a thread to load, even if more leaves the device short of threads.
        has_long_loop = context.sizes.count(nest.reduction_axes) > _MAX_WINDOW
        min_threads = self._busy_threads * (1 if has_long_loop else 0.25)
        fitting = (n for n in widths if n <= max_lanes and self._fits(innermost, n, min_threads * (1 if n <= 4 else 2)))
        lanes = next(fitting, 1)
        decision = Decision.STENCIL_VECTOR_WIDTH if self._stencil_rows else Decision.VECTOR_WIDTH
        self._tile[innermost] = context.choose(nest, decision, lanes, [n for n in widths if n <= 4 * lanes])

    def _add_rows(self, max_rows: int) -> Axis | None:
        context, nest, tile, cost = self._context, self._nest, self._tile, self._cost
        free_axes = [axis for axis in self._axes[:-1] if axis not in tile and context.sizes.extent(axis) >= 4]
        streamed, row_axis = context.streamed_axis(nest), self._stencil_rows
        heights = [n for n in (4, 2) if n <= max_rows]
        if row_axis is None and streamed is not None and streamed in free_axes:
            # This is a transpose. A square tile lets a thread both load and store whole vectors.
            row_axis, heights = streamed, [min(context.vector_width(nest, streamed), 4)]
        elif row_axis is None:
            loads = {axis: cost.loads_per_point(tile | {axis: 4}) for axis in free_axes[::-1][:3]}
            row_axis = min(loads, key=loads.__getitem__, default=None)
            if row_axis is None or loads[row_axis] > _WORTHWHILE_REUSE * cost.loads_per_point(tile):
                return None
        heights = [n for n in heights if self._fits(row_axis, n, self._busy_threads)]
        if row_axis is not streamed:
            budget = _PIPELINE_CODE_BUDGET / max(context.heavy_kernels, 1)
            heights = [n for n in heights if cost.code_size(tile | {row_axis: n}) <= budget]
        rows = max(heights, default=1)
        decision = Decision.STENCIL_THREAD_ROWS if self._stencil_rows else Decision.THREAD_ROWS
        tile[row_axis] = context.choose(nest, decision, rows, [n for n in (2, 4, 1, 8) if n <= 4 * rows])
        return row_axis
