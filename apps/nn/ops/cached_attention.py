"""Attention over a cache that is only partly filled. Its time follows the keys in use, and not the cache's room.

The keys in use are those that the model narrows the cache to, or those between the first and the last that its mask
shows. Either way they are a ragged RVar, over which one reduction computes an online softmax:

    t = RVar("t", end - first, start=first, max=room)
    row_max, row_sum, acc = reduce((sum(query[q, d] * key[t, d], d), 1, value[t, e]), t, op=rescale_and_add)
    out[q, e] = acc / row_sum
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pumice as pu

from ..promotion import LARGEST_FLOAT, convert, to_dtype, widen
from ..registry import operator
from ..scope import current_scope
from ..sizes import Extent, Shape, broadcast_shapes, ceil_div, fixed, is_fixed, most, product
from ..tensor import Index, Scalar, Tensor, define, index_vars, new_func
from .attention import flash_attention, shared_heads, suits_flash_attention
from .elementwise import scaled
from .products import multiplied, operand

# A float mask hides a key with an entry this low, or with its type's lowest.
_HIDING_ENTRY = -1e9
_LOWEST = -LARGEST_FLOAT[pu.f32]  # A maximum is kept finite, or two hidden keys would give -inf - -inf, which is NaN.
_SHORTEST_SPLIT, _LONGEST_UNSPLIT, _MOST_SPLITS = 16, 256, 32


# A step between a score and its softmax. It is ["mul", factor], ["tanh"], ["add", tensor, sign], or it puts a number in
# the score's place: ["fill", mask, number] where the mask is true, and ["keep", mask, number] where it is false.
Adjustment: TypeAlias = list[Any]


def hiding_limit(dtype: pu.DType) -> float:
    return max(_HIDING_ENTRY, -LARGEST_FLOAT[dtype])


def _adjusted(score: pu.Expr, adjustments: Sequence[Adjustment], index: Index, shape: Shape) -> pu.Expr:
    for adjustment in adjustments:
        match adjustment:
            case ["mul", factor]:
                score = score * factor
            case ["tanh"]:
                score = pu.tanh(score)
            case ["add", term, sign]:
                score = score + sign * convert(term.broadcast_at(index, shape), pu.f32)
            case ["fill", mask, number]:
                score = pu.select(mask.broadcast_at(index, shape), number, score)
            case ["keep", mask, number]:
                score = pu.select(mask.broadcast_at(index, shape), score, number)
    return score


@operator("pumice::as_mask", fold=False)
def as_mask(adjustments: Sequence[Adjustment], dtype: pu.DType) -> Tensor:
    """What they make of scores of 0, as a float mask."""
    shape = broadcast_shapes(*[each[1].shape for each in adjustments])
    return define(shape, lambda i: convert(_adjusted(pu.cast(pu.f32, 0), adjustments, i, shape), dtype))


@operator("pumice::visible_keys")
def visible_keys(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a mask, the first key that it shows and the key after the last.

    A float mask only lowers scores, so it hides a key only by comparison with one that it leaves far higher. A row
    without such a key needs all of them.
    """
    keys, rows = mask.shape[-1], mask.shape[:-1]
    t, row = pu.RVar("t", keys), index_vars(len(rows))
    entry = mask[(*row, t)]
    if mask.dtype is pu.bool_:
        is_shown = is_clear = entry
    else:
        limit = hiding_limit(mask.dtype)
        is_shown, is_clear = ~(entry <= limit), entry > limit / 2
    span = new_func(rows, "span")
    span[row] = pu.reduce(
        (pu.select(is_shown, t, keys), pu.select(is_shown, t + 1, 0), pu.cast(pu.i32, is_clear)),
        t,
        op=lambda a, b: (pu.minimum(a[0], b[0]), pu.maximum(a[1], b[1]), pu.maximum(a[2], b[2])),
        identity=(pu.i32.max, 0, 0),
    )

    def bound(i: Index, component: int, whole: Extent) -> Any:
        found = span[i]
        return found[component] if mask.dtype is pu.bool_ else pu.select(found[2] > 0, found[component], whole)

    return define(rows, lambda i: bound(i, 0, 0), "first"), define(rows, lambda i: bound(i, 1, keys), "end")


@operator("pumice::cached_attention")
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: Scalar,
    causal: bool,
    zero_masked_rows: bool,
    first: Tensor | None,
    end: Tensor | None,
    length: Extent | None,
    adjustments: Sequence[Adjustment] | None = None,
    sink: Tensor | None = None,
) -> Tensor:
    """`attention` to the first `length` keys, or to those from `first` up to `end`, which broadcast over the queries.

    Where `key` and `value` have fewer heads than `query`, neighbouring heads of `query` share one. With
    `adjustments`, which follow the scale, each batch has one query and the result has the type of `value`. A `sink`
    is one more logit for each query, whose value is 0.
    """
    if query.ndim > 2 and adjustments is None:
        heads = fixed(query.shape[-3], "the number of heads")
        key, value = (shared_heads(x, heads) if x.ndim > 2 and x.shape[-3] < heads else x for x in (key, value))
    end = to_dtype(end, pu.i32) if end is not None else None
    if suits_flash_attention(query, key, value, mask, is_partly_used=True):
        length = length if end is None else _greatest(end)[()]
        return flash_attention(query, key, value, mask, scale, causal, zero_masked_rows, length)

    def used_keys(row: Index, rows: Shape) -> tuple[Any, Any]:
        start = 0 if first is None else first.broadcast_at(row, rows)
        stop = end.broadcast_at(row, rows) if end is not None else key.shape[-2] if length is None else length
        return start, pu.minimum(stop, row[-1] + 1) if causal else stop

    steps = list(adjustments or ())
    if mask is not None:
        steps.append(["keep", mask, -math.inf] if mask.dtype is pu.bool_ else ["add", mask, 1])
    return _ragged_attention(query, key, value, steps, scale, used_keys, zero_masked_rows, sink)


