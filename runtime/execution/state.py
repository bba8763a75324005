"""The arrays that a loaded module keeps on the device between calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..errors import ArgumentError, UnknownNameError
from ..format.arguments import host_array, require_dtype
from ..format.program import StateSpec
from ..host_copy import bytes_of
from ..vulkan import transfer
from ..vulkan.memory import round_up
from ..vulkan.vk import vk
from .array import DeviceArray
from .device import Device


class DeviceState(Mapping[str, DeviceArray]):
    """Each State's array, by name. These are the arrays that calls update, so `.numpy()` takes a snapshot.

    Assigning a host or device array of the same shape and dtype overwrites a state's elements.
    """

    def __init__(self, owner: str, specs: Sequence[StateSpec], device: Device) -> None:
        self._owner, self._device = owner, device
        self._specs = {spec.name: spec for spec in specs}
        self._arrays = {spec.name: device.empty(spec.shape, spec.dtype) for spec in specs}
        self._reset(())

    def __getitem__(self, name: str) -> DeviceArray:
        if not isinstance(name, str) or name not in self._arrays:
            raise UnknownNameError.among(self._arrays, name, f"'{self._owner}' has no state")
        return self._arrays[name]

    def __setitem__(self, name: str, value: object) -> None:
        array, subject, device = self[name], f"The new value of state '{name}'", self._device
        source = value if isinstance(value, DeviceArray) else host_array(value, subject)
        require_dtype(source.dtype, self._specs[name].dtype, subject)
        if source.shape != array.shape:
            raise ArgumentError(f"{subject} has shape {source.shape}, but {array.shape} is needed. Reshape it.")
        if not isinstance(source, DeviceArray) or source.device is not device or source._check or source._strides:
            array.copy_from(np.asarray(source))
        elif source._span != array._span:
            with device._context.using(), device._context.submitting() as commands:
                source._span.copy_to(array._span, commands)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)

    def _reset(self, names: Sequence[str]) -> None:
        """Gives these states, or else all, their initial values. A constant is filled in without any transfer."""
        spans = {name: self[name]._span for name in names or self}
        words = {name: word for name in spans if (word := _repeated_word(self._specs[name])) is not None}
        context, others = self._device._context, [self._specs[name] for name in spans if name not in words]
        with context.using():
            if words:
                with context.submitting() as commands:
                    for name, word in words.items():
                        block, offset, nbytes = spans[name]
                        vk.vkCmdFillBuffer(commands, block.buffer, offset, round_up(nbytes or 1, 4), word)
            uploads = [(spans[spec.name], np.broadcast_to(spec.init, spec.shape)) for spec in others]
            transfer.upload(self._device._memory, uploads)


def _repeated_word(spec: StateSpec) -> int | None:
    """The 32 bits that fill the state at first, if there are such."""
    if spec.init.ndim:
        return None
    low, high = np.resize(bytes_of(spec.init), 8).view(np.uint32)
    return int(low) if low == high else None
