"""Layout assignment: chooses which dimension of each stored Func and constant is contiguous in memory.

Each reader votes for the dimension that its threads walk along, and the one with the most votes goes last. Consumers
vote before their producers, so a preference travels backwards through the pipeline. For example, a matrix product wants
its operands contiguous along K. That makes a convolution's input channels-last:

    hidden[n, c, y, x]    gets    hidden.reorder_storage(n, y, x, c)

The kernel that writes `hidden` then walks along c too, and votes for c in whatever it reads. Arguments keep the
caller's layout.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..frontend.sources import Input
from ..ir.expressions import Call, calls_in
from ..ir.node import Node
from ..lower.analysis.algorithm import Axis, Function
from .analysis.contractions import Contraction
from .analysis.graph import FuncGraph, is_accumulation, is_external
from .analysis.loop_nests import FusedNest

_MIN_ROW = 8  # A shorter dimension is too short for vectors, so it is never moved to the end.
_LONG_REDUCTION = 64
# The weight of a vote reflects how much its kernel would lose with another layout.
_WEAK_VOTE = 1
_PLAIN_VOTE = 4
_MATVEC_VOTE = 8
_MATMUL_VOTE = 32
_GATHER_VOTE = 64


class StorageLayouts:
    def __init__(self, graph: FuncGraph, nests: Sequence[FusedNest]) -> None:
        self._sizes = graph.sizes
        self._votes: dict[Function, Counter[int]] = {}
        self._orders = {func: list(order) for func, order in graph.fixed_orders.items()}
        for nest in reversed(nests):
            if nest.fused_into is None:
                self._cast_votes(nest)

    def order(self, func: Function) -> list[int]:
        """Its dimensions from the outermost to the contiguous one. Asking for the order closes the vote."""
        if func not in self._orders:
            shape = self._sizes.shape(func)
            order = sorted(range(len(shape)), key=lambda d: shape[d] > 1)  # Dimensions of one element go first.
            is_argument = is_external(func) or isinstance(func.source, Input)
            has_other_updates = len(func.stages) > 1 and not is_accumulation(func)
            if self._votes.get(func) and not (is_argument or has_other_updates or func.fold):
                ((winner, _),) = self._votes[func].most_common(1)
                order.remove(winner)
                order.append(winner)
            self._orders[func] = order
        return self._orders[func]

    def reordered(self) -> dict[Function, list[int]]:
        """The orders that differ from the written ones."""
        return {func: self.order(func) for func in self._votes if self.is_reordered(func)}

    def is_reordered(self, func: Function) -> bool:
        shape = self._sizes.shape(func)
        order = [d for d in self.order(func) if shape[d] > 1]
        return order != sorted(order)

    def is_contiguous(self, func: Function, indices: Sequence[Node], nest: FusedNest, axis: Axis) -> bool:
        """Whether one step along `axis` moves `func[indices]` to the next element in memory."""
        return bool(indices) and self._sizes.strides(indices, nest.axes, axis) == {self.order(func)[-1]: 1}

    def contiguous_axis(self, call: Call[Function], nest: FusedNest) -> Axis | None:
        """The axis along which a read is contiguous. If there are several, it is the longest."""
        producer = call.callee
        in_last_index = call.args[self.order(producer)[-1]].free if call.args else ()
        axes = [axis for axis in nest.axes if axis.var in in_last_index and self._sizes.extent(axis) > 1]
        axes = [axis for axis in axes if self.is_contiguous(producer, call.args, nest, axis)]
        return max(axes, key=self._sizes.extent, default=None)

    def sort_by_stride(
        self, func: Function, indices: Sequence[Node], nest: FusedNest, axes: Sequence[Axis]
    ) -> list[Axis]:
        """These axes, from the one with the largest stride through `func[indices]` to the one with the smallest."""
        order = self.order(func)

        def key(axis: Axis) -> tuple[int, int]:
            strides = self._sizes.strides(indices, nest.axes, axis) if self._sizes.extent(axis) > 1 else {}
            return min([(order.index(d), -abs(stride)) for d, stride in strides.items()], default=(-1, 0))

        return sorted(axes, key=key)

    def output_axes(self, nest: FusedNest) -> list[Axis]:
        """The pure axes of a nest, in the order in which its output lies in memory."""
        return self.sort_by_stride(nest.output, nest.indices, nest, nest.pure_axes)

    def _cast_votes(self, nest: FusedNest) -> None:
        self._vote_as_gather(nest)
        innermost = self.output_axes(nest)[-1:]
        for call in nest.epilogue_reads:
            self._vote(call, nest, innermost, _PLAIN_VOTE)
        if nest.contraction is not None:
            self._vote_as_matmul(nest, nest.contraction)
            return
        longest = max(nest.reduction_axes, key=self._sizes.extent, default=None)
        weight = _WEAK_VOTE if self._sizes.count(nest.reduction_axes) >= _LONG_REDUCTION else _PLAIN_VOTE
        for call in nest.loop_reads:
            written = self._written_contiguous_axis(call, nest)
            if longest is not None and self._is_matvec_matrix(call, longest):
                self._vote(call, nest, [longest], _MATVEC_VOTE)
            elif written is None or not written.reduction or self._sizes.extent(written) < _LONG_REDUCTION:
                # Otherwise this is a long reduction along rows. That runs well in either layout, so it abstains.
                self._vote(call, nest, innermost, weight)

    def _vote_as_matmul(self, nest: FusedNest, product: Contraction) -> None:
        """Votes for K, except where an operand is a plain matrix with aligned rows, which stages well as it is."""
        extent = self._sizes.extent
        k = max(reversed(product.depth), key=extent)
        has_one_k = self._sizes.count(product.depth) == extent(k)
        for factor, own_axes in zip(product.factors, (product.rows, product.columns)):
            for call in calls_in((factor,)):
                written, wanted = self._written_contiguous_axis(call, nest), k
                is_matrix = has_one_k and [axis for axis in own_axes if extent(axis) > 1] == [written]
                if is_matrix and written is not None and extent(written) % _MIN_ROW == 0:
                    wanted = written
                self._vote(call, nest, [wanted], _MATMUL_VOTE)

    def _vote_as_gather(self, nest: FusedNest) -> None:
        """A nest that gathers whole rows several times, as a bilinear lookup does, should store along those rows."""
        gathers = [call for call in nest.loop_reads if any(index.is_opaque for index in call.args)]
        if len(gathers) < 2:
            return
        indices = gathers[0].args
        choosing = frozenset().union(*[index.free for index in indices if index.is_opaque])
        along_rows = [axis for axis in nest.pure_axes if axis.var in indices[-1].free and axis.var not in choosing]
        for d, index in enumerate(nest.indices):
            if any(index is axis.var and self._sizes.extent(axis) >= _MIN_ROW for axis in along_rows):
                self._votes.setdefault(nest.output, Counter())[d] += _GATHER_VOTE

    def _is_matvec_matrix(self, call: Call[Function], k: Axis) -> bool:
        """Whether this reads a given array all along a long reduction, as a matrix-vector product reads its weights."""
        is_given = not call.callee.stages
        return is_given and self._sizes.extent(k) >= _LONG_REDUCTION and k.var in call.args

    def _written_contiguous_axis(self, call: Call[Function], nest: FusedNest) -> Axis | None:
        """The axis along which a read would be contiguous if its producer kept the order that it was written in."""
        shape = self._sizes.shape(call.callee)
        last = max([d for d, extent in enumerate(shape) if extent > 1], default=None)
        axes = [axis for axis in nest.axes if last is not None and axis.var in call.args[last].free]
        axes = [axis for axis in axes if self._sizes.strides(call.args, nest.axes, axis) == {last: 1}]
        return max(axes, key=self._sizes.extent, default=None)

    def _vote(self, call: Call[Function], nest: FusedNest, axes: Sequence[Axis], weight: int) -> None:
        """Votes for the dimension of the producer that each of these axes walks along, in steps of one or two."""
        producer = call.callee
        if isinstance(producer.source, Input) or len(call.args) < 2:
            return
        for axis in axes:
            strides = self._sizes.strides(call.args, nest.axes, axis)
            if len(strides) == 1:
                ((d, stride),) = strides.items()
                if abs(stride) <= 2 and (self._sizes.shape(producer)[d] >= _MIN_ROW or d == len(call.args) - 1):
                    self._votes.setdefault(producer, Counter())[d] += weight
