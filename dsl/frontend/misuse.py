"""Hints for habits from NumPy, Python and Halide that don't carry over, in place of Python's own bare errors."""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

import numpy as np
from pumice.runtime.errors import DefinitionError

from .location import here


class MisuseError(DefinitionError, TypeError):
    """It is also a TypeError, which is what Python and NumPy expect when they try a conversion."""


class MissingAttributeError(DefinitionError, AttributeError):
    """It is also an AttributeError, so that `hasattr` works."""


def misuse(message: str) -> MisuseError:
    return MisuseError(f"{here()}: {message}")


class ValueTuple(tuple[Any, ...]):
    """The several values of a Func at one point. It is a tuple, whose `+` and `*` are easily taken for arithmetic."""

    __slots__ = ()

    def __add__(self, other: Any) -> tuple[Any, ...]:
        if not isinstance(other, tuple):
            self._refuse()
        self._warn("`+` joins tuples", "(*a, *b)")
        return (*self, *other)

    def __radd__(self, other: Any) -> tuple[Any, ...]:
        if not isinstance(other, tuple):
            self._refuse()
        self._warn("`+` joins tuples", "(*a, *b)")
        return (*other, *self)

    def __mul__(self, count: Any) -> tuple[Any, ...]:
        if not isinstance(count, int | np.integer):
            self._refuse()
        self._warn("`*` repeats a tuple", "(*a, *a)")
        return tuple(self) * int(count)

    __rmul__ = __mul__

    def _refuse(self, other: object = None) -> NoReturn:
        raise misuse(f"a tuple of {len(self)} values has no arithmetic; work on each value, as in f[x][0] - f[x][1]")

    __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __neg__ = _refuse

    def _warn(self, meaning: str, spelled_out: str) -> None:
        warnings.warn(
            f"{here()}: {meaning}, and does no arithmetic on their values. For arithmetic, work on each value, as in "
            f"(a[0] + b[0], a[1] + b[1]). For a longer tuple, write {spelled_out}.",
            stacklevel=3,
        )
