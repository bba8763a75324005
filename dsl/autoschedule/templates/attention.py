"""Folds like attention's, in which each row steps through shared data on its own. All of one is a single kernel.

Every Func of such a fold has the same leading axes, the last of which counts rows, and at most one more.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from pumice.runtime.dtypes import f16
from pumice.runtime.format.program import CHUNK_BYTES

from ...frontend.func import Func
from ...frontend.schedule import StageSchedule
from ...frontend.variables import Var
from ...ir import index as ix
from ...ir.node import Node, Op
from ...lower.analysis.fields import Axis, Field, FoldGroup, Stage
from ...lower.nests.tile_shapes import before_widening, matrix_unit
from ..analysis.estimates import fixed_extent
from ..analysis.graph import Graph, accumulates
from ..machine import ceil_div
from .context import Context

_LONGEST_ROW = 256
_MOST_ACCUMULATORS = 192  # in one thread, for all of a step's products
# From measurements on an H200.
_MATRIX_SHAPES = {(4, 128): 1024, (4, 64): 32, (2, 32): 0, (1, 16): 0}
_SCALAR_SHAPES = {(4, 64): 256, (4, 32): 0, (4, 16): 0}
_USUAL_ROWS = 32
_MOST_IDLENESS = 32
_SPARE_BYTES = 1600  # for each subgroup, should it have to pass fragments or row totals through shared memory


@dataclass
class RowFold:
    fold: FoldGroup
    result: Field  # the one reader of its states
    rank: int  # of a Func that has one value for each row
    held: list[Field] = field(default_factory=list)  # by rows: its states, and what a step computes
    slabs: list[Field] = field(default_factory=list)  # what a step reads for all rows
    operands: list[Field] = field(default_factory=list)  # by rows, and the same in every step

    @property
    def step(self) -> tuple[Func, Var]:
        """The fold's loop, as a schedule names it."""
        state = next(iter(self.fold.following)).source
        assert isinstance(state, Func)
        return state, Var(self.fold.axis.name)

    @property
    def inside(self) -> list[Field]:
        return [*self.held, *self.slabs, *self.operands]


def claim_row_folds(graph: Graph) -> list[RowFold]:
    """Those that are left, as all are on a processor, take the general form of a fold."""
    if graph.target.is_cpu:
        return []
    tried = [_as_row_fold(graph, fold, fields) for fold, fields in graph.fold_members.items() if fold]
    readers = Counter(each.result for each in tried if each)
    found = [each for each in tried if each and readers[each.result] == 1 and _fitting_shapes(graph, each)]
    for each in found:
        sweeps = ceil_div(graph.sizes.shape(each.result)[-2], _USUAL_ROWS)
        # Its few threads hide no latency, so whatever is inlined into them costs more than its count suggests.
        rows = prod(graph.sizes.shape(each.result)[:-1])
        idleness = min(ceil_div(graph.machine.busy_threads, rows), _MOST_IDLENESS)
        graph.claimed |= dict.fromkeys((*each.inside, each.result), idleness)
        graph.claimed |= dict.fromkeys(each.slabs, sweeps * idleness)
    return found


def _as_row_fold(graph: Graph, fold: FoldGroup, members: list[Field]) -> RowFold | None:
    readers = {reader for each in members for reader in graph.consumers[each] if reader.fold is not fold}
    rank = min(len(state.region) for state in fold.following)
    if len(readers) != 1 or not rank or any(map(graph.is_given_out, members)):
        return None
    found = RowFold(fold, readers.pop(), rank)
    result, products = found.result, [each.stages[-1] for each in members if _is_product(each.stages[-1])]
    if not products or result.fold or len(result.stages) > 1 or len(result.region) != rank + 1:
        return None
    for stage in products:
        left, right = map(before_widening, _factors(stage))
        slab = right.value[0] if right.op is Op.CALL else None
        if slab not in members or len(slab.stages) > 1 or list(graph.consumers[slab]) != [stage.field]:
            return None
        if any(call.value[0].fold for call in slab.stages[0].calls) or len(slab.region) != rank + 1:
            return None
        if right.args[:-2] != stage.indices[:-2] or set(right.args[-2:]) != {stage.indices[-1], stage.axes[-1].var}:
            return None
        found.slabs.append(slab)
        given = left.value[0] if left.op is Op.CALL else None
        if given and len(given.stages) == 1 and not given.fold and list(graph.consumers[given]) == [stage.field]:
            found.operands += [given] * (not graph.is_given_out(given))
    found.held = [each for each in members if each not in found.slabs]
    by_rows = [*found.held, *found.operands, result]
    is_regular = all(
        each.region[:rank] == result.region[:rank] and len(each.region) <= rank + 1 and len(each.stages) <= 2
        for each in by_rows
    ) and all(_keeps_to_its_row(stage, by_rows, rank) for each in by_rows for stage in each.stages)
    lengths = [span for each in by_rows for span in each.region[rank:]]
    is_short = all(
        span.lo is ix.ZERO and span.hi.op is Op.CONST and 0 <= span.hi.value < _LONGEST_ROW for span in lengths
    )
    return found if is_regular and is_short else None


def _factors(stage: Stage) -> tuple[Node, ...]:
    assert stage.reducer is not None
    return stage.reducer.terms[0].args


def _is_product(stage: Stage) -> bool:
    reducer = stage.reducer
    is_sum = reducer is not None and reducer.ops == (Op.ADD,) and reducer.terms[0].op is Op.MUL
    return is_sum and accumulates(stage) and stage.condition is ix.TRUE and len(stage.axes) == len(stage.indices) + 1


