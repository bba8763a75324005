"""tensorize: a tile of a matrix product, with its operands staged through shared memory and fetched one step ahead.

Operands are arbitrary expressions, so prologues such as im2col or dequantisation are simply evaluated while staging.
Everything outside the reduction's range is staged as zero, which makes any size right.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import gcd

from pumice.runtime.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...ir.statements import Barrier, Body, Buffer, Space, Store
from ..plan.errors import schedule_error
from .access import Memory, Point
from .barriers import joined
from .instance import Instance, Level
from .prefetch import fetch_for, split_fill
from .products import DEPTH, Operand, Product, matrix_product, over_team, scalar_product
from .stages import loop_around, tile_levels
from .tile_shapes import operands


@dataclass(frozen=True)
class _Tile:
    instance: Instance
    memory: Memory
    on_device: Callable[[Node], Node]

    def point(self, counters: Mapping[Level, Node]) -> Point:
        at = build.substitution({level.var: value for level, value in counters.items() if level.var is not ix.ZERO})
        return Point(self.instance, self.memory, lambda node: self.on_device(at(node)))

    def contiguity(self, expression: Callable[[Point], Node], level: Level) -> int:
        """How many of the loads in an expression move to the next element with each step of `level`."""
        lanes = gcd(level.extent.value, 4)
        lane = ix.variable("lane", lanes, DEPTH)
        group = ix.variable("group", level.extent.value // lanes, DEPTH)
        lowered = expression(self.point({level: ix.add(ix.mul(group, lanes), lane)}))
        return sum(node.op is Op.LOAD and ix.coefficient_of(node.args[0], lane) == 1 for node in walk((lowered,)))


def tile_body(instance: Instance, memory: Memory, on_device: Callable[[Node], Node], room: int, target: Target) -> Body:
    """`room` is the shared memory that the rest of the kernel leaves."""
    nest, shape, tile = instance.nest, instance.tile, _Tile(instance, memory, on_device)
    assert shape is not None and nest.tile is not None
    _, steps, (row, column, depth) = tile_levels(instance)
    a, b = _sorted_operands(tile, row, column)
    grid = shape.grid

    def stored_at(point: Point) -> Node:
        index, _ = point.address(nest.target, [point.lower(index) for index in nest.target_indices])
        return build.load(memory.storage(nest.target).buffers[0], index)

    if tile.contiguity(stored_at, row) > tile.contiguity(stored_at, column) and (
        not shape.unit or shape.unit.rows == shape.unit.columns
    ):
        row, column, a, b, grid = column, row, b, a, grid[::-1]  # compute the transpose, so that stores are coalesced

    buffers = 2 if instance.placement.said.get("pipeline") and instance.placement.said["pipeline"].args[0] == 2 else 1
    half = ix.mod(steps.var, buffers)
    staged = [
        _stage(tile, value, side, depth, half, buffers, shape.unit is not None)
        for value, side in ((a, row), (b, column))
    ]
    room -= sum(operand.buffer.size.value * operand.buffer.dtype.itemsize for operand, _ in staged)

    def finish(at_row: Node, at_column: Node, total: Node, guard: Node) -> Body:
        return tile.point({row: at_row, column: at_column}).finish((total,), guard, from_identity=True)

    product = Product(staged[0][0], staged[1][0], depth.extent.value, grid, instance.team, nest.stage.field, finish)
    if shape.unit is not None:
        width = CHUNK_BYTES // min(4, *[dtype.itemsize for dtype in nest.target.dtypes])
        start, multiply, end = matrix_product(product, shape.unit, target.subgroup_size, room, width)
    else:
        start, multiply, end = scalar_product(product)
    fetch, stash = split_fill(joined(fill for _, fill in staged), [operand.buffer for operand, _ in staged])
    ahead = fetch_for(ix.add(steps.var, 1), fetch, steps.var, steps.extent)
    step = joined((stash, (Barrier(),), ahead, multiply, (Barrier(),) * (buffers == 1)))
    again = (Barrier(),) * any(level.repeats for level in instance.path[:-4])
    return joined((start, fetch_for(ix.ZERO, fetch, steps.var, steps.extent), loop_around(steps, step), end, again))


def _sorted_operands(tile: _Tile, row: Level, column: Level) -> tuple[Node, Node]:
    """The factor that doesn't use the column, and the one that doesn't use the row."""
    nest, at = tile.instance.nest, build.substitution(tile.instance.coordinates)
    assert nest.tile is not None
    a, b = operands(nest)
    if not at(nest.stage.condition).free.isdisjoint((row.var, column.var)):
        problem = f"the update's `when` uses {row.loop.name} or {column.loop.name}"
        raise schedule_error(nest.tile.directive, problem, nest, ["a pu.select inside one operand"])
    for first, second in ((a, b), (b, a)):
        if column.var not in at(first).free and row.var not in at(second).free:
            return first, second
    culprit = next((each for each in (a, b) if {row.var, column.var} <= at(each).free), None)
    shared = row if row.var in at(a).free & at(b).free else column
    problem = (
        f"the operand {culprit} uses both {row.loop.name} and {column.loop.name}"
        if culprit
        else f"both operands, {a} and {b}, use {shared.loop.name}"
    )
    raise schedule_error(
        nest.tile.directive, problem, nest, ["a row that only one operand uses, and a column that only the other does"]
    )


def _stage(
    tile: _Tile, value: Node, side: Level, depth: Level, half: Node, buffers: int, for_fragments: bool
) -> tuple[Operand, Body]:
    """Shared storage for one operand's slab, and the code by which the team fills it in whole vectors."""
    stage = tile.instance.nest.stage
    reads_along_depth = tile.contiguity(lambda p: p.lower(value), depth) >= tile.contiguity(
        lambda p: p.lower(value), side
    )
    slow, fast = (side, depth) if reads_along_depth else (depth, side)
    chunk = CHUNK_BYTES // value.dtype.itemsize
    # Fragments load either way round. Threads read neighbouring rows or columns as one vector.
    depth_is_contiguous = reads_along_depth and for_fragments
    lines, length = (level.extent.value for level in ((side, depth) if depth_is_contiguous else (depth, side)))
    needs_padding = for_fragments or reads_along_depth  # to spread a column's elements over the banks
    stride = -(-length // chunk) * chunk + chunk * needs_padding
    buffer = Buffer(f"{stage.field.name}.operand", value.dtype, Space.SHARED, ix.const(buffers * lines * stride))
    operand = Operand(buffer, ix.mul(half, lines * stride), stride, depth_is_contiguous, side.extent.value)

    def fill(at_slow: Node, at_fast: Node, guard: Node) -> Body:
        at = {slow: at_slow, fast: at_fast}
        point = tile.point(at)
        counts = build.all_of((point.in_steps, point.lower(stage.condition)))
        staged = build.select(counts, point.lower(value), build.const(value.dtype, 0))
        return (Store(buffer, operand.position(at[side], at[depth]), (staged,), guard),)

    return operand, over_team(tile.instance.team, slow.extent.value, fast.extent.value, chunk, fill)
