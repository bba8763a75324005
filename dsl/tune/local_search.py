"""Hill climbing over the autoscheduler's decisions, which are of two kinds.

A decision about one kernel, such as its tile, changes only that kernel's time. A profile times each kernel separately,
so one candidate tries a change to every kernel at once, and each change is kept or dropped on its own:

    best       product: tile A, 40 us     softmax: 128 threads, 9 us
    candidate  product: tile B, 35 us     softmax: 256 threads, 11 us
    new best   product: tile B            softmax: 128 threads

A decision about fusion, such as whether a Func is stored, changes which kernels exist. So it is tried alone, and the
whole call is timed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import Any

from pumice.runtime.execution.profile import Profile

from ..autoschedule.choices import Choices, Key

Settings = dict[Key, Any]
_GAIN = 0.985  # A smaller improvement in a kernel's time may be noise.


@dataclass
class _KernelSearch:
    """The state of the search for one kernel, which all kernels of the same structure share."""

    seconds: float = math.inf
    best: Settings = field(default_factory=dict)
    options: dict[Key, list[Any]] = field(default_factory=dict)
    tried: set[frozenset[tuple[Key, Any]]] = field(default_factory=set)

    def next_settings(self) -> Settings | None:
        """An untried neighbour of the best settings, or None if all have been tried.

        Neighbours that change one decision come first: each decision's second option, then each one's third, and so
        on. Those that change two decisions follow.
        """
        moves = [(rank, key, option) for key, options in self.options.items() for rank, option in enumerate(options)]
        changes = [(key, option) for rank, key, option in sorted(moves, key=lambda move: move[0]) if rank]
        pairs = (pair for pair in combinations(changes, 2) if pair[0][0] != pair[1][0])
        for change in chain(zip(changes), pairs):
            settings = self.best | dict(change)
            if (mark := frozenset(settings.items())) not in self.tried:
                self.tried.add(mark)
                return settings
        return None


class LocalSearch:
    def __init__(self) -> None:
        self._kernels: dict[str, _KernelSearch] = {}
        self._current_kernels: list[str] = []
        self._fusion: Settings = {}
        self._fusion_options: dict[Key, list[Any]] = {}
        self._tried_fusions: set[tuple[Key, Any]] = set()
        self._follow_ups: list[Settings] = []
        self._proposals = 0

    @property
    def best(self) -> Settings:
        return self._fusion | self.kernel_choices

    @property
    def kernel_choices(self) -> Settings:
        return {key: value for kernel in self._kernels.values() for key, value in kernel.best.items()}

    def adopt(self, choices: Choices) -> None:
        """Continues the search from a candidate that has won."""
        self._current_kernels = list(dict.fromkeys(choices.subjects.values()))
        self._fusion_options = {
            key: options for key, options in choices.options.items() if key[0] not in self._current_kernels
        }
        fusion = {key: options[0] for key, options in self._fusion_options.items()}
        if fusion == self._fusion:
            return
        # One decision can open another: only a stored Func can move to shared memory. Those just opened go first.
        opened = {key: self._fusion_options[key] for key in fusion if key not in self._fusion}
        self._fusion_options = opened | self._fusion_options
        self._tried_fusions = {each for each in self._tried_fusions if each[0] not in opened}
        self._tried_fusions.update(fusion.items())
        self._fusion, self._follow_ups = fusion, []
        for kernel in self._kernels.values():
            kernel.seconds = math.inf  # Its old time is void, since other stages may be fused into it now.

    def note_near_miss(self, choices: Choices) -> None:
        """Queues follow-ups to a change of fusion that lost narrowly, one for each decision that the change opens.

        For example, storing a Func may be slower than inlining it, but faster once it is stored in shared memory.
        """
        kernels = set(choices.subjects.values())
        offered = {key: options for key, options in choices.options.items() if key[0] not in kernels}
        taken = {key: options[0] for key, options in offered.items()}
        if sum(self._fusion.get(key, value) != value for key, value in taken.items()) != 1:
            return
        for key in (key for key in offered if key not in self._fusion_options):
            if (key, offered[key][1]) not in self._tried_fusions:
                self._tried_fusions.update((key, option) for option in offered[key])
                self._follow_ups.append(taken | {key: offered[key][1]})

    def observe(self, choices: Choices, profile: Profile) -> bool:
        """Learns from the times of a candidate's kernels. Returns whether any kernel has new best settings."""
        changed = False
        for subject, seconds in _seconds_by_subject(choices.subjects, profile).items():
            kernel = self._kernels.setdefault(subject, _KernelSearch())
            options = {key: each for key, each in choices.options.items() if key[0] == subject}
            settings = {key: each[0] for key, each in options.items()}
            kernel.tried.add(frozenset(settings.items()))
            if settings == kernel.best or seconds < _GAIN * kernel.seconds:
                changed |= settings != kernel.best and kernel.seconds < math.inf
                kernel.best, kernel.options, kernel.seconds = settings, options, min(seconds, kernel.seconds)
        return changed

    def propose(self) -> tuple[Settings, bool] | None:
        """The next settings to try, and whether to time them end to end. Every third proposal changes the fusion."""
        self._proposals += 1
        attempts = [self._change_fusion, self._change_kernels]
        for attempt in attempts if self._proposals % 3 == 0 else attempts[::-1]:
            if change := attempt():
                return self.best | change, attempt == self._change_fusion
        return None

    def _change_kernels(self) -> Settings:
        changes = [
            self._kernels[subject].next_settings() for subject in self._current_kernels if subject in self._kernels
        ]
        return {key: value for change in changes if change for key, value in change.items()}

    def _change_fusion(self) -> Settings:
        for key, options in self._fusion_options.items():
            for option in options:
                if (key, option) not in self._tried_fusions:
                    self._tried_fusions.add((key, option))
                    return {key: option}
        return self._follow_ups.pop(0) if self._follow_ups else {}


def _seconds_by_subject(subjects: Mapping[str, str], profile: Profile) -> dict[str, float]:
    totals: dict[str, float] = {}
    for step in profile.steps:
        if (subject := subjects.get(step.name)) is not None:
            totals[subject] = totals.get(subject, 0) + step.seconds
    return totals
