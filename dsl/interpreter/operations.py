"""What each operation gives on arrays. Callers silence NumPy's warnings, since every result here is defined."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType, bf16, f16, f64, from_numpy

from ..ir.expressions import MathCall
from ..ir.node import Node, Op

# An array or a NumPy scalar.
Data = Any

UFUNCS: dict[Op, Any] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOOR_DIV: np.floor_divide,
    Op.MOD: np.remainder,
    Op.NEG: np.negative,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.SELECT: np.where,
    Op.TRIP_COUNT: np.positive,
}


def _elementwise(function: Callable[[float], float]) -> Callable[[Data], Data]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _bits(x: Data) -> Data:
    """The bits of each integer along a new last axis, highest first."""
    return x[..., None] >> np.arange(8 * x.itemsize, dtype=x.dtype)[::-1] & 1


_NOT_IN_NUMPY: dict[str, Callable[..., Data]] = {
    "popcount": lambda x: _bits(x).sum(-1, x.dtype),
    "clz": lambda x: (np.maximum.accumulate(_bits(x), -1) == 0).sum(-1, x.dtype),
    "erf": _elementwise(math.erf),
    "erfc": _elementwise(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "lerp": lambda a, b, t: np.where(t < 0.5, a + t * (b - a), b - (1 - t) * (b - a)),
    "strict_add": np.add,
    "strict_mul": np.multiply,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(np.float64),
}


def apply(node: Node, operands: list[Data]) -> Data:
    if node.op is Op.CAST:
        return convert(operands[0], node.dtype)
    if node.op is Op.BITCAST:
        return np.asarray(operands[0]).view(node.dtype.numpy)
    if isinstance(node, MathCall):
        return _math(node, [np.asarray(operand) for operand in operands])
    if node.op in (Op.MIN, Op.MAX) and node.dtype.is_float:
        # Between 0.0 and -0.0 the second wins, as on a device. NumPy's choice varies with the type.
        return np.where(operands[0] == operands[1], operands[1], UFUNCS[node.op](*operands))
    return UFUNCS[node.op](*operands)


def _math(node: MathCall, operands: list[Data]) -> Data:
    name = node.name.removeprefix("fast_")
    function = _NOT_IN_NUMPY.get(name) or getattr(np, name)
    if not node.args[0].dtype.is_float:
        return _integer_power(*operands) if name == "power" else function(*operands)
    return convert(function(*[operand.astype(np.float64) for operand in operands]), node.dtype)


def _integer_power(base: Data, exponent: Data) -> Data:
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(result), result)


def convert(data: Data, dtype: DType) -> Data:
    data = np.asarray(data)
    is_float = data.dtype.kind not in "iub"
    if is_float and dtype.is_integer:
        return _saturate(data.astype(np.float64), dtype)
    if dtype is bf16 or dtype is f16:
        wide = data.astype(np.float64) if is_float or data.itemsize < 8 else _sticky_float64(data)
        data = _sticky_float32(wide)
    elif from_numpy(data.dtype) is bf16:
        data = data.astype(f64.numpy)
    return data.astype(dtype.numpy)


def _saturate(wide: Data, dtype: DType) -> Data:
    above, below = wide >= float(dtype.max), wide <= float(dtype.min)
    inside = np.where(above | below | np.isnan(wide), 0, wide).astype(dtype.numpy)
    return np.where(above, dtype.numpy.type(dtype.max), np.where(below, dtype.numpy.type(dtype.min), inside))


# Rounding twice can differ from rounding once, unless the first step sets the last bit whenever it is inexact.


def _sticky_float64(integers: Data) -> Data:
    coarse = np.where(integers & 0x7FF, (integers >> 11 | 1) << 11, integers)
    return np.where(np.abs(integers.astype(np.float64)) < 2.0**53, integers, coarse).astype(np.float64)


def _sticky_float32(wide: Data) -> Data:
    nearest = wide.astype(np.float32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(wide))
    return np.asarray(truncated | (nearest != wide)).view(np.float32)
