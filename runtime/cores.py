"""Using the host's cores."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_JOBS = 16


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build_jobs() -> int:
    """How many processes may share a build, and how many threads the driver's compiles."""
    wanted = os.environ.get("PUMICE_JOBS", "")
    return int(wanted) if wanted.isdecimal() else min(available_cores(), _MOST_JOBS)


def map_on_threads(function: Callable[[T], R], items: Iterable[T], count: int) -> list[R]:
    """The results in any order, from this thread and up to `count` - 1 others. No call outlasts this one.

    It suits a function that releases the interpreter's lock, and raises nothing. Unlike a ThreadPoolExecutor, it still
    works where no thread can start, as while Python exits.
    """
    pending, results, threads = deque(items), list[R](), list[threading.Thread]()

    def work() -> None:
        while True:
            try:
                item = pending.popleft()
            except IndexError:
                return
            results.append(function(item))

    try:
        with suppress(RuntimeError):
            for _ in range(count - 1):
                thread = threading.Thread(target=work)
                thread.start()
                threads.append(thread)
        work()
    finally:
        pending.clear()  # After Ctrl-C, only the calls that have begun are finished.
        for thread in threads:
            thread.join()
    return results
