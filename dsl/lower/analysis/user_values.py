"""Tells `ValueBounds` what only the front end knows: the ranges of RVars and sizes, and the values of Funcs."""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.dtypes import i32, i64

from ...frontend.func import Func
from ...frontend.sources import Constant, Source
from ...frontend.variables import is_host_expression
from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Interval, ValueBounds
from ...ir.effects import notices_in
from ...ir.expressions import Call, RVarRef, calls_in
from ...ir.node import Node, Op
from .tested_indices import clamp_in_selects


def bounds_of_user_values(host_index: Callable[[Node], Node]) -> ValueBounds:
    """`host_index` turns a user's expression of sizes and Params into an index."""

    def exact(node: Node) -> Interval | None:
        if isinstance(node, RVarRef):
            start = host_index(node.start)
            return Interval(start, ix.maximum(ix.add(start, host_index(node.extent), -1), start))
        is_exact = node.dtype in (i32, i64) or (node.op is Op.PARAM and node.dtype.is_integer)
        if is_exact and all(isinstance(item, Node) for item in node.free) and is_host_expression(node):
            return Interval(host_index(node), host_index(node))
        return None

    return ValueBounds(exact, _possible_values)


def _possible_values(call: Call[Source]) -> list[Node]:
    """Expressions whose ranges cover all that `call` can give, or none if that is unknown."""
    source = call.callee
    if isinstance(source, Constant):
        return [build.const(source.dtype, extreme) for extreme in source.integer_range() or ()]
    if not isinstance(source, Func) or source.fold is not None:
        return []
    options, pending = [], [definition.values[call.component] for definition in source.definitions]
    while pending:
        value = pending.pop()
        if source not in value.free:
            options.append(clamp_in_selects(value) if notices_in((value,)) else value)
        elif value.op is Op.SELECT:
            pending += value.args[1:]
        elif not isinstance(value, Call):
            # The Func's own earlier values have no known range yet, but a clamp around them still counts.
            own = [each for each in calls_in((value,)) if each.callee is source]
            unknown: dict[Node, Node] = {each: build.local("earlier", each.dtype) for each in own}
            options.append(build.substitution_as_written(unknown)(value))
        elif (value.callee, value.component) != (source, call.component):  # Keeping its old value adds nothing.
            return []
    return options
