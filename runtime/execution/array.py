"""Arrays that live on a device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..dtypes import DType
from ..errors import ArgumentError
from ..format.arguments import host_array, require_dtype
from ..vulkan import transfer
from ..vulkan.memory import Lease, MemorySpan, bound_bytes

if TYPE_CHECKING:
    from .device import Device

Layout = tuple[tuple[int, ...], DType]


def place_of(span: MemorySpan, offset: int = 0, owns_padding: bool = True) -> int:
    """Arrays of one size with equal places can stand in for each other in a recording."""
    return (span.block.address + span.offset + offset) * 2 + owns_padding


class DeviceArray:
    """A dense C-order array in device memory. Make one with `Device.array` or `Device.empty`."""

    __slots__ = ("_check", "_layout", "_lease", "_offset", "_owns_padding", "_place", "device")

    def __init__(
        self,
        device: Device,
        lease: Lease,
        layout: Layout,
        offset: int = 0,
        owns_padding: bool = True,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.device, self._lease, self._layout, self._offset, self._check = device, lease, layout, offset, check
        # Whether a kernel may overwrite the rest of the last 16-byte chunk. In a view that may be a neighbour's data.
        self._owns_padding = owns_padding
        self._place = place_of(lease.span, offset, owns_padding)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout[1].numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def _span(self) -> MemorySpan:
        return self._lease.span.part(self._offset, self.nbytes)

    def numpy(self) -> NDArray[Any]:
        """Waits for the device, and returns a copy."""
        if self._check:
            self._check()
        with self.device._context.using():
            return transfer.download(self.device._memory, self._span).view(self.dtype).reshape(self.shape)

    def checked(self, check: Callable[[], None]) -> DeviceArray:
        """Returns a view that calls `check` before each read by the host, so that unfinished work can still raise."""
        return DeviceArray(self.device, self._lease, self._layout, self._offset, self._owns_padding, check)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A device array can't be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def copy_from(self, host: object) -> None:
        """Overwrites the elements with those of a host array of the same shape and dtype."""
        subject = "The source of copy_from"
        source = host_array(host, subject)
        require_dtype(source.dtype, self._layout[1], subject)
        if source.shape != self.shape:
            raise ArgumentError(f"{subject} has shape {source.shape}, but the array has {self.shape}. Reshape it.")
        with self.device._context.using():
            transfer.upload(self.device._memory, [(self._span, source)])

    def reshape(self, *shape: int | Sequence[int]) -> DeviceArray:
        """A view of the same elements. One extent may be -1."""
        template: Any = np.broadcast_to(np.uint8(0), self.shape)  # This takes no memory, and reshapes by NumPy's rules.
        try:
            reshaped = template.reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"A device array of shape {self.shape} can't be reshaped so: {error}.") from None
        layout = reshaped, self._layout[1]
        return DeviceArray(self.device, self._lease, layout, self._offset, self._owns_padding, self._check)

    def __getitem__(self, index: int | slice) -> DeviceArray:
        """A view of one entry, or a run of entries, along the first axis."""
        try:
            rows = range(self.shape[0])[index]
        except (IndexError, TypeError, ValueError):
            rows = None
        if rows is None or (isinstance(rows, range) and rows.step != 1):
            raise ArgumentError(
                f"A device array of shape {self.shape} can't be indexed by {index!r}. "
                "Use an index inside the first axis or a slice of it with step 1, or call .numpy() first."
            )
        start, count = (rows.start, len(rows)) if isinstance(rows, range) else (operator.index(rows), 1)
        shape = (count, *self.shape[1:]) if isinstance(rows, range) else self.shape[1:]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        nbytes, reaches_end = count * row_bytes, start + count == self.shape[0]
        owns_padding = nbytes > 0 and (nbytes == bound_bytes(nbytes) or (reaches_end and self._owns_padding))
        offset = self._offset + start * row_bytes if nbytes else 0
        return DeviceArray(self.device, self._lease, (shape, self._layout[1]), offset, owns_padding, self._check)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A device array can't be pickled or copied. Use .numpy().")

    def __repr__(self) -> str:
        return f"<DeviceArray {self._layout[1]}{list(self.shape)} on {self.device.name}>"
