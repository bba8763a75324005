"""Rotary position embedding, and the ways to stretch it over a longer context."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pumice as pu
from numpy.typing import NDArray


class RotaryEmbedding(NamedTuple):
    frequencies: NDArray[np.float64]  # The radians by which each pair in a head turns for each position.
    gain: float = 1.0  # What the pairs are multiplied by.


def rotary_frequencies(base: float, dimensions: int) -> NDArray[np.float64]:
    if not base > 0:
        raise ValueError(f"a rotary base of {base}")
    frequencies: NDArray[np.float64] = float(base) ** (-np.arange(0, dimensions, 2) / dimensions)
    return frequencies


def yarn(
    base: float, dimensions: int, factor: float, original_context: int, fast: float | None, slow: float | None,
    truncates: bool = True,
) -> RotaryEmbedding:  # fmt: skip
    """YaRN slows the pairs that turn fewer than `slow` times in the original context, and keeps those over `fast`."""
    frequencies = rotary_frequencies(base, dimensions)
    limits = fast or 32, slow or 1
    first, last = (dimensions / 2 * math.log(original_context / (math.tau * turns), base) for turns in limits)
    if truncates:
        first, last = math.floor(first), math.ceil(last)
    speeds = np.interp(range(len(frequencies)), (max(first, 0), min(last, dimensions - 1)), (1, 1 / factor))
    return RotaryEmbedding(frequencies * speeds, 1 + 0.1 * math.log(max(factor, 1)))


def unknown_scaling(name: str) -> pu.UnsupportedError:
    return pu.UnsupportedError(f"The model scales its rotations by {name!r}. Pumice has linear, YaRN and Llama 3's.")
