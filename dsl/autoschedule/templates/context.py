"""What every form of kernel is scheduled with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from pumice.runtime.format.program import CHUNK_BYTES

from ...frontend.schedule import Schedule
from ...ir.node import Node
from ...lower.analysis.fields import Axis
from ..analysis.estimates import fixed_extent
from ..analysis.graph import Graph
from ..analysis.loop_nests import Work
from ..layouts import Layouts
from .loops import Loops

T = TypeVar("T")


@dataclass
class Context:
    graph: Graph
    layouts: Layouts
    schedule: Schedule
    heavy_kernels: int  # distinct ones with enough arithmetic that unrolling them slows the build

    def __post_init__(self) -> None:
        self.sizes, self.machine, self.target = self.graph.sizes, self.graph.machine, self.graph.target
        self.loads: dict[str, dict[tuple[int, ...], int]] = {}  # of a thread, by its kernel's structure and its tile

    def loops(self, work: Work) -> Loops:
        return Loops.of(self.schedule, work, self.sizes)

    def choose(self, work: Work, name: str, best: T, others: Iterable[T]) -> T:
        return self.graph.choices.choose(self.structure(work), name, best, others)

    def structure(self, work: Work) -> str:
        """What kernels that may share their tuning have in common."""
        return "x".join([work.structure, *[str(self.sizes.extent(axis)) for axis in work.axes]])

    def forget(self, work: Work, prefix: str) -> None:
        """Withdraws choices that were made for a form that the kernel doesn't take."""
        options = self.graph.choices.options
        for name in ("lanes", "rows", "workgroup"):
            options.pop((self.structure(work), f"{prefix} {name}"), None)

    def main_read(self, work: Work, reads: list[Node] | None = None) -> Node | None:
        """The read that brings in the most bytes."""

        def traffic(call: Node) -> int:
            visited = self.sizes.count(axis for axis in work.axes if axis.var in call.free)
            return min(visited, self.sizes.points(call.value[0])) * call.dtype.itemsize

        return max(work.inner_reads if reads is None else reads, key=traffic, default=None)

    def widest_vector(self, work: Work, axis: Axis) -> int:
        """The neighbours along `axis` that fill a vector of the narrowest type that is contiguous along it."""
        dtypes = [call.dtype for call in work.reads if self.layouts.along(call, work) is axis]
        if not axis.reduction and self.layouts.is_contiguous(work.target, work.indices, work, axis):
            dtypes += work.target.dtypes
        if not dtypes:
            return 1
        lanes, extent = min(CHUNK_BYTES // min(dtype.itemsize for dtype in dtypes), 8), fixed_extent(axis)
        if not axis.reduction:  # a wider vector would spread each store over more sectors
            lanes = min(lanes, max(CHUNK_BYTES // max(dtype.itemsize for dtype in work.target.dtypes), 4))
        if len(work.reads) > 2 and not work.steps:  # a stencil gains more from rows than from longer vectors
            lanes = min(lanes, 4) if len({call.value[0] for call in work.reads}) < len(work.reads) / 2 else lanes
        # Rows of a known length that vectors don't divide would mostly be misaligned.
        is_only_row = self.sizes.count(work.axes) == self.sizes.extent(axis)
        while lanes > self.sizes.extent(axis) or (extent and extent % lanes and not is_only_row):
            lanes //= 2
        return lanes
