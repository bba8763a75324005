"""Microbenchmarks: small kernels that each press against one limit of a device.

Every probe has a size that is given at the call, and is grown until a run is long enough to time. So the same kernels
suit a phone and a data centre's GPU.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np
from pumice.runtime.dtypes import f32
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable
from pumice.runtime.target import Target

from ...compiler import build
from ...frontend.expr import cast
from ...frontend.func import Func
from ...frontend.math import fma
from ...frontend.schedule import Schedule
from ...frontend.sources import Input, Source
from ...frontend.variables import RVar, vars
from ...tiling.integers import floor_power
from .measurements import Peaks

x, chain, block, thread, lane = vars("x chain block thread lane")

WORKGROUP_THREADS = 128
_ADDRESS_REGISTERS = 16  # What a probe is taken to need besides its chains of arithmetic.
_LONG_ENOUGH = 1e-3  # seconds
_MAX_STEPS = 1 << 12
_LARGEST_ARRAY = 1 << 28  # bytes; it outgrows any GPU's cache.
_CHAINED_DISPATCHES = 16
_WARM_UP_SECONDS, _STEADY = 0.8, 1.03


def largest_workgroup(target: Target) -> int:
    return floor_power(min(target.max_invocations, target.max_workgroup_size[0], 1024))


def _rate(seconds_at: Callable[[int], float], size: int, largest: int) -> float:
    """Units of size in a second, at the first size that takes long enough."""
    while (seconds := seconds_at(size)) < _LONG_ENOUGH and size < largest:
        size = min(size * max(2, floor_power(2 * _LONG_ENOUGH / max(seconds, 1e-6))), largest)
    return size / max(seconds, 1e-9)


class Probes:
    def __init__(self, device: Device, target: Target) -> None:
        self._device, self._target = device, target
        self._threads = 4096 * target.compute_units  # That is twice what the largest compute units hold.
        self._seeds = device.array(np.linspace(0, 1, self._threads, dtype=np.float32))
        self._control, _ = self._arithmetic(32, WORKGROUP_THREADS)
        self._control_seconds = np.inf

    def warm_up(self) -> None:
        """Runs a control kernel until it is as fast as it has been, since an idle GPU lowers its clocks."""
        start, is_first = time.monotonic(), self._control_seconds == np.inf
        while not self._target.is_cpu and time.monotonic() - start < _WARM_UP_SECONDS:
            seconds = self._control.time(self._seeds, steps=64)
            self._control_seconds = min(seconds, self._control_seconds)
            if not is_first and seconds <= _STEADY * self._control_seconds:
                break

    def peaks(self) -> Peaks:
        widest = largest_workgroup(self._target)
        (alone, per_step), chained = self._arithmetic(32, widest), self._chained_dispatches()
        seeds = self._device.array(np.zeros(widest, np.float32))
        self.warm_up()
        one_workgroup = widest * per_step * _rate(lambda steps: alone.time(seeds, steps=steps), 4, _MAX_STEPS)
        dispatch = chained.time(seeds) / _CHAINED_DISPATCHES
        operations = self.arithmetic_rate(32, WORKGROUP_THREADS)
        by_threads = self._bandwidth_by_threads()
        return Peaks(operations, max(by_threads.values()), dispatch, one_workgroup, by_threads)

    def arithmetic_rate(self, registers: int, threads: int) -> float:
        """Multiply-adds in a second, if each thread of such a workgroup keeps this many registers in use."""
        kernel, per_step = self._arithmetic(registers, threads)
        self.warm_up()
        return self._threads * per_step * _rate(lambda steps: kernel.time(self._seeds, steps=steps), 4, _MAX_STEPS)

    def load_rate(self, loads: int) -> float:
        """Cached loads in a second, if a thread does this many without a loop, as it does for a wide stencil."""
        source, out, schedule = Input("source", f32, ("N",)), Func("out", (self._threads,)), Schedule()
        out[x] = reduce(add, [source[x + 32 * n] * (1 + n) for n in range(loads)])
        schedule[out].gpu_tile(x, block, thread, WORKGROUP_THREADS)
        kernel, data = self._load(out, schedule), self._device.array(np.ones(self._threads + 32 * loads, np.float32))
        self.warm_up()
        return self._threads * loads / kernel.time(data)

    def _load(self, output: Func, schedule: Schedule) -> Executable:
        return Executable(build(output, schedule=schedule, target=self._target), self._device)

    def _arithmetic(self, registers: int, threads: int) -> tuple[Executable, int]:
        """A loop over independent chains of multiply-adds, each in a register, and how many it does in a step."""
        chains = registers - _ADDRESS_REGISTERS
        depth = max(256 // chains, 1)
        seed, step = Input("seed", f32, ("N",)), RVar("step", "steps")
        state, out, schedule = Func("state"), Func("out", seed.shape), Schedule()
        state[x] = tuple(seed[x] + n for n in range(chains))
        values, factor = state[x], 1 - cast(f32, step) * 1e-6
        for _ in range(depth):
            values = tuple(fma(value, factor, 0.25) for value in values)
        state[x] = values
        out[x] = reduce(add, state[x])
        schedule[out].gpu_tile(x, block, thread, threads)
        schedule[state].compute_at(out, thread)
        return self._load(out, schedule), chains * depth

    def _chained_dispatches(self) -> Executable:
        """Tiny kernels, each of which waits for the one before."""
        previous: Source = Input("seed", f32, (largest_workgroup(self._target),))
        schedule = Schedule()
        for n in range(_CHAINED_DISPATCHES):
            stage = Func(f"stage{n}", previous.shape)
            stage[x] = previous[x] + 1
            schedule[stage].compute_root().gpu_tile(x, block, thread, WORKGROUP_THREADS)
            previous = stage
        return self._load(stage, schedule)

    def _bandwidth_by_threads(self) -> dict[int, float]:
        """Each thread sums a column of vectors, with four loads in flight. Fewer threads get longer columns."""
        source, out, schedule = Input("source", f32, ("rows", "N", 4)), Func("out", ("N", 4)), Schedule()
        row = RVar("row", source.shape[0])
        out[x, lane] = 0.0
        out[x, lane] += source[row, x, lane]
        update = schedule[out].update(0).reorder(x, row, lane)
        update.gpu_tile(x, block, thread, WORKGROUP_THREADS).unroll(row, 4).vectorize(lane)
        kernel, found = self._load(out, schedule), dict[int, float]()
        nbytes = min(_LARGEST_ARRAY, self._target.max_buffer_bytes, self._target.compute_units << 22)
        data = np.arange(nbytes // 4, dtype=np.float32)  # A memory controller could compress zeros.
        for threads in (self._threads >> n for n in range(6)):
            columns = self._device.array(data[: len(data) - len(data) % (4 * threads)].reshape(-1, threads, 4))
            self.warm_up()
            found[threads] = columns.nbytes / kernel.time(columns)
        return found
