"""Choosing and opening a device."""

from __future__ import annotations

import atexit
import math
import operator
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..calibration import with_stored_calibration
from ..dtypes import ARRAY_DTYPES, DType, from_numpy
from ..errors import ArgumentError, DeviceError
from ..format.arguments import host_array
from ..target import Target
from ..vulkan.context import DeviceContext
from ..vulkan.instance import DeviceInfo, shared_instance
from ..vulkan.memory import DeviceMemory
from .array import DeviceArray
from .weights import WeightStore

_ALIASES = {"lavapipe": "llvmpipe"}  # The driver reports another name than its own.


def devices() -> list[DeviceInfo]:
    """The Vulkan devices, best first: GPUs before software drivers. Raises DeviceError if there are none."""
    return list(shared_instance().devices)


def choose_device(wanted: int | str | DeviceInfo | None) -> DeviceInfo:
    if isinstance(wanted, bool) or not isinstance(wanted, int | np.integer | str | DeviceInfo | None):
        raise ArgumentError(f"{wanted!r:.60} does not name a device. Give a Device, its index, or part of its name.")
    found, origin = devices(), ""
    if wanted is None:
        wanted, origin = os.environ.get("PUMICE_DEVICE") or 0, " (from PUMICE_DEVICE)"
    key = str(wanted.index if isinstance(wanted, DeviceInfo) else wanted).strip().lower()
    # A number is an index if it can be, and otherwise part of a name such as "RTX 4090".
    matches = [info for info in found if str(info.index) == key]
    if not matches and isinstance(wanted, str) and not (key.isdigit() and len(key) < 3):
        matches = [info for info in found if _ALIASES.get(key, key) in info.name.lower()]
    if not matches:
        choices = "; ".join(f"{info.index}: {info.name}" for info in found)
        raise DeviceError(f"No device matches {wanted!r}{origin}. Give an index or part of a name from: {choices}.")
    return matches[0]


class Device:
    """Opens a device, given its index or part of its name. The default is PUMICE_DEVICE, or else the best device.

    Threads may share it. Work runs in the order in which it was submitted.
    """

    def __init__(self, index_or_name: int | str | DeviceInfo | None = None) -> None:
        self.info = choose_device(index_or_name)
        self.name = self.info.name
        self._context = context = DeviceContext(shared_instance(), self.info)
        # Exit handlers run last to first, so this precedes the instance's own.
        atexit.register(context.close)
        weakref.finalize(self, _close, context).atexit = False
        self.target: Target = with_stored_calibration(context.capabilities.target)
        self.quirks = context.capabilities.quirks
        self._memory = DeviceMemory(context)
        self._weights = WeightStore(self._memory)
        self.memory_bytes = self._memory.device.capacity  # All of it: other programs may be using some.

    def array(self, host: object) -> DeviceArray:
        """Copies an array to the device."""
        source = host_array(host, "The argument of Device.array")
        result = self.empty(source.shape, source.dtype)
        result.copy_from(source)
        return result

    def empty(self, shape: int | Sequence[int], dtype: DType | DTypeLike) -> DeviceArray:
        """Allocates an array without setting its elements."""
        element = _element_type(dtype)
        try:
            extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        except TypeError:
            extents = (-1,)
        if any(extent < 0 for extent in extents):
            raise ArgumentError(f"{shape!r} is not a shape. Give a tuple of integers, none negative.")
        with self._context.using():
            return DeviceArray(self, self._memory.allocate(math.prod(extents) * element.itemsize), (extents, element))

    def wait(self) -> None:
        """Returns once all submitted work has finished."""
        context = self._context
        context.wait(context.submitted)
        if context.failure or context.garbage:
            with context.using():
                pass

    def close(self) -> None:
        """Waits, then frees everything. The device's arrays and executables can't be used afterwards."""
        _close(self._context)

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.info.index}: {self.name}>"


def _close(context: DeviceContext) -> None:
    context.close()
    atexit.unregister(context.close)


def _element_type(dtype: Any) -> DType:
    if isinstance(dtype, DType):
        return dtype
    try:
        element = from_numpy(np.dtype(dtype))
    except (TypeError, ValueError, SyntaxError):
        element = None
    if element is None:
        raise ArgumentError(f"A device array can't hold {dtype}. Use one of {', '.join(ARRAY_DTYPES)}.")
    return element


DeviceLike = Device | DeviceInfo | int | str | None

_shared: dict[int, Device] = {}
_shared_lock = threading.Lock()


def get_device(device: DeviceLike = None) -> Device:
    """Returns the Device that a `device=` argument stands for.

    A Device is returned as it is. An index, part of a name, or None for the default gives a Device that the whole
    process shares, so that arrays can pass between its pipelines. That is opened again if it was closed or lost.
    """
    if isinstance(device, Device):
        return device
    info = choose_device(device)  # This refuses a forked child, which may find the lock held for ever.
    with _shared_lock:
        if info.index not in _shared or _shared[info.index]._context.failure:
            _shared[info.index] = Device(info)
        return _shared[info.index]


def default_device() -> Device:
    return get_device(None)
