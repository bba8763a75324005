"""Attention fusion: finds attention where a model spells it out, so that it can become one kernel.

It matches only if nothing else reads the scores or the weights, so they need never be stored.

    softmax(q @ k.mT * scale + mask) @ v    becomes    attention(q, k, v, mask, scale)
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import pumice as pu

from .editing import RESHAPES, Editor, as_number, derived, reshaping
from .graph import Operation, OperatorSchema, TensorValue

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


# The two factors, the scale, the mask, and any operations that make the mask.
_Scores = tuple[list[TensorValue], float, TensorValue | None, list[Operation]]


def _masked_in_windows(scores: TensorValue, editor: Editor) -> _Scores | None:
    """Scores that are viewed with an axis of windows, so that each window gets its own mask, as Swin's are."""
    outer = editor.private_producer(scores, *RESHAPES)
    step = editor.private_producer(outer.first, "add") if outer else None
    inner = editor.private_producer(step.first, *RESHAPES) if step and step.arguments["alpha"] == 1 else None
    if step is None or inner is None or inner.first.shape != scores.shape or inner.result.shape != step.result.shape:
        return None
    added, found = step.arguments["other"], _masked_product(inner.first, editor)
    if found is None or not isinstance(added, TensorValue):
        return None
    factors, scale, bias, steps = found
    if any(each and each.dtype is not scores.dtype for each in (inner.first, added, bias)):
        return None
    spread = TensorValue(f"{step.name}_spread", scores.dtype, step.result.shape)
    mask, both = (TensorValue(f"{step.name}_{role}", scores.dtype, scores.shape) for role in ("mask", "masks"))
    steps.append(derived(step, "aten::expand.default", {"self": added, "size": list(spread.shape)}, spread))
    steps.append(reshaping(step, spread, mask))
    if bias is None:
        return factors, scale, mask, steps
    steps.append(derived(step, "aten::add.Tensor", {"self": bias, "other": mask, "alpha": 1}, both))
    return factors, scale, both, steps


def _masked_product(scores: TensorValue, editor: Editor) -> _Scores | None:
    if found := _scaled_product(scores, editor):
        return found[0].inputs, found[1], None, []
    if in_windows := _masked_in_windows(scores, editor):
        return in_windows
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


def _without_factor(value: TensorValue, editor: Editor) -> tuple[TensorValue, float]:
    """Exporters scale the queries and the keys, where attention's kernel scales the scores."""
    step = editor.private_producer(value, "mul")
    factor = (
        as_number(step.arguments["other"])
        if step and isinstance(step.first, TensorValue) and step.first.dtype is value.dtype
        else None
    )
    return (step.first, factor) if step and factor else (value, 1.0)


def _zeroed(value: TensorValue, editor: Editor) -> tuple[TensorValue, TensorValue] | None:
    """The operands of `where(condition, 0, x)`, if that gives `value` and `x` has its type and shape."""
    step = editor.private_producer(value, "where")
    condition, zero, x = step.arguments.values() if step and len(step.arguments) == 3 else (None, None, None)
    is_zero = as_number(zero) == 0 or (
        isinstance(zero, TensorValue) and zero.array is not None and not zero.array.any()
    )
    if not is_zero or not isinstance(condition, TensorValue) or not isinstance(x, TensorValue):
        return None
    return (condition, x) if (x.dtype, x.shape) == (value.dtype, value.shape) else None


def recognize_attention(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of(*_PRODUCTS):
        return None
    weights, value = operation.inputs
    # Exporters give zeros to a query that sees no key, by testing either the weights for NaN or the mask's row.
    condition, weights = _zeroed(weights, editor) or (None, weights)
    nan_test = editor.private_producer(condition, "isnan")
    if nan_test and nan_test.first is weights and editor.reader_count(weights) == 2:
        softmax = editor.producer(weights, "softmax")
    elif condition is None or (condition.shape[-1:] == (1,) and not nan_test and len(value.shape) > 1):
        softmax = editor.private_producer(_before_casts(weights, editor), "softmax", "_softmax")
    else:
        return None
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
    (query, query_scale), (keys, key_scale) = _without_factor(query, editor), _without_factor(keys, editor)
    key = TensorValue(f"{operation.name}_key", keys.dtype, (*keys.shape[:-2], keys.shape[-1], keys.shape[-2]))
    steps.append(derived(operation, "aten::transpose.int", {"self": keys, "dim0": -2, "dim1": -1}, key))
    factors, scale, result = (
        {"query": query, "key": key, "value": value},
        scale * query_scale * key_scale,
        operation.result,
    )
    if nan_test:
        arguments = factors | {"attn_mask": mask, "dropout_p": 0.0, "is_causal": False, "scale": scale}
        attention = derived(operation, "aten::scaled_dot_product_attention.default", arguments, result)
        return [*steps, replace(attention, schema=OperatorSchema(defaults={"dropout_p": 0.0}))]
    attended = result if condition is None else TensorValue(f"{operation.name}_attended", result.dtype, result.shape)
    steps.append(derived(operation, "pumice::attention.default", factors | {"mask": mask, "scale": scale}, attended))
    if condition is not None:
        steps.append(
            derived(operation, "aten::masked_fill.Scalar", {"self": attended, "mask": condition, "value": 0}, result)
        )
    return steps
