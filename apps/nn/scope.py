"""What operator definitions share while a graph is being defined."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pumice as pu

if TYPE_CHECKING:
    from .tensor import Tensor


@dataclass(frozen=True)
class Check:
    """`failed` is a Func of rank 0 that is positive when the data was bad."""

    failed: pu.Func
    message: str


@dataclass
class Scope:
    name: str = "t"  # of the Funcs that are defined
    half_operands: bool = False  # whether products may round their f32 operands to f16
    # The limits that definitions keep to. Without a device, those of a desktop GPU, with small buffers.
    target: pu.Target = field(default_factory=lambda: pu.Target(max_shared_bytes=48 << 10))
    checks: list[Check] = field(default_factory=list)
    halved: dict[pu.Source, Tensor] = field(default_factory=dict)  # so that each operand is rounded once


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
