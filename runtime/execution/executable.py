"""A Program loaded on a device, called like a function."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from ..errors import ArgumentError
from ..format.arguments import CallSignature, describe, host_array, integer_value, scalar_value
from ..format.program import MAX_EXTENT, Array, ModuleProgram, Program, Scalar
from ..format.strides import Strided, dense_strides
from ..host_copy import copy_on_host
from ..lru import Lru
from ..vulkan import pipelines
from ..vulkan.context import Submission
from ..vulkan.memory import Lease, MemorySpan
from ..vulkan.transfer import new_host_array
from . import timing
from .array import DeviceArray, place_of
from .binding import AnyArray, BufferBinding, Scratch, spans_in_place
from .call import CallPlanner, CheckedCall
from .device import Device, DeviceLike, get_device
from .loaded import LoadedProgram, load_first_that_fits
from .outputs import CallOutputs
from .pending import DeferredCheck, PendingCall, Transit, report_trap, spans_with_room
from .plan import RunPlan
from .profile import Profile
from .recording import Recording, record
from .state import DeviceState

T = TypeVar("T")

# How much is remembered of earlier calls, in commands: 256 small runs, or a few dozen of a large model.
_BUDGET, _MIN_WEIGHT, _MIN_ENTRIES = 1 << 16, 256, 4
_PROFILED_RUNS = 10


class Executable:
    """A Program loaded on a device.

    Call it with the inputs by position or keyword. A size that no input's shape gives is passed by keyword.

    With NumPy arrays it waits and returns NumPy arrays. If any array is a DeviceArray, it returns device arrays without
    waiting. `out=` supplies the outputs: one array, or a tuple in which None stands for a new one.

    `state` has its States by name, and `program` is the variant that was loaded.
    """

    def __init__(self, program: Program, device: DeviceLike = None) -> None:
        if isinstance(program, ModuleProgram):
            raise ArgumentError(f"'{program.name}' is a module. Load it with pu.LoadedModule.")
        if not isinstance(program, Program):
            raise ArgumentError(f"Executable takes a Program, not {program!r:.60}. Make one with pu.build.")
        device = get_device(device)
        (loaded,) = load_first_that_fits(program.name, [[each] for each in program.variants], device)
        self._start(loaded, device, DeviceState(program.name, program.states, device))

    @classmethod
    def _of(cls, loaded: LoadedProgram, device: Device, state: DeviceState) -> Self:
        """An entry of a module, whose weights are on the device already."""
        entry = cls.__new__(cls)
        entry._start(loaded, device, state)
        return entry

    def _with_state(self, state: DeviceState) -> Self:
        other = copy.copy(self)
        other._start(self._loaded, self.device, state)
        return other

    def _start(self, loaded: LoadedProgram, device: Device, state: DeviceState) -> None:
        self.program = program = loaded.program
        self.device, self.state, self._loaded = device, state, loaded
        self._context, self._memory = device._context, device._memory
        self._state_spans = {buffer: state[name]._span for buffer, name in loaded.states.items()}
        self._state_buffers = {state[name]._lease: buffer for buffer, name in loaded.states.items()}
        self._budget = loaded.budget
        self._signature = CallSignature(program)
        self._planner = CallPlanner(loaded)
        self._scratch = Scratch(self._memory)
        self._lock = threading.Lock()  # Calls share the scratch memory, so each holds this throughout.
        self._last_serial = 0
        self._checked: Lru[CheckedCall] = Lru(_BUDGET, _MIN_ENTRIES)
        self._recordings: Lru[Recording] = Lru(_BUDGET, _MIN_ENTRIES)
        parameters = self._signature.parameters
        self._arity = len(parameters) if len(parameters) == len(program.inputs) else -1
        self._parameters = [(i, parameter, isinstance(parameter, Array)) for i, parameter in enumerate(parameters)]
        self._outputs = CallOutputs(loaded, state)
        self._array_positions = [i for i, _, is_array in self._parameters if is_array]
        takes_only_arrays = len(self._array_positions) == len(parameters) and not self._signature.strided
        returns_one_new_array = loaded.output_positions == [len(parameters)] and not program.returns_tuple
        self._is_repeatable = takes_only_arrays and returns_one_new_array and loaded.returned[0] in loaded.outputs
        self._is_repeatable &= not loaded.trap_bytes
        self._last_call: CheckedCall | None = None  # This is for `_repeat`.

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        context = self._context
        if context.failure:  # This precedes the locks, which a forked child may find held for ever.
            context.require_usable()
        arguments, out = (args, out) if len(args) == self._arity and not kwargs else self._arguments(args, kwargs, out)
        if out is None and self._last_call:
            with self._lock, context.lock:
                if self._last_call and (result := self._repeat(arguments)) is not None:
                    return result
        return self._run(arguments, out, None)

    def defer_checks(self, /, *args: Any, out: Any = None, **kwargs: Any) -> tuple[Any, Callable[[], None]]:
        """Makes a call that doesn't wait for the checks in its kernels. Returns its results and a function.

        That function waits for the call, and raises its error if it failed. `DeviceArray.checked` takes such a one.
        """
        self._context.require_usable()
        arguments, out = (args, out) if len(args) == self._arity and not kwargs else self._arguments(args, kwargs, out)
        check = DeferredCheck(self._loaded)
        return self._run(arguments, out, check), check

    def _run(self, arguments: Sequence[Any], out: Any, check: DeferredCheck | None) -> Any:
        with self._lock:
            with self._context.lock:
                call, params, arrays, places = self._prepare(arguments, out)
                self._last_call = transit = binding = None
                trap = None if check is None else check.new_trap()
                if call.plan.is_elastic:
                    transit = self._submit_with_transit(call, params, arrays, out, trap)
                else:
                    key = tuple(places) if trap is None else (*places, place_of(trap))
                    recording = self._recordings.get(key)
                    if recording is None or self._scratch.moved:
                        recording = self._record(key, call.plan, self._bind(call, arrays, trap=trap))
                    self._submit(recording, call.values, params, arrays)
                    binding = recording.binding
                    self._last_call = call if self._is_repeatable and not binding.reads_back else None
            if binding and binding.reads_back:
                self._read_back(binding, arrays)
        if transit and transit.reads_back:
            transit.finish()
        return self._outputs.results(arrays, arguments, out)

    def submit(self, /, *args: Any, out: Any = None, **kwargs: Any) -> PendingCall:
        """Queues a call without waiting for it or for earlier ones. Its `result()` gives new outputs as NumPy arrays.

        Host arguments are copied at once, so they may be reused.
        """
        self._context.require_usable()
        arguments, out = self._arguments(args, kwargs, out)
        with self._lock, self._context.lock:
            call, params, arrays, _ = self._prepare(arguments, out, on_host=True)
            transit = self._submit_with_transit(call, params, arrays, out)
        return PendingCall(self._context, transit, partial(self._outputs.results, arrays, arguments, out))

    def reset(self, *names: str) -> None:
        """Gives the states of these names, or else all of them, their initial values."""
        self.state._reset(names)

    def instance(self) -> Self:
        """Another callable with the same kernels and weights, and a state of its own that starts from the beginning."""
        return self._with_state(DeviceState(self.program.name, self.program.states, self.device))

    def profile(self, /, *args: Any, runs: Any = None, **kwargs: Any) -> Profile:
        """Times each step over several runs, by default ten. The caller's arrays are left as they were."""
        if runs is not None and self._signature.awaits("runs", args):
            kwargs["runs"], runs = runs, None
        runs = _PROFILED_RUNS if runs is None else runs
        if not isinstance(runs, int | np.integer) or runs < 1:
            raise ArgumentError(f"runs is {runs!r:.60}. Ask for a whole number, at least 1.")
        profile, values = self._measure(partial(timing.profile, runs=int(runs)), args, kwargs)
        return replace(profile, values=tuple(values))

    def time(self, /, *args: Any, **kwargs: Any) -> float:
        """Returns the median seconds that a run takes on the device, without transfers. It changes no array."""
        return self._measure(timing.seconds_per_run, args, kwargs)[0]

    def statistics(self) -> list[dict[str, int | float]]:
        """Returns the driver's figures for each of `program.kernels`, such as registers and spills, if it has any."""
        with self._context.using():
            return pipelines.statistics(self._context, self.program.kernels)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} '{self.program.name}' on {self.device.name}>"

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> tuple[Sequence[Any], Any]:
        """Returns one argument for each parameter, and the outputs that the caller supplies."""
        if out is not None and self._signature.awaits("out", args):
            return self._signature.bind(args, {**kwargs, "out": out}), None
        return self._signature.bind(args, kwargs), out

    def _repeat(self, arguments: Sequence[Any]) -> DeviceArray | None:
        """A shortcut for the usual call in a loop: on device arrays of the last call's shapes, and already recorded.

        The device idles until the submission, so this does the least that it can before it. For any other call it
        returns None.
        """
        call = self._last_call
        assert call is not None
        places: list[object] = []
        for argument in arguments:
            if type(argument) is not DeviceArray or argument._layout != call.layouts[len(places)]:
                return None
            places.append(argument._place)
        layout, _, freed, _ = call.results[0]
        if not freed or self._scratch.moved or self._context.failure:
            return None
        span = freed.pop()
        try:
            recording = self._recordings.get((*places, place_of(span), call.plan))
            if recording is not None:
                self._submit(recording, call.values, {}, arguments)
        finally:
            lease = Lease(span, freed)  # If it is dropped, the region is free again.
        return None if recording is None else DeviceArray(self.device, lease, layout)

    def _prepare(
        self, arguments: Sequence[Any], out: Any, on_host: bool = False, exact: bool = False
    ) -> tuple[CheckedCall, dict[int, int], list[Any], list[object]]:
        """Checks a call and finds its outputs. `on_host` asks for NumPy results, and `exact` for no elastic plan.

        Returns the call, the Params by position, its LoadedProgram.arrays, and the key of its recording.
        """
        if self._context.failure:
            self._context.require_usable()
        key: list[object] = []
        places: list[object] = []
        arrays: list[Any] = []
        params: dict[int, int] = {}
        on_device = False
        for position, parameter, is_array in self._parameters:
            argument = arguments[position]
            if not is_array:
                if isinstance(parameter, Scalar):
                    params[position] = scalar_value(parameter, argument)
                    if position not in self._signature.evaluator.params:
                        continue
                else:
                    params[position] = integer_value(parameter, argument, 0, MAX_EXTENT)  # type: ignore[arg-type]
                key.append(params[position])
                continue
            if type(argument) is DeviceArray:
                on_device = True
                key.append(argument._layout)
                places.append(argument._place)
            else:
                if type(argument) is not np.ndarray:
                    argument = host_array(argument, describe(parameter))
                key.append((argument.shape, argument.dtype))
                places.append(None)
            arrays.append(argument)
        strided = self._strided(arrays, out) if self._signature.strided else None
        if strided:
            key.extend(strided.items())
        call = self._checked.get(tuple(key)) or self._check(tuple(key), arrays, params, strided, exact)
        if call.plan.is_elastic and exact:
            self._planner.make_exact(call)
        elif call.plan.is_elastic:
            self._planner.note_elastic(call)

        supplied = None
        if out is not None or self._outputs.updated:
            supplied = self._outputs.supplied(call, arguments, arrays, out)
            on_device = on_device or any(type(array) is DeviceArray for array in supplied.values())
        for layout, nbytes, freed, strides in call.results:
            result = supplied.get(len(arrays)) if supplied else None
            if result is None and on_device and not on_host:
                lease = Lease(freed.pop(), freed) if freed else self._memory.allocate(nbytes)
                result = DeviceArray(self.device, lease, layout, 0, strides is None, None, strides)
            elif result is None:
                result = new_host_array(layout[0], layout[1].numpy)
            arrays.append(result)
            places.append(result._place if type(result) is DeviceArray else None)
        places.append(call.plan)
        return call, params, arrays, places

    def _strided(self, inputs: Sequence[AnyArray], out: Any) -> dict[int, Strided]:
        """How each device array lies that is given for an argument with declared strides, by the argument's buffer."""
        loaded, found = self._loaded, {}
        for declared, array in (*zip(loaded.inputs, inputs), *zip(loaded.outputs, self._outputs.given(out))):
            if declared.strides is not None and type(array) is DeviceArray and declared.buffer not in found:
                offset = array._span.offset % self._memory.alignment // array.dtype.itemsize
                found[declared.buffer] = Strided(array.shape, array._strides or dense_strides(array.shape), offset)
        return found

    def _check(
        self,
        key: tuple[object, ...],
        arrays: list[AnyArray],
        params: dict[int, int],
        strided: Mapping[int, Strided] | None,
        exact: bool,
    ) -> CheckedCall:
        given = dict(zip(self._array_positions, arrays)) | params
        values = self._signature.evaluate([given[i] for i in range(len(given))], strided)
        call = self._planner.call(values, arrays, may_be_elastic=not exact)
        self._checked.add(key, call, max(call.plan.weight, _MIN_WEIGHT))
        return call

    def _bind(
        self, call: CheckedCall, arrays: list[AnyArray], dry: bool = False, trap: MemorySpan | None = None
    ) -> BufferBinding:
        in_place = spans_in_place(call, arrays, self._state_buffers, dry)
        self._context.collect()
        binding = BufferBinding(call.plan, self._scratch, self._state_spans)
        binding.place_with_copies(call, arrays, in_place, dry)
        binding.place_traps(trap)
        self._note_new_scratch()
        return binding

    def _note_new_scratch(self) -> None:
        if self._scratch.moved:
            self._recordings.clear()
            self._scratch.moved = False
        self._last_serial = self._context.submitted  # New scratch memory may still serve its previous owner.

    def _record(self, key: tuple[object, ...], plan: RunPlan, binding: BufferBinding) -> Recording:
        recording = record(plan, binding)
        self._recordings.add(key, recording, max(plan.weight, _MIN_WEIGHT))
        return recording

    def _submit_with_transit(
        self, call: CheckedCall, params: dict[int, int], arrays: list[Any], out: Any, trap: MemorySpan | None = None
    ) -> Transit:
        plan, loaded = call.plan, self._loaded
        in_place = tuple(spans_in_place(call, arrays, self._state_buffers))
        if plan.is_elastic:
            given = zip(loaded.output_positions, self._outputs.given(out))
            new = [i for i, entry in given if entry is None and i >= len(loaded.inputs)]
            in_place = spans_with_room(call, arrays, in_place, new)
        recording = self._recordings.get((plan, in_place))
        if recording is None or self._scratch.moved:
            self._context.collect()
            binding = BufferBinding(plan, self._scratch, self._state_spans)
            binding.place_without_copies(in_place)
            self._note_new_scratch()
            recording = self._record((plan, in_place), plan, binding)
        transit = Transit(recording, call, arrays, in_place, trap)
        try:
            transit.submit(params)
        finally:
            self._last_serial = self._context.submitted
        return transit

    def _submit(
        self, recording: Recording, values: list[int], params: Mapping[int, int], arrays: Sequence[Any]
    ) -> None:
        context, plan, submissions = self._context, recording.plan, recording.submissions
        if recording.binding.host_inputs:
            context.wait(self._last_serial)
            for i, mapped in recording.binding.host_inputs:
                copy_on_host(mapped, arrays[i])
        state = values, params
        if plan.has_uniforms and plan.uniform_state != state:
            plan.uniform_state = None
            prologue = context.begin()
            plan.write_uniforms(prologue, values, params)
            context.end(prologue)
            recording.with_prologue.command_buffers[0] = prologue
            submissions = [recording.with_prologue, *submissions[1:]]
        try:
            if self._budget.measurements_left and self._budget.is_worth_measuring(
                recording.budgeted, recording.fullest
            ):
                self._submit_measuring(submissions, recording.fullest)
            else:
                for submission in submissions:
                    context.submit(submission, recording.sets_event)
        finally:
            self._last_serial = context.submitted
        plan.uniform_state = state

    def _submit_measuring(self, submissions: list[Submission], fullest: int) -> None:
        longest = max(self._context.time(submission) for submission in submissions)
        if self._budget.adjust(fullest, longest):
            self._recordings.clear()

    def _read_back(self, binding: BufferBinding, arrays: list[Any]) -> None:
        self._context.wait(self._last_serial)  # This takes no lock, so other threads can submit meanwhile.
        with self._context.using():
            for words in binding.trap_words:
                report_trap(self.program, words)
            for i, mapped in binding.host_outputs:
                copy_on_host(arrays[i], mapped)

    def _measure(
        self, method: Callable[[RunPlan, BufferBinding, timing.Run], T], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[T, list[int]]:
        out = kwargs.pop("out", None)
        self._context.require_usable()
        with self._lock, self._context.using():
            call, params, arrays, _ = self._prepare(*self._arguments(args, kwargs, out), exact=True)

            def run(recording: Recording) -> None:
                self._submit(recording, call.values, params, arrays)
                self._read_back(recording.binding, arrays)

            return method(call.plan, self._bind(call, arrays, dry=True), run), call.values
