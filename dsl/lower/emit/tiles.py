"""Emits a tensorized stage: one tile of a matrix product, with the pipelined main loop of a GEMM kernel.

acc = 0
fetch K-tile 0 into registers
for each K-tile:
    commit the registers to shared memory; barrier
    fetch the next K-tile into registers
    acc += A @ B, from shared memory
out = epilogue(acc)
"""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.format.program import CHUNK_BYTES

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node
from ...ir.statements import Barrier, Body, For, If, Store, map_expressions
from ..describe.description import KernelLoop
from .access import Iteration
from .barriers import joined
from .distributed import DistributedStorage
from .long_sums import summed_in_f32, with_bounded_error
from .loops import INNERMOST, loop_around
from .prefetch import fetch_for, split_fill
from .tile_epilogue import staged_epilogue
from .tile_operands import LoadedOperand, OperandLoader, PlacedTile, TileLoops, left_and_right_factors
from .tile_products import MatrixProduct, ScalarProduct

# The staging buffer of an epilogue may always take this much shared memory, even if the operands take less.
_SMALL_STAGING_BYTES = 10 << 10


def emit_tile(tile: PlacedTile) -> Body:
    instance, memory = tile.instance, tile.memory
    nest, shape, rank, function = instance.nest, instance.tile, instance.group.rank, instance.nest.stage.function
    assert shape is not None
    _, k_tiles, row, column, _ = TileLoops.of(instance)
    a, b = left_and_right_factors(instance)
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

    buffers = instance.operand_buffers if k_tiles.repeats else 1
    left = OperandLoader(tile, shape, a, row, is_left=True).load(buffers)
    right = OperandLoader(tile, shape, b, column, is_left=False).load(buffers)
    product = (MatrixProduct if shape.unit else ScalarProduct)(shape, rank, function.name, function.dtypes[0])

    def begin(at_row: Node, at_column: Node, slot: Node) -> Body:
        (initial,) = nest.initial or function.calls(nest.stage.indices)
        return (Store(product.totals, slot, (tile.at({row: at_row, column: at_column}).lower(initial),)),)

    def finish(at_row: Node, at_column: Node, total: Node, guard: Node) -> Body:
        return tile.at({row: at_row, column: at_column}).store_totals((total,), guard, not starts_at_initial)

    def finish_held(at_row: Node, at_column: Node, slot: Node) -> Body:
        is_first = ix.TRUE if stays_in_registers else ix.less(rank, product.shape.layout.threads)
        return finish(at_row, at_column, build.load(product.totals, slot), is_first)

    start = product.for_each_total(begin) + product.start_at_totals() if starts_at_initial else product.start_at_zero()
    staged_bytes = sum(int(each.operand.buffer.nbytes) for each in (left, right) if each.is_staged)
    uses_shared = staged_bytes > 0
    if isinstance(product, MatrixProduct) and not ends_in_registers:
        end, uses_shared = _epilogue_through_shared(tile, product, staged_bytes, finish), True
    else:
        end = product.end_in_totals() + product.for_each_total(finish_held)
    # If anything follows, it must not overwrite the shared memory that slower threads are still reading.
    is_last = not instance.outer and not any(loop.repeats for loop in TileLoops.of(instance).outer)
    loop = _main_loop(k_tiles, left, right, product, buffers)
    loop = with_bounded_error(loop, summed_in_f32(nest.stage, (product.accumulator,)), instance, memory)
    return joined((start, loop, end, (Barrier(),) if uses_shared and not is_last else ()))


def _epilogue_through_shared(
    tile: PlacedTile, product: MatrixProduct, staged_bytes: int, finish: Callable[[Node, Node, Node, Node], Body]
) -> Body:
    """Where shared memory can be reused, the staging buffer lies over the operands, after a barrier."""
    room = tile.memory.spare_shared_bytes - (0 if tile.can_overlap else staged_bytes)
    # A staging buffer larger than the operands would only crowd other workgroups out of the compute unit.
    room = min(room, max(staged_bytes, _SMALL_STAGING_BYTES))
    vector = CHUNK_BYTES // min(4, *[dtype.itemsize for dtype in tile.instance.nest.destination.dtypes])
    body = staged_epilogue(product, tile.instance.group, room, "result" if tile.can_overlap else None, vector, finish)
    return (Barrier(), *body) if tile.can_overlap else body


def _contiguous_stores(tile: PlacedTile, loop: KernelLoop) -> int:
    nest = tile.instance.nest

    def stored_element(at: Iteration) -> Node:
        index, _ = at.address(nest.destination, [at.lower(index) for index in nest.destination_indices])
        return build.load(tile.memory.storage[nest.destination].buffers[0], index)

    return tile.contiguous_loads(stored_element, loop)


def _main_loop(
    k_tiles: KernelLoop, left: LoadedOperand, right: LoadedOperand, product: ScalarProduct, buffers: int
) -> Body:
    staged = [each for each in (left, right) if each.is_staged]
    reading, rest = product.multiply(left.operand, right.operand)
    reading = joined((*[each.fill for each in (left, right) if not each.is_staged], reading))
    if not staged:
        return loop_around(k_tiles, reading + rest)
    fetch, commit = split_fill(joined(each.fill for each in staged), [each.operand.buffer for each in staged])
    # The first barrier lets all threads see a commit. With one buffer, the second lets them finish reading it.
    after_commit: Body = (Barrier(),)
    before_commit: Body = (Barrier(),) if buffers == 1 and k_tiles.repeats else ()
    var, extent = k_tiles.var, k_tiles.extent
    if not rest or not k_tiles.repeats:
        first, ahead = (fetch_for(step, fetch, var, extent) for step in (ix.ZERO, ix.add(var, 1)))
        return first + loop_around(k_tiles, joined((commit, after_commit, ahead, reading, rest, before_commit)))

    def at(step: Node, body: Body) -> Body:
        return map_expressions(body, build.substitution({var: step}))

    # On matrix units the loop is rotated: once a K-tile's last fragments are read, the next is committed while they are
    # multiplied. A branch would keep the driver from interleaving the two, so the last fetch repeats the one before it,
    # and the last K-tile is peeled off.
    last = ix.sub(extent, 1)
    early = ix.variable(k_tiles.name, last, INNERMOST - 1)
    refill = at(ix.add(early, 1), commit) + at(ix.minimum(ix.add(early, 2), last), fetch)
    loop = For(early, last, joined((at(early, reading), before_commit, refill, rest, after_commit)))
    start = at(ix.ZERO, fetch + commit) + at(ix.minimum(1, last), fetch)
    body = joined((start, after_commit, (loop,), at(last, reading), rest))
    return body if last.lo >= 0 else (If(ix.nonnegative(last), body),)
