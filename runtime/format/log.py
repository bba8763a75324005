"""The layout of the trap buffer, in which kernels report a failed check and log the lines of `pu.print`.

Word 0 has the number of an error, or 0. A program that prints also has a count of lines, and then room for `MOST_LINES`
of one length. Each line has the number of its template, and then its values. `pumice_log.c` reads the same layout.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import DType, bool_, f32, f64, i32, i64, u32, u64

ERROR_WORD, COUNT_WORD, HEADER_WORDS = 0, 1, 2
MOST_LINES = 4096
_TYPES = {dtype.name: dtype for dtype in (bool_, i32, u32, f32, i64, u64, f64)}
_FIELD = re.compile(r"\{\{|\{(" + "|".join(_TYPES) + r")\}")


def logged_type(dtype: DType) -> DType:
    """Types of under 32 bits are widened."""
    return dtype if dtype in _TYPES.values() else f32 if dtype.is_float else i32


def template(parts: Iterable[str | DType]) -> str:
    """A line's text, with a field such as `{f32}` for each value. `{{` stands for a brace."""
    return " ".join(
        part.replace("{", "{{") if isinstance(part, str) else f"{{{logged_type(part).name}}}" for part in parts
    )


def line_words(templates: Sequence[str]) -> int:
    return 1 + max(sum(_words(_TYPES[name]) for name in _FIELD.findall(each) if name) for each in templates)


def trap_words(templates: Sequence[str]) -> int:
    return HEADER_WORDS + MOST_LINES * line_words(templates) if templates else 1


def logged_lines(templates: Sequence[str], trap: NDArray[np.uint32]) -> Iterator[str]:
    count = int(trap[COUNT_WORD])
    lines = trap[HEADER_WORDS : trap_words(templates)].reshape(MOST_LINES, -1)
    for line in lines[:count].copy():
        if line[0] < len(templates):
            yield filled(templates[line[0]], _values(templates[line[0]], line[1:]))
    if count > MOST_LINES:
        yield lost_lines(count)


def lost_lines(count: int) -> str:
    return f"... and {count - MOST_LINES} more lines. Choose the points to print with when=."


def filled(template: str, values: Iterable[Any]) -> str:
    """The line for these NumPy scalars."""
    remaining = iter(values)
    return _FIELD.sub(lambda field: _text(_TYPES[field[1]], next(remaining)) if field[1] else "{", template)


def _words(dtype: DType) -> int:
    return 2 if dtype.bits == 64 else 1


def _values(template: str, words: NDArray[np.uint32]) -> Iterator[Any]:
    for dtype in (_TYPES[name] for name in _FIELD.findall(template) if name):
        yield words[0] if dtype is bool_ else words[: _words(dtype)].view(dtype.numpy)[0]
        words = words[_words(dtype) :]


def _text(dtype: DType, value: Any) -> str:
    """A float has the fewest digits, from six on, that tell it from its neighbours. C can do just the same."""
    if dtype is bool_:
        return "true" if value else "false"
    if not dtype.is_float:
        return str(int(value))
    texts = [f"{float(value):.{digits}g}" for digits in range(6, 18)]
    with np.errstate(over="ignore"):
        return next((text for text in texts if dtype.numpy.type(text) == dtype.numpy.type(value)), "nan")
