"""The first values of a tile that stays in registers, such as a fold's state times a factor for each row.

If a factor is written as 1 under some condition, a thread multiplies only when one of its rows needs it:

    total = state * select(is_same[i], 1, rescale[i])    becomes    total = state
                                                                    if not all(is_same): total *= ...
"""

from __future__ import annotations

from ...ir import build
from ...ir.effects import notices_in
from ...ir.node import Node, Op
from ...ir.statements import Body, If, Store
from .tile_operands import PlacedTile, TileLoops
from .tile_products import ScalarProduct


def start_at_initial(tile: PlacedTile, product: ScalarProduct) -> Body:
    nest, loops, totals = tile.instance.nest, TileLoops.of(tile.instance), product.totals
    (initial,) = nest.initial or nest.stage.function.calls(nest.stage.indices)

    def lowered(node: Node, row: Node, column: Node) -> Node:
        return tile.at({loops.row: row, loops.column: column}).lower(node)

    def fill(value: Node) -> Body:
        return product.for_each_total(lambda row, column, slot: (Store(totals, slot, (lowered(value, row, column),)),))

    if (parts := _value_and_optional_factor(initial, nest.stage.indices)) is None:
        return fill(initial) + product.start_at_totals()
    value, factor = parts

    def multiply(row: Node, column: Node, slot: Node) -> Body:
        return (Store(totals, slot, (build.binary(Op.MUL, build.load(totals, slot), lowered(factor, row, column)),)),)

    rows, columns = product.held_positions()
    are_ones = build.all_of(lowered(factor.args[0], row, column) for row in rows for column in columns)
    return (*fill(value), If(build.invert(are_ones), product.for_each_total(multiply)), *product.start_at_totals())


def _value_and_optional_factor(initial: Node, indices: tuple[Node, ...]) -> tuple[Node, Node] | None:
    """The parts of `value * select(condition, 1, other)`, if the condition is the same along the last axis.

    A factor that prints or checks must run exactly as often as it is written to, so it stays whole.
    """
    for value, factor in (initial.args, initial.args[::-1]) if initial.op is Op.MUL else ():
        is_optional = factor.op is Op.SELECT and factor.args[1] is build.const(factor.dtype, 1)
        if is_optional and indices[-1] not in factor.args[0].free and not notices_in((factor,)):
            return value, factor
    return None
