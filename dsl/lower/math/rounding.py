"""Rounding to whole numbers. In f64 it is spelled out: without AVX-512, lavapipe's own instructions are wrong."""

from __future__ import annotations

from pumice.runtime.dtypes import f64

from .floats import copysign, format_of
from .terms import Term, native, select, strict_add, strict_sub


def rint(x: Term) -> Term:
    if x.dtype is not f64:
        return native("RoundEven", x)
    whole = 2.0 ** format_of(x).fraction_bits  # from here up, floats have no fraction
    return copysign(select(abs(x) < whole, strict_sub(strict_add(abs(x), whole), whole), x), x)


def floor(x: Term) -> Term:
    return select(rint(x) > x, rint(x) - 1, rint(x)) if x.dtype is f64 else native("Floor", x)


def ceil(x: Term) -> Term:
    return copysign(floor(-x), x) if x.dtype is f64 else native("Ceil", x)


def trunc(x: Term) -> Term:
    return copysign(floor(abs(x)), x) if x.dtype is f64 else native("Trunc", x)
