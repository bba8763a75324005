"""Causal attention over a cache, as FlashAttention's fold over blocks of keys.

The query heads that share a key head are the rows of one tile, so each key is read once. One token has too few rows
to fill a GPU. So, as in Flash-Decoding, the blocks are dealt out among several splits, whose results are then merged.
"""

from __future__ import annotations

import math

import numpy as np
import pumice as pu

KEY_BLOCK = 32
EARLY_POSITIONS = 256
_ROW_BLOCK = 128  # This many rows end their loop together.
_LOWEST = float(np.finfo(np.float32).min)  # A maximum that started at -inf would give -inf - -inf, which is NaN.

t, n, e = pu.vars("t n e")  # A token, a column of its activations, and an element of a head.
h, s, i, j = pu.vars("h s i j")  # A key head, a split, a row of queries, and a key in its block.


def attend(
    queries: pu.Source, keys: pu.Source, values: pu.Source, start: pu.Expr, *,
    scale: float, window: int | None, max_tokens: int, splits: int,
) -> pu.Func:  # fmt: skip
    """`queries[token, head, e]` stand at the positions from `start`, and the caches are `[head, position, e]`.

    The result has each token's heads side by side.
    """
    (tokens, heads, head_dim), (kv_heads, capacity, _) = queries.shape, keys.shape
    # One token's workgroups have few threads, whose registers can't stage a whole block of long heads.
    block_size = KEY_BLOCK // 2 if splits > 1 and head_dim > 128 else KEY_BLOCK
    sharing, blocks = heads // kv_heads, capacity // block_size
    first_block, needed = pu.cast(pu.i32, 0), blocks
    if window is not None:
        first_block = pu.maximum(start - window + 1, 0) // block_size
        needed = min(blocks, (window + max_tokens) // block_size + 2)
    splits = min(splits, needed)
    step, d, r = pu.RVar("step", -(-needed // splits)), pu.RVar("d", head_dim), pu.RVar("r", block_size)

    def define(name: str, *indices: pu.Var, value: object) -> pu.Func:
        func = pu.Func(name)
        func[(h, s, *indices)] = value
        return func

    rows = define("rows", i, e, value=queries[i // sharing, h * sharing + i % sharing, e])

    def attend_to_block(row_max: pu.Func, row_sum: pu.Func, acc: pu.Func) -> tuple[pu.Func, ...]:
        block = first_block + step * splits + s
        stored_at = pu.minimum(block, blocks - 1) * block_size + j
        block_keys = define("block_keys", j, e, value=keys[h, stored_at, e])
        block_values = define("block_values", j, e, value=values[h, stored_at, e])
        scores = define("scores", i, j, value=pu.sum(_f32(rows[h, s, i, d]) * _f32(block_keys[h, s, j, d]), d))
        age = start + i // sharing - (block * block_size + j)
        logits = define("logits", i, j, value=_logit(scores[h, s, i, j], age, scale, window))

        new_max = define("new_max", i, value=row_max[h, s, i])
        new_max[h, s, i] = pu.maximum(new_max[h, s, i], logits[h, s, i, r])
        weights = define("weights", i, j, value=pu.fast_exp2(logits[h, s, i, j] - new_max[h, s, i]))
        rescale = pu.fast_exp2(row_max[h, s, i] - new_max[h, s, i])
        new_sum = define("new_sum", i, value=row_sum[h, s, i] * rescale)
        new_sum[h, s, i] += weights[h, s, i, r]
        new_acc = define("new_acc", i, e, value=acc[h, s, i, e] * rescale)
        new_acc[h, s, i, e] += _f32(pu.cast(values.dtype, weights[h, s, i, r])) * _f32(block_values[h, s, r, e])

        # Past the last block that a workgroup's rows can see, the states stay as they are, and the loop ends.
        last_token = pu.minimum((i // _ROW_BLOCK * _ROW_BLOCK + _ROW_BLOCK - 1) // sharing, tokens - 1)
        is_visible = block * block_size <= start + last_token
        return (
            define("next_max", i, value=pu.select(is_visible, new_max[h, s, i], row_max[h, s, i])),
            define("next_sum", i, value=pu.select(is_visible, new_sum[h, s, i], row_sum[h, s, i])),
            define("next_acc", i, e, value=pu.select(is_visible, new_acc[h, s, i, e], acc[h, s, i, e])),
        )

    initial = define("row_max", i, value=_LOWEST), define("row_sum", i, value=0.0), define("acc", i, e, value=0.0)
    row_max, row_sum, acc = pu.fold(step, initial, attend_to_block)

    total = pu.maximum(row_sum[h, s, i], 1)  # A split that saw no key has a sum of 0. Any other has at least 1.
    mean, log_total = acc[h, s, i, e] * (1 / total), row_max[h, s, i] + pu.fast_log2(total)
    partial = pu.Func("partial", (kv_heads, splits, tokens * sharing, head_dim))
    out, head = pu.Func("attended", (tokens, heads * head_dim)), n // head_dim
    if splits == 1:
        partial[h, s, i, e] = pu.cast(values.dtype, mean)
        out[t, n] = partial[head // sharing, 0, t * sharing + head % sharing, n % head_dim]
    else:
        partial[h, s, i, e] = log_total, mean
        split = pu.RVar("split", splits)
        log_weight, value = partial[head // sharing, split, t * sharing + head % sharing, n % head_dim]
        _, weight, weighted = pu.reduce((log_weight, 1.0, value), split, op=_merged, identity=(_LOWEST, 0, 0))
        out[t, n] = pu.cast(values.dtype, weighted / weight)
    return out


def attend_early(
    queries: pu.Source, keys: pu.Source, values: pu.Source, position: pu.Expr, *, scale: float, window: int | None
) -> pu.Func:
    """`attend` for one token among the first `EARLY_POSITIONS`. So few keys need no splits, and so no merge."""
    (_, heads, head_dim), (kv_heads, capacity, _) = queries.shape, keys.shape
    d, r, shared = pu.RVar("d", head_dim), pu.RVar("r", min(EARLY_POSITIONS, capacity)), h // (heads // kv_heads)
    scores, row_max, row_sum, mean = (pu.Func(name) for name in ("scores", "row_max", "row_sum", "mean"))
    scores[h, j] = pu.sum(_f32(queries[0, h, d]) * _f32(keys[shared, j, d]), d)
    logit = _logit(scores[h, r], position - r, scale, window)
    row_max[h] = pu.max_over(logit, r)
    weight = pu.fast_exp2(logit - row_max[h])
    row_sum[h] = pu.sum(weight, r)
    mean[h, e] = pu.cast(values.dtype, pu.sum(weight * _f32(values[shared, r, e]), r) / row_sum[h])
    out = pu.Func("attended", (1, heads * head_dim))
    out[t, n] = mean[n // head_dim, n % head_dim]
    return out


def _logit(score: pu.Expr, age: pu.Expr, scale: float, window: int | None) -> pu.Expr:
    """The logit, in base 2, of a key that is `age` positions before the query."""
    is_seen = age >= 0 if window is None else (age >= 0) & (age < window)
    return pu.select(is_seen, score * (scale / math.log(2)), -math.inf)


def _merged(first: tuple[pu.Expr, ...], second: tuple[pu.Expr, ...]) -> tuple[pu.Expr, ...]:
    """Adds two pairs of sums, each of which is to be multiplied by 2 to the power of its first value."""
    exponent = pu.maximum(first[0], second[0])
    left, right = pu.fast_exp2(first[0] - exponent), pu.fast_exp2(second[0] - exponent)
    return exponent, first[1] * left + second[1] * right, first[2] * left + second[2] * right


def _f32(value: pu.Expr) -> pu.Expr:
    return pu.cast(pu.f32, value)
