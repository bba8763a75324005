"""Activation functions."""

from __future__ import annotations

import math

import pumice as pu

from ..promotion import compute_type, convert, pointwise, require_representable
from ..registry import operator
from ..sizes import larger, smaller
from ..tensor import Scalar, Tensor
from .elementwise import clamp, unary
from .views import reshape

# A polynomial in t, highest power first, that gives log2 of the normal distribution's tail beyond t. It was fitted on
# [0, 5.2] and keeps falling after that, so a larger t needs no clamp.
_LOG2_TAIL = (
    -1.86587061e-06, 6.23311464e-05, -0.000936953053, 0.00853474336, -0.0540157703, -0.458411023, -1.15126962,
    -0.999994284,
)  # fmt: skip


def _softplus(x: pu.Expr) -> pu.Expr:
    return pu.maximum(x, 0) + pu.log1p(pu.exp(-pu.abs(x)))


def _hardsigmoid(x: pu.Expr) -> pu.Expr:
    return pu.clamp(x + 3, 0, 6) * (1 / 6)


def _gelu_for_16_bits(x: pu.Expr) -> pu.Expr:
    """GELU for 16-bit floats. It takes a third of the work of erf, and is within 4e-6 where such a type can show it."""
    exponent = _LOG2_TAIL[0] * pu.abs(x) + _LOG2_TAIL[1]
    for term in _LOG2_TAIL[2:]:
        exponent = exponent * pu.abs(x) + term
    tail = pu.fast_exp2(exponent)
    return x * pu.select(x < 0, tail, 1 - tail)


relu = unary("relu", lambda x: pu.maximum(x, 0))
unary("relu6", lambda x: pu.clamp(x, 0, 6))
unary("hardsigmoid", _hardsigmoid)
unary("hardswish", lambda x: x * _hardsigmoid(x))
unary("mish", lambda x: x * pu.tanh(_softplus(x)))
unary("log_sigmoid", lambda x: -_softplus(-x))


@operator("silu")
def silu(x: Tensor) -> Tensor:
    """A 16-bit result can't show the error of `fast_exp2`, which takes a third of the work of `sigmoid`."""
    if x.dtype.bits == 16:
        return pointwise(lambda v: v / (1 + pu.fast_exp2(v * -math.log2(math.e))), x)
    return pointwise(lambda v: v * pu.sigmoid(v), x)


@operator("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none" and x.dtype.bits == 16:
        return pointwise(_gelu_for_16_bits, x)
    if approximate == "none":
        return pointwise(lambda v: 0.5 * v * (1 + pu.erf(v * math.sqrt(0.5))), x)
    if approximate != "tanh":
        raise pu.UnsupportedError(f"there is no approximation '{approximate}'")
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    return pointwise(lambda v: v * pu.sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v * v * v)), x)


@operator("hardtanh")
def hardtanh(x: Tensor, min_val: Scalar = -1, max_val: Scalar = 1) -> Tensor:
    """Unlike `clamp`, it keeps an integer type when the limits are floats."""
    if x.dtype.is_float:
        return clamp(x, min_val, max_val)
    low, high = larger(min_val, x.dtype.min), smaller(max_val, x.dtype.max)
    return clamp(x, *[convert(limit, pu.i64) if isinstance(limit, pu.Expr) else int(limit) for limit in (low, high)])


@operator("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return pointwise(lambda v: pu.select(v > 0, v, v * negative_slope), x)


@operator("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = reshape(weight, (-1,) + (1,) * (x.ndim - 2) if x.ndim > 1 else ())
    return pointwise(lambda v, slope: pu.select(v > 0, v, v * slope), x, slopes)


@operator("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return pointwise(lambda v: pu.select(v > 0, v * scale, pu.expm1(v * input_scale) * (alpha * scale)), x)


@operator("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return pointwise(lambda v: pu.select(v * beta > threshold, v, _softplus(v * beta) / beta), x)


@operator("threshold")
def threshold(x: Tensor, threshold: Scalar, value: Scalar) -> Tensor:
    require_representable(threshold, compute_type(x.dtype))
    require_representable(value, x.dtype)
    return pointwise(lambda v: pu.select(v <= convert(threshold, v.dtype), convert(value, v.dtype), v), x)


@operator("rrelu")
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3) -> Tensor:
    """Outside training, the random slope is replaced by its mean."""
    return leaky_relu(x, (lower + upper) / 2)
