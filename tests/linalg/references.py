"""Convolution and attention in NumPy's float64."""

import numpy as np


def wide(array):
    return array.astype(np.float64)


def correlated(image, weights, stride=1, padding=0, dilation=1, groups=1):
    strides, pads, gaps = (np.broadcast_to(each, 2) for each in (stride, padding, dilation))
    padded = np.pad(wide(image), ((0, 0), (pads[0],) * 2, (pads[1],) * 2, (0, 0)))
    spans = (np.array(weights.shape[1:3]) - 1) * gaps + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: gaps[0], :: gaps[1]]
    grouped = windows.reshape(*windows.shape[:3], groups, -1, *weights.shape[1:3])
    sums = np.einsum("nyxgkab,goabk->nyxgo", grouped, wide(weights).reshape(groups, -1, *weights.shape[1:]))
    return sums.reshape(*sums.shape[:3], -1)


def attended(query, key, value, mask=None, causal=False):
    key, value = (x.astype(np.float64).repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    logits = query.astype(np.float64) @ key.mT / np.sqrt(query.shape[-1])
    if mask is not None:
        logits = logits + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    logits = np.where(np.tri(*logits.shape[-2:]) if causal else True, logits, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e30))
    return weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
