"""The region required: which points of each Function one stage reads.

    out[x] = select(x < N, a[x], b[x - N]),  for x in [0, N + M - 1]

    requires  a over [0, N - 1], if N > 0;  and  b over [0, M - 1], if M > 0

A read counts only where the index conditions around it hold, which is what makes a concatenation legal.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Box, Interval, covers, merge_boxes, nonempty
from ...ir.expressions import Call
from ...ir.node import Node, Op, index_type
from ...ir.prover import at_most, facts_of, greatest, least, unless_proven
from .algorithm import Function, Stage

# Distinct conditions under which one expression is analysed before it is simply taken as always evaluated.
_MOST_CONTEXTS = 8


class RequiredRegion(NamedTuple):
    box: Box
    is_needed: Node  # the host condition under which the box is needed; it is then not empty


def required_regions(stage: Stage, ranges: Mapping[Node, Interval], runs: Node) -> dict[Function, list[RequiredRegion]]:
    """What a stage requires as its variables cover `ranges`, in calls where it `runs`. An update's writes count too."""
    everywhere = Bounds(ranges)
    contexts = {ix.TRUE: (everywhere, runs)}
    boxes: dict[tuple[Function, Node], dict[Box, None]] = {}
    for call, condition in guarded_calls(stage, everywhere):
        if condition not in contexts:
            possible = [ix.nonnegative(everywhere(fact).hi) for fact in facts_of(condition)]
            contexts[condition] = (Bounds(ranges, facts_of(condition)), build.all_of([runs, *possible]))
        bounds, needed = contexts[condition]
        box = tuple(map(bounds, call.args))
        if condition is not ix.TRUE:
            plain = tuple(map(everywhere, call.args))
            narrowed = nonempty(span for span, whole in zip(box, plain) if span != whole)
            needed = build.all_of((needed, unless_proven(narrowed, facts_of(needed))))
        if needed is not ix.FALSE:
            boxes.setdefault((call.callee, needed), {})[box] = None
    regions: dict[Function, list[RequiredRegion]] = {}
    for (function, needed), group in boxes.items():
        regions.setdefault(function, []).append(RequiredRegion(merge_boxes(group), needed))
    return regions


def guarded_calls(stage: Stage, bounds: Bounds) -> Iterator[tuple[Call[Function], Node]]:
    """Each call, with the index conditions of the selects and the `when` around it."""
    writes = stage.function.calls(stage.indices)[:1] if stage.number else ()
    taken = _index_part(stage.condition, bounds)
    stack = [(stage.condition, ix.TRUE), *[(node, taken) for node in (*writes, *stage.values)]]
    seen: dict[Node, set[Node]] = {}
    while stack:
        node, condition = stack.pop()
        conditions = seen.setdefault(node, set())
        if condition in conditions or ix.TRUE in conditions or condition is ix.FALSE or not node.is_opaque:
            continue
        if len(conditions) >= _MOST_CONTEXTS and not isinstance(node, Call):
            condition = ix.TRUE
        conditions.add(condition)
        if isinstance(node, Call):
            yield node, condition
        if node.op is Op.SELECT:
            test, if_true, if_false = node.args
            stack.append((test, condition))
            for arm, holds in ((if_true, test), (if_false, build.invert(test))):
                if arm.is_opaque:
                    stack.append((arm, build.all_of((condition, _index_part(holds, bounds)))))
        else:
            stack += [(arg, condition) for arg in node.args]


def _index_part(condition: Node, bounds: Bounds) -> Node:
    """The bounds on indices that `condition` implies. Of `x < 0 | x > 0`, only one side may be possible."""
    implied = []
    for part in build.conjuncts(condition):
        options = build.junction_parts(Op.OR, part)
        if len(options) > 1:
            options = [o for o in options if o.op is not Op.NONNEGATIVE or not at_most(bounds(o.args[0]).hi, -1)]
        if len(options) <= 1 and all(option.op in (Op.NONNEGATIVE, Op.CONST) for option in options):
            implied.append(build.any_of(options))
    return build.all_of(implied)


def bounding_region(regions: list[RequiredRegion]) -> RequiredRegion:
    """The smallest box around these regions, in which each counts only in the calls that need it.

    A region that a call doesn't need may have any bounds at all, such as those of an empty array. So each end of the
    result is a minimum or maximum over `select(is needed, its end, something that can't win)`.
    """
    grouped: dict[Node, list[Box]] = {}
    for region in regions:
        grouped.setdefault(region.is_needed, []).append(region.box)
    # Drop each box that another covers in all the calls that need it. The others are kept with their conditions.
    kept: list[tuple[Box, list[Node]]] = []
    for needed in sorted(grouped, key=lambda condition: len(build.conjuncts(condition))):
        box = merge_boxes(grouped[needed])
        if not any(build.all_of([needed, *parts]) is needed and covers(other, box) for other, parts in kept):
            kept.append((box, build.conjuncts(needed)))
    common = [part for part in kept[0][1] if all(part in parts for _, parts in kept)]
    extras = [build.all_of(part for part in parts if part not in common) for _, parts in kept]

    def end(options: tuple[Node, ...], upper: bool) -> Node:
        if len(set(options)) == 1:
            return options[0]
        sure = next((option for option, extra in zip(options, extras) if extra is ix.TRUE), None)
        absent = sure or ix.const(index_type.min if upper else index_type.max)
        found = reduce(greatest if upper else least, [build.select(e, o, absent) for o, e in zip(options, extras)])
        # If none is needed, the end must still be near zero, or a guard that compares with it would overflow.
        return found if sure else build.select(build.any_of(extras), found, ix.const(-1 if upper else 0))

    spans = [tuple(zip(*dimension)) for dimension in zip(*[box for box, _ in kept])]
    box = tuple(Interval(end(los, False), end(his, True)) for los, his in spans)
    return RequiredRegion(box, build.all_of([*common, build.any_of(extras)]))
