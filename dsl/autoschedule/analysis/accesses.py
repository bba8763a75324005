"""The access summary: how a loop nest moves through each Func that it reads or writes.

It is made after inlining, from indices in their normal form, so it doesn't depend on how a definition was spelled.
Layouts and templates decide from it. For a product with 4-bit weights, N = K = 4096:

    out[n] += x[k] * scales[n, k // 32] * nibble(codes[n, k // 8], k % 8)

    read      stride along k                  stride along n       reuse along n    bytes
    x         dimension 0 by 1                none                 4096             8 KiB
    scales    dimension 1 by 1, every 32      dimension 0 by 1     1                1 MiB
    codes     dimension 1 by 1, every 8       dimension 0 by 1     1                8 MiB, so it is the largest

Strides are by dimension, since the layout is chosen later. `StorageLayouts` says which of them are contiguous.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...ir.expressions import Call, calls_in
from ...ir.node import Node
from ...lower.analysis.algorithm import Axis, Function
from .estimates import SizeEstimates, Stride, point_bytes


@dataclass(frozen=True, eq=False)
class Access:
    """One read or write, `func[indices]`, in a loop nest over `axes`."""

    func: Function
    indices: tuple[Node, ...]
    itemsize: int
    axes: Sequence[Axis]
    sizes: SizeEstimates
    _strides: dict[Axis, Stride] = field(default_factory=dict)

    def uses(self, axis: Axis) -> bool:
        return any(axis.var in index.free for index in self.indices)

    def stride(self, axis: Axis) -> Stride:
        if axis not in self._strides:
            self._strides[axis] = self.sizes.stride(self.indices, self.axes, axis)
        return self._strides[axis]

    def reuse(self, axes: Iterable[Axis]) -> int:
        """How many iterations of these axes touch each element, with the other axes held still."""
        count = 1
        for axis in axes:
            count *= self.stride(axis).period if self.uses(axis) else self.sizes.extent(axis)
        return count

    def bytes_per_step(self, axis: Axis) -> float:
        """The new bytes that a step along `axis` touches, on average."""
        return self.itemsize / self.reuse((axis,))

    @cached_property
    def bytes(self) -> int:
        """Those of the distinct elements that the whole nest touches."""
        visited = max(self.sizes.count(self.axes) // self.reuse(self.axes), 1)
        return min(visited, self.sizes.points(self.func)) * self.itemsize

    @property
    def is_gather(self) -> bool:
        """Whether an index comes from data. Its stride is then that of a hash."""
        return any(index.is_opaque for index in self.indices)


class AccessSummary:
    """The accesses of one loop nest to memory. `loop_reads` are those in its innermost loop."""

    def __init__(
        self, sizes: SizeEstimates, axes: Sequence[Axis], output: Function, indices: tuple[Node, ...],
        loop_reads: Sequence[Call[Function]], epilogue_reads: Sequence[Call[Function]],
    ) -> None:  # fmt: skip
        self._sizes, self._axes = sizes, axes
        self._of_call = {
            call: Access(call.callee, call.args, call.dtype.itemsize, axes, sizes)
            for call in (*loop_reads, *epilogue_reads)
        }
        self.write = Access(output, indices, point_bytes(output), axes, sizes)
        self.loop_reads = [self._of_call[call] for call in loop_reads]
        self.epilogue_reads = [self._of_call[call] for call in epilogue_reads]
        self.reads = self.loop_reads + self.epilogue_reads

    def reads_in(self, expression: Node) -> list[Access]:
        """The reads in one of the nest's expressions, such as a factor of a product."""
        return [self._of_call[call] for call in calls_in((expression,)) if call in self._of_call]

    @cached_property
    def largest_read(self) -> Access | None:
        return largest(self.loop_reads)

    def loads(self, tile: Mapping[Axis, int]) -> int:
        """How many distinct elements the innermost loop reads over a tile of its iterations."""
        points: dict[Function, list[tuple[Node, ...]]] = {}
        for read in self.loop_reads:
            points.setdefault(read.func, []).append(read.indices)
        return sum(self._sizes.footprint(each, self._axes, tile) for each in points.values())


def largest(reads: Iterable[Access]) -> Access | None:
    """The read that brings in the most bytes. A tie goes to the one whose last index follows the innermost axis."""

    def rank(read: Access) -> tuple[int, int]:
        last = read.indices[-1].free if read.indices else ()
        return read.bytes, max((n for n, axis in enumerate(read.axes) if axis.var in last), default=-1)

    return max(reads, key=rank, default=None)
