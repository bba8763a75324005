"""The decisions that the autoscheduler is unsure of, which a tuner may overrule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Key = tuple[str, str]  # what is being decided for, and the decision's name


@dataclass
class Choices:
    """Records each decision's options, with the one that was taken first. Kernels of one structure share theirs."""

    overrides: Mapping[Key, Any] = field(default_factory=dict)
    options: dict[Key, list[Any]] = field(default_factory=dict)
    subjects: dict[str, str] = field(default_factory=dict)  # of each kernel, by its name

    def choose(self, subject: str, name: str, best: T, others: Iterable[T]) -> T:
        options = list(dict.fromkeys((best, *others)))
        wanted = self.overrides.get((subject, name), best)
        taken = options[options.index(wanted)] if wanted in options else best
        if len(options) > 1:
            self.options[subject, name] = list(dict.fromkeys((taken, *options)))
        return taken
