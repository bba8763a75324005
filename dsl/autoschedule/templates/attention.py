"""The attention template: recognises a fold that is shaped like FlashAttention, and runs all of it as one kernel.

The match is by structure, and needs no softmax:

- One Func reads the fold's states. It has some batch axes, a row and a column.
- Each product in a step multiplies a row by a matrix that the step loads for all rows, as it does the keys and values.
  The operands may be Funcs of their own, or be read in place, as in `k[32*t + j, d]`. Those get `stage()` copies.
- Every other Func has one value, or one short line of values, for each row, and reads only its own row.

Any other fold is left to the general template in `folds.py`. `tiling/attention.py` shows the kernel that results.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import NamedTuple

from ...frontend.func import Func
from ...frontend.variables import Var
from ...ir import index as ix
from ...ir.expressions import Call, Const, calls_in
from ...ir.node import Node, Op
from ...lower.analysis.algorithm import Axis, FoldLoop, Function, Stage
from ...lower.analysis.factors import two_factors
from ...lower.describe.tile_shapes import before_widening
from ...tiling.attention import AttentionForm, AttentionSchedule, AttentionShape, AttentionTile, attention_resources
from ...tiling.attention_tiles import candidate_tiles
from ...tiling.integers import ceil_div, round_up
from ..analysis.contractions import is_sum_of_products
from ..analysis.estimates import fixed_extent
from ..analysis.graph import FuncGraph, accumulates, is_external
from ..choices import Decision
from .context import SchedulingContext

_MAX_COLUMNS = 256
_TYPICAL_TILE_ROWS = 32
_MAX_UNDERUSE = 32
_FEW_ROWS = 8
_USUAL_TILE, _SHORTER_TILE, _LESS_PADDING = AttentionTile(4, 64), AttentionTile(3, 48), 0.9


class OperandCopy(NamedTuple):
    """A read in a product that gets a `stage()` copy. Its block spans two `dimensions` of the Func that is read."""

    product: Function
    read: Call[Function]
    dimensions: tuple[int, int]
    is_query: bool


@dataclass
class AttentionFold:
    fold: FoldLoop
    output: Function  # The one reader of the fold's states.
    row_rank: int  # The rank of a Func that has one value for each row.
    # In attention, these are: the states, the scores and the probabilities; K and V; and Q.
    per_row: list[Function] = field(default_factory=list)
    matrices: list[Function] = field(default_factory=list)
    queries: list[Function] = field(default_factory=list)
    copies: list[OperandCopy] = field(default_factory=list)

    @property
    def producers(self) -> list[Function]:
        return [*self.per_row, *self.matrices, *self.queries]


def reserve_attention_folds(graph: FuncGraph) -> list[AttentionFold]:
    """Finds the folds that will use this template, and keeps fusion from inlining or regrouping their Funcs."""
    matches = [found for fold, funcs in graph.fold_members.items() if (found := _match(graph, fold, funcs))]
    if not graph.machine.model.has_cheap_barriers:
        # The general template takes these folds. It too needs their readers to be stored, a row at a time.
        graph.reserved |= dict.fromkeys((each.output for each in matches), 1)
        return []
    folds_read_by = Counter(each.output for each in matches)
    matches = [each for each in matches if folds_read_by[each.output] == 1 and _fitting_tiles(graph, each)[1]]
    for each in matches:
        *batch, rows, _ = graph.sizes.shape(each.output)
        # The kernel has too few threads to hide latency, so whatever is inlined into it costs more than elsewhere.
        underuse = min(ceil_div(graph.machine.busy_threads, prod(batch) * rows), _MAX_UNDERUSE)
        graph.reserved |= dict.fromkeys((*each.producers, each.output), underuse)
        # Every block of queries loads the keys and values again.
        graph.reserved |= dict.fromkeys(each.matrices, ceil_div(rows, _TYPICAL_TILE_ROWS) * underuse)
    return matches


def _match(graph: FuncGraph, fold: FoldLoop, members: list[Function]) -> AttentionFold | None:
    readers = {reader for each in members for reader in graph.consumers[each] if reader.fold is not fold}
    rank = min(len(state.region) for state in fold.next_values)
    if len(readers) != 1 or not rank or any(is_external(each) or each.fold is not fold for each in members):
        return None
    output, products = readers.pop(), [each.stages[-1] for each in members if _is_product(each.stages[-1])]
    if not products or output.fold or len(output.stages) > 1 or len(output.region) != rank + 1:
        return None
    found = AttentionFold(fold, output, rank)
    if not all(_add_operands(graph, found, product) for product in products):
        return None
    found.per_row = [each for each in members if each not in found.matrices]
    by_rows = [*found.per_row, *found.queries, output]
    if not all(_has_short_rows(each, output, rank) for each in by_rows):
        return None
    return found if all(_reads_own_row(stage, by_rows, rank) for each in by_rows for stage in each.stages) else None


def _add_operands(graph: FuncGraph, found: AttentionFold, product: Stage) -> bool:
    """Returns False if the product doesn't suit. An operand that is no plain read is left for the tile to stage."""
    if len(product.indices) != found.row_rank + 1:
        return False
    (left, right), (*_, row, column), k = _operands(product), product.indices, product.axes[-1].var
    if row in right.free or column in left.free:
        return False
    if isinstance(right, Call) and right.callee.fold is found.fold and _is_loaded_matrix(graph, product, right):
        found.matrices.append(right.callee)
    elif any(call.callee.fold is found.fold for call in calls_in((right,))):
        return False
    elif isinstance(right, Call) and (dimensions := _block_dimensions(right, column, k)):
        found.copies.append(OperandCopy(product.function, right, (min(dimensions), max(dimensions)), is_query=False))
    if not isinstance(left, Call) or left.callee.fold or found.fold.axis.var in left.free:
        return True
    is_whole = left.args == (*product.indices[:-1], k) and _has_short_rows(left.callee, found.output, found.row_rank)
    if is_whole and _is_only_read_by(graph, left.callee, product) and not is_external(left.callee):
        found.queries.append(left.callee)
    elif dimensions := _block_dimensions(left, row, k):
        found.copies.append(OperandCopy(product.function, left, dimensions, is_query=True))
    return True


