"""Re-inplacing: finds the writes that turn a buffer or an argument into its next value, so that they need no copy.

Functionalisation spells `cache[layer][:, position] = row` as a new tensor:

    part = index_put(select(cache, 0, layer), position, row); new = select_scatter(cache, part, 0, layer)

From that, this recovers one write, `index_put`, and the view that it goes through. `ops/writes.py` then makes a Func
that updates the array itself. Whatever reads a value between two writes gets the old array with the rows laid over it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pumice as pu

from .editing import RESHAPES, Editor
from .graph import ModelGraph, Operation, TensorValue, argument_key, symbols_in, values_in

_VIEW_OF = {"aten::slice_scatter.default": "slice", "aten::select_scatter.default": "select"}
_PERMUTES = "permute", "transpose", "t"
_SPLITS = "split", "split_with_sizes", "chunk"
WRITES = (
    "slice_scatter", "select_scatter", "index_copy", "index_put", "index_add", "index_fill", "scatter", "scatter_add",
)  # fmt: skip


@dataclass(frozen=True)
class Write:
    operation: Operation
    # What puts its result back, from the innermost out: scatters, and the inverses of reshapes and permutes.
    through: tuple[Operation, ...] = ()


@dataclass(frozen=True)
class WriteChain:
    old: TensorValue
    writes: list[Write]
    readers: list[Operation]  # of the old value
    runs: list[TensorValue]  # the index tensors that count up by one


def write_chains(graph: ModelGraph) -> dict[TensorValue, WriteChain]:
    """For each new value that only writes lead to, those writes in order."""
    editor, chains = Editor(graph), {}
    steps: dict[TensorValue, _Derivation] = {}
    for operation in graph.operations if graph.updates else ():
        if not operation.is_complex and (step := _as_step(operation, steps, editor)):
            steps[operation.result] = step
    for old, new in graph.updates.items():
        if new not in chains and (writes := _writes_between(old, new, steps)):
            indices = [value for write in writes for value in write.operation.inputs[1:]]
            runs = [value for value in indices if _is_run(value, editor)]
            chains[new] = WriteChain(old, writes, editor.readers[old], runs)
    return chains


@dataclass(frozen=True)
class _Derivation:
    """How a value comes from an earlier one of the same shape."""

    earlier: TensorValue
    writes: list[Write]


def _writes_between(old: TensorValue, new: TensorValue, steps: dict[TensorValue, _Derivation]) -> list[Write] | None:
    found: list[Write] = []
    while new is not old:
        if new not in steps:
            return None
        found[:0], new = steps[new].writes, steps[new].earlier
    return found


def _as_step(operation: Operation, steps: dict[TensorValue, _Derivation], editor: Editor) -> _Derivation | None:
    def through(inner: list[Write]) -> list[Write]:
        return [Write(each.operation, (*each.through, operation)) for each in inner]

    if operation.is_one_of(*WRITES):
        for part in _parts_replaced_by(operation, editor):
            if inner := _writes_between(part, operation.arguments["src"], steps):
                return _Derivation(operation.first, through(inner))
        return _Derivation(operation.first, [Write(operation)])
    if not operation.is_one_of(*RESHAPES, *_PERMUTES) or operation.first not in steps:
        return None
    start = operation.first
    while not ((view := editor.producer(start, *RESHAPES, *_PERMUTES)) and _undoes(operation, view)):
        if start not in steps:
            return None
        start = steps[start].earlier
    inner = _writes_between(start, operation.first, steps)
    return _Derivation(view.first, through(inner)) if inner else None


def _parts_replaced_by(scatter: Operation, editor: Editor) -> list[TensorValue]:
    """The views of a scatter's tensor that lie just where it puts its source."""
    if scatter.kind not in _VIEW_OF:
        return []
    found, rank = [], len(scatter.first.shape)
    place = {name: each for name, each in scatter.arguments.items() if name != "src"}
    for view in editor.readers[scatter.first]:
        if view.is_one_of(_VIEW_OF[scatter.kind]) and argument_key(view.arguments) == argument_key(place):
            found.append(view.result)
        if not view.is_one_of("unbind", *_SPLITS) or view.arguments["dim"] % rank != place["dim"] % rank:
            continue
        if view.is_one_of("unbind") and isinstance(place.get("index"), int):
            found.append(view.outputs[place["index"]])
        elif not view.is_one_of("unbind") and place.get("step") == 1 and not symbols_in(view.outputs):
            ends = np.cumsum([0, *[part.shape[place["dim"]] for part in view.outputs]]).tolist()
            found += [
                part for part, *span in zip(view.outputs, ends, ends[1:]) if span == [place["start"], place["end"]]
            ]
    return found


def axis_order(permute: Operation) -> list[int] | None:
    """The axis that each axis of its result comes from, or None if it is no permute."""
    given, axes = permute.arguments, list(range(len(permute.first.shape)))
    if not permute.is_one_of(*_PERMUTES):
        return None
    if permute.is_one_of("permute"):
        return [axes[dim] for dim in given["dims"]]
    if permute.is_one_of("t") or not axes:
        return axes[::-1]
    axes[given["dim0"]], axes[given["dim1"]] = axes[given["dim1"]], axes[given["dim0"]]
    return axes


def _undoes(later: Operation, view: Operation) -> bool:
    if later.result.shape != view.first.shape or len({view.first.dtype, view.result.dtype, later.result.dtype}) > 1:
        return False
    first, second = axis_order(view), axis_order(later)
    if first is None or second is None:
        return first is second
    return [first[axis] for axis in second] == sorted(first)


def index_operands(write: Operation) -> list[tuple[TensorValue, int, bool]]:
    """Each tensor of indices of a write, with its axis and whether negative ones count from the end."""
    given = write.arguments
    if not write.is_one_of("index_put"):
        index, wraps = given.get("index"), write.is_one_of("index_fill")
        return (
            [(index, given["dim"], wraps)]
            if isinstance(index, TensorValue) and index.shape and write.first.shape
            else []
        )
    found = [(each, axis, True) for axis, each in enumerate(given["indices"]) if each is not None]
    return [] if any(each.dtype in (pu.bool_, pu.u8) for each, _, _ in found) else found


def with_indices_first(graph: ModelGraph, writes: Collection[Operation]) -> list[Operation]:
    """The operations, starting with those that compute the writes' indices by integer arithmetic on what was given."""
    given, ready = symbols_in(graph.inputs), {*values_in(graph.inputs), *graph.state}
    movable = []
    for operation in graph.operations:
        is_plain = operation.has_schema and not operation.is_random and operation not in writes
        is_ready = all(each in ready or each.constant is not None for each in operation.inputs)
        is_integer = operation.outputs and not any(each.dtype.is_float for each in operation.outputs)
        if is_plain and is_ready and is_integer and symbols_in([operation.arguments, operation.result]) <= given:
            movable.append(operation)
            ready.update(operation.outputs)
    needed, first = {index for write in writes for index, _, _ in index_operands(write)}, dict[Operation, None]()
    for operation in reversed(movable):
        if not needed.isdisjoint(operation.outputs):
            first[operation] = None
            needed.update(operation.inputs)
    return [*reversed(first), *[each for each in graph.operations if each not in first]]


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
