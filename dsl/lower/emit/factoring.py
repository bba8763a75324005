"""Factoring: takes out of a short sum whatever several of its terms are multiplied by.

    Σ (scale * code[k] + offset) * x[k]    becomes    scale * Σ code[k] * x[k]  +  offset * Σ x[k]

The terms are those of a `hoist_factors` loop, written out one by one. Equal expressions are one node, so a factor is
common exactly if it occurs in more than one term. The last sum above doesn't depend on the row, so rows share it too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

from ...ir import build
from ...ir.node import Node, Op, walk
from .code_products import with_unrounded_weight
from .half_products import as_half_products
from .integer_dots import as_dot_products

_DEEPEST = 8  # How far into a term common factors are looked for.


class Product(NamedTuple):
    """`common * own`, where None stands for 1."""

    common: Node | None
    own: Node | None


def factored_sum(terms: Sequence[Node], features: Collection[str]) -> Node:
    packed_forms = [as_dot_products] if "integer_dot" in features else []
    given, terms = list(terms), list(map(with_unrounded_weight, terms))
    if terms != given and "float16" in features:
        packed_forms.append(as_half_products)
    uses = Counter(node for term in terms for node in walk((term,), lambda node: node.is_opaque))
    one = build.const(terms[0].dtype, 1)

    def expanded(node: Node, depth: int = 0) -> list[Product]:
        if uses[node] > 1:
            return [Product(node, None)]
        if node.op is Op.MUL and depth < _DEEPEST:
            left, right = (expanded(arg, depth + 1) for arg in node.args)
            # Multiplying two sums out would turn (x - mean)² into a difference of large squares.
            if len(left) == 1 or len(right) == 1:
                return [Product(_times(a.common, b.common), _times(a.own, b.own)) for a in left for b in right]
        # A constant stays with its code, whose conversion adds it for free.
        has_offset = any(uses[arg] > 1 and arg.op is not Op.CONST for arg in node.args)
        if node.op in (Op.ADD, Op.SUB) and 0 < depth < _DEEPEST and has_offset:
            left, right = (expanded(arg, depth + 1) for arg in node.args)
            return left + (right if node.op is Op.ADD else [Product(build.negate(a or one), b) for a, b in right])
        return [Product(None, node)]

    groups: dict[Node, list[Node]] = {}
    for common, own in (product for term in terms for product in expanded(term)):
        groups.setdefault(common or one, []).append(own or one)
    sums = [
        next(filter(None, (form(parts) for form in packed_forms)), None) or _sum(parts) for parts in groups.values()
    ]
    return _sum([build.binary(Op.MUL, common, total) for common, total in zip(groups, sums)])


def _times(a: Node | None, b: Node | None) -> Node | None:
    return build.binary(Op.MUL, a, b) if a and b else a or b


def _sum(terms: Sequence[Node]) -> Node:
    return reduce(lambda a, b: build.binary(Op.ADD, a, b), terms)
