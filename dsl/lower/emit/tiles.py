"""Emits a tensorized stage: one tile of a matrix product, as a GEMM kernel computes it.

    acc = 0
    for each K-tile: acc += A @ B
    out = epilogue(acc)

Usually both operands are staged in shared memory, by the main loop of `tile_main_loops.py`. A right operand that is
stored as fragments skips shared memory, and has the main loop of `tile_streaming.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Space
from ...ir.node import Node, Op, walk
from ...ir.statements import Barrier, Body
from ..describe.description import KernelLoop
from ..describe.fragment_order import FragmentOrder, knows_fragment_layout
from ..describe.tile_shapes import TileShape
from .access import Iteration
from .barriers import joined
from .distributed import DistributedStorage
from .long_sums import summed_in_f32, with_bounded_error
from .steady_state import with_steady_state
from .tile_epilogue import register_epilogue, staged_epilogue
from .tile_main_loops import staged_main_loop, staged_main_loop_two_ahead
from .tile_occupancy import MIN_K_TILES_TO_FETCH_TWO, TileOccupancy
from .tile_operands import LoadedOperand, OperandLoader, PlacedTile, TileLoops, left_and_right_factors
from .tile_products import MatrixProduct, ScalarProduct
from .tile_start import start_at_initial
from .tile_streaming import StreamedMainLoop, StreamedOperand

# The staging buffer of an epilogue may always take this much shared memory, even if the operands take less.
_SMALL_STAGING_BYTES = 10 << 10
# An epilogue of this many operations and loads, such as a GELU, is not unrolled over a whole tile.
_HEAVY_EPILOGUE_NODES = 11
_SHORT_SUM, _LARGE_TILE_SUMS = 1024, 32  # The second is for each thread.

# A steady state doubles the code of the main loop, which only a tile with this many sums in a thread repays.
_SUMS_FOR_STEADY_STATE = 64


def emit_tile(tile: PlacedTile) -> Body:
    instance, memory = tile.instance, tile.memory
    nest, shape = instance.nest, instance.tile
    assert shape is not None
    a, b = left_and_right_factors(instance)
    shares_registers = isinstance(memory.storage[nest.destination], DistributedStorage) or tile.reads_registers(
        a, b, *nest.initial or (), *nest.epilogue or ()
    )
    right = None if shares_registers else StreamedOperand.of(tile, shape, b)
    left_loader = OperandLoader(tile, shape, a, TileLoops.of(instance).row, is_left=True)
    if right and (left := left_loader.load(_operand_buffers(tile))).operand.buffer.space is Space.SHARED:
        body, uses_shared = _streamed_tile(tile, left, right), True
    else:
        body, uses_shared = _staged_tile(tile, shape, a, b)
    # If anything follows, it must not overwrite the shared memory that slower threads are still reading.
    is_last = not instance.outer and not any(loop.repeats for loop in TileLoops.of(instance).outer)
    return joined((body, (Barrier(),) if uses_shared and not is_last else ()))


def _operand_buffers(tile: PlacedTile) -> int:
    return tile.instance.operand_buffers if TileLoops.of(tile.instance).k_tiles.repeats else 1


def _streamed_tile(tile: PlacedTile, left: LoadedOperand, right: StreamedOperand) -> Body:
    instance, function = tile.instance, tile.instance.nest.stage.function
    _, k_tiles, row, column, _ = TileLoops.of(instance)
    product = MatrixProduct(right.shape, instance.group.rank, function.name, function.dtypes[0])

    def finish(at_row: Node, at_column: Node, total: Node, guard: Node) -> Body:
        return tile.at({row: at_row, column: at_column}).store_totals((total,), guard, from_identity=True)

    if right.shape.layout.depth_parts == 1:
        early_loads, end = register_epilogue(product, right.order, finish, _has_heavy_epilogue(tile))
        if k_tiles.extent.lo < 1:  # Then the main loop may be skipped.
            early_loads, end = (), early_loads + end
    else:
        early_loads, end = (
            (),
            _epilogue_through_shared(tile, product, _occupancy(tile, product, left), finish, right.order),
        )
    loop = StreamedMainLoop(k_tiles, left, right, product, _operand_buffers(tile)).emit(early_loads)
    return joined((product.start_at_zero(), _for_any_length(loop, tile, product, wants_steady_state=True), end))


def _for_any_length(main_loop: Body, tile: PlacedTile, product: ScalarProduct, wants_steady_state: bool) -> Body:
    """A very long sum gets second accumulators. In any other, a large tile may get a steady state."""
    instance, memory = tile.instance, tile.memory
    if wants_steady_state and memory.kernel.wide_sums_are_short and int(product.totals.size) >= _SUMS_FOR_STEADY_STATE:
        return with_steady_state(main_loop)
    return with_bounded_error(main_loop, summed_in_f32(instance.nest.stage, (product.accumulator,)), instance, memory)


def _has_heavy_epilogue(tile: PlacedTile) -> bool:
    return sum(node.is_opaque for node in walk(tile.instance.nest.epilogue or ())) >= _HEAVY_EPILOGUE_NODES


def _order_to_stage(tile: PlacedTile, shape: TileShape, staged_bytes: int) -> FragmentOrder | None:
    """The order of fragments, if a staged tile would gain by finishing its results in registers as a streamed one does.

    That takes a test of the fragments' layout, which pays in a large tile of a short sum.
    """
    target, unit, k_tiles = tile.memory.kernel.target, shape.unit, TileLoops.of(tile.instance).k_tiles
    if not knows_fragment_layout(target) or unit is None or not unit.operand.is_float or shape.layout.depth_parts > 1:
        return None
    order, threads = FragmentOrder(unit, target.subgroup_size), tile.instance.group.size
    test_bytes = threads // order.lanes * unit.rows * unit.columns * unit.accumulator.itemsize
    fits = shape.columns % (shape.layout.columns.parts * order.columns) == 0 and tile.can_overlap
    fits &= staged_bytes + test_bytes <= tile.memory.spare_shared_bytes
    pays = k_tiles.extent.hi * shape.depth <= _SHORT_SUM and shape.rows * shape.columns >= _LARGE_TILE_SUMS * threads
    return order if fits and pays else None


def _occupancy(tile: PlacedTile, product: ScalarProduct, *operands: LoadedOperand) -> TileOccupancy:
    staged_bytes, kernel = (
        sum(int(each.operand.buffer.nbytes) for each in operands if each.is_staged),
        tile.memory.kernel,
    )
    return TileOccupancy(kernel.target, kernel.workgroup.group.size, int(product.totals.size), staged_bytes)


def _staged_tile(tile: PlacedTile, shape: TileShape, a: Node, b: Node) -> tuple[Body, bool]:
    """The tile's code, and whether that uses shared memory."""
    instance, memory = tile.instance, tile.memory
    nest, rank, function = instance.nest, instance.group.rank, instance.nest.stage.function
    _, k_tiles, row, column, _ = TileLoops.of(instance)
    stays_in_registers = isinstance(memory.storage[nest.destination], DistributedStorage)
    # Adding an initial value at the end would keep it in registers of its own until then.
    starts_at_initial = stays_in_registers and nest.initial != (build.const(function.dtypes[0], 0),)
    has_whole_sums = shape.layout.depth_parts == 1  # Otherwise only the staged epilogue can add up their shares.
    ends_in_registers = stays_in_registers or (
        has_whole_sums and tile.reads_registers(*nest.initial or (), *nest.epilogue or ())
    )
    transposed = None if ends_in_registers or tile.reads_registers(a, b) else shape.transposed()
    if transposed and _contiguous_stores(tile, row) > _contiguous_stores(tile, column):  # Then the stores coalesce.
        shape, row, column, a, b = transposed, column, row, b, a

    buffers = _operand_buffers(tile)
    left = OperandLoader(tile, shape, a, row, is_left=True).load(buffers)
    right_loader = OperandLoader(tile, shape, b, column, is_left=False)
    right = right_loader.load(buffers)
    is_patch = (shape.layout.rows.lanes, shape.layout.columns.lanes) == (4, 8) and instance.group.size % 32 == 0
    if is_patch and not shape.unit and not ends_in_registers:
        rank = _lanes_in_z_order(rank, instance.group.size)
    product = (MatrixProduct if shape.unit else ScalarProduct)(shape, rank, function.name, function.dtypes[0])

    def finish(at_row: Node, at_column: Node, total: Node, guard: Node) -> Body:
        return tile.at({row: at_row, column: at_column}).store_totals((total,), guard, not starts_at_initial)

    def finish_held(at_row: Node, at_column: Node, slot: Node) -> Body:
        is_first = ix.TRUE if stays_in_registers else ix.less(rank, product.shape.layout.threads)
        return finish(at_row, at_column, build.load(product.totals, slot), is_first)

    start = start_at_initial(tile, product) if starts_at_initial else product.start_at_zero()
    occupancy = _occupancy(tile, product, left, right)
    uses_shared = occupancy.staged_bytes > 0
    order = None if ends_in_registers else _order_to_stage(tile, shape, occupancy.staged_bytes)
    if isinstance(product, MatrixProduct) and order and (shuffled := right_loader.load_shuffled(buffers, order)):
        right, end = shuffled, joined(register_epilogue(product, order, finish, _has_heavy_epilogue(tile)))
    elif isinstance(product, MatrixProduct) and not ends_in_registers:
        end, uses_shared = _epilogue_through_shared(tile, product, occupancy, finish), True
    else:
        end = product.end_in_totals() + product.for_each_total(finish_held)
    is_long = k_tiles.extent.op is Op.CONST and int(k_tiles.extent) >= MIN_K_TILES_TO_FETCH_TWO
    is_simple = shape.unit and left.is_staged and right.is_staged and buffers == 1 and _is_plain_product(tile, a, b)
    k_tile_bytes = (shape.rows + shape.columns) * shape.depth * a.dtype.itemsize
    if is_long and is_simple and not tile.reads_registers(a, b) and occupancy.can_fetch_two_ahead(k_tile_bytes):
        loop = staged_main_loop_two_ahead(k_tiles, left, right, product)
    else:
        loop = staged_main_loop(k_tiles, left, right, product, buffers, occupancy.target.model)
    # A tile that stages both operands for matrix units gains little from a steady state, and may lose by its length.
    loop = _for_any_length(loop, tile, product, wants_steady_state=shape.unit is None)
    return joined((start, loop, end)), uses_shared


