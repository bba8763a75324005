"""Constants on the device. Programs that have equal constants share one copy, which lasts as long as any of them.

The entries of a module hold the very same arrays. Programs that were built apart are matched by content: a hash of a
sample finds the candidates, and a comparison with the device's copy decides. So a model that nothing else shares is
read only once, to upload it.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType
from ..format.deferred import ConstantArray, made_in_order
from ..format.program import Program
from ..format.values import fixed_values
from ..host_copy import bytes_of, pieces_of
from ..vulkan import transfer
from ..vulkan.memory import DeviceMemory, MemorySpan
from ..vulkan.texture import DeviceImage, prepare

_SAMPLES, _SAMPLE_BYTES = 16, 4096
_BATCH_BYTES, _COMPARED_BYTES = 96 << 20, 32 << 20

ImageFormat = tuple[DType, tuple[int, ...]]
# A constant's id, with the format of the image that it fills, or None for a buffer.
Use = tuple[int, ImageFormat | None]


class DeviceConstant:
    def __init__(self, memory: DeviceMemory, nbytes: int, image: ImageFormat | None, fingerprint: object) -> None:
        self.place: MemorySpan | DeviceImage
        if image is None:
            self._lease = memory.allocate(nbytes)
            self.place = self._lease.span.part(0, nbytes)
        else:
            self.place = DeviceImage(memory, *image)
        self.fingerprint = fingerprint


class WeightStore:
    """The constants that one device holds."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory, self._context = memory, memory.context
        self._held: weakref.WeakSet[DeviceConstant] = weakref.WeakSet()

    def load(self, programs: Sequence[Program]) -> dict[Use, DeviceConstant]:
        """Finds or uploads every constant of these programs. Deferred ones are made without the context's lock."""
        wanted = {use: constant for program in programs for use, constant in _uses(program)}
        earlier: dict[object, list[DeviceConstant]] = {}
        with self._context.using():
            for each in self._held:
                earlier.setdefault(each.fingerprint, []).append(each)
        found: dict[Use, DeviceConstant] = {}
        batch: list[tuple[DeviceConstant, NDArray[Any]]] = []
        room = _BATCH_BYTES
        for use, data in zip(wanted, made_in_order(list(wanted.values()))):
            fingerprint = use[1], data.nbytes, _sample_hash(data)
            with self._context.using():
                equal = next((each for each in earlier.get(fingerprint, ()) if self._holds(each, data)), None)
                found[use] = equal or DeviceConstant(self._memory, data.nbytes, use[1], fingerprint)
            if equal is None:
                batch.append((found[use], data))
                room -= data.nbytes
            if room <= 0:
                self._upload(batch)
                batch, room = [], _BATCH_BYTES
        self._upload(batch)
        return found

    def _upload(self, batch: Sequence[tuple[DeviceConstant, NDArray[Any]]]) -> None:
        one_by_one = "serial_prepack" in self._context.capabilities.quirks
        with self._context.using():
            prepare(self._context, [each.place for each, _ in batch if isinstance(each.place, DeviceImage)])
            transfer.upload(self._memory, [(each.place, data) for each, data in batch], one_by_one)
            self._held.update(each for each, _ in batch)

    def _holds(self, held: DeviceConstant, data: NDArray[Any]) -> bool:
        """Whether a constant with the fingerprint of `data` has all its bytes."""
        if data.nbytes <= _SAMPLES * _SAMPLE_BYTES:
            return True
        if isinstance(held.place, DeviceImage):
            return np.array_equal(transfer.download(self._memory, held.place), bytes_of(data))
        offset = 0
        for piece in pieces_of(data, _COMPARED_BYTES):
            on_device = transfer.download(self._memory, held.place.part(offset, piece.nbytes))
            if not np.array_equal(on_device, bytes_of(piece)):
                return False
            offset += piece.nbytes
        return True


def buffer_uses(program: Program) -> dict[int, Use]:
    """What each of the program's constant buffers holds, by its position."""
    buffers = {i: buffer for i, buffer in enumerate(program.buffers) if buffer.kind == "constant"}
    return {i: (id(program.constants[buffer.source]), None) for i, buffer in buffers.items()}


def image_uses(program: Program) -> dict[int, Use]:
    """What each of the program's constant images holds, by its position."""
    fixed = fixed_values(program) if program.images else []
    return {
        i: (id(program.constants[image.constant]), (image.dtype, tuple(fixed[ref] for ref in image.extent)))
        for i, image in enumerate(program.images)
        if image.constant is not None
    }


def _uses(program: Program) -> list[tuple[Use, ConstantArray]]:
    constants = {id(each): each for each in program.constants}
    return [(use, constants[use[0]]) for use in (*buffer_uses(program).values(), *image_uses(program).values())]


def _sample_hash(data: NDArray[Any]) -> bytes:
    """A hash of all the bytes of a small array, or of a few runs spread through a large one."""
    if data.nbytes <= _SAMPLES * _SAMPLE_BYTES:
        return hashlib.sha256(bytes_of(data).data).digest()
    run, digest = _SAMPLE_BYTES // data.itemsize, hashlib.sha256()
    elements = data.reshape(-1) if data.flags.c_contiguous else data.flat
    for sample in range(_SAMPLES):
        start = (data.size - run) * sample // (_SAMPLES - 1)
        digest.update(bytes_of(elements[start : start + run]).data)
    return digest.digest()