def _block_dimensions(read: Call[Function], first: Node, second: Node) -> tuple[int, int] | None:
    """The dimensions that two variables step along, if a read covers a plain rectangle of its Func as they vary."""
    match [[d for d, index in enumerate(read.args) if var in index.free] for var in (first, second)]:
        case [[a], [b]] if a != b and not any(index.is_opaque for index in read.args):
            is_dense = ix.coefficient_of(read.args[a], first) == ix.coefficient_of(read.args[b], second) == 1
            return (a, b) if is_dense else None
    return None


def _is_product(stage: Stage) -> bool:
    return is_sum_of_products(stage) and stage.condition is ix.TRUE and len(stage.axes) == len(stage.indices) + 1


def _operands(product: Stage) -> list[Node]:
    """The factor that has the rows, and then the one that has the columns, whichever was written first."""
    assert product.reducer is not None
    factors = map(before_widening, two_factors(product, product.reducer.terms[0]))
    return sorted(factors, key=lambda factor: not factor.free.isdisjoint(product.indices[-1:]))


def _is_only_read_by(graph: FuncGraph, func: Function, product: Stage) -> bool:
    return len(func.stages) == 1 and list(graph.consumers[func]) == [product.function]


def _is_loaded_matrix(graph: FuncGraph, product: Stage, call: Call[Function]) -> bool:
    """Whether this reads a matrix that depends on no state, at the product's batch, column and summed index."""
    matrix = call.callee
    if not _is_only_read_by(graph, matrix, product) or any(read.callee.fold for read in matrix.stages[0].calls):
        return False
    has_same_batch = len(call.args) == len(product.indices) and call.args[:-2] == product.indices[:-2]
    return has_same_batch and set(call.args[-2:]) == {product.indices[-1], product.axes[-1].var}


def _has_short_rows(func: Function, output: Function, rank: int) -> bool:
    """Whether it has the output's rows, and in each either one value or a line that fits in registers."""
    if func.region[:rank] != output.region[:rank] or len(func.region) > rank + 1 or len(func.stages) > 2:
        return False
    lines = func.region[rank:]
    return all(
        span.lo is ix.ZERO and isinstance(span.hi, Const) and 0 <= span.hi.value < _MAX_COLUMNS for span in lines
    )


def _reads_own_row(stage: Stage, by_rows: list[Function], rank: int) -> bool:
    """Whether it reads only its own row, either at its own column or along the one axis that it reduces."""
    reduction = [axis for axis in stage.axes if axis.reduction]
    reads = [call for call in stage.calls if call.callee in by_rows]
    if not stage.is_pointwise or len(reduction) > 1 or any(call.args[:rank] != stage.indices[:rank] for call in reads):
        return False
    if not reduction:
        return all(call.args[rank:] in ((), stage.indices[rank:]) for call in reads)
    (k,) = reduction
    if stage.reducer is None or not accumulates(stage) or not fixed_extent(k) or k.span.lo is not ix.ZERO:
        return False
    reads_along_k = all(call.args[rank:] in ((), (k.var,)) for call in reads if call.callee is not stage.function)
    return reads_along_k and (_is_product(stage) or len(stage.indices) == rank)


def _shape_of(graph: FuncGraph, found: AttentionFold, product: Stage) -> AttentionShape:
    (left, right), k = _operands(product), product.axes[-1]
    copied = [copy.read.callee for copy in found.copies if copy.is_query]
    return AttentionShape(
        left.dtype,
        right.dtype,
        depth=graph.sizes.extent(k),
        columns=graph.sizes.shape(product.function)[-1],
        is_transposed=any(k.var in index.free for call in calls_in((right,)) for index in call.args[-1:]),
        is_left_kept=isinstance(left, Call) and left.callee in (*found.queries, *copied),
    )


def _shapes(graph: FuncGraph, found: AttentionFold) -> list[AttentionShape]:
    return [_shape_of(graph, found, each.stages[-1]) for each in found.per_row if _is_product(each.stages[-1])]


