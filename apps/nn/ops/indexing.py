"""Gathers, which read at positions that another tensor gives.

Each position is clamped so that the read is safe. A separate check fails the call if one was out of range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pumice as pu
from pumice.apps.algorithms import compact

from ..promotion import convert, to_dtype
from ..registry import operator
from ..sizes import Extent, Shape, axis_of, broadcast_shapes, larger, replaced
from ..tensor import Index, Tensor, checked_indices, define, require, splat
from .reductions import sum_
from .views import reshape, with_an_axis


@operator("embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """The last three arguments change only gradients."""
    safe = checked_indices(indices, weight.shape[0])
    return define((*indices.shape, weight.shape[1]), lambda i: weight[safe(indices[i[:-1]]), i[-1]])


@operator("index_select.default")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    source, positions, axis = with_an_axis(x), with_an_axis(index), axis_of(dim, x.ndim)
    safe = checked_indices(positions, source.shape[axis])
    shape = replaced(source.shape, axis, positions.shape[0])
    result = define(shape, lambda i: source[replaced(i, axis, safe(positions[i[axis]]))])
    return result if x.ndim else reshape(result, ())


@operator("gather.default")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if index.is_empty:
        return splat(index.shape, 0, x.dtype)
    source, positions, axis = with_an_axis(x), with_an_axis(index), axis_of(dim, x.ndim)
    safe = checked_indices(positions, source.shape[axis])
    return reshape(define(positions.shape, lambda i: source[replaced(i, axis, safe(positions[i]))]), index.shape)


def advanced_layout(x: Tensor, given: Mapping[int, Tensor]) -> tuple[Shape, list[int], int]:
    """How NumPy's advanced indexing arranges the axes of its result, given an index tensor for some axes of `x`.

    It returns the shape that the indices broadcast to, the axes of `x` that have no index, and the position among
    those at which the broadcast shape is inserted. That is where the indexed axes were if they are adjacent, as in
    `x[:, i, j]`, and otherwise the front, as in `x[i, :, j]`.
    """
    others = [axis for axis in range(x.ndim) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    return broadcast_shapes(*[each.shape for each in given.values()]), others, first


@operator("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype in (pu.bool_, pu.u8) for each in given.values()):
        raise pu.UnsupportedError("there may be only one mask, of a tensor that isn't empty")
    picked, others, first = advanced_layout(x, given)
    shape = [x.shape[axis] for axis in others]
    shape[first:first] = picked
    if any(each.is_empty for each in given.values()):
        return splat(shape, 0, x.dtype)
    safe = {axis: checked_indices(each, x.shape[axis], wrap=True) for axis, each in given.items()}

    def element(i: Index) -> pu.Expr:
        inner, rest = i[first : first + len(picked)], (*i[:first], *i[first + len(picked) :])
        at = dict(zip(others, rest)) | {axis: safe[axis](given[axis].broadcast_at(inner, picked)) for axis in given}
        return x[[at[axis] for axis in range(x.ndim)]]

    return define(shape, element)


@operator("count_nonzero.default")
def count_nonzero(x: Tensor, dim: int | None = None) -> Tensor:
    is_set = define(x.shape, lambda i: convert(x[i], pu.bool_), "set")
    return to_dtype(sum_(is_set, dim, dtype=pu.i32), pu.i64)


@operator("nonzero.default")
def nonzero(x: Tensor) -> Tensor:
    """The importer leaves only those whose shape is known."""
    if not x.is_empty:
        raise pu.UnsupportedError("its shape depends on the data")
    return splat((0, x.ndim), 0, pu.i64)


@operator("nonzero_static.default")
def nonzero_static(x: Tensor, size: Extent, fill_value: int = -1) -> Tensor:
    """The indices of the first `size` elements that aren't zero. The importer turns `nonzero` into this."""
    if x.is_empty or not x.ndim:
        return splat((size, x.ndim), fill_value, pu.i64)
    flat = reshape(x, [x.numel])
    places, is_set = (
        define(flat.shape, lambda i: i[0], "places"),
        define(flat.shape, lambda i: convert(flat[i], pu.bool_), "set"),
    )
    found, count = compact(places.source, is_set.source)

    def element(i: Index) -> pu.Expr:
        place, coordinate = pu.constant_exterior(found, 0)[i[0]], pu.cast(pu.i32, 0)
        for axis in reversed(range(x.ndim)):
            extent = larger(x.shape[axis], 1)
            place, coordinate = place // extent, pu.select(i[1] == axis, place % extent, coordinate)
        return pu.select(i[0] < count[()], pu.cast(pu.i64, coordinate), fill_value)

    return define((size, x.ndim), element)


@operator("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    if index.is_empty:
        return splat(index.shape, 0, x.dtype)
    flat, safe = reshape(x, [x.numel]), checked_indices(index, x.numel, wrap=True)
    return define(index.shape, lambda i: flat[safe(index[i])])


@operator("_assert_async")
def assert_async(x: Tensor, assert_msg: str = "An assertion in the model failed") -> None:
    require(x.shape, lambda i: convert(x[i], pu.bool_), assert_msg.rstrip("."))
