"""Timing calls from the host, ours and PyTorch's."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

_BUDGET_SECONDS = 0.2
_STILL_FALLING = 0.98
_WAKING_SECONDS = 0.8  # an idle GPU stays at a fraction of its speed for a while before it rises at all
_MIN_CALLS, _MAX_CALLS = 3, 2000
_BATCH_SECONDS, _BATCHES = 5e-3, 5


def call_and_wait(call: Callable[[], object], wait: Callable[[], object]) -> float:
    """The median seconds, after a call that warms up."""
    samples: list[float] = []
    call()
    wait()
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(samples) < _MIN_CALLS or (len(samples) < _MAX_CALLS and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        wait()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def settled(call: Callable[[], object], wait: Callable[[], object]) -> float:
    """`call_and_wait` once it has stopped falling. A device that idled through a long build takes time to speed up."""
    awake = time.perf_counter() + _WAKING_SECONDS
    last, current = math.inf, call_and_wait(call, wait)
    while current < _STILL_FALLING * last or time.perf_counter() < awake:
        last, current = current, call_and_wait(call, wait)
    return current


def on_each_core(call: Callable[[], object], wait: Callable[[], object]) -> list[float]:
    """`call_and_wait` with this thread held to each core in turn. It is empty on a system that can't hold it there."""
    if not hasattr(os, "sched_setaffinity"):
        return []
    allowed, seconds = os.sched_getaffinity(0), []
    try:
        for core in sorted(allowed):
            os.sched_setaffinity(0, {core})
            seconds.append(call_and_wait(call, wait))
    finally:
        os.sched_setaffinity(0, allowed)
    return seconds


def cpu_seconds() -> float:
    """Of this process, and of the workers that a long build starts."""
    finished = os.times()
    return time.process_time() + finished.children_user + finished.children_system


def cuda_torch() -> Any:
    """The torch module if it has a CUDA device, set so that f32 means f32."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch


def time_peer(torch: Any, peer: Callable[..., object], arguments: Sequence[Any]) -> tuple[float, float]:
    """The median seconds of one run among many back to back, and of a call and wait."""

    def on_device(array: Any) -> Any:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).cuda()
        return torch.from_numpy(array).cuda()

    call = partial(peer, torch, *[on_device(a) if isinstance(a, np.ndarray) else a for a in arguments])
    samples = []
    with torch.inference_mode():
        waited = call_and_wait(call, torch.cuda.synchronize)
        repeats = max(1, int(_BATCH_SECONDS / waited))
        for _ in range(_BATCHES):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(repeats):
                call()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e-3 / repeats)
    del call
    torch.cuda.empty_cache()
    return statistics.median(samples), waited
