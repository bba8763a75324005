"""Which points of other Fields a stage reads, allowing for the conditions that each read is under."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Box, Interval, at_most, facts_of, greatest, least, union, unless_proven
from ...ir.node import Node, Op, index_type
from .fields import Field, Stage, nonempty

# Distinct conditions under which one expression is analysed before it is simply taken as always evaluated.
_MOST_CONTEXTS = 8


class Need(NamedTuple):
    box: Box
    active: Node  # the host condition under which the box is needed; it is then not empty


def needs_of(stage: Stage, ranges: Mapping[Node, Interval], active: Node) -> dict[Field, list[Need]]:
    """The needs of one stage, with its own writes counted among them."""
    everywhere = Bounds(ranges)
    contexts = {ix.TRUE: (everywhere, active)}
    boxes: dict[tuple[Field, Node], dict[Box, None]] = {}
    for call, condition in _guarded_calls(stage, everywhere):
        if condition not in contexts:
            possible = [ix.nonnegative(everywhere(fact).hi) for fact in facts_of(condition)]
            contexts[condition] = (Bounds(ranges, facts_of(condition)), build.all_of([active, *possible]))
        bounds, needed = contexts[condition]
        box = tuple(map(bounds, call.args))
        if condition is not ix.TRUE:
            plain = tuple(map(everywhere, call.args))
            narrowed = nonempty(span for span, whole in zip(box, plain) if span != whole)
            needed = build.all_of((needed, unless_proven(narrowed, facts_of(needed))))
        if needed is not ix.FALSE:
            boxes.setdefault((call.value[0], needed), {})[box] = None
    needs: dict[Field, list[Need]] = {}
    for (field, needed), group in boxes.items():
        needs.setdefault(field, []).append(Need(merge_boxes(group), needed))
    return needs


def _guarded_calls(stage: Stage, bounds: Bounds) -> Iterator[tuple[Node, Node]]:
    """Each call, with the index conditions of the selects and the `when` around it."""
    writes = stage.field.calls(stage.indices)[:1] if stage.number else ()
    taken = _index_part(stage.condition, bounds)
    stack = [(stage.condition, ix.TRUE), *[(node, taken) for node in (*writes, *stage.values)]]
    seen: dict[Node, set[Node]] = {}
    while stack:
        node, condition = stack.pop()
        conditions = seen.setdefault(node, set())
        if condition in conditions or ix.TRUE in conditions or condition is ix.FALSE or not node.is_opaque:
            continue
        if len(conditions) >= _MOST_CONTEXTS and node.op is not Op.CALL:
            condition = ix.TRUE
        conditions.add(condition)
        if node.op is Op.CALL:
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


def merge_boxes(boxes: Iterable[Box]) -> Box:
    return tuple(map(union, zip(*boxes)))


def covers(outer: Box, inner: Box) -> bool:
    return all(at_most(a.lo, b.lo) and at_most(b.hi, a.hi) for a, b in zip(outer, inner))


def hull(needs: list[Need]) -> Need:
    """One need that covers them all, in which each counts only for the calls that have it."""
    grouped: dict[Node, list[Box]] = {}
    for need in needs:
        grouped.setdefault(need.active, []).append(need.box)
    kept: list[tuple[Box, list[Node]]] = []
    for active in sorted(grouped, key=lambda condition: len(build.conjuncts(condition))):
        box = merge_boxes(grouped[active])
        if not any(build.all_of([active, *parts]) is active and covers(other, box) for other, parts in kept):
            kept.append((box, build.conjuncts(active)))
    common = [part for part in kept[0][1] if all(part in parts for _, parts in kept)]
    extras = [build.all_of(part for part in parts if part not in common) for _, parts in kept]

    def end(options: tuple[Node, ...], upper: bool) -> Node:
        if len(set(options)) == 1:
            return options[0]
        sure = next((option for option, extra in zip(options, extras) if extra is ix.TRUE), None)
        absent = sure or ix.const(index_type.min if upper else index_type.max)
        found = reduce(greatest if upper else least, [build.select(e, o, absent) for o, e in zip(options, extras)])
        # With no need at all the end must still be near zero, or a guard that compares with it would overflow.
        return found if sure else build.select(build.any_of(extras), found, ix.const(-upper))

    spans = [tuple(zip(*dimension)) for dimension in zip(*[box for box, _ in kept])]
    box = tuple(Interval(end(los, False), end(his, True)) for los, his in spans)
    return Need(box, build.all_of([*common, build.any_of(extras)]))
