"""Factoring: takes out of a short sum whatever several of its terms are multiplied by.

    Σ (scale * code[k] + offset) * x[k]    becomes    scale * Σ code[k] * x[k]  +  offset * Σ x[k]

The terms are those of a `hoist_factors` loop, written out one by one. Equal expressions are one node, so a factor is
common exactly if it occurs in more than one term. The last sum above doesn't depend on the row, so rows share it too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...ir import build
from ...ir.node import Node, Op, walk
from .integer_dots import as_dot_products


class Product(NamedTuple):
    """`common * own`, where None stands for 1."""

    common: Node | None
    own: Node | None


def factored_sum(terms: Sequence[Node], has_dot_products: bool) -> Node:
    uses = Counter(node for term in terms for node in walk((term,), lambda node: node.is_opaque))
    one = build.const(terms[0].dtype, 1)

    def expanded(node: Node, depth: int = 0) -> list[Product]:
        if uses[node] > 1:
            return [Product(node, None)]
        if node.op is Op.MUL and depth < 8:
            left, right = (expanded(arg, depth + 1) for arg in node.args)
            # Multiplying two sums out would turn (x - mean)² into a difference of large squares.
            if len(left) == 1 or len(right) == 1:
                return [Product(_times(a.common, b.common), _times(a.own, b.own)) for a in left for b in right]
        if node.op in (Op.ADD, Op.SUB) and depth and depth < 8 and any(uses[arg] > 1 for arg in node.args):
            left, right = (expanded(arg, depth + 1) for arg in node.args)
            return left + (right if node.op is Op.ADD else [Product(build.negate(a or one), b) for a, b in right])
        return [Product(None, node)]

    groups: dict[Node, list[Node]] = {}
    for common, own in (product for term in terms for product in expanded(term)):
        groups.setdefault(common or one, []).append(own or one)
    sums = [(has_dot_products and as_dot_products(parts)) or _sum(parts) for parts in groups.values()]
    return _sum([build.binary(Op.MUL, common, total) for common, total in zip(groups, sums)])


def _times(a: Node | None, b: Node | None) -> Node | None:
    return build.binary(Op.MUL, a, b) if a and b else a or b


def _sum(terms: Sequence[Node]) -> Node:
    return reduce(lambda a, b: build.binary(Op.ADD, a, b), terms)
