"""Non-maximum suppression: in order of score, a box is kept unless it overlaps one that has been kept.

That is a recurrence, so a fold takes the sorted boxes in blocks of 32. Each step settles one block, with a bit for each
of its boxes, and then all later boxes test themselves against those that the block kept. Classes run side by side.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pumice as pu

from ...algorithms import sort
from ...nn.importer.graph import TensorValue
from ...nn.ops.control_flow import stepped
from ...nn.ops.reductions import amax, sum_
from ...nn.ops.running import cumsum
from ...nn.ops.sorting import searchsorted
from ...nn.promotion import convert, map_elements
from ...nn.sizes import Extent, ceil_div, smaller
from ...nn.tensor import Index, Tensor, define, reduction_vars, require
from ..builder import GraphBuilder, shape_of
from ..table import Flag, reads
from .axes import require_rank
from .indexing import set_places

_BLOCK = 32
_FEW = 512  # So many keys sort in one kernel. Sorting any number of them takes dozens.
# A device's quotient is inexact, so the test multiplies. With this margin, a ratio that equals the threshold passes it.
_ROUNDING = 1 + 2.0**-22


def _candidates(scores: Tensor, threshold: Tensor | None) -> Tensor:
    return map_elements(lambda x: ~pu.isnan(x) if threshold is None else x > threshold[()], scores, role="candidates")


def _candidate_counts(scores: Tensor, threshold: Tensor | None) -> Tensor:
    return sum_(_candidates(scores, threshold), 2, dtype=pu.i32)


def _most_candidates(scores: Tensor, threshold: Tensor) -> Tensor:
    return amax(_candidate_counts(scores, threshold))


def _best_first(scores: Tensor, threshold: Tensor | None, counts: Tensor, length: Extent) -> Tensor:
    """The numbers of each class's candidates, which are gathered into `length` places before they are sorted."""
    places = define((*counts.shape, length), lambda i: i[2], "places")
    boxes = searchsorted(cumsum(_candidates(scores, threshold), 2, pu.i32), places, out_int32=True, right=True)

    def key(i: Index) -> pu.Expr:
        return pu.select(i[2] < counts[i[:2]], scores[(*i[:2], pu.clamp(boxes[i], 0, scores.shape[2] - 1))], -np.inf)

    return Tensor(sort(define(places.shape, key, "keys").source, boxes.func(), descending=True)[1], places.shape)


def _corners(boxes: Tensor, order: Tensor, is_centred: bool) -> Tensor:
    """For each class and place in the order, the box's two lowest coordinates and then its two highest."""

    def element(i: Index) -> pu.Expr:
        batch, kind, corner, place = i
        box = pu.clamp(order[batch, kind, place], 0, boxes.shape[1] - 1)
        a, b = boxes[batch, box, corner % 2], boxes[batch, box, corner % 2 + 2]
        low, high = (a - b / 2, a + b / 2) if is_centred else (pu.minimum(a, b), pu.maximum(a, b))
        return pu.select(corner < 2, low, high)

    return define((*order.shape[:2], 4, order.shape[2]), element, "corners")


def _overlap(corners: Tensor, group: Index, first: Any, second: Any, threshold: pu.Expr) -> Any:
    """Whether the intersection of two boxes, over their union, is above the threshold."""
    last = corners.shape[-1] - 1
    a, b = ([corners[(*group, n, pu.clamp(place, 0, last))] for n in range(4)] for place in (first, second))
    height, width = (pu.minimum(a[n + 2], b[n + 2]) - pu.maximum(a[n], b[n]) for n in range(2))
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return (height > 0) & (width > 0) & (height * width > threshold * _ROUNDING * (areas - height * width))


