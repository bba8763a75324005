"""Arrays that live on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..dtypes import DType
from ..errors import ArgumentError
from ..format.arguments import host_array, require_dtype
from ..format.strides import dense_strides, elements_spanned, same_places
from ..vulkan import transfer
from ..vulkan.memory import Lease, MemorySpan, bound_bytes
from .elements import Elements

if TYPE_CHECKING:
    from .device import Device

Layout = tuple[tuple[int, ...], DType]


def place_of(span: MemorySpan, offset: int = 0, owns_padding: bool = True) -> int:
    """Arrays of one size with equal places can stand in for each other in a recording."""
    return (span.block.address + span.offset + offset) * 2 + owns_padding


class DeviceArray:
    """An array in device memory. `Device.array` and `Device.empty` make dense ones, and slicing gives views."""

    __slots__ = ("_check", "_layout", "_lease", "_offset", "_owns_padding", "_place", "_strides", "device")

    def __init__(
        self,
        device: Device,
        lease: Lease,
        layout: Layout,
        offset: int = 0,
        owns_padding: bool = True,
        check: Callable[[], None] | None = None,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.device, self._lease, self._layout, self._offset, self._check = device, lease, layout, offset, check
        # Whether a kernel may overwrite the rest of the last 16-byte chunk. In a view that may be a neighbour's data.
        self._owns_padding = owns_padding
        self._strides = strides  # These are in elements, and None if it is dense and in C order.
        place = place_of(lease.span, offset, owns_padding)
        self._place = place if strides is None else (place, strides)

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
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, as in NumPy."""
        return self._elements.byte_strides

    @property
    def _span(self) -> MemorySpan:
        """The bytes from its first element to its last."""
        count = self.size if self._strides is None else elements_spanned(self.shape, self._strides)
        return self._lease.span.part(self._offset, count * self.dtype.itemsize)

    @property
    def _elements(self) -> Elements:
        return Elements(self._span, self.shape, self.dtype, self._strides)

    def numpy(self) -> NDArray[Any]:
        """Waits for the device, and returns a copy."""
        if self._check:
            self._check()
        elements = self._elements
        with self.device._context.using():
            found = elements.view(transfer.download(self.device._memory, elements.span))
        return found if self._strides is None else found.copy()

    def checked(self, check: Callable[[], None]) -> DeviceArray:
        """Returns a view that calls `check` before each read by the host, so that unfinished work can still raise."""
        return DeviceArray(
            self.device, self._lease, self._layout, self._offset, self._owns_padding, check, self._strides
        )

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
        elements, memory = self._elements, self.device._memory
        with self.device._context.using():
            if self._strides is not None:  # What lies between the elements must stay as it is.
                whole = transfer.download(memory, elements.span)
                elements.view(whole)[...] = source
                source = whole
            transfer.upload(memory, [(elements.span, source)])

    def reshape(self, *shape: int | Sequence[int]) -> DeviceArray:
        """A view of the same elements. One extent may be -1. The array must be dense."""
        if self._strides is not None:
            raise ArgumentError(
                f"A view with the strides {self.strides} can't be reshaped, since it isn't dense. Reshape it first, "
                "and slice it afterwards."
            )
        template: Any = np.broadcast_to(np.uint8(0), self.shape)  # This takes no memory, and reshapes by NumPy's rules.
        try:
            reshaped = template.reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"A device array of shape {self.shape} can't be reshaped so: {error}.") from None
        layout = reshaped, self._layout[1]
        return DeviceArray(self.device, self._lease, layout, self._offset, self._owns_padding, self._check)

    def transpose(self, *axes: int | Sequence[int]) -> DeviceArray:
        """A view with the axes in this order, by default reversed."""
        template: Any = np.broadcast_to(np.uint8(0), range(self.ndim))  # Each extent is the number of its axis.
        try:
            order = template.transpose(*axes).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"A device array of shape {self.shape} can't be transposed so: {error}.") from None
        strides = self._strides or dense_strides(self.shape)
        return self._view(0, tuple(self.shape[axis] for axis in order), tuple(strides[axis] for axis in order))

    def __getitem__(self, index: Any) -> DeviceArray:
        """A view, by NumPy's rules for integers, slices with a positive step, and `...`."""
        keys = list(index) if isinstance(index, tuple) else [index]
        at = next((position for position, key in enumerate(keys) if key is ...), len(keys))
        named = len(keys) - (at < len(keys))
        keys[at : at + 1] = [slice(None)] * (self.ndim - named)
        start, shape, strides = 0, [], []
        try:
            for key, extent, stride in zip(keys, self.shape, self._strides or dense_strides(self.shape), strict=True):
                chosen = range(extent)[key]
                if isinstance(chosen, range):
                    if chosen.step < 0:
                        raise ValueError
                    shape.append(len(chosen))
                    strides.append(stride * chosen.step)
                start += stride * (chosen.start if isinstance(chosen, range) else chosen)
        except (IndexError, TypeError, ValueError):
            raise ArgumentError(
                f"A device array of shape {self.shape} can't be indexed by {index!r}. "
                "Use an integer inside each axis or a slice with a positive step, or call .numpy() first."
            ) from None
        return self._view(start, tuple(shape), tuple(strides))

    def _view(self, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> DeviceArray:
        """The view whose first element is `start` elements after this one's."""
        dtype, is_dense = self._layout[1], same_places(shape, strides, dense_strides(shape))
        start, nbytes = start * dtype.itemsize, math.prod(shape) * dtype.itemsize
        has_own_end = nbytes == bound_bytes(nbytes) or (self._owns_padding and start + nbytes == self.nbytes)
        offset, owns_padding = self._offset + start if nbytes else 0, is_dense and nbytes > 0 and has_own_end
        own_strides = None if is_dense else strides
        return DeviceArray(self.device, self._lease, (shape, dtype), offset, owns_padding, self._check, own_strides)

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
