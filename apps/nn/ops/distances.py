"""Distances between the rows of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import pumice as pu

from ..promotion import convert, map_elements, widen
from ..registry import operator
from ..sizes import Extent, broadcast_shapes, fixed
from ..tensor import Index, Tensor, define


def _norms(shape: Sequence[Extent], like: Tensor, p: float, difference: Callable[[Index, pu.RVar], pu.Expr]) -> Tensor:
    """At each index, the p-norm of `difference` along the last axis of `like`, in the type of `like`."""
    k = pu.RVar("k", like.shape[-1])

    def total(i: Index) -> pu.Expr:
        gap = pu.abs(difference(i, k))
        if p == math.inf:
            return pu.maximum(pu.max_over(gap, k), 0)
        return pu.sum(convert(gap != 0, gap.dtype) if p == 0 else gap**p, k)

    root = 1 / p if 0 < p < math.inf else 1
    return map_elements(lambda value: convert(value**root, like.dtype), define(shape, total, "total"))


@operator("cdist", "_cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """It ignores `compute_mode`, and always subtracts the rows, which is more accurate than a matrix product."""
    batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])

    def element(x: Tensor, i: Index, row: pu.Expr, k: pu.RVar) -> pu.Expr:
        return widen(x.broadcast_at((*i[:-2], row, k), (*batch, *x.shape[-2:])))

    shape = (*batch, x1.shape[-2], x2.shape[-2])
    return _norms(shape, x1, p, lambda i, k: element(x1, i, i[-2], k) - element(x2, i, i[-1], k))


@operator("pdist", "_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    rows = fixed(x.shape[0], "the number of rows")
    pairs = Tensor.constant(np.array(np.triu_indices(rows, 1), np.int32), "pairs")

    def element(i: Index, side: int, k: pu.RVar) -> pu.Expr:
        return widen(x[pu.clamp(pairs[side, i[0]], 0, rows - 1), k])

    return _norms(pairs.shape[1:], x, p, lambda i, k: element(i, 0, k) - element(i, 1, k))
