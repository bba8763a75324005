"""Recognises reads that mix the points of a row, as opposed to a stencil's, which stay near the point that is written.

a[y, x] + a[y, (x + 512) % 1024]        a[y, x] - a[y, x ^ 8]        a[y, x] * a[y, 1023 - x]
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod

from ...ir import index as ix
from ...ir.expressions import calls_in
from ...ir.node import Node, Op, walk
from ...lower.analysis.algorithm import Function, Stage
from .estimates import SizeEstimates, point_bytes
from .graph import FuncGraph

_WIDEST_UPSAMPLING = 8


def is_permuted(sizes: SizeEstimates, reader: Stage, func: Function, points: Collection[Sequence[Node]]) -> bool:
    """Whether there are several points, and an index wraps, runs backwards or comes from bit operations."""
    indices = [index for point in points for index in point]
    if len(points) < 2 or calls_in(indices):
        return False
    runs_backwards = any((ix.coefficient_of(index, axis.var) or 0) < 0 for index in indices for axis in reader.axes)
    if not runs_backwards and not any(node.op is Op.MOD or node.is_opaque for node in walk(indices)):
        return False
    # Upsampling picks its taps by a remainder too, but they are neighbours.
    return sizes.points(func) >= sizes.count(reader.axes) or sizes.spread(points, reader.axes) > _WIDEST_UPSAMPLING


def reads_permuted(sizes: SizeEstimates, reader: Stage, func: Function) -> bool:
    return is_permuted(sizes, reader, func, {call.args for call in reader.calls if call.callee is func})


def continues_row_chain(graph: FuncGraph, func: Function, reader: Stage, points: Collection[Sequence[Node]]) -> bool:
    """Whether `func` mixes the points of short rows, and its reader mixes them again.

    The row chain template keeps such a Func in shared memory. Inlined, a chain of them would grow exponentially.
    """
    if (
        reader.number
        or not graph.machine.model.has_fast_shared_memory
        or not is_permuted(graph.sizes, reader, func, points)
    ):
        return False
    definition = func.stages[0]
    if not any(
        reads_permuted(graph.sizes, definition, producer) for producer in {call.callee for call in definition.calls}
    ):
        return False
    mixed = [d for d, indices in enumerate(zip(*points)) if len(set(indices)) > 1 or indices[0].op is not Op.LOCAL]
    length = prod(func.region[d].extent.hi for d in mixed)
    fits = 4 * length * point_bytes(func) <= graph.target.max_shared_bytes
    return fits and graph.sizes.points(func) >= length * graph.machine.compute_units
