"""Views of part of a tensor: slices, pieces, windows and diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pumice as pu

from ..promotion import to_dtype, widen
from ..registry import operator
from ..sizes import Extent, Shape, axis_of, ceil_div, fixed, is_fixed, larger, replaced, same, smaller, unflat_index
from ..tensor import Index, Tensor, define, splat
from .views import expand


def within_i32(distance: Extent) -> Extent:
    """A step or an offset that is fit for index arithmetic. All that reach past the end of any axis mean the same."""
    return max(-pu.i32.max, min(distance, pu.i32.max)) if is_fixed(distance) else distance


def from_start(position: Extent, extent: Extent) -> Extent:
    """A position counted from the start. A negative one counts back from the end."""
    if is_fixed(position):
        return position + extent if position < 0 else position
    return pu.select(position < 0, position + extent, position)


def slice_bounds(extent: Extent, start: Extent | None, end: Extent | None, step: Extent) -> tuple[Extent, Extent]:
    """The first position and the length of a Python slice with a positive step."""

    def bound(position: Extent) -> Extent:
        if is_fixed(position) and abs(position) >= pu.i32.max:
            return extent if position > 0 else 0
        if same(position, 0):
            return 0
        if is_fixed(position):
            return larger(position + extent, 0) if position < 0 else smaller(position, extent)
        return pu.clamp(from_start(position, extent), 0, extent)

    first, stop = 0 if start is None else bound(start), extent if end is None else bound(end)
    span = stop if same(first, 0) else larger(stop - first, 0)
    return first, smaller(span, 1) if same(step, pu.i32.max) else ceil_div(span, step)


def take_run(x: Tensor, axis: int, first: Extent, length: Extent, step: Extent = 1) -> Tensor:
    """`length` elements along an axis, which start at `first` and lie `step` apart."""
    if same(first, 0) and same(step, 1) and same(length, x.shape[axis]):
        return x

    def position(i: Any) -> Any:
        scaled = i if same(step, 1) else i * step
        return scaled if same(first, 0) else scaled + first

    return define(replaced(x.shape, axis, length), lambda i: x[replaced(i, axis, position(i[axis]))])


@operator("slice.Tensor", "slice_copy.Tensor")
def slice_(x: Tensor, dim: int = 0, start: Extent = None, end: Extent = None, step: Extent = 1) -> Tensor:
    axis, step = axis_of(dim, x.ndim), within_i32(step)
    return take_run(x, axis, *slice_bounds(x.shape[axis], start, end, step), step)


@operator("narrow.default", "narrow_copy")
def narrow(x: Tensor, dim: int, start: Extent, length: Extent) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return take_run(x, axis, from_start(start, x.shape[axis]), length)


@operator("select.int", "select_copy.int")
def select(x: Tensor, dim: int, index: Extent) -> Tensor:
    axis = axis_of(dim, x.ndim)
    position = from_start(index, x.shape[axis])
    return define(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])])


@operator("split_with_sizes", "split_with_sizes_copy", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, split_sizes: Sequence[Extent], dim: int = 0) -> list[Tensor]:
    starts = accumulate(split_sizes, initial=0)
    return [take_run(x, axis_of(dim, x.ndim), start, size) for start, size in zip(starts, split_sizes)]


@operator("split.Tensor", "split_copy.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, split_size: int, dim: int = 0) -> list[Tensor]:
    extent, size = fixed(x.shape[dim], "the axis to split"), fixed(split_size, "the size of a piece")
    return split_with_sizes(x, [min(size, extent - start) for start in range(0, extent, size or 1)] or [0], dim)


@operator("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    extent = fixed(x.shape[dim], "the axis to split")
    return split(x, ceil_div(extent, chunks), dim) if extent else [x] * chunks


@operator("unbind.int", "unbind_copy.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, position) for position in range(fixed(x.shape[dim], "the axis to unbind"))]


@operator("unfold", "unfold_copy")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return expand(x, [size])
    axis, step = axis_of(dimension, x.ndim), within_i32(step)
    shape = (*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    return define(shape, lambda i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@operator("unfold_backward")
def overlap_add(windows: Tensor, input_sizes: Sequence[Extent], dim: int, size: int, step: int) -> Tensor:
    """Puts windows back where `unfold` took them from. Each element sums those of the windows that cover it."""
    if not input_sizes or windows.is_empty or not windows.dtype.is_float:
        raise pu.UnsupportedError("it needs an axis, and some windows of floats")
    axis, size, step = axis_of(dim, len(input_sizes)), fixed(size, "a window's size"), within_i32(step)
    count, k = windows.shape[axis], pu.RVar("k", ceil_div(size, step))

    def element(i: Index) -> pu.Expr:
        window, offset = i[axis] // step - k, i[axis] % step + k * step
        at = (*replaced(i, axis, pu.clamp(window, 0, count - 1)), pu.minimum(offset, size - 1))
        term = widen(windows.broadcast_at(at, (*replaced(input_sizes, axis, count), size)))
        return pu.sum(pu.select((window >= 0) & (window < count) & (offset < size), term, 0), k)

    return to_dtype(define(input_sizes, element, "total"), windows.dtype)


def diagonal_layout(shape: Shape, offset: int, dim1: int, dim2: int) -> tuple[int, int, Extent]:
    """The two axes that a diagonal crosses, and its length."""
    rows, columns = axis_of(dim1, len(shape)), axis_of(dim2, len(shape))
    return rows, columns, larger(smaller(shape[rows] + min(offset, 0), shape[columns] - max(offset, 0)), 0)


@operator("diagonal.default", "diagonal_copy")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    offset = within_i32(offset)
    rows, columns, length = diagonal_layout(x.shape, offset, dim1, dim2)
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]

    def element(i: Index) -> pu.Expr:
        at = {rows: i[-1] - min(offset, 0), columns: i[-1] + max(offset, 0), **dict(zip(others, i))}
        return x[[at[axis] for axis in range(x.ndim)]]

    return define([*[x.shape[axis] for axis in others], length], element)


@operator("as_strided", "as_strided_copy")
def as_strided(x: Tensor, size: Sequence[Extent], stride: Sequence[Extent], storage_offset: Extent = None) -> Tensor:
    """`x` stands for the whole storage, in C order."""
    start = 0 if storage_offset is None else storage_offset
    if any(same(extent, 0) for extent in size):
        return splat(size, 0, x.dtype)
    last = start + sum((extent - 1) * step for extent, step in zip(size, stride))
    if is_fixed(last, x.numel) and last >= x.numel:
        raise pu.UnsupportedError("the view reaches beyond its tensor")
    return define(size, lambda i: x[unflat_index(start + sum(p * step for p, step in zip(i, stride)), x.shape)])
