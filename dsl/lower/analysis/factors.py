"""Groups the factors of a sum of products into the two operands of a matrix product."""

from __future__ import annotations

from functools import partial, reduce

from ...ir import build
from ...ir.node import Node, Op
from .algorithm import Stage

_MOST_FACTORS = 16


def two_factors(stage: Stage, product: Node) -> tuple[Node, Node]:
    """The two operands of `product`, each of which should have an axis that the other lacks.

    They are the two that were written, unless only another grouping achieves that. `a[i, k] * b[k, j] * w[k]` is
    written as `(a * b) * w`, and becomes `(a * w) * b`.
    """
    pure = frozenset(axis.var for axis in stage.axes if not axis.reduction)

    def are_separate(a: Node, b: Node) -> bool:
        return bool((a.free - b.free) & pure and (b.free - a.free) & pure)

    written = product.args[0], product.args[1]
    factors, pending = list[Node](), list(written[::-1])
    while pending and len(factors) + len(pending) <= _MOST_FACTORS:
        factor = pending.pop()
        if factor.op is Op.MUL:
            pending += factor.args[::-1]
        else:
            factors.append(factor)
    if pending or are_separate(*written):
        return written
    widest = max((factor.free & pure for factor in factors), key=len)
    groups = [[factor for factor in factors if (factor.free & pure <= widest) is inside] for inside in (True, False)]
    if not groups[1]:
        return written
    a, b = (reduce(partial(build.binary, Op.MUL), group) for group in groups)
    return (a, b) if are_separate(a, b) else written
