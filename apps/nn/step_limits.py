"""Finds out how many steps a loop needs, where only its data says when it ends.

A pipeline runs such a loop for at most as many steps as one of its Sizes says, and reports how many more it needed. If
it needed any, the host runs the pipeline again with a higher limit. Unused steps cost some time too, so the limit
follows what the last call needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

FIRST_LIMIT, HIGHEST_LIMIT = 1 << 4, 1 << 15
DEFAULT_LIMIT = 1000  # of a pipeline that has no host to raise it


class StepLimits:
    def __init__(self, flags: Mapping[int, str]) -> None:
        """`flags` has the name of a loop's Size for the position of each result that reports on a loop."""
        self._flags = flags
        self.sizes = dict.fromkeys(flags.values(), FIRST_LIMIT)

    def run(self, pipeline: Callable[..., Sequence[Any]], *arrays: Any, **sizes: int) -> Sequence[Any]:
        """The pipeline's results. A loop's flag is still positive only if the highest limit was too low."""
        while True:
            limits = self.sizes
            results = pipeline(*arrays, **sizes | limits)
            excess = {name: int(np.asarray(results[position])) for position, name in self._flags.items()}
            unfinished = [name for name in limits if excess[name] > 0]
            if not unfinished:
                self.sizes = {name: _after_enough(limit, limit + excess[name]) for name, limit in limits.items()}
                return results
            if all(limits[name] == HIGHEST_LIMIT for name in unfinished):
                self.sizes = dict.fromkeys(limits, FIRST_LIMIT)
                return results
            self.sizes = limits | {name: min(4 * limits[name], HIGHEST_LIMIT) for name in unfinished}


def _after_enough(limit: int, needed: int) -> int:
    """Limits are powers of two, since each new one makes the runtime record its commands again."""
    while limit > FIRST_LIMIT and 3 * needed <= limit:
        limit //= 2
    return limit
