"""Arrays laid end to end for the C runtime, which finds each by its offset and checks its CRC-32."""

from __future__ import annotations

import hashlib
import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pumice.runtime.format.program import CHUNK_BYTES

from .c_text import braces

NO_BLOB = "{0, 0, 0}"


class Blobs:
    """Writes each array to a file as it is added, so that none has to stay in memory. Equal bytes are written once."""

    def __init__(self, file: BinaryIO) -> None:
        self.nbytes, self._file = 0, file
        self._by_digest: dict[bytes, str] = {}

    def add(self, array: NDArray[Any]) -> str:
        """Returns the C initialiser of the pumice_blob that locates the array."""
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(data).digest()
        if digest not in self._by_digest:
            self._by_digest[digest] = braces([self.nbytes, len(data), f"0x{zlib.crc32(data):08x}"])
            padding = bytes(-len(data) % CHUNK_BYTES)
            self._file.writelines([data, padding])
            self.nbytes += len(data) + len(padding)
        return self._by_digest[digest]
