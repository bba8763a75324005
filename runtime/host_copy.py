"""Copying between arrays on the host. One core is several times slower than a GPU's bus, so large copies use more."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BYTES_PER_THREAD = 8 << 20  # Less than this would not repay starting a thread.


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_MOST_THREADS = min(available_cores(), 4)


def copy_on_host(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies between arrays that don't overlap. They have the same shape and type, but may differ in byte order."""
    if destination.nbytes < 2 * _BYTES_PER_THREAD or _MOST_THREADS == 1:
        destination[...] = source
        return
    count = min(destination.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
    axis = next((axis for axis, extent in enumerate(source.shape) if extent >= 4 * count), int(np.argmax(source.shape)))
    parts = list(zip(np.array_split(destination, count, axis), np.array_split(source, count, axis)))
    threads: list[threading.Thread] = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            for part in parts[1:]:
                thread = threading.Thread(target=np.copyto, args=part)
                thread.start()
                threads.append(thread)
        for part in (parts[0], *parts[1 + len(threads) :]):
            np.copyto(*part)
    finally:
        for thread in threads:
            thread.join()
