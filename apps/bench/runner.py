"""Builds, checks and times benchmarks on one device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pumice as pu
from pumice import Executable
from pumice.toolkit import validation_enabled

from . import timers
from .registry import BANDWIDTH, Benchmark, Case, SweepSetting, measuring
from .result import Result, describe_error


class Runner:
    def __init__(self, device: pu.Device, *, auto: bool = False, peers: bool = True, seed: int = 0) -> None:
        self._device, self._auto, self._seed = device, auto, seed
        self._torch = timers.cuda_torch() if peers and not device.target.is_cpu else None
        self._started: set[str] = set()
        self._limits: dict[str, float] = {}
        self._compiler_is_warm = False

    def setting(self) -> dict[str, Any]:
        torch = self._torch
        return {
            "pumice": pu.__version__,
            "device": self._device.name,
            "peer": torch and f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}",
            "validation": validation_enabled(),
            "limits": dict(self._limits),
        }

    def run(self, benchmarks: Sequence[Benchmark]) -> Iterator[Result]:
        """Each benchmark's results, after those of the benchmarks that measure its limits."""
        for benchmark in benchmarks:
            if benchmark.name in self._started:
                continue
            self._started.add(benchmark.name)
            try:
                case = benchmark.make(self._device.target)
            except Exception as error:
                yield Result(benchmark.name, benchmark.suite, error=describe_error(error))
                continue
            if case.sweep:
                yield from self.run(list(filter(None, map(measuring, (BANDWIDTH, "f32", "f16")))))
                yield from case.sweep(SweepSetting(self._device, self._torch is not None, self._seed, self._limits))
                continue
            if not benchmark.measures:
                limits = [limit for limit, amount in ((BANDWIDTH, case.bytes), (case.unit, case.flops)) if amount]
                yield from self.run(list(filter(None, map(measuring, limits))))
            yield self._measure(Result(benchmark.name, benchmark.suite), case, case.schedule, benchmark.measures)
            if self._auto and case.schedule is not None and not benchmark.measures:
                yield self._measure(Result(f"{benchmark.name} (auto)", benchmark.suite), case, None, None)

    def _measure(self, result: Result, case: Case, schedule: pu.Schedule | None, measures: str | None) -> Result:
        result.size = case.size
        try:
            program = case.pipeline
            if isinstance(program, pu.Pipeline):
                program, result.build_seconds = self._build(program, schedule)
            result.kernels = len(program.kernels) if program else None
            if program and case.arguments is not None:
                self._time(result, Executable(program, self._device), case, case.arguments)
            for name, value in case.extras(self._device, self._torch) if case.extras else ():
                (vars(result) if name in vars(result) else result.extras)[name] = value
        except Exception as error:
            result.error = describe_error(error)
        if case.arguments is not None and case.peer and self._torch and schedule is case.schedule:
            try:
                times = timers.time_peer(self._torch, case.peer, case.arguments)
                result.peer_device_seconds, result.peer_call_seconds = times
            except Exception as error:
                result.peer_error = describe_error(error)
        if result.device_seconds:
            self._place_on_roofline(result, case, result.device_seconds, measures)
        return result

    def _build(self, pipeline: pu.Pipeline, schedule: pu.Schedule | None) -> tuple[pu.Program, float]:
        if not self._compiler_is_warm:  # importing the compiler is no part of a build's time
            tiny = pu.Func("tiny", shape=(1,))
            tiny[pu.Var("x")] = 0
            pu.build(tiny, target=self._device.target)
            self._compiler_is_warm = True
        start = timers.cpu_seconds()
        program = pu.build(pipeline, schedule=schedule, target=self._device.target)
        return program, timers.cpu_seconds() - start

    def _time(self, result: Result, executable: Executable, case: Case, arguments: Sequence[Any]) -> None:
        if case.check is None:
            raise pu.ArgumentError("A benchmark that runs needs a check of its result.")
        resident = [self._device.array(each) if isinstance(each, np.ndarray) else each for each in arguments]
        outputs = executable(*resident)
        case.check(*map(np.asarray, outputs if isinstance(outputs, tuple) else (outputs,)))
        del outputs
        # Calling first brings the device's clocks up, after it idled through the check.
        timer = timers.call_and_wait if self._device.target.is_cpu else timers.settled
        result.call_seconds = timer(lambda: executable(*resident), self._device.wait)
        result.device_seconds = executable.time(*resident)
        result.statistics = executable.statistics()
        result.registers = _largest(result.statistics, "register count", "vgprs")
        result.spills = _largest(result.statistics, "local memory size", "stack size", "spilled vgprs", "spill count")

    def _place_on_roofline(self, result: Result, case: Case, seconds: float, measures: str | None) -> None:
        result.flops_per_second, result.bytes_per_second = case.flops / seconds or None, case.bytes / seconds or None
        work = {BANDWIDTH: case.bytes, case.unit: case.flops}
        if measures:
            self._limits[measures] = work[measures] / min(seconds, result.peer_device_seconds or seconds)
        shares = [(work[limit] / seconds / rate, limit) for limit, rate in self._limits.items() if work.get(limit)]
        if shares:
            result.share_of_limit, result.limit = max(shares)


def _largest(statistics: list[dict[str, int | float]], *names: str) -> float | None:
    """Each driver has its own names for its figures."""
    return max(
        (value for kernel in statistics for name, value in kernel.items() if name.lower() in names), default=None
    )
