"""The box that each Func is evaluated on: one that holds every point that is read, and perhaps more."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pumice.runtime.errors import ArgumentError
from pumice.runtime.format.program import MAX_EXTENT

from ..frontend.func import Definition, Fold, Func, by_fold
from ..frontend.sources import Source
from ..ir.expressions import Call, ParamRef, RVarRef, SizeRef
from ..ir.node import Node, Op, walk
from .conditions import narrowed, tests_around
from .intervals import Interval, exact_value, intervals, whole_range
from .operations import Data

Box = tuple[range, ...]

_ALWAYS_STORED, _RARELY_STORED, _NEVER_STORED = 1 << 20, 1 << 26, 1 << 31


def volume(box: Sequence[range]) -> int:
    return math.prod(max(axis.stop - axis.start, 0) for axis in box)


def hull(a: Box | None, b: Box) -> Box:
    if a is None or not volume(a):
        return b
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a, b)) if volume(b) else a


def is_state(func: Func) -> bool:
    return func.fold is not None and func in func.fold.states


class Regions:
    """`boxes` for the Funcs that are read. The `deferred` are too sparsely read to store, so each read computes."""

    def __init__(self, scalars: Mapping[str, Data]) -> None:
        self.boxes: dict[Source, Box] = {}
        self.deferred: set[Source] = set()
        self._scalars = scalars
        self._results: set[Func] = set()
        self._reads: Counter[Source] = Counter()
        self._values: dict[tuple[Source, int], Interval] = {}

    def shape(self, source: Source) -> Box:
        extents = [exact_value(extent, self._scalars) for extent in source.extents or ()]
        if not all(0 <= extent <= MAX_EXTENT for extent in (*extents, math.prod(extents))):
            raise ArgumentError(
                f"'{source.name}' (declared at {source.where}) would have the shape {tuple(extents)}. Pass inputs and "
                f"sizes that give it from 0 to {MAX_EXTENT:,} elements."
            )
        return tuple(map(range, extents))

    def steps(self, rvar: RVarRef) -> range:
        start = exact_value(rvar.start, self._scalars)
        return range(start, start + exact_value(rvar.extent, self._scalars))

    def infer(self, groups: Sequence[Sequence[Func]], results: Sequence[Func]) -> None:
        """`groups` run producers first. Each is one Func, or a fold's states and body."""
        for group in groups:
            for func in group:
                if len(func.definitions) == 1 and not is_state(func):
                    found = intervals(func.definitions[0].values, self._leaf)
                    self._values.update(((func, i), found[v]) for i, v in enumerate(func.definitions[0].values))
        self._results = set(results)
        for func in results:
            self._request(func, self.shape(func), MAX_EXTENT**2)
        self._visit_all([func for group in groups for func in group], 0)

    def _visit_all(self, funcs: Sequence[Func], depth: int) -> None:
        for fold, group in reversed(by_fold(funcs, depth)):
            if fold is not None:
                self._settle_fold(fold, group[len(fold.states) :])
            for func in reversed(fold.states if fold else group):
                self.deferred.discard(func)
                self._visit(func)

    def working_box(self, func: Func, needed: Box) -> Box:
        """`needed`, and the points that updates carry values into it from."""
        if func.extents is not None:
            shape = self.shape(func)
            if len(func.definitions) > 1 or is_state(func) or func in self._results:
                return shape
            return tuple(range(max(a.start, 0), min(a.stop, b.stop)) for a, b in zip(needed, shape))
        for update in func.definitions[:0:-1]:
            written = next((box for _, box in self._calls(update, needed, func.calls(update.indices)[:1])), None)
            if written is None or any(a.stop <= b.start or b.stop <= a.start for a, b in zip(written, needed)):
                continue
            for call, box in list(self._calls(update, needed)):
                if call.callee is func:
                    axes = zip(call.args, update.indices, needed, box)
                    needed = hull(needed, tuple(old if read is written else new for read, written, old, new in axes))
        return needed

    def _request(self, source: Source, box: Box, reads: int) -> None:
        self.boxes[source] = hull(self.boxes.get(source), box)
        self._reads[source] += reads

    def _visit(self, func: Func) -> None:
        if func not in self.boxes:
            return
        box = self.boxes[func] = self.working_box(func, self.boxes[func])
        points, reads = volume(box), self._reads[func]
        pure = len(func.definitions) == 1
        sparse = points > max(8 * reads, _ALWAYS_STORED) if pure else False
        huge = points > _RARELY_STORED and points >= min(reads, _NEVER_STORED) and (pure or func.extents is None)
        if (sparse or huge) and not is_state(func):
            self.deferred.add(func)
        for definition in func.definitions:
            steps = volume([self.steps(rvar) for rvar in definition.rvars])
            for call, read in self._calls(definition, box):
                if call.callee is not func:
                    self._request(call.callee, read, (min(points, reads) if pure or huge else points) * steps)

    def _settle_fold(self, fold: Fold, body: Sequence[Func]) -> None:
        """A state that reads its neighbours needs a wider box for each step that is still to come."""
        for state in fold.states:
            if state.extents is not None or (fold.until and state is fold.states[-1]):
                self._request(state, self.shape(state), 0)
        for _ in self.steps(fold.axis):
            before = [self.boxes.get(state) for state in fold.states]
            for next_value, box in zip(fold.next_values, before):
                if box is not None:
                    self._request(next_value, box, volume(box))
            self._visit_all(body, len(fold.nest))
            if before == [self.boxes.get(state) for state in fold.states]:
                break

    def _calls(
        self, definition: Definition, box: Box, only: Sequence[Call[Source]] = ()
    ) -> Iterator[tuple[Call[Source], Box]]:
        """Each call of a Func in `definition`, or `only` these, with the box that it may read."""
        pure = {index: axis for index, axis in zip(definition.indices, box) if index.op is Op.VAR}
        if not volume([*pure.values(), *map(self.steps, definition.rvars)]):
            return
        calls = only or [n for n in walk(definition.expressions) if isinstance(n, Call) and isinstance(n.callee, Func)]
        bound = {index: (axis.start, axis.stop - 1) for index, axis in pure.items()}

        def leaf(node: Node) -> Interval:
            return bound.get(node) or self._leaf(node)

        found = intervals([arg for call in calls for arg in call.args], leaf)
        is_wide = any(hi - lo > _ALWAYS_STORED for lo, hi in (found[arg] for call in calls for arg in call.args))
        tests = tests_around(definition) if is_wide else {}
        for call in calls:
            ends = [narrowed(arg, found[arg], tests.get(call, ()), leaf) for arg in call.args]
            yield call, tuple(range(lo, hi + 1) for lo, hi in ends)

    def _leaf(self, node: Node) -> Interval:
        if isinstance(node, RVarRef):
            steps = self.steps(node)
            return steps.start, max(steps.start, steps.stop - 1)
        if isinstance(node, SizeRef | ParamRef):
            value = self._scalars[node.name].item()
            return value, value
        return (self._values.get((node.callee, node.component)) if isinstance(node, Call) else None) or whole_range(
            node.dtype
        )
