"""Weight prepacking: rearranges a constant at build time into the order and padding in which its kernels read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...frontend.sources import Constant


class Prepacked(np.ndarray[Any, Any]):
    """An array that records its source and strides, so that the program cache can store those and not the data."""

    source_serial: int
    source_strides: Sequence[int]


def prepacked(source: Constant, strides: Sequence[int], size: int) -> Prepacked:
    """Lays the source out with these strides in `size` elements. If it is laid out so already, it isn't copied."""
    data = source.data
    wanted = [stride * data.itemsize for stride in strides]
    if source.complex_at:
        data = data[..., None].view(np.float32)
        wanted.append(data.itemsize)
    if size == data.size and all(n == 1 or have == want for n, have, want in zip(data.shape, data.strides, wanted)):
        packed = np.lib.stride_tricks.as_strided(data, (size,), (data.itemsize,), writeable=False)
    else:
        packed = np.zeros(size, data.dtype)
        if data.size:
            np.ndarray(data.shape, data.dtype, packed, 0, wanted)[...] = data
    result = packed.view(Prepacked)
    result.source_serial, result.source_strides = source.serial, strides
    return result
