"""Operators that look at how a number is stored, and those of number theory."""

from __future__ import annotations

import math

import pumice as pu

from ..promotion import convert, map_elements, result_type
from ..registry import operator
from ..tensor import Tensor
from .elementwise import binary

_UNSIGNED = {16: pu.u16, 32: pu.u32, 64: pu.u64}
_FRACTION_BITS = {pu.f16: 10, pu.bf16: 7, pu.f32: 23, pu.f64: 52}


def _sign_and_magnitude(x: pu.Expr) -> tuple[pu.Expr, pu.Expr]:
    """The sign bit of a float, in its place, and the other bits. Unlike floats, bits are never flushed to zero."""
    bits, sign = pu.bitcast(_UNSIGNED[x.dtype.bits], x), 1 << x.dtype.bits - 1
    return bits & sign, bits & sign - 1


@operator("nextafter")
def nextafter(x: Tensor, other: Tensor) -> Tensor:
    dtype = result_type(x, other)

    def element(start: pu.Expr, goal: pu.Expr) -> pu.Expr:
        a, b = convert(start, dtype), convert(goal, dtype)
        (sign, size), (goal_sign, goal_size) = _sign_and_magnitude(a), _sign_and_magnitude(b)
        outwards = (sign == goal_sign) & (goal_size > size)
        moved = pu.select(size == 0, goal_sign | 1, sign | pu.select(outwards, size + 1, size - 1))
        has_arrived = (size == goal_size) & ((sign == goal_sign) | (size == 0))
        return pu.select(pu.isnan(a) | pu.isnan(b), math.nan, pu.select(has_arrived, b, pu.bitcast(dtype, moved)))

    return map_elements(element, x, other)


@operator("frexp.Tensor")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    fraction_bits = _FRACTION_BITS[x.dtype]
    exponent_bits = x.dtype.bits - 1 - fraction_bits
    of_a_half = (1 << exponent_bits - 1) - 2  # the exponent field of 0.5

    def parts(value: pu.Expr) -> tuple[pu.Expr, pu.Expr]:
        sign, size = _sign_and_magnitude(value)
        shift = pu.maximum(pu.cast(pu.i32, pu.clz(size)) - exponent_bits, 0)  # normalises a subnormal number
        normal = size << pu.cast(size.dtype, shift)
        mantissa = pu.bitcast(x.dtype, sign | of_a_half << fraction_bits | normal & (1 << fraction_bits) - 1)
        exponent = pu.cast(pu.i32, normal >> fraction_bits) - shift - of_a_half
        is_ordinary = (size != 0) & pu.isfinite(value)
        return pu.select(is_ordinary, mantissa, value), pu.select(is_ordinary, exponent, 0)

    return map_elements(lambda v: parts(v)[0], x), map_elements(lambda v: parts(v)[1], x, role="exponent")


def _gcd(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    """Euclid's algorithm. Any two of its steps at least halve the numbers."""
    start = pu.abs(a), pu.abs(b)
    divisor: pu.Expr = pu.while_loop(lambda _, m: m != 0, lambda n, m: (m, n % m), start, 2 * a.dtype.bits)[0]
    return divisor


binary("gcd", _gcd)
binary("lcm", lambda a, b: pu.abs(a // _gcd(a, b) * b))
