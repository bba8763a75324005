"""Finds out how many steps a loop needs, where only its data says when it ends.

A pipeline runs such a loop for at most as many steps as one of its Sizes says, and reports how many more it needed. If
it needed any, the host runs the pipeline again with a higher limit. Unused steps cost some time too, so the limit
follows what the last call needed. `long_loops.py` takes over from a limit that would be too high for one run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

FIRST_LIMIT, HIGHEST_LIMIT = 1 << 4, 1 << 15
DEFAULT_LIMIT = 1000  # of a pipeline that has no host to raise it
LimitTest: TypeAlias = Callable[[Mapping[str, int]], bool]


def limit_name(loop: str) -> str:
    return f"{loop}_limit"


class StepLimits:
    def __init__(self, flags: Mapping[int, str]) -> None:
        """`flags` has the name of a loop's Size for the position of each result that reports on a loop."""
        self._flags = flags
        self.sizes = dict.fromkeys(flags.values(), FIRST_LIMIT)

    def run(self, pipeline: Callable[..., Sequence[Any]], *arrays: Any, **sizes: int) -> Sequence[Any]:
        """The pipeline's results. A loop's flag is still positive only if the highest limit was too low."""
        return self._raising_limits(partial(pipeline, *arrays, **sizes), lambda _: True)[0]

    def run_if_short(self, call: Callable[..., Sequence[Any]], allows: LimitTest) -> Sequence[Any] | None:
        """The results of a call that takes the limits by keyword, unless it needs limits that aren't allowed."""
        if not allows(self.sizes):
            self.sizes = dict.fromkeys(self.sizes, FIRST_LIMIT)
            if not allows(self.sizes):
                return None
        results, has_ended = self._raising_limits(call, allows)
        return results if has_ended else None

    def _raising_limits(self, call: Callable[..., Sequence[Any]], allows: LimitTest) -> tuple[Sequence[Any], bool]:
        while True:
            limits = self.sizes
            results, excess = call(**limits), dict[str, int]()
            for position, name in self._flags.items():
                excess[name] = max(int(np.asarray(results[position])), excess.get(name, -limits[name]))
            unfinished = [name for name in limits if excess[name] > 0]
            if not unfinished:
                self.sizes = {name: _after_enough(limit, limit + excess[name]) for name, limit in limits.items()}
                return results, True
            higher = limits | {name: min(4 * limits[name], HIGHEST_LIMIT) for name in unfinished}
            if higher == limits or not allows(higher):
                return results, False
            self.sizes = higher


def _after_enough(limit: int, needed: int) -> int:
    """Limits are powers of two, so that they settle, and the runtime can replay an exact recording."""
    while limit > FIRST_LIMIT and 3 * needed <= limit:
        limit //= 2
    return limit
