"""Losses that need a definition because PyTorch's decomposition of them disagrees with its kernel."""

from __future__ import annotations

import pumice as pu

from ..promotion import convert, map_elements, to_dtype, widen
from ..registry import operator
from ..tensor import Index, Tensor, define, reduction_vars, require
from .reductions import mean, sum_
from .views import with_an_axis


@operator("multilabel_margin_loss")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    """Each row of `target` lists classes, up to its first -1."""
    scores, labels = with_an_axis(x), with_an_axis(target)
    rows, classes = scores.shape[:-1], scores.shape[-1]
    require(labels.shape, lambda i: (labels[i] >= -1) & (labels[i] < classes), "A class is out of range")
    j, other = reduction_vars([classes, classes])
    ends = define(rows, lambda i: pu.min_over(pu.select(labels[(*i, j)] < 0, j, classes), j), "ends")

    def mentions(i: Index) -> pu.Expr:
        return pu.sum(pu.cast(pu.i32, (j < ends[i[:-1]]) & (labels[(*i[:-1], j)] == i[-1])), j)

    listed = define(scores.shape, mentions, "listed")

    def total(i: Index) -> pu.Expr:
        margin = pu.maximum(1 - widen(scores[(*i, j)]) + widen(scores[(*i, other)]), 0)
        counts = (listed[(*i, j)] > 0) & (listed[(*i, other)] == 0)
        return pu.sum(pu.select(counts, listed[(*i, j)] * margin, 0), j, other)

    losses = map_elements(lambda value: value / convert(classes, value.dtype), define(rows, total, "total"))
    return to_dtype((losses, mean(losses), sum_(losses))[reduction], x.dtype)
