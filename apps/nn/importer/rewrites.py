"""Peephole optimisation: replaces patterns of operators with a faster form.

No rewrite changes the graph's inputs or outputs, or a result by more than rounding. `REWRITES` lists them in order.

    batch_norm(conv(x, w, b))       becomes    conv(x, w * scale, b * scale + shift)
    x @ w                           becomes    linear(x, w.T)
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pumice as pu

from .attention_pattern import recognize_attention
from .caches import attend_to_used_keys
from .editing import RESHAPES, Editor, Rule, apply_rule, as_product, derived, linear_layer, reshaping
from .folding import merge_duplicates
from .graph import ModelGraph, Operation, TensorValue
from .packed_weights import Weight, recognize_packed_weight
from .quantization import fuse_quantized
from .shortcuts import merge_shortcut
from .siblings import layer_weight, merge_sibling_linears
from .spelled_out import absorb_into_layer, recognize_gelu, recognize_log_softmax, recognize_norm, recognize_softmax
from .tied_weights import round_tied_tables

_KEEP_ELEMENTS = (*RESHAPES, "alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as", "expand", "dropout")


def _is_reshape(operation: Operation) -> bool:
    return operation.is_one_of(*RESHAPES) and operation.first.dtype == operation.result.dtype


def drop_identities(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of(*_KEEP_ELEMENTS) or operation.is_random:
        return None
    source, result = operation.first, operation.result
    if source.dtype != result.dtype or source.shape != result.shape:
        return None
    editor.replacements[result] = source
    return []


def copies_as_casts(operation: Operation, editor: Editor) -> list[Operation] | None:
    """`copy(x, source)` takes only its shape and type from x, so it need not wait for x or keep it alive."""
    if operation.kind != "aten::copy.default" or operation.is_complex:
        return None
    source, result = operation.arguments["src"], operation.result
    if not isinstance(source, TensorValue) or len(source.shape) > len(result.shape):
        return None
    converted = TensorValue(f"{result.name}_converted", result.dtype, source.shape)
    return [
        derived(operation, "aten::to.dtype", {"self": source, "dtype": result.dtype}, converted),
        derived(operation, "aten::expand.default", {"self": converted, "size": list(result.shape)}, result),
    ]


def join_reshapes(operation: Operation, editor: Editor) -> list[Operation] | None:
    inner = editor.producer(operation.first, *RESHAPES) if _is_reshape(operation) else None
    if inner is None or not _is_reshape(inner):
        return None
    return [reshaping(operation, inner.first, operation.result)]


def products_as_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Writes a product with a constant matrix as a linear layer, which is the form that the later rewrites match."""
    if (operands := as_product(operation)) is None:
        return None
    x, matrix, bias = operands
    weight = Weight.behind(matrix, editor)
    if weight is None or len(matrix.shape) != 2 or (bias and bias.shape != matrix.shape[1:]):
        return None
    steps, transposed = weight.transposed().as_value(operation, matrix.name)
    return [*steps, linear_layer(operation, x, transposed, bias, operation.result)]


def reshape_before_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Moves a reshape from behind a linear layer to in front of it, where it costs nothing.

    What follows a product can share the product's kernel only if no reshape lies between them.
    """
    linear = editor.private_producer(operation.first, "linear") if _is_reshape(operation) else None
    result = operation.result
    if linear is None or layer_weight(linear, editor) is None or result.shape[-1:] != linear.result.shape[-1:]:
        return None
    x, weight, bias = linear.arguments.values()
    if 0 in weight.shape:
        return None
    rows = TensorValue(f"{linear.name}_rows", x.dtype, (*result.shape[:-1], x.shape[-1]))
    product = linear_layer(linear, rows, weight, bias, result)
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


def _rule(rule: Rule) -> Callable[[ModelGraph], None]:
    return partial(apply_rule, rule=rule)


REWRITES: list[Callable[[ModelGraph], None]] = [
    _rule(copies_as_casts),
    _rule(drop_identities),
    fuse_quantized,
    _rule(recognize_packed_weight),
    _rule(products_as_linear),
    _rule(recognize_gelu),
    _rule(recognize_softmax),
    _rule(recognize_log_softmax),
    _rule(recognize_norm),
    _rule(absorb_into_layer),
    _rule(reshape_before_linear),
    _rule(join_reshapes),
    _rule(drop_identities),
    merge_duplicates,
    _rule(fold_batch_norm),
    _rule(merge_shortcut),
    _rule(recognize_attention),
    attend_to_used_keys,
]


def rewrite(*graphs: ModelGraph, precision: str | None = None) -> None:
    """Several graphs are those of one module, which must go on sharing their weights."""
    for graph in graphs:
        for each in REWRITES:
            each(graph)
    merge_sibling_linears(graphs)
    if precision == "fp16":
        round_tied_tables(graphs)
