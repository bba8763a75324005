"""Turns a stage's calls into loads, and its results into stores.

Every access starts out guarded by the bounds of its own storage, and loses that guard only if the prover shows that it
always holds. So a mistake in bounds inference could give a wrong value, which tests see, but never a stray access.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

from pumice.runtime.dtypes import u32

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Space
from ...ir.effects import Effect
from ...ir.expressions import Call, Local
from ...ir.node import Node, Op, fits_index, walk
from ...ir.path_conditions import only_if
from ...ir.reducers import Values
from ...ir.statements import Atomic, Body
from ..analysis.algorithm import Function
from ..describe.description import StageInstance
from ..describe.layouts import DenseStorage, element_index
from ..plan.loops import Role
from .allocation import KernelMemory
from .loops import assignment


class Iteration:
    """One stage at one setting of its loops. `place` says what each loop variable is there.

    `lower` turns one of the stage's expressions into code for that iteration. `in_tile` and `in_reduction` say whether
    the iteration is inside the stage's box, along its pure loops and along its reduction loops.
    """

    def __init__(self, instance: StageInstance, memory: KernelMemory, place: Callable[[Node], Node]) -> None:
        self.instance, self.memory, self._place = instance, memory, place
        self._coordinates = {var: place(at) for var, at in instance.coordinates.items()}
        self.lower = self.lowering({})
        tails = [(loop.reduction, place(guard)) for loop, guard in instance.guards]
        self.in_tile = memory.guard(guard for reduces, guard in tails if not reduces)
        self.in_reduction = memory.guard(guard for reduces, guard in tails if reduces)

    @property
    def is_atomic(self) -> bool:
        """A thread's own registers need no atomics."""
        nest = self.instance.nest
        return nest.atomic and self.memory.space_of(nest.destination) is not Space.REGISTER

    def lowering(self, own_values: Mapping[Node, Node]) -> build.Rewriter:
        """Like `lower`, with some of the stage's calls to itself replaced by values at hand, such as accumulators."""
        return build.Rewriter(self._load, known={**self._coordinates, **own_values})

    def _load(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node, Call):
            storage = self.memory.storage[node.callee]
            if not isinstance(storage, DenseStorage) and (
                value := storage.exchanged(args, node.component, self.instance)
            ):
                return value
            index, guard = self.address(node.callee, args, may_be_untaken=self._may_wrap_when_untaken(node))
            buffers = storage.buffers
            return build.load(buffers[node.component], element_index(buffers, node.component, index), guard)
        if isinstance(node, Effect):
            return only_if(self._is_real(node), node.notice, args)
        if not args:
            return self._place(node) if node.op in (Op.LOCAL, Op.SIZE, Op.PARAM) else None
        return args[0] if node.op is Op.TRIP_COUNT else None

    def _is_real(self, value: Node) -> Node:
        """Whether this iteration is no padding or repeat, as far as the axes that `value` uses go.

        Beyond the edge of a partial tile loads give zeros or stale data, which must not be printed or checked.
        """
        instance = self.instance
        axes = {axis for axis in instance.spans if axis.var in value.free}
        if instance.tile and not axes:  # An operand is already in terms of the loops, of which one is left open.
            is_operand = any(loop.reduction and loop.var in value.free for loop in instance.loops)
            left_open = {loop.var for loop in instance.loops if loop.role is Role.TILE}
            axes = {axis for axis in instance.spans if left_open.isdisjoint(self._coordinates[axis.var].free)}
            axes = {axis for axis in axes if is_operand or not axis.reduction}
        tests = [self._place(guard) for loop, guard in instance.guards if axes & set(instance.nest.axes_of(loop))]
        for axis in (axis for axis in instance.spans if axis in axes):
            at, (lo, hi) = self._coordinates[axis.var], map(self._place, axis.span)
            tests += [ix.less_equal(lo, at), ix.less_equal(at, hi)]
        return build.all_of((self.memory.guard(tests), self.is_writer(instance.nest.destination)))

    def _may_wrap_when_untaken(self, call: Call[Function]) -> bool:
        """Whether an index of this call could overflow at points where a select discards its value.

        Each call of the pipeline checks a Func's indices only over the region that is needed of it. Once the Func is
        inlined into one arm of a select, they are evaluated outside that region too.
        """
        wide = frozenset().union(*[index.free for index in call.args if not fits_index(index) or index.may_overflow])
        return bool(wide) and any(isinstance(symbol, Local) for symbol in wide & self._tested_by_selects)

    @cached_property
    def _tested_by_selects(self) -> frozenset[Any]:
        nest = self.instance.nest
        nodes = walk(nest.expressions, lambda n: n.is_opaque)
        tests = [node.args[0] for node in nodes if node.op is Op.SELECT]
        if not nest.stage.only_guards_tail:
            tests.append(nest.stage.condition)
        parts = [node for node in walk(tests) if node.op is Op.NONNEGATIVE and not node.is_opaque]
        return frozenset().union(*[part.free for part in parts])

    def address(self, function: Function, indices: Sequence[Node], may_be_untaken: bool = False) -> tuple[Node, Node]:
        """The position of a point in its buffer, and the guard on an access to it."""
        storage = self.memory.storage[function]
        if isinstance(storage, DenseStorage):
            index, inside = storage.address(indices)
        else:
            index, inside = storage.address(indices, self.instance)
        guard = self.memory.guard(inside)
        if not all(map(fits_index, indices)) and guard is not ix.TRUE:
            # Past the end of a partial tile, an index could wrap back into bounds.
            guard = build.all_of((guard, self.memory.guard(self._inside_region(indices))))
        if may_be_untaken:
            # An unsigned comparison of the 32 bits that the kernel really has is sound whatever has wrapped.
            size = ix.floordiv(storage.buffers[0].size, storage.buffers.count(storage.buffers[0]))
            guard = build.all_of((guard, build.binary(Op.LT, build.cast(u32, index), build.cast(u32, size))))
        return index, guard

    def _inside_region(self, indices: Sequence[Node]) -> list[Node]:
        """Conditions that keep each axis that these indices use from running past the end of the stage's region."""
        used = frozenset().union(*[index.free for index in indices])
        # An initial value or an epilogue shares threads with the reduction's loops, but lies outside them.
        # So does a tile's operand lie outside the loop that it doesn't use.
        outside = {loop.var for loop in self.instance.loops if loop.role is Role.TILE} - used
        conditions = []
        for axis in self.instance.spans:
            at = self._coordinates[axis.var]
            loops = {symbol for symbol in at.free if symbol.op is Op.LOCAL}
            if (loops <= used if axis.reduction else loops.isdisjoint(outside)) and not at.free.isdisjoint(used):
                conditions.append(ix.less_equal(at, self._place(axis.span.hi)))
        return conditions

    def is_writer(self, function: Function, after_allreduce: bool = False) -> Node:
        """Whether this thread should store. Spare threads repeat another's work, and must not write it again."""
        instance = self.instance
        if self.memory.space_of(function) is Space.REGISTER or instance.tile:
            return ix.TRUE
        repeating = [loop for loop in instance.threads if loop.reduction and after_allreduce]
        repeating += [loop for loop in instance.loops[1:] if not instance.nest.axes_of(loop.origin)]
        is_working = ix.less(instance.group.rank, prod(int(loop.extent) for loop in instance.threads))
        return build.all_of((is_working, *[ix.less(self._place(loop.var), 1) for loop in repeating]))

    def store(self, function: Function, indices: Sequence[Node], values: Values, guard: Node) -> Body:
        index, inside = self.address(function, [self.lower(index) for index in indices])
        return assignment(self.memory.storage[function].buffers, index, values, build.all_of((guard, inside)))

    def store_atomically(self, terms: Values, guard: Node) -> Body:
        stage = self.instance.nest.stage
        assert stage.reducer is not None and stage.reducer.ops is not None
        index, inside = self.address(stage.function, [self.lower(index) for index in stage.indices])
        buffers, guard = self.memory.storage[stage.function].buffers, build.all_of((guard, inside))
        parts = enumerate(zip(buffers, stage.reducer.ops, terms))
        return tuple(Atomic(held, element_index(buffers, n, index), op, term, guard) for n, (held, op, term) in parts)

    def store_totals(self, totals: Values, guard: Node, from_identity: bool) -> Body:
        """Stores what a reduction accumulated, through its epilogue.

        If the accumulators began at the identity, the reduction's real starting value is taken in here.
        """
        nest = self.instance.nest
        stage, own = nest.stage, nest.stage.function.calls(nest.stage.indices)
        guard = build.all_of((guard, self.in_tile, self.is_writer(nest.destination, after_allreduce=True)))
        if self.is_atomic:
            return self.store_atomically(totals, guard)
        if from_identity:
            assert stage.reducer is not None
            starts = tuple(map(self.lower, nest.initial or own))
            if starts != stage.reducer.identity or not stage.reducer.ops:
                totals = stage.reducer.append(starts, totals)
        if nest.epilogue is not None:
            totals = tuple(map(self.lowering(dict(zip(own, totals))), nest.epilogue))
        return self.store(nest.destination, nest.destination_indices, totals, guard)
