"""The spectra of short frames, as a product with a matrix that holds the same rounded constants as ONNX Runtime's.

Vocoders feed the phase of every coefficient to a network, even where the true value is real or zero. Such a phase is
that of a rounding error. An exact transform gives 0 / 0 there, or -π for π, and the sound is lost or audibly changed.
ONNX Runtime uses Bluestein's algorithm for a length that isn't a power of two, and most of its error comes from angles
that it rounds to f32. With those same angles, the matrix is within 3e-5 of the exact one, and has the same phases.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

from ...nn.promotion import convert, to_dtype
from ...nn.tensor import Tensor, define

_LONGEST = 32  # The angles' errors grow with the length, and so does the product's cost.


def is_short(length: int) -> bool:
    return length <= _LONGEST and length.bit_count() > 1


def _on_circle(angles: NDArray[np.float32]) -> NDArray[np.complex64]:
    return np.asarray(np.exp(1j * angles.astype(np.float64)), np.complex64)


def _radix_2(x: NDArray[Any], roots: NDArray[np.complex64]) -> NDArray[Any]:
    if len(roots) == 1:
        return x
    even, odd = (np.tile(_radix_2(x[..., first::2], roots[::2]), 2) for first in (0, 1))
    transformed: NDArray[Any] = even + roots * odd
    return transformed


def transform_matrix(length: int) -> NDArray[np.complex128]:
    """Row `n` is the spectrum of an impulse at `n`."""
    padded, places, half_turn = 1 << (2 * length - 2).bit_length(), np.arange(length), np.float32(-np.pi)
    chirp = _on_circle(half_turn * places.astype(np.float32) * places.astype(np.float32) / np.float32(length))
    roots = _on_circle(np.arange(padded, dtype=np.float32) * (2 * half_turn / np.float32(padded)))
    kernel = np.zeros(padded, np.complex64)
    kernel[places] = kernel[-places] = chirp.conj()
    product = _radix_2(np.eye(length, padded) * chirp[:, None], roots) * _radix_2(kernel, roots)
    matrix: NDArray[np.complex128] = _radix_2(product, roots)[:, -places] * chirp / padded
    return matrix


def short_spectra(frames: Tensor, count: int) -> Tensor:
    """The first `count` coefficients of real frames, whose shape is (batch, frames, length, 1)."""
    matrix = transform_matrix(frames.shape[2])[:, :count]
    basis, n = (
        Tensor.constant(np.stack([matrix.real, matrix.imag], -1).astype(np.float32), "basis"),
        pu.RVar("n", len(matrix)),
    )
    sums = define(
        (*frames.shape[:2], count, 2),
        lambda i: pu.sum(convert(frames[i[0], i[1], n, 0], pu.f32) * basis[n, i[2], i[3]], n),
    )
    return to_dtype(sums, frames.dtype)
