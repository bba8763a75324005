"""The form in which each thread computes a few neighbouring points on its own, with any steps in a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ...lower.analysis.fields import Axis
from ..analysis.loop_nests import Work
from ..fusion.nested_reductions import place_nested, steps_host_nested
from ..machine import LOAD, ceil_div, ceil_power, floor_power
from .context import Context
from .loops import Loop, Loops
from .thread_tiles import is_window, spread_axes, thread_tile

_WORKGROUPS = ((4, 32), (8, 32), (8, 16), (2, 64), (16, 16), (16, 8))


@dataclass(frozen=True)
class MapShape:
    """`tile` is a thread's points. A workgroup is a run of threads, or with a `partner` a rectangle of them."""

    axes: list[Axis]
    tile: dict[Axis, int]
    partner: Axis | None
    workgroup: tuple[int, ...]

    @property
    def workgroup_tile(self) -> dict[Axis, int]:
        assert self.partner is not None
        sides = zip((self.partner, self.axes[-1]), self.workgroup)
        return self.tile | {axis: threads * self.tile.get(axis, 1) for axis, threads in sides}


def schedule_map(context: Context, work: Work) -> None:
    if work.pure:
        bind_map(context, work, context.loops(work), map_shape(context, work))


def map_shape(context: Context, work: Work, hosting: Axis | None = None, largest: tuple[int, int] = (4, 8)) -> MapShape:
    """With `hosting`, a shape for a kernel whose workgroups share producers along that axis and the last."""
    (axes, _), machine, extent = spread_axes(context, work), context.machine, context.sizes.extent
    tile, partner = thread_tile(context, work, hosting, largest)
    across = ceil_div(extent(axes[-1]), tile.get(axes[-1], 1))
    if partner is not None and (hosting or (across >= 24 and extent(partner) >= 4 * tile[partner])):
        read = context.main_read(work)
        is_transposed = read is not None and context.layouts.along(read, work) is partner
        best = (8, 16) if hosting else (16, 8) if is_transposed else (4, 32)
        width = min(best[1], machine.most_threads)
        best = min(best[0], machine.most_threads // width), width
        shapes = [shape for shape in _WORKGROUPS if prod(shape) <= machine.most_threads]
        return MapShape(
            axes, tile, partner, context.choose(work, "hosting " * bool(hosting) + "workgroup", best, shapes)
        )
    is_wide = len(axes) > 1 and across >= 64 and extent(axes[-2]) >= 16 and machine.most_threads >= 128
    if is_wide and axes[-2] not in tile and context.choose(work, "rectangular", False, (True,)):
        return MapShape(axes, tile, axes[-2], (4, 32))  # it saves a division, but would waste threads on narrow rows
    size, threads = machine.threads, prod(ceil_div(extent(axis), tile.get(axis, 1)) for axis in axes)
    while size > 32 and threads < size * context.target.compute_units:
        size //= 2
    size = context.choose(work, "threads", size, [n for n in (64, 128, 256) if n <= machine.most_threads])
    return MapShape(axes, tile, None, (size,))


def bind_map(
    context: Context, work: Work, loops: Loops, shape: MapShape, keep_steps: bool = False
) -> tuple[Loop, list[Loop]]:
    """Returns the innermost block loop, and the reduction loops, which with `keep_steps` stay as they are."""
    lead = shape.axes[-1]
    outer, inner = _cut_tiles(loops, shape.axes, shape.tile, (lead, shape.partner))
    steps, unrolled = loops.each(work.steps), list[Loop]()
    if not keep_steps and not steps_host_nested(work):
        steps, unrolled = serial_steps(context, work, loops, prod(shape.tile.values()))
    if shape.partner is None:
        blocks, threads = flat_threads(loops, list(outer.values()), shape.workgroup[0])
    else:
        down, thread_y = loops.split(outer.pop(shape.partner), shape.workgroup[0], "thread_y")
        across, thread_x = loops.split(outer.pop(lead), shape.workgroup[1], "thread_x")
        blocks, threads = [*outer.values(), down, across], [thread_y, thread_x]
    run = [inner.pop(lead)] if lead in inner else []
    run += loops.each(axis for axis in shape.tile if axis not in shape.axes)
    loops.arrange(blocks, threads, steps, [*unrolled, *inner.values()], [loops.fuse(run, "run")] if run else [])
    place_nested(context.schedule, work, loops.stage, threads[-1].var, steps[-1].var if steps else None)
    return blocks[-1], steps


def _cut_tiles(
    loops: Loops, axes: Sequence[Axis], tile: Mapping[Axis, int], spread: Sequence[Axis | None]
) -> tuple[dict[Axis, Loop], dict[Axis, Loop]]:
    """The loops over tiles, and those inside one. Each axis of `spread` has one of the first kind, however short."""
    outer: dict[Axis, Loop] = {}
    inner: dict[Axis, Loop] = {}
    for axis in axes:
        name, size = "lane" if axis is axes[-1] else f"{axis.name}_inner", tile.get(axis, 1)
        if axis in spread and size > 1:
            outer[axis], inner[axis] = loops.split(loops[axis], size, name)
        else:
            for found, parts in zip((outer, inner), loops.peel(loops[axis], size, name)):
                found.update((axis, part) for part in parts)
    return outer, inner


def flat_threads(loops: Loops, outer: Sequence[Loop], size: int) -> tuple[list[Loop], list[Loop]]:
    """Numbers the points of these loops, and gives each workgroup `size` of them."""
    point = loops.fuse(outer, "point")
    size = min(size, ceil_power(point.extent)) if point.is_fixed else size
    block, thread = loops.split(point, size, "thread", "block")
    return [block], [thread]


def serial_steps(context: Context, work: Work, loops: Loops, points: int) -> tuple[list[Loop], list[Loop]]:
    """The reduction loops in their own order, and those of them to unroll, so that several reads are under way."""
    steps = loops.each(work.steps)
    if not steps or context.target.is_cpu:
        return steps, []
    if is_window(work):
        return steps, steps
    last, each = steps[-1], points * (work.operations + LOAD * len(work.inner_reads) + 1)
    room = min(context.machine.most_unrolled // (4 * each), 8)
    factor = last.extent if last.is_fixed and last.extent <= room else floor_power(min(room, ceil_div(last.extent, 2)))
    outer, inner = loops.peel(last, factor, "step")
    return [*steps[:-1], *outer, *inner], inner
