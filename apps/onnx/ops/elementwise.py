"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Literal

import pumice as pu

from ...nn.importer.graph import TensorValue
from ...nn.promotion import convert, map_elements, pointwise, predicate
from ...nn.tensor import Tensor
from ..builder import GraphBuilder, shape_of, type_of
from ..table import Flag, defines, reads
from ..tensors import element_type

_UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan", "Atanh": "atanh",
    "BitwiseNot": "bitwise_not", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Erf": "erf", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "HardSwish": "hardswish", "IsNaN": "isnan", "Log": "log", "Log1p": "log1p",
    "Mish": "mish", "Neg": "neg", "Not": "logical_not", "Reciprocal": "reciprocal", "Relu": "relu", "Round": "round",
    "Sigmoid": "sigmoid", "Sin": "sin", "Sinh": "sinh", "Softplus": "softplus", "Sqrt": "sqrt", "Tan": "tan",
    "Tanh": "tanh", "com.microsoft::Gelu": "gelu",
}  # fmt: skip
_BINARY = {
    "Add": "add.Tensor", "Sub": "sub.Tensor", "Mul": "mul.Tensor", "Equal": "eq.Tensor", "Less": "lt.Tensor",
    "LessOrEqual": "le.Tensor", "Greater": "gt.Tensor", "GreaterOrEqual": "ge.Tensor", "And": "logical_and",
    "Or": "logical_or", "Xor": "logical_xor", "BitwiseAnd": "bitwise_and.Tensor", "BitwiseOr": "bitwise_or.Tensor",
    "BitwiseXor": "bitwise_xor.Tensor",
}  # fmt: skip
_VARIADIC = {"Sum": "add.Tensor", "Max": "maximum", "Min": "minimum"}
_COMMUTATIVE = "add.Tensor", "mul.Tensor"


def _as_number(value: TensorValue, other: TensorValue) -> Any:
    """A constant of one element as a Python number, which is how the rewrites expect it."""
    is_number = value.array is not None and value.array.size == 1 and len(value.shape) <= len(other.shape)
    if value.array is None or not is_number or not value.dtype.is_float:
        return value
    return float(value.array.flat[0])


def binary(graph: GraphBuilder, name: str, a: TensorValue, b: TensorValue, *more: Any) -> TensorValue:
    """The definition of this name, on operands of one type that broadcast."""
    if name in _COMMUTATIVE and a.constant is not None and b.constant is None:
        a, b = b, a
    a, b = graph.aligned(a, b)
    result: TensorValue = graph.apply(name, a, _as_number(b, a), *more)
    return result


def _register_unary(op_type: str, name: str) -> None:
    reads(op_type)(lambda graph, x: graph.cast(graph.apply(name, x), pu.bool_ if name == "isnan" else x.dtype))


def _register_folded(op_type: str, name: str) -> None:
    reads(op_type)(lambda graph, *operands: reduce(lambda a, b: binary(graph, name, a, b), operands))


for _op_type, _name in _UNARY.items():
    _register_unary(_op_type, _name)
for _op_type, _name in (_BINARY | _VARIADIC).items():
    _register_folded(_op_type, _name)


@reads("Div")
def div(graph: GraphBuilder, a: TensorValue, b: TensorValue) -> TensorValue:
    return binary(graph, "div.Tensor", a, b, None if a.dtype.is_float else "trunc")


@reads("Mod")
def mod(graph: GraphBuilder, a: TensorValue, b: TensorValue, *, fmod: Flag = 0) -> TensorValue:
    return binary(graph, "fmod.Tensor" if fmod else "remainder.Tensor", a, b)


@reads("Mean")
def mean(graph: GraphBuilder, *operands: TensorValue) -> Any:
    return graph.apply("div.Tensor", reduce(lambda a, b: binary(graph, "add.Tensor", a, b), operands), len(operands))


@reads("Pow")
def power(graph: GraphBuilder, x: TensorValue, exponent: TensorValue) -> TensorValue:
    """The result has the type of `x`, but an integer is raised to a float's power in floats."""
    working = type_of(exponent) if exponent.dtype.is_float and not x.dtype.is_float else type_of(x)
    working = pu.f32 if working.is_float and working.bits == 16 and exponent.dtype is not x.dtype else working
    result = binary(graph, "pow.Tensor_Tensor", graph.cast(x, working), graph.cast(exponent, working))
    if working.is_float and not x.dtype.is_float:
        result = graph.apply(_nearly_whole, result)
    return graph.cast(result, type_of(x))


def _nearly_whole(x: Tensor) -> Tensor:
    """A device may give 8.999999 for 3 ** 2.0, which must not be truncated to 8."""
    return pointwise(lambda v: pu.select(pu.abs(v - pu.rint(v)) <= pu.abs(v) * 2.0**-20, pu.rint(v), v), x)


