"""Tells whether two arrays are the same weight."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Contents:
    """Compares arrays bit for bit. Its hash reads only a few elements, so most weights are never read whole."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._bits = array.view(f"u{array.itemsize}")
        self.summary = array.dtype, array.shape, self._bits.flat[:: array.size // 16 + 1].tobytes()

    def __hash__(self) -> int:
        return hash(self.summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Contents) or self.summary != other.summary:
            return False
        is_shared = self._bits.__array_interface__ == other._bits.__array_interface__
        return is_shared or np.array_equal(self._bits, other._bits)


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """The array with one element along each axis that it only broadcasts."""
    if all(array.strides):
        return array
    return array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]


def is_uniform(data: NDArray[Any]) -> bool:
    bits = without_repeats(data).view(f"u{data.itemsize}")
    first = bits.flat[0]
    return bool((bits.flat[:64] == first).all() and (bits == first).all())
