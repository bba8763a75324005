"""Pausing Python's cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000
_MOST_UNSEARCHED = 1_000_000
_FROZEN_BY_PYTHON = 1_000  # Some versions start with a few hundred.
_unsearched = 0  # This counts the objects that pauses have passed to the oldest generation since the last search.


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """Pauses Python's cycle collector.

    Expressions form no cycles, but searching them takes a third of a build's time. Even one search at the end would
    delay a large model's first result by over a second. So that is left to the next full collection, and a later pause
    starts with one if too much has piled up.
    """
    global _unsearched
    if not gc.isenabled():
        yield
        return
    if _unsearched > _MOST_UNSEARCHED:
        _unsearched = 0
        gc.collect()
    gc.disable()
    try:
        yield
    finally:
        # An application that has frozen its own objects, as one does before it forks, needs them to stay so.
        if (young := gc.get_count()[0]) > _MANY_OBJECTS and gc.get_freeze_count() <= _FROZEN_BY_PYTHON:
            gc.freeze()
            gc.unfreeze()  # This moves every object to the oldest generation, without looking at any.
            _unsearched += young
        gc.enable()
