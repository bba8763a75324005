"""tensorize: a tile of a matrix product, whose operands are fetched from memory while earlier ones are multiplied."""

from __future__ import annotations

import os
from collections.abc import Callable

from pumice.runtime.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Barrier, Body, Store, map_expressions
from .access import Memory, Point
from .barriers import joined
from .instance import Instance, Level
from .prefetch import fetch_for, split_fill
from .products import MatrixProduct, ScalarProduct
from .stages import loop_around, tile_levels
from .storage import Distributed
from .tile_operands import Supply, Tile, sorted_factors
from .window import through_window


def tile_body(instance: Instance, memory: Memory, on_device: Callable[[Node], Node], room: int) -> Body:
    """`room` is the shared memory that the rest of the kernel leaves."""
    nest, shape, tile, member = instance.nest, instance.tile, Tile(instance, memory, on_device), instance.team.member
    assert shape is not None
    _, steps, (row, column, _) = tile_levels(instance)
    a, b = sorted_factors(instance)
    stays_in_registers = isinstance(memory.storage(nest.target), Distributed)
    # Adding an initial value at the end would keep it in registers of its own until then.
    resumes = stays_in_registers and nest.initial != (build.const(nest.stage.field.dtypes[0], 0),)
    ends_in_registers = stays_in_registers or tile.reads_registers(*nest.initial or (), *nest.final or ())
    if not (ends_in_registers or tile.reads_registers(a, b)) and _stores_along(tile, row) > _stores_along(tile, column):
        if transposed := shape.transposed():  # computing the transpose makes the stores coalesce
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
        room -= sum(each.operand.buffer.nbytes.value for each in supplies if each.is_staged)
        vector = CHUNK_BYTES // min(4, *[dtype.itemsize for dtype in nest.target.dtypes])
        end, uses_shared = through_window(product, instance.team, room, vector, finish), True
    else:
        end = product.publish() + shape.each_held(member, finish_own)
    again = (Barrier(),) * (uses_shared and any(level.repeats for level in instance.path[:-4]))
    return joined((start, _sum_slabs(steps, supplies, product, buffers), end, again))


def _stores_along(tile: Tile, level: Level) -> int:
    nest = tile.instance.nest

    def stored_at(point: Point) -> Node:
        index, _ = point.address(nest.target, [point.lower(index) for index in nest.target_indices])
        return build.load(tile.memory.storage(nest.target).buffers[0], index)

    return tile.contiguity(stored_at, level)


def _sum_slabs(steps: Level, supplies: tuple[Supply, Supply], product: ScalarProduct, buffers: int) -> Body:
    """While one slab is multiplied, the next is in registers. It is stashed as soon as the last fragments are read."""
    staged = [each for each in supplies if each.is_staged]
    reading, rest = product.multiply(supplies[0].operand, supplies[1].operand)
    reading = joined((*[each.fill for each in supplies if not each.is_staged], reading))
    if not staged:
        return loop_around(steps, reading + rest)
    fetch, stash = split_fill(joined(each.fill for each in staged), [each.operand.buffer for each in staged])

    def at(step: ix.Index, body: Body) -> Body:
        return fetch_for(ix.const(step), body, steps.var, steps.extent)

    wait, protect = (Barrier(),), (Barrier(),) * (buffers == 1 and steps.repeats)
    following, after_that = ix.add(steps.var, 1), ix.add(steps.var, 2)
    if "X_OLD" in os.environ:
        return at(0, fetch) + loop_around(steps, joined((stash, wait, at(following, fetch), reading, rest, protect)))
    start = joined((at(0, fetch + stash), at(1, fetch), wait))
    if not steps.repeats:
        return joined((start, reading, rest))
    refill = at(following, stash) + at(after_that, fetch)
    if "X_CLAMP" in os.environ:
        last = ix.sub(steps.extent, 1)
        refill = map_expressions(stash, build.substitution({steps.var: following})) + map_expressions(fetch, build.substitution({steps.var: ix.minimum(after_that, last)}))
    if "X_TOP" in os.environ:
        return joined((at(0, fetch + stash), wait, loop_around(steps, joined((at(following, fetch), reading, protect, at(following, stash), rest, wait)))))
    return start + loop_around(steps, joined((reading, protect, refill, rest, wait)))
