"""Scatters, which write at positions that another tensor gives.

The writes happen in order. So if two go to one place, the later one wins, as it does in PyTorch on a CPU.
"""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

import pumice as pu

from ..promotion import Operand, compute_type, convert, map_elements, require_representable, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, axis_of, broadcast_shapes, flat_index, is_fixed, product, replaced, same
from ..tensor import Index, Tensor, checked_indices, define, index_vars, new_func, reduction_vars, require, splat
from .elementwise import choose, scaled
from .indexing import advanced_layout, count_nonzero, nonzero_static
from .reductions import as_number
from .running import cumsum
from .slicing import as_strided, unbind
from .sorting import searchsorted
from .views import reshape, with_an_axis

# For each reduction, the function that combines a value with the one already there, and its identity among floats.
_REDUCTIONS: dict[str, tuple[Callable[[Any, Any], Any], float]] = {
    "sum": (python.add, 0), "add": (python.add, 0), "mean": (python.add, 0), "prod": (python.mul, 1),
    "multiply": (python.mul, 1), "amax": (pu.maximum, -math.inf), "amin": (pu.minimum, math.inf),
}  # fmt: skip


def scattered(
    x: Tensor,
    at: Index,
    value: pu.Expr,
    how: str | None = None,
    include_self: bool = True,
    condition: pu.Expr | None = None,
) -> Tensor:
    """`x` with `value` written to the element `at`, or combined with it by the reduction `how`.

    `at` and `value` are expressions of RVars, whose steps run in order, and of `index_vars`, which run in parallel.
    Without `include_self`, the original value of an element counts only if nothing is scattered to it.
    """

    def updated(start: Callable[[Index], Any], role: str, *steps: Callable[[pu.Expr], Any]) -> pu.Func:
        func, i = new_func(x.shape, role), index_vars(x.ndim)
        func[i] = start(i)
        for step in steps:
            func[at] = step(func[at]) if condition is None else pu.when(condition, step(func[at]))
        return func

    if how is None:
        return Tensor(updated(lambda i: x[i], "", lambda _: convert(value, x.dtype)))
    if how not in _REDUCTIONS:
        raise pu.UnsupportedError(f"there is no reduction '{how}'")
    combine, identity = _REDUCTIONS[how]
    term = as_number(convert(value, x.dtype))
    if not term.dtype.is_float and math.isinf(identity):
        identity = term.dtype.max if identity > 0 else term.dtype.min
    nothing = convert(identity, term.dtype)
    total = updated(lambda i: as_number(x[i]) if include_self else nothing, "total", lambda old: combine(old, term))
    if include_self and how != "mean":
        return to_dtype(Tensor(total), x.dtype)
    count = updated(lambda _: int(include_self), "count", lambda old: old + 1)

    def element(i: Index) -> pu.Expr:
        result = total[i]
        if how == "mean":
            result = result / count[i] if x.dtype.is_float else result // convert(count[i], result.dtype)
        return pu.select(count[i] > 0, convert(result, x.dtype), x[i])

    return define(x.shape, element)


