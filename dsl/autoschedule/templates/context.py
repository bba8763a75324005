"""What every template works with: the graph, the layouts, and the Schedule that is being written."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from pumice.runtime.format.program import CHUNK_BYTES

from ...frontend.schedule import Schedule
from ...lower.analysis.algorithm import Axis, Function
from ...tiling.integers import floor_power
from ..analysis.estimates import fixed_extent
from ..analysis.graph import FuncGraph
from ..analysis.loop_nests import FusedNest
from ..layouts import StorageLayouts
from .loops import StageLoops

T = TypeVar("T")
_MAX_LANES = 8
_RESERVED_BINDINGS = 1  # For reporting a failed check.


class SchedulingContext:
    def __init__(self, graph: FuncGraph, layouts: StorageLayouts, heavy_kernels: int) -> None:
        self.graph, self.layouts, self.schedule = graph, layouts, Schedule()
        self.sizes, self.target, self.machine, self.model = graph.sizes, graph.target, graph.machine, graph.target.model
        # How many distinct kernels have enough arithmetic that unrolling them slows the build.
        self.heavy_kernels = heavy_kernels
        # A cache of one thread's loads, by its kernel's tuning key and then by its tile.
        self.load_counts: dict[str, dict[tuple[int, ...], int]] = {}

    def loops(self, nest: FusedNest) -> StageLoops:
        return StageLoops.of(self.schedule, nest, self.sizes)

    def choose(self, nest: FusedNest, decision: str, best: T, others: Iterable[T]) -> T:
        return self.graph.choices.choose(self.tuning_key(nest), decision, best, others)

    def is_tuned(self, nest: FusedNest, *decisions: str) -> bool:
        """Whether a tuning record or the tuner overrides one of these decisions about it, or by default any."""
        key, overrides = self.tuning_key(nest), self.graph.choices.overrides
        if decisions:
            return any((key, each) in overrides for each in decisions)
        return any(subject == key for subject, _ in overrides)

    def can_bind(self, funcs: Iterable[Function]) -> bool:
        """Whether one kernel can bind all of these. If it can't, lowering must copy some of them into one buffer."""
        return sum(len(func.dtypes) for func in funcs) + _RESERVED_BINDINGS <= self.target.max_storage_buffers

    def tuning_key(self, nest: FusedNest) -> str:
        """Kernels with the same structure and the same likely extents are tuned together."""
        return "x".join([nest.structure, *[str(self.sizes.extent(axis)) for axis in nest.axes]])

    def streamed_axis(self, nest: FusedNest) -> Axis | None:
        """The axis along which the largest read is contiguous."""
        read = nest.accesses.largest_read
        return None if read is None else self.layouts.contiguous_axis(read)

    def reduction_order(self, nest: FusedNest) -> list[Axis]:
        """The reduction axes, in the order in which the largest read lies in memory."""
        read = nest.accesses.largest_read
        return nest.reduction_axes if read is None else self.layouts.sort_by_stride(read, nest.reduction_axes)

    def vector_width(self, nest: FusedNest, axis: Axis) -> int:
        """The most neighbours along `axis` that are worth taking as one vector.

        That is 16 bytes of the narrowest type that is contiguous along the axis: 4 lanes of f32, or 8 of f16.
        """
        accesses = nest.accesses
        # A small read that stays still for several steps, as the scales of quantised weights do, needs no vectors.
        streams = [read for read in accesses.reads if read is accesses.largest_read or read.reuse((axis,)) == 1]
        steps = [read.bytes_per_step(axis) for read in streams if self.layouts.contiguous_axis(read) is axis]
        if not axis.reduction and self.layouts.is_contiguous(accesses.write, axis):
            steps += [dtype.itemsize for dtype in nest.output.dtypes]
        if not steps:
            return 1
        lanes = min(floor_power(CHUNK_BYTES / min(steps)), _MAX_LANES)
        if not axis.reduction:  # If the output's lanes need several stores, each is spread over more memory sectors.
            lanes = min(lanes, max(CHUNK_BYTES // max(dtype.itemsize for dtype in nest.output.dtypes), 4))
        is_stencil = not nest.reduction_axes and len(nest.reads) > max(2 * len(nest.producers), 2)
        if is_stencil:  # It gains more from extra rows than from longer vectors.
            lanes = min(lanes, 4)
        # If vectors don't divide a known row length, most rows start at a misaligned address.
        row_length = fixed_extent(axis) if self.sizes.count(nest.axes) != self.sizes.extent(axis) else None
        rows = [each.func for each in (*streams, accesses.write) if self.layouts.contiguous_axis(each) is axis]
        if any(map(self.layouts.row_padding, rows)) and all(self.layouts.has_whole_vectors(f, lanes) for f in rows):
            row_length = None
        while lanes > self.sizes.extent(axis) or (row_length and row_length % lanes):
            lanes //= 2
        return lanes
