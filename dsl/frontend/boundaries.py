"""Funcs that extend an Input, or a Func with a shape, beyond its edges."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

from .expr import Expr, ExprLike, clamp, maximum, minimum, select
from .func import Func
from .location import definition_error
from .sources import Source
from .variables import Var


def _start(source: Source, kind: str) -> tuple[Func, tuple[Expr, ...]]:
    if not isinstance(source, Source):
        raise definition_error(f"pu.{kind} takes an Input or a Func, not {source!r}")
    if isinstance(source, Func) and source.definitions:
        indices = tuple(map(Expr, source.definitions[0].indices))
    else:
        indices = tuple(Var(f"d{axis}") for axis in range(source.ndim))
    return Func(f"{source.name}_{kind}"), indices


def _remapped(source: Source, kind: str, inside: Callable[[Expr, Any], Expr]) -> Func:
    extended, indices = _start(source, kind)
    extended[indices] = source[tuple(map(inside, indices, source.shape))]
    return extended


def _periodic(x: Expr, size: Any, wrapped: Expr) -> Expr:
    # The select lets interior tiles skip the division; the clamp gives bounds inference the range.
    return select((x >= 0) & (x < size), x, clamp(wrapped, 0, size - 1))


def repeat_edge(source: Source) -> Func:
    """a a | a b c | c c"""
    return _remapped(source, "repeat_edge", lambda x, size: clamp(x, 0, size - 1))


def repeat_image(source: Source) -> Func:
    """b c | a b c | a b"""
    return _remapped(source, "repeat_image", lambda x, size: _periodic(x, size, x % size))


def mirror_image(source: Source) -> Func:
    """b a | a b c | c b"""

    def inside(x: Expr, size: Any) -> Expr:
        phase = x % (2 * size)
        return _periodic(x, size, minimum(phase, 2 * size - 1 - phase))

    return _remapped(source, "mirror_image", inside)


def mirror_interior(source: Source) -> Func:
    """c b | a b c | b a"""

    def inside(x: Expr, size: Any) -> Expr:
        period = maximum(2 * size - 2, 1)
        phase = x % period
        return _periodic(x, size, minimum(phase, period - phase))

    return _remapped(source, "mirror_interior", inside)


def constant_exterior(source: Source, value: ExprLike | tuple[ExprLike, ...] = 0) -> Func:
    """v v | a b c | v v"""
    extended, indices = _start(source, "constant_exterior")
    tests = [(x >= 0) & (x < size) for x, size in zip(indices, source.shape)]
    inner = source[indices]
    outer: Any = (value,) * len(inner) if isinstance(inner, tuple) and not isinstance(value, tuple) else value
    extended[indices] = select(reduce(and_, tests), inner, outer) if tests else inner
    return extended
