"""Extents: an int where one is fixed, and an expression of Sizes where it changes from call to call.

A dynamic extent can't be compared in Python, so these helpers say what is known when compiling.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import pumice as pu

# An int or a pu.Expr. Checkers can't follow arithmetic on that union, so it is left open.
Extent: TypeAlias = Any
Shape: TypeAlias = tuple[Extent, ...]
_LARGEST_TERM = 1024  # of a fraction that scales a size; a larger one could make the product overflow


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are known to be equal."""
    if isinstance(a, pu.Expr) and isinstance(b, pu.Expr):
        return a.node is b.node
    return not isinstance(a, pu.Expr) and not isinstance(b, pu.Expr) and bool(a == b)


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_fixed(*extents: Extent) -> bool:
    return not any(isinstance(extent, pu.Expr) for extent in extents)


def fixed(extent: Extent, what: str) -> int:
    """`extent` as an int, for a definition that can't handle a dynamic one."""
    if isinstance(extent, pu.Expr):
        raise pu.UnsupportedError(f"{what} must be fixed, but is {extent}")
    return int(extent)


def most(extent: Extent) -> int:
    """A number that `extent` never exceeds."""
    return int(min(extent.node.hi, pu.i32.max) if isinstance(extent, pu.Expr) else extent)


def smaller(a: Extent, b: Extent) -> Extent:
    return min(a, b) if is_fixed(a, b) else pu.minimum(a, b)


def larger(a: Extent, b: Extent) -> Extent:
    return max(a, b) if is_fixed(a, b) else pu.maximum(a, b)


def ceil_div(a: Extent, b: Extent) -> Extent:
    return a if same(b, 1) else (a + b - 1) // b


def product(extents: Iterable[Extent]) -> Extent:
    given = list(extents)
    total: Extent = math.prod(extent for extent in given if is_fixed(extent))
    for extent in given:
        if not is_fixed(extent) and not same(total, 0):
            total = extent if same(total, 1) else total * extent
    return total


def exact_ratio(factor: float) -> tuple[int, int] | None:
    """Small integers (p, q) such that `int(n * factor)` is `n * p // q` for every size `n`, if there are any.

    A float such as 0.3 lies just beside the fraction that it stands for. That can matter only where the true product
    is a whole number, and only if the float is so far below the fraction that the product doesn't round back up.
    0.3 is near enough, but 0.7 is not: `int(90 * 0.7)` is 62.
    """
    ratio = Fraction(factor).limit_denominator(_LARGEST_TERM)
    is_near = ratio > 0 and -(2.0**-54) <= Fraction(factor) / ratio - 1 <= 2.0**-52
    return ratio.as_integer_ratio() if is_near and ratio.numerator <= _LARGEST_TERM else None


def axis_of(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in PyTorch, a tensor of rank 0 accepts 0 and -1."""
    span = max(rank, 1)
    if not -span <= dim < span:
        raise pu.ArgumentError(f"Dimension {dim} is out of range for rank {rank}. Give one from {-span} to {span - 1}.")
    return dim % span


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The axes that a reduction names, in order. None or an empty list names them all."""
    given = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis_of(dim, rank) for dim in given}) if rank else []


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """A shape or an index with the entry at `axis` swapped for any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    """NumPy's rule. A dynamic extent never stretches: it is taken to equal what it meets."""
    result: list[Extent] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if same(extent, 1):
                continue
            if is_fixed(extent, result[axis]) and result[axis] not in (1, extent):
                raise pu.ArgumentError(f"Shapes {', '.join(map(str, shapes))} don't broadcast. Reshape one.")
            if is_fixed(extent) or same(result[axis], 1):
                result[axis] = extent
    return tuple(result)


def flat_index(index: Sequence[Any], shape: Sequence[Extent]) -> Any:
    """The position of `index` in C order."""
    flat: Any = 0
    for position, extent in zip(index, shape):
        flat = position if same(flat, 0) else flat * extent + position
    return flat


def unflat_index(flat: Any, shape: Sequence[Extent]) -> tuple[Any, ...]:
    """The index at a position in C order."""
    index: list[Any] = [0] * len(shape)
    moving = [axis for axis, extent in enumerate(shape) if not same(extent, 1)]
    for axis in moving:
        stride = product(shape[axis + 1 :])
        digit = flat if same(stride, 1) else flat // stride
        index[axis] = digit if axis == moving[0] else digit % shape[axis]
    return tuple(index)
