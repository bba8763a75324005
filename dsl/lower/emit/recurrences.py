"""Recurrences, with their state in registers, and a line's steps shared between threads by a parallel scan.

A thread takes a short *run* of consecutive steps at a time. It loads all that the run reads first, and stores its
results last, so that no step waits for memory. Where threads share a line, each first summarises its run as a linear
map, and a scan of those maps tells each one the state at which its run starts:

    state = f[first - 1]
    for each round:
        x = the loads of this thread's run
        summary = the map from the state before the run to the state after it
        earlier, all = the summaries of the earlier threads composed, and those of all threads
        results = the run's steps as they are written, from earlier(state)
        state = all(state)
        store the results
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Shuffle
from ...ir.node import Node
from ...ir.reducers import Values
from ...ir.statements import Barrier, Body, For, Let, LoopKind
from ..analysis.recurrences import Recurrence, as_recurrence
from ..describe.description import KernelLoop, LoopPath
from ..plan.errors import schedule_error
from ..plan.loops import SEQUENTIAL_ROLES, UNROLLED_ROLES
from .access import Iteration
from .allreduce import shuffle_masks
from .loops import INNERMOST, assignment, loops_around
from .step_order import loops_outside_threads
from .summaries import Summaries

LONGEST_RUN = 64
_MOST_UNROLLED_PARTS = 8


@dataclass(frozen=True)
class _Variables:
    """A tuple of values in a thread's registers, or several tuples, of which `slot` picks one."""

    buffers: tuple[Buffer, ...]
    slot: Node = ix.ZERO

    @staticmethod
    def like(name: str, values: Sequence[Node], slot: Node = ix.ZERO) -> _Variables:
        size = ix.const(slot.hi + 1)
        return _Variables(tuple(Buffer(name, value.dtype, Space.REGISTER, size) for value in values), slot)

    @property
    def values(self) -> Values:
        return tuple(build.load(buffer, self.slot) for buffer in self.buffers)

    def set(self, values: Sequence[Node], condition: Node = ix.TRUE) -> Body:
        chosen = tuple(build.select(condition, new, old) for new, old in zip(values, self.values))
        return assignment(self.buffers, self.slot, chosen)


def emit_recurrence(
    at: Iteration, on_device: Callable[[Node], Node], subgroup_size: int, has_producers_inside: bool
) -> Body | None:
    """The stage's reduction loops, or None if it is no recurrence, or would gain nothing from being run as one."""
    instance = at.instance
    nest, loops = instance.nest, instance.loops[instance.reduction_start :]
    threads = [loop for loop in instance.threads if loop.reduction]
    is_unrolled = bool(loops) and loops[-1].role in UNROLLED_ROLES and loops[-1].reduction
    if not (threads or is_unrolled) or nest.deterministic or (recurrence := as_recurrence(nest.stage)) is None:
        return None
    space = at.memory.space_of(nest.stage.function) if nest.epilogue is None else Space.GLOBAL
    if threads:
        loops_outside_threads(instance)
        start = loops.index(threads[-1]) + 1
    else:
        start = max([n + 1 for n, loop in enumerate(loops) if loop.role not in UNROLLED_ROLES], default=0)
    run = tuple(loop for loop in loops[start:] if loop.repeats)
    obstacle = _obstacle(loops, run, space, has_producers_inside)
    if not threads and (obstacle or space is not Space.GLOBAL or not recurrence.writes_each_step):
        return None
    if obstacle:
        problem = f"threads can't share the steps of {nest.stage.name}, because {obstacle[0]}"
        raise schedule_error(nest.origins.get(threads[0].origin), problem, nest, [obstacle[1]])
    return _RecurrenceEmitter(at, recurrence, run, on_device, subgroup_size).body(loops[:start], space)


def _obstacle(loops: LoopPath, run: LoopPath, space: Space, has_producers_inside: bool) -> tuple[str, str] | None:
    """What keeps a thread from taking whole runs, if anything does, and a way round it."""
    if pure := [loop for loop in loops if not loop.reduction and loop.role in SEQUENTIAL_ROLES and loop.repeats]:
        return f"{pure[0].name} is inside their loops", f"reorder {pure[0].name} outside them"
    if any(loop.extent.lo != loop.extent.hi for loop in run) or prod(loop.extent.hi for loop in run) > LONGEST_RUN:
        return f"each would take over {LONGEST_RUN} in a row", "split off a short run first, and then the threads"
    if has_producers_inside:
        return "another Func is computed inside their loops", "compute_at a loop outside them"
    return ("it is kept in registers", 'store_in("shared")') if space is Space.REGISTER else None


