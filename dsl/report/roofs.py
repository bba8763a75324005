"""A device's bandwidth and f32 rate, measured by two small kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pumice.runtime.dtypes import f32
from pumice.runtime.execution.device import Device
from pumice.runtime.execution.executable import Executable

from ..frontend.func import Func
from ..frontend.math import fma
from ..frontend.schedule import Schedule
from ..frontend.sources import Input
from ..frontend.variables import vars

_CHAINS, _STEPS = 8, 128

Compile = Callable[..., Executable]


class Roofs(NamedTuple):
    bytes_per_second: float
    operations_per_second: float


_measured: WeakKeyDictionary[Device, Roofs] = WeakKeyDictionary()


def roofs_of(device: Device, compile: Compile) -> Roofs:
    if device not in _measured:
        _measured[device] = Roofs(_bandwidth(device, compile), _arithmetic(device, compile))
    return _measured[device]


def _bandwidth(device: Device, compile: Compile) -> float:
    """Times a copy of an array that is too large for the caches."""
    count = min(1 << 25 if device.target.is_cpu else 1 << 28, device.target.max_buffer_bytes) // 4
    x, block, thread = vars("x block thread")
    source, copy, schedule = Input("source", f32, (count,)), Func("copy", shape=(count,)), Schedule()
    copy[x] = source[x]
    schedule[copy].vectorize(x, 4).gpu_tile(x, block, thread, 128)
    data = device.array(np.arange(count, dtype=np.float32))
    return 2 * data.nbytes / compile(copy, schedule=schedule, device=device).time(data)


def _arithmetic(device: Device, compile: Compile) -> float:
    """Times multiply-adds, in independent chains so that they hide each other's latency."""
    count = 1 << 14 if device.target.is_cpu else 1 << 22
    (x,) = vars("x")
    source, total = Input("source", f32, (count,)), Func("total", shape=(count,))
    chains = [source[x] + chain for chain in range(_CHAINS)]
    for _ in range(_STEPS):
        chains = [fma(value, source[x], 0.25) for value in chains]
    total[x] = sum(chains)
    data = device.array(np.linspace(0, 1, count, dtype=np.float32))
    return 2 * count * _CHAINS * _STEPS / compile(total, schedule=Schedule(), device=device).time(data)
