"""Sorting, and the operators that are built on it.

The sort is a merge sort of positions, with one Func for each level. It merges by the merge path method: each element
of a merged run finds, by binary search, how many of those before it come from the left run. So all are independent.
Long rows use the radix sort of `pumice.apps.algorithms` instead, whose work doesn't grow with the logarithm of a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pumice as pu
from pumice.apps import algorithms

from ..promotion import Operand, convert, result_type, to_dtype
from ..registry import operator
from ..sizes import Extent, Shape, axis_of, ceil_div, is_fixed, larger, most, product, replaced, same, smaller
from ..tensor import Index, Tensor, checked_indices, define, index_vars, new_func, splat
from .joining import padded
from .reductions import argmax, as_number, sum_
from .views import reshape, squeeze, with_an_axis

# The radix sort pads each row to 4,096 elements, which only long rows, or few of them, are worth.
_LONG_ROW = 1 << 12
_FEW_ROWS = 1 << 8
_KEPT_SHARE = 16  # If less than one element in so many is wanted, the merge sort drops the rest early, and wins.


def is_less(a: pu.Expr, b: pu.Expr) -> pu.Expr:
    """PyTorch's order, in which NaN comes last."""
    a, b = as_number(a), as_number(b)
    return (a < b) | (pu.isnan(b) & ~pu.isnan(a)) if a.dtype.is_float else a < b


def count_leading(
    shape: tuple[Extent, ...], limit: int, holds: Callable[[Index, pu.Expr], pu.Expr], role: str
) -> pu.Func:
    """A binary search at each index, for the number of positions 0, 1, ... at which a condition `holds`.

    The condition must be true up to some position and false from there on, and the count may not exceed `limit`.
    Each step decides one bit of the count, from the highest down.
    """
    count, i = new_func(shape, role), index_vars(len(shape))
    bit = pu.RVar("bit", limit.bit_length())
    count[i] = 0
    more = count[i] + (1 << (limit.bit_length() - 1 - bit))
    count[i] = pu.select(holds(i, more - 1), more, count[i])
    return count


def _merged(runs: Tensor, length: Extent, precedes: Callable[..., pu.Expr], end: Extent) -> Tensor:
    """Merges each pair of sorted runs into one run, of which it keeps the first `length` places.

    The last two axes of `runs` are the run and the place in it. The elements are positions in the tensor that is being
    sorted. Places beyond the end of a run hold `end`, which sorts after every position.
    """
    *outer, count, before = runs.shape

    def entry(i: Index, half: int, place: pu.Expr) -> pu.Expr:
        run = 2 * i[-2] + half
        found = runs[(*i[:-2], pu.minimum(run, count - 1), pu.clamp(place, 0, before - 1))]
        return pu.select((run < count) & (place < before), found, end)

    def comes_from_the_left(i: Index, place: pu.Expr) -> Any:
        return (place < i[-1]) & ~precedes(i[:-2], entry(i, 1, i[-1] - 1 - place), entry(i, 0, place))

    merged = count_leading((*outer, ceil_div(count, 2), length), most(length) - 1, comes_from_the_left, "merged")
    i = index_vars(runs.ndim)
    left, right = entry(i, 0, merged[i]), entry(i, 1, i[-1] - merged[i])
    merged[i] = pu.select(precedes(i[:-2], right, left), right, left)
    return Tensor(merged)


def merge_order(rows: Shape, extent: Extent, kept: Extent, comes_first: Callable[..., pu.Expr]) -> Tensor:
    """For each row, its first `kept` positions in the order of `comes_first(row, a, b)`. Ties keep their order."""

    def precedes(row: Index, a: pu.Expr, b: pu.Expr) -> Any:
        return (a < extent) & ((b >= extent) | comes_first(row, a, b))

    runs = define((*rows, extent, 1), lambda i: i[-2], "unsorted")
    for level in range((most(extent) - 1).bit_length()):
        runs = _merged(runs, smaller(min(2 << level, pu.i32.max), kept), precedes, extent)
    return define((*rows, kept), lambda i: runs[(*i[:-1], 0, i[-1])], "first")


