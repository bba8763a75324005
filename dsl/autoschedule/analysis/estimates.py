"""Size estimates and access analysis: likely numbers for symbolic extents, strides and footprints.

Strides and footprints are found by sampling. The indices of a read are evaluated at a point in the middle of a stage,
and at its neighbours, which sees through clamps, divisions and views alike. In this read, one step along y moves
dimension 0 by 2, and a tile of 2 × 8 points touches 4 elements:

    image[clamp(2 * y, 0, H - 1), x // 4]

Sampling only guides choices. Whatever makes a schedule legal is checked symbolically.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import log2, prod
from typing import Any, NamedTuple

import numpy as np

from ...frontend.derived import formula_of
from ...frontend.sources import Source
from ...ir.expressions import Const, ParamRef, SizeRef, Sum
from ...ir.node import Node, Op, index_type
from ...lower.analysis.algorithm import Algorithm, Axis, Function

DEFAULT_SIZE = 1024
DEFAULT_PARAM = 8
TYPICAL_ELEMENTS = 1 << 23  # In one argument.
TYPICAL_ITERATIONS = 1 << 35  # In one update.
_LONGEST_PERIOD = 1024
_HASH_PRIME = 1_000_003
# These work on Python integers and NumPy arrays alike. A zero divisor counts as 1.
_BINARY: dict[Op, Callable[[Any, Any], Any]] = {
    Op.FLOOR_DIV: lambda a, b: a // (b + (b == 0)),
    Op.MOD: lambda a, b: a % (b + (b == 0)),
    Op.MIN: lambda a, b: a + (b - a) * (b < a),
    Op.MAX: lambda a, b: a + (b - a) * (b > a),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
}


class IndexSampler:
    """Evaluates index expressions, given the values of their variables as integers or arrays."""

    def __init__(self, sizes: Mapping[str, int], variables: Mapping[Node, Any]) -> None:
        self._sizes, self._variables, self._known = sizes, variables, dict(variables)

    def __call__(self, node: Node) -> Any:
        if isinstance(node, Const):
            return int(node.value)
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: Node) -> Any:
        op = node.op
        if isinstance(node, SizeRef):
            return self._sizes.get(node.name, min(DEFAULT_SIZE, node.hi))
        if (formula := formula_of(node)) and (sizes := [each for each in formula.free if isinstance(each, SizeRef)]):
            return max(map(self, sizes))  # A Size that is scaled is taken to stay about the same.
        if isinstance(node, ParamRef):
            return self._sizes.get(node.name, min(DEFAULT_PARAM, node.hi))
        if isinstance(node, Sum):
            return sum(self(atom) * weight for atom, weight in zip(node.args, node.coefficients)) + node.constant
        if node.is_opaque:
            # The data is unknown, so it is modelled as a hash of the variables that it depends on.
            values = (value for var, value in self._variables.items() if var in node.free)
            seed = node.order[1] % _HASH_PRIME
            return reduce(lambda hashed, value: (hashed * 8191 + value * 127) % _HASH_PRIME, values, seed)
        args = [self(arg) for arg in node.args]
        if op is Op.PRODUCT:
            return prod(args)
        if op is Op.NONNEGATIVE:
            return args[0] >= 0
        if op is Op.SELECT and node.dtype is index_type:
            return args[2] + (args[1] - args[2]) * args[0]
        return _BINARY[op](*args) if op in _BINARY else max(node.lo, 0)


def typical_sizes(algorithm: Algorithm, known: Mapping[str, int]) -> dict[str, int]:
    """The `known` estimates, and a guess for every other Size.

    The unknown axes of each argument get equal extents, such that it has about TYPICAL_ELEMENTS: a (3, "H", "W") image
    is taken to be 1792 × 1792. The guesses are then halved until no update has more than TYPICAL_ITERATIONS.
    """
    pipeline, guesses = algorithm.pipeline, dict[str, int]()
    for array in (*pipeline.inputs, *pipeline.outputs):
        extents = (array.extents or ()) if isinstance(array, Source) else ()
        unknown_axes = [names for names in map(_size_names, extents) if not names <= known.keys()]
        elements = prod(int(extent) if extent.op is Op.CONST else known.get(str(extent), 1) for extent in extents)
        for name in set().union(*unknown_axes):
            side = max((TYPICAL_ELEMENTS / max(elements, 1)) ** (1 / len(unknown_axes)), 8)
            unit = 1 << int(log2(side)) - 2  # A round number lets tiles divide it, as they would a real size.
            guesses[name] = min(round(side / unit) * unit, pipeline.sizes[name].hi, guesses.get(name, TYPICAL_ELEMENTS))
    updates = [stage for func in algorithm.functions.values() for stage in func.stages[1:]] if guesses else []
    for update in updates:
        names = {name for axis in update.axes for name in _size_names(axis.span.extent)} & guesses.keys() - known.keys()
        while (
            any(guesses[name] > 8 for name in names)
            and SizeEstimates(guesses | dict(known)).count(update.axes) > TYPICAL_ITERATIONS
        ):
            guesses |= {name: max(guesses[name] // 2, 1) for name in names}
    return guesses | dict(known)


def estimated_work(algorithm: Algorithm, known: Mapping[str, int]) -> int:
    """The iterations of all the updates, which is where the work of a model lies."""
    sizes = SizeEstimates(typical_sizes(algorithm, known))
    return sum(sizes.count(stage.axes) for func in algorithm.functions.values() for stage in func.stages[1:])


def _size_names(extent: Node) -> set[str]:
    return {each.name for each in extent.free if each.op is Op.SIZE}


class Stride(NamedTuple):
    """How an access moves along an axis: after each `period` steps, each of these dimensions moves by so much."""

    moves: dict[int, int]
    period: int = 1


class SizeEstimates:
    """The likely extents, strides and footprints, given the likely values of the pipeline's Sizes and Params."""

    def __init__(self, estimates: Mapping[str, int]) -> None:
        self._estimates = estimates
        self._evaluate = IndexSampler(estimates, {})
        self._counts: dict[Axis | Function, int] = {}
        self._neighbours: dict[Axis, list[IndexSampler]] = {}  # The middle of a stage, and one step along the axis.

    def extent(self, axis: Axis) -> int:
        if axis not in self._counts:
            self._counts[axis] = max(self._evaluate(axis.span.hi) - self._evaluate(axis.span.lo) + 1, 1)
        return self._counts[axis]

    def count(self, axes: Iterable[Axis]) -> int:
        """The iterations of a loop nest over these axes."""
        return prod(map(self.extent, axes))

    def shape(self, func: Function) -> list[int]:
        return [max(self._evaluate(span.hi) - self._evaluate(span.lo) + 1, 1) for span in func.region]

    def points(self, func: Function) -> int:
        if func not in self._counts:
            self._counts[func] = prod(self.shape(func))
        return self._counts[func]

    def bytes(self, func: Function) -> int:
        return self.points(func) * point_bytes(func)

    def stride(self, indices: Sequence[Node], axes: Sequence[Axis], along: Axis) -> Stride:
        """How these indices move along one of a stage's `axes`. Those that stay are left out."""
        moving = [d for d, index in enumerate(indices) if along.var in index.free]
        if all(indices[d] is along.var for d in moving):
            return Stride(dict.fromkeys(moving, 1))
        if along not in self._neighbours:
            middle = self._middle(axes)
            points = [middle | {along.var: middle[along.var] + step} for step in (0, 1)]
            self._neighbours[along] = [IndexSampler(self._estimates, point) for point in points]
        here, there = self._neighbours[along]
        moves = {d: move for d in moving if (move := there(indices[d]) - here(indices[d]))}
        return Stride(moves) if moves else self._slow_stride({d: indices[d] for d in moving}, axes, along)

    def _slow_stride(self, indices: Mapping[int, Node], axes: Sequence[Axis], along: Axis) -> Stride:
        """For indices that stay still at most steps, as k // 8 does. Their commonest move counts, and not a carry."""
        count = min(self.extent(along), 2 * _LONGEST_PERIOD)
        first = self._evaluate(along.span.lo) + (self.extent(along) - count) // 2
        sample = IndexSampler(self._estimates, self._middle(axes) | {along.var: first + np.arange(count)})
        steps = np.diff([np.broadcast_to(sample(index), count) for index in indices.values()]).T
        changes = np.flatnonzero(steps.any(axis=1))
        if not len(changes):
            return Stride({}, count)
        ((move, _),) = Counter(map(tuple, steps[changes].tolist())).most_common(1)
        period = int(np.median(np.diff(changes))) if len(changes) > 1 else max(count // 2, 1)
        return Stride({d: distance for d, distance in zip(indices, move) if distance}, period)

    def footprint(self, reads: Iterable[Sequence[Node]], axes: Sequence[Axis], tile: Mapping[Axis, int]) -> int:
        """How many distinct elements these reads of one Func touch, over a tile in the middle of a stage."""
        variables = self._middle(axes)
        for axis, offsets in zip(tile, np.indices(tuple(tile.values()), sparse=True)):
            covers_axis = tile[axis] >= self.extent(axis)
            variables[axis.var] = offsets + (self._evaluate(axis.span.lo) if covers_axis else variables[axis.var])
        sample, elements = IndexSampler(self._estimates, variables), set[int]()
        for indices in reads:
            hashed = reduce(lambda hashed, index: (hashed * _HASH_PRIME + sample(index)) % (1 << 42), indices, 0)
            elements.update(hashed.ravel().tolist() if isinstance(hashed, np.ndarray) else (hashed,))
        return len(elements)

    def spread(self, reads: Iterable[Sequence[Node]], axes: Sequence[Axis]) -> int:
        """How far apart these reads of one Func get along any dimension, at a few places all over a stage."""
        shares = np.linspace(0, 1, 7)
        places = {axis: self._evaluate(axis.span.lo) + (shares * (self.extent(axis) - 1)).astype(int) for axis in axes}
        sample = self.sampler(places)
        spreads = (np.ptp(np.broadcast_arrays(*map(sample, indices)), axis=0).max() for indices in zip(*reads))
        return int(max(spreads, default=0))

    def sampler(self, places: Mapping[Axis, Any]) -> IndexSampler:
        """Evaluates indices at these places along each axis, which may be arrays."""
        return IndexSampler(self._estimates, {axis.var: place for axis, place in places.items()})

    def _middle(self, axes: Iterable[Axis]) -> dict[Node, Any]:
        """A point that is far from every boundary, and aligned as a tile's corner would be."""

        def offset(extent: int) -> int:
            return extent // 16 * 8 if extent >= 16 else (extent - 1) // 2

        return {axis.var: self._evaluate(axis.span.lo) + offset(self.extent(axis)) for axis in axes}


def fixed_extent(axis: Axis) -> int | None:
    """The extent if it is a constant, and so no estimate."""
    extent = axis.span.extent
    return int(extent) if extent.op is Op.CONST else None


def point_bytes(func: Function) -> int:
    return sum(dtype.itemsize for dtype in func.dtypes)
