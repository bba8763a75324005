"""Where the elements of an array lie in device memory, and copies between two such places."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..format.strides import dense_strides, elements_spanned
from ..vulkan.memory import MemorySpan
from ..vulkan.vk import Handle, vk

MAX_RUNS = 1 << 20
_RUNS_IN_A_COMMAND = 1 << 12
_MOST_SEARCH_STEPS = 100_000


class Elements(NamedTuple):
    span: MemorySpan  # from the first element to the last
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None  # in elements, or None if it is dense and in C order

    @staticmethod
    def within(
        span: MemorySpan, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None
    ) -> Elements:
        """The array that starts `offset` elements into `span`."""
        count = math.prod(shape) if strides is None else elements_spanned(shape, strides)
        return Elements(span.part(offset * dtype.itemsize, count * dtype.itemsize), shape, dtype, strides)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides or dense_strides(self.shape))

    def view(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        """The array, given the bytes of its span."""
        if self.strides is None or not data.size:
            return data.view(self.dtype).reshape(self.shape)
        return np.ndarray(self.shape, self.dtype, data, 0, self.byte_strides)

    def shares_elements(self, other: Elements) -> bool:
        """Whether the two may have a byte in common. Two channels of one image have none, though their spans meet."""
        if not self.span.overlaps(other.span):
            return False
        try:
            return np.shares_memory(self._phantom(), other._phantom(), max_work=_MOST_SEARCH_STEPS)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _phantom(self) -> NDArray[Any]:
        """An array whose addresses are the offsets in the block, plus one. It must never be read."""
        interface = {"typestr": f"|V{self.dtype.itemsize}", "data": (1 + self.span.offset, True), "version": 3}
        interface |= {"shape": self.shape, "strides": self.byte_strides}
        return np.asarray(type("Phantom", (), {"__array_interface__": interface})())


class ElementCopy:
    """A copy between arrays of one shape and type. It writes nothing between the destination's elements."""

    def __init__(self, source: Elements, destination: Elements, subject: str) -> None:
        self._source, self._destination = source.span, destination.span
        self._regions: NDArray[np.uint64] | None = None
        if source.span.nbytes and (source.strides or destination.strides):
            self._regions = _regions(source, destination, subject)

    def record(self, commands: Handle) -> None:
        if self._regions is None:
            self._source.copy_to(self._destination, commands)
            return
        buffers = self._source.block.buffer, self._destination.block.buffer
        for start in range(0, len(self._regions), _RUNS_IN_A_COMMAND):
            part = self._regions[start : start + _RUNS_IN_A_COMMAND]
            vk.vkCmdCopyBuffer(commands, *buffers, len(part), vk.ffi.from_buffer("VkBufferCopy[]", part))


def whole_copy(source: MemorySpan, destination: MemorySpan) -> ElementCopy:
    """A copy of all the source's bytes."""
    shape, dtype = (source.nbytes,), np.dtype(np.uint8)
    return ElementCopy(Elements(source, shape, dtype), Elements(destination, shape, dtype), "")


def _regions(source: Elements, destination: Elements, subject: str) -> NDArray[np.uint64]:
    """A VkBufferCopy for each run of elements that is contiguous in both arrays."""
    axes = sorted(zip(source.byte_strides, destination.byte_strides, source.shape))
    run, outer = source.dtype.itemsize, []
    for from_stride, to_stride, extent in axes:
        if from_stride == to_stride == run or extent == 1:
            run *= extent
        else:
            outer.append((from_stride, to_stride, extent))
    if (count := math.prod(extent for *_, extent in outer)) > MAX_RUNS:
        raise ArgumentError(
            f"{subject} is a view that would be copied in {count:,} separate runs, and the limit is {MAX_RUNS:,}. "
            "Declare strides= for it in the pipeline, so that kernels can use it in place."
        )
    regions = np.array([[source.span.offset, destination.span.offset, run]], np.uint64)
    for from_stride, to_stride, extent in outer:
        steps = np.arange(extent, dtype=np.uint64)[:, None, None] * np.array([from_stride, to_stride, 0], np.uint64)
        regions = (steps + regions).reshape(-1, 3)
    return regions
