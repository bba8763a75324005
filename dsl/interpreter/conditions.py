"""What the selects around a read say of its indices, where their types alone would give too wide a box."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..frontend.func import Definition
from ..ir.node import Node, Op, walk
from .intervals import Interval, intervals

Test = tuple[Node, bool]  # a condition, and whether it holds


def tests_around(definition: Definition) -> dict[Node, frozenset[Test]]:
    """For each node, the comparisons whose outcome is known wherever its value matters."""
    known = dict.fromkeys((*definition.indices, *definition.values), _implied(definition.condition, True))
    known[definition.condition] = frozenset()
    for node in reversed(list(walk(definition.expressions))):
        for position, arg in enumerate(node.args):
            is_arm = node.op is Op.SELECT and position > 0
            tests = known[node] | _implied(node.args[0], position == 1) if is_arm else known[node]
            known[arg] = known.get(arg, tests) & tests
    return known


def _implied(condition: Node, holds: bool) -> frozenset[Test]:
    found, pending = set(), [(condition, holds)]
    while pending:
        node, holds = test = pending.pop()
        if test not in found and (node.op is Op.NOT or node.op is (Op.AND if holds else Op.OR)):
            pending += [(arg, holds != (node.op is Op.NOT)) for arg in node.args]
        found.add(test)
    return frozenset(test for test in found if test[0].op in (Op.LT, Op.LE))


def narrowed(index: Node, ends: Interval, tests: Iterable[Test], leaf: Callable[[Node], Interval]) -> Interval:
    lo, hi = ends
    for comparison, holds in tests:
        low, high = comparison.args if holds else comparison.args[::-1]
        if index is low:
            hi = min(hi, intervals([high], leaf)[high][1])
        elif index is high:
            lo = max(lo, intervals([low], leaf)[low][0])
    return lo, hi
