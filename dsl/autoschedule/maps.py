"""The form in which each thread computes a few neighbouring points on its own, with any steps in a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from ..ir.node import Node
from ..lower.analysis.fields import Axis, Field
from .context import Context
from .loops import Loop, Loops, total
from .machine import LOAD, ceil_div, ceil_power, floor_power, operations
from .sampling import fixed_extent
from .work import Work

_SMALL_AXIS = 4
_MOST_UNROLLED_STEPS = 32
_MOST_POINTS = 48  # of one thread
_WORTH_SHARING = 0.85


def schedule_map(context: Context, work: Work) -> None:
    loops, axes = context.loops(work), context.layouts.pure_axes(work)
    if not axes:
        return
    tile, partner = thread_tile(context, work, axes)
    outer, inner = cut_tiles(loops, axes, tile)
    steps, unrolled_steps = _steps(context, work, loops, prod(tile.values()))
    machine, across = context.machine, outer.get(axes[-1])
    if partner in outer and across is not None and across.extent >= 32 and machine.threads >= 64:
        is_transposed = any(context.layouts.along(call, work) is partner for call in work.inner_reads)
        shapes = [(h, w) for h, w in ((4, 32), (8, 32), (8, 16), (2, 64), (16, 8)) if h * w <= machine.most_threads]
        height, width = context.choose(work, "workgroup", (16, 8) if is_transposed else (4, 32), shapes)
        down, thread_y = loops.split(outer.pop(partner), min(height, machine.most_threads // width), "thread_y")
        across, thread_x = loops.split(outer.pop(axes[-1]), width, "thread_x")
        blocks, threads = [*outer.values(), down, across], [thread_y, thread_x]
    else:
        size = machine.threads
        while size > 32 and total(outer.values()) < size * context.target.compute_units:
            size //= 2
        size = context.choose(work, "threads", size, [n for n in (64, 128, 256) if n <= machine.most_threads])
        blocks, threads = flat_threads(loops, list(outer.values()), size)
    vector = [inner.pop(axes[-1])] if axes[-1] in inner else []
    loops.arrange(blocks, threads, steps, [*unrolled_steps, *inner.values()], vector)


def cut_tiles(
    loops: Loops, axes: Sequence[Axis], tile: Mapping[Axis, int]
) -> tuple[dict[Axis, Loop], dict[Axis, Loop]]:
    """The loops over tiles, and those inside one."""
    outer: dict[Axis, Loop] = {}
    inner: dict[Axis, Loop] = {}
    for axis in axes:
        name = "lane" if axis is axes[-1] else f"{axis.name}_inner"
        if axis is axes[-1] and not outer and tile.get(axis, 1) > 1:
            outer[axis], inner[axis] = loops.split(loops[axis], tile[axis], name)
            continue
        for found, parts in zip((outer, inner), loops.peel(loops[axis], tile.get(axis, 1), name)):
            found.update((axis, part) for part in parts)
    return outer, inner


def flat_threads(loops: Loops, outer: Sequence[Loop], size: int) -> tuple[list[Loop], list[Loop]]:
    """Numbers the points of these loops, and gives each workgroup `size` of them."""
    point = loops.fuse(outer, "point")
    block, thread = loops.split(
        point, min(size, ceil_power(point.extent)) if point.is_fixed else size, "thread", "block"
    )
    return [block], [thread]


def thread_tile(context: Context, work: Work, axes: Sequence[Axis]) -> tuple[dict[Axis, int], Axis | None]:
    """A thread's points along each axis, and the axis besides the last along which neighbours share reads."""
    sizes, machine, lead = context.sizes, context.machine, axes[-1]
    if work.stage.number and not work.reduces:
        return {}, None
    points, cost = sizes.count(axes), _Cost(context, work)
    is_product = work.contraction is not None
    if context.target.is_cpu and not (is_product and sizes.count(work.axes) >= 1 << 22):
        return {}, None

    def affordable(tile: Mapping[Axis, int], threads: float) -> bool:
        size = prod(tile.values())
        return size <= _MOST_POINTS and points >= size * threads and cost.code(tile) <= machine.most_unrolled

    tile: dict[Axis, int] = {}
    for axis in axes[:-1]:
        extent = fixed_extent(axis) or 1
        grown, needed = tile | {axis: extent}, 0.95 if extent <= _SMALL_AXIS else 0.7
        is_short = 1 < extent <= 2 * _SMALL_AXIS
        if is_short and affordable(grown, machine.busy_threads) and cost.each(grown) < needed * cost.each(tile):
            tile = grown
    widest = 4 if context.target.is_cpu else context.widest_vector(work, lead)
    if (fixed_extent(lead) or 0) in range(2, _SMALL_AXIS + 1):
        widest = sizes.extent(lead)
    widths = [n for n in dict.fromkeys((widest, 8, 4, 2, 1)) if n <= widest and widest % n == 0]
    # An element or two is too little for a thread to fetch, even if that leaves the device short of threads.
    fitting = [n for n in widths if affordable(tile | {lead: n}, machine.busy_threads / (4 if n <= 4 else 2))]
    lanes = context.choose(
        work, "lanes", max(fitting, default=1), [n for n in widths if n <= 4 * max(fitting, default=1)]
    )
    tile[lead] = lanes

    others = [axis for axis in axes[:-1] if axis not in tile and sizes.extent(axis) >= 4]
    crossed = context.layouts.along(read, work) if (read := context.main_read(work)) is not None else None
    if crossed in others and crossed is not None:
        partner, heights = crossed, [min(context.widest_vector(work, crossed), 4)]
    else:
        partner = min(others[::-1][:3], key=lambda axis: cost.each(tile | {axis: 4}), default=None)
        if partner is None or cost.each(tile | {partner: 4}) > _WORTH_SHARING * cost.each(tile):
            return tile, None
        heights = [4, 2]
    height = next((n for n in heights if affordable(tile | {partner: n}, 2 * machine.busy_threads)), 1)
    tile[partner] = context.choose(work, "rows", height, [n for n in (1, 2, 4, 8) if n <= 4 * height])
    return tile, partner


