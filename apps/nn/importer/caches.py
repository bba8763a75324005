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

from .adjusted_attention import adjusted_attention
from .editing import RESHAPES, Editor, apply_rule, derived, reshaping
from .folding import merge_duplicates
from .graph import (
    CASTS,
    ModelGraph,
    Operation,
    OperatorSchema,
    Symbolic,
    TensorValue,
    broadcast_shape,
    map_leaves,
    symbols_in,
    values_in,
)
from .in_place import WRITES

# Each element of their result comes from one place along the keys' axis, and stays at that place.
_VIEWS = (
    "transpose", "permute", "mT", "select", "slice", "narrow", "expand", "repeat", "repeat_interleave", "clone", *CASTS,
)  # fmt: skip
_MASK_MAKERS = (
    "arange", "ones", "zeros", "full", "tril", "triu", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "where",
    "masked_fill", "logical_not", "bitwise_not", "logical_and", "bitwise_and", "__and__",
)  # fmt: skip
_DEQUANTISING = "mul", "div", "add", "sub"
_FEW_QUERIES = 8
_FLOAT_TYPES = pu.f32, pu.f16, pu.bf16


def attend_to_used_keys(graph: ModelGraph) -> None:
    given = graph.operations
    # A length that a tensor's own shape gives is better left in the shapes, where it lets the grid shrink.
    numbers = [*graph.inputs, *[each.result for each in given]]
    positions = symbols_in([each for each in numbers if isinstance(each, Symbolic)]) - symbols_in(
        values_in(graph.inputs)
    )
    apply_rule(graph, partial(_adjusted_attention, graph, positions))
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
    if any(each.dtype not in _FLOAT_TYPES or 0 in each.shape for each in operands):
        return None
    if symbols_in([found["scale"], *[(each.shape[-3:-2], each.shape[-1]) for each in operands]]):
        return None
    if found["mask"] is not None and found["mask"].dtype not in (pu.bool_, *_FLOAT_TYPES):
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
    if (cache := _cache_behind(given["key"], queries, graph, editor)) is None or queries == room:
        return None
    if mask is None or mask.shape[-1:] != (room,):
        return [_cached_attention(operation, given)] if given["causal"] else None
    if given["causal"] or (cache in graph.inputs and mask.constant is not None):
        return None
    visible = _visible_keys(operation, mask)
    return [visible, _cached_attention(operation, given, first=visible.result[0], end=visible.result[1])]


def _visible_keys(origin: Operation, mask: TensorValue) -> Operation:
    bounds = [TensorValue(f"{mask.name}_{role}", pu.i32, mask.shape[:-1]) for role in ("first", "end")]
    return Operation(f"{mask.name}_visible", "pumice::visible_keys.default", {"mask": mask}, bounds, origin.where)


def _adjusted_attention(
    graph: ModelGraph, positions: set[Any], operation: Operation, editor: Editor
) -> list[Operation] | None:
    """Attention of a form that `recognize_attention` has left, if it is over a cache that it masks or narrows."""
    if (found := adjusted_attention(operation, editor)) is None:
        return None
    operands, room = (found.query, found.key, found.value), found.key.shape[-2]
    if any(each.dtype not in _FLOAT_TYPES or 0 in each.shape or symbols_in(each.shape[-1]) for each in operands):
        return None
    if found.query.dtype != found.key.dtype or found.query.shape[-1] != found.key.shape[-1]:
        return None
    editor.producers.update({step.result: step for step in found.steps})
    queries = found.query.shape[-3] if len(found.query.shape) > 2 else 1
    if (
        found.value.shape[-2] != room
        or queries == room
        or not (cache := _cache_behind(found.key, queries, graph, editor))
    ):
        return None
    given: dict[str, Any] = {"query": found.query, "key": found.key, "value": found.value, "mask": None, "scale": 1.0}
    given |= {"causal": False, "zero_masked_rows": False, "adjustments": found.adjustments, "sink": found.sink}
    attending = replace(operation, result=found.attended)
    if narrowed := _with_length(positions, attending, given, editor):
        return [*found.steps, *narrowed, *found.finish]
    masks = values_in(found.hiding)
    is_fixed = cache in graph.inputs and all(each.constant is not None for each in masks)
    if is_fixed or not any(each.shape[-1] == room for each in masks):
        return None
    is_half = any(each.dtype is pu.f16 for each in (*operands, *masks))
    mask = TensorValue(f"{masks[0].name}_mask", pu.f16 if is_half else pu.f32, broadcast_shape(*masks))
    masking = derived(operation, "pumice::as_mask.default", {"adjustments": found.hiding, "dtype": mask.dtype}, mask)
    visible = _visible_keys(operation, mask)
    attention = _cached_attention(attending, given, first=visible.result[0], end=visible.result[1])
    return [*found.steps, masking, visible, attention, *found.finish]


def _cache_behind(key: TensorValue, queries: Any, graph: ModelGraph, editor: Editor) -> TensorValue | None:
    """The cache that the keys are a view of, perhaps with a scale. With few queries, any argument is taken for one."""
    while view := editor.producer(key, *_VIEWS, *RESHAPES):
        key = view.first
    if scaling := editor.producer(key, *_DEQUANTISING):
        whole = [each for each in scaling.inputs if each.shape == key.shape]
        return _cache_behind(whole[0], queries, graph, editor) if whole else None
    is_kept_by_caller = key in graph.inputs and isinstance(queries, int) and queries < _FEW_QUERIES
    return key if key in graph.state or is_kept_by_caller or _is_version_of_state(key, graph, editor) else None


def _is_version_of_state(value: TensorValue, graph: ModelGraph, editor: Editor) -> bool:
    """Whether it is a buffer or an argument, after some writes to it."""
    write = editor.producer(value, *WRITES)
    while write and (earlier := editor.producer(write.first, *WRITES, *_VIEWS, *RESHAPES, "unbind", "split")):
        write = earlier
    return write is not None and (write.first in graph.state or write.first in graph.inputs)


def _narrowed_attention(positions: set[Any], operation: Operation, editor: Editor) -> list[Operation] | None:
    given = _attention_arguments(operation)
    return None if given is None else _with_length(positions, operation, given, editor)


def _with_length(
    positions: set[Any], operation: Operation, given: dict[str, Any], editor: Editor
) -> list[Operation] | None:
    length, source = given["key"].shape[-2], given["key"]
    if symbols_in(length).isdisjoint(positions) or length in given["query"].shape:
        return None
    while length in source.shape and (view := editor.producer(source, *_VIEWS, *RESHAPES)):
        narrowed, source = source, view.first
    if length in source.shape or len(source.shape) != len(narrowed.shape):
        return None
    room = source.shape[narrowed.shape.index(length)]
    widener = _Widener(editor, length, room)
    whole = {value: widener.widened(value) for value in values_in(given)}
    if not isinstance(room, int) or None in whole.values():
        return None
    widened = map_leaves(lambda leaf: whole[leaf] if isinstance(leaf, TensorValue) else leaf, given)
    return [*widener.steps, _cached_attention(operation, widened, length=length)]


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
        if operation.is_one_of("repeat") and self._length not in source.shape:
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
