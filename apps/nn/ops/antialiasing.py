"""Resizing with a filter that widens as the image shrinks, as image preprocessing does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ..promotion import compute_type, to_dtype
from ..registry import operator
from ..sizes import fixed, replaced
from ..tensor import Index, Tensor, define

Filter = Callable[[NDArray[Any]], NDArray[Any]]


def _cubic(d: NDArray[Any]) -> NDArray[Any]:
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0))


def _filtered(x: Tensor, axis: int, count: int, step: float, radius: int, weight_at: Filter) -> Tensor:
    extent, width = x.shape[axis], max(step, 1)
    centres = (np.arange(count)[:, None] + 0.5) * step
    starts = np.maximum(centres - radius * width + 0.5, 0).astype(np.int32)
    places = starts + np.arange(2 * int(np.ceil(radius * width)) + 1)
    weights = weight_at(np.abs(places + 0.5 - centres) / width) * (places < extent)
    totals = weights.sum(1, keepdims=True)
    table = Tensor.constant((weights / np.where(totals, totals, 1)).astype(x.dtype.numpy), "weights")
    first, k = Tensor.constant(starts[:, 0], "starts"), pu.RVar("k", places.shape[1])

    def element(i: Index) -> pu.Expr:
        weight, value = table[i[axis], k], x[replaced(i, axis, pu.clamp(first[i[axis]] + k, 0, extent - 1))]
        return pu.sum(pu.select(weight == 0, 0, weight * value), k)

    return define(replaced(x.shape, axis, count), element, f"axis{axis}")


def _register(name: str, radius: int, weight_at: Filter) -> None:
    @operator(f"_upsample_{name}2d_aa.default")
    def resize(
        x: Tensor,
        output_size: Sequence[int],
        align_corners: bool,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        if not x.dtype.is_float:
            raise pu.UnsupportedError("antialiased resizing needs a float type")
        result = to_dtype(x, compute_type(x.dtype))
        for axis, scale in ((3, scales_w), (2, scales_h)):
            extent, count = fixed(x.shape[axis], "the image's size"), fixed(output_size[axis - 2], "the new size")
            step = (extent - 1) / (count - 1) if align_corners and count > 1 else 1 / scale if scale else extent / count
            if count != extent:
                result = _filtered(result, axis, count, 0 if align_corners and count == 1 else step, radius, weight_at)
        return to_dtype(result, x.dtype)


_register("bilinear", 1, lambda d: np.maximum(1 - d, 0))
_register("bicubic", 2, _cubic)
