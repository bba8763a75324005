"""The decoder that all the architectures share. It has no schedule: the autoscheduler makes its kernels.

Every activation has a row for each token. Sums and the residual stream are f32. The caches, and what a product reads,
have the model's `dtype`, which is f16 or f32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import pumice as pu

from .attention import EARLY_POSITIONS, KEY_BLOCK, attend, attend_early
from .checkpoint import Hyperparameters
from .rotary import RotaryEmbedding
from .routing import route
from .weights import ModelWeights

t, n, h, e = pu.vars("t n h e")  # A token, a column, a head or a group of tokens, and an element of a head.
_BYTE_BLOCK = 32
_EXPERT_ROWS = 32


class Transformer:
    """The caches and other state of a model, and the entries that step it."""

    def __init__(
        self,
        sizes: Hyperparameters,
        weights: ModelWeights,
        activations: pu.DType,
        context: int,
        chunk: int,
        splits: int,
    ) -> None:
        self.sizes, self.weights, self.chunk, self.splits = sizes, weights, chunk, splits
        self.dtype = dtype = pu.f16 if activations is pu.i8 else activations
        self._operand = cache(_rounded_to_bytes) if activations is pu.i8 else None
        self.vocabulary = weights.shape("token_embd.weight", 2)[0]
        shape = sizes.kv_heads, math.ceil(context / KEY_BLOCK) * KEY_BLOCK, sizes.head_dim
        self.caches = [
            (pu.State(f"keys_{layer}", dtype, shape), pu.State(f"values_{layer}", dtype, shape))
            for layer in range(len(sizes.windows))
        ]
        self.hidden = pu.State("hidden", dtype, (chunk, sizes.width))  # What the last prefill gave the output layer.
        self.logits = pu.State("logits", pu.f32, (self.vocabulary,))  # Those of the last token.
        self.token = pu.State("token", pu.i32, (1,))  # The last one that was sampled.

    def prefill(self) -> pu.Pipeline:
        """Appends up to a chunk of tokens to the cache, from the position `start`."""
        count, start = pu.Size("T", max=self.chunk), pu.Param("start", pu.i32)
        tokens = pu.Input("tokens", pu.i32, (count,))
        run = ForwardPass(self, tokens, start, partial(attend, max_tokens=self.chunk, splits=1))
        hidden, r = pu.Func("new_hidden", updates=self.hidden), pu.RVar("r", count)
        hidden[r, n] = run.hidden[r, n]
        last = define("last", (1, self.sizes.width), run.hidden[count - 1, n])
        return pu.Pipeline("prefill", [tokens, start], [], updates=[*run.updates, hidden, self._store_logits(last)])

    def decode(self) -> pu.Pipeline:
        """Appends the sampled token to the cache, at `position`."""
        position = pu.Param("position", pu.i32)
        run = ForwardPass(self, self.token, position, partial(attend, max_tokens=1, splits=self.splits))
        return pu.Pipeline("decode", [position], [], updates=[*run.updates, self._store_logits(run.hidden)])

    def decode_early(self) -> pu.Pipeline:
        """`decode` for the first positions, with a dispatch fewer in each layer."""
        position = pu.Size("position", max=min(EARLY_POSITIONS, self.caches[0][0].shape[1]) - 1)
        run = ForwardPass(self, self.token, position, attend_early)
        return pu.Pipeline("decode_early", [], [], updates=[*run.updates, self._store_logits(run.hidden)])

    def all_logits(self, rows: int) -> pu.Pipeline:
        """The logits of `rows` tokens of the last prefill, from its token number `first`."""
        first = pu.Param("first", pu.i32)
        some = define("some", (rows, self.sizes.width), pu.repeat_edge(self.hidden)[first + t, n])
        return pu.Pipeline("all_logits", [first], self._output_layer(some))

    def linear(self, name: str, x: pu.Source, rows: int) -> pu.Func:
        """`x @ matrix.T + bias`, in f32."""
        tokens, columns = x.shape
        k, matrix = pu.RVar("k", columns), self.weights.matrix(f"{name}.weight", rows, columns)
        if self._operand and self.weights.is_quantized(f"{name}.weight"):
            x = self._operand(x)
        weight, value = matrix[n, k], x[t, k]
        if not _is_one(tokens):  # Matrix units take two operands of one type.
            weight, value = pu.cast(self.dtype, weight), pu.cast(self.dtype, value)
        out = define(name.rpartition(".")[2], (tokens, rows), pu.sum(_f32(weight) * _f32(value), k))
        if f"{name}.bias" in self.weights:
            return define("biased", out.shape, out[t, n] + self.weights.vector(f"{name}.bias", rows)[n])
        return out

    def _store_logits(self, hidden: pu.Source) -> pu.Func:
        logits = pu.Func("new_logits", updates=self.logits)
        logits[n] = self._output_layer(hidden)[0, n]
        return logits

    def _output_layer(self, hidden: pu.Source) -> pu.Func:
        name = "output" if "output.weight" in self.weights else "token_embd"
        logits, cap = self.linear(name, hidden, self.vocabulary), self.sizes.logit_cap
        return define("capped", logits.shape, pu.tanh(logits[t, n] / cap) * cap) if cap else logits


class ForwardPass:
    """Takes tokens through all the layers. `hidden` is the result, and `updates` write the caches."""

    def __init__(
        self, model: Transformer, tokens: pu.Source, start: pu.Expr, attention: Callable[..., pu.Func]
    ) -> None:
        self._model, self._sizes, self._weights = model, model.sizes, model.weights
        self._count, self._start, self._attend = tokens.shape[0], start, attention
        self._rotations = self._rotation(self._sizes.rotary), self._rotation(self._sizes.window_rotary)
        self.updates: list[pu.Func] = []

        table = self._weights.matrix("token_embd.weight", model.vocabulary, self._sizes.width)
        embedded = _f32(table[pu.clamp(tokens[t], 0, model.vocabulary - 1), n]) * self._sizes.embedding_scale
        x = define("embedded", (self._count, self._sizes.width), embedded)
        for layer in range(len(self._sizes.windows)):
            block = f"blk.{layer}"
            attended = self._attention(layer, self._norm(f"{block}.attn_norm", x, model.dtype))
            x = self._add(x, attended, f"{block}.post_attention_norm")
            feed_forward = self._experts if f"{block}.ffn_gate_inp.weight" in self._weights else self._feed_forward
            x = self._add(
                x, feed_forward(block, self._norm(f"{block}.ffn_norm", x, model.dtype)), f"{block}.post_ffw_norm"
            )
        self.hidden = self._norm("output_norm", x, model.dtype)

    def _add(self, x: pu.Func, change: pu.Func, norm: str) -> pu.Func:
        if f"{norm}.weight" in self._weights:
            change = self._norm(norm, change, pu.f32)
        return define("residual", x.shape, x[t, n] + change[t, n])

    def _norm(self, name: str, x: pu.Func, dtype: pu.DType) -> pu.Func:
        """RMSNorm along the last axis."""
        length, row = x.shape[-1], (t, h)[: x.ndim - 1]
        k, squares, out = pu.RVar("k", length), pu.Func("squares"), pu.Func("normed", x.shape)
        squares[row] = pu.sum(x[(*row, k)] * x[(*row, k)], k)
        gain = self._weights.vector(f"{name}.weight", length)
        out[(*row, n)] = pu.cast(dtype, x[(*row, n)] * pu.rsqrt(squares[row] / length + self._sizes.epsilon) * gain[n])
        return out

    def _attention(self, layer: int, x: pu.Func) -> pu.Func:
        sizes, block, window = self._sizes, f"blk.{layer}", self._sizes.windows[layer]
        rotation = self._rotations[window is not None]
        queries = self._heads(f"{block}.attn_q", x, sizes.heads, rotation)
        keys = self._heads(f"{block}.attn_k", x, sizes.kv_heads, rotation)
        values = self._heads(f"{block}.attn_v", x, sizes.kv_heads, None)
        all_keys, all_values = map(self._append, self._model.caches[layer], (keys, values))
        attended = self._attend(queries, all_keys, all_values, self._start, scale=sizes.attention_scale, window=window)
        return self._model.linear(f"{block}.attn_output", attended, sizes.width)

    def _heads(self, name: str, x: pu.Func, heads: int, rotation: pu.Func | None) -> pu.Func:
        """Queries, keys or values, as `[token, head, element]`."""
        head_dim = self._sizes.head_dim
        flat, split = self._model.linear(name, x, heads * head_dim), pu.Func("split", (self._count, heads, head_dim))
        split[t, h, e] = flat[t, h * head_dim + e]
        if f"{name}_norm.weight" in self._weights:
            split = self._norm(f"{name}_norm", split, pu.f32)
        value = split[t, h, e]
        if rotation is not None:
            (cos, sin), even, odd = rotation[t, e // 2], split[t, h, e // 2 * 2], split[t, h, e // 2 * 2 + 1]
            value = pu.select(e % 2 == 0, even * cos - odd * sin, even * sin + odd * cos)
        out = pu.Func("heads", split.shape)
        out[t, h, e] = pu.saturating_cast(self._model.dtype, value)
        return out

    def _rotation(self, rotary: RotaryEmbedding) -> pu.Func:
        frequencies, gain = rotary
        angle = _f32(self._start + t) * pu.constant(frequencies, pu.f32, name="frequencies")[n]
        return define("rotation", (self._count, len(frequencies)), (pu.cos(angle) * gain, pu.sin(angle) * gain))

    def _append(self, cache: pu.State, rows: pu.Func) -> pu.Func:
        r = 0 if _is_one(self._count) else pu.RVar("r", self._count)
        appended = pu.Func(f"new_{cache.name}", updates=cache)
        appended[h, self._start + r, e] = rows[r, h, e]
        self.updates.append(appended)
        return appended

    def _feed_forward(self, block: str, x: pu.Func) -> pu.Func:
        inner = self._weights.shape(f"{block}.ffn_gate.weight", 2)[0]
        gate, up = (self._model.linear(f"{block}.ffn_{part}", x, inner) for part in ("gate", "up"))
        gated = define("gated", gate.shape, self._gated(gate[t, n], up[t, n]))
        return self._model.linear(f"{block}.ffn_down", gated, self._sizes.width)

    def _gated(self, gate: pu.Expr, up: pu.Expr) -> pu.Expr:
        # The usual approximation of GELU, x (1 + tanh(y)) / 2, equals x sigmoid(2 y).
        steepened = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate) if self._sizes.uses_gelu else gate
        return pu.saturating_cast(self._model.dtype, gate * pu.sigmoid(steepened) * up)

    def _experts(self, block: str, x: pu.Func) -> pu.Func:
        """A mixture of experts. Its activations are `[group, row, column]`, and each group has one expert."""
        sizes, (experts, inner, _) = self._sizes, self._weights.shape(f"{block}.ffn_gate_exps.weight", 3)
        scores = self._model.linear(f"{block}.ffn_gate_inp", x, experts)
        # Only f16 goes to matrix units, whose tiles make up for the padding in a group of many rows.
        group_rows = _EXPERT_ROWS if not _is_one(self._count) and self._model.dtype is pu.f16 else 1
        routing = route(scores, sizes.chosen_experts, sizes.normalizes_experts, group_rows)

        def product(part: str, operand: pu.Func, rows: int) -> pu.Func:
            matrix = self._weights.matrix(f"{block}.ffn_{part}_exps.weight", experts, rows, operand.shape[2])
            k, out = pu.RVar("k", operand.shape[2]), pu.Func(part, (*routing.token.shape, rows))
            weight = matrix[pu.clamp(routing.expert[h], 0, experts - 1) * rows + n, k]
            if group_rows > 1:
                weight = pu.cast(operand.dtype, weight)
            out[h, t, n] = pu.sum(_f32(weight) * _f32(operand[h, t, k]), k)
            return out

        routed, gated = (
            pu.Func(name, (*routing.token.shape, width)) for name, width in (("routed", sizes.width), ("gated", inner))
        )
        routed[h, t, n] = pu.repeat_edge(x)[routing.token[h, t], n]
        gated[h, t, n] = self._gated(product("gate", routed, inner)[h, t, n], product("up", routed, inner)[h, t, n])
        down, slot = pu.repeat_edge(product("down", gated, sizes.width)), pu.RVar("slot", sizes.chosen_experts)
        return define("mixed", x.shape, pu.sum(routing.share[t, slot] * down[(*routing.place[t, slot], n)], slot))


def _rounded_to_bytes(x: pu.Source) -> pu.Func:
    """Gives each block of 32 activations a scale and 8-bit codes, so that products can use integer dot products."""
    (tokens, columns), r = x.shape, pu.RVar("r", _BYTE_BLOCK)
    scale, codes = pu.Func("scale"), pu.Func("codes", (tokens, columns // _BYTE_BLOCK, _BYTE_BLOCK))
    scale[t, n] = pu.max_over(abs(_f32(x[t, n * _BYTE_BLOCK + r])), r) / 127
    # The scale is repeated beside each code, so that one kernel can write both.
    codes[t, n, e] = pu.cast(pu.i8, pu.rint(x[t, n * _BYTE_BLOCK + e] / scale[t, n])), scale[t, n]
    block = n // _BYTE_BLOCK
    return define("rounded", x.shape, codes[t, block, 0][1] * codes[t, block, n % _BYTE_BLOCK][0])


def _is_one(count: int | pu.Expr) -> bool:
    return isinstance(count, int) and count == 1


def _f32(value: pu.Expr) -> pu.Expr:
    return pu.cast(pu.f32, value)


def define(name: str, shape: tuple[int | pu.Expr, ...], value: object) -> pu.Func:
    func = pu.Func(name, shape)
    func[t, n] = value
    return func