class _Cost:
    """The work of a thread, as a function of its tile. What its points have in common is read and computed once."""

    def __init__(self, context: Context, work: Work) -> None:
        self._sizes, self._work = context.sizes, work
        self._reads: dict[Field, list[tuple[Node, ...]]] = {}
        for call in work.inner_reads:
            self._reads.setdefault(call.value[0], []).append(call.args)
        window = work.steps if is_window(work) else []
        self._window = {axis: context.sizes.extent(axis) for axis in window}
        self._edge = operations(work.edge) + LOAD * len(work.edge_reads)
        self._loads: dict[tuple[tuple[Axis, int], ...], int] = {}

    def loads(self, tile: Mapping[Axis, int]) -> int:
        key = tuple(item for item in tile.items() if item[1] > 1)
        if key not in self._loads:
            whole = dict(key) | self._window
            self._loads[key] = sum(self._sizes.footprint(each, self._work.axes, whole) for each in self._reads.values())
        return self._loads[key]

    def each(self, tile: Mapping[Axis, int]) -> float:
        """The reads for each point."""
        return (self.loads(tile) + 1e-9) / prod(tile.values())

    def code(self, tile: Mapping[Axis, int]) -> float:
        size, steps = prod(tile.values()), prod(self._window.values())
        shared = self.each(tile) / self.each({})
        return self.loads(tile) + size * (self._work.operations * steps * shared**0.5 + self._edge)


def is_window(work: Work) -> bool:
    """Whether its steps are few enough to unroll."""
    extents = [fixed_extent(axis) for axis in work.steps]
    count = prod(extent or _MOST_UNROLLED_STEPS + 1 for extent in extents)
    return work.reduces and count <= _MOST_UNROLLED_STEPS and count * work.operations <= 600


def _steps(context: Context, work: Work, loops: Loops, points: int) -> tuple[list[Loop], list[Loop]]:
    """The reduction loops in their own order, and those of them to unroll."""
    steps = loops.each(work.steps)
    if not work.reduces or context.target.is_cpu:
        return steps, []
    if is_window(work):
        return steps, steps
    last = steps[-1]
    room = min(context.machine.most_unrolled // (4 * points * (work.operations + LOAD * len(work.inner_reads) + 1)), 8)
    factor = last.extent if last.is_fixed and last.extent <= room else floor_power(min(room, ceil_div(last.extent, 2)))
    outer, inner = loops.peel(last, factor, "step")
    return [*steps[:-1], *outer, *inner], inner