def _survivors(corners: Tensor, counts: Tensor, limit: pu.Expr, threshold: pu.Expr) -> Tensor:
    """Which places no kept box overlaps. Once a class has kept `limit` boxes, its later places may be left untested."""
    groups, length = counts.shape, corners.shape[-1]
    earlier, every = pu.RVar("earlier", _BLOCK), reduction_vars(groups)

    def step(block: pu.Expr, alive: Tensor, total: Tensor) -> list[Tensor]:
        start, one = block * _BLOCK, pu.cast(pu.u32, 1)

        def overlapping(i: Index) -> pu.Expr:
            clashes = (earlier < i[2]) & _overlap(corners, i[:2], start + earlier, start + i[2], threshold)
            return pu.sum(pu.select(clashes, one << pu.cast(pu.u32, earlier), 0), earlier)

        rivals = define((*groups, _BLOCK), overlapping, "rivals")

        def settled(group: Index) -> Any:
            def decide(n: pu.Expr, bits: pu.Expr) -> Any:
                is_alive = (start + n < length) & alive[(*group, pu.clamp(start + n, 0, length - 1))]
                is_kept = is_alive & (rivals[(*group, pu.clamp(n, 0, _BLOCK - 1))] & bits == 0)
                return n + 1, bits | pu.cast(pu.u32, is_kept) << pu.cast(pu.u32, n)

            return pu.while_loop(lambda n, _: n < _BLOCK, decide, (0, pu.cast(pu.u32, 0)), _BLOCK)[1]

        kept = define(groups, settled, "kept")

        def survives(i: Index) -> Any:
            def test(bits: pu.Expr, _: pu.Expr) -> Any:
                highest = _BLOCK - 1 - pu.clz(bits)
                rival = start + pu.cast(pu.i32, highest)
                is_spared = (rival >= i[2]) | ~_overlap(corners, i[:2], rival, i[2], threshold)
                return bits ^ one << pu.cast(pu.u32, highest), is_spared

            untested = pu.select(i[2] > start, kept[i[:2]], 0)
            return pu.while_loop(lambda bits, is_alive: is_alive & (bits != 0), test, (untested, alive[i]), _BLOCK)[1]

        counted = define(groups, lambda i: total[i] + pu.cast(pu.i32, pu.popcount(kept[i])), "total")
        return [define(alive.shape, survives, "alive"), counted]

    def is_done(block: pu.Expr, _: Tensor, total: Tensor) -> Any:
        goes_on = (total[every] < limit) & (block * _BLOCK < counts[every])
        return pu.max_over(pu.cast(pu.i32, goes_on), every) <= 0

    start = [define((*groups, length), lambda i: i[2] < counts[i[:2]], "alive"), define(groups, lambda _: 0, "total")]
    return stepped(ceil_div(length, _BLOCK), start, step, is_done)[0]


def _selected(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    least: Tensor | None,
    length: Extent,
    is_few: bool,
    is_centred: bool,
) -> list[Tensor]:
    """For the first `length` places of each class in order of score: whether the box is selected, and which it is."""
    require((), lambda _: (overlap[()] >= 0) & (overlap[()] <= 1), "iou_threshold must be between 0 and 1")
    counts, most = _candidate_counts(scores, least), pu.saturating_cast(pu.i32, limit[()])
    order = _best_first(scores, least, counts, smaller(length, _FEW) if is_few else length)
    alive = _survivors(_corners(boxes, order, is_centred), counts, most, overlap[()])
    ranks = cumsum(alive, 2, pu.i32)
    return [define(order.shape, lambda i: alive[i] & (ranks[i] <= most), "selected"), order]


def _with_box_numbers(places: Tensor, order: Tensor) -> Tensor:
    def element(i: Index) -> pu.Expr:
        at = [pu.clamp(pu.cast(pu.i32, places[i[0], axis]), 0, extent - 1) for axis, extent in enumerate(order.shape)]
        return pu.select(i[1] == 2, convert(order[at], pu.i64), places[i])

    return places if places.is_empty else define(places.shape, element)


@reads("NonMaxSuppression")
def non_max_suppression(
    graph: GraphBuilder,
    boxes: TensorValue,
    scores: TensorValue,
    limit: TensorValue | None = None,
    overlap: TensorValue | None = None,
    least: TensorValue | None = None,
    *,
    center_point_box: Flag = 0,
) -> Any:
    """The host reads back how many boxes any class has above the score's threshold, since most have few."""
    require_rank(scores.shape, [3], "its scores")
    batch, _, length = shape_of(scores)
    boxes, nothing = graph.shaped_as(boxes, [batch, length, 4], "its boxes"), np.zeros((0, 3), np.int64)
    if limit is None or any(graph.facts.is_at_most(extent, 0) for extent in shape_of(scores)):
        return graph.constant(nothing)
    limit, overlap = graph.reshape(limit, []), graph.reshape(overlap or graph.constant(0, pu.f32), [])
    if least is not None:
        least = graph.reshape(least, [])
        length = graph.size(graph.apply(_most_candidates, scores, least))
    if length == 0:
        return graph.constant(nothing)
    is_few = graph.facts.is_at_most(length, _FEW)
    selected, order = graph.apply(
        _selected, boxes, scores, limit, overlap, least, length, is_few, bool(center_point_box)
    )
    return graph.apply(_with_box_numbers, set_places(graph, selected), order)
