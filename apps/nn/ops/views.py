"""Operators that only rearrange elements. They become index arithmetic in whatever reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pumice as pu

from ..registry import operator
from ..sizes import Extent, Shape, axis_of, flat_index, is_fixed, product, replaced, same, same_shape, unflat_index
from ..tensor import Index, Tensor, define, splat


@operator("alias", "alias_copy", "clone", "contiguous", "detach", "detach_copy", "lift_fresh", "lift_fresh_copy")
@operator("positive", "resolve_conj", "resolve_neg", "prims::view_of")
def identity(x: Tensor) -> Tensor:
    return x


@operator("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise pu.UnsupportedError("dropout is random in training; call .eval() on the model")
    return x


@operator("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return dropout(x, p, train is not False), splat(x.shape, True, pu.bool_)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts both shapes into the shortest runs of axes that are known to hold equally many elements.

    For example, (2, 3, 4) and (6, 2, 2) are cut into (2, 3) with (6,), and (4,) with (2, 2). Each pair is then reshaped
    on its own, which keeps the index arithmetic simple. Dynamic sizes can't be compared, so where one differs, its run
    takes in all the remaining axes but those that both shapes end with.
    """
    i = j = 0
    while i < len(old) and j < len(new):
        a, b = i + 1, j + 1
        while not same(left := product(old[i:a]), right := product(new[j:b])):
            if not is_fixed(left, right):
                tail = 0
                while tail < min(len(old) - i, len(new) - j) - 1 and same(old[-1 - tail], new[-1 - tail]):
                    tail += 1
                a, b = len(old) - tail, len(new) - tail
                break
            a, b = (a + 1, b) if left < right else (a, b + 1)
            if a > len(old) or b > len(new):
                a, b = len(old), len(new)
                break
        yield slice(i, a), slice(j, b)
        i, j = a, b
    yield slice(i, None), slice(j, None)


@operator("reshape")
def reshape(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    given = product(extent for extent in shape if not same(extent, -1))
    new = tuple(x.numel // given if same(extent, -1) and not same(given, 0) else extent for extent in shape)
    if any(same(extent, -1) for extent in new) or (is_fixed(*x.shape, *new) and product(new) != x.numel):
        raise pu.ArgumentError(f"Shape {x.shape} can't be reshaped to {tuple(shape)}. Keep the number of elements.")
    if same_shape(new, x.shape):
        return x
    if x.is_empty:
        return splat(new, 0, x.dtype)
    return define(new, lambda i: x[reshaped_index(i, new, x.shape)])


def reshaped_index(index: Index, shape: Shape, into: Shape) -> Index:
    """Where the element at `index` lies once `shape` is reshaped `into` another."""
    runs = _matching_runs(into, shape)
    return tuple(i for new, old in runs for i in _regrouped(index[old], shape[old], into[new]))


def _regrouped(index: Index, shape: Shape, into: Shape) -> Index:
    if len(shape) == len(into) == 1:
        return index
    moving = [axis for axis, extent in enumerate(shape) if not same(extent, 1)]
    return unflat_index(flat_index([index[axis] for axis in moving], [shape[axis] for axis in moving]), into)


def with_an_axis(x: Tensor) -> Tensor:
    """Operators that work along an axis take a tensor of rank 0 as one of shape (1,)."""
    return x if x.ndim else reshape(x, [1])


@operator("view.default", "view_copy.default", "_unsafe_view", "_reshape_copy")
def view(x: Tensor, size: Sequence[Extent]) -> Tensor:
    return reshape(x, size)


@operator("view_as", "reshape_as")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return reshape(x, other.shape)


@operator("flatten.using_ints")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    return reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


@operator("unflatten.int")
def unflatten(x: Tensor, dim: int, sizes: Sequence[Extent]) -> Tensor:
    axis = axis_of(dim, x.ndim)
    given = product(size for size in sizes if not same(size, -1))
    return reshape(x, replaced(x.shape, axis, *[x.shape[axis] // given if same(n, -1) else n for n in sizes]))


@operator("squeeze", "squeeze_copy")
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    named = {axis_of(each, x.ndim) for each in dims}
    kept = [axis for axis, extent in enumerate(x.shape) if axis not in named or not same(extent, 1)]
    shape = [x.shape[axis] for axis in kept]
    return define(shape, lambda i: x[[i[kept.index(axis)] if axis in kept else 0 for axis in range(x.ndim)]])


@operator("unsqueeze", "unsqueeze_copy")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x.ndim + 1)
    return define((*x.shape[:axis], 1, *x.shape[axis:]), lambda i: x[replaced(i, axis)])


@operator("permute", "permute_copy")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [axis_of(dim, x.ndim) for dim in dims]
    if sorted(axes) != list(range(x.ndim)):
        raise pu.ArgumentError(f"{list(dims)} is no permutation of {x.ndim} axes. Name each axis once.")
    if axes == sorted(axes):
        return x
    return define([x.shape[axis] for axis in axes], lambda i: x[[i[axes.index(axis)] for axis in range(x.ndim)]])


@operator("transpose.int", "transpose_copy.int")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@operator("t", "t_copy", "numpy_T")
def reverse_axes(x: Tensor) -> Tensor:
    return permute(x, range(x.ndim)[::-1])


@operator("expand", "expand_copy", "broadcast_to")
def expand(x: Tensor, size: Sequence[Extent]) -> Tensor:
    shape = [x.shape[axis - len(size)] if same(extent, -1) else extent for axis, extent in enumerate(size)]
    return x if same_shape(shape, x.shape) else define(shape, lambda i: x.broadcast_at(i, shape))


@operator("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, other.shape)


@operator("repeat")
def repeat(x: Tensor, repeats: Sequence[Extent]) -> Tensor:
    added = len(repeats) - x.ndim
    shape = [product(pair) for pair in zip((1,) * added + x.shape, repeats)]
    if x.is_empty:
        return splat(shape, 0, x.dtype)
    return define(
        shape, lambda i: x[[p if same(n, 1) else p % e for p, n, e in zip(i[added:], repeats[added:], x.shape)]]
    )


@operator("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(dim, x.ndim) for dim in dims}
    return define(x.shape, lambda i: x[[n - 1 - p if a in axes else p for a, (p, n) in enumerate(zip(i, x.shape))]])


def _short_shift(shift: Extent, extent: Extent) -> Extent:
    """A shift with the same effect that can be added to an index without overflow."""
    if not is_fixed(shift) or abs(shift) < 2**30:
        return shift
    return shift % extent if is_fixed(extent) else pu.cast(pu.i32, pu.cast(pu.i64, shift) % extent)


@operator("roll")
def roll(x: Tensor, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Tensor:
    if x.is_empty or not x.ndim:
        return x
    if not dims:
        return reshape(roll(flatten(x), shifts, [0]), x.shape)

    def element(index: Index) -> pu.Expr:
        moved = list(index)
        for shift, dim in zip(shifts, dims):
            moved[dim] = (moved[dim] - _short_shift(shift, x.shape[dim])) % x.shape[dim]
        return x[moved]

    return define(x.shape, element)
