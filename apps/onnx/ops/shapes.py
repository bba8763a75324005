"""Operators that read a shape, or only rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

import pumice as pu
from pumice.toolkit import MAX_EXTENT

from ...nn.importer.graph import TensorValue
from ...nn.ops.joining import padded
from ...nn.ops.slicing import take_run
from ...nn.promotion import convert
from ...nn.registry import operator
from ...nn.sizes import Extent, is_fixed, same
from ...nn.sizes import larger as larger_extent
from ...nn.tensor import Tensor, define
from ..builder import GraphBuilder, shape_of
from ..sizes import Number, ceil_div, floor_div, larger, smaller
from ..table import Flag, reads
from .axes import checked_axes, checked_axis, require_length, require_rank

operator("onnx::take_run")(take_run)
_FAR = 1 << 20
PadMode = Literal["constant", "reflect", "edge", "wrap"]


@reads("Shape")
def shape(graph: GraphBuilder, x: TensorValue, *, start: int = 0, end: int | None = None) -> TensorValue:
    return graph.of_sizes(shape_of(x)[start:end])


@reads("Size")
def size(graph: GraphBuilder, x: TensorValue) -> TensorValue:
    return graph.of_sizes(math.prod(shape_of(x)))


@reads("Reshape", since=5)
def reshape(graph: GraphBuilder, x: TensorValue, shape: TensorValue, *, allowzero: Flag = 0) -> TensorValue:
    facts, old, given = graph.facts, shape_of(x), graph.sizes(shape)
    new = [each if facts.is_at_most(1, each) else facts.fixed(each) for each in given]
    if not allowzero:
        new = [old[axis] if each == 0 and axis < len(old) else each for axis, each in enumerate(new)]
    known, count = math.prod(each for each in new if each != -1), math.prod(old)
    if new.count(-1) == 1 and facts.is_at_most(1, known):
        new[new.index(-1)] = floor_div(count, known)
    if any(facts.hint(each) < 0 for each in new) or not facts.is_equal(math.prod(new), count):
        raise pu.ArgumentError(f"the shape {[*map(facts.hint, old)]} can't become {[*map(facts.hint, given)]}")
    return graph.reshape(x, new)


@reads("Flatten")
def flatten(graph: GraphBuilder, x: TensorValue, *, axis: int = 1) -> TensorValue:
    shape = shape_of(x)
    cut = axis if axis == len(shape) else checked_axis(axis, len(shape))
    return graph.reshape(x, [math.prod(shape[:cut]), math.prod(shape[cut:])])


@reads("Squeeze")
def squeeze_axes(graph: GraphBuilder, x: TensorValue, *, axes: Sequence[int] | None = None) -> TensorValue:
    shape = shape_of(x)
    if not axes:
        axes = [axis for axis, extent in enumerate(shape) if graph.facts.is_equal(extent, 1)]
    dropped = checked_axes(axes, len(shape))
    for axis in dropped:
        if not graph.facts.is_equal(shape[axis], 1):
            raise pu.ArgumentError(f"axis {axis} has the size {graph.facts.hint(shape[axis])}, and can't be squeezed")
    return graph.reshape(graph.with_fixed_axes(x, dropped), [n for axis, n in enumerate(shape) if axis not in dropped])


@reads("Squeeze", since=13)
def squeeze(graph: GraphBuilder, x: TensorValue, axes: TensorValue | None = None) -> TensorValue:
    return squeeze_axes(graph, x, axes=graph.integers(axes) if axes else None)


@reads("Unsqueeze")
def unsqueeze_axes(graph: GraphBuilder, x: TensorValue, *, axes: Sequence[int]) -> TensorValue:
    rank, remaining = len(x.shape) + len(axes), iter(shape_of(x))
    added = checked_axes(axes, rank)
    return graph.reshape(x, [1 if axis in added else next(remaining) for axis in range(rank)])


@reads("Unsqueeze", since=13)
def unsqueeze(graph: GraphBuilder, x: TensorValue, axes: TensorValue) -> TensorValue:
    return unsqueeze_axes(graph, x, axes=graph.integers(axes))


@reads("Transpose")
def transpose(graph: GraphBuilder, x: TensorValue, *, perm: Sequence[int] | None = None) -> TensorValue:
    axes = range(len(x.shape))[::-1] if perm is None else checked_axes(perm, len(x.shape))
    require_length(axes, len(x.shape), "perm")
    return graph.permute(x, axes)


def sizes_of_shape(graph: GraphBuilder, shape: TensorValue) -> list[Number]:
    sizes = graph.sizes(shape)
    if not all(graph.facts.is_at_most(0, each) and graph.facts.hint(each) <= MAX_EXTENT for each in sizes):
        raise pu.ArgumentError(f"{[*map(graph.facts.hint, sizes)]} is no valid shape")
    return sizes


@reads("Expand")
def expand(graph: GraphBuilder, x: TensorValue, shape: TensorValue) -> Any:
    whole = graph.broadcast_shape(shape_of(x), sizes_of_shape(graph, shape))
    x = graph.aligned_to(x, whole)
    return x if whole == shape_of(x) else graph.apply("expand", x, whole)


@reads("Tile", since=6)
def tile(graph: GraphBuilder, x: TensorValue, repeats: TensorValue) -> Any:
    counts = sizes_of_shape(graph, repeats)
    require_length(counts, len(x.shape), "repeats")
    return graph.apply("repeat", x, counts)


@reads("Concat", since=4)
def concat(graph: GraphBuilder, *parts: TensorValue, axis: int) -> Any:
    first = shape_of(parts[0])
    along, respelled = checked_axis(axis, len(first)), []
    for part in parts:
        require_rank(part.shape, [len(first)], "an input")
        shape = [own if a == along else wanted for a, (own, wanted) in enumerate(zip(shape_of(part), first))]
        for own, wanted in zip(shape_of(part), shape):
            graph.facts.require_equal(own, wanted, "the inputs' other sizes")
        respelled.append(graph.respelled(part, shape))
    return parts[0] if len(parts) == 1 else graph.apply("cat", respelled, along)


def run_of(graph: GraphBuilder, x: TensorValue, axis: int, first: Number, length: Number, step: int = 1) -> Any:
    is_whole = first == 0 and step == 1 and length == shape_of(x)[axis]
    return x if is_whole else graph.apply("onnx::take_run", x, axis, first, length, step)


def pieces(graph: GraphBuilder, x: TensorValue, axis: int, lengths: Sequence[Number]) -> tuple[TensorValue, ...]:
    if not all(graph.facts.is_at_most(0, each) for each in lengths):
        raise pu.ArgumentError(f"it can't make pieces of the sizes {[*map(graph.facts.hint, lengths)]}")
    graph.facts.require_equal(sum(lengths), shape_of(x)[axis], "the size of the axis and the sum of its pieces")
    return tuple(run_of(graph, x, axis, *each) for each in zip(accumulate(lengths, initial=0), lengths))


@reads("Split", since=2)
def split_by_attribute(graph: GraphBuilder, x: TensorValue, *, axis: int = 0, split: Sequence[Number] = ()) -> Any:
    axis, count = checked_axis(axis, len(x.shape)), len(graph.wanted_outputs)
    return pieces(graph, x, axis, split or [floor_div(shape_of(x)[axis], count)] * count)


@reads("Split", since=13)
def split(
    graph: GraphBuilder, x: TensorValue, lengths: TensorValue | None = None, *, axis: int = 0, num_outputs: int = 0
) -> Any:
    if lengths or num_outputs < 1:
        return split_by_attribute(graph, x, axis=axis, split=graph.sizes(lengths) if lengths else ())
    axis = checked_axis(axis, len(x.shape))
    extent = shape_of(x)[axis]
    length = ceil_div(extent, num_outputs)
    return pieces(graph, x, axis, [length] * (num_outputs - 1) + [extent - length * (num_outputs - 1)])


def _slice_axis(graph: GraphBuilder, x: TensorValue, axis: int, start: Number, end: Number, step: int) -> Any:
    extent = shape_of(x)[axis]

    def position(given: Number, lowest: Number, highest: Number) -> Number:
        if isinstance(given, int) and abs(given) >= MAX_EXTENT:
            return highest if given > 0 else lowest
        # Some exporters write a billion for the end of an axis. A guard on that keeps the shapes simple.
        if isinstance(given, int) and given >= _FAR and graph.facts.is_at_most(highest, given):
            return highest
        if graph.facts.is_at_most(0, given):
            return smaller(given, highest)
        return larger(given + extent, lowest)

    if not step:
        raise pu.ArgumentError("a step is 0")
    if step > 0:
        first = position(start, 0, extent)
        span = position(end, 0, extent) - first
    else:
        first = position(start, 0, extent - 1)
        span = smaller(first, extent - 1) - position(end, -1, extent - 1)
    if abs(step) >= MAX_EXTENT:  # Such a step is never taken.
        span, step = smaller(span, 1), 1
    length = ceil_div(larger(span, 0), abs(step))
    return run_of(graph, x, axis, 0 if length == 0 else first, length, step)


@reads("Slice")
def slice_by_attributes(
    graph: GraphBuilder, x: TensorValue, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Any:
    return slice_(graph, x, graph.of_sizes(starts), graph.of_sizes(ends), graph.of_sizes(axes) if axes else None)


@reads("Slice", since=10)
def slice_(
    graph: GraphBuilder,
    x: TensorValue,
    starts: TensorValue,
    ends: TensorValue,
    axes: TensorValue | None = None,
    steps: TensorValue | None = None,
) -> Any:
    firsts, lasts = graph.sizes(starts), graph.sizes(ends)
    named = checked_axes(graph.integers(axes) if axes else range(len(firsts)), len(x.shape))
    strides = graph.integers(steps) if steps else [1] * len(firsts)
    for what, numbers in ("ends", lasts), ("axes", named), ("steps", strides):
        require_length(numbers, len(firsts), what)
    for each in zip(named, firsts, lasts, strides):
        x = _slice_axis(graph, x, *each)
    return x


def padded_with(x: Tensor, margins: Sequence[Sequence[Extent]], value: Tensor | None = None) -> Tensor:
    return padded(x, [(before, after) for before, after in margins], 0 if value is None else value[()])


def _extended(x: Tensor, margins: Sequence[Sequence[Extent]], mode: str) -> Tensor:
    def inside(i: pu.Expr, n: Extent, before: Extent, after: Extent) -> Any:
        if same(before, 0) and same(after, 0):
            return i
        i -= before
        if mode == "wrap":
            return i % n
        if mode == "reflect":
            period = larger_extent(2 * n - 2, 1)
            is_near = is_fixed(n, before, after) and max(before, after) < n
            i = pu.maximum(i, -i) if is_near else i % period
            i = pu.minimum(i, period - i)
        return pu.clamp(i, 0, n - 1)

    shape = [n + before + after for n, (before, after) in zip(x.shape, margins)]
    return define(shape, lambda index: x[[inside(i, n, *margin) for i, n, margin in zip(index, x.shape, margins)]])


@reads("Pad", since=2)
def pad_by_attributes(
    graph: GraphBuilder, x: TensorValue, *, pads: Sequence[int], mode: PadMode = "constant", value: float = 0.0
) -> Any:
    return pad(graph, x, graph.of_sizes(pads), graph.constant(value), mode=mode)


@reads("Pad", since=11)
def pad(
    graph: GraphBuilder,
    x: TensorValue,
    pads: TensorValue,
    value: TensorValue | None = None,
    axes: TensorValue | None = None,
    *,
    mode: PadMode = "constant",
) -> Any:
    rank, amounts = len(x.shape), graph.sizes(pads)
    named = checked_axes(graph.integers(axes), rank) if axes else range(rank)
    require_length(amounts, 2 * len(named), "pads")
    given = dict(zip(named, zip(amounts, amounts[len(named) :])))
    margins = [given.get(axis, (0, 0)) for axis in range(rank)]
    if all(each == (0, 0) for each in margins):
        return x
    if mode == "constant":
        return graph.apply(padded_with, x, margins, graph.reshape(value, []) if value and value.shape != (0,) else None)
    # A negative margin crops first, and what it removes is not reflected or repeated.
    x = graph.apply(padded_with, x, [[smaller(amount, 0) for amount in each] for each in margins])
    added = [[larger(amount, 0) for amount in each] for each in margins]
    if any(each != [0, 0] and graph.facts.is_equal(extent, 0) for each, extent in zip(added, shape_of(x))):
        raise pu.ArgumentError(f"an empty axis can't be padded in the mode '{mode}'")
    return graph.apply(_extended, x, added, mode)


def _triangle(x: Tensor, k: Tensor, is_upper: bool) -> Tensor:
    def element(i: tuple[Any, ...]) -> pu.Expr:
        distance = convert(i[-1] - i[-2], k.dtype)
        return pu.select(distance >= k[()] if is_upper else distance <= k[()], x[i], convert(0, x.dtype))

    return define(x.shape, element)


@reads("Trilu")
def trilu(graph: GraphBuilder, x: TensorValue, k: TensorValue | None = None, *, upper: Flag = 1) -> Any:
    checked_axis(-2, len(x.shape))
    return graph.apply(_triangle, x, graph.reshape(k, []) if k else graph.of_sizes(0), bool(upper))


def _require_block(x: TensorValue, blocksize: int) -> None:
    require_rank(x.shape, [4], "its input")
    if blocksize < 1:
        raise pu.FormatError(f"its blocksize is {blocksize}")


@reads("DepthToSpace")
def depth_to_space(graph: GraphBuilder, x: TensorValue, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    _require_block(x, blocksize)
    (n, c, h, w), b = shape_of(x), blocksize
    depth = floor_div(c, b * b)
    graph.facts.require_equal(depth * b * b, c, "the channels in whole blocks and all channels")
    split, order = ([b, b, depth], [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ([depth, b, b], [0, 1, 4, 2, 5, 3])
    return graph.reshape(graph.permute(graph.reshape(x, [n, *split, h, w]), order), [n, depth, h * b, w * b])


@reads("SpaceToDepth")
def space_to_depth(graph: GraphBuilder, x: TensorValue, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    _require_block(x, blocksize)
    (n, c, h, w), b = shape_of(x), blocksize
    rows, columns = floor_div(h, b), floor_div(w, b)
    graph.facts.require_equal(rows * columns * b * b, h * w, "the pixels in whole blocks and all pixels")
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = graph.permute(graph.reshape(x, [n, c, rows, b, columns, b]), order)
    return graph.reshape(blocks, [n, c * b * b, rows, columns])
