"""Shows on a terminal how far a build has come, once the wait is long enough to notice."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 0.5


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def with_progress(items: Iterable[T], total: int, label: str) -> Iterable[T]:
    if not _is_watched():
        return items
    from tqdm import tqdm

    shown: Iterable[T] = tqdm(items, label, total, leave=False, unit="", delay=_QUIET_SECONDS)
    return shown


@contextmanager
def waiting_for(label: str) -> Iterator[None]:
    """For work that can't say how far it is: counts the seconds."""
    if not _is_watched():
        yield
        return
    from tqdm import tqdm

    def tick() -> None:
        while not is_done.wait(_QUIET_SECONDS):
            line.update()

    with tqdm(desc=label, bar_format="{desc} [{elapsed}]", leave=False, delay=_QUIET_SECONDS) as line:
        is_done, ticker = threading.Event(), threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            is_done.set()
            ticker.join()
