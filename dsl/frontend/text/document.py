"""The text being read, its limits, and errors that point into it."""

from __future__ import annotations

import codecs
import difflib
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pumice.runtime.errors import FormatError, PumiceError

MAX_CHARACTERS = 1 << 28
MAX_TOKENS = 2_000_000
MAX_NESTING = 64
MAX_NAME = 1024

_CONTEXT = 60  # the characters shown on each side of a caret
_MAX_CANDIDATES = 2000

Text = str | bytes | os.PathLike[str]


class Token:
    """A piece of the text. `value` is a name without its quotes, a literal's value, or else the text itself."""

    __slots__ = ("line", "offset", "type", "value")

    def __init__(self, type: str, value: object, offset: int, line: int) -> None:
        self.type, self.offset, self.line = type, offset, line
        self.value: Any = value


class Document:
    def __init__(self, text: Text, filename: str | None = None) -> None:
        if isinstance(text, os.PathLike):
            filename, text = filename or os.fspath(text), _read(Path(text))
        self.filename = filename or "<text>"
        self._basename = os.path.basename(self.filename)
        if not isinstance(text, str | bytes):
            raise FormatError(f"Expected .pum text, its bytes or a Path, not {text!r:.60}.")
        if len(text) > MAX_CHARACTERS:
            raise FormatError(
                f"{self.filename} is over the limit of {MAX_CHARACTERS:,} characters. Pass large constants as inputs."
            )
        decoded = text if isinstance(text, str) else _decode(text)
        self.text = decoded.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    def where(self, at: Token) -> str:
        """The location that definitions and directives carry. It has no folder, so builds are reproducible."""
        return f"{self._basename}:{at.line}"

    def error(self, at: Token, message: str, kind: type[PumiceError] = FormatError) -> PumiceError:
        start = self.text.rfind("\n", 0, at.offset) + 1
        before = self.text[max(start, at.offset - _CONTEXT) : at.offset]
        after = self.text[at.offset : at.offset + _CONTEXT].partition("\n")[0]
        before, after = _visible(("..." if at.offset - start > _CONTEXT else "") + before), _visible(after)
        caret = " " * sum(map(_width, before)) + "^"
        return kind(f"{self.filename}:{at.line}:{at.offset - start + 1}: {message}\n    {before}{after}\n    {caret}")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(min(size or MAX_CHARACTERS, MAX_CHARACTERS) + 1)
    except OSError as error:
        raise FormatError(f"Can't read {path}: {error.strerror}.") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    # Bytes of another encoding do no harm in a comment. Anywhere else, the tokenizer reports them.
    return data.decode("utf-8", "replace")


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text.replace("\t", "    "))


def _width(character: str) -> int:
    return 0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    candidates = {other.lower(): other for other in list(known)[-_MAX_CANDIDATES:]}
    close = difflib.get_close_matches(name.lower()[:80], [other for other in candidates if len(other) <= 80], n=1)
    return f"did you mean {candidates[close[0]]}?" if close else otherwise