class _RecurrenceEmitter:
    def __init__(
        self, at: Iteration, recurrence: Recurrence, run: LoopPath, on_device: Callable[[Node], Node],
        subgroup_size: int,
    ) -> None:  # fmt: skip
        self._at, self._recurrence, self._run = at, recurrence, run
        self._on_device, self._subgroup_size = on_device, subgroup_size
        self._threads = [loop for loop in at.instance.threads if loop.reduction]
        self._slot = ix.linearised([loop.var for loop in run], [loop.extent for loop in run])
        calls = dict.fromkeys((*at.instance.nest.stage.calls, *_own_reads(at, recurrence)))
        self._reads = [call for call in calls if recurrence.axis.var in call.free and not recurrence.depends(call)]
        self._loaded = _Variables.like("loaded", self._reads, self._slot)

    def body(self, rounds: LoopPath, space: Space) -> Body:
        at, recurrence, stage = self._at, self._recurrence, self._at.instance.nest.stage
        state, first = _Variables.like("state", recurrence.state), self._first_state()
        steps = loops_around(self._run, self._loaded.set([at.lower(call) for call in self._reads]))
        if self._threads:
            summaries = Summaries(recurrence, "float64" in at.memory.kernel.target.features)
            carried = _Variables.like("carried", summaries.widened(first))
            # Some thread may overwrite the point that the first state was read from.
            start = (*carried.set(summaries.widened(first)), Barrier(global_memory=space is Space.GLOBAL))
            steps += self._scan(summaries, carried, state)
        else:
            carried, start = state, state.set(first)
        if not recurrence.writes_each_step:
            totals = tuple(build.cast(old.dtype, new) for old, new in zip(first, carried.values))
            return start + loops_around(rounds, steps) + at.store_totals(totals, ix.TRUE, from_identity=False)
        results = _Variables.like("result", recurrence.values, self._slot)
        following = tuple(map(self._lowering(dict(zip(recurrence.state, state.values))), recurrence.following))
        steps += loops_around(self._run, results.set(following) + state.set(following, at.in_reduction))
        guard = build.all_of((at.in_tile, at.in_reduction, at.is_writer(stage.function), at.lower(stage.condition)))
        steps += loops_around(self._run, at.store(stage.function, stage.indices, results.values, guard))
        return start + loops_around(rounds, steps)

    def _first_state(self) -> Values:
        axis, initial = self._recurrence.axis, self._at.instance.nest.initial
        at_start = build.substitution({axis.var: axis.span.lo})
        return tuple(self._at.lower(at_start(value)) for value in initial or self._recurrence.state)

    def _lowering(self, known: dict[Node, Node]) -> build.Rewriter:
        return self._at.lowering(dict(zip(self._reads, self._loaded.values)) | known)

    def _scan(self, summaries: Summaries, carried: _Variables, state: _Variables) -> Body:
        """Sets `state` to that before this thread's run, and moves `carried` past the runs of all the threads."""
        total, earlier = (_Variables.like(name, summaries.identity) for name in ("summary", "earlier"))
        lower = self._lowering(dict(zip(summaries.symbols, total.values)))
        step = total.set([lower(value) for value in summaries.following], self._at.in_reduction)
        body = total.set(summaries.identity) + loops_around(self._run, step) + earlier.set(summaries.identity)
        masks = shuffle_masks(self._at.instance, self._subgroup_size)
        for mask in masks:
            lets = [Let(build.local("other", value.dtype), Shuffle(value, mask)) for value in total.values]
            mine, other = total.values, tuple(let.var for let in lets)
            is_later = ix.less(0, ix.mod(ix.floordiv(self._at.instance.group.rank, mask), 2))
            pair = ([build.select(is_later, *each) for each in zip(*both)] for both in ((other, mine), (mine, other)))
            body += (*lets, *earlier.set(summaries.composed(other, earlier.values), is_later))
            body += total.set(summaries.composed(*pair))
        before = _Variables.like("before", carried.values)
        body += before.set(carried.values)
        if (parts := prod(int(loop.extent) for loop in self._threads) >> len(masks)) > 1:
            body += self._scan_parts(summaries, total.values, parts, carried, before)
        else:
            body += carried.set(summaries.applied(total.values, carried.values))
        start = summaries.applied(earlier.values, before.values) if masks else before.values
        return body + state.set([build.cast(old.dtype, new) for old, new in zip(state.values, start)])

    def _scan_parts(
        self, summaries: Summaries, total: Values, parts: int, carried: _Variables, before: _Variables
    ) -> Body:
        """Groups of threads that shuffles can't join pass their totals through shared memory, and all read them all."""
        instance, group = self._at.instance, self._at.instance.group
        pure = [loop for loop in instance.threads if not loop.reduction]
        lines, part_size = prod(int(loop.extent) for loop in pure), prod(int(t.extent) for t in self._threads) // parts
        place = self._position(self._threads)
        line, own = ix.add(ix.mul(group.number, lines), self._position(pure)), ix.floordiv(place, part_size)
        size, part = ix.const(group.count * lines * parts), ix.variable("part", parts, INNERMOST)
        scratch = [Buffer("summaries", value.dtype, Space.SHARED, size) for value in total]

        def slot(number: Node) -> Node:
            return ix.add(ix.mul(number, group.count * lines), line)

        is_working = ix.less(group.rank, lines * parts * part_size)
        is_writer = build.all_of((is_working, ix.less(ix.mod(place, part_size), 1)))
        step = carried.set(summaries.applied([build.load(each, slot(part)) for each in scratch], carried.values))
        step += before.set(carried.values, ix.less(part, own))
        reading = For(
            part, ix.const(parts), step, LoopKind.UNROLLED if parts <= _MOST_UNROLLED_PARTS else LoopKind.SERIAL
        )
        return (*assignment(scratch, slot(own), total, is_writer), Barrier(), reading, Barrier())

    def _position(self, loops: Sequence[KernelLoop]) -> Node:
        return ix.linearised([self._on_device(loop.var) for loop in loops], [loop.extent for loop in loops])


def _own_reads(at: Iteration, recurrence: Recurrence) -> Values:
    """A step whose condition fails passes on the value that its point had."""
    stage = at.instance.nest.stage
    return () if stage.condition is ix.TRUE else stage.function.calls(stage.indices)
