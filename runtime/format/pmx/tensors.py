"""The header of a safetensors member. The library of that name can't stream one, nor map one from inside a zip."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...dtypes import ARRAY_DTYPES, from_numpy
from ...errors import FormatError
from ..deferred import ConstantArray
from .fields import JsonField

_MAX_HEADER_BYTES = 16 << 20
_NAMES = {name.upper(): dtype for name, dtype in ARRAY_DTYPES.items()}


def header_for(tensors: Mapping[str, ConstantArray]) -> bytes:
    """What goes before these arrays, which must follow it in order and without gaps."""
    entries, start = {}, 0
    for name, array in tensors.items():
        if (dtype := from_numpy(array.dtype)) is None:
            raise FormatError(f"an array has the dtype {array.dtype}")
        end = start + array.nbytes
        entries[name], start = {"dtype": dtype.name.upper(), "shape": array.shape, "data_offsets": [start, end]}, end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorMember:
    """The arrays in a member, as views of its bytes."""

    def __init__(self, name: str, data: memoryview) -> None:
        length = int.from_bytes(data[:8], "little")
        if length > min(len(data) - 8, _MAX_HEADER_BYTES):
            raise FormatError(f"the header of {name!r:.80} is too long")
        try:
            self._header = JsonField(json.loads(bytes(data[8 : 8 + length])), f"{name!r:.80}")
        except (ValueError, RecursionError) as error:
            raise FormatError(f"the header of {name!r:.80} is not JSON ({error})") from None
        self._data = data[8 + length :]
        self._unclaimed = len(self._data)

    def take(self, name: str) -> NDArray[Any]:
        """The arrays taken can't total more than the member, so a small file can't claim much device memory."""
        entry = self._header[name]
        dtype, shape = _NAMES[entry["dtype"].one_of(_NAMES)], entry["shape"].each(JsonField.integer)
        start, end = map(JsonField.integer, entry["data_offsets"].items(2))
        self._unclaimed -= end - start
        is_inside = 0 <= start <= end <= len(self._data) and self._unclaimed >= 0
        if not is_inside or min(shape, default=0) < 0 or len(shape) > 64:
            raise entry.wrong("a tensor with bytes of its own inside the member")
        if math.prod(shape) * dtype.itemsize != end - start:
            raise entry.wrong("a tensor whose shape fills its bytes")
        try:
            return np.frombuffer(self._data[start:end], np.uint8).view(dtype.numpy).reshape(shape)
        except ValueError:
            raise entry.wrong("a tensor of a possible shape") from None
