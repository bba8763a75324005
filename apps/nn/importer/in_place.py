"""Re-inplacing: finds the writes that turn a buffer or an argument into its next value, so that they need no copy.

Functionalisation spells `cache[layer][:, position] = row` as a new tensor:

    part = index_put(select(cache, 0, layer), position, row); new = select_scatter(cache, part, 0, layer)

From that, this recovers one write, `index_put`, and the view that it goes through. `ops/writes.py` then makes a Func
that updates the array itself. Whatever reads a value between two writes gets the old array with the rows laid over it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .editing import Editor
from .graph import ModelGraph, Operation, TensorValue, argument_key

_VIEW_OF = {"aten::slice_scatter.default": "slice", "aten::select_scatter.default": "select"}
WRITES = "slice_scatter", "select_scatter", "index_copy", "index_put", "scatter", "index_add"


@dataclass(frozen=True)
class Write:
    operation: Operation
    through: tuple[Operation, ...] = ()  # the scatters that put its result back, from the innermost out


@dataclass(frozen=True)
class WriteChain:
    old: TensorValue
    writes: list[Write]
    readers: list[Operation]  # of the old value
    runs: list[TensorValue]  # the index tensors that count up by one


def write_chains(graph: ModelGraph) -> dict[TensorValue, WriteChain]:
    """For each new value that only writes lead to, those writes in order."""
    editor, chains = Editor(graph), {}
    for old, new in graph.updates.items():
        if new not in chains and (writes := _writes_between(old, new, editor)):
            indices = [value for write in writes for value in write.operation.inputs[1:]]
            runs = [value for value in indices if _is_run(value, editor)]
            chains[new] = WriteChain(old, writes, editor.readers[old], runs)
    return chains


def _writes_between(old: TensorValue, new: TensorValue, editor: Editor) -> list[Write] | None:
    found: list[Write] = []
    while new is not old:
        operation = editor.producer(new, *WRITES)
        if operation is None or operation.is_complex:
            return None
        found[:0] = _writes_inside(operation, editor) or [Write(operation)]
        new = operation.first
    return found


def _writes_inside(scatter: Operation, editor: Editor) -> list[Write] | None:
    """The writes, if what a scatter puts back is the same view of the same tensor, with some elements changed."""
    if scatter.kind not in _VIEW_OF:
        return None
    place = {name: each for name, each in scatter.arguments.items() if name != "src"}
    for view in editor.readers[scatter.first]:
        is_same_view = view.is_one_of(_VIEW_OF[scatter.kind]) and argument_key(view.arguments) == argument_key(place)
        if is_same_view and (inner := _writes_between(view.result, scatter.arguments["src"], editor)):
            return [Write(each.operation, (*each.through, scatter)) for each in inner]
    return None


def _is_run(positions: TensorValue, editor: Editor) -> bool:
    """Whether `positions` is `arange(n) + start`, for a single start."""
    total = editor.producer(positions, "add")
    if total is None or len(positions.shape) != 1 or len(total.inputs) != 2 or total.arguments.get("alpha", 1) != 1:
        return False
    for steps, start in (total.inputs, total.inputs[::-1]):
        is_single = start.shape in ((), (1,)) and start.dtype == positions.dtype
        if is_single and steps.shape == positions.shape and _counts_from_zero(steps, editor):
            return True
    return False


def _counts_from_zero(steps: TensorValue, editor: Editor) -> bool:
    if steps.array is not None:
        return np.array_equal(steps.array, np.arange(steps.array.size))
    counting = editor.producer(steps, "arange")
    return counting is not None and counting.arguments.get("start", 0) == 0 and counting.arguments.get("step", 1) == 1
