"""Deciding where each buffer of a run lives, and what must be copied in and out around the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..errors import ArgumentError
from ..format.arguments import describe
from ..format.program import CHUNK_BYTES
from ..vulkan.memory import DeviceMemory, Heap, Lease, MemorySpan
from .array import DeviceArray
from .plan import RunPlan

AnyArray = DeviceArray | NDArray[Any]


class Scratch:
    """An Executable's arenas, staging and stand-in buffers. All its runs share them, and they only grow."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._leases: dict[tuple[str, int], Lease] = {}
        self.moved = False  # whether earlier recordings refer to a buffer that has since been replaced

    def get(self, purpose: str, index: int, nbytes: int, heap: Heap | None = None) -> MemorySpan:
        slot = purpose, index
        if slot in self._leases and self._leases[slot].span.nbytes < nbytes:
            self.moved = True
            del self._leases[slot]
        if slot not in self._leases:
            self._leases[slot] = self._memory.allocate(nbytes, heap)
        return self._leases[slot].span.part(0, nbytes)


class BufferBinding:
    """A Plan's buffers for one set of arrays.

    Kernels use a device array where it lies if they can. A host array, a misaligned view, or an output that overlaps
    an input gets a stand-in. With `dry`, every output gets one that is never copied back.
    """

    def __init__(self, plan: RunPlan, scratch: Scratch, arrays: Sequence[AnyArray], dry: bool = False) -> None:
        loaded, values = plan.loaded, plan.values
        self._scratch, self._memory = scratch, loaded.memory
        self.spans = dict(loaded.constant_buffers)  # by position in Program.buffers
        self.copies_in: list[tuple[MemorySpan, MemorySpan]] = []
        self.copies_out: list[tuple[MemorySpan, MemorySpan]] = []
        # Mapped memory that the host fills before a run or reads after it, by position in `arrays`.
        self.host_inputs: list[tuple[int, NDArray[Any]]] = []
        self.host_outputs: list[tuple[int, NDArray[Any]]] = []
        self.traps: list[MemorySpan] = []
        self.trap_words: list[NDArray[Any]] = []

        resident = {i: array._span for i, array in enumerate(arrays) if isinstance(array, DeviceArray)}
        written = set(loaded.output_positions)
        for i, (declared, array) in enumerate(zip(loaded.arrays, arrays)):
            is_input, is_output = i < len(loaded.inputs), i in written
            if isinstance(array, DeviceArray):
                outside = resident[i]
                if array.device._memory is not self._memory:
                    raise ArgumentError(
                        f"{describe(declared)} belongs to another Device. Copy it over with device.array(a.numpy())."
                    )
                overlapping = [j for j in resident if j != i and outside.overlaps(resident[j])] if is_output else []
                if clash := written.intersection(overlapping):
                    raise overlapping_outputs(declared.name, loaded.arrays[min(clash)].name)
                unsafe = is_output and (dry or overlapping or not array._owns_padding)
                inside = outside
                if unsafe or outside.offset % self._memory.alignment:
                    inside = scratch.get("stand-in", declared.buffer, outside.nbytes)
            else:
                inside = scratch.get("stand-in", declared.buffer, plan.nbytes[i])
                outside = self._staging(declared.buffer, inside)
                mapped = outside.host().view(declared.dtype.numpy).reshape(array.shape)
                self.host_inputs += [(i, mapped)] * is_input
                self.host_outputs += [(i, mapped)] * (is_output and not dry)
            self.spans[declared.buffer] = inside
            if inside != outside:
                self.copies_in += [(outside, inside)] * is_input
                self.copies_out += [(inside, outside)] * (is_output and not dry)

        # An empty temporary at the very end of an arena is still bound as one chunk.
        arenas = [
            scratch.get("arena", i, max(values[ref], 0) + CHUNK_BYTES) for i, ref in enumerate(loaded.program.arenas)
        ]
        for i, buffer in enumerate(loaded.program.buffers):
            if buffer.kind == "temporary":
                offset = 0 if buffer.offset is None else values[buffer.offset]
                self.spans[i] = arenas[buffer.source].part(offset, max(values[buffer.nbytes], 0))
            elif buffer.kind == "trap":
                self._add_trap(i)
        self.reads_back = bool(self.host_outputs or self.traps)

    def _staging(self, buffer: int, inside: MemorySpan) -> MemorySpan:
        return (
            inside if self._memory.unified else self._scratch.get("staging", buffer, inside.nbytes, self._memory.host)
        )

    def _add_trap(self, buffer: int) -> None:
        self.spans[buffer] = inside = self._scratch.get("stand-in", buffer, 4)
        outside = self._staging(buffer, inside)
        self.traps.append(inside)
        self.trap_words.append(outside.host().view("u4"))
        if inside != outside:
            self.copies_out.append((inside, outside))


def overlapping_outputs(first: str, second: str) -> ArgumentError:
    return ArgumentError(f"The arrays for '{first}' and '{second}' overlap, and both are written. Pass separate ones.")
