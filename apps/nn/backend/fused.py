"""Operators that `torch.nn`'s layers reach below their public ones, spelled in terms of public ones.

`TransformerEncoderLayer` and `MultiheadAttention`, for example, call one fused kernel when no gradient is needed.
PyTorch has no decompositions for these. The parameters are those of the operators' schemas.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # the `mask_type` of a mask whose shape is [batch, keys]


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    queries, keys, values = (
        torch.unflatten(functional.linear(x, weight, bias), -1, (num_head, embed_dim // num_head)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    scores = queries @ keys.transpose(-2, -1) * (embed_dim // num_head) ** -0.5
    if mask is not None:
        # PyTorch's kernel doesn't add a mask of floats to the scores. It hides every key whose entry isn't zero.
        hidden = mask.to(torch.bool)
        scores = scores.masked_fill(hidden[:, None, None] if mask_type == _PADDING_MASK else hidden, -math.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ values).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return output, query.new_empty(0)
    return output, weights.mean(1) if average_attn_weights else weights


def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, ffn_weight_1, ffn_bias_1)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x


def lstm_layer(
    x: Tensor, w0: Tensor, w1: Tensor, w2: Tensor, w3: Tensor, hx: Tensor, cx: Tensor, reverse: bool, *settings: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One direction of one layer, with time first. The last result is oneDNN's workspace."""
    _batch_sizes, _mode, _hidden_size, _layers, has_biases, *_ = settings
    weights = [w0, w1, w2, w3] if has_biases else [w0, w1]
    y, hy, cy = torch.lstm(x.flip(0) if reverse else x, [hx, cx], weights, has_biases, 1, 0.0, False, False, False)
    return y.flip(0) if reverse else y, hy, cy, x.new_empty(0, dtype=torch.uint8)


def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`Bilinear` calls it with these axes."""
    if [list(each) for each in axes[:4]] == [[1, 3], [0], [1, 2], [2, 3]]:
        return functional.bilinear(a, c, b)
    return torch._trilinear(a, b, c, *axes)


def randomized_leaky_relu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Any:
    if training:
        return torch.ops.aten.rrelu_with_noise_functional(x, noise, lower, upper, training, generator)
    return functional.leaky_relu(x, (lower + upper) / 2), noise
