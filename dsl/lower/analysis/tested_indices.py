"""Gives a data-dependent index the range that a condition around it states.

In `select((i >= 0) & (i < n), table[i], 0)`, clamping `i` changes no result, and tells bounds inference what it needs.
The same goes for the value of a `pu.require`, since the call fails wherever the clamp would change it.
These functions work on the user's own expressions.
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import bool_

from ...frontend.func import Definition
from ...frontend.sources import Source
from ...frontend.variables import is_host_expression
from ...ir import build
from ...ir.effects import Effect, notices_in
from ...ir.expressions import Call, Carried, While, calls_in
from ...ir.node import Node, Op, make, walk

# Operations whose result has a range of its own, so that what is under them needs none.
_BOUNDING = (Op.MIN, Op.MAX, Op.MOD, Op.AND, Op.CALL)
_NOT_ON_INDICES = (Op.XOR, Op.SHL, Op.SHR, Op.BITCAST, Op.WHILE_LOOP)


def with_tested_indices_clamped(func: Source, definition: Definition) -> Definition:
    """Clamps the indices in the arms of each select, and all those of an update under `pu.when`."""
    calls = calls_in(definition.expressions)
    indices = (*definition.indices, *[index for call in calls for index in call.args])
    if not notices_in(definition.expressions) and not any(map(_is_data, indices)):
        return definition
    condition = clamp_in_selects(definition.condition)
    limits = _limits(condition, True)
    parts = (func.calls(definition.indices)[0], *definition.values)
    written, *values = [_in_indices(clamp_in_selects(part), limits) for part in parts]
    if reducer := definition.reducer:
        reducer = replace(reducer, terms=tuple(_in_indices(clamp_in_selects(term), limits) for term in reducer.terms))
    return replace(definition, indices=written.args, values=tuple(values), condition=condition, reducer=reducer)


def clamp_in_selects(root: Node) -> Node:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op is Op.SELECT:
            arms = [(arm, _limits(args[0], holds)) for arm, holds in zip(args[1:], (True, False))]
            args = (args[0], *[limits.get(arm) or _in_arm(arm, limits) for arm, limits in arms])
        if isinstance(node, Effect) and node.notice.kind == "require":
            limits = _limits(args[1], False)
            args = (limits.get(args[0]) or _in_indices(_clamped(args[0], limits), limits), *args[1:])
        if isinstance(node, While):
            count, limits = len(node.carried), _limits(args[1], True)
            args = (*args[:-count], *[_in_indices(following, limits) for following in args[-count:]])
        return node.with_args(args)

    return build.Rewriter(rule)(root)


def _is_data(node: Node) -> bool:
    """Whether this is more than index arithmetic: it reads an array, or goes through floats, bits or a loop."""
    if any(isinstance(item, Source | Carried) for item in node.free):
        return True
    return bool(node.args) and any(each.dtype.is_float or each.op in _NOT_ON_INDICES for each in walk((node,)))


def _limits(condition: Node, holds: bool) -> dict[Node, Node]:
    """For each integer of data that the condition compares with sizes, that integer clamped to where it `holds`."""
    clamped: dict[Node, Node] = {}
    pending, seen = [(condition, holds)], set()
    while pending:
        test, holds = item = pending.pop()
        if item in seen or test.dtype is not bool_:
            continue
        seen.add(item)
        if test.op is Op.NOT or test.op is (Op.AND if holds else Op.OR):
            pending += [(arg, holds ^ (test.op is Op.NOT)) for arg in test.args]
        elif test.op in (Op.LT, Op.LE) and (dtype := test.args[0].dtype).is_integer:
            low, high = test.args if holds else test.args[::-1]
            gap = build.const(dtype, int((test.op is Op.LT) == holds))
            for data, bound, op, step in ((low, high, Op.MIN, Op.SUB), (high, low, Op.MAX, Op.ADD)):
                if _is_data(data) and is_host_expression(bound):
                    limit = build.binary(step, bound, gap)
                    inner = clamped.get(data, data)
                    # The lower limit goes outermost, as in pu.clamp, so that an empty range gives no negative index.
                    if op is Op.MIN and inner is not data and inner.op is Op.MAX:
                        clamped[data] = make(Op.MAX, dtype, (make(op, dtype, (inner.args[0], limit)), inner.args[1]))
                    else:
                        clamped[data] = make(op, dtype, (inner, limit))
    return clamped


def _in_arm(arm: Node, limits: dict[Node, Node]) -> Node:
    """An arm whose range is empty is never chosen. Saying so tells bounds inference that it may read an empty array."""
    clamped = _in_indices(arm, limits)
    indices = set(walk(index for call in calls_in((arm,)) for index in call.args)) if limits else ()
    for limit in [limit for data, limit in limits.items() if data in indices]:
        if limit.op is Op.MAX and limit.args[0].op is Op.MIN and is_host_expression(upper := limit.args[0].args[1]):
            has_room = build.binary(Op.LE, limit.args[1], upper)
            clamped = build.select(has_room, clamped, build.const(arm.dtype, 0))
    return clamped


def _in_indices(root: Node, limits: dict[Node, Node]) -> Node:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Call):
            args = tuple(_clamped(index, limits) for index in args)
        return node.with_args(args)

    return build.Rewriter(rule)(root) if limits else root


def _clamped(index: Node, limits: dict[Node, Node]) -> Node:
    bounded = {node: node for node in walk((index,)) if node.op in _BOUNDING} if limits else {}
    rewrite = build.substitution_as_written(bounded | limits)
    return rewrite(index) if limits else index
