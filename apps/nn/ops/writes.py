"""The scatters that can change an array in place, at the cost of only the elements that they write.

Each is given as its steps, which are RVars, with the element that a step writes and its value. An index that is out of
range fails the call, and its step is skipped.

    cache[b, h, position[r], e] = when(0 <= position[r] < room, rows[b, h, r, e])
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pumice as pu

from ..promotion import convert
from ..sizes import Extent, axis_of, replaced, same
from ..tensor import Index, Scalar, Tensor, define, index_test, index_vars, new_func
from .creation import full
from .indexing import advanced_layout
from .slicing import from_start, slice_bounds
from .views import reshape, with_an_axis

Runs = Container[pu.Source]  # The index tensors that are known to count up by one.


@dataclass(frozen=True)
class Scatter:
    at: Index
    value: pu.Expr
    condition: pu.Expr | None = None
    adds: bool = False

    def only_if(self, condition: pu.Expr | None) -> Scatter:
        if condition is None:
            return self
        return replace(self, condition=condition if self.condition is None else self.condition & condition)

    def apply(self, func: pu.Func) -> None:
        value = convert(self.value, func.dtype)
        value = func[self.at] + value if self.adds else value
        func[self.at] = value if self.condition is None else pu.when(self.condition, value)


def steps_over(shape: Sequence[Extent]) -> Index:
    return tuple(0 if same(extent, 1) else pu.RVar(f"r{axis}", extent) for axis, extent in enumerate(shape))


def _position(indices: Tensor, at: Index, extent: Extent, wrap: bool, runs: Runs) -> tuple[pu.Expr, pu.Expr]:
    """Where a step writes along an axis, and whether that is in range."""
    test = index_test(indices, extent, wrap)
    if indices.source in runs and not wrap:
        # Written as a start and a step, the positions are visibly distinct, so the steps can run in parallel.
        first, last = (indices[end] for end in (0, indices.shape[0] - 1))
        return pu.clamp(pu.cast(pu.i32, first), 0, extent - indices.shape[0]) + at[0], test(first) & test(last)
    position = pu.cast(pu.i32, indices[at])
    return pu.clamp(from_start(position, extent) if wrap else position, 0, extent - 1), test(indices[at])


def _slice(runs: Runs, x: Tensor, src: Tensor, **place: Any) -> Scatter:
    steps = steps_over(src.shape)
    return into_view(Scatter(steps, src[steps]), x, **place)


def _select(runs: Runs, x: Tensor, src: Tensor, dim: int, index: Extent) -> Scatter:
    return _slice(runs, x, src, dim=dim, index=index)


def _slices(runs: Runs, x: Tensor, dim: int, index: Tensor, source: Tensor, adds: bool = False) -> Scatter:
    axis, steps = axis_of(dim, x.ndim), steps_over(source.shape)
    position, is_inside = _position(with_an_axis(index), (steps[axis],), x.shape[axis], False, runs)
    return Scatter(replaced(steps, axis, position), source[steps], is_inside, adds)


def _added_slices(runs: Runs, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Scatter | None:
    return _slices(runs, x, dim, index, source, adds=True) if same(alpha, 1) else None


def _filled_slices(runs: Runs, x: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> Scatter | None:
    filler = value if isinstance(value, Tensor) else full([], value, x.dtype)
    return _put(runs, x, [*[None] * axis_of(dim, x.ndim), with_an_axis(index)], filler)


def _elements(runs: Runs, x: Tensor, dim: int, index: Tensor, src: Tensor, adds: bool = False) -> Scatter:
    axis, steps = axis_of(dim, x.ndim), steps_over(index.shape)
    position, is_inside = _position(index, steps, x.shape[axis], False, ())
    return Scatter(replaced(steps, axis, position), src[steps], is_inside, adds)


def _put(
    runs: Runs, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Scatter | None:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype in (pu.bool_, pu.u8) for each in given.values()):
        return None
    picked, others, first = advanced_layout(x, given)
    shape = [x.shape[axis] for axis in others]
    shape[first:first] = picked
    steps = steps_over(shape)
    inner, at = steps[first : first + len(picked)], dict(zip(others, (*steps[:first], *steps[first + len(picked) :])))
    is_inside: Any = None
    for axis, each in given.items():
        own = tuple(0 if same(extent, 1) else step for extent, step in zip(each.shape, inner[len(inner) - each.ndim :]))
        at[axis], holds = _position(each, own, x.shape[axis], True, runs)
        is_inside = holds if is_inside is None else is_inside & holds
    value = reshape(values, values.shape[max(values.ndim - len(shape), 0) :]).broadcast_at(steps, shape)
    return Scatter(tuple(at[axis] for axis in range(x.ndim)), value, is_inside, accumulate)


_FORMS: dict[str, Callable[..., Scatter | None]] = {
    "aten::slice_scatter.default": _slice,
    "aten::select_scatter.default": _select,
    "aten::index_copy.default": _slices,
    "aten::index_add.default": _added_slices,
    "aten::index_fill.int_Scalar": _filled_slices,
    "aten::index_fill.int_Tensor": _filled_slices,
    "aten::scatter.src": _elements,
    "aten::scatter_add.default": partial(_elements, adds=True),
    "aten::index_put.default": _put,
}


def as_scatter(kind: str, x: Tensor, arguments: Mapping[str, Any], runs: Runs) -> Scatter | None:
    """What an operator does to `x`, its first argument. None if that has no such form."""
    tensors = [x, *[each for each in arguments.values() if isinstance(each, Tensor)]]
    if kind not in _FORMS or not x.ndim or any(each.is_empty for each in tensors):
        return None
    found = _FORMS[kind](runs, x, **arguments)
    return None if found is None or (found.adds and x.dtype in (pu.bool_, pu.f16, pu.bf16)) else found


def into_view(
    scatter: Scatter,
    x: Tensor,
    dim: int = 0,
    index: Extent = None,
    start: Extent = None,
    end: Extent = None,
    step: Extent = 1,
) -> Scatter:
    """A scatter into a view of `x`, as one into `x`. The view is a `select` if there is an `index`, or else a slice."""
    axis, at = axis_of(dim, x.ndim), scatter.at
    if index is not None:
        return replace(scatter, at=(*at[:axis], from_start(index, x.shape[axis]), *at[axis:]))
    first, length = slice_bounds(x.shape[axis], start, end, step)
    return replace(scatter, at=replaced(at, axis, first if same(length, 1) else first + at[axis] * step))


def overlaid(kind: str, x: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """`x` with slices written along one axis, as a choice between `x` and the slices that copies neither."""
    if kind == "aten::index_copy.default":
        axis, positions, rows = axis_of(arguments["dim"], x.ndim), arguments["index"], arguments["source"]
    elif kind == "aten::index_put.default" and not arguments.get("accumulate"):
        (axis, positions), *others = [pair for pair in enumerate(arguments["indices"]) if pair[1] is not None]
        rows = arguments["values"]
        if others or positions.ndim != 1 or positions.dtype in (pu.bool_, pu.u8) or rows.ndim > x.ndim:
            return None
    else:
        return None
    if not x.ndim or x.is_empty or positions.is_empty:
        return None
    positions, wrap = with_an_axis(positions), kind == "aten::index_put.default"
    (step,), count = steps_over(positions.shape), positions.shape[0]
    position, is_inside = _position(positions, (step,), x.shape[axis], wrap, ())
    shape, (place,) = replaced(x.shape, axis, count), index_vars(1)
    writer = new_func((x.shape[axis],), "writer")  # For each place along the axis, the last slice that goes there.
    if same(count, 1):
        writer[place] = pu.select(is_inside & (place == position), 0, -1)
    else:
        writer[place] = -1
        writer[position] = pu.when(is_inside, step)

    def element(i: Index) -> pu.Expr:
        new = rows.broadcast_at(replaced(i, axis, pu.clamp(writer[i[axis]], 0, count - 1)), shape)
        return pu.select(writer[i[axis]] >= 0, convert(new, x.dtype), x[i])

    return define(x.shape, element)
