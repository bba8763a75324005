"""A cache that forgets what was used least recently."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """Keeps entries whose weights sum to at most `budget`, but never fewer than `min_entries`."""

    def __init__(self, budget: int, min_entries: int) -> None:
        self._budget, self._min_entries, self._weight = budget, min_entries, 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def add(self, key: Hashable, value: T, weight: int) -> None:
        self._entries[key] = value, weight
        self._weight += weight
        while self._weight > self._budget and len(self._entries) > self._min_entries:
            self._weight -= self._entries.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._entries.clear()
        self._weight = 0