def _first_in_order(x: Tensor, dim: int, kept: Extent, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The first `kept` values along an axis, and their positions. Equal values keep their order."""
    if not x.ndim:
        return x, splat((), 0, pu.i64)
    axis = axis_of(dim, x.ndim)
    extent, shape = x.shape[axis], replaced(x.shape, axis, kept)
    if x.is_empty or same(kept, 0):
        return splat(shape, 0, x.dtype), splat(shape, 0, pu.i64)

    def value(outer: Index, position: pu.Expr) -> pu.Expr:
        return x[(*outer[:axis], pu.clamp(position, 0, extent - 1), *outer[axis:])]

    def comes_first(outer: Index, a: pu.Expr, b: pu.Expr) -> Any:
        low, high = (b, a) if descending else (a, b)
        return is_less(value(outer, low), value(outer, high))

    rows = replaced(x.shape, axis)
    is_long = most(extent) >= _LONG_ROW and (is_fixed(extent) or most(product(rows)) <= _FEW_ROWS)
    if is_long and most(kept) * _KEPT_SHARE >= most(extent):
        keys = define((*rows, extent), lambda i: x[(*i[:axis], i[-1], *i[axis:-1])], "keys")
        places = define(keys.shape, lambda i: i[-1], "places")
        moved = Tensor(algorithms.sort(keys.source, places.source, descending=descending)[1])
    else:
        moved = merge_order(rows, extent, kept, comes_first)
    order = define(shape, lambda i: moved[(*replaced(i, axis), i[axis])], "order")
    return define(shape, lambda i: value(replaced(i, axis), order[i])), to_dtype(order, pu.i64)


@operator("sort.default", "sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """The sort is stable, whether or not `stable` asks for that."""
    return _first_in_order(x, dim, with_an_axis(x).shape[dim], descending)


@operator("topk.default")
def topk(x: Tensor, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The results are sorted, whether or not `sorted` asks for that."""
    return _first_in_order(x, dim, k, largest)


def _picked(ordered: tuple[Tensor, Tensor], axis: int, place: Callable[[Index], Any], keepdim: bool) -> list[Tensor]:
    """One value and its position from each sorted row. `place` gets an index that is 0 along the axis."""

    def pick(each: Tensor) -> Tensor:
        last = each.shape[axis] - 1
        row = define(replaced(each.shape, axis, 1), lambda i: each[replaced(i, axis, pu.clamp(place(i), 0, last))])
        return row if keepdim else squeeze(row, axis)

    return [*map(pick, ordered)]


@operator("kthvalue.default")
def kthvalue(x: Tensor, k: Extent, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    ordered = _first_in_order(with_an_axis(x), dim, k)
    return _picked(ordered, axis_of(dim, x.ndim), lambda _: k - 1, keepdim and x.ndim > 0)


def _median(x: Tensor, dim: int, keepdim: bool, skips_nan: bool) -> list[Tensor]:
    rows, axis = with_an_axis(x), axis_of(dim, x.ndim)
    numbers = sum_(define(rows.shape, lambda i: ~pu.isnan(as_number(rows[i])), "numbers"), axis, True, pu.i32)

    def place(i: Index) -> pu.Expr:
        middle = (numbers[i] - 1) // 2
        return middle if skips_nan else pu.select(numbers[i] < rows.shape[axis], numbers[i], middle)

    return _picked(sort(rows, axis), axis, place, keepdim and x.ndim > 0)


def _register_median(name: str, skips_nan: bool) -> None:
    def of_all(x: Tensor) -> Tensor:
        if x.is_empty:
            return define((), lambda _: convert(math.nan, x.dtype))
        if is_fixed(x.numel):
            return _median(reshape(x, [x.numel]), 0, False, skips_nan)[0]
        # A dynamic tensor may turn out to be empty. It is then padded with the one NaN that is its median.
        numbers = padded(reshape(x, [x.numel]), [(0, larger(1 - x.numel, 0))], math.nan)
        return _median(numbers, 0, False, skips_nan)[0]

    operator(f"{name}.default")(of_all)
    operator(f"{name}.dim")(lambda x, dim, keepdim=False: _median(x, dim, keepdim, skips_nan))


_register_median("median", False)
_register_median("nanmedian", True)


@operator("mode.default")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The most frequent value, and its last position. Of equally frequent values, it gives the smallest."""
    axis = axis_of(dim, x.ndim)
    values, _ = ordered = sort(with_an_axis(x), axis)

    def is_smaller(i: Index, place: pu.Expr) -> Any:
        return (place < i[axis]) & is_less(values[replaced(i, axis, pu.clamp(place, 0, i[axis]))], values[i])

    starts = count_leading(values.shape, most(values.shape[axis]), is_smaller, "starts")
    longest = argmax(define(values.shape, lambda i: i[axis] - starts[i], "repeats"), axis, keepdim=True)
    return _picked(ordered, axis, lambda i: pu.cast(pu.i32, longest[i]), keepdim and x.ndim > 0)


def _nearest_element(x: Tensor, row: Index, place: pu.Expr) -> pu.Expr:
    """The element of a row that is nearest to `place`, or 0 if a dynamic row turns out to have none."""
    length = x.shape[-1]
    element = x[(*row, pu.clamp(place, 0, length - 1))]
    return element if is_fixed(length) else pu.select(length > 0, element, convert(0, x.dtype))


@operator("searchsorted")
def searchsorted(
    sorted_sequence: Tensor,
    self: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype, extent = result_type(sorted_sequence, self), sorted_sequence.shape[-1]
    wanted = to_dtype(self, dtype) if isinstance(self, Tensor) else define((), lambda _: convert(self, dtype))
    order = None if sorter is None else checked_indices(sorter, extent)

    def is_passed(i: Index, place: pu.Expr) -> Any:
        row = i[: sorted_sequence.ndim - 1]
        position = place if sorter is None or order is None else order(_nearest_element(sorter, row, place))
        bound, value = as_number(convert(_nearest_element(sorted_sequence, row, position), dtype)), as_number(wanted[i])
        return (place < extent) & ~(bound > value if right or side == "right" else bound >= value)

    if sorted_sequence.is_empty:
        return splat(wanted.shape, 0, pu.i32 if out_int32 else pu.i64)
    places = Tensor(count_leading(wanted.shape, most(extent), is_passed, "places"))
    return to_dtype(places, pu.i32 if out_int32 else pu.i64)


@operator("isin.Tensor_Tensor")
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """It sorts `test_elements` and searches them. `assume_unique` is only a hint, and is ignored."""
    if test_elements.is_empty:
        return splat(elements.shape, invert, pu.bool_)
    dtype, count = result_type(elements, test_elements), test_elements.numel
    ordered, _ = sort(to_dtype(reshape(test_elements, [count]), dtype))

    def is_below(i: Index, place: pu.Expr) -> Any:
        return (place < count) & is_less(_nearest_element(ordered, (), place), convert(elements[i], dtype))

    below = count_leading(elements.shape, most(count), is_below, "below")

    def is_found(i: Index) -> pu.Expr:
        found: pu.Expr = _nearest_element(ordered, (), below[i]) == convert(elements[i], dtype)
        return found if is_fixed(count) else found & (count > 0)

    return define(elements.shape, lambda i: is_found(i) ^ invert)


@operator("bucketize")
def bucketize(x: Operand, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, x, out_int32, right)
