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

import torch

from .editing import RESHAPES, Editor, apply_rule, as_product, derived
from .folding import fold_constants
from .graph import ModelGraph, Operation, TensorValue

aten = torch.ops.aten
_BYTES = (torch.int8, torch.uint8)
_DEQUANTIZE = ("dequantize_per_tensor", "dequantize_per_channel")
_MOVES = (*RESHAPES, "expand", "slice", "select")
_PERMUTATIONS = ("permute", "transpose", "t")
_DEEPEST_SUM = (2**31 - 1) // 255**2  # the most terms that can't overflow an i32


def _real(values: Any, scale: Any, zero: Any) -> Any:
    per_channel = [-1] + [1] * (values.ndim - 1)
    return (values.float() - zero.float().reshape(per_channel)) * scale.float().reshape(per_channel)


def _linear(*given: Any) -> Any:
    return aten.linear(_real(*given[:3]), _real(*given[3:6]), given[6])


def _convolution(*given: Any) -> Any:
    bias, stride, padding, dilation, groups = given[6:]
    last_axis_first = [margin for pair in [*zip(padding[::2], padding[1::2])][::-1] for margin in pair]
    x, weight = aten.constant_pad_nd(_real(*given[:3]), last_axis_first), _real(*given[3:6])
    convolve = {3: aten.conv1d, 4: aten.conv2d, 5: aten.conv3d}[weight.ndim]
    return convolve(x, weight, bias, stride, [0], dilation, groups)


def _relu(x: Any, in_scale: float, in_zero: int, out_scale: float, out_zero: int, *limits_and_type: Any) -> Any:
    low, high, dtype = limits_and_type
    return (((x.float() - in_zero).relu() * in_scale * (1 / out_scale)).round() + out_zero).clamp(low, high).to(dtype)


