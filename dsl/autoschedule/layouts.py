"""Layout assignment: chooses which dimension of each stored Func and constant is contiguous in memory.

Each reader votes for the dimension that its threads walk along, and the one with the most votes goes last. Consumers
vote before their producers, so a preference travels backwards through the pipeline. For example, a matrix product wants
its operands contiguous along K. That makes a convolution's input channels-last:

    hidden[n, c, y, x]    gets    hidden.reorder_storage(n, y, x, c)

The kernel that writes `hidden` then walks along c too, and votes for c in whatever it reads. Arguments keep the
caller's layout.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from pumice.runtime.format.program import CHUNK_BYTES

from ..frontend.sources import Input
from ..ir.node import Node, Op, walk
from ..lower.analysis.algorithm import Axis, Function
from ..lower.describe.tile_shapes import before_widening
from .analysis.accesses import Access
from .analysis.contractions import SMALL_GROUP, Contraction
from .analysis.estimates import Stride
from .analysis.graph import FuncGraph, is_accumulation, is_external
from .analysis.loop_nests import FusedNest

_MIN_ROW = 8  # A shorter dimension is too short for vectors, so it is never moved to the end.
_LONG_REDUCTION = 64
# Threads can cooperate on a reduction that is this long, so it runs well whichever of its axes is contiguous.
_MIN_COOPERATIVE_LENGTH = 24
# The weight of a vote reflects how much its kernel would lose with another layout.
_WEAK_VOTE = 1
_PLAIN_VOTE = 4
_MATVEC_VOTE = 8
_MATMUL_VOTE = 32
_GATHER_VOTE = 64


def _likely_stride(declared: Node) -> float:
    """A stride that each call chooses is taken to be larger than any fixed one, as a row's pitch is."""
    return int(declared) if declared.op is Op.CONST else math.inf


