"""Spreads a long build over several processes."""

from __future__ import annotations

import io
import multiprocessing
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import TypeVar

from pumice.runtime.cores import build_jobs

from ... import processes
from ...processes import WorkerPool, worker_context

T = TypeVar("T")
R = TypeVar("R")

_TRIAL_SECONDS = 0.1  # This much work is done in the caller first, to learn how long an item takes.
_SECONDS_PER_WORKER = 0.25  # Less work than this would not repay starting a worker.
_SPAWN_COST = 6  # A worker that can't be forked must import the compiler, so it needs this many times more.
# Python misses a Ctrl-C that comes just as a wait begins, until that wait ends. So no wait is longer than this.
_INTERRUPT_SECONDS = 0.05


def map_in_workers(function: Callable[[T], R], items: Sequence[T], shared: Iterable[object] = ()) -> Iterator[R]:
    """Works like `map`, and hands the remaining items to workers once it is clear that they would repay it.

    A worker's results are copies, except that each of the `shared` objects in them comes back as itself.
    """
    start = time.perf_counter()
    for done, item in enumerate(items):
        count = _workers_worth_starting(time.perf_counter() - start, done, len(items) - done)
        if count > 1:
            yield from _map_in_pool(function, items[done:], list(shared), count)
            return
        yield function(item)


def usable_cores() -> int:
    # In a frozen or embedded application, sys.executable is not an interpreter that could be started.
    can_spawn = bool(sys.executable) and not getattr(sys, "frozen", False)
    if not (processes.CAN_FORK or can_spawn) or multiprocessing.current_process().daemon:
        return 1
    return build_jobs()


def _workers_worth_starting(seconds_spent: float, done: int, left: int) -> int:
    if not done or seconds_spent <= _TRIAL_SECONDS:
        return 0
    seconds_per_worker = _SECONDS_PER_WORKER * (1 if processes.CAN_FORK else _SPAWN_COST)
    return min(usable_cores(), left, int(seconds_spent / done * left / seconds_per_worker))


def _map_in_pool(function: Callable[[T], R], items: Sequence[T], shared: list[object], count: int) -> Iterator[R]:
    """From the first item that a worker fails at, the caller does the work, so that an error has its own traceback."""
    done = 0
    try:
        pool = WorkerPool(0, context=(function, items, shared))
        futures = [pool.submit(_apply, position) for position in range(len(items))]
        pool.grow(count)
    except (OSError, RecursionError) as error:  # There is no room for processes, or the items are too deep to pickle.
        failure: BaseException | None = error
    else:
        with pool:
            for future in futures:
                while not future.done():
                    wait([future], _INTERRUPT_SECONDS)
                if failure := future.exception():
                    break
                yield _ResultUnpickler(future.result(), shared).load()
                done += 1
    if failure:
        yield function(items[done])
        warnings.warn(f"The build continues in one process, because its workers failed: {failure!r}", stacklevel=2)
        yield from map(function, items[done + 1 :])


def _apply(position: int) -> bytes:
    function, items, shared = worker_context()
    file = io.BytesIO()
    _ResultPickler(file, shared).dump(function(items[position]))
    return file.getvalue()


class _ResultPickler(pickle.Pickler):
    """Writes each shared object as its position in the list."""

    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._positions = {id(item): position for position, item in enumerate(shared)}

    def persistent_id(self, item: object) -> int | None:
        return self._positions.get(id(item))


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]
