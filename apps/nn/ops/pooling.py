"""Maximum and average pooling in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_, mul
from typing import Any

import pumice as pu

from ..promotion import convert, to_dtype, widen
from ..registry import operator
from ..sizes import Extent, Shape, ceil_div, flat_index, is_fixed, larger, most, same, smaller
from ..tensor import Index, Tensor, define
from .elementwise import truncated_quotient
from .joining import padded
from .reductions import mean
from .windows import PerAxis, Window, axis_names, per_axis


def _lowest(dtype: pu.DType) -> float:
    return -math.inf if dtype.is_float else dtype.min


def _averaged(total: pu.Expr, count: Any, dtype: pu.DType) -> pu.Expr:
    divisor = convert(count, total.dtype)
    return convert(total / divisor if dtype.is_float else truncated_quotient(total, divisor), dtype)


@dataclass
class _Pool:
    """A window over the last axes of `x`."""

    x: Tensor
    window: Window
    padding: list[int]
    ceil_mode: bool

    @staticmethod
    def of(x: Tensor, rank: int, size: PerAxis, stride: PerAxis, pad: PerAxis, dilation: PerAxis, ceil: bool) -> _Pool:
        sizes, strides = per_axis(size, rank, "kernel_size"), per_axis(stride or size, rank, "stride")
        window = Window(sizes, strides, per_axis(dilation, rank, "dilation"))
        return _Pool(x, window, per_axis(pad, rank, "padding"), ceil)

    @property
    def leading_axes(self) -> int:
        return self.x.ndim - len(self.padding)

    @property
    def extents(self) -> Shape:
        return self.x.shape[self.leading_axes :]

    @property
    def shape(self) -> Shape:
        counts = self.window.positions([n + 2 * pad if pad else n for n, pad in zip(self.extents, self.padding)])
        if self.ceil_mode:
            # A last, partial window counts only if it starts before the right padding.
            axes = zip(self.extents, self.padding, self.window.stride, self.window.reach)
            counts = tuple(smaller(ceil_div(n + 2 * p - r, s) + 1, ceil_div(n + p, s)) for n, p, s, r in axes)
        return (*self.x.shape[: self.leading_axes], *counts)

    def reduced(self, reducer: Any, outside: float, role: str) -> Tensor:
        """Applies `reducer` to each window. Padding has the value `outside`."""
        axes = zip(self.shape[self.leading_axes :], self.extents, self.padding, self.window.stride, self.window.reach)
        margins = [(p, larger((m - 1) * s + r - p - n, 0) if self.ceil_mode else p) for m, n, p, s, r in axes]
        source, taps, leading_axes = padded(self.x, margins, outside), self.window.taps(), self.leading_axes
        return define(
            self.shape,
            lambda i: reducer(widen(source[(*i[:leading_axes], *self.window.at(i[leading_axes:], taps))]), taps),
            role,
        )

    def maximum(self) -> Tensor:
        return to_dtype(self.reduced(pu.max_over, _lowest(self.x.dtype), "largest"), self.x.dtype)

    def positions(self) -> Tensor:
        """The position of each maximum, as a flat index over the pooled axes of `x`."""
        found = self.reduced(
            lambda *both: flat_index(_as_tuple(pu.argmax(*both)), self.window.size), _lowest(self.x.dtype), "tap"
        )

        def element(i: Index) -> pu.Expr:
            sizes = self.window.size
            taps = [found[i] // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
            at = [position - pad for position, pad in zip(self.window.at(i[self.leading_axes :], taps), self.padding)]
            # A padding tap wins only if the whole window has the lowest value. PyTorch then gives the first real one.
            inside = [
                pu.select(position < 0, position % step, position) for position, step in zip(at, self.window.dilation)
            ]
            return pu.cast(pu.i64, flat_index(inside, self.extents))

        return define(self.shape, element)

    def average(self, count_include_pad: bool, divisor: int | None) -> Tensor:
        total = self.reduced(pu.sum, 0, "total")

        def length(position: pu.Expr, n: Extent, pad: int, stride: int, size: int) -> Any:
            if not self.ceil_mode and (count_include_pad or not pad):
                return size
            start = position * stride - pad
            if count_include_pad:
                return pu.minimum(start + size, n + pad) - start
            return pu.minimum(start + size, n) - pu.maximum(start, 0)

        def element(i: Index) -> pu.Expr:
            lengths = map(
                length, i[self.leading_axes :], self.extents, self.padding, self.window.stride, self.window.size
            )
            return _averaged(total[i], divisor or reduce(mul, lengths), self.x.dtype)

        return define(self.shape, element)


def _as_tuple(found: Any) -> Index:
    return found if isinstance(found, tuple) else (found,)


def _boundary(i: pu.Expr, extent: Extent, count: Extent, rounding: Extent) -> Any:
    """(i * extent + rounding) // count for `i` up to `count`. On a long axis, that product would overflow."""
    if (most(extent) + 1) * most(count) <= pu.i32.max or most(count) <= 1 or not is_fixed(count):
        return (i * extent + rounding) // count
    return i * (extent // count) + (i * (extent % count) + rounding) // count


@dataclass
class _AdaptivePool:
    """Windows that divide the last axes of `x` among `counts` outputs.

    They may overlap and differ in length, so the reduction runs over the longest, and masks the taps beyond each end.
    """

    x: Tensor
    counts: Sequence[Extent]

    def __post_init__(self) -> None:
        self.leading_axes = self.x.ndim - len(self.counts)
        self.extents = self.x.shape[self.leading_axes :]
        self.shape = (*self.x.shape[: self.leading_axes], *self.counts)

    def bounds(self, index: Index) -> list[tuple[Any, Any]]:
        axes = zip(index[self.leading_axes :], self.extents, self.counts)
        return [(_boundary(i, n, count, 0), _boundary(i + 1, n, count, count - 1)) for i, n, count in axes]

    def reduced(self, reducer: Any, outside: float, role: str) -> Tensor:
        axes = list(zip(self.extents, self.counts))
        even = [same(count, 1) or (is_fixed(n, count) and n % max(count, 1) == 0) for n, count in axes]
        longest = [ceil_div(n, larger(count, 1)) + (0 if is_even else 1) for (n, count), is_even in zip(axes, even)]
        taps = [pu.RVar(f"k{name}", extent) for name, extent in zip(axis_names(len(axes)), longest)]

        def element(i: Index) -> Any:
            bounds = self.bounds(i)
            at = [start + tap for (start, _), tap in zip(bounds, taps)]
            tests = [position < stop for position, (_, stop), is_even in zip(at, bounds, even) if not is_even]
            safe = [p if is_even else pu.clamp(p, 0, n - 1) for p, n, is_even in zip(at, self.extents, even)]
            value = widen(self.x[(*i[: self.leading_axes], *safe)])
            term = pu.select(reduce(and_, tests), value, convert(outside, value.dtype)) if tests else value
            return reducer(term, taps, [start for start, _ in bounds])

        return define(self.shape, element, role)

    def average(self) -> Tensor:
        if all(same(count, 1) for count in self.counts):
            return mean(self.x, range(self.leading_axes, self.x.ndim), keepdim=True)
        total = self.reduced(lambda term, taps, _: pu.sum(term, taps), 0, "total")
        return define(
            self.shape, lambda i: _averaged(total[i], reduce(mul, [b - a for a, b in self.bounds(i)]), self.x.dtype)
        )

    def maximum(self) -> tuple[Tensor, Tensor]:
        def position(term: pu.Expr, taps: list[pu.RVar], starts: list[Any]) -> pu.Expr:
            at = [start + tap for start, tap in zip(starts, _as_tuple(pu.argmax(term, taps)))]
            return pu.cast(pu.i64, flat_index(at, self.extents))

        lowest = _lowest(self.x.dtype)
        largest = self.reduced(lambda term, taps, _: pu.max_over(term, taps), lowest, "largest")
        return to_dtype(largest, self.x.dtype), self.reduced(position, lowest, "position")


def _register(rank: int) -> None:
    @operator(f"max_pool{rank}d")
    def max_pool(
        x: Tensor, kernel_size: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Tensor:  # fmt: skip
        return _Pool.of(x, rank, kernel_size, stride, padding, dilation, ceil_mode).maximum()

    @operator(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Tensor, kernel_size: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        pool = _Pool.of(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return pool.maximum(), pool.positions()

    @operator(f"avg_pool{rank}d")
    def avg_pool(
        x: Tensor, kernel_size: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> Tensor:  # fmt: skip
        return _Pool.of(x, rank, kernel_size, stride, padding, 1, ceil_mode).average(
            count_include_pad, divisor_override
        )

    @operator(f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Tensor, output_size: Sequence[Extent]) -> Tensor:
        return _AdaptivePool(x, list(output_size) * (rank // len(output_size))).average()

    if rank > 1:
        operator(f"_adaptive_avg_pool{rank}d")(adaptive_avg_pool)

    @operator(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, output_size: Sequence[Extent]) -> tuple[Tensor, Tensor]:
        return _AdaptivePool(x, list(output_size) * (rank // len(output_size))).maximum()


for _rank in (1, 2, 3):
    _register(_rank)
