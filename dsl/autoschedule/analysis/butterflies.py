"""Butterflies: stages in which several results are computed from the same reads, and a select picks one of them.

    a, b = line[j], line[j + 512]
    out[k, j] = select(k == 0, a + b, a - b)           or, flattened, with k = n // 512 and j = n % 512

A Func gives one value at each point, so this is how a pass of a Fourier or Hadamard transform has to be written.
A thread that took one point would do the whole butterfly and keep one result. One that takes every k, unrolled, does it
once, since the selects fold away and the copies share all the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, walk
from ...lower.analysis.algorithm import Axis, Stage
from ...tiling.integers import ceil_div
from .estimates import fixed_extent

# The pointwise template unrolls a shorter axis anyway, as it does an image's colour planes.
_FEWEST_RESULTS = 5
_MOST_RESULTS = 64


@dataclass(frozen=True)
class Butterfly:
    """The points that share their work lie `stride` apart along `axis`, and there are `results` of them."""

    axis: Axis
    stride: int
    results: int


def as_butterfly(stage: Stage) -> Butterfly | None:
    if stage.number or len(stage.calls) < _FEWEST_RESULTS:
        return None
    # A select with a constant arm only masks a value, and chooses between no results.
    selects = [node.args for node in walk(stage.values) if node.op is Op.SELECT and not node.args[0].is_opaque]
    conditions = [condition for condition, *arms in selects if all(arm.op is not Op.CONST for arm in arms)]
    for axis in stage.axes:
        tests = [condition for condition in conditions if condition.free == {axis.var}]
        extent = fixed_extent(axis)
        if extent is None or axis.span.lo is not ix.ZERO or len(tests) < _FEWEST_RESULTS - 1:
            continue
        for stride in _likely_strides(tests):
            butterfly = Butterfly(axis, stride, ceil_div(extent, stride))
            if _FEWEST_RESULTS <= butterfly.results <= _MOST_RESULTS and _shares_work(stage, butterfly, tests):
                return butterfly
    return None


def _likely_strides(tests: Sequence[Node]) -> list[int]:
    """The numbers that the tests divide the axis by, or compare it with."""
    strides = {1}
    for node in walk(tests):
        if node.op is Op.FLOOR_DIV and node.args[1].op is Op.CONST:
            strides.add(int(node.args[1]))
        elif node.op is Op.NONNEGATIVE:
            offset = ix.split_constant(node.args[0])[1]
            strides.add(-offset if offset < 0 else offset + 1)
    return sorted(stride for stride in strides if stride > 0)


def _shares_work(stage: Stage, butterfly: Butterfly, tests: Sequence[Node]) -> bool:
    """Whether unrolling settles a test for each result, and leaves as many reads that all the results share."""
    result = ix.variable("result", butterfly.results, 1)
    within = ix.variable("within", butterfly.stride, 2) if butterfly.stride > 1 else ix.ZERO
    split = build.substitution({butterfly.axis.var: ix.add(ix.mul(result, butterfly.stride), within)})
    settled = [test for test in map(split, tests) if test.free == {result}]
    common = {(call.callee, call.args) for call in stage.calls if result not in split(call).free}
    return len(settled) >= butterfly.results - 1 and len(common) >= butterfly.results


def stays_butterfly(butterfly: Butterfly, producer: Stage, consumer: Stage, indices: Sequence[Node]) -> bool:
    """Whether a consumer that reads the producer only at `indices` becomes a butterfly too, if that is inlined."""
    axes: dict[Node, Axis] = {axis.var: axis for axis in consumer.axes}
    if consumer.number or len(indices) != len(axes) or set(indices) != set(axes):
        return False
    along = axes[indices[producer.indices.index(butterfly.axis.var)]]
    extent = fixed_extent(along) or 0
    return along.span.lo is ix.ZERO and ceil_div(extent, butterfly.stride) >= _FEWEST_RESULTS