@reads("BitShift")
def bit_shift(graph: GraphBuilder, x: TensorValue, y: TensorValue, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return binary(graph, f"bitwise_{direction.lower()}_shift.Tensor", x, y)


@reads("Where")
def where(graph: GraphBuilder, condition: TensorValue, x: TensorValue, y: TensorValue) -> Any:
    return graph.apply("where.self", *graph.aligned(condition, x, y))


@reads("Clip")
def clip_by_attributes(graph: GraphBuilder, x: TensorValue, *, min: float = -math.inf, max: float = math.inf) -> Any:
    return clip(graph, x, graph.constant(min, type_of(x)), graph.constant(max, type_of(x)))


@reads("Clip", since=11)
def clip(graph: GraphBuilder, x: TensorValue, low: TensorValue | None = None, high: TensorValue | None = None) -> Any:
    bounds = [each and _as_number(graph.reshape(each, []), x) for each in (low, high)]
    return graph.apply("clamp", x, *bounds) if low or high else x


@reads("PRelu")
def prelu(graph: GraphBuilder, x: TensorValue, slope: TensorValue) -> Any:
    return graph.apply(_prelu, x, graph.aligned_to(slope, shape_of(x)))


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(lambda v, factor: pu.select(v < 0, v * factor, v), x, slope)


@reads("LeakyRelu")
def leaky_relu(graph: GraphBuilder, x: TensorValue, *, alpha: float = 0.01) -> Any:
    return graph.apply("leaky_relu", x, alpha)


@reads("Elu")
def elu(graph: GraphBuilder, x: TensorValue, *, alpha: float = 1.0) -> Any:
    return graph.apply("elu", x, alpha)


@reads("Celu")
def celu(graph: GraphBuilder, x: TensorValue, *, alpha: float = 1.0) -> Any:
    if not alpha:
        raise pu.FormatError("its alpha is 0")
    return graph.apply("elu", x, alpha, 1, 1 / alpha)


@reads("Selu")
def selu(graph: GraphBuilder, x: TensorValue, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Any:
    return graph.apply("elu", x, alpha, gamma)


@reads("Gelu")
def gelu(graph: GraphBuilder, x: TensorValue, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return graph.apply("gelu", x, approximate)


@reads("com.microsoft::BiasGelu")
def bias_gelu(graph: GraphBuilder, x: TensorValue, bias: TensorValue) -> Any:
    return gelu(graph, binary(graph, "add.Tensor", x, bias))


@reads("com.microsoft::FastGelu")
def fast_gelu(graph: GraphBuilder, x: TensorValue, bias: TensorValue | None = None) -> Any:
    return gelu(graph, binary(graph, "add.Tensor", x, bias) if bias else x, approximate="tanh")


@defines("com.microsoft::QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return pointwise(lambda v: v * pu.sigmoid(alpha * v), x)


@defines("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return pointwise(lambda v: pu.clamp(v * alpha + beta, 0, 1), x)


@defines("Sign")
def sign(x: Tensor) -> Tensor:
    """Unlike PyTorch's, it keeps a NaN."""
    return pointwise(lambda v: pu.select(v > 0, convert(1, v.dtype), pu.select(v < 0, convert(-1, v.dtype), v)), x)


@defines("IsInf")
def is_inf(x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Tensor:
    return predicate(lambda v: pu.isinf(v) & pu.select(v < 0, bool(detect_negative), bool(detect_positive)), x)


# `saturate` and `round_mode` apply only to floats of 8 bits, which are refused.
@reads("Cast", since=6)
def cast(graph: GraphBuilder, x: TensorValue, *, to: int, saturate: int = 1, round_mode: str = "up") -> TensorValue:
    return graph.cast(x, element_type(to))


@reads("CastLike")
def cast_like(
    graph: GraphBuilder, x: TensorValue, like: TensorValue, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    return graph.cast(x, type_of(like))


@defines("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype.bits != x.dtype.bits or dtype is pu.bool_:
        raise pu.UnsupportedError(f"{x.dtype} can be viewed only as a number of the same width")
    return map_elements(lambda v: pu.bitcast(dtype, convert(v, pu.u8) if x.dtype is pu.bool_ else v), x)


@reads("Identity", takes_any_value=True)
def identity(graph: GraphBuilder, x: Any) -> Any:
    return x


@reads("Dropout", since=7)
def dropout_without_mask(graph: GraphBuilder, x: TensorValue, *, ratio: float = 0.5) -> Any:
    return x


@reads("Dropout", since=10)
def dropout_by_attribute(graph: GraphBuilder, x: TensorValue, *, ratio: float = 0.5) -> Any:
    """These versions always run for inference."""
    return x, graph.apply("full", shape_of(x), True, pu.bool_)


@reads("Dropout", since=12)
def dropout(
    graph: GraphBuilder,
    x: TensorValue,
    ratio: TensorValue | None = None,
    training: TensorValue | None = None,
    *,
    seed: int = 0,  # It matters only in training, which is refused.
) -> Any:
    if training and graph.integer(training) and (ratio is None or graph.number(ratio)):
        raise pu.UnsupportedError("it is random in training; export the model for inference")
    return dropout_by_attribute(graph, x)
