"""Peephole optimisation: replaces patterns of operators with a faster form.

No rewrite changes the graph's inputs or outputs, or a result by more than rounding. `REWRITES` lists them in order.

    batch_norm(conv(x, w, b))       becomes    conv(x, w * scale, b * scale + shift)
    linear(x, q), linear(x, k)      becomes    two slices of linear(x, cat([q, k]))
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pumice as pu

from .attention_pattern import recognize_attention
from .editing import RESHAPES, Editor, Rule, apply_rule, as_product, derived, reshaping
from .folding import merge_duplicates
from .graph import ModelGraph, Operation, TensorValue
from .quantization import fuse_quantized

_KEEP_ELEMENTS = (*RESHAPES, "alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as", "expand", "dropout")


def _is_reshape(operation: Operation) -> bool:
    return operation.is_one_of(*RESHAPES) and operation.first.dtype == operation.result.dtype


def _linear(
    origin: Operation, x: TensorValue, weight: TensorValue, bias: TensorValue | None, result: TensorValue
) -> Operation:
    return derived(origin, "aten::linear.default", {"input": x, "weight": weight, "bias": bias}, result)


def drop_identities(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of(*_KEEP_ELEMENTS) or operation.is_random:
        return None
    source, result = operation.first, operation.result
    if source.dtype != result.dtype or source.shape != result.shape:
        return None
    editor.replacements[result] = source
    return []


def join_reshapes(operation: Operation, editor: Editor) -> list[Operation] | None:
    inner = editor.producer(operation.first, *RESHAPES) if _is_reshape(operation) else None
    if inner is None or not _is_reshape(inner):
        return None
    return [reshaping(operation, inner.first, operation.result)]


def products_as_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Writes a product with a constant matrix as a linear layer, which is the form that the later rewrites match."""
    if (operands := as_product(operation)) is None:
        return None
    x, weight, bias = operands
    if weight.array is None or len(weight.shape) != 2 or (bias and bias.shape != weight.shape[1:]):
        return None
    transposed = TensorValue.known(weight.name, weight.array.T)
    return [_linear(operation, x, transposed, bias, operation.result)]


def _is_plain_linear(operation: Operation) -> bool:
    if operation.kind != "aten::linear.default":
        return False
    weight, bias = operation.arguments["weight"], operation.arguments["bias"]
    is_plain_bias = bias is None or (bias.array is not None and bias.shape == weight.shape[:1])
    return weight.array is not None and len(weight.shape) == 2 and is_plain_bias


def reshape_before_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Moves a reshape from behind a linear layer to in front of it, where it costs nothing.

    What follows a product can share the product's kernel only if no reshape lies between them.
    """
    linear = editor.private_producer(operation.first, "linear") if _is_reshape(operation) else None
    result = operation.result
    if linear is None or not _is_plain_linear(linear) or result.shape[-1:] != linear.result.shape[-1:]:
        return None
    x, weight, bias = linear.arguments.values()
    if 0 in weight.shape:
        return None
    rows = TensorValue(f"{linear.name}_rows", x.dtype, (*result.shape[:-1], x.shape[-1]))
    product = _linear(linear, rows, weight, bias, result)
    product.name = linear.name
    return [reshaping(linear, x, rows), product]


def fold_batch_norm(operation: Operation, editor: Editor) -> list[Operation] | None:
    """With fixed statistics, batch norm only scales and shifts each channel. The layer before it can do that."""
    if not operation.is_one_of("batch_norm", "_native_batch_norm_legit_no_training"):
        return None
    given, (result, *statistics) = operation.arguments, operation.outputs
    layer = editor.private_producer(operation.first, "conv1d", "conv2d", "conv3d", "convolution", "linear")
    if layer is None or given.get("training") or layer.arguments.get("transposed"):
        return None
    weight, bias = layer.arguments["weight"], layer.arguments["bias"]
    parameters = [weight, bias, given["weight"], given["bias"], given["running_mean"], given["running_var"]]
    if any(each and each.array is None for each in parameters) or any(editor.readers[each] for each in statistics):
        return None
    # With another rank, axis 1 is not the layer's channels.
    if len(result.shape) != len(weight.shape) or not weight.dtype.is_float:
        return None
    working, stored = np.float64 if weight.dtype is pu.f64 else np.float32, weight.array.dtype
    w, b, gain, shift, mean, variance = (each and each.array.astype(working, copy=False) for each in parameters)
    with np.errstate(all="ignore"):
        scale = 1 / np.sqrt(variance + given["eps"]) * (1 if gain is None else gain)
        new_weight = (w * scale.reshape(-1, *[1] * (w.ndim - 1))).astype(stored, copy=False)
        new_bias = (((0 if b is None else b) - mean) * scale + (0 if shift is None else shift)).astype(stored)
    if not (np.isfinite(new_weight).all() and np.isfinite(new_bias).all()):
        return None
    folded = {
        "weight": TensorValue.known(weight.name, new_weight),
        "bias": TensorValue.known(f"{layer.name}_bias", new_bias),
    }
    return [replace(layer, arguments=layer.arguments | folded, result=result)]


def merge_sibling_linears(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Layers that read one input, as those for queries, keys and values do, become one wider layer and slices of it."""
    if not _is_plain_linear(operation):
        return None
    x = operation.first
    siblings = [each for each in editor.readers[x] if _is_plain_linear(each) and each.first is x]
    # A weight that is used elsewhere too would be stored twice.
    siblings = [each for each in siblings if len(editor.readers[each.arguments["weight"]]) == 1]
    if len(siblings) < 2 or operation not in siblings:
        return None
    if operation is not siblings[0]:
        return []
    weights = [each.arguments["weight"].array for each in siblings]
    given = [each.arguments["bias"] for each in siblings]
    biases = [bias.array if bias else np.zeros(len(weight), weight.dtype) for bias, weight in zip(given, weights)]
    name = f"{operation.name}_merged"
    weight = TensorValue.known(f"{name}_weight", np.concatenate(weights))
    bias = TensorValue.known(f"{name}_bias", np.concatenate(biases)) if any(given) else None
    wide = TensorValue(name, x.dtype, (*x.shape[:-1], weight.shape[0]))
    merged, start = [_linear(operation, x, weight, bias, wide)], 0
    for sibling, part in zip(siblings, weights):
        columns = {"self": wide, "dim": -1, "start": start, "end": start + len(part), "step": 1}
        merged.append(derived(sibling, "aten::slice.Tensor", columns, sibling.result))
        start += len(part)
    return merged


def _rule(rule: Rule) -> Callable[[ModelGraph], None]:
    return partial(apply_rule, rule=rule)


REWRITES: list[Callable[[ModelGraph], None]] = [
    _rule(drop_identities),
    fuse_quantized,
    _rule(products_as_linear),
    _rule(reshape_before_linear),
    _rule(join_reshapes),
    _rule(drop_identities),
    merge_duplicates,
    _rule(fold_batch_norm),
    _rule(recognize_attention),
    _rule(merge_sibling_linears),
]


def rewrite(graph: ModelGraph) -> None:
    for each in REWRITES:
        each(graph)
