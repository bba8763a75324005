"""A streamed operand: one that each subgroup loads from device memory straight into its fragments.

Shared memory is what limits a large product on matrix units. An operand that `store_as_fragments` has laid out needn't
pass through it. Each lane loads its elements into a ring of registers, a few steps of the matrix unit ahead:

    fetch steps 0 and 1; stage A's K-tile 0
    for each K-tile:
        fetch the next K-tile of A, and steps 2 and 3
        multiply step 0; fetch the next K-tile's step 0
        multiply step 1; fetch the next K-tile's step 1
        multiply step 2
        barrier; commit A; multiply step 3; barrier

Nothing is fetched late in an iteration. A driver copies the registers that one iteration hands to the next, and so
waits for their loads at the end of the loop.

With two buffers, an iteration needs only one barrier. It comes before the last step, whose multiplications then hide
the loads of the next K-tile's first fragments:

        ...
        commit A; barrier; multiply step 3; load the fragments of the next K-tile's step 0

Only the left operand is staged, so its K-tiles can be deeper, with fewer barriers and whole cache lines in each row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Call
from ...ir.node import Node
from ...ir.statements import Barrier, Body, For, If, LoopKind, Store
from ..analysis.algorithm import Function
from ..describe.description import KernelLoop
from ..describe.fragment_order import FRAGMENTS_IN_BLOCK, FragmentOrder
from ..describe.layouts import DenseStorage
from ..describe.tile_shapes import TileShape
from .barriers import joined
from .loops import INNERMOST, counter, unrolled
from .prefetch import at_step, split_fill
from .tile_operands import LoadedOperand, PlacedTile, TileLoops
from .tile_products import MatrixProduct

# How many steps ahead of its use an operand is fetched, and how many steps an iteration fetches for the next.
_STEPS_AHEAD, _STEPS_CARRIED = 4, 2
# With this many sums in a tile, the driver would delay its loads to save registers, so they are held in place.
_SUMS_TO_HOLD_LOADS = 12288
# The driver waits for prefetches at the end of each iteration, so a long loop with two buffers is unrolled.
_UNROLLING, MIN_K_TILES_TO_UNROLL = 4, 16


@dataclass(frozen=True)
class StreamedOperand:
    tile: PlacedTile
    shape: TileShape
    call: Call[Function]
    storage: DenseStorage
    order: FragmentOrder

    @staticmethod
    def of(tile: PlacedTile, shape: TileShape, factor: Node) -> StreamedOperand | None:
        """The right factor, if it is stored as fragments, and each subgroup reads whole blocks of it."""
        if not isinstance(factor, Call) or not isinstance(storage := tile.memory.storage[factor.callee], DenseStorage):
            return None
        order = storage.layout.fragment_order
        if order is None or order.unit != shape.unit or shape.columns % (shape.layout.columns.parts * order.columns):
            return None
        streamed = StreamedOperand(tile, shape, factor, storage, order)
        return streamed if streamed._reads_whole_blocks() else None

    def _indices(self, column: Node, depth: Node) -> list[Node]:
        loops = TileLoops.of(self.tile.instance)
        return list(map(self.tile.at({loops.column: column, loops.depth: depth}).lower, self.call.args))

    def _reads_whole_blocks(self) -> bool:
        order, sides = self.order, (self.order.columns, self.order.unit.depth)
        blocks = (self.shape.columns // sides[0], self.shape.depth // sides[1])
        corner = [ix.mul(counter("block", count, n), side) for n, (count, side) in enumerate(zip(blocks, sides))]
        inside = [counter("inside", side, 2 + n) for n, side in enumerate(sides)]
        moves = dict(zip((order.column_dimension, order.depth_dimension), zip(inside, sides)))
        pairs = zip(self._indices(*corner), self._indices(*map(ix.add, corner, inside)), self.storage.layout.box)
        for dimension, (first, moved, span) in enumerate(pairs):
            move, side = moves.get(dimension, (ix.ZERO, 1))
            if first.is_opaque or ix.sub(moved, first) is not move or ix.alignment(ix.sub(first, span.lo)) % side:
                return False
        return True

    def conditions(self, step: int, within: Node) -> tuple[Node, Node]:
        """Whether depth `within` of this step is part of the sum, as two conditions. Only the second uses `within`."""
        rank = self.tile.instance.group.rank
        depth, probe = TileLoops.of(self.tile.instance).depth, counter("within", self.order.unit.depth, 3)
        parts = build.conjuncts(self.tile.counts_towards_sum({depth: ix.add(self.shape.step_depth(rank, step), probe)}))
        varying = build.all_of(part for part in parts if probe in part.free)
        return build.all_of(part for part in parts if probe not in part.free), build.substitute(
            varying, {probe: within}
        )

    def fetch(self, step: int, ring: Buffer) -> Body:
        """Loads this lane's elements of all its subgroup's fragments for one step."""
        order, layout, rank = self.order, self.shape.layout, self.tile.instance.group.rank
        width, element = self.shape.columns // layout.columns.parts, counter("element", order.held)
        first_column, lane = ix.mul(layout.position_of(rank)[2], width), ix.mod(rank, order.lanes)
        is_wanted, body = self.conditions(step, ix.ZERO)[0], Body()
        for fragment in range(width // order.unit.columns):
            block, within = divmod(fragment, FRAGMENTS_IN_BLOCK)
            corner = self._indices(ix.add(first_column, block * order.columns), self.shape.step_depth(rank, step))
            start, is_stored = self.tile.at({}).address(self.call.callee, corner)
            index = ix.add(start, ix.linearised((ix.const(within), lane, element), (1, order.lanes, order.held)))
            value = build.load(self.storage.buffers[0], index, build.all_of((is_wanted, is_stored)))
            place = ix.add((step * width // order.unit.columns + fragment) * order.held, element)
            body += unrolled(element, (Store(ring, place, (value,)),), LoopKind.VECTORIZED)
        return body


class StreamedMainLoop:
    """The main loop, rotated as the staged one is. The last K-tile is peeled off, and skips the steps that it lacks."""

    def __init__(
        self, k_tiles: KernelLoop, left: LoadedOperand, right: StreamedOperand, product: MatrixProduct, buffers: int
    ) -> None:
        self._k_tiles, self._left, self._right, self._product, self._buffers = k_tiles, left, right, product, buffers
        self._last = ix.sub(k_tiles.extent, 1)
        self._ahead = min(_STEPS_AHEAD, product.steps)
        self._carried = min(_STEPS_CARRIED, -(-product.steps // 2))
        self._slot_size = product.wide * right.order.held
        size = ix.const(product.steps * self._slot_size)
        self._ring = Buffer(f"{right.call.callee.name}.ring", right.call.dtype, Space.REGISTER, size, packed=True)

    def emit(self, before_last: Body) -> Body:
        """`before_last` runs before the last K-tile, when the registers of the left operand's prefetch are free."""
        fetch, commit = split_fill(self._left.fill, [self._left.operand.buffer])
        at, last, shape = self._at, self._last, self._product.shape
        wait = (Barrier(holds_loads=self._k_tiles.repeats and shape.rows * shape.columns >= _SUMS_TO_HOLD_LOADS),)
        first_steps = range(self._carried if self._k_tiles.repeats else self._ahead)
        first_loads = at(ix.ZERO, fetch) + self._fetch(ix.ZERO, first_steps)
        start, end = joined((first_loads, at(ix.ZERO, commit), wait)), before_last

        def iteration(k_tile: Node) -> Body:
            after = ix.add(k_tile, 1)
            loads = at(after, fetch) + self._fetch(k_tile, range(self._carried, self._ahead))
            if self._buffers == 1:
                return joined((loads, self._steps(k_tile, wait + at(after, commit)), wait))
            return loads + self._steps(k_tile, at(after, commit) + wait) + self._load(after, 0)

        if self._k_tiles.repeats:
            start += (self._load(ix.ZERO, 0) if self._buffers > 1 else ()) + self._all_but_last(iteration)
            end = self._fetch(last, range(self._carried, self._ahead)) + end
        end += self._steps(last, None)
        return start + end if last.lo >= 0 else (If(ix.nonnegative(last), start + end),)

    def _all_but_last(self, iteration: Callable[[Node], Body]) -> Body:
        def loop(first: int, count: Node, unrolling: int = 1, stays_rolled: bool = False) -> Body:
            var = ix.variable(self._k_tiles.name, count, INNERMOST - 1)
            body = joined(iteration(ix.add(ix.mul(var, unrolling), first + n)) for n in range(unrolling))
            return (For(var, count, body, stays_rolled=stays_rolled),)

        extent = self._k_tiles.extent
        if self._buffers == 1 or not extent.lo == extent.hi >= MIN_K_TILES_TO_UNROLL:
            return loop(0, self._last)
        rounds, rest = divmod(int(self._last), _UNROLLING)
        remainder = loop(rounds * _UNROLLING, ix.const(rest), stays_rolled=True) if rest else ()
        return loop(0, ix.const(rounds), _UNROLLING) + remainder

    def _steps(self, k_tile: Node, restage: Body | None) -> Body:
        """`restage` commits the left operand's next K-tile, if there is one, once this one has been read."""
        product, body = self._product, Body()
        fetched = product.steps + (0 if restage is None else self._carried)
        is_first_loaded = restage is not None and self._buffers > 1  # The iteration before has loaded it.
        for step in (step for step in range(product.steps) if restage or self._is_needed(k_tile, step)):
            body += () if step == 0 and is_first_loaded else self._load(k_tile, step)
            body += restage if restage and step == product.steps - 1 else ()
            body += self._multiply(k_tile, step) + self._fetch(k_tile, range(step + self._ahead, fetched)[:1])
        return body

    def _load(self, k_tile: Node, step: int) -> Body:
        return self._at(k_tile, self._product.load_left(self._left.operand, step))

    def _at(self, k_tile: Node, body: Body) -> Body:
        return at_step(self._k_tiles.var, k_tile, body)

    def _conditions(self, k_tile: Node, step: int, within: Node = ix.ZERO) -> Sequence[Node]:
        var, conditions = self._k_tiles.var, self._right.conditions(step, within)
        return conditions if var is ix.ZERO else [build.substitute(each, {var: k_tile}) for each in conditions]

    def _is_needed(self, k_tile: Node, step: int) -> bool:
        return self._conditions(k_tile, step)[0] is not ix.FALSE

    def _fetch(self, k_tile: Node, steps: range) -> Body:
        """The steps may lie in the K-tile after this one."""
        places = [divmod(step, self._product.steps) for step in steps]
        return joined(self._at(ix.add(k_tile, later), self._right.fetch(step, self._ring)) for later, step in places)

    def _multiply(self, k_tile: Node, step: int) -> Body:
        """Where the sum ends inside a step, the rest is cleared. It may be padding, and zero times NaN isn't zero."""
        product, registers, start = self._product, self._ring, step * self._slot_size
        counts = [self._conditions(k_tile, step, depth)[1] for depth in product.right_depths()]
        if all(each is ix.TRUE for each in counts):
            return product.multiply_by_registers(registers, start)
        cleared, zero = replace(registers, size=ix.const(self._slot_size)), build.const(registers.dtype, 0)
        values = [
            build.select(counts[n % len(counts)], build.load(registers, ix.const(start + n)), zero)
            for n in range(self._slot_size)
        ]
        stores = [Store(cleared, ix.const(n), (value,)) for n, value in enumerate(values)]
        return (*stores, *product.multiply_by_registers(cleared, 0))
