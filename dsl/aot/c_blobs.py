"""Arrays laid end to end for the C runtime, which finds each by its offset and checks its CRC-32."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.format.program import CHUNK_BYTES

from .c_text import braces


class Blobs:
    def __init__(self) -> None:
        self.nbytes = 0
        self._arrays: list[NDArray[Any]] = []

    def add(self, array: NDArray[Any]) -> str:
        """Appends an array, and returns the C initialiser of the pumice_blob that locates it."""
        entry = braces([self.nbytes, array.nbytes, f"0x{zlib.crc32(_bytes_of(array)):08x}"])
        self._arrays.append(array)
        self.nbytes += array.nbytes + -array.nbytes % CHUNK_BYTES
        return entry

    def pieces(self) -> Iterator[bytes | memoryview]:
        for array in self._arrays:
            yield _bytes_of(array)
            yield bytes(-array.nbytes % CHUNK_BYTES)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data
