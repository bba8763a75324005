"""Attention. Every form of it goes through `attention`, including those that a model writes as separate operators."""

from __future__ import annotations

import math

import numpy as np
import pumice as pu

from ...linalg import Attention
from ..promotion import compute_type, convert, to_dtype
from ..registry import operator
from ..scope import current_scope
from ..sizes import Extent, broadcast_shapes, fixed, is_fixed, product, replaced, same
from ..tensor import Index, Scalar, Tensor, define
from .elementwise import scaled
from .normalization import normalized_exponentials
from .products import matrix_product, operand

_LONGEST_HEAD = 128
_SHORTEST_SEQUENCE = 8


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: Scalar,
    causal: bool = False,
    zero_masked_rows: bool = True,
) -> Tensor:
    """softmax(scale * query @ key.T + mask) @ value, over the last two axes; the others broadcast.

    A bool mask is true where a key may be seen. With `causal`, query i sees keys 0 to i. A query that sees no key
    gives zeros, or NaN without `zero_masked_rows`.
    """
    if suits_flash_attention(query, key, value, mask):
        return flash_attention(query, key, value, mask, scale, causal, zero_masked_rows)
    scores = matrix_product(query, key, transpose_b=True)
    shape = scores.shape if mask is None else broadcast_shapes(scores.shape, mask.shape)

    def logit(i: Index) -> pu.Expr:
        score = scaled(scores.broadcast_at(i, shape), scale)
        if mask is not None:
            entry = mask.broadcast_at(i, shape)
            is_boolean = mask.dtype is pu.bool_
            score = pu.select(entry, score, -math.inf) if is_boolean else score + convert(entry, score.dtype)
        return pu.select(i[-1] <= i[-2], score, -math.inf) if causal else score

    is_halved = current_scope().half_operands and value.dtype is pu.f32
    logits = define(shape, logit, "logits")
    dtype = pu.f16 if is_halved else value.dtype
    if is_fixed(key.shape[-2]) and key.shape[-2] < _SHORTEST_SEQUENCE:
        dtype = compute_type(dtype)  # So short a sum is no work for matrix units, which alone need rounded weights.
    weights = normalized_exponentials(logits, -1, dtype, safe=zero_masked_rows)
    return to_dtype(matrix_product(weights, value), query.dtype)


def suits_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_partly_used: bool = False
) -> bool:
    """Whether to use FlashAttention, rather than two matrix products with a softmax between them.

    FlashAttention keeps a row of the output in registers, so the heads must be short. Each workgroup walks over all
    the keys, so it also needs enough queries to fill the device. With few of them, as in decoding, separate products
    are faster, because they can spread the keys over workgroups. If the keys are a cache that `is_partly_used`, their
    number says nothing of the work.
    """
    if any(x is not None and (x.is_empty or x.dtype is pu.f64) for x in (query, key, value, mask)):
        return False
    are_short = all(is_fixed(x.shape[-1]) and x.shape[-1] <= _LONGEST_HEAD for x in (query, value))
    rows, keys = product(query.shape[:-1]), key.shape[-2]
    target = current_scope().target
    if not (target.model.has_cheap_barriers or (is_fixed(rows, keys) and 4 * rows * keys > target.max_buffer_bytes)):
        return False  # On a CPU, separate products compile and run faster, provided that the scores fit in a buffer.
    if is_fixed(rows, keys) and not is_partly_used and keys > 512 + rows * keys // 3000:
        return False  # A few workgroups would each walk over very many keys.
    are_short = are_short and _key_block_size(operand(key), value) > 0
    return are_short and not any(is_fixed(x.shape[-2]) and x.shape[-2] < _SHORTEST_SEQUENCE for x in (query, key))


def _key_block_size(key: Tensor, value: Tensor) -> int:
    """How many keys and values to stage in shared memory at a time, or 0 if even the smallest block doesn't fit.

    There must be room for two blocks, for double buffering. Without matrix units, the queries are staged there too.
    """
    target, depth = current_scope().target, key.shape[-1]
    room = target.max_shared_bytes - 8192 - (0 if key.dtype is pu.f16 and target.matrix_shapes else 80 * depth)
    bytes_per_key = 2 * (depth + value.shape[-1]) * key.dtype.itemsize
    return next((count for count in (32, 16) if count * bytes_per_key <= room), 0)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: Scalar, causal: bool, zero_masked_rows: bool,
    length: Extent | None = None,
) -> Tensor:  # fmt: skip
    batch = broadcast_shapes(*[x.shape[:-2] for x in (query, key, value, mask) if x is not None])
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]

    def broadcast(x: Tensor, *plane: Extent) -> pu.Source:
        return define((*batch, *plane), lambda i: x.broadcast_at(i, (*batch, *plane)), "operand").source

    sources = [broadcast(operand(query), queries, depth), broadcast(operand(key), keys, depth)]
    sources += [broadcast(operand(value), keys, width)] + ([] if mask is None else [broadcast(mask, queries, keys)])
    attended = Attention(
        *sources, scale=scale, causal=causal, block=(128, _key_block_size(operand(key), value)),
        zero_unseen=zero_masked_rows, dtype=query.dtype, name=current_scope().name, length=length,
    )  # fmt: skip
    return Tensor(attended.out)


def _simplified_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> tuple[Tensor | None, bool]:
    """Drops a constant mask that hides nothing, or that only makes attention causal.

    It returns the mask that is still needed, if any, and whether attention must now be causal.
    """
    if mask is None or mask.data is None:
        return mask, False
    batch = broadcast_shapes(query.shape[:-2], key.shape[:-2])
    widens_batch = mask.ndim > len(batch) + 2 or any(
        same(a, 1) and b != 1 for a, b in zip(batch[::-1], mask.shape[-3::-1])
    )
    if widens_batch:
        return mask, False
    seen, hidden = (True, False) if mask.dtype is pu.bool_ else (0.0, -math.inf)
    if mask.splat == seen:
        return None, False
    plane = query.shape[-2], key.shape[-2]
    if is_fixed(*plane) and mask.shape[-2:] == plane and (mask.data == np.where(np.tri(*plane), seen, hidden)).all():
        return None, True
    return mask, False


def shared_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each head of the keys or values for the group of query heads that shares it."""
    group = heads // fixed(x.shape[-3], "the number of heads")
    axis = x.ndim - 3
    return x if group == 1 else define(replaced(x.shape, axis, heads), lambda i: x[replaced(i, axis, i[axis] // group)])


@operator("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (shared_heads(x, fixed(query.shape[-3], "the number of heads")) for x in (key, value))
    if scale is None:
        depth = query.shape[-1]
        scale = max(depth, 1) ** -0.5 if is_fixed(depth) else pu.rsqrt(convert(depth, compute_type(query.dtype)))
    mask, is_triangle = _simplified_mask(attn_mask, query, key)
    return attention(query, key, value, mask, scale, is_causal or is_triangle)


@operator("pumice::attention")
def spelled_out_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The operator that the importer puts in place of a product, a softmax and a second product."""
    mask, is_triangle = _simplified_mask(mask, query, key)
    return attention(query, key, value, mask, scale, is_triangle, zero_masked_rows=False)
