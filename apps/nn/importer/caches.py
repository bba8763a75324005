"""Makes attention over a cache cost the keys that are in use. A model says which those are in one of two ways.

    attention(q, keys[:n], values[:n])    becomes    cached_attention(q, keys, values, length=n)
    attention(q, keys, values, mask)      becomes    cached_attention(q, keys, values, mask, *visible_keys(mask))

Afterwards no shape depends on n. So it may be a number that only the device knows, and no dispatch changes as it grows.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import pumice as pu

from .editing import RESHAPES, Editor, apply_rule, derived, reshaping
from .folding import merge_duplicates
from .graph import (
    CASTS,
    ModelGraph,
    Operation,
    OperatorSchema,
    Symbolic,
    TensorValue,
    map_leaves,
    symbols_in,
    values_in,
)
from .in_place import WRITES

# Each element of their result comes from one place along the keys' axis, and stays at that place.
_VIEWS = ("transpose", "permute", "mT", "select", "slice", "narrow", "expand", "repeat_interleave", "clone", *CASTS)
_MASK_MAKERS = (
    "arange", "ones", "zeros", "full", "tril", "triu", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "where",
    "masked_fill", "logical_not", "bitwise_not", "logical_and", "bitwise_and", "__and__",
)  # fmt: skip
_FEW_QUERIES = 8


def attend_to_used_keys(graph: ModelGraph) -> None:
    given = graph.operations
    # A length that a tensor's own shape gives is better left in the shapes, where it lets the grid shrink.
    numbers = [*graph.inputs, *[each.result for each in given]]
    positions = symbols_in([each for each in numbers if isinstance(each, Symbolic)]) - symbols_in(
        values_in(graph.inputs)
    )
    apply_rule(graph, partial(_narrowed_attention, positions))
    apply_rule(graph, partial(_masked_attention, graph))
    if graph.operations is not given:
        merge_duplicates(graph)


def _attention_arguments(operation: Operation) -> dict[str, Any] | None:
    """Those of `cached_attention`, if the operation is attention of a form that it can take over."""
    given = operation.arguments
    found: dict[str, Any]
    if operation.is_one_of("pumice::attention"):
        found = given | {"causal": False, "zero_masked_rows": False}
    elif operation.is_one_of("scaled_dot_product_attention") and not operation.is_random:
        found = {name: given[name] for name in ("query", "key", "value")}
        found |= {"mask": given.get("attn_mask"), "scale": given.get("scale"), "causal": given.get("is_causal", False)}
        found["zero_masked_rows"] = True
    else:
        return None
    operands = found["query"], found["key"], found["value"]
    if any(each.dtype not in (pu.f32, pu.f16, pu.bf16) or 0 in each.shape for each in operands):
        return None
    if symbols_in([found["scale"], *[(each.shape[-3:-2], each.shape[-1]) for each in operands]]):
        return None
    if found["mask"] is not None and found["mask"].dtype not in (pu.bool_, pu.f32, pu.f16, pu.bf16):
        return None
    return found if found["scale"] is not None else found | {"scale": operands[0].shape[-1] ** -0.5}


def _cached_attention(origin: Operation, arguments: dict[str, Any], **used_keys: Any) -> Operation:
    given = arguments | {"first": None, "end": None, "length": None} | used_keys
    schema = OperatorSchema(integers=frozenset({"length"}))
    return Operation(origin.name, "pumice::cached_attention.default", given, origin.result, origin.where, schema)


def _masked_attention(graph: ModelGraph, operation: Operation, editor: Editor) -> list[Operation] | None:
    if (given := _attention_arguments(operation)) is None:
        return None
    mask, queries, room = given["mask"], given["query"].shape[-2], given["key"].shape[-2]
    source = given["key"]
    while view := editor.producer(source, *_VIEWS, *RESHAPES):
        source = view.first
    is_kept_by_caller = source in graph.inputs and isinstance(queries, int) and queries < _FEW_QUERIES
    is_cache = source in graph.state or is_kept_by_caller or _is_version_of_state(source, graph, editor)
    if not is_cache or queries == room:
        return None
    if mask is None or mask.shape[-1:] != (room,):
        return [_cached_attention(operation, given)] if given["causal"] else None
    if given["causal"] or (is_kept_by_caller and mask.constant is not None):
        return None
    bounds = [TensorValue(f"{mask.name}_{role}", pu.i32, mask.shape[:-1]) for role in ("first", "end")]
    visible = Operation(f"{mask.name}_visible", "pumice::visible_keys.default", {"mask": mask}, bounds, operation.where)
    return [visible, _cached_attention(operation, given, first=bounds[0], end=bounds[1])]


def _is_version_of_state(value: TensorValue, graph: ModelGraph, editor: Editor) -> bool:
    """Whether it is a buffer or an argument, after some writes to it."""
    write = editor.producer(value, *WRITES)
    while write and (earlier := editor.producer(write.first, *WRITES, "select")):
        write = earlier
    return write is not None and (write.first in graph.state or write.first in graph.inputs)


def _narrowed_attention(positions: set[Any], operation: Operation, editor: Editor) -> list[Operation] | None:
    if (given := _attention_arguments(operation)) is None:
        return None
    length, source = given["key"].shape[-2], given["key"]
    if symbols_in(length).isdisjoint(positions) or length in given["query"].shape:
        return None
    while length in source.shape and (view := editor.producer(source, *_VIEWS, *RESHAPES)):
        narrowed, source = source, view.first
    if length in source.shape or len(source.shape) != len(narrowed.shape):
        return None
    room = source.shape[narrowed.shape.index(length)]
    widener = _Widener(editor, length, room)
    whole = {name: widener.widened(given[name]) for name in ("key", "value", "mask") if given[name] is not None}
    if not isinstance(room, int) or None in whole.values():
        return None
    return [*widener.steps, _cached_attention(operation, given | whole, length=length)]


class _Widener:
    """Rebuilds tensors that have an axis of `length` with an axis of `room`. Their first elements stay the same."""

    def __init__(self, editor: Editor, length: Symbolic, room: int) -> None:
        self._editor, self._length, self._room = editor, length, room
        self.steps: list[Operation] = []

    def widened(self, value: TensorValue) -> TensorValue | None:
        if self._length not in value.shape:
            return value
        operation = self._editor.producer(value, *_VIEWS, *RESHAPES, *_MASK_MAKERS)
        if operation is None or value.shape.count(self._length) > 1:
            return None
        result = TensorValue(f"{value.name}_whole", value.dtype, tuple(self._with_room(value.shape)))
        step = self._widened_step(operation, result)
        if step is None:
            return None
        self.steps.append(step)
        return result

    def _with_room(self, extents: Any) -> Any:
        return map_leaves(lambda extent: self._room if extent == self._length else extent, extents)

    def _widened_step(self, operation: Operation, result: TensorValue) -> Operation | None:
        given, source, axis = operation.arguments, operation.first, operation.result.shape.index(self._length)
        if operation.is_one_of("slice", "narrow") and given["dim"] % len(result.shape) == axis:
            is_prefix = given["start"] in (0, None) and given.get("step", 1) == 1
            if not is_prefix or not isinstance(source.shape[axis], int) or source.shape[axis] < result.shape[axis]:
                return None
            prefix = {"self": source, "dim": axis, "start": 0, "end": self._room, "step": 1}
            return derived(operation, "aten::slice.Tensor", prefix, result)
        if operation.is_one_of("arange"):
            is_plain = given["end"] == self._length and given.get("start", 0) == 0 and given.get("step", 1) == 1
            return replace(operation, arguments=given | {"end": self._room}, result=result) if is_plain else None
        wide = {value: self.widened(value) for value in operation.inputs}
        if None in wide.values():
            return None
        if operation.is_one_of(*RESHAPES, "repeat_interleave") and not self._keeps_axis(operation, axis):
            return None
        if operation.is_one_of(*RESHAPES):
            return reshaping(operation, wide[source] or source, result)
        arguments = map_leaves(lambda leaf: wide[leaf] if isinstance(leaf, TensorValue) else leaf, given)
        sizes = {"size": self._with_room(given["size"])} if "size" in given else {}
        return replace(operation, arguments=arguments | sizes, result=result)

    def _keeps_axis(self, operation: Operation, axis: int) -> bool:
        before, after = operation.first.shape, operation.result.shape
        if self._length not in before or operation.first.dtype != operation.result.dtype:
            return False
        inner = before[before.index(self._length) + 1 :], after[axis + 1 :]
        if operation.is_one_of("repeat_interleave"):
            return len(operation.inputs) == 1 and len(inner[0]) == len(inner[1])
        return not symbols_in(inner) and math.prod(inner[0]) == math.prod(inner[1])
