"""Turns a stage's expressions into loads, and its results into stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import unless_proven
from ...ir.node import Node, Op, fits_index
from ...ir.reducers import Values
from ...ir.statements import Atomic, Body, Space
from ..analysis.fields import Field
from ..plan.loops import Role
from .allreduce import assignment
from .instance import Instance
from .storage import Storage


class Memory:
    """The storage of every Field that one kernel uses. `facts` are nonnegative whenever it runs."""

    def __init__(self, storage: Callable[[Field], Storage], facts: Sequence[Node]) -> None:
        self.storage, self._facts = storage, facts
        self._guards: dict[Node, Node] = {}

    def guard(self, conditions: Iterable[Node]) -> Node:
        parts = []
        for condition in conditions:
            if condition not in self._guards:
                self._guards[condition] = unless_proven(condition, self._facts)
            parts.append(self._guards[condition])
        return build.all_of(parts)


class Point:
    """One stage at one setting of its loops. `place` says what each loop variable is there."""

    def __init__(self, instance: Instance, memory: Memory, place: Callable[[Node], Node]) -> None:
        self.instance, self.memory, self._place = instance, memory, place
        self._coordinates = {var: place(at) for var, at in instance.coordinates.items()}
        self.lower = self.lowering({})
        tails = [(loop.reduction, place(guard)) for loop, guard in instance.guards]
        self.in_tile = memory.guard(guard for stepping, guard in tails if not stepping)
        self.in_steps = memory.guard(guard for stepping, guard in tails if stepping)

    def lowering(self, own_values: Mapping[Node, Node]) -> build.Rewriter:
        """Lowers expressions of the stage, with these of its own calls replaced by values at hand."""
        return build.Rewriter(self._load, known={**self._coordinates, **own_values})

    def _load(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.CALL:
            field, part = node.value
            index, guard = self.address(field, args)
            return build.load(self.memory.storage(field).buffers[part], index, guard)
        return self._place(node) if node.op in (Op.LOCAL, Op.SIZE, Op.PARAM) else None

    def address(self, field: Field, indices: Sequence[Node]) -> tuple[Node, Node]:
        index, inside = self.memory.storage(field).address(indices, self.instance)
        guard = self.memory.guard(inside)
        if not all(map(fits_index, indices)) and guard is not ix.TRUE:
            # Past the end of a partial tile, the index could wrap back into bounds.
            used = frozenset().union(*[index.free for index in indices])
            loops = {
                axis: {v for v in self._coordinates[axis.var].free if v.op is Op.LOCAL} for axis in self.instance.spans
            }
            # An initial value or an epilogue shares threads with the reduction's loops, but lies outside them.
            # So does a tile's operand lie outside the loop that it doesn't use.
            unused = {level.var for level in self.instance.levels if level.role is Role.TILE} - used
            axes = [a for a in loops if (loops[a] <= used if a.reduction else loops[a].isdisjoint(unused))]
            ends = [(self._coordinates[axis.var], self._place(axis.span.hi)) for axis in axes]
            within = [ix.less_equal(at, end) for at, end in ends if not at.free.isdisjoint(used)]
            guard = build.all_of((guard, self.memory.guard(within)))
        return index, guard

    def is_writer(self, field: Field, after_allreduce: bool = False) -> Node:
        """Threads beyond a stage's own repeat its work, and only memory that they share must not see that."""
        instance = self.instance
        if self.memory.storage(field).buffers[0].space is Space.REGISTER or instance.tile:
            return ix.TRUE
        firsts = [level for level in instance.threads if level.loop.reduction and after_allreduce]
        firsts += [level for level in instance.levels if level.loop.name and not instance.nest.axes_of(level.loop)]
        working = ix.less(instance.team.member, prod(level.extent.value for level in instance.threads))
        return build.all_of((working, *[ix.less(self._place(level.var), 1) for level in firsts]))

    def store(self, field: Field, indices: Sequence[Node], values: Values, guard: Node) -> Body:
        index, inside = self.address(field, [self.lower(index) for index in indices])
        return assignment(self.memory.storage(field).buffers, index, values, build.all_of((guard, inside)))

    def store_atomically(self, terms: Values, guard: Node) -> Body:
        stage = self.instance.nest.stage
        assert stage.reducer is not None and stage.reducer.ops is not None
        index, inside = self.address(stage.field, [self.lower(index) for index in stage.indices])
        parts = zip(self.memory.storage(stage.field).buffers, stage.reducer.ops, terms)
        return tuple(Atomic(buffer, index, op, term, build.all_of((guard, inside))) for buffer, op, term in parts)

    def finish(self, totals: Values, guard: Node, from_identity: bool) -> Body:
        """Stores a reduction's accumulated values, through its epilogue."""
        nest = self.instance.nest
        stage, own = nest.stage, nest.stage.field.calls(nest.stage.indices)
        guard = build.all_of((guard, self.in_tile, self.is_writer(nest.target, after_allreduce=True)))
        if is_atomic(self.instance, self.memory):
            return self.store_atomically(totals, guard)
        if from_identity:
            assert stage.reducer is not None
            starts = tuple(map(self.lower, nest.initial or own))
            totals = (
                totals
                if starts == stage.reducer.identity and stage.reducer.ops
                else stage.reducer.absorb(starts, totals)
            )
        if nest.final is not None:
            totals = tuple(map(self.lowering(dict(zip(own, totals))), nest.final))
        return self.store(nest.target, nest.target_indices, totals, guard)


def is_atomic(instance: Instance, memory: Memory) -> bool:
    nest = instance.nest
    return nest.atomic is not None and memory.storage(nest.target).buffers[0].space is not Space.REGISTER
