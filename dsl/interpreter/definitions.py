"""Carrying out a Func's definitions, with as many points and steps at once as keeps their meaning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from pumice.runtime.dtypes import f32
from pumice.runtime.errors import ArgumentError, DefinitionError
from pumice.runtime.format.program import MAX_EXTENT

from ..frontend.func import Definition, Func
from ..ir.expressions import Call
from ..ir.node import Node, Op, make, walk
from .evaluator import ArrayEvaluator, PointValues, merged, unless_clear
from .grid import ValueGrid, chunks, coordinates, strided_view
from .operations import UFUNCS, Data
from .printing import has_prints, print_lines
from .regions import Box, volume

_ASSOCIATIVE = (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)
Point = dict[Node, Data]


def realise(machine: ArrayEvaluator, func: Func, box: Box) -> ValueGrid:
    if volume(box) > MAX_EXTENT:
        raise DefinitionError(
            f"{func.where}: {func.name} is needed at {volume(box):,} points; pu.clamp the indices that it is used at"
        )
    shape = tuple(map(len, box))
    grid = ValueGrid(box, [np.empty(shape, dtype.numpy) for dtype in func.dtypes], [None] * len(func.dtypes))
    first, *updates = func.definitions
    for chunk in chunks(box):
        key = (*[slice(part.start - axis.start, part.stop - axis.start) for part, axis in zip(chunk, box)], ...)
        point = dict(zip(first.indices, coordinates(chunk)))
        print_lines(machine, dict.fromkeys(first.values, np.True_), point)
        for part, value in enumerate(machine.evaluate(first.values, point)):
            grid.arrays[part][key] = value.data
            if value.fault is not None:
                grid.fault_array(part)[key] = value.fault
    if updates and (volume(box) or func.extents is not None):
        machine.grids[func] = grid
        for definition in updates:
            _Update(machine, func, definition).run()
        del machine.grids[func]
    grid.faults = list(map(unless_clear, grid.faults))
    return grid


class _Update:
    def __init__(self, machine: ArrayEvaluator, func: Func, definition: Definition) -> None:
        self.machine, self.func, self.definition = machine, func, definition
        self.grid = machine.grids[func]
        self.ranges = {index: axis for index, axis in zip(definition.indices, self.grid.box) if index.op is Op.VAR}
        self.ranges |= {rvar: machine.regions.steps(rvar) for rvar in definition.rvars}
        reads = [node for node in walk(definition.expressions) if isinstance(node, Call) and node.callee is func]
        # Steps of a loop that each touch only their own slice can't affect each other.
        self.independent = list({
            index: None
            for axis, index in enumerate(definition.indices)
            if index in self.ranges and all(read.args[axis] is index for read in reads)
        })  # fmt: skip
        self.ordered = [rvar for rvar in definition.rvars if rvar not in self.independent]
        self.reads_itself = bool(reads)

    def run(self) -> None:
        if not volume(list(self.ranges.values())):
            return
        self._trim_ragged_rvars()
        is_plain = self.definition.condition.op is Op.CONST and not has_prints(self.definition.values)
        if not self.ordered or not self.reads_itself:
            for point, shape in self._points([*self.independent, *self.ordered]):
                self._assign(point, shape)
        elif self.func.parent is not None and self.func.name.endswith(("_argmax", "_argmin")) and is_plain:
            self._search()
        elif terms := self._reduction_terms():
            self._reduce(terms)
        else:
            for point, shape in self._points(self.independent):
                for step in product(*[self.ranges[rvar] for rvar in self.ordered]):
                    self._assign(point | dict(zip(self.ordered, map(np.int32, step))), shape)

    def _trim_ragged_rvars(self) -> None:
        """No step past the longest extent does anything, and `max` may be far beyond that."""
        for counter, count in [node.args for node in walk((self.definition.condition,)) if node.op is Op.LT]:
            if counter not in self.ranges or count.op is not Op.TRIP_COUNT:
                continue
            points = self._points([loop for loop in self.ranges if loop in count.free])
            extents = [self.machine.evaluate((count,), point)[0] for point, _ in points]
            if all(extent.fault is None for extent in extents):
                self.ranges[counter] = self.ranges[counter][: max([0, *[int(np.max(each.data)) for each in extents]])]

    def _points(self, loops: Sequence[Node]) -> Iterator[tuple[Point, tuple[int, ...]]]:
        for chunk in chunks(tuple(self.ranges[loop] for loop in loops)):
            yield dict(zip(loops, coordinates(chunk))), tuple(map(len, chunk))

    def _evaluate(self, roots: tuple[Node, ...], point: Point) -> tuple[list[Data], Data | None, list[PointValues]]:
        """The offsets to write at, where writing happens (None for everywhere), and the values of `roots`."""
        nodes = self.definition.indices
        condition, *results = self.machine.evaluate((self.definition.condition, *nodes, *roots), point)
        uses = dict.fromkeys((*nodes, *roots), condition.data) | {self.definition.condition: np.True_}
        print_lines(self.machine, uses, point)
        indices, values = results[: len(nodes)], results[len(nodes) :]
        offsets, outside = self.machine.locate(self.grid, nodes, [index.data for index in indices])
        active, fault = condition.data, merged([index.fault for index in indices])
        fault = unless_clear(merged([condition.fault, None if fault is None else fault * active]))
        if fault is not None:
            self._spoil_slices(offsets, fault)
            active = active & (fault == 0)
        if outside is not None:
            if self.func.extents is not None and (active & outside).any():
                raise ArgumentError(
                    f"{self.definition.where}: an update writes outside '{self.func.name}', of shape "
                    f"{tuple(map(len, self.grid.box))}. Make it larger, pu.clamp the index, or guard it with pu.when."
                )
            active = active & ~outside
        return offsets, None if active.all() else active, values

    def _spoil_slices(self, offsets: list[Data], fault: Data) -> None:
        """Where it is unknown what an update writes, all that it could have written is unknown."""
        pure = [index.op is Op.VAR for index in self.definition.indices]
        spoiled = np.zeros([len(axis) if is_pure else 1 for axis, is_pure in zip(self.grid.box, pure)], np.int32)
        flat, fault = np.broadcast_arrays(_flat([at * is_pure for at, is_pure in zip(offsets, pure)], spoiled), fault)
        np.maximum.at(spoiled.reshape(-1), flat.ravel(), fault.ravel())
        for part in range(len(self.grid.arrays)):
            np.maximum(self.grid.fault_array(part), spoiled, out=self.grid.fault_array(part))

    def _assign(self, point: Point, shape: tuple[int, ...]) -> None:
        offsets, active, values = self._evaluate(self.definition.values, point)
        # A value may be a view of an array that an earlier part of the tuple is about to change.
        writes = [(array, np.array(value.data)) for array, value in zip(self.grid.arrays, values)]
        for part, value in enumerate(values):
            if value.fault is not None or self.grid.faults[part] is not None:
                writes.append((self.grid.fault_array(part), np.array(0 if value.fault is None else value.fault)))
        for array, data in writes:
            _store(array, offsets, data, active, shape, None)

    def _search(self) -> None:
        """An argmax or argmin: only each chunk's best step can matter."""
        choose = np.argmax if self.func.name.endswith("max") else np.argmin
        rank = len(self.independent)
        for point, shape in self._points([*self.independent, *self.ordered]):
            term = self.machine.evaluate((self.definition.values[0].args[1],), point)[0]
            if term.fault is not None:
                self._spoil_slices(self._evaluate((), point)[0], term.fault)
            data = term.data.astype(np.float64) if self.func.dtypes[0].is_float else term.data
            kept = shape[:rank] + (1,) * len(self.ordered)
            best = choose(np.broadcast_to(data, shape).reshape(*shape[:rank], -1), axis=-1).ravel()
            # Flat, as NumPy 2.4's unravel_index is wrong for a large array whose last axis has one element.
            for rvar, position in zip(self.ordered, np.unravel_index(best, shape[rank:])):
                point[rvar] = point[rvar].ravel()[position].reshape(kept)
            self._assign(point, kept)

    def _reduction_terms(self) -> list[tuple[Op, Node]] | None:
        """For each part, the operation and the term, if the update is part = operation(part, term)."""
        definition = self.definition
        if any(self.func in node.free for node in (*definition.indices, definition.condition)):
            return None
        found: list[tuple[Op, Node]] = []
        for current, value in zip(self.func.calls(definition.indices), definition.values):
            op, terms = Op.ADD if value.op is Op.SUB else value.op, []
            while op in _ASSOCIATIVE and (value.op is op or (value.op, op) == (Op.SUB, Op.ADD)):
                left, right = value.args
                if value.op is Op.SUB:
                    right = make(Op.NEG, value.dtype, (right,))
                value, term = (left, right) if self.func in left.free else (right, left)
                terms.append(term)
            in_steps = value.dtype.is_float and value.dtype.bits == 16 and len(terms) > 1
            if value is not current or not terms or in_steps or any(self.func in term.free for term in terms):
                return None
            while len(terms) > 1:
                terms.append(make(op, value.dtype, (terms.pop(), terms.pop())))
            found.append((op, terms[0]))
        return found

    def _reduce(self, terms: list[tuple[Op, Node]]) -> None:
        """A schedule may take the steps in any order, so f32 is accumulated in f64: near to what every order gives."""
        grid = self.grid
        totals = [array.astype(np.float64) if array.dtype == f32.numpy else array for array in grid.arrays]
        loops = [*self.independent, *self.ordered]
        if self.independent and len(self.ranges[self.independent[-1]]) > len(self.ranges[self.ordered[-1]]):
            loops.append(loops.pop(len(self.independent) - 1))  # NumPy is fastest with a long last axis
        for point, shape in self._points(loops):
            offsets, active, values = self._evaluate(tuple(term for _, term in terms), point)
            for part, ((op, _), value) in enumerate(zip(terms, values)):
                _store(totals[part], offsets, value.data, active, shape, UFUNCS[op])
                if value.fault is not None:
                    _store(grid.fault_array(part), offsets, value.fault, active, shape, np.maximum)
        grid.arrays = [total.astype(array.dtype, copy=False) for total, array in zip(totals, grid.arrays)]


