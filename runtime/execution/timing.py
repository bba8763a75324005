"""Timing runs: by the device's own timestamps if it has them, and otherwise by the host's clock."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..format.program import BarrierStep, Copy
from ..vulkan.vk import vk
from .binding import BufferBinding
from .budget import MAX_DISPATCHES
from .plan import PlannedDispatch, RunPlan
from .profile import Profile, StepTime
from .recording import Recording

_BATCH_SECONDS = 2e-3
_BUDGET_SECONDS = 0.1
_MIN_BATCHES, _MAX_BATCHES = 3, 25

# Submits a recording with the call's arguments, and waits.
Run = Callable[[Recording], None]


class _HostStopwatch:
    """Times a recording on a device without timestamps. Each interval includes the cost of a submission and a wait."""

    def __init__(self, plan: RunPlan, binding: BufferBinding) -> None:
        self._context = plan.loaded.context
        self._marks: list[int] = []  # Each is the number of submissions before a mark.
        self.recording = Recording(plan, binding)
        self.recording.add_inputs()
        self.mark()

    def mark(self) -> None:
        self.recording.cut()
        self._marks.append(len(self.recording.submissions))

    def measure(self, run: Run) -> NDArray[np.float64]:
        """Runs the recording, and returns the seconds from each mark to the next."""
        run(self.recording)  # This writes the inputs and the uniforms, and raises any error that a kernel finds.
        submissions = self.recording.submissions
        self._context.time(*submissions[: self._marks[0]])
        seconds = [self._context.time(*submissions[start:end]) for start, end in itertools.pairwise(self._marks)]
        return np.array(seconds)


class _DeviceStopwatch:
    """Times a recording by the timestamps that the device writes at `count` marks."""

    def __init__(self, plan: RunPlan, binding: BufferBinding, count: int) -> None:
        self._context, self._count, self._marks = plan.loaded.context, count, 0
        self.recording = recording = Recording(plan, binding)
        self._pool = recording.handles.create("QueryPool", queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=count)
        vk.vkCmdResetQueryPool(recording.commands, self._pool, 0, count)
        recording.add_inputs()
        self.mark()

    def mark(self) -> None:
        commands = self.recording.commands
        vk.vkCmdWriteTimestamp(commands, vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._pool, self._marks)
        self._marks += 1

    def measure(self, run: Run) -> NDArray[np.float64]:
        """Runs the recording, and returns the seconds from each mark to the next."""
        run(self.recording)
        context, ticks = self._context, np.zeros(self._count, np.uint64)
        data, flags = vk.ffi.from_buffer(ticks), vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        result = vk.vkGetQueryPoolResults(context.handle, self._pool, 0, self._count, ticks.nbytes, data, 8, flags)
        context.check(result, "read timestamps")
        elapsed = np.diff(ticks) & np.uint64((1 << context.timestamp_bits) - 1)
        return elapsed.astype(np.float64) * float(context.capabilities.limits.timestampPeriod * 1e-9)


_Stopwatch = _HostStopwatch | _DeviceStopwatch


def _stopwatch(plan: RunPlan, binding: BufferBinding, marks: int) -> _Stopwatch:
    if plan.loaded.context.timestamp_bits:
        return _DeviceStopwatch(plan, binding, marks)
    return _HostStopwatch(plan, binding)


def profile(plan: RunPlan, binding: BufferBinding, run: Run, runs: int) -> Profile:
    program = plan.loaded.program
    commands = [command for command in plan.commands if isinstance(command, PlannedDispatch | Copy)]
    watch = _stopwatch(plan, binding, len(commands) + 1)
    for command in commands:
        watch.recording.add(command)
        watch.recording.add(BarrierStep())
        watch.mark()
    watch.recording.finish()
    samples = np.array([watch.measure(run) for _ in range(runs + 1)][1:])  # The first run only warms up.

    turns: dict[int, list[int]] = {}
    for i, command in enumerate(commands):
        turns.setdefault(id(command.step if isinstance(command, PlannedDispatch) else command), []).append(i)
    steps = []
    for positions in turns.values():
        command, seconds = commands[positions[0]], float(np.median(samples[:, positions].sum(axis=1)))
        if isinstance(command, PlannedDispatch):
            steps.append(StepTime(command.step.name, command.step.kernel, command.grid, len(positions), seconds))
        else:
            target = program.buffers[command.destination]
            steps.append(StepTime(f"copy to {target.name}", None, (), len(positions), seconds))
    return Profile(program.name, plan.loaded.target.name, tuple(steps))


def seconds_per_run(plan: RunPlan, binding: BufferBinding, run: Run) -> float:
    def batch(repeats: int) -> _Stopwatch:
        watch = _stopwatch(plan, binding, 2)
        for _ in range(repeats):
            for command in plan.commands:
                watch.recording.add(command)
            if plan.commands and not isinstance(plan.commands[-1], BarrierStep):
                watch.recording.add(BarrierStep())
        watch.mark()
        watch.recording.finish()
        return watch

    watch = batch(1)
    watch.measure(run)  # This run only warms up.
    once = float(watch.measure(run)[0])
    repeats = max(1, min(int(_BATCH_SECONDS / max(once, 1e-6)), MAX_DISPATCHES // max(len(plan.commands), 4)))
    samples = [once]
    if plan.loaded.written_states:  # A second run would start from another state, such as a full cache.
        repeats = 1
    if repeats > 1:
        watch, samples = batch(repeats), []
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(samples) < _MIN_BATCHES or (len(samples) < _MAX_BATCHES and time.perf_counter() < deadline):
        samples.append(float(watch.measure(run)[0]) / repeats)
    return statistics.median(samples)
