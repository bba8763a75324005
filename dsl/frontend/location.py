"""Where in the user's source something was written."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from types import FrameType

from pumice.runtime.errors import DefinitionError

_override: ContextVar[str | None] = ContextVar("location", default=None)
# Declarations are numbered as they are made, since signatures and loop nests follow creation order.
serials = count()


def here() -> str:
    """`file:line` of the nearest caller outside the compiler. The file has no folder, so builds are reproducible."""
    if (given := _override.get()) is not None:
        return given
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith("pumice.") or module.startswith("pumice.apps"):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return "unknown"


@contextmanager
def located(where: str) -> Iterator[None]:
    """Attributes what is defined inside to `where`: for code that translates another source, such as text."""
    token = _override.set(where)
    try:
        yield
    finally:
        _override.reset(token)


def definition_error(message: str) -> DefinitionError:
    return DefinitionError(f"{here()}: {message}")


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise definition_error(f'the first argument of {what} is its name, such as {what}("x"), not {name!r}')
    return name
