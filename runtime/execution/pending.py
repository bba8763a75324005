"""Calls that bring their own transfers, so that several can be in flight on one recording.

The recording copies nothing. Each call has mapped memory of its own for its host arrays and its errors, and puts a few
commands before and after the recording to copy them. Those copies have the call's exact sizes, so this is also how an
elastic plan is run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ..errors import CheckError
from ..format import log
from ..format.program import Program
from ..host_copy import copy_on_host
from ..vulkan import transfer
from ..vulkan.context import DeviceContext, Submission
from ..vulkan.memory import Lease, MemorySpan, bound_bytes
from .array import DeviceArray
from .binding import AnyArray, copy_in, copy_out
from .call import CheckedCall
from .elements import ElementCopy, whole_copy
from .loaded import LoadedProgram
from .recording import Recording

_MOST_COPIED_BYTES = 1 << 20


def report_trap(program: Program, words: NDArray[Any]) -> None:
    """Prints the lines that kernels logged, and raises the error that they found, if any."""
    for line in log.logged_lines(program.prints, words) if program.prints else ():
        print(line)
    if code := int(words[log.ERROR_WORD]):
        raise CheckError(program.traps[code - 1])


class DeferredCheck:
    """A trap buffer for one call alone, so that later calls can run before it is read. Calling this reads it."""

    def __init__(self, loaded: LoadedProgram) -> None:
        self._loaded, self._error = loaded, ""
        self._lease: Lease | None = None

    def new_trap(self) -> MemorySpan | None:
        """Call it under the context's lock."""
        nbytes, freed = self._loaded.trap_bytes, self._loaded.freed_traps
        if not nbytes:
            return None
        self._lease = Lease(freed.pop(), freed) if freed else self._loaded.memory.allocate(nbytes)
        return self._lease.span.part(0, nbytes)

    def __call__(self) -> None:
        loaded = self._loaded
        if (lease := self._lease) is not None:
            with loaded.context.using():
                words = transfer.download(loaded.memory, lease.span.part(0, loaded.trap_bytes)).view("u4")
            try:
                report_trap(loaded.program, words)
            except CheckError as error:
                self._error = str(error)
            self._lease = None
        if self._error:
            raise CheckError(self._error)


def spans_with_room(
    call: CheckedCall, arrays: Sequence[AnyArray], in_place: Sequence[MemorySpan | None], new: Sequence[int]
) -> tuple[MemorySpan | None, ...]:
    """What an elastic plan binds, which must not depend on this call's sizes.

    `new` lists the results just allocated. They lie elsewhere in each call, so all but large ones get stand-ins.
    """
    loaded, spans = call.plan.loaded, list(in_place)
    for i, (declared, array, span) in enumerate(zip(loaded.arrays, arrays, in_place)):
        nbytes = loaded.program.buffers[declared.buffer].nbytes
        if i in new and (nbytes in loaded.varying_refs or call.nbytes[i] <= _MOST_COPIED_BYTES):
            spans[i] = None
        elif span and isinstance(array, DeviceArray) and nbytes in loaded.varying_refs:
            whole = array._lease.span
            spans[i] = span.part(0, min(call.plan.room[nbytes], whole.offset + whole.nbytes - span.offset))
    return tuple(spans)


