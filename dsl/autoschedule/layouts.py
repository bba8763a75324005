"""Chooses the contiguous axis of everything that is stored, by letting each reader vote for the one it walks along.

A product wants its operands contiguous along their depth. That makes a convolution's input channels-last, and the
wish then travels back through the kernels that produce it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..frontend.sources import Input
from ..ir.node import Node
from ..lower.analysis.fields import Axis, Field, calls_in
from .analysis.graph import Graph, is_accumulation
from .analysis.loop_nests import Work

_SHORTEST_ROW = 8
_LONG_ROW = 64
_PLAIN_VOTES = 4
_PRODUCT_VOTES = 32


class Layouts:
    def __init__(self, graph: Graph, works: Sequence[Work]) -> None:
        self._graph, self._sizes = graph, graph.sizes
        self._votes: dict[Field, Counter[int]] = {}
        self._orders: dict[Field, list[int]] = {}
        for work in reversed(works):
            if work.host is None:
                self._vote(work)

    def order(self, field: Field) -> list[int]:
        """Its dimensions, with the contiguous one last. Those of one element don't matter, and come first."""
        if field not in self._orders:
            shape = self._sizes.shape(field)
            order = sorted(range(len(shape)), key=lambda d: shape[d] > 1)
            is_fixed = self._graph.is_given_out(field) or isinstance(field.source, Input) or field.fold is not None
            is_fixed = is_fixed or (len(field.stages) > 1 and not is_accumulation(field))
            if self._votes.get(field) and not is_fixed:
                order.append(order.pop(order.index(self._votes[field].most_common(1)[0][0])))
            self._orders[field] = order
        return self._orders[field]

    def changed(self) -> dict[Field, list[int]]:
        """The orders that are not the written ones."""
        return {field: self.order(field) for field in self._votes if self.is_changed(field)}

    def is_changed(self, field: Field) -> bool:
        shape = self._sizes.shape(field)
        order = [d for d in self.order(field) if shape[d] > 1]
        return order != sorted(order)

    def is_contiguous(self, field: Field, indices: Sequence[Node], work: Work, axis: Axis) -> bool:
        """Whether a step along `axis` moves to the next element in memory."""
        return bool(indices) and self._sizes.movement(indices, work.axes, axis) == {self.order(field)[-1]: 1}

    def along(self, call: Node, work: Work) -> Axis | None:
        """The axis along which a read is contiguous. Of several, the longest."""
        last = call.args[self.order(call.value[0])[-1]].free if call.args else ()
        axes = [axis for axis in work.axes if axis.var in last and self._sizes.extent(axis) > 1]
        axes = [axis for axis in axes if self.is_contiguous(call.value[0], call.args, work, axis)]
        return max(axes, key=self._sizes.extent, default=None)

    def sorted_axes(self, field: Field, indices: Sequence[Node], work: Work, axes: Sequence[Axis]) -> list[Axis]:
        """These axes from the one that strides furthest through `field` to the nearest."""
        order = self.order(field)

        def nearness(axis: Axis) -> tuple[int, int]:
            moved = self._sizes.movement(indices, work.axes, axis) if self._sizes.extent(axis) > 1 else {}
            return min([(order.index(d), -abs(step)) for d, step in moved.items()], default=(-1, 0))

        return sorted(axes, key=nearness)

    def pure_axes(self, work: Work) -> list[Axis]:
        return self.sorted_axes(work.target, work.indices, work, work.pure)

    def _vote(self, work: Work) -> None:
        self._follow_gathers(work)
        extent, lead = self._sizes.extent, self.pure_axes(work)[-1:]
        for call in work.edge_reads:
            self._cast(call, work, lead, _PLAIN_VOTES)
        product = work.contraction
        if product is None:
            for call in work.inner_reads:
                written = self._written_axis(call, work)
                is_long = written is not None and written.reduction and extent(written) >= _LONG_ROW
                deepest = [max(work.steps, key=extent)] if work.steps else []
                if deepest and self._is_matrix_of(call, work, deepest[0]):
                    self._cast(call, work, deepest, 2 * _PLAIN_VOTES)
                elif not is_long:  # a long reduction runs well either way, so it leaves the choice to others
                    self._cast(call, work, lead, 1 if self._sizes.count(work.steps) >= _LONG_ROW else _PLAIN_VOTES)
            return
        depth = max(reversed(product.depth), key=extent)
        is_flat = self._sizes.count(product.depth) == extent(depth)
        for factor, side in zip(product.factors, (product.rows, product.columns)):
            for call in calls_in((factor,)):
                written = self._written_axis(call, work)
                # A plain matrix with aligned rows stages as well either way round.
                is_matrix = is_flat and [axis for axis in side if extent(axis) > 1] == [written]
                keeps = is_matrix and written is not None and extent(written) % _SHORTEST_ROW == 0
                self._cast(call, work, [written if keeps and written else depth], _PRODUCT_VOTES)

    def _follow_gathers(self, work: Work) -> None:
        """Threads that gather whole rows, as of a table or an image's channels, should store along them too."""
        gathers = [call for call in work.inner_reads if any(index.is_opaque for index in call.args)]
        for call in gathers[:1] if len(gathers) > 1 else ():
            chosen = frozenset().union(*[index.free for index in call.args if index.is_opaque])
            rows = [axis for axis in work.pure if axis.var in call.args[-1].free and axis.var not in chosen]
            for d, index in enumerate(work.indices):
                if any(index is axis.var and self._sizes.extent(axis) >= _SHORTEST_ROW for axis in rows):
                    self._votes.setdefault(work.target, Counter())[d] += 2 * _PRODUCT_VOTES

    def _is_matrix_of(self, call: Node, work: Work, step: Axis) -> bool:
        """Whether this is a constant that a long reduction reads all of, as in a matrix-vector product."""
        is_constant = not call.value[0].stages
        return is_constant and self._sizes.extent(step) >= _LONG_ROW and step.var in call.args

    def _written_axis(self, call: Node, work: Work) -> Axis | None:
        """The axis that walks along the last dimension of what is read."""
        shape = self._sizes.shape(call.value[0])
        last = max([d for d, extent in enumerate(shape) if extent > 1], default=None)
        axes = [axis for axis in work.axes if last is not None and axis.var in call.args[last].free]
        axes = [axis for axis in axes if self._sizes.movement(call.args, work.axes, axis) == {last: 1}]
        return max(axes, key=self._sizes.extent, default=None)

    def _cast(self, call: Node, work: Work, axes: Sequence[Axis], weight: int) -> None:
        field = call.value[0]
        if isinstance(field.source, Input) or len(call.args) < 2:
            return
        for axis in axes:
            moved = self._sizes.movement(call.args, work.axes, axis)
            if len(moved) == 1 and abs(sum(moved.values())) <= 2:
                (d,) = moved
                if self._sizes.shape(field)[d] >= _SHORTEST_ROW or d == len(call.args) - 1:
                    self._votes.setdefault(field, Counter())[d] += weight
