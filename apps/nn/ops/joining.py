"""Concatenation, padding, and other operators that choose between tensors by position.

Each is a `select` on the indices. The language allows the side that isn't chosen to be out of bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import and_

import pumice as pu

from ..promotion import convert, promote_types, require_representable
from ..registry import operator
from ..sizes import Extent, axis_of, is_fixed, replaced, same
from ..tensor import Index, Scalar, Tensor, define, splat
from .slicing import diagonal_layout, from_start, slice_bounds, within_i32
from .views import unsqueeze


@operator("cat.default", "concat.default", "concatenate.default")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(promote_types, [tensor.dtype for tensor in tensors])
    # PyTorch lets a tensor of shape (0,) stand beside those of any rank.
    shaped = [tensor for tensor in tensors if tensor.ndim != 1 or not tensor.is_empty] or [tensors[0]]
    axis = axis_of(dim, shaped[0].ndim)
    parts = [tensor for tensor in shaped if not tensor.is_empty]
    shape = replaced(shaped[0].shape, axis, sum(tensor.shape[axis] for tensor in shaped))
    if not parts:
        return splat(shape, 0, dtype)
    starts = list(accumulate((part.shape[axis] for part in parts), initial=0))

    def among(i: Index, first: int, stop: int) -> pu.Expr:
        """The element at `i`, found by a binary search among the parts from `first` up to `stop`."""
        if stop - first == 1:
            return convert(parts[first][replaced(i, axis, i[axis] - starts[first] if first else i[axis])], dtype)
        middle = (first + stop) // 2
        return pu.select(i[axis] < starts[middle], among(i, first, middle), among(i, middle, stop))

    return define(shape, lambda i: among(i, 0, len(parts)))


@operator("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def padded(x: Tensor, margins: Sequence[tuple[Extent, Extent]], value: Scalar = 0) -> Tensor:
    """`x` with (before, after) added to each of its last axes. A negative margin crops."""
    if all(same(before, 0) and same(after, 0) for before, after in margins):
        return x
    margins = [(0, 0)] * (x.ndim - len(margins)) + list(margins)
    shape = [n if same(a, 0) and same(b, 0) else n + a + b for n, (a, b) in zip(x.shape, margins)]

    def element(index: Index) -> pu.Expr:
        inner = [i if same(before, 0) else i - before for i, (before, _) in zip(index, margins)]
        tests = [i >= 0 for i, (before, _) in zip(inner, margins) if not is_fixed(before) or before > 0]
        tests += [i < n for i, n, (_, after) in zip(inner, x.shape, margins) if not is_fixed(after) or after > 0]
        if x.is_empty:
            return convert(value, x.dtype)
        return pu.select(reduce(and_, tests), x[inner], convert(value, x.dtype)) if tests else x[inner]

    return define(shape, element, "padded")


@operator("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[Extent], value: Scalar = 0) -> Tensor:
    if not all(is_fixed(margin) and margin <= 0 for margin in pad):
        require_representable(value, x.dtype)
    return padded(x, list(zip(pad[::2], pad[1::2]))[::-1], value)


@operator("pad")
def pad(x: Tensor, pad: Sequence[Extent], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else value)
    margins = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    if mode not in ("reflect", "replicate", "circular"):
        raise pu.UnsupportedError(f"there is no padding mode '{mode}'")
    if mode == "circular" and not all(is_fixed(margin) and margin >= 0 for margin in pad):
        raise pu.UnsupportedError("circular padding needs fixed margins that are not negative")

    def inside(i: pu.Expr, n: Extent, before: Extent, after: Extent) -> pu.Expr:
        if same(before, 0) and same(after, 0):
            return i
        i -= before
        if mode == "reflect":
            i = pu.minimum(pu.maximum(i, -i), 2 * (n - 1) - i)
        return i % n if mode == "circular" else pu.clamp(i, 0, n - 1)

    shape = [n + before + after for n, (before, after) in zip(x.shape, margins)]
    return define(shape, lambda index: x[[inside(i, n, *margin) for i, n, margin in zip(index, x.shape, margins)]])


@operator("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, padding: Sequence[Extent]) -> Tensor:
    return pad(x, padding, "reflect")


@operator("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, padding: Sequence[Extent]) -> Tensor:
    return pad(x, padding, "replicate")


@operator("slice_scatter")
def slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Extent = None, end: Extent = None, step: Extent = 1
) -> Tensor:
    axis = axis_of(dim, x.ndim)
    if same(within_i32(step), pu.i32.max):  # Such a slice has one element at most, so the step is never taken.
        step = 1
    first, _ = slice_bounds(x.shape[axis], start, end, step)

    def element(i: Index) -> pu.Expr:
        offset = i[axis] - first
        position = offset if same(step, 1) else offset // step
        inside = (position >= 0) & (position < src.shape[axis])
        hit = inside if same(step, 1) else inside & (offset % step == 0)
        return pu.select(hit, convert(src[replaced(i, axis, position)], x.dtype), x[i])

    return x if src.is_empty else define(x.shape, element)


@operator("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Extent) -> Tensor:
    axis = axis_of(dim, x.ndim)
    position = from_start(index, x.shape[axis])
    return define(x.shape, lambda i: pu.select(i[axis] == position, convert(src[replaced(i, axis)], x.dtype), x[i]))


@operator("diagonal_scatter")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    offset = within_i32(offset)
    rows, columns, length = diagonal_layout(x.shape, offset, dim1, dim2)

    def element(i: Index) -> pu.Expr:
        others = [position for axis, position in enumerate(i) if axis not in (rows, columns)]
        along = pu.clamp(i[rows] + min(offset, 0), 0, length - 1)
        return pu.select(i[columns] - i[rows] == offset, convert(src[(*others, along)], x.dtype), x[i])

    return x if src.is_empty else define(x.shape, element)


@operator("tril")
def tril(x: Tensor, diagonal: Extent = 0) -> Tensor:
    return define(x.shape, lambda i: pu.select(i[-1] - i[-2] <= within_i32(diagonal), x[i], convert(0, x.dtype)))


@operator("triu")
def triu(x: Tensor, diagonal: Extent = 0) -> Tensor:
    return define(x.shape, lambda i: pu.select(i[-1] - i[-2] >= within_i32(diagonal), x[i], convert(0, x.dtype)))
