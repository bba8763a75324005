"""Finds the factor of a product that can be stored as fragments, and so be streamed past shared memory.

A constant is rearranged once, as it is uploaded:

    weights.reorder_storage(d0, d2, d3, d1).store_as_fragments(d0, d1)

An argument is copied by a kernel of its own, which pays only for a large product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....frontend.func import Func
from ....frontend.sources import Input
from ....frontend.variables import Var
from ....ir import index as ix
from ....ir.expressions import Call
from ....ir.node import Node
from ....lower.analysis.algorithm import Axis
from ....lower.describe.fragment_order import FRAGMENTS_IN_BLOCK
from ....lower.describe.tile_shapes import before_widening, matrix_unit
from ....tiling.resources import MatmulOperands, MatmulProblem
from ....tiling.streaming import can_stream, pays_to_copy, stage_as_fragments
from ...analysis.accesses import Access
from ...analysis.estimates import fixed_extent
from ...analysis.loop_nests import FusedNest
from ...choices import Decision
from ..context import SchedulingContext

# A smaller product ends so soon that the longer code, which must be fetched too, costs more than streaming saves.
_MULTIPLIES_PER_UNIT_TO_STREAM = 750_000


@dataclass(frozen=True)
class StreamedFactor:
    """Whichever `side` of the product it is on, it becomes the tile's right operand."""

    side: int
    read: Access
    column: Axis
    unit_depth: int

    def suits(self, context: SchedulingContext, nest: FusedNest, k: Axis) -> bool:
        """Whether to stream it, if `k` is the sum's innermost axis. No fragment may straddle two runs of `k`."""
        is_whole_sum = context.sizes.count(nest.reduction_axes) == context.sizes.extent(k)
        if not _is_index(self.read, k) or not (is_whole_sum or (fixed_extent(k) or 1) % self.unit_depth == 0):
            return False
        # A tuning record that names only a staged tile was measured with one.
        was_staged = context.is_tuned(nest, Decision.MATMUL_TILE, Decision.CONVOLUTION_TILE)
        if was_staged and not context.is_tuned(nest, Decision.STREAM_WEIGHTS):
            return False
        is_large = context.sizes.count(nest.axes) >= _MULTIPLIES_PER_UNIT_TO_STREAM * context.machine.compute_units
        return context.choose(nest, Decision.STREAM_WEIGHTS, is_large, (True, False))

    def operands(self, staged: MatmulOperands) -> MatmulOperands:
        left, is_k_major = 1 - self.side, staged.is_k_major or (True, True)
        factors = staged.read_factors[left], 1
        return replace(staged, is_k_major=(is_k_major[left], True), read_factors=factors, is_streamed=True)

    def problem(self, staged: MatmulProblem) -> MatmulProblem:
        rows, columns = (staged.rows, staged.columns) if self.side else (staged.columns, staged.rows)
        return replace(staged, rows=rows, columns=columns, operands=self.operands(staged.operands))

    def lay_out(self, context: SchedulingContext, nest: FusedNest, k_loops: Sequence[Axis], k: Axis) -> None:
        """Stores its blocks in the order of these loops, in which a subgroup will read them."""
        func, indices, product = self.read.func, self.read.indices, nest.stage.function.source
        column, depth = indices.index(self.column.var), indices.index(k.var)
        if isinstance(func.source, Input):
            assert isinstance(product, Func)
            return stage_as_fragments(context.schedule, context.target, product, func.source, column, depth)
        places: dict[Node, int] = {axis.var: n for n, axis in enumerate((self.column, *k_loops))}
        context.layouts.set_order(func, sorted(range(len(indices)), key=lambda d: places.get(indices[d], -1)))
        context.schedule[func.source].store_as_fragments(Var(func.axis_names[column]), Var(func.axis_names[depth]))
        return None


def match_streamed(context: SchedulingContext, nest: FusedNest) -> StreamedFactor | None:
    """A factor that is a plain read, along whose columns the result is contiguous, so that lanes can store vectors."""
    product, sizes = nest.contraction, context.sizes
    assert product is not None
    factors = [before_widening(factor) for factor in product.factors]
    unit = matrix_unit(factors[0].dtype, factors[1].dtype, context.target, nest.stage.function.dtypes[0])
    if unit is None or not can_stream(context.target, factors[0].dtype):
        return None
    if product.group and product.group[1] % (FRAGMENTS_IN_BLOCK * unit.columns):
        return None
    for side, own_axes in enumerate((product.rows, product.columns)):
        axes, reads = [axis for axis in own_axes if fixed_extent(axis) != 1], nest.accesses.reads_in(factors[side])
        if not isinstance(factors[side], Call) or len(reads) != 1 or len(axes) != 1:
            continue
        (read,), (column,) = reads, axes
        is_contiguous = context.layouts.is_contiguous(nest.accesses.write, column)
        is_read_once = sum(each.func is read.func for each in nest.accesses.reads) == 1
        if isinstance(read.func.source, Input):
            is_direct = nest.stage.function in context.graph.consumers[read.func]
            is_movable = is_direct and pays_to_copy(context.target, read.bytes // read.itemsize, sizes.count(nest.axes))
        else:
            is_shared = read.func.source in context.graph.shared_constants
            is_movable = context.layouts.is_free_constant(read.func) and not is_shared
        if is_movable and is_contiguous and is_read_once and _is_index(read, column):
            return StreamedFactor(side, read, column, unit.depth)
    return None


def _is_index(read: Access, axis: Axis) -> bool:
    """Whether the axis counts from zero, and is the whole of one index and no part of any other."""
    return axis.span.lo is ix.ZERO and [index for index in read.indices if axis.var in index.free] == [axis.var]