@operator("scatter.src", "scatter.reduce")
def scatter(
    x: Tensor, dim: int, index: Tensor, src: Operand, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if index.is_empty:
        return x
    target, positions, axis = with_an_axis(x), with_an_axis(index), axis_of(dim, x.ndim)
    safe = checked_indices(positions, target.shape[axis])
    # An axis that the indices cover is a Var, so that its elements are written in parallel.
    whole = [a != axis and same(*extents) for a, extents in enumerate(zip(target.shape, positions.shape))]
    steps = zip(whole, index_vars(target.ndim), reduction_vars(positions.shape))
    i = tuple(var if is_whole else rvar for is_whole, var, rvar in steps)
    if not isinstance(src, Tensor):
        require_representable(src, x.dtype)
    value = with_an_axis(src)[i] if isinstance(src, Tensor) else convert(src, x.dtype)
    return reshape(scattered(target, replaced(i, axis, safe(positions[i])), value, reduce, include_self), x.shape)


operator("scatter.value", "scatter.value_reduce")(
    lambda x, dim, index, value, reduce=None: scatter(x, dim, index, value, reduce)
)
operator("scatter_add.default")(lambda x, dim, index, src: scatter(x, dim, index, src, "sum"))
operator("scatter_reduce.two")(scatter)


def _slices_into(
    x: Tensor, dim: int, index: Tensor, value: Callable[[Index], pu.Expr], how: str | None, include_self: bool = True,
    wrap: bool = False,
) -> Tensor:  # fmt: skip
    if index.is_empty or x.is_empty:
        return x
    target, positions, axis = with_an_axis(x), with_an_axis(index), axis_of(dim, x.ndim)
    safe, (r,) = checked_indices(positions, target.shape[axis], wrap), reduction_vars(positions.shape)
    i = index_vars(target.ndim)
    written = scattered(target, replaced(i, axis, safe(positions[r])), value(replaced(i, axis, r)), how, include_self)
    return reshape(written, x.shape)


@operator("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    return _slices_into(x, dim, index, with_an_axis(source).__getitem__, reduce, include_self)


operator("index_copy.default")(lambda x, dim, index, source: index_reduce(x, dim, index, source, None))


@operator("index_add.default")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    require_representable(alpha, x.dtype)
    return _slices_into(x, dim, index, lambda i: scaled(as_number(with_an_axis(source)[i]), alpha), "sum")


@operator("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    require_representable(value, x.dtype)
    filling = convert(value[()] if isinstance(value, Tensor) else value, x.dtype)
    return _slices_into(x, dim, index, lambda _: filling, None, wrap=True)


@operator("index_put.default", "_unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype in (pu.bool_, pu.u8) for each in given.values()):
        if len(given) == 1:
            return _put_under_mask(x, given, values, accumulate)
        return index_put(x, _masks_as_positions(indices), values, accumulate)
    picked, others, first = advanced_layout(x, given)
    if x.is_empty or any(each.is_empty for each in given.values()):
        return x
    over, at = reduction_vars(picked), list[Any](index_vars(x.ndim))
    source, shape = [at[axis] for axis in others], [x.shape[axis] for axis in others]
    source[first:first], shape[first:first] = over, picked
    for axis, each in given.items():
        at[axis] = checked_indices(each, x.shape[axis], wrap=True)(each.broadcast_at(over, picked))
    value = reshape(values, values.shape[max(values.ndim - len(shape), 0) :]).broadcast_at(tuple(source), shape)
    return scattered(x, tuple(at), value, "sum" if accumulate else None)


def _masks_as_positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Beside an index with several positions, a mask must select as many elements, or else just one."""
    masks = [each for each in indices if each is not None and each.dtype in (pu.bool_, pu.u8)]
    length = broadcast_shapes([1], *[each.shape for each in indices if each is not None and each not in masks])[-1]
    if same(length, 1) or any(mask.is_empty or not mask.ndim for mask in masks):
        raise pu.UnsupportedError("a mask must be the only index, or stand beside one with several positions")

    def columns(mask: Tensor) -> list[Tensor | None]:
        count, rows = count_nonzero(mask)[()], nonzero_static(mask, length, fill_value=0)
        require((), lambda _: (count == length) | (count == 1), "A mask selects another number than the other indices")
        stretched = define(
            rows.shape, lambda i: pu.select(count == 1, rows[pu.minimum(i[0], 0), i[1]], rows[i]), "positions"
        )
        return [*unbind(stretched, 1)]

    return [
        spelled for each in indices for spelled in (columns(each) if each is not None and each in masks else [each])
    ]


def _put_under_mask(x: Tensor, given: dict[int, Tensor], values: Tensor, accumulate: bool) -> Tensor:
    ((first, mask),) = given.items()
    after = x.ndim - first - mask.ndim
    if x.is_empty:
        return x
    if all(same(extent, 1) for extent in values.shape[: max(values.ndim - after, 0)]):
        values = reshape(values, values.shape[max(values.ndim - after, 0) :])
    else:
        values = _spread_over_mask(x, first, mask, values)
    values = to_dtype(values, x.dtype)
    new = map_elements(lambda old, value: as_number(old) + as_number(value), x, values) if accumulate else values
    return choose(reshape(mask, (*mask.shape, *[1] * after)), new, x, x.dtype)


def _spread_over_mask(x: Tensor, first: int, mask: Tensor, values: Tensor) -> Tensor:
    """In the shape of `x`, what `x[mask] = values` writes. `values` has one axis in place of the mask's."""
    last, rank = first + mask.ndim, x.ndim - mask.ndim + 1
    values = reshape(values, ((1,) * rank + values.shape)[-rank:])
    length, flat = values.shape[first], reshape(mask, [mask.numel])
    taken = cumsum(define(flat.shape, lambda i: convert(flat[i], pu.bool_), "chosen"), 0, pu.i32)
    if not same(length, 1):
        count = pu.constant_exterior(taken.func(), 0)[flat.numel - 1]
        require(
            (),
            lambda _: (count == length) | (length == 1),
            "The mask selects another number of elements than it is given",
        )
    if values.is_empty:
        return x

    def element(i: Index) -> pu.Expr:
        place = pu.clamp(taken[flat_index(i[first:last], mask.shape)] - 1, 0, length - 1)
        value = values.broadcast_at((*i[:first], place, *i[last:]), (*x.shape[:first], length, *x.shape[last:]))
        return value if is_fixed(length) else pu.select(length > 0, value, convert(0, values.dtype))

    return define(x.shape, element, "spread")


@operator("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat, positions, values = (reshape(each, [each.numel]) for each in (x, index, source))
    return reshape(index_put(flat, [positions], values, accumulate), x.shape)


@operator("max_unpool2d", "max_unpool3d")
def max_unpool(
    x: Tensor, indices: Tensor, output_size: Sequence[Extent], stride: Sequence[int] = (), padding: Sequence[int] = ()
) -> Tensor:
    """`output_size` already reflects the stride and the padding."""
    planes = x.shape[: -len(output_size)]
    values, places = (reshape(each, (*planes, product(x.shape[len(planes) :]))) for each in (x, indices))
    zeros = splat((*planes, product(output_size)), 0, x.dtype)
    return reshape(scatter(zeros, -1, places, values), (*planes, *output_size))


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    chosen = define(shape, lambda i: convert(mask.broadcast_at(i, shape), pu.bool_), "chosen")
    taken, values = cumsum(reshape(chosen, [chosen.numel]), 0, pu.i32), reshape(source, [source.numel])
    require(taken.shape, lambda i: taken[i] <= source.numel, "The mask selects more elements than the source has")

    def element(i: Index) -> pu.Expr:
        old = x.broadcast_at(i, shape)
        if source.is_empty or chosen.is_empty:
            return old
        # The position is tested and not clamped, since a source of dynamic size may be empty.
        position = taken[flat_index(i, shape)] - 1
        return pu.select(chosen[i] & (position >= 0) & (position < source.numel), values[position], old)

    return define(shape, element)


@operator("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[Extent], stride: Sequence[Extent], storage_offset: Extent = None
) -> Tensor:
    """`x` stands for the whole storage, in C order."""
    places = as_strided(define([x.numel], lambda i: i[0], "places"), size, stride, storage_offset)
    if places.is_empty:
        return x
    over = reduction_vars(size)
    return reshape(scattered(reshape(x, [x.numel]), (pu.clamp(places[over], 0, x.numel - 1),), src[over]), x.shape)


@operator("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor | None]:
    """It gives only the first result. The others matter only for gradients, as do `scale_grad_by_freq` and `sparse`."""
    bags = offsets.shape[0] - include_last_offset
    zeros = define((bags, weight.shape[1]), lambda _: convert(0, weight.dtype), "zeros")
    if indices.is_empty or zeros.is_empty:
        return [zeros, None, None, None]
    begun = searchsorted(offsets, define(indices.shape, lambda i: i[0], "places"), out_int32=True, right=True)
    (r,), column = reduction_vars(indices.shape), index_vars(2)[1]
    row = checked_indices(indices, weight.shape[0])(indices[r])
    value = widen(weight[row, column]) * (1 if per_sample_weights is None else widen(per_sample_weights[r]))
    counts = (begun[r] > 0) & (begun[r] <= bags) & (row != (-1 if padding_idx is None else padding_idx))
    at, how = (pu.clamp(begun[r] - 1, 0, bags - 1), column), ("sum", "mean", "amax")[mode]
    total = scattered(to_dtype(zeros, compute_type(weight.dtype)), at, value, how, how == "sum", counts)
    return [to_dtype(total, weight.dtype), None, None, None]
