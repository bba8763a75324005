"""How a tile comes by each operand: where it already is, or else staged through shared memory.

Operands are arbitrary expressions, so prologues such as im2col or dequantisation are simply evaluated while staging.
Everything outside the reduction's range is staged as zero, which makes any size right.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import gcd

from pumice.runtime.dtypes import f16
from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...ir.statements import Body, Buffer, LoopKind, Space, Store, map_expressions
from ..analysis.fields import calls_in
from ..plan.errors import schedule_error
from .access import Memory, Point
from .instance import Instance, Level
from .products import Operand
from .stages import tile_levels
from .storage import Distributed
from .teams import Team, digits, linearised
from .tile_layout import INNERMOST, counter, unrolled
from .tile_shapes import TileShape, operands


@dataclass(frozen=True)
class PlacedTile:
    """A tensorized stage in its kernel, whose expressions can be lowered at any row, column and depth."""

    instance: Instance
    memory: Memory
    on_device: Callable[[Node], Node]
    can_overlap: bool  # whether shared memory can be used again in another type

    def point(self, counters: Mapping[Level, Node]) -> Point:
        at = build.substitution({level.var: value for level, value in counters.items() if level.var is not ix.ZERO})
        return Point(self.instance, self.memory, lambda node: self.on_device(at(node)))

    def contiguity(self, expression: Callable[[Point], Node], level: Level) -> int:
        """How many of the loads in an expression move to the next element with each step of `level`."""
        lanes = gcd(level.extent.value, 4)
        lane = ix.variable("lane", lanes, INNERMOST)
        group = ix.variable("group", level.extent.value // lanes, INNERMOST)
        lowered = expression(self.point({level: ix.add(ix.mul(group, lanes), lane)}))
        return sum(node.op is Op.LOAD and ix.coefficient_of(node.args[0], lane) == 1 for node in walk((lowered,)))

    def reads_registers(self, *values: Node) -> bool:
        fields = {call.value[0] for call in calls_in(values)} - {self.instance.nest.stage.field}
        return any(isinstance(self.memory.storage(field), Distributed) for field in fields)


def sorted_factors(instance: Instance) -> tuple[Node, Node]:
    """The factor that doesn't use the column, and the one that doesn't use the row, in terms of the loops."""
    nest, (row, column, _) = instance.nest, tile_levels(instance)[2]
    assert nest.tile is not None
    written = operands(nest)
    a, b, condition = map(instance.inside_guards, (*written, nest.stage.condition))
    if not condition.free.isdisjoint((row.var, column.var)):
        problem = f"the update's `when` uses {row.loop.name} or {column.loop.name}"
        raise schedule_error(nest.tile.directive, problem, nest, ["a pu.select inside one operand"])
    for first, second in ((a, b), (b, a)):
        if column.var not in first.free and row.var not in second.free:
            return first, second
    culprit = next((text for text, each in zip(written, (a, b)) if {row.var, column.var} <= each.free), None)
    shared = row if row.var in a.free & b.free else column
    problem = (
        f"the operand {culprit} uses both {row.loop.name} and {column.loop.name}"
        if culprit
        else f"both operands, {written[0]} and {written[1]}, use {shared.loop.name}"
    )
    raise schedule_error(
        nest.tile.directive, problem, nest, ["a row that only one operand uses, and a column that only the other does"]
    )


class Supply:
    """One operand along `side`, and the code that must `fill` it for each slab, in one of `buffers` halves."""

    def __init__(
        self, tile: PlacedTile, shape: TileShape, factor: Node, side: Level, is_left: bool, buffers: int
    ) -> None:
        self._tile, self._shape, self._factor, self._side, self._is_left = tile, shape, factor, side, is_left
        _, self._steps, (_, _, self._depth) = tile_levels(tile.instance)
        self._name = f"{tile.instance.nest.stage.field.name}.operand"
        self._in_registers = tile.reads_registers(factor)
        self.fill: Body = ()
        self.is_staged = False
        self.operand = self._as_fragments() or self._in_place() or self._staged(buffers)

    def _value(self, along: Node, depth: Node) -> Node:
        point, instance = self._tile.point({self._side: along, self._depth: depth}), self._tile.instance
        counts = build.all_of((point.in_steps, point.lower(instance.inside_guards(instance.nest.stage.condition))))
        return build.select(counts, point.lower(self._factor), build.const(self._factor.dtype, 0))

    def _as_fragments(self) -> Operand | None:
        """A left operand is laid over a subgroup like a result, so one that is in registers can stay there."""
        shape, unit, member = self._shape, self._shape.unit, self._tile.instance.team.member
        if not (self._in_registers and self._is_left and unit and self._factor.dtype is f16):
            return None
        if unit.depth != unit.columns or shape.layout.columns.parts * shape.layout.depths > 1:
            return None
        length = shape.layout.columns.held(shape.depth)
        held = Buffer(self._name, f16, Space.REGISTER, ix.const(shape.layout.rows.held(shape.rows) * length))
        self.fill = shape.layout.each_held(
            member, shape.rows, shape.depth, lambda row, depth, slot: (Store(held, slot, (self._value(row, depth),)),)
        )
        return Operand(held, ix.ZERO, length, 1)

    def _in_place(self) -> Operand | None:
        """An operand that the schedule keeps in shared memory is used where it is, if its lines are aligned."""
        if self._in_registers or self._factor.op is not Op.CALL:
            return None
        along, depth = (ix.variable("at", level.extent, INNERMOST) for level in (self._side, self._depth))
        load = self._value(along, depth)
        if load.op is not Op.LOAD or load.value[0].space is not Space.SHARED or load.args[1] is not ix.TRUE:
            return None
        side_stride, depth_stride = (ix.split_terms(load.args[0])[0].get(var, 0) for var in (along, depth))
        base = ix.linear(((load.args[0], 1), (along, -side_stride), (depth, -depth_stride)))
        step, line = sorted((side_stride, depth_stride))
        is_aligned = step == 1 and gcd(line, ix.alignment(base)) * load.dtype.itemsize % CHUNK_BYTES == 0
        usable = base.free.isdisjoint((along, depth)) and is_aligned
        return Operand(load.value[0], base, side_stride, depth_stride) if usable else None

    def _staged(self, buffers: int) -> Operand:
        """Shared storage for each team's slab, which it fills in whole vectors."""
        tile, side, depth, dtype = self._tile, self._side, self._depth, self._factor.dtype
        for_fragments, chunk = self._shape.unit is not None, CHUNK_BYTES // dtype.itemsize
        reads_along_depth = self._is_left
        if not self._in_registers:
            runs = [tile.contiguity(lambda point: point.lower(self._factor), level) for level in (depth, side)]
            reads_along_depth = runs[0] >= runs[1]
        # Fragments load either way round. Threads read neighbouring rows or columns as one vector.
        depth_is_contiguous = reads_along_depth and for_fragments
        lines, length = (level.extent.value for level in ((side, depth) if depth_is_contiguous else (depth, side)))
        needs_padding = for_fragments or reads_along_depth  # to spread a column's elements over the banks
        stride = -(-length // chunk) * chunk + chunk * needs_padding
        team, phase = tile.instance.team, "operands" if tile.can_overlap else None
        buffer = Buffer(self._name, dtype, Space.SHARED, ix.const(team.count * buffers * lines * stride), phase=phase)
        slab = linearised((team.number, ix.mod(self._steps.var, buffers)), (team.count, buffers))
        strides = (stride, 1) if depth_is_contiguous else (1, stride)
        operand = Operand(buffer, ix.mul(slab, lines * stride), *strides)
        slow, fast = (level.extent.value for level in ((side, depth) if reads_along_depth else (depth, side)))

        def fill(line: Node, position: Node, guard: Node) -> Body:
            along, at_depth = (line, position) if reads_along_depth else (position, line)
            return (Store(buffer, operand.position(along, at_depth), (self._value(along, at_depth),), guard),)

        def fill_own(line: Node, position: Node, slot: Node) -> Body:
            is_first = ix.less(member, layout.threads // layout.depths)
            return fill(line, position, build.all_of((ix.less(line, slow), ix.less(position, fast), is_first)))

        layout, member, self.is_staged = self._shape.layout, team.member, True
        if self._in_registers:
            self.fill = layout.each_held(member, slow, fast, fill_own)
        else:
            self.fill = over_team(team, slow, fast, chunk, fill, for_fragments)
        return operand


def over_team(
    team: Team, lines: int, length: int, widest: int, body: Callable[[Node, Node, Node], Body], skew: bool = False
) -> Body:
    """Runs body(line, position, guard) over a rectangle, with a vector of neighbouring positions for each thread.

    Each vector is a loop of its own, so a guard that holds or fails for a whole one needs no second copy of the code.
    """
    lanes = gcd(length, widest)
    while lanes > 2 and lines * length < lanes * team.size:
        lanes //= 2
    per_line = length // lanes
    turn, lane = counter("round", -(-lines * per_line // team.size), 1), counter("lane", lanes, 2)
    number = ix.add(ix.mul(turn, team.size), team.member)
    line, position = ix.mod(ix.floordiv(number, per_line), lines), ix.add(ix.mul(ix.mod(number, per_line), lanes), lane)
    if skew and per_line == 4 and lines % 8 == 0:  # eight threads write two padded lines, which must not share banks
        eight, pair, odd = digits(line, (1, 4, 2))
        line = linearised((eight, odd, pair), (1, 2, 4))
    vector = unrolled(lane, body(line, position, ix.less(number, lines * per_line)), LoopKind.VECTORIZED)
    rounds = [build.substitution({turn: ix.const(n)}) for n in range(turn.hi + 1)]
    return tuple(statement for at in rounds for statement in map_expressions(vector, at))
