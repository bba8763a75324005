"""Merges a residual block's last 1 × 1 convolution with the one on its shortcut.

Their sum is one product over both sets of input channels. That saves writing the shortcut's result and reading it back,
which is most of the cost of a layer that has more outputs than inputs.

    conv(a, v) + conv(b, w, stride=2)    becomes    conv(cat(a, b[..., ::2, ::2]), cat(v, w))
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..ops.windows import per_axis
from ..sizes import is_fixed
from .editing import Editor, derived
from .graph import Operation, TensorValue

_VECTOR = 8  # Unless both parts are whole vectors of channels, the merged product would load single elements.
_MAX_DEPTH = 1024  # A longer product is bound by its main loop, which reading two arrays makes slower.


def _pointwise_convolution(value: Any, editor: Editor) -> Operation | None:
    layer = editor.private_producer(value, "conv2d", "convolution")
    if layer is None:
        return None
    given = layer.arguments
    weight, bias, padding = given["weight"], given["bias"], given["padding"]
    if weight.array is None or (bias and bias.array is None) or given["groups"] != 1 or given.get("transposed"):
        return None
    is_plain = weight.shape[2:] == (1, 1) and (isinstance(padding, str) or not np.any(padding))
    has_fixed_image = len(layer.first.shape) == 4 and is_fixed(*layer.first.shape[1:])
    return layer if is_plain and has_fixed_image and weight.dtype.is_float and not weight.shape[1] % _VECTOR else None


def _sampled_input(layer: Operation, steps: list[Operation]) -> TensorValue:
    """The pixels that a strided layer reads. The operations that select them are added to `steps`."""
    x: TensorValue = layer.first
    for axis, stride in enumerate(per_axis(layer.arguments["stride"], 2, "stride"), 2):
        if stride > 1:
            shape = (*x.shape[:axis], layer.result.shape[axis], *x.shape[axis + 1 :])
            sampled = TensorValue(f"{layer.name}_sampled{axis}", x.dtype, shape)
            arguments = {"self": x, "dim": axis, "start": 0, "end": x.shape[axis], "step": stride}
            steps.append(derived(layer, "aten::slice.Tensor", arguments, sampled))
            x = sampled
    return x


def merge_shortcut(operation: Operation, editor: Editor) -> list[Operation] | None:
    if not operation.is_one_of("add") or operation.arguments.get("alpha") != 1:
        return None
    result, terms = operation.result, (operation.first, operation.arguments["other"])
    layers = [layer for term in terms if (layer := _pointwise_convolution(term, editor))]
    if len(layers) < 2 or any((term.dtype, term.shape) != (result.dtype, result.shape) for term in terms):
        return None
    if sum(layer.arguments["weight"].shape[1] for layer in layers) > _MAX_DEPTH:
        return None
    steps: list[Operation] = []
    inputs = [_sampled_input(layer, steps) for layer in layers]
    weight = np.concatenate([layer.arguments["weight"].array for layer in layers], axis=1)
    biases = [layer.arguments["bias"].array.astype(np.float64) for layer in layers if layer.arguments["bias"]]
    with np.errstate(over="ignore"):
        bias = np.sum(biases, axis=0).astype(weight.dtype)
    if not np.isfinite(bias).all():
        return None
    joined = TensorValue(
        f"{operation.name}_inputs", result.dtype, (result.shape[0], weight.shape[1], *result.shape[2:])
    )
    steps.append(derived(operation, "aten::cat.default", {"tensors": inputs, "dim": 1}, joined))
    merged = layers[0].with_first(joined) | {
        "weight": TensorValue.known(f"{operation.name}_weight", weight),
        "bias": TensorValue.known(f"{operation.name}_bias", bias) if biases else None,
        "stride": [1, 1],
    }
    return [*steps, replace(layers[0], name=operation.name, arguments=merged, result=result)]