class Transit:
    """One call's transfers. Make and submit it under the context's lock."""

    def __init__(
        self,
        recording: Recording,
        call: CheckedCall,
        arrays: Sequence[Any],
        in_place: Sequence[MemorySpan | None],
        kept_trap: MemorySpan | None,
    ) -> None:
        self._recording, self._call, self._loaded = recording, call, call.plan.loaded
        loaded, binding = self._loaded, recording.binding
        sizes = [call.nbytes[i] for i, array in enumerate(arrays) if type(array) is not DeviceArray]
        sizes += [trap.nbytes for trap in binding.traps if kept_trap is None]
        self._lease = loaded.memory.idle_host_memory(sum(map(bound_bytes, sizes))) if sizes else None
        self._used = self.serial = 0
        self._before: list[ElementCopy] = []
        self._after: list[ElementCopy] = []
        self._outputs: list[tuple[NDArray[Any], NDArray[Any]]] = []
        self._traps: list[NDArray[Any]] = []
        for i, (declared, array, span) in enumerate(zip(loaded.arrays, arrays, in_place)):
            if span is None:
                self._add(i, array, binding.spans[declared.buffer].part(0, call.nbytes[i]))
        for trap in binding.traps:
            outside = self._take(trap.nbytes) if kept_trap is None else kept_trap
            self._after.append(whole_copy(trap, outside))
            if kept_trap is None:
                self._traps.append(outside.host().view("u4"))
        self.reads_back = bool(self._outputs or self._traps)

    def _take(self, nbytes: int) -> MemorySpan:
        assert self._lease is not None
        self._used += bound_bytes(nbytes)
        return self._lease.span.part(self._used - bound_bytes(nbytes), nbytes)

    def _add(self, position: int, array: AnyArray, inside: MemorySpan) -> None:
        is_input, is_written = position < len(self._loaded.inputs), position in self._loaded.output_positions
        if isinstance(array, DeviceArray):
            if is_input:
                self._before.append(copy_in(self._call, position, array, inside))
            if is_written:
                self._after.append(copy_out(self._call, position, array, inside))
            return
        outside = self._take(inside.nbytes)
        elements = self._call.elements(position, outside)
        mapped = elements.view(elements.span.host())
        if is_input:
            copy_on_host(mapped, array)
            self._before.append(whole_copy(outside, inside))
        if is_written:
            self._after.append(whole_copy(inside, outside))
            self._outputs.append((array, mapped))

    def submit(self, params: Mapping[int, int]) -> None:
        context, plan, state = self._loaded.context, self._call.plan, (self._call.values, params)
        submissions, has_new_uniforms = self._recording.submissions, plan.has_uniforms and plan.uniform_state != state
        try:
            for submission, before in self._recording.submissions_for(*state):
                commands = [submission.command_buffers[0]]
                if before:
                    commands.insert(0, prologue := context.begin())
                    before(prologue)
                    context.end(prologue)
                elif submission is submissions[0] and (has_new_uniforms or self._before):
                    commands.insert(0, prologue := context.begin())
                    if has_new_uniforms:
                        plan.uniform_state = None
                        plan.write_uniforms(prologue, *state)
                    for copy in self._before:
                        copy.record(prologue)
                    context.end(prologue)
                if submission is submissions[-1] and self._after:
                    commands.append(epilogue := context.begin())
                    for copy in self._after:
                        copy.record(epilogue)
                    if self.reads_back:
                        context.barrier(epilogue, "host")
                    context.end(epilogue)
                context.submit(Submission(*commands) if len(commands) > 1 else submission)
        finally:
            self.serial = context.submitted
            if self._lease:
                self._loaded.memory.hold_while_in_use(self._lease)
        plan.uniform_state = state

    def finish(self) -> None:
        """Waits for this call alone, and then raises its error or fills its host arrays."""
        context = self._loaded.context
        context.wait(self.serial)
        with context.using():
            for words in self._traps:
                report_trap(self._loaded.program, words)
            for array, mapped in self._outputs:
                copy_on_host(array, mapped)


class PendingCall:
    """A call that `submit` has queued."""

    def __init__(self, context: DeviceContext, transit: Transit, results: Callable[[], Any]) -> None:
        self._context, self._serial, self._results = context, transit.serial, results
        self._transit: Transit | None = transit
        self._error: str | None = None
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether the device has finished it, so that `result` would not wait."""
        return self._context.has_finished(self._serial)

    def result(self) -> Any:
        """Waits for this call, but no later one, and returns its outputs or raises the error that its kernels found."""
        with self._lock:
            if self._transit is not None:
                try:
                    self._transit.finish()
                except CheckError as error:
                    self._error = str(error)
                self._transit = None
        if self._error is not None:
            raise CheckError(self._error)
        return self._results()
