"""Deciding where each buffer of a run lives, and what must be copied in and out around the run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ..errors import ArgumentError
from ..format.arguments import describe
from ..format.program import CHUNK_BYTES
from ..vulkan.memory import DeviceMemory, Heap, Lease, MemorySpan
from .array import DeviceArray
from .call import CheckedCall
from .elements import ElementCopy, whole_copy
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


def spans_in_place(
    call: CheckedCall, arrays: Sequence[AnyArray], states: Mapping[Lease, int], dry: bool = False
) -> list[MemorySpan | None]:
    """The memory to bind for each array that kernels can use where it lies, and None for each that needs a stand-in.

    A stand-in is a scratch buffer that is copied before or after the run. It serves a host array, a view that doesn't
    lie as the pipeline declares, or an array that overlaps another while one of the two is written. A `dry` run is only
    for timing, so every output gets one. `states` has the buffer of each state, by the state's memory.
    """
    loaded = call.plan.loaded
    written, alignment = set(loaded.output_positions), loaded.memory.alignment
    spans: list[MemorySpan | None] = [None] * len(arrays)
    neighbours: dict[Lease, list[tuple[int, DeviceArray]]] = {}
    for i, (declared, array) in enumerate(zip(loaded.arrays, arrays)):
        if not isinstance(array, DeviceArray):
            continue
        if array.device._memory is not loaded.memory:
            raise ArgumentError(
                f"{describe(declared)} belongs to another Device. Copy it over with device.array(a.numpy())."
            )
        span, state = array._span, states.get(array._lease)
        is_state_written = state in loaded.written_states
        if is_state_written and state is not None and i in written and span.nbytes:
            raise overlapping_outputs(declared.name, loaded.states[state])
        if declared.strides is not None:
            fits, span = True, span.part(-(span.offset % alignment), call.nbytes[i])
        else:
            fits = array._strides is None and span.offset % alignment == 0 and (array._owns_padding or i not in written)
        if fits and not is_state_written and not (i in written and (dry or state is not None)):
            spans[i] = span
        for j, other in neighbours.setdefault(array._lease, []):
            if i in written and j in written and array._elements.shares_elements(other._elements):
                raise overlapping_outputs(loaded.arrays[j].name, declared.name)
            if (i in written or j in written) and span.overlaps(spans[j] or other._span) and spans[i] and spans[j]:
                spans[_easier_to_copy(call, written, j, i)] = None
        neighbours[array._lease].append((i, array))
    return spans


def _easier_to_copy(call: CheckedCall, written: set[int], first: int, second: int) -> int:
    """Chooses which of two overlapping arrays gets a stand-in. Only copying an array back must skip its gaps."""
    if first in written and second in written:
        return second
    read, changed = (second, first) if first in written else (first, second)
    is_updated = changed < len(call.plan.loaded.inputs)  # A call may write little of it, and shouldn't copy the rest.
    return read if call.strides[changed] or is_updated else changed


def copy_in(call: CheckedCall, position: int, array: DeviceArray, stand_in: MemorySpan) -> ElementCopy:
    declared, inside = call.plan.loaded.arrays[position], call.elements(position, stand_in)
    if declared.strides is not None:  # The two lie alike, so the gaps can come along.
        return whole_copy(array._span, inside.span)
    return ElementCopy(array._elements, inside, describe(declared))


def copy_out(call: CheckedCall, position: int, array: DeviceArray, stand_in: MemorySpan) -> ElementCopy:
    subject = describe(call.plan.loaded.arrays[position], "Output")
    return ElementCopy(call.elements(position, stand_in), array._elements, subject)


class BufferBinding:
    """Says where each of a plan's buffers lies, and what its recording copies before and after the run.

    It starts with the constants, states and temporaries. One of the two `place` methods adds the rest.
    """

    def __init__(self, plan: RunPlan, scratch: Scratch, states: Mapping[int, MemorySpan]) -> None:
        self._loaded = loaded = plan.loaded
        self._room, self._scratch, self._memory = plan.room, scratch, loaded.memory
        self.spans = {**loaded.constant_buffers, **states}  # The keys are positions in Program.buffers.
        self.copies_in: list[ElementCopy] = []
        self.copies_out: list[ElementCopy] = []
        # These pair a position in `arrays` with mapped memory, which the host fills before a run or reads after it.
        self.host_inputs: list[tuple[int, NDArray[Any]]] = []
        self.host_outputs: list[tuple[int, NDArray[Any]]] = []
        self.traps: list[MemorySpan] = []
        self.trap_words: list[NDArray[Any]] = []
        self.reads_back = False
        program, room = loaded.program, plan.room
        # An empty temporary at the very end of an arena is still bound as one chunk.
        arenas = [scratch.get("arena", i, max(room[ref], 0) + CHUNK_BYTES) for i, ref in enumerate(program.arenas)]
        for i, buffer in enumerate(program.buffers):
            if buffer.kind == "temporary":
                offset = 0 if buffer.offset is None else room[buffer.offset]
                self.spans[i] = arenas[buffer.source].part(offset, max(room[buffer.nbytes], 0))
        self._trap_buffers = [i for i, buffer in enumerate(program.buffers) if buffer.kind == "trap"]

    def place_with_copies(
        self, call: CheckedCall, arrays: Sequence[AnyArray], in_place: Sequence[MemorySpan | None], dry: bool
    ) -> None:
        """Places these very arrays, so that the recording does all the copying. A `dry` run copies nothing back."""
        loaded = self._loaded
        written = set(loaded.output_positions)
        for i, (declared, array, span) in enumerate(zip(loaded.arrays, arrays, in_place)):
            is_input, is_returned = i < len(loaded.inputs), i in written and not dry
            if not isinstance(array, DeviceArray):
                outside = self._place_for_host(declared.buffer, call.nbytes[i], i in written, is_input, is_returned)
                elements = call.elements(i, outside)
                if is_input:
                    self.host_inputs.append((i, elements.view(elements.span.host())))
                if is_returned:
                    self.host_outputs.append((i, elements.view(elements.span.host())))
                continue
            inside = self.spans[declared.buffer] = span or self._stand_in(declared.buffer, call.nbytes[i])
            if span is None and is_input:
                self.copies_in.append(copy_in(call, i, array, inside))
            if span is None and is_returned:
                self.copies_out.append(copy_out(call, i, array, inside))
        for buffer in loaded.written_states if dry else ():
            state = self.spans[buffer]
            self.spans[buffer] = self._stand_in(buffer, state.nbytes)
            self.copies_in.append(whole_copy(state, self.spans[buffer]))

    def place_traps(self, kept: MemorySpan | None) -> None:
        """Completes `place_with_copies`. The kernels' errors go to the host, unless they are `kept` on the device."""
        for i in self._trap_buffers:
            if kept is None:
                outside = self._place_for_host(i, self._room[self._loaded.program.buffers[i].nbytes], True, False, True)
                self.trap_words.append(outside.host().view("u4"))
            else:
                self.spans[i] = kept
            self.traps.append(self.spans[i])
        self.reads_back = bool(self.host_outputs or self.trap_words)

    def place_without_copies(self, in_place: Sequence[MemorySpan | None]) -> None:
        """Places the arrays for a recording that copies nothing. Each call fills and empties the stand-ins itself."""
        buffers = self._loaded.program.buffers
        for declared, span in zip(self._loaded.arrays, in_place):
            nbytes = max(self._room[buffers[declared.buffer].nbytes], 0)
            self.spans[declared.buffer] = span or self._stand_in(declared.buffer, nbytes)
        for i in self._trap_buffers:
            self.spans[i] = self._stand_in(i, self._room[buffers[i].nbytes])
            self.traps.append(self.spans[i])

    def _stand_in(self, buffer: int, nbytes: int) -> MemorySpan:
        return self._scratch.get("stand-in", buffer, nbytes)

    def _place_for_host(self, buffer: int, nbytes: int, is_written: bool, goes_in: bool, comes_out: bool) -> MemorySpan:
        """Places a buffer that the host fills or reads, and returns the memory that the host maps for it."""
        memory = self._memory
        if memory.unified and (memory.reads_in_place or not is_written):
            self.spans[buffer] = self._stand_in(buffer, nbytes)
            return self.spans[buffer]
        outside = self._scratch.get("staging", buffer, nbytes, memory.host)
        inside = self.spans[buffer] = outside if memory.unified else self._stand_in(buffer, nbytes)
        if goes_in and not memory.unified:
            self.copies_in.append(whole_copy(outside, inside))
        if comes_out and not memory.unified:
            self.copies_out.append(whole_copy(inside, outside))
        return outside


def overlapping_outputs(first: str, second: str) -> ArgumentError:
    return ArgumentError(f"The arrays for '{first}' and '{second}' overlap, and both are written. Pass separate ones.")
