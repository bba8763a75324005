"""The constant folder: what each operation gives on known operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from pumice.runtime.dtypes import DType

from .node import Op

Number = bool | int | float

# Significand bits, and the exponents of the smallest subnormal and of the first power of two that overflows.
_FLOAT_FORMATS = {"f16": (11, -24, 16), "bf16": (8, -133, 128), "f32": (24, -149, 128), "f64": (53, -1074, 1024)}
_PLAIN: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.FLOOR_DIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: lambda a, b: a if a != a or a < b else b,
    Op.MAX: lambda a, b: a if a != a or a > b else b,
}
FOLDABLE = frozenset({*_PLAIN, Op.NEG, Op.DIV, Op.NOT, Op.SHL, Op.SHR, Op.CAST, Op.BITCAST})


def convert(value: Number, dtype: DType) -> Number:
    """`value` as CAST would give it in `dtype`. Floats round once, straight from the exact value."""
    if dtype.is_float:
        return _round_float(value, dtype)
    if not dtype.is_integer:
        return value != 0
    if isinstance(value, float):
        return 0 if value != value else int(max(dtype.min, min(dtype.max, value)))
    return (value - dtype.min) % (1 << dtype.bits) + dtype.min


def _round_float(value: Number, dtype: DType) -> float:
    if value == 0 or (isinstance(value, float) and not math.isfinite(value)):
        return float(value)
    precision, tiniest, overflow = _FLOAT_FORMATS[dtype.name]
    exponent = math.frexp(value)[1] if isinstance(value, float) else value.bit_length()
    step = max(exponent - precision, tiniest)
    count = round(math.ldexp(abs(value), -step) if isinstance(value, float) else abs(value) / Fraction(2) ** step)
    magnitude = math.inf if count.bit_length() + step > overflow else math.ldexp(count, step)
    return -magnitude if value < 0 else magnitude


def fold(op: Op, dtype: DType, operand_type: DType, a: Any, b: Any) -> Number:
    """The result of `op` in `dtype`. An operation of one operand ignores `b`."""
    if op is Op.BITCAST:
        return convert(np.array(a, operand_type.numpy).view(dtype.numpy).item(), dtype)
    if op is Op.DIV:
        with np.errstate(all="ignore"):
            result = float(np.float64(a) / b)
    elif op is Op.NOT:
        result = ~a if dtype.is_integer else not a
    elif op is Op.SHL or op is Op.SHR:
        count = b if 0 <= b < dtype.bits else dtype.bits
        result = a << count if op is Op.SHL else a >> count
    else:
        result = a if op is Op.CAST else -a if op is Op.NEG else _PLAIN[op](a, b)
    return convert(result, dtype)
