"""Deciding where each buffer of a run lives, and what must be copied in and out around the run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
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
    """An Executable's arenas, staging buffers and stand-ins. All its runs share them, and they only grow."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._leases: dict[tuple[str, int], Lease] = {}
        self.moved = False  # This says that earlier recordings refer to a buffer that has since been replaced.

    def get(self, purpose: str, index: int, nbytes: int, heap: Heap | None = None) -> MemorySpan:
        slot = purpose, index
        if slot in self._leases and self._leases[slot].span.nbytes < nbytes:
            self.moved = True
            del self._leases[slot]
        if slot not in self._leases:
            self._leases[slot] = self._memory.allocate(nbytes, heap)
        return self._leases[slot].span.part(0, nbytes)


class BufferBinding:
    """Says where each of a plan's buffers lies, for one set of arrays.

    Kernels use a device array in place if they can. They can't use a host array, a misaligned view, or an output that
    overlaps an input, so each of those gets a stand-in: a scratch buffer that is copied before or after the run. A
    `dry` run is only for timing, so every output and updated state gets a stand-in that is never copied back.
    """

    def __init__(
        self, plan: RunPlan, scratch: Scratch, arrays: Sequence[AnyArray], states: Mapping[int, MemorySpan], dry: bool
    ) -> None:
        self._loaded = loaded = plan.loaded
        self._scratch, self._memory, self._dry = scratch, loaded.memory, dry
        self._states = states
        self.spans = {**loaded.constant_buffers, **states}  # The keys are positions in Program.buffers.
        self.copies_in: list[tuple[MemorySpan, MemorySpan]] = []
        self.copies_out: list[tuple[MemorySpan, MemorySpan]] = []
        # These pair a position in `arrays` with mapped memory, which the host fills before a run or reads after it.
        self.host_inputs: list[tuple[int, NDArray[Any]]] = []
        self.host_outputs: list[tuple[int, NDArray[Any]]] = []
        self.traps: list[MemorySpan] = []
        self.trap_words: list[NDArray[Any]] = []

        on_device = {i: array._span for i, array in enumerate(arrays) if isinstance(array, DeviceArray)}
        written = set(loaded.output_positions)
        for i, (declared, array) in enumerate(zip(loaded.arrays, arrays)):
            is_input, is_returned = i < len(loaded.inputs), i in written and not dry
            if isinstance(array, DeviceArray):
                inside, outside = self._place_device_array(i, array, on_device, written), on_device[i]
            else:
                inside, outside = self._place_for_host(declared.buffer, plan.nbytes[i], is_read=i in written)
                mapped = outside.host().view(declared.dtype.numpy).reshape(array.shape)
                if is_input:
                    self.host_inputs.append((i, mapped))
                if is_returned:
                    self.host_outputs.append((i, mapped))
            self.spans[declared.buffer] = inside
            if inside != outside and is_input:
                self.copies_in.append((outside, inside))
            if inside != outside and is_returned:
                self.copies_out.append((inside, outside))
        for buffer in loaded.written_states if dry else ():
            self.spans[buffer] = scratch.get("stand-in", buffer, states[buffer].nbytes)
            self.copies_in.append((states[buffer], self.spans[buffer]))
        self._place_temporaries_and_traps(plan.values)
        self.reads_back = bool(self.host_outputs or self.traps)

    def _place_device_array(
        self, position: int, array: DeviceArray, on_device: Mapping[int, MemorySpan], written: Set[int]
    ) -> MemorySpan:
        declared, span = self._loaded.arrays[position], on_device[position]
        if array.device._memory is not self._memory:
            raise ArgumentError(
                f"{describe(declared)} belongs to another Device. Copy it over with device.array(a.numpy())."
            )
        states = {buffer for buffer, state in self._states.items() if span.overlaps(state)}
        updated_states = states & self._loaded.written_states
        needs_stand_in = span.offset % self._memory.alignment != 0 or bool(updated_states)
        if position in written:
            if updated_states:
                raise overlapping_outputs(declared.name, self._loaded.states[min(updated_states)])
            overlapping = {other for other in on_device if other != position and span.overlaps(on_device[other])}
            if clashes := overlapping & written:
                raise overlapping_outputs(declared.name, self._loaded.arrays[min(clashes)].name)
            needs_stand_in |= self._dry or bool(overlapping or states) or not array._owns_padding
        return self._scratch.get("stand-in", declared.buffer, span.nbytes) if needs_stand_in else span

    def _place_for_host(self, buffer: int, nbytes: int, is_read: bool) -> tuple[MemorySpan, MemorySpan]:
        """Returns the memory that kernels use and the memory that the host maps, which may be the same."""
        memory, scratch = self._memory, self._scratch
        if not memory.unified:
            return scratch.get("stand-in", buffer, nbytes), scratch.get("staging", buffer, nbytes, memory.host)
        if is_read and not memory.reads_in_place:
            shared = scratch.get("staging", buffer, nbytes, memory.host)
        else:
            shared = scratch.get("stand-in", buffer, nbytes)
        return shared, shared

    def _place_temporaries_and_traps(self, values: list[int]) -> None:
        program = self._loaded.program
        # An empty temporary at the very end of an arena is still bound as one chunk.
        sizes = [max(values[ref], 0) + CHUNK_BYTES for ref in program.arenas]
        arenas = [self._scratch.get("arena", i, size) for i, size in enumerate(sizes)]
        for i, buffer in enumerate(program.buffers):
            if buffer.kind == "temporary":
                offset = 0 if buffer.offset is None else values[buffer.offset]
                self.spans[i] = arenas[buffer.source].part(offset, max(values[buffer.nbytes], 0))
            elif buffer.kind == "trap":
                inside, outside = self._place_for_host(i, values[buffer.nbytes], is_read=True)
                self.spans[i] = inside
                self.traps.append(inside)
                self.trap_words.append(outside.host().view("u4"))
                if inside != outside:
                    self.copies_out.append((inside, outside))


def overlapping_outputs(first: str, second: str) -> ArgumentError:
    return ArgumentError(f"The arrays for '{first}' and '{second}' overlap, and both are written. Pass separate ones.")