def _epilogue_through_shared(
    tile: PlacedTile,
    product: MatrixProduct,
    occupancy: TileOccupancy,
    finish: Callable[[Node, Node, Node, Node], Body],
    order: FragmentOrder | None = None,
) -> Body:
    """Where shared memory can be reused, the staging buffer lies over the operands, after a barrier."""
    staged_bytes = occupancy.staged_bytes
    # A staging buffer larger than the operands would only crowd other workgroups off the compute unit, if it has any.
    is_alone = occupancy.workgroups_by_shared_memory == 1 and not tile.instance.outer
    wanted = max(staged_bytes, 3 * occupancy.target.max_shared_bytes // 4 if is_alone else _SMALL_STAGING_BYTES)
    room = min(wanted, tile.memory.spare_shared_bytes - (0 if tile.can_overlap else staged_bytes))
    vector = CHUNK_BYTES // min(4, *[dtype.itemsize for dtype in tile.instance.nest.destination.dtypes])
    phase = "result" if tile.can_overlap else None
    return staged_epilogue(
        product, tile.instance.group, room, phase, vector, finish, occupancy.epilogue_registers, order
    )


def _lanes_in_z_order(rank: Node, threads: int) -> Node:
    """Renumbers each patch of 4 × 8 threads so that four neighbours make a square of 2 × 2.

    Both operands' vectors are then read by pairs of neighbours, which shared memory serves as one read.
    """
    patch, row_pair, column, row = ix.digits(rank, (threads // 32, 2, 8, 2))
    return ix.linearised((patch, row_pair, row, column), (1, 2, 2, 8))


def _is_plain_product(tile: PlacedTile, a: Node, b: Node) -> bool:
    """Whether both operands are 16-bit arrays that are read as they are, along one summed axis."""
    summed = [axis for axis in tile.instance.nest.stage.axes if axis.reduction and axis.span.extent is not ix.ONE]
    return len(summed) == 1 and all(each.op is Op.CALL and each.dtype.itemsize == 2 for each in (a, b))


def _contiguous_stores(tile: PlacedTile, loop: KernelLoop) -> int:
    nest = tile.instance.nest

    def stored_element(at: Iteration) -> Node:
        index, _ = at.address(nest.destination, [at.lower(index) for index in nest.destination_indices])
        return build.load(tile.memory.storage[nest.destination].buffers[0], index)

    return tile.contiguous_loads(stored_element, loop)
