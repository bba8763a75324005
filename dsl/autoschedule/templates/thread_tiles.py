"""Chooses the points that one thread computes: enough to fill vectors and share reads, but leaving enough threads."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir.node import Node, Op, walk
from ...lower.analysis.fields import Axis, Field
from ..analysis.estimates import fixed_extent
from ..analysis.loop_nests import Work
from ..machine import LOAD, operations, own_operations
from .context import Context

Tile = dict[Axis, int]
_SMALL_AXIS = 4
_MOST_UNROLLED_STEPS = 32
_MOST_POINTS = 32
_MOST_LOADS = 512  # more would spill registers
_PIPELINE_CODE = 10_000  # unrolled operations, beyond which further rows cost more to compile than they save
_WORTH_SHARING = 0.85
_WORTH_COMPILING = 1 << 18  # on a processor, below this many steps a larger kernel costs more than it saves


def spread_axes(context: Context, work: Work) -> tuple[list[Axis], Axis | None]:
    """The pure axes in the order of memory. A very short last one, such as a pixel's channels, is given apart."""
    axes, sizes = context.layouts.pure_axes(work), context.sizes
    is_short = len(axes) > 1 and 2 <= (fixed_extent(axes[-1]) or 0) <= _SMALL_AXIS < sizes.extent(axes[-2])
    return (axes[:-1], axes[-1]) if is_short and is_tiled(context, work) else (axes, None)


def is_tiled(context: Context, work: Work) -> bool:
    is_worth = not context.target.is_cpu or context.sizes.count(work.axes) >= _WORTH_COMPILING
    return is_worth and (not work.stage.number or work.reduces)


def thread_tile(
    context: Context, work: Work, partner: Axis | None, largest: tuple[int, int]
) -> tuple[Tile, Axis | None]:
    """A thread's points along each axis, and the axis besides the last along which neighbours share reads.

    `largest` bounds the rows and the lanes, though the tuner may go beyond it.
    """
    (axes, pixel), sizes, machine = spread_axes(context, work), context.sizes, context.machine
    lead, role, (tallest, most_lanes) = axes[-1], "hosting " * bool(partner), largest
    if not is_tiled(context, work):
        return {}, None
    points, reuse = sizes.count(work.pure), Reuse(context, work)

    def affordable(tile: Tile, threads: float) -> bool:
        size = prod(tile.values())
        if size > _MOST_POINTS or points < size * threads:
            return False
        return reuse.loads(tile) <= _MOST_LOADS and reuse.code(tile) <= machine.most_unrolled

    tile: Tile = {pixel: sizes.extent(pixel)} if pixel else {}
    for axis in axes[:-1]:
        extent = fixed_extent(axis) or 1
        grown, needed = tile | {axis: extent}, 0.95 if extent <= _SMALL_AXIS else 0.7
        is_short = 1 < extent <= 2 * _SMALL_AXIS and axis is not partner
        if is_short and affordable(grown, machine.busy_threads) and reuse.each(grown) < needed * reuse.each(tile):
            tile = grown
    widest = context.widest_vector(work, lead)
    if pixel:  # enough pixels to make whole vectors
        widest = min(CHUNK_BYTES // gcd(CHUNK_BYTES, tile[pixel] * work.target.dtypes[0].itemsize), 4)
    widths = [n for n in dict.fromkeys((widest, 8, 4, 2, 1)) if widest % n == 0]
    # An element or two is too little for a thread to fetch, even if that leaves the device short of threads.
    fewest = machine.busy_threads * (1 if sizes.count(work.steps) > _MOST_UNROLLED_STEPS else 0.25)
    fitting = [n for n in widths if n <= most_lanes and affordable(tile | {lead: n}, fewest * (1 if n <= 4 else 2))]
    lanes = max(fitting, default=1)
    tile[lead] = context.choose(work, f"{role}lanes", lanes, [n for n in widths if n <= 4 * lanes])

    others = [axis for axis in axes[:-1] if axis not in tile and sizes.extent(axis) >= 4]
    crossed = context.layouts.along(read, work) if (read := context.main_read(work)) is not None else None
    heights = [n for n in (4, 2) if n <= tallest]
    if partner is None and crossed in others and crossed is not None:
        partner, heights = crossed, [min(context.widest_vector(work, crossed), 4)]
    elif partner is None:
        partner = min(others[::-1][:3], key=lambda axis: reuse.each(tile | {axis: 4}), default=None)
        if partner is None or reuse.each(tile | {partner: 4}) > _WORTH_SHARING * reuse.each(tile):
            return tile, None
    heights = [n for n in heights if affordable(tile | {partner: n}, machine.busy_threads)]
    is_needed = partner is crossed  # for whole vectors, rather than only to share reads
    budget = _PIPELINE_CODE / max(context.heavy_kernels, 1)
    height = next((n for n in heights if is_needed or reuse.code(tile | {partner: n}) <= budget), 1)
    tile[partner] = context.choose(work, f"{role}rows", height, [n for n in (2, 4, 1, 8) if n <= 4 * height])
    return tile, partner


class Reuse:
    """The work of a thread, as a function of its tile. What its points have in common is read and computed once."""

    def __init__(self, context: Context, work: Work) -> None:
        self._sizes, self._work = context.sizes, work
        self._reads: dict[Field, list[tuple[Node, ...]]] = {}
        for call in work.inner_reads:
            self._reads.setdefault(call.value[0], []).append(call.args)
        self._window = {axis: context.sizes.extent(axis) for axis in work.nested_steps + work.steps * is_window(work)}
        self._edge = operations(work.edge) + LOAD * len(work.edge_reads)
        self._loads = context.loads.setdefault(context.structure(work), {})
        self._uses: dict[frozenset[Axis], int] = {}  # operations, by the axes that they depend on
        for node in walk(work.expressions, lambda node: node.is_opaque):
            used = frozenset(axis for axis in work.axes if axis.var in node.free)
            self._uses[used] = self._uses.get(used, 0) + own_operations(node)

    def loads(self, tile: Mapping[Axis, int]) -> int:
        key = tuple(tile.get(axis, 1) for axis in self._work.axes)
        if key not in self._loads:
            whole = {**tile, **self._window}
            self._loads[key] = sum(self._sizes.footprint(each, self._work.axes, whole) for each in self._reads.values())
        return self._loads[key]

    def each(self, tile: Mapping[Axis, int]) -> float:
        """The reads for each point."""
        return (self.loads(tile) + 1e-9) / prod(tile.values())

    def code(self, tile: Mapping[Axis, int]) -> float:
        """Where neighbours share reads, they are taken to share some of the arithmetic on them too."""
        whole = {**tile, **self._window}
        count = sum(n * prod(whole.get(axis, 1) for axis in used) for used, n in self._uses.items())
        shared = min(self.each(tile) / self.each({}), 1)
        return float(self.loads(tile) + count * shared**0.5 + prod(tile.values()) * self._edge)


def is_window(work: Work) -> bool:
    """Whether its steps are few enough to unroll. Unrolling also settles any choices that the steps make."""
    count = prod(fixed_extent(axis) or _MOST_UNROLLED_STEPS + 1 for axis in work.steps)
    if not work.reduces or work.nested or count > _MOST_UNROLLED_STEPS:
        return False
    steps = {axis.var for axis in work.steps}
    selects = (node for node in walk(work.stage.values, lambda node: node.is_opaque) if node.op is Op.SELECT)
    return count * work.operations <= (6000 if any(node.args[0].free <= steps for node in selects) else 600)
