"""Fourier transforms of complex arrays, against NumPy's in f64 and timed beside cuFFT."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray
from pumice.apps.algorithms import fft

from ..registry import Case


def case(shape: tuple[int, ...], axes: tuple[int, ...]) -> Case:
    signal = pu.Input("signal", pu.c64, shape)
    data = np.random.default_rng(0).standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]

    def check(result: NDArray[Any]) -> None:
        expected = np.fft.fftn(data.astype(np.complex128), axes=axes)
        assert np.abs(result - expected).max() <= 1e-6 * np.abs(expected).max()

    return Case(
        "x".join(map(str, shape)),
        pu.Pipeline("fft", [signal], fft(signal, axes)),
        arguments=[data],
        check=check,
        flops=5 * data.size * math.log2(math.prod(shape[axis] for axis in axes)),
        bytes=2 * data.nbytes,
        peer=lambda torch, tensor: torch.fft.fftn(tensor, dim=axes),
    )
