"""The operators that the rewrites introduce, as PyTorch operators, so that one can be decomposed or fall back."""

from __future__ import annotations

import math
from typing import Any

import torch

aten = torch.ops.aten


def _real(values: Any, scale: Any, zero: Any) -> Any:
    per_channel = [-1] + [1] * (values.ndim - 1)
    return (values.float() - zero.float().reshape(per_channel)) * scale.float().reshape(per_channel)


def _linear(*given: Any) -> Any:
    return aten.linear(_real(*given[:3]), _real(*given[3:6]), given[6])


def _convolution(*given: Any) -> Any:
    bias, stride, padding, dilation, groups = given[6:]
    last_axis_first = [margin for pair in [*zip(padding[::2], padding[1::2])][::-1] for margin in pair]
    x, weight = aten.constant_pad_nd(_real(*given[:3]), last_axis_first), _real(*given[3:6])
    convolve = {3: aten.conv1d, 4: aten.conv2d, 5: aten.conv3d}[weight.ndim]
    return convolve(x, weight, bias, stride, [0], dilation, groups)


def _relu(x: Any, in_scale: float, in_zero: int, out_scale: float, out_zero: int, *limits_and_type: Any) -> Any:
    low, high, dtype = limits_and_type
    return (((x.float() - in_zero).relu() * in_scale * (1 / out_scale)).round() + out_zero).clamp(low, high).to(dtype)


_OPERANDS = "Tensor x, Tensor scale, Tensor zero, Tensor weight, Tensor weight_scale, Tensor weight_zero, Tensor? bias"
_library: Any = torch.library.Library("pumice", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _parameters, _meaning in (
    ("quantized_linear", _OPERANDS, _linear),
    ("quantized_convolution", f"{_OPERANDS}, int[] stride, int[] padding, int[] dilation, int groups", _convolution),
    (
        "quantized_relu",
        "Tensor x, float in_scale, int in_zero, float out_scale, int out_zero, int quant_min, int quant_max, "
        "ScalarType dtype",
        _relu,
    ),
):
    _library.define(f"{_name}({_parameters}) -> Tensor")
    _library.impl(_name, _meaning, "CompositeExplicitAutograd")


def _attention(query: Any, key: Any, value: Any, mask: Any, scale: float) -> Any:
    scores = query @ key.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return scores.softmax(-1).to(value.dtype) @ value


# PyTorch's own operator won't do: it gives zeros for a row that is wholly masked, where the model gives NaN.
_library.define("attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor")
_library.impl("attention", _attention, "CompositeImplicitAutograd")


def _cached_attention(query: Any, key: Any, value: Any, mask: Any, scale: float, *how: Any) -> Any:
    """Where there is a `first`, it and `end` only repeat what the mask says."""
    causal, zero_masked_rows, first, end, length = how
    used = slice(end if first is None and end is not None else length)
    key, value, mask = key[..., used, :], value[..., used, :], None if mask is None else mask[..., used]
    if not zero_masked_rows:
        return _attention(query, key, value, mask, scale)
    shares_heads = query.ndim > 2 and key.ndim > 2 and key.shape[-3] < query.shape[-3]
    return aten.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=shares_heads)


def _dequantize(codes: Any, block_size: list[int], scale: Any, zero_point: Any, dtype: torch.dtype) -> Any:
    blocks = codes.to(dtype).reshape(
        [n for extent, side in zip(codes.shape, block_size) for n in (extent // side, side)]
    )
    each_block = [1 if axis % 2 else extent for axis, extent in enumerate(blocks.shape)]
    blocks = blocks if zero_point is None else blocks - zero_point.to(dtype).reshape(each_block)
    return (blocks if scale is None else blocks * scale.reshape(each_block)).to(dtype).reshape(codes.shape)


for _name, _parameters, _meaning in (
    (
        "cached_attention",
        "Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, bool causal, bool zero_masked_rows, "
        "Tensor? first, Tensor? end, SymInt? length",
        _cached_attention,
    ),
    ("dequantize", "Tensor codes, int[] block_size, Tensor? scale, Tensor? zero_point, ScalarType dtype", _dequantize),
):
    _library.define(f"{_name}({_parameters}) -> Tensor")
    _library.impl(_name, _meaning, "CompositeExplicitAutograd")
