"""Moving data between the host and a device, outside a program's run. Hold the context's lock."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..host_copy import copy_on_host, pieces_of
from .memory import DeviceMemory, Lease, MemorySpan
from .texture import DeviceImage
from .vk import OutOfMemoryError

_STAGING_BYTES = 32 << 20

_Piece = tuple[MemorySpan | DeviceImage, NDArray[np.uint8]]


def upload(
    memory: DeviceMemory, items: Iterable[tuple[MemorySpan | DeviceImage, NDArray[Any]]], one_by_one: bool = False
) -> None:
    """Fills each destination with an array's elements in C order, in as few submissions as staging allows.

    The arrays may have any strides. Each is copied straight to mapped memory.
    """
    staging = _Staging(memory)
    for destination, source in items:
        if isinstance(destination, DeviceImage):
            staging.add(destination, source, one_by_one)
        elif memory.unified:
            memory.context.wait(memory.context.submitted)
            _write(destination, source)
        else:
            offset = 0
            for piece in pieces_of(source, _STAGING_BYTES) if source.size else ():
                staging.add(destination.part(offset, piece.nbytes), piece, one_by_one)
                offset += piece.nbytes
    staging.send()
    if staging.was_used:
        memory.context.wait(memory.context.submitted)


def _write(mapped: MemorySpan, source: NDArray[Any]) -> None:
    elements = mapped.host()[: source.nbytes].view(source.dtype.newbyteorder("="))
    copy_on_host(elements.reshape(source.shape), source)


class _Staging:
    """Gathers pieces in mapped memory, and sends them in batches. The host fills one while the last is on its way."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory, self._context = memory, memory.context
        self._batch: list[tuple[Lease, MemorySpan, MemorySpan | DeviceImage]] = []
        self._in_flight: list[tuple[Lease, MemorySpan, MemorySpan | DeviceImage]] = []
        self._nbytes = 0
        self.was_used = False

    def add(self, destination: MemorySpan | DeviceImage, data: NDArray[Any], is_alone: bool) -> None:
        if not self.was_used:
            self._context.wait(self._context.submitted)  # Staging memory may still serve its previous owner.
            self.was_used = True
        if is_alone or self._nbytes + data.nbytes > _STAGING_BYTES:
            self.send()
        lease = self._memory.allocate(data.nbytes, self._memory.host)
        source = lease.span.part(0, data.nbytes)
        _write(source, data)
        self._batch.append((lease, source, destination))
        self._nbytes += data.nbytes

    def send(self) -> None:
        if not self._batch:
            return
        self._context.wait(self._context.submitted)
        with self._context.submitting() as commands:
            for _, source, destination in self._batch:
                if isinstance(destination, DeviceImage):
                    destination.fill_from(source, commands)
                else:
                    source.copy_to(destination, commands)
        self._in_flight, self._batch, self._nbytes = self._batch, [], 0


def new_host_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"Out of host memory for a result of shape {shape}. Use smaller sizes.") from error


def download(memory: DeviceMemory, source: MemorySpan | DeviceImage) -> NDArray[np.uint8]:
    """The bytes that `source` holds once all submitted work is done."""
    context, data = memory.context, new_host_array((source.nbytes,), np.uint8)
    for part, destination in _pieces(source, data):
        staging = None
        if memory.reads_in_place and isinstance(part, MemorySpan):
            visible = part
        else:
            staging = memory.allocate(part.nbytes, memory.host)
            visible = staging.span.part(0, part.nbytes)
        with context.submitting() as commands:
            if staging:
                part.copy_to(visible, commands)
            context.barrier(commands, "host")
        context.wait(context.submitted)
        copy_on_host(destination, visible.host())
    return data


def _pieces(place: MemorySpan | DeviceImage, data: NDArray[np.uint8]) -> Iterator[_Piece]:
    if isinstance(place, DeviceImage):
        yield place, data
        return
    for start in range(0, data.size, _STAGING_BYTES):
        piece = data[start : start + _STAGING_BYTES]
        yield place.part(start, piece.size), piece
