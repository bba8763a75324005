"""Reverse mode within one expression: from the adjoints of its values to those of the reads and Params in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

from ..frontend.expr import Expr, cast
from ..frontend.math import isnan
from ..ir.expressions import Call, Const, MathCall, ParamRef
from ..ir.node import Node, Op, walk
from .derivatives import ALWAYS_FINITE, DERIVATIVES, PIECEWISE_CONSTANT
from .terms import (
    adjoint_type,
    choice,
    conjunction,
    disjunction,
    guarded,
    negation,
    reads_data,
    refusal,
    split_conjunction,
    total,
    zero,
)

# A node that is used under more sets of index conditions than this is differentiated once, under their union.
_MOST_CONTEXTS = 8
_ADVICE = {"while_loop": "write its steps as an update under pu.when, or as a pu.fold"}


class GuardedValue(NamedTuple):
    """`value` where all the `guards` hold, and zero elsewhere.

    The guards are the conditions of the selects around a node. They stay apart from the value, rather than being
    multiplied in, because an arm that isn't taken may be NaN or out of bounds.
    """

    guards: tuple[Node, ...]
    value: Node


def backpropagate(
    seeds: Sequence[tuple[Node, Node]], active: Set[Any], where: str, may_overflow: bool = False
) -> Iterator[tuple[Node, GuardedValue]]:
    """The adjoint of each read and Param that is `active`, given (expression, its adjoint) pairs.

    Where the seeds are zero, so are the results, even if a derivative is infinite or NaN. That takes a test, which is
    left out for plain arithmetic, unless the caller says that its operands `may_overflow`.
    """

    def is_active(node: Node) -> bool:
        return node.dtype.is_float and not active.isdisjoint(node.free)

    pending: dict[Node, list[GuardedValue]] = {}
    for root, seed in seeds:
        pending.setdefault(root, []).append(GuardedValue((), seed))
    nodes = list(walk(pending, is_active))
    is_unused = conjunction((Expr(seed) == 0).node for _, seed in seeds)
    for node in reversed(nodes):
        for adjoint in _merged(pending.pop(node, [])):
            if not isinstance(node, Call | ParamRef):
                for operand, guards, part in _operand_adjoints(node, Expr(adjoint.value), where):
                    if is_active(operand):
                        guards = tuple(dict.fromkeys((*adjoint.guards, *guards)))
                        pending.setdefault(operand, []).append(GuardedValue(guards, part.node))
            elif (node.callee if isinstance(node, Call) else node) in active:
                value = adjoint.value
                if may_overflow or any(map(_is_singular, walk((value,)))):
                    value = choice(conjunction((is_unused, isnan(Expr(value)).node)), zero(value.dtype), value)
                yield node, GuardedValue(adjoint.guards, value)


def _is_singular(node: Node) -> bool:
    if isinstance(node, MathCall):
        return node.dtype.is_float and node.name not in ALWAYS_FINITE | PIECEWISE_CONSTANT
    return node.op is Op.DIV and not isinstance(node.args[1], Const)


def _merged(adjoints: list[GuardedValue]) -> list[GuardedValue]:
    """Sums the adjoints from a node's uses. Those under different index conditions stay apart, to stay in bounds."""
    groups: dict[frozenset[Node], list[GuardedValue]] = {}
    for adjoint in adjoints:
        groups.setdefault(frozenset(guard for guard in adjoint.guards if not reads_data(guard)), []).append(adjoint)
    return [_summed(group) for group in (groups.values() if len(groups) <= _MOST_CONTEXTS else [adjoints])]


def _summed(adjoints: list[GuardedValue]) -> GuardedValue:
    common = [guard for guard in adjoints[0].guards if all(guard in other.guards for other in adjoints)]
    own = [[guard for guard in adjoint.guards if guard not in common] for adjoint in adjoints]
    is_used = disjunction(guarded(guards, conjunction(())) for guards in own)
    value = total(guarded(guards, adjoint.value) for guards, adjoint in zip(own, adjoints))
    return GuardedValue((*common, *split_conjunction(is_used)), value)


def _operand_adjoints(node: Node, d: Expr, where: str) -> Iterator[tuple[Node, tuple[Node, ...], Expr]]:
    """Each operand, with any further guards and its adjoint, given the node's adjoint `d`."""
    args, wide = node.args, adjoint_type(node.dtype)
    y, operands = cast(wide, Expr(node)), [_widened(arg) for arg in args]
    match node.op:
        case Op.ADD | Op.SUB:
            yield args[0], (), d
            yield args[1], (), d if node.op is Op.ADD else -d
        case Op.NEG:
            yield args[0], (), -d
        case Op.MUL:
            yield args[0], (), d * operands[1]
            yield args[1], (), d * operands[0]
        case Op.DIV:
            yield args[0], (), d / operands[1]
            yield args[1], (), -(d / operands[1]) * y
        case Op.MIN | Op.MAX:
            # The first operand wins a tie, so that pu.clamp passes the gradient on at its limits.
            a, b = map(Expr, args)
            second_wins = (b < a if node.op is Op.MIN else a < b).node
            yield args[0], (negation(second_wins),), d
            yield args[1], (second_wins,), d
        case Op.SELECT:
            yield args[1], split_conjunction(args[0]), d
            yield args[2], split_conjunction(negation(args[0])), d
        case Op.EFFECT:
            yield args[0], (), d
        case Op.CAST:
            yield args[0], (), cast(adjoint_type(args[0].dtype), d)
        case Op.MATH if isinstance(node, MathCall) and node.name in PIECEWISE_CONSTANT:
            pass
        case Op.MATH if isinstance(node, MathCall) and node.name in DERIVATIVES:
            for arg, derivative in zip(args, DERIVATIVES[node.name](y, *operands)):
                if isinstance(derivative, Expr):
                    yield arg, (), d * derivative
                elif derivative == 1:
                    yield arg, (), d
        case _:
            name = node.name if isinstance(node, MathCall) else node.op.name.lower()
            raise refusal(where, f"pu.{name}", _ADVICE.get(name, "compute that value in another way, or pass it in"))


def _widened(node: Node) -> Expr:
    if not node.dtype.is_float:
        return Expr(node)
    return cast(adjoint_type(node.dtype), node.value if isinstance(node, Const) else Expr(node))
