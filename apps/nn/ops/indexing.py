"""Gathers, which read at positions that another tensor gives.

Each position is clamped so that the read is safe. A separate check fails the call if one was out of range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pumice as pu

from ..promotion import convert
from ..registry import operator
from ..sizes import Shape, axis_of, broadcast_shapes, replaced
from ..tensor import Index, Tensor, checked_indices, define, require, splat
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
        raise pu.UnsupportedError("a mask gives a shape that depends on the data")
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


@operator("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    if index.is_empty:
        return splat(index.shape, 0, x.dtype)
    flat, safe = reshape(x, [x.numel]), checked_indices(index, x.numel, wrap=True)
    return define(index.shape, lambda i: flat[safe(index[i])])


@operator("_assert_async")
def assert_async(x: Tensor, assert_msg: str = "An assertion in the model failed") -> None:
    require(x.shape, lambda i: convert(x[i], pu.bool_), assert_msg.rstrip("."))