def _greatest(ends: Tensor) -> Tensor:
    """All the layers that share a mask share this too."""
    if not ends.ndim:
        return ends
    known = current_scope().greatest
    if ends.source not in known:
        over = tuple(pu.RVar(f"r{axis}", extent) for axis, extent in enumerate(ends.shape))
        known[ends.source] = define((), lambda _: pu.max_over(ends[over], over), "length")
    found: Tensor = known[ends.source]
    return found


def _rescale_and_add(a: tuple[pu.Expr, ...], b: tuple[pu.Expr, ...]) -> tuple[pu.Expr, ...]:
    """Merges two parts of a softmax. Each has its greatest logit, and two sums that are relative to that."""
    row_max = pu.maximum(a[0], b[0])
    rescale_a, rescale_b = pu.fast_exp(a[0] - row_max), pu.fast_exp(b[0] - row_max)
    return row_max, a[1] * rescale_a + b[1] * rescale_b, a[2] * rescale_a + b[2] * rescale_b


def _ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    adjustments: Sequence[Adjustment],
    scale: Scalar,
    used_keys: Callable[[Index, Shape], tuple[Any, Any]],
    zero_masked_rows: bool,
    sink: Tensor | None,
) -> Tensor:
    masks = [x for each in adjustments for x in each if isinstance(x, Tensor)]
    batch = broadcast_shapes(*[x.shape[:-2] for x in (query, key, value, *masks)])
    (queries, depth), (room, width) = query.shape[-2:], value.shape[-2:]
    rows, dtype, splits = (*batch, queries), value.dtype, _split_count(product((*batch, queries)), room)
    query, key, value = operand(query), operand(key), operand(value)
    *row, split, e = index_vars(len(rows) + 2)
    start, stop = used_keys(tuple(row), rows)
    if splits > 1:
        share = ceil_div(stop - start, splits * _SHORTEST_SPLIT) * _SHORTEST_SPLIT
        start, stop = start + split * share, pu.minimum(start + (split + 1) * share, stop)
    longest = room if splits == 1 else ceil_div(room, splits * _SHORTEST_SPLIT) * _SHORTEST_SPLIT
    t, d = pu.RVar("t", stop - start, start=start, max=longest), pu.RVar("d", depth)

    left, right = (
        query.broadcast_at((*row, d), (*rows, depth)),
        key.broadcast_at((*row[:-1], t, d), (*batch, room, depth)),
    )
    logit = _adjusted(scaled(pu.sum(multiplied(left, right), d), scale), adjustments, (*row, t), (*rows, room))
    weight = convert(logit != -math.inf, pu.f32)
    weighted = weight * widen(value.broadcast_at((*row[:-1], t, e), (*batch, room, width)))
    parts = new_func((*rows, splits, width), "parts")
    parts[(*row, split, e)] = _softmax_sums((pu.maximum(logit, _LOWEST), weight, weighted), t)

    def element(i: Index) -> pu.Expr:
        s = pu.RVar("split", splits)
        sums = parts[(*i[:-1], 0, i[-1])] if splits == 1 else _softmax_sums(parts[(*i[:-1], s, i[-1])], s)
        if sink is not None:
            logit = convert(sink.broadcast_at((*i[:-1], 0), (*rows, 1)), pu.f32)
            sums = _rescale_and_add(sums, (logit, pu.cast(pu.f32, 1), pu.cast(pu.f32, 0)))
        _, row_sum, acc = sums
        return convert(pu.select(row_sum == 0, 0.0 if zero_masked_rows else math.nan, acc / row_sum), dtype)

    return define((*rows, width), element)


def _softmax_sums(terms: tuple[pu.Expr, ...], over: pu.RVar) -> Any:
    return pu.reduce(terms, over, op=_rescale_and_add, identity=(_LOWEST, 0, 0))


def _split_count(rows: Extent, room: Extent) -> int:
    """Few queries can't fill a GPU, so as in Flash-Decoding each one's keys are split among several workgroups."""
    target = current_scope().target
    if not is_fixed(rows) or not target.model.has_cheap_barriers or most(room) <= _LONGEST_UNSPLIT:
        return 1
    splits: int = min(2 * target.compute_units // rows, _MOST_SPLITS)
    return splits if splits >= 4 else 1
