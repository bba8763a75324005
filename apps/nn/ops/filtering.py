"""Separable resizing, which filters one axis at a time with weights that are computed when compiling.

It serves antialiased resizing, and u8 images, for which it reproduces PyTorch's fixed-point arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..promotion import compute_type, to_dtype
from ..sizes import Extent, fixed, replaced
from ..tensor import Index, Tensor, define

Table = NDArray[Any]  # It has a row for each output position, and a column for each tap.
LINEAR, CUBIC = 1, 2  # Each filter is known by its radius.


def _weights(distance: Table, radius: int, a: float) -> Table:
    """A tent, or Keys' cubic with the slope `a` at distance 1."""
    d = np.abs(distance)
    if radius == LINEAR:
        return np.where(d < 1, 1 - d, 0)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))


def _antialiased_taps(extent: int, count: int, step: float, radius: int, corners: bool) -> tuple[Table, Table]:
    """Each output's first input position, and its weights, for a filter that widens as the image shrinks.

    Taps beyond the edge are dropped, and the other weights are scaled to add up to 1.
    """
    centres, width = (np.arange(count)[:, None] + 0.5) * step, max(step, 1)
    starts = np.maximum(centres - radius * width + 0.5, 0).astype(np.int32)
    places = starts + np.arange(2 * int(np.ceil(radius * width)) + 1)
    weights = _weights((places + 0.5 - centres) / width, radius, -0.5) * (places < extent)
    totals = weights.sum(1, keepdims=True)
    return starts, weights / np.where(totals, totals, 1)


def _plain_taps(extent: int, count: int, step: float, radius: int, corners: bool) -> tuple[Table, Table]:
    """The same for a filter of constant width. A tap beyond the edge adds its weight to the element at the edge."""
    outputs = np.arange(count)[:, None]
    centres = outputs * step if corners else (outputs + 0.5) * step - 0.5
    centres = np.maximum(centres, 0) if radius == LINEAR else centres
    below, offsets = np.minimum(np.floor(centres), extent - 1), np.arange(1 - radius, radius + 1)
    places = np.clip(below + offsets, 0, extent - 1).astype(np.int32)
    weights = np.zeros(places.shape)
    np.add.at(
        weights, (outputs, places - places[:, :1]), _weights(offsets - (centres - below).clip(0, 1), radius, -0.75)
    )
    return places[:, :1], weights


def _filtered_along(x: Tensor, axis: int, starts: Table, weights: Table) -> Tensor:
    first, k = Tensor.constant(starts[:, 0], "starts"), pu.RVar("k", weights.shape[1])

    def summed(table: Table, term: Callable[[pu.Expr, pu.Expr], pu.Expr]) -> Tensor:
        known = Tensor.constant(table, "weights")

        def element(i: Index) -> pu.Expr:
            place = pu.clamp(first[i[axis]] + k, 0, x.shape[axis] - 1)
            return pu.sum(term(known[i[axis], k], x[replaced(i, axis, place)]), k)

        return define(replaced(x.shape, axis, len(weights)), element, f"axis{axis}")

    if x.dtype.is_float:
        return summed(weights.astype(x.dtype.numpy), lambda weight, value: pu.select(weight == 0, 0, weight * value))
    # The fixed-point weights have as many fraction bits as keep the largest of them within an i16.
    bits = next((n for n in range(22) if int(0.5 + weights.max() * (2 << n)) >= 1 << 15), 22)
    total = summed(np.trunc(weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32), pu.Expr.__mul__)
    return define(total.shape, lambda i: pu.cast(pu.u8, pu.clamp((total[i] + (1 << bits - 1)) >> bits, 0, 255)))


def resize_by_tables(
    x: Tensor, counts: Sequence[Extent], scales: Sequence[float | None], corners: bool, radius: int, antialias: bool
) -> Tensor:
    if x.dtype is not pu.u8 and not (antialias and x.dtype.is_float):
        raise pu.UnsupportedError(f"this way of resizing doesn't take {x.dtype}")
    result = to_dtype(x, compute_type(x.dtype))
    for axis in (3, 2):
        extent, count = fixed(x.shape[axis], "the image's size"), fixed(counts[axis - 2], "the new size")
        if corners:
            step = (extent - 1) / (count - 1) if count > 1 else 0
        else:
            step = 1 / scale if (scale := scales[axis - 2]) else extent / count
        if count != extent:
            taps = (_antialiased_taps if antialias else _plain_taps)(extent, count, step, radius, corners)
            result = _filtered_along(result, axis, *taps)
    return to_dtype(result, x.dtype)
