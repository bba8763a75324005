"""Quantise-dequantise (QDQ) fusion: finds the integer layers in a graph that spells them out in floats.

A fused layer multiplies bytes and sums them in i32, and is used only where that sum can't overflow.

    linear(dequantize(x), dequantize(w), b)    becomes    quantized_linear(x, w, b, their scales and zero points)

Only products and a lone ReLU need a rewrite. An add, or a ReLU after a product, is elementwise work between a
dequantise and a quantise, and so already fuses into a kernel that reads and writes integers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pumice as pu

from .editing import RESHAPES, Editor, apply_rule, as_product, derived
from .folding import fold_constants
from .graph import ModelGraph, Operation, TensorValue

_BYTES = (pu.i8, pu.u8)
_DEQUANTIZE = ("quantized_decomposed::dequantize_per_tensor", "quantized_decomposed::dequantize_per_channel")
_MOVES = (*RESHAPES, "expand", "slice", "select")
_PERMUTATIONS = ("permute", "transpose", "t")
_DEEPEST_SUM = (2**31 - 1) // 255**2  # the most terms that can't overflow an i32


def _as_value(name: str, given: TensorValue | float | None) -> TensorValue:
    if isinstance(given, TensorValue):
        return given
    return TensorValue.known(name, np.float32(given) if given and isinstance(given, float) else np.int64(given or 0))


@dataclass
class _Quantized:
    """The bytes behind a dequantised tensor. `axis` is None if one scale serves them all."""

    values: TensorValue
    scale: TensorValue
    zero: TensorValue
    axis: int | None

    @staticmethod
    def behind(value: Any, editor: Editor) -> _Quantized | None:
        operation = editor.producer(value, *_DEQUANTIZE)
        if operation is None:
            return None
        values, scale, zero = list(operation.arguments.values())[:3]
        if values.dtype not in _BYTES or value.dtype is not pu.f32:
            return None
        if not all(isinstance(each, TensorValue | int | float | None) for each in (scale, zero)):
            return None
        scale, zero = _as_value(f"{value.name}_scale", scale), _as_value(f"{value.name}_zero", zero)
        if zero.dtype.is_float or not values.shape:
            return None
        if zero.array is not None and not ((zero.array >= values.dtype.min) & (zero.array <= values.dtype.max)).all():
            return None
        axis = operation.arguments.get("axis")
        return _Quantized(values, scale, zero, None if axis is None else axis % len(values.shape))


def _layer_arguments(x: _Quantized, weight: _Quantized, bias: TensorValue | None) -> dict[str, Any]:
    of_weight = {"weight": weight.values, "weight_scale": weight.scale, "weight_zero": weight.zero}
    return {"x": x.values, "scale": x.scale, "zero": x.zero, **of_weight, "bias": bias}


def _permuted_axes(permutation: Operation) -> list[int]:
    """For each axis of the result, the axis of the operand that it was."""
    given, axes = permutation.arguments, list(range(len(permutation.result.shape)))
    if permutation.is_one_of("permute"):
        return [axes[dim] for dim in given["dims"]]
    a, b = given.get("dim0", 0), given.get("dim1", -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes


def dequantize_after_views(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Moves a view in front of a dequantise, so that the dequantise is next to the layer that reads it."""
    if not operation.is_one_of(*_MOVES, *_PERMUTATIONS) or operation.result.dtype != operation.first.dtype:
        return None
    inner = editor.producer(operation.first, *_DEQUANTIZE)
    if inner is None:
        return None
    result, changed = operation.result, {}
    if "axis" in inner.arguments:
        if not operation.is_one_of(*_PERMUTATIONS):
            return None
        changed["axis"] = _permuted_axes(operation).index(inner.arguments["axis"] % len(result.shape))
    moved = TensorValue(f"{result.name}_integers", inner.first.dtype, result.shape)
    return [
        replace(operation, arguments=operation.with_first(inner.first), result=moved),
        replace(inner, arguments=inner.with_first(moved) | changed, result=result),
    ]


