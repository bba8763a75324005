"""Reading untrusted JSON with its types checked."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from ...errors import FormatError

T = TypeVar("T")
Word = TypeVar("Word", bound=str)


class JsonField:
    """A JSON value that knows where it lies, for errors."""

    __slots__ = ("_path", "value")

    def __init__(self, value: Any, path: str) -> None:
        self.value, self._path = value, path

    def wrong(self, wanted: str) -> FormatError:
        return FormatError(f"{self._path} is {reprlib.repr(self.value)}, but must be {wanted}")

    def __getitem__(self, key: str) -> JsonField:
        if key not in self.mapping():
            raise FormatError(f"{self._path} lacks '{key}'")
        return JsonField(self.value[key], f"{self._path}.{key}")

    def get(self, key: str) -> JsonField:
        """A missing key reads as null."""
        return JsonField(self.mapping().get(key), f"{self._path}.{key}")

    def mapping(self) -> dict[str, Any]:
        return self._of_type(dict, "an object")

    def items(self, length: int | None = None) -> list[JsonField]:
        if length not in (None, len(self._of_type(list, "a list"))):
            raise self.wrong(f"a list of {length}")
        return [JsonField(item, f"{self._path}[{i}]") for i, item in enumerate(self.value)]

    def each(self, read: Callable[[JsonField], T]) -> tuple[T, ...]:
        items = self._of_type(list, "a list")
        return tuple([read(JsonField(item, f"{self._path}[{i}]")) for i, item in enumerate(items)])

    def optional(self, read: Callable[[JsonField], T]) -> T | None:
        return None if self.value is None else read(self)

    def integer(self) -> int:
        return self._of_type(int, "an integer")

    def position_in(self, table: Sequence[T]) -> T:
        if not 0 <= self.integer() < len(table):
            raise self.wrong(f"a position in a list of {len(table)}")
        return table[self.integer()]

    def number(self) -> float:
        if type(self.value) not in (int, float) or not abs(self.value) < 1e300:
            raise self.wrong("a finite number")
        return float(self.value)

    def flag(self) -> bool:
        return self._of_type(bool, "true or false")

    def text(self) -> str:
        return self._of_type(str, "text")

    def one_of(self, choices: Collection[Word]) -> Word:
        if self.text() not in choices:
            raise self.wrong(f"one of {', '.join(choices)}")
        word: Word = self.value
        return word

    def _of_type(self, kind: type[T], wanted: str) -> T:
        if type(self.value) is not kind:
            raise self.wrong(wanted)
        value: T = self.value
        return value