def _keeps_to_its_row(stage: Stage, by_rows: list[Field], rank: int) -> bool:
    """Whether it reads only its own row, at its own column or else along the one axis that it reduces."""
    steps = [axis for axis in stage.axes if axis.reduction]
    reads = [call for call in stage.calls if call.value[0] in by_rows]
    if not stage.is_pointwise or len(steps) > 1 or any(call.args[:rank] != stage.indices[:rank] for call in reads):
        return False
    if not steps:
        return all(call.args[rank:] in ((), stage.indices[rank:]) for call in reads)
    is_reduction = stage.reducer is not None and accumulates(stage) and bool(fixed_extent(steps[0]))
    along = all(call.args[rank:] in ((), (steps[0].var,)) for call in reads if call.value[0] is not stage.field)
    return is_reduction and along and steps[0].span.lo is ix.ZERO and (_is_product(stage) or len(stage.indices) == rank)


def _fitting_shapes(graph: Graph, found: RowFold) -> dict[tuple[int, int], int]:
    """The subgroups and rows that a workgroup may have, each with how many rows keep a compute unit busy."""
    products = [each.stages[-1] for each in found.held if _is_product(each.stages[-1])]
    columns = sum(_tile_width(graph, stage) for stage in products)

    def fits(subgroups: int, rows: int) -> bool:
        threads = 32 * subgroups
        shared = sum(_product_bytes(graph, stage, rows) for stage in products) + subgroups * _SPARE_BYTES
        has_room = shared <= graph.target.max_shared_bytes and rows * columns <= threads * _MOST_ACCUMULATORS
        return has_room and threads <= graph.machine.most_threads

    shapes = _MATRIX_SHAPES if all(_has_units(graph, stage) for stage in products) else _SCALAR_SHAPES
    return {shape: busy for shape, busy in shapes.items() if fits(*shape)}


def schedule_row_fold(context: Context, found: RowFold, structure: str) -> None:
    shapes = _fitting_shapes(context.graph, found)
    *batch, length, _ = context.sizes.shape(found.result)
    each = prod(batch) * length / context.target.compute_units
    best = next((shape for shape, busy in shapes.items() if shape[1] < 2 * length and busy <= each), [*shapes][-1])
    _in_tiles(context, found, *context.graph.choices.choose(structure, "fold rows", best, shapes))


def _tile_width(graph: Graph, product: Stage) -> int:
    columns = graph.sizes.shape(product.field)[-1]
    multiple = 16 if columns <= 16 or _has_units(graph, product) else 32
    return ceil_div(columns, multiple) * multiple


def _product_bytes(graph: Graph, product: Stage, rows: int) -> int:
    """The shared memory for its slab, and for the operands that its tile can't use where they are."""
    left, slab = map(before_widening, _factors(product))
    depth, width = graph.sizes.extent(product.axes[-1]), _tile_width(graph, product)
    size = _shared_bytes(slab.dtype.itemsize, *graph.sizes.shape(slab.value[0])[-2:])
    has_units = _has_units(graph, product)
    if width != graph.sizes.shape(product.field)[-1] or (not has_units and width < 32):
        sides = depth, width if has_units else max(width, 32)
        size += _shared_bytes(slab.dtype.itemsize, max(sides), min(sides))
    if not has_units or left.dtype is not f16:
        size += _shared_bytes(left.dtype.itemsize, max(depth, rows), min(depth, rows))
    return size


def _shared_bytes(itemsize: int, lines: int, length: int) -> int:
    return lines * (ceil_div(length * itemsize, CHUNK_BYTES) + 1) * CHUNK_BYTES


def _has_units(graph: Graph, stage: Stage) -> bool:
    a, b = (before_widening(factor).dtype for factor in _factors(stage))
    return a.is_float and matrix_unit(a, b, graph.target) is not None


def _vars(axes: tuple[Axis, ...]) -> list[Var]:
    return [Var(axis.name) for axis in axes]


def _unused_vars(found: RowFold, names: str) -> list[Var]:
    taken = {axis.name for each in (found.result, *found.inside) for stage in each.stages for axis in stage.axes}
    suffix = "_" * max(map(len, taken)) if taken.intersection(names.split()) else ""
    return [Var(name + suffix) for name in names.split()]


def _stage(context: Context, stage: Stage) -> StageSchedule:
    own = context.schedule[stage.field.source]
    return own.update(stage.number - 1) if stage.number else own


def _in_tiles(context: Context, found: RowFold, subgroups: int, height: int) -> None:
    """Each subgroup keeps its rows in registers, laid out as the products are. Slabs are shared."""
    s, rank, result = context.schedule, found.rank, found.result
    down, row, across, column, steps, step = _unused_vars(found, "down line across place slabs depth")
    *batch, rows, columns = _vars(result.stages[0].axes)
    site = s[result.source].split(rows, down, row, height).gpu_blocks(*batch, down).gpu_matrix(row, columns)
    for slab in found.slabs:
        line, along = _vars(slab.stages[0].axes[-2:])
        lanes = CHUNK_BYTES // slab.dtypes[0].itemsize
        stage = s[slab.source].compute_at(*found.step).store_in("shared").pad_storage(along, lanes)
        stage.vectorize(along, lanes).gpu_threads(line, along).pipeline()
    for each in (*found.operands, *found.held):
        is_lasting = each.is_state or each in found.operands
        s[each.source].compute_at(*((site, down) if is_lasting else found.step)).store_in("register")
        last = each.stages[0 if each.is_state else -1]
        own = _vars(last.axes[rank - 1 :])
        if not _is_product(last):
            _stage(context, last).gpu_matrix(*own)
            continue
        extents = height, _tile_width(context.graph, last), last.axes[-1].span.extent.value
        tiled = _stage(context, last).tile(own, (down, across, steps), (row, column, step), extents)
        tiled.tensorize(row, column, step, _has_units(context.graph, last), (subgroups, 1))
