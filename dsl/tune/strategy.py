"""A local search over the autoscheduler's choices.

Kernels are timed one by one, so a single candidate tries a change to every kernel at once, and each change is kept or
dropped on its own. A change to which Funcs are stored reshapes the kernels, so it is tried alone and timed as a whole.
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
_GAIN = 0.985  # anything less may be noise


@dataclass
class _Kernel:
    """The search for all the kernels of one structure."""

    seconds: float = math.inf
    best: Settings = field(default_factory=dict)
    options: dict[Key, list[Any]] = field(default_factory=dict)
    tried: set[frozenset[tuple[Key, Any]]] = field(default_factory=set)

    def next_settings(self) -> Settings | None:
        """An untried neighbour of the best settings: each choice's second option, then its third, and then pairs."""
        moves = [(rank, key, option) for key, options in self.options.items() for rank, option in enumerate(options)]
        changes = [(key, option) for rank, key, option in sorted(moves, key=lambda move: move[0]) if rank]
        pairs = (pair for pair in combinations(changes, 2) if pair[0][0] != pair[1][0])
        for change in chain(zip(changes), pairs):
            settings = self.best | dict(change)
            if (mark := frozenset(settings.items())) not in self.tried:
                self.tried.add(mark)
                return settings
        return None


class Search:
    def __init__(self) -> None:
        self._kernels: dict[str, _Kernel] = {}
        self._live: list[str] = []
        self._structure: Settings = {}
        self._structural_options: dict[Key, list[Any]] = {}
        self._tried_structures: set[tuple[Key, Any]] = set()
        self._detours: list[Settings] = []
        self._turn = 0

    @property
    def best(self) -> Settings:
        return self._structure | self.kernel_choices

    @property
    def kernel_choices(self) -> Settings:
        return {key: value for kernel in self._kernels.values() for key, value in kernel.best.items()}

    def adopt(self, choices: Choices) -> None:
        """Continues from the stored Funcs and kernels of this candidate."""
        self._live = list(dict.fromkeys(choices.subjects.values()))
        self._structural_options = {
            key: options for key, options in choices.options.items() if key[0] not in self._live
        }
        structure = {key: options[0] for key, options in self._structural_options.items()}
        if structure == self._structure:
            return
        # Choices that the new structure opens come first, and none of them has been tried with it.
        opened = {key: self._structural_options[key] for key in structure if key not in self._structure}
        self._structural_options = opened | self._structural_options
        self._tried_structures = {each for each in self._tried_structures if each[0] not in opened}
        self._tried_structures.update(structure.items())
        self._structure, self._detours = structure, []
        for kernel in self._kernels.values():
            kernel.seconds = math.inf  # it may now have other stages inside it

    def look_past(self, choices: Choices) -> None:
        """A change of structure that lost narrowly may win together with one of the choices that it opens."""
        kernels = set(choices.subjects.values())
        offered = {key: options for key, options in choices.options.items() if key[0] not in kernels}
        taken = {key: options[0] for key, options in offered.items()}
        if sum(self._structure.get(key, value) != value for key, value in taken.items()) != 1:
            return
        for key in (key for key in offered if key not in self._structural_options):
            if (key, offered[key][1]) not in self._tried_structures:
                self._tried_structures.update((key, option) for option in offered[key])
                self._detours.append(taken | {key: offered[key][1]})

    def observe(self, choices: Choices, profile: Profile) -> bool:
        """Learns from the times of a candidate's kernels. Says whether the best settings of any have changed."""
        changed = False
        for subject, seconds in _seconds_by_subject(choices.subjects, profile).items():
            kernel = self._kernels.setdefault(subject, _Kernel())
            options = {key: each for key, each in choices.options.items() if key[0] == subject}
            settings = {key: each[0] for key, each in options.items()}
            kernel.tried.add(frozenset(settings.items()))
            if settings == kernel.best or seconds < _GAIN * kernel.seconds:
                changed |= settings != kernel.best and kernel.seconds < math.inf
                kernel.best, kernel.options, kernel.seconds = settings, options, min(seconds, kernel.seconds)
        return changed

    def propose(self) -> tuple[Settings, bool] | None:
        """The next settings to try, and whether they are to be timed as a whole. None if nothing is left."""
        self._turn += 1
        attempts = [self._change_structure, self._change_kernels]
        for attempt in attempts if self._turn % 3 == 0 else attempts[::-1]:
            if change := attempt():
                return self.best | change, attempt == self._change_structure
        return None

    def _change_kernels(self) -> Settings:
        changes = [self._kernels[subject].next_settings() for subject in self._live if subject in self._kernels]
        return {key: value for change in changes if change for key, value in change.items()}

    def _change_structure(self) -> Settings:
        for key, options in self._structural_options.items():
            for option in options:
                if (key, option) not in self._tried_structures:
                    self._tried_structures.add((key, option))
                    return {key: option}
        return self._detours.pop(0) if self._detours else {}


def _seconds_by_subject(subjects: Mapping[str, str], profile: Profile) -> dict[str, float]:
    totals: dict[str, float] = {}
    for step in profile.steps:
        if (subject := subjects.get(step.name)) is not None:
            totals[subject] = totals.get(subject, 0) + step.seconds
    return totals
