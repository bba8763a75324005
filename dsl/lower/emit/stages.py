"""The statements of one stage: its loops, and for a reduction the accumulators that outlive them.

A reduction whose steps all meet at one point sums in registers and stores once:

    for x: for k: f[x] += a[x, k]    becomes    for x: acc = f[x]; (for k: acc += a[x, k]); f[x] = acc

Pure loops inside the reduction's loops each get accumulators of their own. Any other update, such as a scatter, reads
and writes the Function's storage at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.node import Node, Op
from ...ir.reducers import ArgReducer, Values
from ...ir.statements import Body, If
from ..describe.description import KernelLoop, LoopPath, Realization
from ..plan.errors import schedule_error
from ..plan.loops import SEQUENTIAL_ROLES
from .access import Iteration
from .allreduce import allreduce, can_scatter, reduce_scatter
from .factoring import factored_sum
from .float_extrema import is_float_extremum, running_extremum
from .load_balancing import LongRow, for_each_long_row
from .long_sums import is_long_sum, summed_in_f32, with_bounded_error
from .loops import assignment, loops_around
from .recurrences import emit_recurrence
from .step_order import loops_outside_threads

# More accumulators than this are not worth keeping in one thread's registers.
MOST_ACCUMULATORS = 1024

# Puts a body inside some loops, together with whatever else is computed at each of them.
Enclose = Callable[[Sequence[KernelLoop], Body], Body]


@dataclass(frozen=True)
class StageEmitter:
    at: Iteration
    enclose: Enclose
    on_device: Callable[[Node], Node]
    subgroup_size: int
    is_new: Node  # false at the points that an earlier iteration of a sliding window has already stored
    producers_inside: Sequence[Realization]  # what is computed inside the reduction's loops
    is_helping: bool = False  # whether this is a thread's share of another's long row

    def body(self) -> Body:
        instance = self.at.instance
        outer, inner = instance.loops[: instance.reduction_start], instance.loops[instance.reduction_start :]
        is_reduction = inner or instance.nest.initial is not None
        body = emit_recurrence(self.at, self.on_device, self.subgroup_size, bool(self.producers_inside))
        body = body or (self._reduction(inner) if is_reduction else self._step_in_place())
        return self._long_rows_in_place() + self.enclose(outer, body)

    @property
    def _merges_long_rows(self) -> bool:
        """Whether the long rows of a balanced loop go into accumulators. Otherwise their steps act on the storage."""
        request = self.at.instance.nest.balanced
        return request is not None and request.loop.reduction and not self.at.is_atomic

    def _long_rows_in_place(self) -> Body:
        instance = self.at.instance
        if self._merges_long_rows:
            return ()

        def work(row: LongRow) -> Body:
            return row.enclose(instance.loops, replace(self, at=row.at)._step_in_place())

        return for_each_long_row(self.at, self.on_device, work)

    def _long_rows_into(self, registers: tuple[Buffer, ...], slot: Node, loops: LoopPath, pure: LoopPath) -> Body:
        """Takes each long row of a balanced loop into the accumulators of its first thread."""
        instance, reducer = self.at.instance, self.at.instance.nest.stage.reducer
        sharing = [loop for loop in instance.threads if loop.reduction]

        def work(row: LongRow) -> Body:
            assert reducer is not None
            helper = replace(self, at=row.at, is_helping=True)
            body, totals = helper._accumulate(loops, pure, True, row.enclose, in_own_loop=True)
            own = tuple(build.load(buffer, slot) for buffer in registers)
            merged = reducer.merge(own, totals) if sharing else reducer.append(own, totals)
            return body + loops_around(pure, assignment(registers, slot, merged, row.is_first))

        return for_each_long_row(self.at, self.on_device, work)

    def _reduction(self, loops: LoopPath) -> Body:
        instance, memory = self.at.instance, self.at.memory
        nest, stage = instance.nest, instance.nest.stage
        pure = tuple(loop for loop in loops if not loop.reduction and loop.role in SEQUENTIAL_ROLES)
        rounds = loops_outside_threads(instance) if stage.reducer and not stage.reducer.commutes and loops else []
        count = ix.product(loop.extent for loop in pure)
        # If a Func that says which point is updated is computed inside the loops, that point isn't known outside them.
        index_reads = frozenset().union(*[index.free for index in stage.indices])
        late_index = next((each for each in self.producers_inside if each.function in index_reads), None)
        accumulates = stage.accumulates and late_index is None
        fits_registers = accumulates and count.lo == count.hi <= MOST_ACCUMULATORS
        across_threads = any(loop.reduction for loop in instance.threads) and (fits_registers or not self.at.is_atomic)
        # Partial results start from the identity, and are merged with each other and the starting value at the end.
        needs_partials = across_threads or (nest.reordered and isinstance(stage.reducer, ArgReducer))
        if needs_partials and not stage.accumulates:
            problem = f"each thread would do only a part of {stage.name} on its own copy of {stage.function.name}"
            raise schedule_error(instance.storage_directive, problem, nest, ['store_in("shared")'])
        if needs_partials and late_index is not None:
            problem = f"{late_index.function.name} says where {stage.name} merges its parts, after its reduction loops"
            choices = ["compute_at a loop outside them", "compute_root()"]
            raise schedule_error(late_index.storage_directive, problem, nest, choices)
        if not fits_registers and (needs_partials or nest.epilogue is not None or self._merges_long_rows):
            problem = (
                f"{stage.name} would need {count} accumulators in each thread, and the limit is {MOST_ACCUMULATORS}"
            )
            raise schedule_error(None, problem, nest, ["reorder its pure loops outside its reduction loops"])
        in_registers = nest.epilogue is None and memory.space_of(stage.function) is Space.REGISTER
        if rounds:
            return self._accumulated_in_order(loops, pure, loops.index(rounds[-1]) + 1)
        if needs_partials or (fits_registers and (nest.factored or not in_registers)):
            return self._accumulated(loops, pure, needs_partials or self.at.is_atomic, self.enclose)
        return self._updated_in_place(loops, pure)

    def _accumulated(self, loops: LoopPath, pure: LoopPath, from_identity: bool, enclose: Enclose) -> Body:
        """The reduction over `loops`, with an accumulator for each iteration of those among them that are `pure`."""
        instance = self.at.instance
        count = ix.product(loop.extent for loop in pure).hi
        in_memory = self.at.memory.space_of(instance.nest.destination) is not Space.REGISTER
        if not (in_memory and self.is_new is ix.TRUE and can_scatter(instance, count, self.subgroup_size)):
            body, totals = self._accumulate(loops, pure, from_identity, enclose)
            return body + loops_around(pure, self.at.store_totals(totals, self.is_new, from_identity))
        body, totals = self._accumulate(loops, pure, from_identity, enclose, scatters=True)
        # Each of the first lanes now has one total, and stores it as if it were the first lane at that iteration.
        lane = instance.threads[-1].var
        digits = ix.digits(ix.mod(lane, count), [loop.extent for loop in pure])
        moved = {loop.var: digit for loop, digit in zip(pure, digits) if loop.var is not ix.ZERO}
        put = build.substitution({**moved, lane: ix.floordiv(lane, count)})
        at = Iteration(instance, self.at.memory, lambda node: self.on_device(put(node)))
        return body + at.store_totals(totals, self.is_new, from_identity)

    def _accumulated_in_order(self, loops: LoopPath, pure: LoopPath, outer_count: int) -> Body:
        """The threads merge their results in every iteration of the first loops, as `step_order.py` explains."""
        reducer, (registers, slot, totals) = self.at.instance.nest.stage.reducer, self._accumulators(pure, "total")
        assert reducer is not None
        steps, merged = self._accumulate(loops[outer_count:], pure, True, self.enclose, in_own_loop=True)
        steps += loops_around(pure, assignment(registers, slot, reducer.merge(totals, merged)))
        start, finish = assignment(registers, slot, reducer.identity), self.at.store_totals(totals, self.is_new, True)
        return loops_around(pure, start) + self.enclose(loops[:outer_count], steps) + loops_around(pure, finish)

    def _accumulators(self, pure: LoopPath, role: str) -> tuple[tuple[Buffer, ...], Node, Values]:
        """Registers for each component, the current point's slot in them, and the values there."""
        function, extents = self.at.instance.nest.stage.function, [loop.extent for loop in pure]
        name, slot = f"{function.name}.{role}", ix.linearised([loop.var for loop in pure], extents)
        registers = tuple(Buffer(name, dtype, Space.REGISTER, ix.product(extents)) for dtype in function.dtypes)
        return registers, slot, tuple(build.load(buffer, slot) for buffer in registers)

    def _accumulate(
        self, loops: LoopPath, pure: LoopPath, from_identity: bool, enclose: Enclose, in_own_loop: bool = False,
        scatters: bool = False,
    ) -> tuple[Body, Values]:  # fmt: skip
        at, nest, (registers, slot, totals) = self.at, self.at.instance.nest, self._accumulators(pure, "sum")
        stage, own = nest.stage, nest.stage.function.calls(nest.stage.indices)
        lower = at.lowering(dict(zip(own, totals)))
        if from_identity:
            assert stage.reducer is not None
            first, step = stage.reducer.identity, stage.reducer.merge(totals, tuple(map(lower, stage.reducer.terms)))
        else:
            first, step = tuple(map(at.lower, nest.initial or own)), tuple(map(lower, stage.values))
        body = loops_around(pure, assignment(registers, slot, first))
        if self._merges_long_rows and not self.is_helping:
            body += self._long_rows_into(registers, slot, loops, pure)
        counts = build.all_of((at.in_reduction, lower(stage.condition)))
        if nest.factored is not None and not self.is_helping:
            loops, step, counts = loops[:-1], *self._factored_step(loops[-1], totals, counts)
        reducer = stage.reducer
        if from_identity and nest.matrix and reducer and is_float_extremum(reducer, at.memory.kernel.target):
            extremum = running_extremum(reducer, registers[0], slot, lower(reducer.terms[0]), counts)
            body += loops_around(pure, extremum.start) + enclose(loops, extremum.step)
            body += loops_around(pure, extremum.finish)
        else:
            update = enclose(loops, assignment(registers, slot, step, counts))
            body += with_bounded_error(update, summed_in_f32(stage, registers), at.instance, at.memory)
        if any(loop.reduction for loop in at.instance.threads):
            assert stage.reducer is not None
            lanes, count = self.subgroup_size, int(registers[0].size) if scatters else 1
            if scatters:
                merging, registers = reduce_scatter(at.instance, stage.reducer, registers)
                body, totals = body + merging, tuple(build.load(buffer, ix.ZERO) for buffer in registers)
            body += allreduce(at.instance, stage.reducer, registers, lanes, self.on_device, in_own_loop, count)
        return body, totals

    def _factored_step(self, loop: KernelLoop, totals: Values, counts: Node) -> tuple[Values, Node]:
        """All the steps of the `hoist_factors` loop as one, and the condition under which that is taken."""
        nest, reducer = self.at.instance.nest, self.at.instance.nest.stage.reducer
        assert reducer is not None
        if loop.origin is not nest.factored or any(each.region.path[-1] is loop for each in self.producers_inside):
            problem = "that loop must be the innermost, with nothing computed at it"
            raise schedule_error(nest.origins.get(nest.factored or loop.origin), problem, nest, ["reorder it last"])
        steps = [build.substitution({loop.var: ix.const(n)} if loop.repeats else {}) for n in range(int(loop.extent))]
        is_shared = len({at(counts) for at in steps}) == 1
        sums, features = [], self.at.memory.kernel.target.features
        for total, term in zip(totals, map(self.at.lower, reducer.terms)):
            counted = term if is_shared else build.select(counts, term, build.const(term.dtype, 0))
            terms = [at(counted) for at in steps]
            sums.append(build.binary(Op.ADD, total, factored_sum(terms, features)) if terms else total)
        return tuple(sums), steps[0](counts) if is_shared else ix.TRUE

    def _updated_in_place(self, loops: LoopPath, pure: LoopPath) -> Body:
        at, nest = self.at, self.at.instance.nest
        stage, start = nest.stage, Body()
        if nest.initial is not None:
            guard = build.all_of((at.in_tile, at.is_writer(stage.function), self.is_new))
            start = loops_around(
                pure, at.store(stage.function, stage.indices, tuple(map(at.lower, nest.initial)), guard)
            )
        steps = self.enclose(loops, self._step_in_place())
        sums = summed_in_f32(stage, at.memory.storage[stage.function].buffers)
        if sums and sums[0].space is Space.REGISTER:
            return start + with_bounded_error(steps, sums, at.instance, at.memory)
        can_interchange = sums and stage.accumulates and not self.producers_inside
        if not can_interchange or (is_long := is_long_sum(steps, sums[0])) is ix.FALSE:
            return start + steps
        # Memory has no second accumulator, so a long sum takes its points one at a time, each in a register.
        reductions = tuple(loop for loop in loops if loop not in pure)
        interchanged = loops_around(pure, self._accumulated(reductions, (), False, loops_around))
        return interchanged if is_long is ix.TRUE else (If(is_long, interchanged, start + steps),)

    def _step_in_place(self) -> Body:
        """One step, straight on the Function's storage."""
        at, stage = self.at, self.at.instance.nest.stage
        is_writer, condition = at.is_writer(stage.function), at.lower(stage.condition)
        guard = build.all_of((at.in_tile, at.in_reduction, is_writer, condition, self.is_new))
        if stage.reducer is not None and at.is_atomic:
            return at.store_atomically(tuple(map(at.lower, stage.reducer.terms)), guard)
        return at.store(stage.function, stage.indices, tuple(map(at.lower, stage.values)), guard)
