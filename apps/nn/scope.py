"""What operator definitions share while a graph is being defined."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import pumice as pu


@dataclass(frozen=True)
class Check:
    """`failed` is a Func of rank 0 that is positive when the data was bad."""

    failed: pu.Func
    message: str


@dataclass
class Scope:
    name: str = "t"  # of the Funcs that are defined
    half_operands: bool = False  # whether products may round their f32 operands to f16
    checks: list[Check] = field(default_factory=list)


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    return _current.get() or Scope()


@contextmanager
def within(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
