"""Pausing Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Pauses Python's cycle collector.

    Expressions form no cycles, but searching them takes a third of a build's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MANY_OBJECTS:
                gc.collect(1)  # Left to itself, the collector would search them all once for each young generation.
            gc.enable()
