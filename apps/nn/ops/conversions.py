"""Conversions from one element type to another."""

from __future__ import annotations

import pumice as pu

from ..promotion import convert, to_dtype
from ..registry import operator
from ..tensor import Tensor, define


@operator("to.dtype", "to.dtype_layout", "to.device", "_to_copy", "prims::convert_element_type")
def to(x: Tensor, dtype: pu.DType | None = None) -> Tensor:
    return to_dtype(x, dtype)


@operator("type_as", "to.other")
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return to_dtype(x, other.dtype)


@operator("copy.default")
def copy(x: Tensor, src: Tensor) -> Tensor:
    return define(x.shape, lambda i: convert(src.broadcast_at(i, x.shape), x.dtype))


@operator("view.dtype", "view_copy.dtype")
def reinterpret(x: Tensor, dtype: pu.DType) -> Tensor:
    if dtype.bits != x.dtype.bits or pu.bool_ in (dtype, x.dtype):
        raise pu.UnsupportedError(f"{x.dtype} can be viewed only as another number of the same width")
    return define(x.shape, lambda i: pu.bitcast(dtype, x[i]))
