"""The three transforms that every function of `torch.fft`, and `stft`, decomposes into; and `istft`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pumice as pu
from pumice.apps.algorithms import fft

from ..registry import complex_operator
from ..sizes import Extent, is_fixed, replaced, same, smaller
from ..tensor import Index, Tensor, define, require
from .slicing import overlap_add
from .views import transpose


def _transformed(x: Tensor, axes: Sequence[int], inverse: bool) -> Tensor:
    if not is_fixed(*[x.shape[axis] for axis in axes]):
        raise pu.UnsupportedError("an axis that it transforms has a dynamic size")
    return Tensor(fft(define(x.shape, x.__getitem__, "signal").source, axes, inverse)) if axes else x


def _normalized(x: Tensor, points: int, normalization: int, inverse: bool) -> Tensor:
    """Modes 0, 1 and 2 divide by 1, √points and points. An inverse transform has divided by points already."""
    scale = points ** (inverse - normalization / 2)
    return x if scale == 1 else define(x.shape, lambda i: x[i] * scale)


def _points(shape: Sequence[Any], axes: Sequence[int]) -> int:
    return int(math.prod(shape[axis] for axis in axes))


@complex_operator("_fft_c2c")
def complex_to_complex(x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    spectrum = _transformed(x, dim, not forward)
    return _normalized(spectrum, _points(x.shape, dim), normalization, not forward)


@complex_operator("_fft_r2c")
def real_to_complex(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    """The last axis goes first, so that the others transform only the half of it that is kept."""
    *others, last = [axis % x.ndim for axis in dim]
    whole = _transformed(x, [last], False)
    kept = define(replaced(x.shape, last, x.shape[last] // 2 + 1), whole.__getitem__, "half") if onesided else whole
    return _normalized(_transformed(kept, others, False), _points(x.shape, dim), normalization, False)


@complex_operator("_fft_c2r")
def complex_to_real(x: Tensor, dim: Sequence[int], normalization: int, last_dim_size: Extent) -> Tensor:
    """Along the last axis, the half that isn't given is the mirror image of the other, conjugated."""
    *others, last = [axis % x.ndim for axis in dim]
    length, middle = last_dim_size, last_dim_size // 2
    if not is_fixed(length) or not same(x.shape[last], middle + 1):
        raise pu.UnsupportedError("its last axis must be half of a fixed length")
    half, shape = _transformed(x, others, True), replaced(x.shape, last, length)

    def mirrored(index: Index) -> Any:
        k = index[last]
        value = half[replaced(index, last, pu.clamp(pu.minimum(k, length - k), 0, middle))]
        return pu.select(k <= middle, value, pu.conj(value))

    signal: Any = _transformed(define(shape, mirrored, "whole"), [last], True)
    return _normalized(define(shape, lambda i: signal[i].real), _points(shape, dim), normalization, True)


@complex_operator("istft")
def istft(
    x: Tensor,
    n_fft: Extent,
    hop_length: Extent = None,
    win_length: Extent = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Extent = None,
) -> Tensor:
    """PyTorch's decomposition of it takes a step for each sample of a window, and doesn't check the envelope."""
    if (
        onesided is False
        or not is_fixed(n_fft, hop_length, win_length)
        or (window is not None and window.dtype is not pu.f32)
    ):
        raise pu.UnsupportedError("it needs a one-sided spectrum, and a real window of a fixed length")
    hop, width, count = hop_length or n_fft // 4, win_length or n_fft, x.shape[-1]
    left, total = (n_fft - width) // 2, n_fft + hop * (count - 1)
    taper = pu.constant_exterior(define([width], lambda i: 1.0 if window is None else window[i], "window").source, 0)
    frames = complex_to_real(transpose(x, -2, -1), [-1], 1 if normalized else 2, n_fft)
    tapered = define(frames.shape, lambda i: frames[i] * taper[i[-1] - left], "tapered")
    squares = define((count, n_fft), lambda i: taper[i[-1] - left] ** 2, "squares")
    signal, envelope = (overlap_add(each, (*each.shape[:-2], total), -1, n_fft, hop) for each in (tapered, squares))
    start = n_fft // 2 if center else 0
    wanted = total - 2 * start if length is None else length
    covered = smaller(wanted, total - start)
    require([covered], lambda i: envelope[i[0] + start] >= 1e-11, "The windows of istft leave a sample uncovered")

    def element(i: Index) -> pu.Expr:
        at = pu.minimum(i[-1] + start, total - 1)
        return pu.select(i[-1] < covered, signal[(*i[:-1], at)] / envelope[at], 0)

    return define((*x.shape[:-2], wanted), element)
