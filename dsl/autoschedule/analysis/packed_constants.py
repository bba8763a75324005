"""Finds the Funcs that only unpack a large constant, as dequantising a weight does. They are always inlined.

    weight[n, k] = cast(f32, (words[n, k // 8] >> k % 8 * 4) & 15) * scales[n, k // 32]

Storing one would write the whole unpacked weight at every call, and need the memory that packing was meant to save.
"""

from __future__ import annotations

from ...frontend.sources import Constant
from ...lower.analysis.algorithm import Function
from ..machine import count_operations
from .graph import FuncGraph

_MIN_POINTS = 4096
_MAX_POINTS_PER_ELEMENT = 32  # of the largest constant behind it
_MAX_OPERATIONS = 48


def unpacking_funcs(graph: FuncGraph) -> set[Function]:
    # For each constant, and each Func that reads only constants: the largest one's points, and a point's arithmetic.
    behind = {func: (graph.sizes.points(func), 0) for func in graph.consumers if isinstance(func.source, Constant)}
    found = set()
    for func in graph.funcs:
        stage, *updates = func.stages
        if updates or not stage.calls or any(call.callee not in behind for call in stage.calls):
            continue
        largest = max(behind[call.callee][0] for call in stage.calls)
        operations = count_operations(stage.values) + sum(behind[call.callee][1] for call in stage.calls)
        behind[func] = largest, operations
        if (
            _MIN_POINTS <= graph.sizes.points(func) <= _MAX_POINTS_PER_ELEMENT * largest
            and operations <= _MAX_OPERATIONS
        ):
            found.add(func)
    return found