def _flat(offsets: Sequence[Data], array: Data) -> Data:
    flat = np.int64(0)
    for offset, extent in zip(offsets, array.shape):
        flat = flat * extent + offset
    return flat


def _store(
    array: Data, offsets: list[Data], data: Data, active: Data | None, shape: tuple[int, ...], combine: np.ufunc | None
) -> None:
    """Writes `data` at each active point of `shape` in row-major order, or combines it with what is there."""
    view = strided_view(array, offsets, len(shape)) if array.size else None
    if view is not None and view.shape == shape:
        where = True if active is None else active
        if combine is None:
            np.copyto(view, data, where=where)
        else:
            combine(view, data, out=view, where=where)
        return
    data = np.broadcast_to(data, shape)
    rounds_each_step = array.itemsize == 2 and array.dtype.kind not in "iu"
    if view is not None and combine is not None and active is None and not rounds_each_step:
        axes = tuple(axis for axis, extent in enumerate(view.shape) if extent == 1)
        combine(view, combine.reduce(data, axes, array.dtype, keepdims=True), out=view)
        return
    flat = np.broadcast_to(_flat(offsets, array), shape)
    chosen = ... if active is None else np.broadcast_to(active, shape)
    flat, data = flat[chosen].ravel(), data[chosen].ravel().astype(array.dtype, copy=False)
    if combine is None:
        array.reshape(-1)[flat] = data
    else:
        combine.at(array.reshape(-1), flat, data)
