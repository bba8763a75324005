"""Copying between arrays on the host. One core is several times slower than a GPU's bus, so large copies use more."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cores import available_cores, map_on_threads

_BYTES_PER_THREAD = 8 << 20  # Less than this would not repay starting a thread.
_MOST_THREADS = min(available_cores(), 4)


def copy_on_host(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies between arrays that don't overlap. They have the same shape and type, but may differ in byte order."""
    if destination.nbytes < 2 * _BYTES_PER_THREAD or _MOST_THREADS == 1:
        destination[...] = source
        return
    count = min(destination.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
    axis = next((axis for axis, extent in enumerate(source.shape) if extent >= 4 * count), int(np.argmax(source.shape)))
    parts = zip(np.array_split(destination, count, axis), np.array_split(source, count, axis))
    map_on_threads(lambda part: np.copyto(*part), parts, count)


def pieces_of(array: NDArray[Any], most_bytes: int) -> Iterator[NDArray[Any]]:
    """Cuts an array into views of at most this size, whose elements in C order follow one another."""
    if array.nbytes <= max(most_bytes, array.itemsize):
        yield array
    elif (row_bytes := array.nbytes // len(array)) > most_bytes:
        for row in range(len(array)):
            yield from pieces_of(array[row, ...], most_bytes)
    else:
        rows = most_bytes // row_bytes
        yield from (array[start : start + rows] for start in range(0, len(array), rows))


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The elements in C order and the machine's byte order. They are copied only if they don't lie so already."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
