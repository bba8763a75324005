"""Recognises the norms, GELU and log-softmax where a model spells them out, as exporters to ONNX do.

A pattern matches only if nothing else reads the values inside it.

    d = x - mean(x); d / sqrt(mean(d ** 2) + eps) * w + b    becomes    layer_norm(x, w, b, eps)
    x * (erf(x / sqrt(2)) + 1) * 0.5                         becomes    gelu(x)
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from .editing import Editor, as_number, derived
from .graph import Operation, TensorValue, leaves


def _operands(operation: Operation | None, *names: str) -> list[Any] | None:
    """The two operands of a plain binary operator of one of these names, whose tensors all have one type."""
    if operation is None or not operation.is_one_of(*names) or not operation.result.dtype.is_float:
        return None
    is_plain = operation.arguments.get("alpha", 1) == 1 and not operation.arguments.get("rounding_mode")
    is_uniform = all(each.dtype is operation.result.dtype for each in operation.inputs)
    return list(operation.arguments.values())[:2] if is_plain and is_uniform else None


def _private_operands(value: Any, editor: Editor, name: str) -> list[Any] | None:
    return _operands(editor.private_producer(value, name), name)


def _factors(operation: Operation | None, editor: Editor) -> tuple[float, list[TensorValue]] | None:
    """A tree of products, and of quotients by numbers, as one number and its other factors."""
    if (operands := _operands(operation, "mul", "div")) is None or operation is None:
        return None
    if operation.is_one_of("div"):
        if not (divisor := as_number(operands[1])):
            return None
        operands[1] = 1 / divisor
    scale, factors = 1.0, list[TensorValue]()
    for operand in operands:
        if (number := as_number(operand)) is not None:
            scale *= number
        else:
            inner, others = _factors(editor.private_producer(operand, "mul", "div"), editor) or (1.0, [operand])
            scale, factors = scale * inner, factors + others
    return scale, factors


def _is_near(found: float, wanted: float, x: TensorValue) -> bool:
    return math.isclose(found, wanted, rel_tol=1e-6 if x.dtype.itemsize > 2 else 1e-3)


def recognize_gelu(operation: Operation, editor: Editor) -> list[Operation] | None:
    scale, factors = _factors(operation, editor) or (0.0, [])
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        erf, one = _private_operands(gate, editor, "add") or (None, None)
        step = editor.private_producer(erf, "erf")
        inner = step and _factors(editor.private_producer(step.first, "mul", "div"), editor)
        if inner and inner[1] == [x] and _is_near(inner[0], math.sqrt(0.5), x) and as_number(one) == 1 and scale == 0.5:
            return [derived(operation, "aten::gelu.default", {"self": x, "approximate": "none"}, operation.result)]
    return None


def _averaged(value: Any, editor: Editor) -> tuple[TensorValue, int] | None:
    """The tensor of which `value` is the mean over its last axes, and how many those are."""
    mean = editor.private_producer(value, "mean")
    if (
        mean is None
        or not mean.arguments.get("keepdim")
        or mean.arguments.get("dtype")
        or not mean.arguments.get("dim")
    ):
        return None
    rank = len(mean.first.shape)
    axes = sorted(dim % rank for dim in mean.arguments["dim"]) if rank else []
    return (mean.first, len(axes)) if axes and axes == list(range(rank - len(axes), rank)) else None


def _is_square_of(value: TensorValue, x: TensorValue, editor: Editor) -> bool:
    base, exponent = _private_operands(value, editor, "pow") or (None, None)
    return (base is x and as_number(exponent) == 2) or _private_operands(value, editor, "mul") == [x, x]


def recognize_norm(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Finds a norm that has no weight or bias. `absorb_into_layer` then gives it those."""
    x, deviation = _operands(operation, "div") or (None, None)
    root = editor.private_producer(deviation, "sqrt")
    mean_square, eps = (root and _private_operands(root.first, editor, "add")) or (None, None)
    squares, axes = _averaged(mean_square, editor) or (None, 0)
    if x is None or squares is None or as_number(eps) is None or not _is_square_of(squares, x, editor):
        return None
    arguments = {"input": x, "normalized_shape": list(x.shape[-axes:]), "weight": None}
    whole, mean = _operands(editor.producer(x, "sub"), "sub") or (None, None)
    if whole is not None and _averaged(mean, editor) == (whole, axes):
        arguments |= {"input": whole, "bias": None, "eps": as_number(eps)}
        return [derived(operation, "aten::layer_norm.default", arguments, operation.result)]
    return [derived(operation, "aten::rms_norm.default", arguments | {"eps": as_number(eps)}, operation.result)]


def recognize_log_softmax(operation: Operation, editor: Editor) -> list[Operation] | None:
    """`d = x - max(x); d - log(sum(exp(d)))`, whose own definition is more accurate for a likely class."""
    shifted, logarithm = _operands(operation, "sub") or (None, None)
    x, largest = _operands(editor.producer(shifted, "sub"), "sub") or (None, None)
    log, maximum = editor.private_producer(logarithm, "log"), editor.private_producer(largest, "amax")
    total = log and editor.private_producer(log.first, "sum")
    exponential = total and editor.private_producer(total.first, "exp")
    if not (total and maximum and exponential) or exponential.first is not shifted or maximum.first is not x:
        return None
    dims = total.arguments.get("dim") or []
    if len(dims) != 1 or any(
        (each.arguments["dim"], each.arguments["keepdim"]) != (dims, True) for each in (total, maximum)
    ):
        return None
    return [derived(operation, "aten::log_softmax.int", {"self": x, "dim": dims[0], "dtype": None}, operation.result)]


def recognize_softmax(operation: Operation, editor: Editor) -> list[Operation] | None:
    """`e = exp(x - max(x)); e / sum(e)`, so that attention which spells it out is found too."""
    exponentials, sums = _operands(operation, "div") or (None, None)
    exponential, total = editor.producer(exponentials, "exp"), editor.private_producer(sums, "sum")
    if not (exponential and total) or total.first is not exponentials or editor.reader_count(exponential.result) != 2:
        return None
    x, largest = _operands(editor.private_producer(exponential.first, "sub"), "sub") or (None, None)
    maximum = editor.private_producer(largest, "amax", "max")
    if not maximum or maximum.first is not x or x.dtype != operation.result.dtype or maximum.outputs[0] is not largest:
        return None
    dims = total.arguments.get("dim") or []
    if len(dims) != 1 or any(
        (leaves(each.arguments.get("dim")), each.arguments.get("keepdim")) != (dims, True) for each in (total, maximum)
    ):
        return None
    return [derived(operation, "aten::softmax.int", {"self": x, "dim": dims[0], "dtype": None}, operation.result)]


def absorb_into_layer(operation: Operation, editor: Editor) -> list[Operation] | None:
    """Makes a constant factor behind a norm its weight, and a constant term behind a norm or linear layer its bias."""
    role, kinds = (
        ("weight", ("layer_norm", "rms_norm")) if operation.is_one_of("mul") else ("bias", ("layer_norm", "linear"))
    )
    operands = _operands(operation, "mul", "add") or []
    for value, parameter in (operands, operands[::-1]) if operands else ():
        layer = editor.private_producer(value, *kinds)
        if layer is None or not isinstance(parameter, TensorValue) or parameter.array is None:
            continue
        given = layer.arguments
        shape = given["weight"].shape[:-1] if layer.is_one_of("linear") else tuple(given["normalized_shape"])
        if shape and parameter.shape == shape and given[role] is None and given.get("bias") is None:
            return [replace(layer, arguments=given | {role: parameter}, result=operation.result)]
    return None
