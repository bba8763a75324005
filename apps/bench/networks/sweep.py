"""Times many architectures beside torch.compile, and ranks Pumice's kernels by the time that they lose.

Building takes far longer than timing, most of all in torch.compile. So each side of each architecture has a worker
process. As many of those build at once as there are cores, and each stays loaded until its turn to be timed.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ..registry import BANDWIDTH, SweepSetting
from ..result import Result, describe_error
from . import contestants
from .architectures import Architecture
from .contestants import KernelTime, Timing

_KERNELS_SHOWN = 5


@dataclass(frozen=True)
class _Worker:
    process: ProcessPoolExecutor
    built: Future[Any]

    def time(self) -> Timing | str:
        """Its timing, or what went wrong."""
        timed = self.built if self.built.exception() else self.process.submit(contestants.time_built)
        error = timed.exception()
        return describe_error(error) if error else timed.result()


def measure(architectures: Sequence[Architecture], batch: int, setting: SweepSetting) -> Iterator[Result]:
    """A Result for each architecture, and then a summary."""
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload([contestants.__name__, "timm"])
    device_lock = context.Lock()
    with ExitStack() as stack:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        builders = ThreadPoolExecutor(cores)
        stack.callback(builders.shutdown, cancel_futures=True)

        def start(build: Callable[..., None], *arguments: Any) -> _Worker:
            process = stack.enter_context(ProcessPoolExecutor(1, context, contestants.start, (device_lock,)))
            return _Worker(process, builders.submit(lambda: process.submit(build, *arguments).result()))

        # The longer builds go first.
        peers = [start(contestants.build_peer, each, batch) for each in architectures] if setting.has_peer else []
        ours = [start(contestants.build_ours, each, batch, setting.device.name) for each in architectures]
        wait([worker.built for worker in (*peers, *ours)])
        results = []
        for n, architecture in enumerate(architectures):
            result = Result(architecture.name, "timm", f"{batch}x{architecture.image_size}x{architecture.image_size}")
            _record(result, ours[n].time(), peers[n].time() if peers else None, setting.limits)
            results.append(result)
            yield result
    yield _summary(results, batch, setting.seed)


def _record(result: Result, ours: Timing | str, peer: Timing | str | None, limits: Mapping[str, float]) -> None:
    if isinstance(ours, str):
        result.error = ours
        return
    result.call_seconds, result.device_seconds = ours.call_seconds, ours.device_seconds
    result.kernels = len(ours.kernels)
    result.extras["relative error"] = ours.error
    if isinstance(peer, str):
        result.peer_error = peer
    elif peer:
        result.peer_call_seconds = peer.call_seconds
        result.extras["speedup"] = peer.call_seconds / ours.call_seconds
    result.notes = _worst_kernels(ours.kernels, limits)


def _worst_kernels(kernels: Sequence[KernelTime], limits: Mapping[str, float]) -> list[str]:
    def roofline(kernel: KernelTime) -> float:
        work = {BANDWIDTH: kernel.nbytes, "f16": kernel.matrix_operations}
        work["f32"] = 0 if kernel.matrix_operations else kernel.operations
        return max((amount / limits[limit] for limit, amount in work.items() if limit in limits), default=0)

    return [
        f"{(each.seconds - roofline(each)) * 1e6:7,.0f} us lost in {each.dispatches:2} x {each.name}: "
        f"{each.seconds / each.dispatches * 1e6:,.1f} us each, roofline {roofline(each) / each.dispatches * 1e6:,.1f}"
        for each in sorted(kernels, key=lambda each: roofline(each) - each.seconds)[:_KERNELS_SHOWN]
    ]


def _summary(results: Sequence[Result], batch: int, seed: int) -> Result:
    summary = Result(f"timm_batch{batch}", "timm", f"seed {seed}")
    summary.extras["architectures"] = sum(result.error is None for result in results)
    if speedups := {result.name: result.extras["speedup"] for result in results if "speedup" in result.extras}:
        worst = min(speedups, key=speedups.__getitem__)
        summary.extras["geometric mean speedup"] = statistics.geometric_mean(speedups.values())
        summary.extras[f"worst speedup ({worst})"] = speedups[worst]
    return summary
