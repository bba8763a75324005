"""The three transforms that every function of `torch.fft`, and `stft`, decomposes into."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pumice as pu
from pumice.apps.algorithms import fft

from ..registry import complex_operator
from ..sizes import Extent, is_fixed, replaced, same
from ..tensor import Index, Tensor, define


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
