"""Moving data between the host and a device, outside a program's run. Hold the context's lock."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..host_copy import copy_on_host
from .memory import DeviceMemory, MemorySpan, bound_bytes
from .texture import DeviceImage
from .vk import OutOfMemoryError

_STAGING_BYTES = 32 << 20

_Piece = tuple[MemorySpan | DeviceImage, NDArray[np.uint8]]


def upload(
    memory: DeviceMemory, items: Iterable[tuple[MemorySpan | DeviceImage, NDArray[Any]]], one_by_one: bool = False
) -> None:
    """Fills each destination with an array's elements in C order, in as few submissions as staging allows."""
    batch: list[_Piece] = []
    batch_bytes = 0
    for destination, source in items:
        data = np.ascontiguousarray(source, source.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        if memory.unified and isinstance(destination, MemorySpan):
            memory.context.wait(memory.context.submitted)
            copy_on_host(destination.host()[: data.size], data)
            continue
        for piece in _pieces(destination, data):
            if batch and (one_by_one or batch_bytes + piece[1].size > _STAGING_BYTES):
                _send(memory, batch, batch_bytes)
                batch, batch_bytes = [], 0
            batch.append(piece)
            batch_bytes += bound_bytes(piece[1].size)
    if batch:
        _send(memory, batch, batch_bytes)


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


def _send(memory: DeviceMemory, batch: list[_Piece], nbytes: int) -> None:
    context, staging, offset = memory.context, memory.allocate(nbytes, memory.host), 0
    context.wait(context.submitted)
    with context.submitting() as commands:
        for destination, data in batch:
            source = staging.span.part(offset, data.size)
            copy_on_host(source.host(), data)
            if isinstance(destination, DeviceImage):
                destination.fill_from(source, commands)
            else:
                source.copy_to(destination, commands)
            offset += bound_bytes(data.size)
    context.wait(context.submitted)
