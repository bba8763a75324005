"""FlashAttention: attention in one kernel, which never stores the matrix of scores.

The keys arrive a block at a time. An online softmax keeps three things for each query, and rescales the last two
whenever the first grows:

    new_max = max(row_max, max(scores))
    rescale = exp(row_max - new_max)
    probabilities = exp(scores - new_max)
    row_sum = row_sum * rescale + sum(probabilities)
    acc = acc * rescale + probabilities @ values

The result is acc / row_sum. Here that loop is a `pu.fold`, and `pumice.tiling` supplies its schedule.
"""

from __future__ import annotations

import math

import numpy as np
import pumice as pu
from pumice.tiling import AttentionSchedule, AttentionShape, AttentionTile, choose_attention_tile

from .common import (
    batch_vars,
    broadcast,
    recorded_name,
    require_equal,
    require_positive,
    require_rank,
    widened,
)

i, j, e = pu.vars("i j e")  # A query, a key within its block, and an element of a head.
_LOG2_E = math.log2(math.e)


class Attention:
    """`softmax(scale * query @ key.T + mask) @ value` over the last two axes, with f32 sums and statistics.

    The axis before those counts heads; where `key` and `value` have fewer, neighbouring heads of `query` share one. A
    bool `mask` is true where a key may be seen. With `causal`, query i sees keys 0 to i. A query that sees no key gives
    zeros, or NaN without `zero_unseen`. `block` is how many queries and keys are taken at a time, which changes results
    only by rounding. The result is called `name`, and has `dtype` or else the type of `query`.

    With `length`, which may be read from an array, only that many keys are in use, and the others cost no time.
    """

    def __init__(
        self, query: pu.Source, key: pu.Source, value: pu.Source, mask: pu.Source | None = None, *,
        scale: float | pu.Expr | None = None, causal: bool = False, block: tuple[int, int] = (128, 32),
        zero_unseen: bool = True, dtype: pu.DType | None = None, name: str = "out",
        length: int | pu.Expr | None = None,
    ) -> None:  # fmt: skip
        _check_shapes(query, key, value, mask)
        require_positive("The sides of a block", *block)
        (*leading, queries, head_dim), (keys, value_dim) = query.shape, value.shape[-2:]
        if not isinstance(head_dim, int) or not isinstance(value_dim, int):
            raise pu.DefinitionError(
                f"The heads have {head_dim} and {value_dim} values, but they are kept in registers. Give fixed numbers."
            )
        self._query, self._key, self._value, self._mask, self._causal = query, key, value, mask, causal
        self._length = length
        self._scale = max(head_dim, 1) ** -0.5 if scale is None else scale
        self._block_queries, self._block_keys = block
        self._head_dim, self._value_dim = _padded(head_dim), _padded(value_dim)
        self._batch = batch = batch_vars(len(leading))
        self._step = pu.RVar("step", (keys + self._block_keys - 1) // self._block_keys)
        self._d, self._r = pu.RVar("d", self._head_dim), pu.RVar("r", self._block_keys)
        # The softmax uses exp2, so its argument is multiplied by log2(e). That is free if it is folded into the scale,
        # but it could turn a finite entry of an f32 mask into -inf, and so then it waits until after the subtraction.
        may_overflow = mask is not None and mask.dtype not in (pu.bool_, pu.f16)
        self._logit_factor, self._exponent_factor = (1.0, _LOG2_E) if may_overflow else (_LOG2_E, 1.0)

        self._funcs: dict[str, pu.Func] = {}
        self._define("queries", i, e, value=pu.select(e < head_dim, query[(*batch, i, e)], 0))
        # The maximum starts finite, or a query that has seen no key yet would compute -inf - -inf, which is NaN.
        initial = (
            self._define("row_max", i, value=float(np.finfo(np.float32).min)),
            self._define("row_sum", i, value=0.0),
            self._define("acc", i, e, value=0.0),
        )
        self._states = _, row_sum, acc = pu.fold(self._step, initial, self._attend_to_block)
        self.out = pu.Func(name, (*leading, queries, value_dim))
        normalizer = pu.select(row_sum[(*batch, i)] == 0, 0.0 if zero_unseen else math.nan, 1 / row_sum[(*batch, i)])
        self.out[(*batch, i, e)] = pu.cast(dtype or query.dtype, acc[(*batch, i, e)] * normalizer)

    def _define(self, name: str, *indices: pu.Var, value: pu.Expr | float) -> pu.Func:
        func = self._funcs[name] = pu.Func(recorded_name(name))
        func[(*self._batch, *indices)] = value
        return func

    def _attend_to_block(self, row_max: pu.Func, row_sum: pu.Func, acc: pu.Func) -> tuple[pu.Func, ...]:
        """One step of the fold, which returns the three states after this block of keys."""
        define, batch, d, r, factor = self._define, self._batch, self._d, self._r, self._exponent_factor
        row, position = (*batch, i), self._step * self._block_keys + j
        keys = define("keys", j, e, value=self._read_block(self._key, position))
        values = define("values", j, e, value=self._read_block(self._value, position))
        products = widened(self._funcs["queries"][(*row, d)]) * widened(keys[(*batch, j, d)])
        scores = define("scores", i, j, value=pu.sum(products, d))
        logits = define("logits", i, j, value=self._scale_and_mask(scores[(*row, j)], position))

        new_max = define("new_max", i, value=row_max[row])
        new_max[row] = pu.maximum(new_max[row], logits[(*row, r)])
        probabilities = define("probabilities", i, j, value=pu.fast_exp2((logits[(*row, j)] - new_max[row]) * factor))
        rescale = pu.fast_exp2((row_max[row] - new_max[row]) * factor)
        new_sum = define("new_sum", i, value=row_sum[row] * rescale)
        new_sum[row] += probabilities[(*row, r)]
        new_acc = define("new_acc", i, e, value=acc[(*row, e)] * rescale)
        narrowed = pu.cast(self._value.dtype, probabilities[(*row, r)])
        new_acc[(*row, e)] += widened(narrowed) * widened(values[(*batch, r, e)])
        if not self._causal and self._length is None:
            return new_max, new_sum, new_acc

        # Once no query of a workgroup can see this block, its states stop changing, and the compiler ends the loop.
        last_query = (i // self._block_queries + 1) * self._block_queries
        end = last_query if self._causal or self._length is None else self._length
        is_visible = self._step * self._block_keys < end
        return (
            define("next_max", i, value=pu.select(is_visible, new_max[row], row_max[row])),
            define("next_sum", i, value=pu.select(is_visible, new_sum[row], row_sum[row])),
            define("next_acc", i, e, value=pu.select(is_visible, new_acc[(*row, e)], acc[(*row, e)])),
        )

    def _read_block(self, source: pu.Source, position: pu.Expr) -> pu.Expr:
        """An element of the keys or values of a query's head. It is zero past the last key, and past the head's end."""
        batch: list[pu.Expr] = list(self._batch)
        if source.ndim > 2:
            heads, query_heads = source.shape[-3], self._query.shape[-3]
            if isinstance(heads, int) and isinstance(query_heads, int):
                if query_heads % max(heads, 1):
                    raise pu.DefinitionError(
                        f"{query_heads} heads can't share the {heads} of {source.name}. Give a multiple of {heads}."
                    )
                batch[-1] //= max(query_heads // max(heads, 1), 1)
        is_inside = self._is_key(position) & (e < source.shape[-1])
        return pu.select(is_inside, broadcast(source, batch, position, e), 0)

    def _is_key(self, position: pu.Expr) -> pu.Expr:
        exists: pu.Expr = position < self._value.shape[-2]
        return exists if self._length is None else exists & (position < self._length)

    def _scale_and_mask(self, score: pu.Expr, position: pu.Expr) -> pu.Expr:
        logit, is_seen, mask = score * (self._scale * self._logit_factor), self._is_key(position), self._mask
        if self._causal:
            is_seen &= position <= i
        if mask is not None:
            # Clamping repeats an axis of one element, and keeps the overhang of the last block inside a longer one.
            at = pu.minimum(i, mask.shape[-2] - 1), pu.minimum(position, mask.shape[-1] - 1)
            entry = broadcast(mask, self._batch, *at)
            if mask.dtype is pu.bool_:
                is_seen &= entry
            else:
                logit += pu.cast(logit.dtype, entry) * self._logit_factor
        return pu.select(is_seen, logit, -math.inf)

    def schedule(self, target: pu.Target, subgroups: int = 4, buffers: int | None = None) -> pu.Schedule:
        """Each subgroup keeps its rows of the scores and the result in registers. Keys and values are shared.

        On a GPU that lacks the registers or the shared memory for that, `subgroups` and `buffers` have no effect.
        By default, keys and values have two buffers where the device favours that and has room for the same tile.
        """
        s, f, (row_max, row_sum, acc) = pu.Schedule(), self._funcs, self._states
        dtype, on_matrix_units = self._value.dtype, self._value.dtype.bits == 16
        products = (
            AttentionShape(dtype, dtype, self._head_dim, self._block_keys, is_transposed=True, is_left_kept=True),
            AttentionShape(dtype, dtype, self._block_keys, self._value_dim, is_transposed=False),
        )
        wanted = AttentionTile(subgroups, self._block_queries)
        tile, form = chosen = choose_attention_tile(products, target, wanted, buffers or 1)
        if buffers is None:
            has_room = chosen == choose_attention_tile(products, target, wanted, 2)
            buffers = 2 if has_room and target.model.double_buffers_attention else 1
        kernel = AttentionSchedule(s, self.out, (*self._batch, i, e), (row_max, self._step), tile, form)
        kernel.load_queries(f["queries"], i, e)
        kernel.keep_across_steps(acc).gpu_matrix(i, e)
        for func in (row_max, row_sum):
            kernel.keep_across_steps(func).gpu_matrix(i)
        for name in ("keys", "values"):
            kernel.load_each_step(f[name], j, e, buffers)

        kernel.multiply(s[f["scores"]].update(0), (i, j, self._d), self._block_keys, self._head_dim, on_matrix_units)
        kernel.compute_each_step(f["logits"]).epilogue_of(f["scores"])
        kernel.compute_each_step(f["probabilities"], operand_column=j).gpu_matrix(i, j)
        for name in ("new_max", "new_sum"):
            kernel.compute_each_step(f[name]).update(0).gpu_matrix(i, self._r)
        new_acc = kernel.compute_each_step(f["new_acc"]).update(0)
        kernel.multiply(new_acc, (i, e, self._r), self._value_dim, self._block_keys, on_matrix_units)
        if "next_acc" in f:
            for name, column in (("next_max", None), ("next_sum", None), ("next_acc", e)):
                kernel.compute_each_step(f[name]).gpu_matrix(i, column)
        return s


def _check_shapes(query: pu.Source, key: pu.Source, value: pu.Source, mask: pu.Source | None) -> None:
    require_rank(query, 2)
    for other in (key, value) if mask is None else (key, value, mask):
        require_rank(other, 2, query.ndim)
        batch_end = -2 if other is mask else -3  # Keys and values may have fewer heads, which is checked later.
        for extent, wanted in zip(other.shape[:batch_end][::-1], query.shape[:batch_end][::-1]):
            if isinstance(extent, int) and isinstance(wanted, int) and extent != 1:
                require_equal(f"The leading axes of {other.name} and {query.name}", extent, wanted)
    require_equal(f"The last axes of {query.name} and {key.name}", query.shape[-1], key.shape[-1])
    require_equal(f"The lengths of {key.name} and {value.name}", key.shape[-2], value.shape[-2])
    if mask is not None:
        for extent, wanted in zip(mask.shape[-2:], (query.shape[-2], key.shape[-2])):
            if str(extent) != "1":
                require_equal("The extents of the mask and of the scores", extent, wanted)


def _padded(head_dim: int) -> int:
    """Matrix units take multiples of 16."""
    return max(math.ceil(head_dim / 16), 1) * 16
