"""Attention fusion: finds attention where a model spells it out, so that it can become one kernel.

It matches only if nothing else reads the scores or the weights, so they need never be stored.

    softmax(q @ k.mT * scale + mask) @ v    becomes    attention(q, k, v, mask, scale)
"""

from __future__ import annotations

import math
from typing import Any

import pumice as pu

from .editing import Editor, as_number, derived
from .graph import Operation, TensorValue

_PRODUCTS = ("matmul", "bmm", "mm")


def _before_casts(value: TensorValue, editor: Editor) -> TensorValue:
    while (cast := editor.private_producer(value, "to", "_to_copy", "type_as")) and cast.first.dtype.is_float:
        if not value.dtype.is_float:
            break
        value = cast.first
    return value


def _scaled_product(scores: Any, editor: Editor) -> tuple[Operation, float] | None:
    scale = 1.0
    while step := editor.private_producer(scores, "mul", "div"):
        factor = as_number(step.arguments["other"])
        if not factor or step.arguments.get("rounding_mode"):
            return None
        scale, scores = scale * factor if step.is_one_of("mul") else scale / factor, step.first
    product = editor.private_producer(scores, *_PRODUCTS)
    return (product, scale) if product else None


def _masked_product(
    scores: TensorValue, editor: Editor
) -> tuple[list[TensorValue], float, TensorValue | None, list[Operation]] | None:
    """The two factors, the scale, the mask, and any operations that make the mask."""
    if found := _scaled_product(scores, editor):
        return found[0].inputs, found[1], None, []
    step = editor.private_producer(scores, "baddbmm", "add", "masked_fill")
    if step is None:
        return None
    given = step.arguments
    if step.is_one_of("baddbmm"):
        scale = as_number(given["alpha"])
        return (step.inputs[1:], scale, step.first, []) if given["beta"] == 1 and scale is not None else None
    if step.is_one_of("add"):
        for term, mask in ((step.first, given["other"]), (given["other"], step.first)):
            is_bias = isinstance(mask, TensorValue) and mask.dtype.is_float and given["alpha"] == 1
            if is_bias and (found := _scaled_product(term, editor)):
                return found[0].inputs, found[1], mask, []
        return None
    if as_number(given["value"]) != -math.inf or not (found := _scaled_product(step.first, editor)):
        return None
    hidden = given["mask"]
    if hidden.array is not None:
        return found[0].inputs, found[1], TensorValue.known(hidden.name, ~hidden.array), []
    seen = TensorValue(f"{step.name}_seen", pu.bool_, hidden.shape)
    return found[0].inputs, found[1], seen, [derived(step, "aten::logical_not.default", {"self": hidden}, seen)]


def recognize_attention(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of(*_PRODUCTS):
        return None
    weights, value = operation.inputs
    softmax = editor.private_producer(_before_casts(weights, editor), "softmax", "_softmax")
    if softmax is None or softmax.arguments["dim"] not in (-1, len(weights.shape) - 1):
        return None
    found = _masked_product(_before_casts(softmax.first, editor), editor)
    if found is None:
        return None
    (query, keys), scale, mask, steps = found
    operands = query, keys, value
    if any(len(each.shape) < 2 or each.dtype != operation.result.dtype for each in operands):
        return None
    if weights.shape[-2:] != (query.shape[-2], keys.shape[-1]):
        return None
    key = TensorValue(f"{operation.name}_key", keys.dtype, (*keys.shape[:-2], keys.shape[-1], keys.shape[-2]))
    steps.append(derived(operation, "aten::transpose.int", {"self": keys, "dim0": -2, "dim1": -1}, key))
    arguments = {"query": query, "key": key, "value": value, "mask": mask, "scale": scale}
    return [*steps, derived(operation, "pumice::attention.default", arguments, operation.result)]