class StorageLayouts:
    def __init__(self, graph: FuncGraph, nests: Sequence[FusedNest]) -> None:
        self._graph, self._sizes = graph, graph.sizes
        self._votes: dict[Function, Counter[int]] = {}
        self._orders = {func: list(order) for func, order in graph.fixed_orders.items()}
        self._accesses: dict[Function, list[Access]] = {}
        self._beside_products: set[Function] = set()
        for nest in reversed(nests):
            for access in (nest.accesses.write, *nest.accesses.reads):
                self._accesses.setdefault(access.func, []).append(access)
            if nest.contraction:
                self._beside_products.update((nest.output, *nest.producers))
            if nest.fused_into is None:
                self._cast_votes(nest)

    def order(self, func: Function) -> list[int]:
        """Its dimensions from the outermost to the contiguous one. Asking for the order closes the vote."""
        if func not in self._orders:
            shape = self._sizes.shape(func)
            order = sorted(range(len(shape)), key=lambda d: shape[d] > 1)  # Dimensions of one element go first.
            is_argument = is_external(func) or isinstance(func.source, Input)
            if is_argument and (strides := (func.updated_input or func.source).stride_nodes):
                order.sort(key=lambda d: (shape[d] > 1, -_likely_stride(strides[d])))
            has_other_updates = len(func.stages) > 1 and not is_accumulation(func)
            if self._votes.get(func) and not (is_argument or has_other_updates or func.fold):
                ((winner, _),) = self._votes[func].most_common(1)
                order.remove(winner)
                order.append(winner)
            self._orders[func] = order
        return self._orders[func]

    def is_free_constant(self, func: Function) -> bool:
        """Whether it is a constant whose only reader may choose its layout."""
        is_constant = not func.stages and func in self._votes  # An Input gets no votes.
        return is_constant and func not in self._graph.fixed_orders and len(self._graph.consumers[func]) == 1

    def make_contiguous(self, read: Access, axis: Axis) -> None:
        """Overrules the vote on a free constant, and puts last the dimension that moves along `axis`."""
        self.order(read.func).sort(key=lambda d: d in read.stride(axis).moves)

    def set_order(self, func: Function, order: Sequence[int]) -> None:
        """Overrules the vote on a free constant."""
        self._orders[func] = list(order)

    def reordered(self) -> dict[Function, list[int]]:
        """The orders that differ from the written ones."""
        return {func: self.order(func) for func in self._votes if self.is_reordered(func)}

    def is_reordered(self, func: Function) -> bool:
        shape = self._sizes.shape(func)
        order = [d for d in self.order(func) if shape[d] > 1]
        return order != sorted(order)

    def row_padding(self, func: Function) -> int:
        """The unused elements after each row that make the next start on a whole vector, as in 195 + 5 channels.

        A tile that moves single elements is several times slower. A Func that is reshaped isn't padded, since vectors
        would run into the gaps.
        """
        is_plain = len(func.stages) == 1 or is_accumulation(func)
        if func not in self._beside_products or not is_plain or is_external(func) or func.fold or len(func.region) < 2:
            return 0
        last, lanes = self.order(func)[-1], CHUNK_BYTES // func.dtypes[0].itemsize
        extent, is_small = func.region[last].extent, 2 * self._sizes.bytes(func) <= self._graph.target.max_buffer_bytes
        if extent.op is not Op.CONST or int(extent) < 2 * lanes or not is_small:
            return 0
        indices = [access.indices[last] for access in self._accesses[func]]
        return 0 if any(node.op in (Op.FLOOR_DIV, Op.MOD) for node in walk(indices)) else -int(extent) % lanes

    def has_whole_vectors(self, func: Function, lanes: int) -> bool:
        """Whether each of its rows starts on a vector of so many lanes."""
        shape = self._sizes.shape(func)
        length = shape[self.order(func)[-1]]
        return math.prod(shape) == length or (length + self.row_padding(func)) % lanes == 0

    def is_contiguous(self, access: Access, axis: Axis) -> bool:
        """Whether steps along `axis` go through neighbouring elements in memory, forwards or backwards."""
        return bool(access.indices) and _walks_along(access, axis, self.order(access.func)[-1])

    def contiguous_axis(self, access: Access) -> Axis | None:
        """The axis along which an access is contiguous. If there are several, it is the longest."""
        return self._axis_along(access, self.order(access.func)[-1]) if access.indices else None

    def sort_by_stride(self, access: Access, axes: Sequence[Axis]) -> list[Axis]:
        """These axes, from the one with the largest stride through memory to the one with the smallest."""
        order = self.order(access.func)

        def key(axis: Axis) -> tuple[int, float]:
            moves, period = access.stride(axis) if self._sizes.extent(axis) > 1 else Stride({})
            return min([(order.index(d), -abs(move) / period) for d, move in moves.items()], default=(-1, 0))

        return sorted(axes, key=key)

    def output_axes(self, nest: FusedNest) -> list[Axis]:
        """The pure axes of a nest, in the order in which its output lies in memory."""
        return self.sort_by_stride(nest.accesses.write, nest.pure_axes)

    def _axis_along(self, access: Access, dimension: int) -> Axis | None:
        axes = [axis for axis in access.axes if axis.var in access.indices[dimension].free]
        axes = [axis for axis in axes if self._sizes.extent(axis) > 1 and _walks_along(access, axis, dimension)]
        return max(axes, key=self._sizes.extent, default=None)

    def _cast_votes(self, nest: FusedNest) -> None:
        self._vote_as_gather(nest)
        innermost = self.output_axes(nest)[-1:]
        for read in nest.accesses.epilogue_reads:
            self._vote(read, innermost, _PLAIN_VOTE)
        if nest.contraction is not None:
            self._vote_as_matmul(nest, nest.contraction)
            return
        longest = max(nest.reduction_axes, key=self._sizes.extent, default=None)
        weight = _WEAK_VOTE if self._sizes.count(nest.reduction_axes) >= _MIN_COOPERATIVE_LENGTH else _PLAIN_VOTE
        for read in nest.accesses.loop_reads:
            written = self._written_contiguous_axis(read)
            if longest is not None and self._is_matvec_matrix(read, longest):
                self._vote(read, [longest], _MATVEC_VOTE)
            elif written is None or not written.reduction or self._sizes.extent(written) < _LONG_REDUCTION:
                # Otherwise this is a long reduction along rows. That runs well in either layout, so it abstains.
                self._vote(read, innermost, weight)

    def _vote_as_matmul(self, nest: FusedNest, product: Contraction) -> None:
        """Votes for K, except where an operand is a plain matrix with aligned rows, which stages well as it is.

        An 8-bit operand always wants K, because matrix units can't load it the other way round at full speed.
        """
        extent = self._sizes.extent
        k = max(reversed(product.depth), key=extent)
        has_one_k = self._sizes.count(product.depth) == extent(k)
        for factor, own_axes in zip(product.factors, (product.rows, product.columns)):
            for read in nest.accesses.reads_in(factor):
                written, wanted = self._written_contiguous_axis(read), k
                is_matrix = has_one_k and [axis for axis in own_axes if extent(axis) > 1] == [written]
                is_8_bit = before_widening(factor).dtype.itemsize == 1
                if is_matrix and not is_8_bit and written is not None and extent(written) % _MIN_ROW == 0:
                    wanted = written
                self._vote(read, [wanted], _MATMUL_VOTE)

    def _vote_as_gather(self, nest: FusedNest) -> None:
        """A nest that gathers whole rows several times, as a bilinear lookup does, should store along those rows."""
        gathers = [read for read in nest.accesses.loop_reads if read.is_gather]
        if len(gathers) < 2:
            return
        indices = gathers[0].indices
        choosing = frozenset().union(*[index.free for index in indices if index.is_opaque])
        along_rows = [axis for axis in nest.pure_axes if axis.var in indices[-1].free and axis.var not in choosing]
        for d, index in enumerate(nest.indices):
            if any(index is axis.var and self._sizes.extent(axis) >= _MIN_ROW for axis in along_rows):
                self._votes.setdefault(nest.output, Counter())[d] += _GATHER_VOTE

    def _is_matvec_matrix(self, read: Access, k: Axis) -> bool:
        """Whether this reads a given array all along a long reduction, as a matrix-vector product reads its weights."""
        is_given, is_long = not read.func.stages, self._sizes.extent(k) >= _LONG_REDUCTION
        return is_given and is_long and any(_walks_along(read, k, d) for d in range(len(read.indices)))

    def _written_contiguous_axis(self, read: Access) -> Axis | None:
        """The axis along which a read would be contiguous if its producer kept the order that it was written in."""
        last = max([d for d, extent in enumerate(self._sizes.shape(read.func)) if extent > 1], default=None)
        return None if last is None else self._axis_along(read, last)

    def _vote(self, read: Access, axes: Sequence[Axis], weight: int) -> None:
        """Votes for the dimension of the producer that each of these axes walks along, in steps of one or two."""
        producer = read.func
        if isinstance(producer.source, Input) or len(read.indices) < 2:
            return
        for axis in axes:
            moves = _vector_moves(read, axis)
            if len(moves) == 1:
                ((d, move),) = moves.items()
                if abs(move) <= 2 and (self._sizes.shape(producer)[d] >= _MIN_ROW or d == len(read.indices) - 1):
                    self._votes.setdefault(producer, Counter())[d] += weight


