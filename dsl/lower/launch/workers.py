"""Spreads a long build over processes."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_TRIAL_SECONDS = 0.1  # spent here first, to learn how long an item takes
_SECONDS_PER_WORKER = 0.4  # the least work that repays starting one
_MOST_WORKERS = 8

_inherited: dict[str, Any] = {}  # filled only in a worker


def map_in_workers(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`. Workers are forked, so only the results need to pickle."""
    start, done = time.perf_counter(), 0
    while done < len(items):
        spent = time.perf_counter() - start
        left = len(items) - done
        count = (
            min(usable_cores(), left, int(spent / done * left / _SECONDS_PER_WORKER))
            if done and spent > _TRIAL_SECONDS
            else 0
        )
        if count > 1:
            for result in _until_failure(function, items[done:], count):
                done += 1
                yield result
            break
        yield function(items[done])
        done += 1
    # Whatever a worker failed at is done again here, where an error has its own traceback.
    yield from map(function, items[done:])


def usable_cores() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    wanted = os.environ.get("PUMICE_JOBS", "")
    return int(wanted) if wanted.isdecimal() else min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _until_failure(function: Callable[[T], R], items: Sequence[T], count: int) -> Iterator[R]:
    pool = None
    try:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _inherit, (function, items))
        with warnings.catch_warnings():
            # Python warns of forking beside threads. Workers use none of what a driver's or PyTorch's threads lock.
            warnings.simplefilter("ignore", DeprecationWarning)
            results = pool.map(_work, range(len(items)))
        for result in results:
            if not result:
                return
            yield result[0]
    except (OSError, NotImplementedError, BrokenExecutor):  # the system has no room for workers
        return
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _inherit(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    _inherited.update(function=function, items=items)


def _work(position: int) -> list[Any]:
    try:
        return [_inherited["function"](_inherited["items"][position])]
    except Exception:
        return []