def _can_multiply(x: _Quantized, weight: _Quantized, channel_axis: int, bias: TensorValue | None) -> bool:
    shape = weight.values.shape
    if x.axis is not None or weight.axis not in (None, channel_axis) or not weight.values.is_fixed:
        return False
    is_plain_bias = bias is None or bias.shape == (shape[channel_axis],)
    return is_plain_bias and 0 < math.prod(shape) <= _DEEPEST_SUM * shape[channel_axis]


def integer_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    given, channel_axis = operation.arguments, 1
    if operation.kind == "aten::linear.default":
        (left, right, bias), channel_axis = given.values(), 0
    elif operands := as_product(operation):
        left, right, bias = operands
    else:
        return None
    x, weight = _Quantized.behind(left, editor), _Quantized.behind(right, editor)
    if not x or not weight or len(right.shape) != 2 or not _can_multiply(x, weight, channel_axis, bias):
        return None
    steps = []
    if channel_axis:
        rows = TensorValue(f"{weight.values.name}_transposed", weight.values.dtype, right.shape[::-1])
        steps.append(derived(operation, "aten::t.default", {"self": weight.values}, rows))
        weight.values = rows
    arguments = _layer_arguments(x, weight, bias)
    return [*steps, derived(operation, "pumice::quantized_linear.default", arguments, operation.result)]


def integer_convolution(operation: Operation, editor: Editor) -> list[Operation] | None:
    given = operation.arguments
    if not operation.is_one_of("conv1d", "conv2d", "conv3d", "convolution") or given.get("transposed"):
        return None
    x, weight = _Quantized.behind(operation.first, editor), _Quantized.behind(given["weight"], editor)
    # The zero point is also the padding, so it must be known to fit a byte.
    if not x or not weight or x.zero.array is None or not _can_multiply(x, weight, 0, given["bias"]):
        return None
    sizes = weight.values.shape[2:]

    def per_axis(numbers: list[int]) -> list[int]:
        return numbers * (len(sizes) // len(numbers))

    dilation = per_axis(given["dilation"])
    if given["padding"] == "same":
        margins = [((size - 1) * step + extra) // 2 for size, step in zip(sizes, dilation) for extra in (0, 1)]
    else:
        margins = [pad for pad in per_axis([0] if given["padding"] == "valid" else given["padding"]) for _ in range(2)]
    geometry = {
        "stride": per_axis(given["stride"]),
        "padding": margins,
        "dilation": dilation,
        "groups": given["groups"],
    }
    arguments = _layer_arguments(x, weight, given["bias"]) | geometry
    return [derived(operation, "pumice::quantized_convolution.default", arguments, operation.result)]


def integer_relu(operation: Operation, editor: Editor) -> list[Operation] | None:
    is_quantize = operation.is_one_of("quantized_decomposed::quantize_per_tensor")
    relu = editor.producer(operation.first, "relu") if is_quantize else None
    if relu is None or not _Quantized.behind(relu.first, editor):
        return None
    x, *incoming = list(editor.producers[relu.first].arguments.values())[:3]
    numbers = [*incoming, *list(operation.arguments.values())[1:5]]
    if not all(isinstance(number, int | float) for number in numbers):
        return None
    names = "in_scale", "in_zero", "out_scale", "out_zero", "quant_min", "quant_max"
    arguments = {"x": x, **dict(zip(names, numbers)), "dtype": operation.result.dtype}
    return [derived(operation, "pumice::quantized_relu.default", arguments, operation.result)]


def fuse_quantized(graph: ModelGraph) -> None:
    if any(operation.is_one_of(*_DEQUANTIZE) for operation in graph.operations):
        for rule in (dequantize_after_views, integer_linear, integer_convolution, integer_relu):
            apply_rule(graph, rule)
        fold_constants(graph)