def _vector_moves(access: Access, axis: Axis) -> dict[int, int]:
    """Its moves along an axis, if wide loads could follow them.

    A reduction through packed words streams as any other does. Along a pure axis, such a read is a broadcast, as in
    upsampling, and says nothing about where the kernel's traffic is. The exception is a read of small groups,
    `c // 4 * 4 + k`, which goes through all the channels as c does. So does a window over `c // 2`, as in a depthwise
    convolution that makes two channels of each.
    """
    moves, period = access.stride(axis)
    if 1 < period <= SMALL_GROUP and not axis.reduction:
        sliding = _sliding_dimensions(access)
        least = 1 if sliding and sliding.isdisjoint(moves) else 2
        if all(least <= move <= SMALL_GROUP for move in moves.values()):
            return dict.fromkeys(moves, 1)
    return moves if period == 1 or axis.reduction else {}


def _sliding_dimensions(access: Access) -> set[int]:
    """Those whose index has both a pure axis and a reduction axis, as `x + kx` does."""
    axes = [axis for axis in access.axes if access.sizes.extent(axis) > 1]
    kinds = [{bool(axis.reduction) for axis in axes if axis.var in index.free} for index in access.indices]
    return {d for d, found in enumerate(kinds) if len(found) == 2}


def _walks_along(access: Access, axis: Axis, dimension: int) -> bool:
    return _vector_moves(access, axis) in ({dimension: 1}, {dimension: -1})
