"""Has Python look for dropped pipelines once they may be holding a lot of memory.

A Func with an update refers to itself, so only the cycle collector frees it, and the constants that it reads. That
collector counts objects and not bytes, so a loop that makes and drops large constants could run for long without it.
"""

from __future__ import annotations

import gc
import weakref

_LEAST_BYTES = 256 << 20
_bytes_since_collection = 0
_threshold = _LEAST_BYTES
_alive: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def note_allocation(owner: object, nbytes: int) -> None:
    """Collects when as much has been allocated as survived the last collection, so the cost stays in proportion."""
    global _bytes_since_collection, _threshold
    _alive[owner] = nbytes
    _bytes_since_collection += nbytes
    if _bytes_since_collection > _threshold and gc.isenabled():
        gc.collect()
        _bytes_since_collection, _threshold = 0, max(_LEAST_BYTES, sum(_alive.values()))
