"""Numbers for symbolic things: the likely sizes, and where the reads of a typical point fall.

Evaluating indices at a few points sees through clamps, divisions and views alike. It guides choices only: whatever
makes a schedule legal is checked symbolically.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import log2, prod
from typing import Any

import numpy as np

from ...ir.node import Node, Op, index_type
from ...lower.analysis.fields import Algorithm, Axis, Field

DEFAULT_SIZE = 1024
TYPICAL_ELEMENTS = 1 << 23
TYPICAL_STEPS = 1 << 35
DEFAULT_PARAM = 8
_SCATTER = 1_000_003  # spreads values that should not meet by chance
_BINARY: dict[Op, Callable[[Any, Any], Any]] = {
    Op.FLOOR_DIV: lambda a, b: a // (b + (b == 0)),
    Op.MOD: lambda a, b: a % (b + (b == 0)),
    Op.MIN: lambda a, b: a + (b - a) * (b < a),
    Op.MAX: lambda a, b: a + (b - a) * (b > a),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
}


class Sample:
    """The values of index expressions, given those of their variables as integers or arrays."""

    def __init__(self, sizes: Mapping[str, int], variables: Mapping[Node, Any]) -> None:
        self._sizes, self._known = sizes, dict(variables)
        self._variables = variables

    def __call__(self, node: Node) -> Any:
        if node.op is Op.CONST:
            return int(node.value)
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: Node) -> Any:
        op = node.op
        if op is Op.SIZE:
            return self._sizes.get(node.value.name, min(DEFAULT_SIZE, node.hi))
        if op is Op.PARAM:
            return self._sizes.get(node.value.name, min(DEFAULT_PARAM, node.hi))
        if op is Op.SUM:
            return sum(self(atom) * weight for atom, weight in zip(node.args, node.value[0])) + node.value[1]
        if node.is_opaque:  # data: some value that changes with every variable that it depends on
            moving = (at for var, at in self._variables.items() if var in node.free)
            return reduce(lambda mixed, at: (mixed * 8191 + at * 127) % _SCATTER, moving, node.order[1] % _SCATTER)
        args = [self(arg) for arg in node.args]
        if op is Op.PRODUCT:
            return prod(args)
        if op is Op.NONNEGATIVE:
            return args[0] >= 0
        if op is Op.SELECT and node.dtype is index_type:
            return args[2] + (args[1] - args[2]) * args[0]
        return _BINARY[op](*args) if op in _BINARY else max(node.lo, 0)


def typical_sizes(algorithm: Algorithm, known: Mapping[str, int]) -> dict[str, int]:
    """`known`, and for each other Size the most that keeps the arguments and the work to a usual size."""
    pipeline, found = algorithm.pipeline, dict[str, int]()
    for array in (*pipeline.inputs, *pipeline.outputs):
        extents = getattr(array, "extents", None) or ()
        sizes = [[each.value.name for each in extent.free if each.op is Op.SIZE] for extent in extents]
        open_axes = [names for names in sizes if not known.keys() >= set(names)]
        fixed = [extent.value if extent.op is Op.CONST else known.get(str(extent), 1) for extent in extents]
        for name in {name for names in open_axes for name in names}:
            side = max((TYPICAL_ELEMENTS / max(prod(fixed), 1)) ** (1 / len(open_axes)), 8)
            unit = 1 << int(log2(side)) - 2  # so that it is a round number
            found[name] = min(round(side / unit) * unit, pipeline.sizes[name].hi, found.get(name, TYPICAL_ELEMENTS))
    for stage in (stage for field in algorithm.fields.values() for stage in field.stages if found and stage.number):
        extents = [axis.span.extent for axis in stage.axes]
        names = {each.value.name for extent in extents for each in extent.free if each.op is Op.SIZE} & found.keys()
        names -= known.keys()
        while any(found[name] > 8 for name in names) and Sizes(found | dict(known)).count(stage.axes) > TYPICAL_STEPS:
            found |= {name: max(found[name] // 2, 1) for name in names}
    return found | dict(known)


class Sizes:
    """Estimates of extents, from those of the pipeline's Sizes and Params."""

    def __init__(self, estimates: Mapping[str, int]) -> None:
        self._estimates = estimates
        self._host = Sample(estimates, {})
        self._extents: dict[object, int] = {}
        self._steps: dict[Axis, list[Sample]] = {}  # before and after a step from the middle of its stage

    def extent(self, axis: Axis) -> int:
        if axis not in self._extents:
            self._extents[axis] = max(self._host(axis.span.hi) - self._host(axis.span.lo) + 1, 1)
        return self._extents[axis]

    def count(self, axes: Iterable[Axis]) -> int:
        return prod(map(self.extent, axes))

    def shape(self, field: Field) -> list[int]:
        return [max(self._host(span.hi) - self._host(span.lo) + 1, 1) for span in field.region]

    def points(self, field: Field) -> int:
        if field not in self._extents:
            self._extents[field] = prod(self.shape(field))
        return self._extents[field]

    def bytes(self, field: Field) -> int:
        return self.points(field) * sum(dtype.itemsize for dtype in field.dtypes)

    def _middle(self, axes: Iterable[Axis]) -> dict[Node, Any]:
        def offset(extent: int) -> int:
            return extent // 16 * 8 if extent >= 16 else (extent - 1) // 2

        return {axis.var: self._host(axis.span.lo) + offset(self.extent(axis)) for axis in axes}

    def movement(self, indices: Sequence[Node], axes: Sequence[Axis], along: Axis) -> dict[int, int]:
        """How far each index that moves does so with one step along an axis."""
        moving = [d for d, index in enumerate(indices) if along.var in index.free]
        if all(indices[d] is along.var for d in moving):
            return dict.fromkeys(moving, 1)
        if along not in self._steps:
            middle = self._middle(axes)
            self._steps[along] = [Sample(self._estimates, middle | {along.var: middle[along.var] + n}) for n in (0, 1)]
        here, there = self._steps[along]
        return {d: step for d in moving if (step := there(indices[d]) - here(indices[d]))}

    def footprint(self, reads: Iterable[Sequence[Node]], axes: Sequence[Axis], tile: Mapping[Axis, int]) -> int:
        """How many distinct points these reads of one Func touch, over a tile in the middle of a stage."""
        variables = self._middle(axes)
        for axis, steps in zip(tile, np.indices(tuple(tile.values()), sparse=True)):
            whole = tile[axis] >= self.extent(axis)
            variables[axis.var] = steps + (self._host(axis.span.lo) if whole else variables[axis.var])
        sample, places = Sample(self._estimates, variables), set[int]()
        for indices in reads:
            place = reduce(lambda place, index: (place * _SCATTER + sample(index)) % (1 << 42), indices, 0)
            places.update(place.ravel().tolist() if isinstance(place, np.ndarray) else (place,))
        return len(places)


def fixed_extent(axis: Axis) -> int | None:
    extent = axis.span.extent
    return extent.value if extent.op is Op.CONST else None
