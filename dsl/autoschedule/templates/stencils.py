"""Fuses stencils: a workgroup puts what its tile needs of a producer in shared memory, halo and all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import index as ix
from ...ir.bounds import Bounds, Interval, union, upper_bound
from ...ir.node import Node
from ...lower.analysis.fields import Axis, Field
from ..analysis.graph import is_accumulation
from ..analysis.loop_nests import Work
from ..machine import LOAD, ceil_div
from .context import Context
from .loops import Loop, Loops
from .pointwise import MapShape, bind_map, map_shape, serial_steps
from .reductions import row_axis
from .thread_tiles import Reuse, is_window, spread_axes

Ranges = dict[Node, Interval]
_WIDE_ENOUGH = 64
_MOST_REDUNDANCY = 5
_LARGEST_WINDOW = 200  # operations


@dataclass
class StencilGroup:
    """`boxes` are the extents that a workgroup computes of each guest. Those `in_steps` are redone at each step."""

    shape: MapShape
    boxes: dict[Work, list[int]] = field(default_factory=dict)
    in_steps: bool = False


def find_stencil_group(
    context: Context, host: Work, makers: Mapping[Field, Work], readers: Mapping[Field, Sequence[Work]]
) -> StencilGroup | None:
    """The producers that cost less to recompute around each tile than to send through memory."""
    sizes, (axes, _) = context.sizes, spread_axes(context, host)
    large = [axis for axis in axes if sizes.extent(axis) > 4]
    is_map = not host.stage.number or (host.reduces and not host.contraction and not row_axis(context, host))
    if context.target.is_cpu or not is_map or host.target.fold or len(large) < 2 or large[-1] is not axes[-1]:
        return None
    if sizes.extent(axes[-1]) < _WIDE_ENOUGH or sizes.count(host.pure) < context.machine.busy_threads:
        return None
    joining = [call.value[0] for call in host.reads if _may_join(context, makers.get(call.value[0]))]
    if not joining:
        return None
    shape = map_shape(context, host, large[-2], _largest_tile(joining))
    for in_steps in (False, True) if host.steps and not is_window(host) and not host.nested else (False,):
        group = _grown(context, host, StencilGroup(shape, {}, in_steps), makers, readers)
        if group.boxes:
            return group
    context.forget(host, "hosting")
    return None


def _largest_tile(guests: Sequence[Field]) -> tuple[int, int]:
    """Fewer rows of wide values leave room for other workgroups. More lanes than one vector would conflict in banks."""
    point = max(sum(dtype.itemsize for dtype in each.dtypes) for each in guests)
    element = max(dtype.itemsize for each in guests for dtype in each.dtypes)
    return 4 if point <= 4 else 2 if point <= 8 else 1, CHUNK_BYTES // element


def _may_join(context: Context, guest: Work | None) -> bool:
    if guest is None or guest.host is not None or context.graph.is_given_out(guest.target) or guest.target.fold:
        return False
    is_short = (
        guest.reduces
        and context.sizes.count(guest.steps) * guest.operations <= _LARGEST_WINDOW
        and not guest.contraction
    )
    is_plain = guest.indices == guest.stage.indices and bool(guest.indices)
    return is_plain and (not guest.stage.number or (is_short and is_accumulation(guest.stage.field)))


def _grown(
    context: Context, host: Work, group: StencilGroup, makers: Mapping[Field, Work],
    readers: Mapping[Field, Sequence[Work]],
) -> StencilGroup:  # fmt: skip
    tile = group.shape.workgroup_tile
    corners = {axis: ix.variable(axis.name, axis.span.extent, 1) for axis in host.axes}
    own = {axis.var: Interval.sized(ix.add(axis.span.lo, corners[axis]), tile.get(axis, 1)) for axis in host.axes}
    whole_steps = host.nested_steps + host.steps * (not group.in_steps)
    ranges = {host: own | {axis.var: axis.span for axis in whole_steps}}
    count = prod(ceil_div(context.sizes.extent(axis), tile.get(axis, 1)) for axis in host.pure)
    count *= context.sizes.count(host.steps) if group.in_steps else 1
    room = whole = context.target.max_shared_bytes * 3 // 4
    pending = [host]
    while pending:
        for producer in dict.fromkeys(call.value[0] for call in pending.pop().reads):
            guest = makers.get(producer)
            if guest is None or not _may_join(context, guest) or not all(each in ranges for each in readers[producer]):
                continue
            if group.in_steps and any(call.value[0] is producer for call in host.edge_reads):
                continue
            box = _box(producer, {each: ranges[each] for each in readers[producer]})
            extents = [max(upper_bound(span.extent), 1) for span in box or ()]
            size = prod(extents[:-1]) * (sum(extents[-1:]) + 16) * sum(dtype.itemsize for dtype in producer.dtypes)
            if box and size <= room and _pays(context, guest, count * prod(extents), 1 - (room - size) / whole):
                guest.host, group.boxes[guest], room = host, extents, room - size
                ranges[guest] = {var: Interval.sized(span.lo, n) for var, span, n in zip(guest.indices, box, extents)}
                ranges[guest] |= {axis.var: axis.span for axis in guest.steps}
                pending += ranges
    return group


def _box(producer: Field, readers: Mapping[Work, Ranges]) -> list[Interval] | None:
    """None unless every index is a plain sum, whose bounds lowering is sure to find as tight."""
    spans: list[list[Interval]] = [[] for _ in producer.region]
    for reader, ranges in readers.items():
        bounds = Bounds(ranges)
        for found, indices in zip(spans, zip(*[call.args for call in reader.reads if call.value[0] is producer])):
            if not all(atom in ranges for index in indices for atom in ix.split_terms(index)[0]):
                return None
            found += map(bounds, dict.fromkeys(indices))
    return list(map(union, spans))


def _pays(context: Context, guest: Work, computed: int, crowding: float) -> bool:
    """`crowding` is the share of shared memory in use. Beyond a third, too few workgroups fit to hide any waiting."""
    machine, points = context.machine, context.sizes.points(guest.target)
    steps = context.sizes.count(guest.steps)
    each = guest.operations * steps + LOAD * (len(guest.reads) * steps) ** 0.5
    # Arithmetic and traffic overlap, so a kernel that is busy anyway pays for little of its traffic.
    traffic = 2 * machine.byte * context.sizes.bytes(guest.target)
    saved = machine.dispatch + max(traffic - each * points / 2, traffic / 4)
    added = (computed - points) * each + 4 * points + points * each * max(crowding - 1 / 3, 0)
    if computed > _MOST_REDUNDANCY * points:
        return False
    options = (True, False) if added < 4 * saved else ()
    return context.graph.choices.choose(guest.target.name, "shared", added < saved, options)


def schedule_stencils(context: Context, host: Work, group: StencilGroup) -> None:
    loops = context.loops(host)
    block, steps = bind_map(context, host, loops, group.shape, keep_steps=group.in_steps)
    site = steps[-1] if group.in_steps else block
    for guest, extents in group.boxes.items():
        own = context.loops(guest)
        own.current[: len(extents)] = [Loop(loop.name, extent, False) for loop, extent in zip(own.current, extents)]
        context.schedule[guest.target.source].compute_at(loops.stage, site.var).store_in("shared")
        _spread(context, host, guest, own, prod(group.shape.workgroup))


def _spread(context: Context, host: Work, guest: Work, loops: Loops, threads: int) -> None:
    axes, reuse = guest.pure, Reuse(context, guest)
    lanes = min(context.widest_vector(guest, axes[-1]), 4)
    tile: dict[Axis, int] = {axes[-1]: lanes}
    if len(axes) > 1 and reuse.each(tile | {axes[-2]: 4}) < 0.7 * reuse.each(tile):

        def work_of_a_thread(shape: tuple[int, int]) -> float:
            sides = dict(zip(axes[-2:], shape))
            rounds = ceil_div(prod(ceil_div(loops[axis].extent, sides.get(axis, 1)) for axis in axes), threads)
            return rounds * (reuse.code(sides) + LOAD * reuse.loads(sides))

        shapes = [(rows, n) for rows in (1, 2, 4, 8, 16) for n in {1, lanes} if rows * n <= 16]
        shapes.sort(key=lambda shape: (work_of_a_thread(shape), shape))
        rows, lanes = context.choose(host, f"tile of {guest.structure}", shapes[0], shapes[:5])
        tile = {axes[-2]: rows, axes[-1]: lanes}
    inner = [loops.split(loops[axis], n, f"{axis.name}_inner")[1] for axis, n in tile.items() if n > 1]
    vector = [inner.pop()] if lanes > 1 else []
    steps, unrolled = serial_steps(context, guest, loops, prod(tile.values()))
    loops.arrange([], loops.each(axes), steps, [*unrolled, *inner], vector)