_OPERANDS = "Tensor x, Tensor scale, Tensor zero, Tensor weight, Tensor weight_scale, Tensor weight_zero, Tensor? bias"
_library: Any = torch.library.Library("pumice", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _parameters, _meaning in (
    ("quantized_linear", _OPERANDS, _linear),
    ("quantized_convolution", f"{_OPERANDS}, int[] stride, int[] padding, int[] dilation, int groups", _convolution),
    (
        "quantized_relu",
        "Tensor x, float in_scale, int in_zero, float out_scale, int out_zero, int quant_min, int quant_max, "
        "ScalarType dtype",
        _relu,
    ),
):
    _library.define(f"{_name}({_parameters}) -> Tensor")
    _library.impl(_name, _meaning, "CompositeExplicitAutograd")


def _is_quantization(operation: Operation | None, *names: str) -> bool:
    if operation is None or not operation.has_schema:
        return False
    return operation.target.namespace == "quantized_decomposed" and operation.target._opname in names


@dataclass
class _Quantized:
    """The bytes behind a dequantised tensor. `axis` is None if one scale serves them all."""

    values: TensorValue
    scale: TensorValue
    zero: TensorValue
    axis: int | None

    @staticmethod
    def behind(value: Any, editor: Editor) -> _Quantized | None:
        operation = editor.producers.get(value)
        if operation is None or not _is_quantization(operation, *_DEQUANTIZE):
            return None
        values, scale, zero = list(operation.arguments.values())[:3]
        if values.dtype not in _BYTES or value.dtype is not torch.float32:
            return None
        if not all(isinstance(each, TensorValue | int | float | None) for each in (scale, zero)):
            return None
        scale, zero = (
            each
            if isinstance(each, TensorValue)
            else TensorValue.known(f"{value.name}_{role}", torch.tensor(each or 0))
            for role, each in (("scale", scale), ("zero", zero))
        )
        limits = torch.iinfo(values.dtype)
        if zero.dtype.is_floating_point or not values.shape:
            return None
        if zero.constant is not None and not ((zero.constant >= limits.min) & (zero.constant <= limits.max)).all():
            return None
        axis = operation.arguments.get("axis")
        return _Quantized(values, scale, zero, None if axis is None else axis % len(values.shape))

    @property
    def arguments(self) -> list[TensorValue]:
        return [self.values, self.scale, self.zero]


def dequantize_after_views(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Moves a view in front of a dequantise, so that the dequantise is next to the layer that reads it."""
    if not operation.is_one_of(*_MOVES, *_PERMUTATIONS) or operation.result.dtype != operation.first.dtype:
        return None
    inner = editor.producers.get(operation.first)
    if inner is None or not _is_quantization(inner, *_DEQUANTIZE):
        return None
    result, changed = operation.result, {}
    if "axis" in inner.arguments:
        if not operation.is_one_of(*_PERMUTATIONS):
            return None
        marked = [1] * len(result.shape)
        marked[inner.arguments["axis"]] = 2
        changed["axis"] = operation.call(lambda _: torch.empty(marked)).shape.index(2)
    moved = TensorValue(f"{result.name}_integers", inner.first.dtype, result.shape)
    return [
        replace(
            operation, arguments=operation.arguments | {next(iter(operation.arguments)): inner.first}, result=moved
        ),
        replace(inner, arguments=inner.arguments | {"input": moved} | changed, result=result),
    ]


def _can_multiply(x: _Quantized, weight: _Quantized, channel_axis: int, bias: TensorValue | None) -> bool:
    shape = weight.values.shape
    if x.axis is not None or weight.axis not in (None, channel_axis) or not weight.values.is_fixed:
        return False
    is_plain_bias = bias is None or bias.shape == (shape[channel_axis],)
    return is_plain_bias and 0 < math.prod(shape) <= _DEEPEST_SUM * shape[channel_axis]


def integer_linear(operation: Operation, editor: Editor) -> list[Operation] | None:
    given, channel_axis = operation.arguments, 1
    if operation.target is aten.linear.default:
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
        steps.append(derived(operation, aten.t.default, [weight.values], rows))
        weight.values = rows
    target = torch.ops.pumice.quantized_linear.default
    return [*steps, derived(operation, target, [*x.arguments, *weight.arguments, bias], operation.result)]


def integer_convolution(operation: Operation, editor: Editor) -> list[Operation] | None:
    given = operation.arguments
    if not operation.is_one_of("conv1d", "conv2d", "conv3d", "convolution") or given.get("transposed"):
        return None
    x, weight = _Quantized.behind(operation.first, editor), _Quantized.behind(given["weight"], editor)
    # The zero point is also the padding, so it must be known to fit a byte.
    if not x or not weight or x.zero.constant is None or not _can_multiply(x, weight, 0, given["bias"]):
        return None
    sizes = weight.values.shape[2:]

    def per_axis(numbers: list[int]) -> list[int]:
        return numbers * (len(sizes) // len(numbers))

    dilation = per_axis(given["dilation"])
    if given["padding"] == "same":
        margins = [((size - 1) * step + extra) // 2 for size, step in zip(sizes, dilation) for extra in (0, 1)]
    else:
        margins = [pad for pad in per_axis([0] if given["padding"] == "valid" else given["padding"]) for _ in range(2)]
    geometry = [per_axis(given["stride"]), margins, dilation, given["groups"]]
    arguments = [*x.arguments, *weight.arguments, given["bias"], *geometry]
    return [derived(operation, torch.ops.pumice.quantized_convolution.default, arguments, operation.result)]


def integer_relu(operation: Operation, editor: Editor) -> list[Operation] | None:
    relu = editor.producer(operation.first, "relu") if _is_quantization(operation, "quantize_per_tensor") else None
    if relu is None or not _Quantized.behind(relu.first, editor):
        return None
    x, *incoming = list(editor.producers[relu.first].arguments.values())[:3]
    numbers = [*incoming, *list(operation.arguments.values())[1:5]]
    if not all(isinstance(number, int | float) for number in numbers):
        return None
    target = torch.ops.pumice.quantized_relu.default
    return [derived(operation, target, [x, *numbers, operation.result.dtype], operation.result)]


def fuse_quantized(graph: ModelGraph) -> None:
    if any(_is_quantization(operation, *_DEQUANTIZE) for operation in graph.operations):
        for rule in (dequantize_after_views, integer_linear, integer_convolution, integer_relu):
            apply_rule(graph, rule)
        fold_constants(graph)
