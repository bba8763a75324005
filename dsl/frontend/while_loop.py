"""Loops that each point runs for itself, for as long as a condition holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pumice.runtime.dtypes import bool_, i32

from ..ir.build import Rewriter, const
from ..ir.expressions import Call, Carried, Reduce, RVarRef, While
from ..ir.node import Node, Op, make
from ..ir.reducers import initial_values, reduction_step
from .carried import ValueTypes
from .expr import Expr, ExprLike, clamp, condition_node
from .location import definition_error
from .promotion import converted
from .ragged import with_indices_clamped
from .variables import size_node


def while_loop(
    condition: Callable[..., ExprLike], body: Callable[..., Any], init: Any, max_steps: ExprLike | str
) -> Any:
    """Starts from the values `init`, and replaces them with `body(*values)` for as long as `condition(*values)` holds.

    It takes at most `max_steps` steps, and gives the final values: a tuple if `init` is one.
    """
    if not callable(condition) or not callable(body):
        raise definition_error("pu.while_loop takes two functions of the values: a condition, and then the body")
    types = ValueTypes.of(init, "pu.while_loop")
    initial, limit = types.nodes(init, "init"), size_node(max_steps, "max_steps")
    carried = types.new_symbols("value")
    current = types.expressions(carried)
    following = types.nodes(body(*current), "the loop's body")
    continues = condition_node(condition(*current), "pu.while_loop")
    return types.packed(_loop(carried, limit, continues, initial, following))


def _loop(
    carried: tuple[Carried, ...], limit: Node, continues: Node, initial: tuple[Node, ...], following: tuple[Node, ...]
) -> tuple[Node, ...]:
    """A reduction that uses the loop's values can't become a Func of its own, so it becomes an inner loop."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        return rewrite(_as_loops(node)) if isinstance(node, Reduce) else node.with_args(args)

    rewrite = Rewriter(rule, frozenset(carried), opaque=Op.REDUCE)
    args = (limit, rewrite(continues), *initial, *map(rewrite, following))
    return tuple(While(carried, args, component) for component in range(len(carried)))


def _as_loops(reduction: Reduce) -> Node:
    def nested(rvars: tuple[RVarRef, ...], totals: tuple[Node, ...], steps: dict[Node, Node]) -> tuple[Node, ...]:
        at_step = _at(steps)
        if not rvars:
            return reduction_step(reduction, totals, tuple(map(at_step, reduction.terms)), tuple(steps.values()))
        rvar, counter = rvars[0], Carried(rvars[0].name, i32)
        running = tuple(Carried("total", total.dtype) for total in totals)
        start, extent = (Expr(converted(at_step(each), i32)) for each in (rvar.start, rvar.extent))
        position = start + Expr(counter)
        if rvar.counter is None:  # The clamp changes nothing, but tells bounds inference the range.
            position = clamp(position, start, start + extent - 1)
        following = (Expr(counter) + 1).node, *nested(rvars[1:], running, steps | {rvar: position.node})
        continues, limit = make(Op.LT, bool_, (counter, extent.node)), (rvar.counter or rvar).extent
        return _loop((counter, *running), limit, continues, (const(i32, 0), *totals), following)[1:]

    return nested(reduction.rvars, initial_values(reduction), {})[reduction.component]


def _at(steps: dict[Node, Node]) -> Rewriter:
    """Puts in a position for each of these RVars. As elsewhere, a ragged one stays inside the arrays that it reads."""
    ragged = {rvar for rvar in steps if isinstance(rvar, RVarRef) and rvar.counter}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Call):
            return with_indices_clamped(node, args, [not ragged.isdisjoint(index.free) for index in node.args])
        if isinstance(node, Reduce):
            return at_step(_as_loops(node))
        return node.with_args(args)

    at_step = Rewriter(rule, frozenset(steps), known=steps, opaque=Op.REDUCE)
    return at_step
