"""The epilogue of a product on matrix units, which usually passes its results through shared memory.

Only the driver knows which lane holds which element of a fragment, but an epilogue needs each element's row and column.
So fragments are stored to a staging buffer in shared memory, and read back by ordinary threads, in vectors that suit
the output. The whole tile may not fit, so this is done a strip at a time.

Where the layout of fragments is known, a tile can shuffle its right operand's columns so that each lane ends up with
whole vectors. It then finishes its results in registers, unless its depth is split among subgroups.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product as cartesian_product
from math import gcd

from ...ir import build
from ...ir import index as ix
from ...ir.buffers import Buffer, Space
from ...ir.expressions import Local
from ...ir.node import Node, Op
from ...ir.statements import Barrier, Body, For, FragmentMove, If, LoopKind, Statement, Store
from ..describe.fragment_order import FRAGMENTS_IN_BLOCK, FragmentOrder
from ..describe.thread_groups import ThreadGroup
from .epilogue_loads import hoist_loads, hoist_loads_in_batches
from .loops import cooperatively, counter, unrolled
from .tile_products import MatrixProduct

_PADDING = 8  # With this many spare elements in each line, a fragment's rows start in different banks.
_EARLY_REGISTERS = 16  # These hold what an epilogue loads ahead of time, beside the totals.


def staged_epilogue(
    product: MatrixProduct,
    group: ThreadGroup,
    room: int,
    phase: str | None,
    vector: int,
    finish: Callable[[Node, Node, Node, Node], Body],
    spare_registers: int,
    order: FragmentOrder | None = None,
) -> Body:
    """Runs finish(row, column, total, guard) over the tile, on `vector` neighbours at once, within `room` bytes.

    What `finish` loads from device memory is loaded ahead of time, as far as it fits `spare_registers`.
    `order` is that of a streamed operand, which has shuffled the columns.
    """
    layout, unit, dtype = product.shape.layout, product.unit, product.totals.dtype
    down, across = layout.rows.parts, layout.columns.parts

    def elements(strip: tuple[int, int]) -> int:
        return layout.depth_parts * down * strip[0] * unit.rows * (across * strip[1] * unit.columns + _PADDING)

    # A strip is the same few fragments of each subgroup: a part of one row of them, or several whole rows.
    least = FRAGMENTS_IN_BLOCK if order else 1
    strips = [(1, n) for n in range(least, product.wide + 1, least) if product.wide % n == 0]
    strips += [(n, product.wide) for n in range(2, product.high + 1) if product.high % n == 0]
    high, wide = strip = max([(1, least), *[each for each in strips if elements(each) * dtype.itemsize <= room]])
    height, width = high * unit.rows, wide * unit.columns
    counts, stride = (product.high // high, product.wide // wide), across * width + _PADDING
    staging = Buffer(f"{product.totals.name}.staging", dtype, Space.SHARED, ix.const(elements(strip)), phase=phase)
    current, i, j = counter("strip", counts[0] * counts[1]), counter("i", high, 1), counter("j", wide, 2)
    depth_part, row_part, column_part, *_ = layout.position_of(group.rank)
    top = ix.linearised((depth_part, row_part, i, ix.ZERO), (1, down, high, unit.rows))
    corner = ix.add(ix.mul(top, stride), ix.linearised((column_part, j, ix.ZERO), (1, wide, unit.columns)))

    def store_strip(number: int, copies: Body) -> Body:
        """Each strip has code of its own, since fragments in registers can be selected only by constants."""
        strip_row, strip_column = map(ix.const, divmod(number, counts[1]))
        slot = ix.linearised((strip_row, i, strip_column, j), (1, high, counts[1], wide))
        move = FragmentMove(product.accumulator, slot, staging, corner, ix.const(stride), store=True)
        # Subgroups beyond the layout have only repeated its work.
        moves = _only_if(ix.less(group.rank, layout.threads), unrolled(i, unrolled(j, (move,))))
        return _only_if(build.binary(Op.EQ, current, ix.const(number)), moves + copies)

    def read_back(line: Node, position: Node, guard: Node) -> Body:
        (part_row, row), (part_column, column) = ix.digits(line, (down, height)), ix.digits(position, (across, width))
        strip_row, strip_column = ix.digits(current, counts)
        at = ix.add(ix.mul(line, stride), order.fragment_column(position) if order else position)
        shares = [build.load(staging, ix.add(at, n * down * height * stride)) for n in range(layout.depth_parts)]
        return finish(
            ix.linearised((part_row, strip_row, row), (1, counts[0], height)),
            ix.linearised((part_column, strip_column, column), (1, counts[1], width)),
            reduce(partial(build.binary, Op.ADD), shares),
            guard,
        )

    finishing = cooperatively(group, down * height, across * width, gcd(vector, width), read_back)
    hoisted = hoist_loads(finishing, current, spare_registers)
    stores = [each for number, copies in enumerate(hoisted.copies) for each in store_strip(number, copies)]
    body = (*stores, Barrier(), *hoisted.body)
    if isinstance(current, Local):
        body = (For(current, ix.const(current.hi + 1), (*body, Barrier())),)
    # A staging buffer with a phase lies over the operands, which slower subgroups may still be reading.
    return (*hoisted.loads, Barrier(), *body) if phase else hoisted.loads + body


def register_epilogue(
    product: MatrixProduct, order: FragmentOrder, finish: Callable[[Node, Node, Node, Node], Body], is_heavy: bool
) -> tuple[Body, Body]:
    """Runs finish(row, column, total, guard) on each lane's own results, which `order` has made into whole vectors.

    It returns the first loads that `finish` needs, which may be issued before the main loop ends, and then the rest.
    A heavy epilogue is a loop over strips. Unrolled, it would take longer to fetch from device memory than to run.
    """
    shape, totals = product.shape, product.totals
    layout = replace(shape.layout, columns=order.result_layout(shape.layout.columns.parts))
    _, row_part, column_part, row_lane, column_lane = layout.position_of(product.rank)
    strips = product.high if is_heavy and product.high > 2 else 1
    lines, width = layout.rows.held(shape.rows) // strips, layout.columns.vector
    blocks, strip, element = (
        layout.columns.held(shape.columns) // width,
        counter("strip", strips),
        counter("at", width, 1),
    )
    vectors: list[Statement] = []
    copies: list[Body] = [() for _ in range(strips)]
    for line, block in cartesian_product(range(lines), range(blocks)):
        row = ix.linearised((row_part, strip, ix.const(line), row_lane), (1, strips, lines, layout.rows.lanes))
        place = column_part, ix.const(block), column_lane, element
        column = ix.linearised(place, (1, blocks, layout.columns.lanes, width))
        # Totals are copied out even from a single strip. An edge of the tile may stay a loop, and indexing all of them
        # by its counter would put them in memory.
        own = replace(totals, size=ix.const(width), packed=True)
        for n in range(strips):
            total = build.load(totals, ix.add(((n * lines + line) * blocks + block) * width, element))
            copies[n] += unrolled(element, (Store(own, element, (total,)),), LoopKind.VECTORIZED)
        finishing = finish(row, column, build.load(own, element), ix.less(product.rank, layout.threads))
        vectors += unrolled(element, finishing, LoopKind.VECTORIZED)
    if not isinstance(strip, Local):
        first, rest = hoist_loads_in_batches(tuple(vectors), _EARLY_REGISTERS)
        return first, product.end_in_totals() + copies[0] + rest
    hoisted = hoist_loads(tuple(vectors), strip, 2 * _EARLY_REGISTERS)
    cases = [If(build.binary(Op.EQ, strip, ix.const(n)), copies[n] + hoisted.copies[n]) for n in range(strips)]
    loop = For(strip, ix.const(strips), (*cases, *hoisted.body), stays_rolled=True)
    return hoisted.loads, (*product.end_in_totals(), loop)


def _only_if(condition: Node, body: Body) -> Body:
    return body if condition is ix.TRUE else (If(condition, body),)
