"""tensorize: a tile of a matrix product, whose operands are fetched from memory while earlier ones are multiplied."""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Barrier, Body, For, If, Store, map_expressions
from .access import Memory, Point
from .barriers import joined
from .instance import Instance, Level
from .prefetch import fetch_for, split_fill
from .products import MatrixProduct, ScalarProduct
from .stages import loop_around, tile_levels
from .storage import Distributed
from .tile_layout import INNERMOST
from .tile_operands import PlacedTile, Supply, sorted_factors
from .window import through_window

_SMALL_WINDOW_BYTES = 10 << 10


def tile_body(instance: Instance, memory: Memory, on_device: Callable[[Node], Node], room: int, target: Target) -> Body:
    """`room` is the shared memory that the rest of the kernel leaves."""
    nest, shape, member = instance.nest, instance.tile, instance.team.member
    assert shape is not None
    tile = PlacedTile(instance, memory, on_device, target.can_alias_shared)
    _, steps, (row, column, _) = tile_levels(instance)
    a, b = sorted_factors(instance)
    stays_in_registers = isinstance(memory.storage(nest.target), Distributed)
    # Adding an initial value at the end would keep it in registers of its own until then.
    resumes = stays_in_registers and nest.initial != (build.const(nest.stage.field.dtypes[0], 0),)
    has_whole_sums = shape.layout.depths == 1  # otherwise only the window adds up their shares
    finishes_on_registers = has_whole_sums and tile.reads_registers(*nest.initial or (), *nest.final or ())
    ends_in_registers = stays_in_registers or finishes_on_registers
    transposed = None if ends_in_registers or tile.reads_registers(a, b) else shape.transposed()
    if transposed and _stores_along(tile, row) > _stores_along(tile, column):  # then the stores coalesce
        shape, row, column, a, b = transposed, column, row, b, a

    pipeline = instance.placement.said.get("pipeline")
    buffers = pipeline.args[0] if pipeline and steps.repeats else 1
    supplies = Supply(tile, shape, a, row, True, buffers), Supply(tile, shape, b, column, False, buffers)
    field = nest.stage.field
    product = (MatrixProduct if shape.unit else ScalarProduct)(shape, member, field.name, field.dtypes[0])

    def begin(at_row: Node, at_column: Node, slot: Node) -> Body:
        (initial,) = nest.initial or field.calls(nest.stage.indices)
        return (Store(product.totals, slot, (tile.point({row: at_row, column: at_column}).lower(initial),)),)

    def finish(at_row: Node, at_column: Node, total: Node, guard: Node) -> Body:
        return tile.point({row: at_row, column: at_column}).finish((total,), guard, from_identity=not resumes)

    def finish_own(at_row: Node, at_column: Node, slot: Node) -> Body:
        is_first = ix.TRUE if stays_in_registers else ix.less(member, product.shape.layout.threads)
        return finish(at_row, at_column, build.load(product.totals, slot), is_first)

    start = shape.each_held(member, begin) + product.resume() if resumes else product.clear()
    uses_shared = any(each.is_staged for each in supplies)
    if isinstance(product, MatrixProduct) and not ends_in_registers:
        # A window larger than the operands would only crowd other workgroups out of the compute unit.
        staged = sum(each.operand.buffer.nbytes.value for each in supplies if each.is_staged)
        room = min(room - staged * (not tile.can_overlap), max(staged, _SMALL_WINDOW_BYTES))
        vector = CHUNK_BYTES // min(4, *[dtype.itemsize for dtype in nest.target.dtypes])
        end = through_window(product, instance.team, room, "result" if tile.can_overlap else None, vector, finish)
        end, uses_shared = (Barrier(),) * tile.can_overlap + end, True
    else:
        end = product.publish() + shape.each_held(member, finish_own)
    is_last = instance.placement.site is None and not any(level.repeats for level in instance.path[:-4])
    again = (Barrier(),) * (uses_shared and not is_last)
    return joined((start, _sum_slabs(steps, supplies, product, buffers), end, again))


def _stores_along(tile: PlacedTile, level: Level) -> int:
    nest = tile.instance.nest

    def stored_at(point: Point) -> Node:
        index, _ = point.address(nest.target, [point.lower(index) for index in nest.target_indices])
        return build.load(tile.memory.storage(nest.target).buffers[0], index)

    return tile.contiguity(stored_at, level)


def _sum_slabs(steps: Level, supplies: tuple[Supply, Supply], product: ScalarProduct, buffers: int) -> Body:
    """While one slab is multiplied, the next is fetched into registers, to be stashed in shared memory."""
    staged = [each for each in supplies if each.is_staged]
    reading, rest = product.multiply(supplies[0].operand, supplies[1].operand)
    reading = joined((*[each.fill for each in supplies if not each.is_staged], reading))
    if not staged:
        return loop_around(steps, reading + rest)
    fetch, stash = split_fill(joined(each.fill for each in staged), [each.operand.buffer for each in staged])
    wait, protect = (Barrier(),), (Barrier(),) * (buffers == 1 and steps.repeats)
    if not rest or not steps.repeats:
        first, ahead = (fetch_for(step, fetch, steps.var, steps.extent) for step in (ix.ZERO, ix.add(steps.var, 1)))
        return first + loop_around(steps, joined((stash, wait, ahead, reading, rest, protect)))

    def at(step: Node, body: Body) -> Body:
        return map_expressions(body, build.substitution({steps.var: step}))

    # Once a slab's last fragments are read, the next is stashed while they are multiplied. A branch would keep the
    # driver from interleaving the two, so the last fetch is a repeat, and the last slab has code of its own.
    last = ix.sub(steps.extent, 1)
    early = ix.variable(steps.loop.name, last, INNERMOST - 1)
    refill = at(ix.add(early, 1), stash) + at(ix.minimum(ix.add(early, 2), last), fetch)
    loop = For(early, last, joined((at(early, reading), protect, refill, rest, wait)))
    start = at(ix.ZERO, fetch + stash) + at(ix.minimum(1, last), fetch)
    body = joined((start, wait, (loop,), at(last, reading), rest))
    return body if last.lo >= 0 else (If(ix.nonnegative(last), body),)
