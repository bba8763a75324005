"""Inverts a read that visits each point of a Func exactly once: in place, transposed or reshaped.

    out[b, t, j] = product[8*b + t, j]    is inverted by    b = i // 8,  t = i % 8

With that, the loops of `product` can compute `out` as their epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ..analysis.algorithm import Stage


def inverse_of_read(reader: Stage, indices: Sequence[Node], producer: Stage) -> dict[Node, Node] | None:
    """Each Var of `reader`, at the one point that reads a given point of `producer`. Both write every point."""
    spans = dict(zip(reader.indices, reader.function.region))
    inverse: dict[Node, Node] = {}
    rest = []
    for index, var, span in zip(indices, producer.indices, producer.function.region):
        if spans.get(index) == span and index not in inverse:
            inverse[index] = var
        else:
            rest.append((index, var, span))
    left = {var: span for var, span in spans.items() if var not in inverse}
    others = [*left.values(), *[span for _, _, span in rest]]
    if any(span.lo is not ix.ZERO or span.hi.op is not Op.CONST or int(span.hi) < 0 for span in others):
        return None
    if ix.product(span.extent for span in left.values()) is not ix.product(span.extent for _, _, span in rest):
        return None

    # Each index is a number whose digits are digits of the reader's Vars. Moving them back gives those Vars.
    inverse |= dict.fromkeys(left, ix.ZERO)
    for index, var, _ in rest:
        for digit, weight in ix.split_terms(index)[0].items():
            whole, place = _digit_of(digit)
            if whole in left and weight > 0:
                inverse[whole] = ix.add(inverse[whole], ix.mul(ix.mod(ix.floordiv(var, weight), digit.hi + 1), place))
    back = build.substitution(inverse)
    returns = all(
        back(index) is var or (var.hi == 0 and back(index).lo == back(index).hi == 0) for index, var, _ in rest
    )
    return inverse if returns and all(inverse[var].hi <= int(span.hi) for var, span in left.items()) else None


def _digit_of(atom: Node) -> tuple[Node, int]:
    """(x, place), where `atom` is x // place, perhaps modulo something."""
    if atom.op is Op.MOD:
        atom = atom.args[0]
    is_shifted = atom.op is Op.FLOOR_DIV and atom.args[1].op is Op.CONST
    return (atom.args[0], int(atom.args[1])) if is_shifted else (atom, 1)