def _fitting_tiles(graph: FuncGraph, found: AttentionFold) -> tuple[AttentionForm, dict[AttentionTile, int]]:
    may_share = all(len(func.stages) == 1 for func in _left_operands(found))
    return candidate_tiles(_shapes(graph, found), graph.target, may_share)


def _left_operands(found: AttentionFold) -> list[Function]:
    """The Funcs with a line for each row that a step computes and then multiplies, as it does the probabilities."""
    lefts = [_operands(each.stages[-1])[0] for each in found.per_row if _is_product(each.stages[-1])]
    read = {call.callee for call in calls_in(lefts)}
    return [func for func in found.per_row if func in read and len(func.region) > found.row_rank]


def schedule_attention(context: SchedulingContext, found: AttentionFold, tuning_key: str) -> None:
    graph, state = context.graph, next(iter(found.fold.next_values)).source
    assert isinstance(state, Func)
    form, tiles = _fitting_tiles(graph, found)
    tile = graph.choices.choose(tuning_key, Decision.ATTENTION_TILE, _best_tile(graph, found, tiles), tiles)
    output_loops, key_loop = _vars(found.output.stages[0].axes), (state, Var(found.fold.axis.name))
    kernel = AttentionSchedule(
        context.schedule, found.output.source, output_loops, key_loop, tile, form, _loop_suffix(found)
    )
    has_room = attention_resources(tile, _shapes(graph, found), graph.target, buffers=2).fits(graph.target)
    buffers = 2 if graph.machine.model.double_buffers_attention and has_room else 1
    for matrix in found.matrices:
        key, column = _vars(matrix.stages[0].axes[-2:])
        kernel.load_each_step(matrix.source, key, column, buffers)
    for query in found.queries:
        kernel.load_queries(query.source, *_vars(query.stages[0].axes[found.row_rank - 1 :]))
    for copy in found.copies:
        source, product = copy.read.callee.source, copy.product.source
        assert isinstance(product, Func)
        axes = [Var(f"d{d}") for d in range(source.ndim)]
        staged = context.schedule.stage(source, product, axes, f"{copy.product.name}_{copy.read.callee.name}")
        load = kernel.load_queries if copy.is_query else partial(kernel.load_each_step, buffers=buffers)
        load(staged, axes[copy.dimensions[0]], axes[copy.dimensions[1]])
    left_operands = _left_operands(found)
    for func in found.per_row:
        stage = func.stages[0 if func.is_state else -1]
        loops = _vars(stage.axes[found.row_rank - 1 :])
        if func.is_state:
            placed = kernel.keep_across_steps(func.source)
        else:
            placed = kernel.compute_each_step(func.source, loops[1] if func in left_operands else None)
        own = placed.update(stage.number - 1) if stage.number else placed
        if _is_product(stage):
            shape = _shape_of(graph, found, stage)
            on_units = shape.uses_matrix_units(graph.target)
            kernel.multiply(own, loops, shape.padded_columns(graph.target), shape.depth, on_units)
        else:
            own.gpu_matrix(*loops)


def _best_tile(graph: FuncGraph, found: AttentionFold, tiles: dict[AttentionTile, int]) -> AttentionTile:
    """The largest tile that is more than half full, and that leaves every compute unit enough work."""
    *batch, rows, _ = graph.sizes.shape(found.output)
    rows_per_unit = prod(batch) * rows / graph.machine.compute_units
    suitable = [tile for tile, needed in tiles.items() if tile.rows < 2 * rows and needed <= rows_per_unit]
    if _SHORTER_TILE in suitable:
        if suitable[0] == _USUAL_TILE and _gains_by_shorter_tile(found, rows):
            return _SHORTER_TILE
        suitable.remove(_SHORTER_TILE)
    # A decoder's few rows leave any tile nearly empty. A second subgroup still helps to load the keys and values.
    helped = [tile for tile in tiles if tile.subgroups == 2 and rows <= _FEW_ROWS]
    return suitable[0] if suitable else (helped or list(tiles))[-1]


def _gains_by_shorter_tile(found: AttentionFold, rows: int) -> bool:
    """Whether it leaves far fewer rows of padding, as it does for the 257 queries of many vision transformers.

    If some rows keep their states, as in causal attention, a tile's loop ends early only if it lies in one block.
    """
    may_end_early = any(each.stages[-1].values[0].op is Op.SELECT for each in found.fold.next_values.values())
    return not may_end_early and round_up(rows, _SHORTER_TILE.rows) <= _LESS_PADDING * round_up(rows, _USUAL_TILE.rows)


def _vars(axes: tuple[Axis, ...]) -> list[Var]:
    return [Var(axis.name) for axis in axes]


def _loop_suffix(found: AttentionFold) -> str:
    """What must be added to the names of the kernel's new loops, so that they differ from all of its Vars."""
    taken = {axis.name for each in (found.output, *found.producers) for stage in each.stages for axis in stage.axes}
    return "_" * max(map(len, taken)) if taken.intersection(AttentionSchedule.LOOP_NAMES) else ""
