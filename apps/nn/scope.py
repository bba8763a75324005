"""What operator definitions share while a graph is being defined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import pumice as pu

from .contents import Contents
from .step_limits import DEFAULT_LIMIT

CheckKind: TypeAlias = Literal["index", "matrix"]  # It chooses the type of the error.


@dataclass(frozen=True)
class DataCheck:
    """`failed` is a Func of rank 0 that is positive when the data was bad.

    With `limit`, the name of a Size, it is instead how many more steps than that a loop needs.
    """

    failed: pu.Func
    message: str
    limit: str | None = None
    subject: object = field(default=None, kw_only=True)  # equal for checks that test the same thing
    kind: CheckKind = field(default="index", kw_only=True)
    rides: bool = field(default=False, kw_only=True)  # whether the kernels that use the data report a failure

    @property
    def text(self) -> str:
        return f"{self.failed.where}: {self.message}."


@dataclass
class DefinitionScope:
    name: str = "t"  # of the Funcs that are defined
    half_operands: bool = False  # whether products may round their f32 operands to f16
    # The limits that definitions keep to. Without a device, those of a desktop GPU, with small buffers.
    target: pu.Target = field(default_factory=lambda: pu.Target(max_shared_bytes=48 << 10))
    checks: list[DataCheck] = field(default_factory=list)
    checks_in_kernels: bool = False  # whether an index may be checked by the kernel that uses it
    merges_checks: bool = False  # whether operators that use the same indices may share one of `checks`
    constants: dict[Contents, pu.Source] = field(default_factory=dict)  # The entries of a module share this.
    # Gives the seed of the call, and a number that no other random tensor of the model has.
    new_stream: Callable[[], tuple[pu.Expr, int]] | None = None
    max_steps: int | None = DEFAULT_LIMIT  # of a loop that states no limit; with None, the host finds one for each call
    loop_steps: list[pu.Expr] = field(default_factory=list)  # the step of each loop whose body is being defined
    halved: dict[pu.Source, Any] = field(default_factory=dict)  # each operand's f16 Tensor, so it is rounded once
    greatest: dict[pu.Source, Any] = field(default_factory=dict)  # the most keys that any row of a mask uses


_current: ContextVar[DefinitionScope | None] = ContextVar("scope", default=None)


def current_scope() -> DefinitionScope:
    return _current.get() or DefinitionScope()


@contextmanager
def within(scope: DefinitionScope) -> Iterator[DefinitionScope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
