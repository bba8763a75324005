"""Rewrites ragged RVars, whose start or extent depends on data, in terms of ordinary ones.

The ordinary RVar counts up to the ragged one's `max`, and a condition skips the steps past the real extent:

    total[y] += a[k],  for k = RVar("k", count[y], start=first[y], max=M)

    becomes    total[y] += when(k < trip_count(count[y]), a[clamp(first[y] + k, 0, N - 1)]),  for k = RVar("k", M)

So bounds inference and memory see only `max`. `trip_count` marks the extent, so that loops can end there.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from pumice.runtime.dtypes import bool_, i32

from ..ir.build import Rewriter, const, substitution_as_written
from ..ir.expressions import Call, Reduce, RVarRef
from ..ir.index import TRUE
from ..ir.node import Node, Op, make, walk
from .expr import Expr, ExprLike, cast, clamp
from .sources import Source


class RaggedRewriter:
    """Calling it rewrites one of a definition's expressions."""

    def __init__(self) -> None:
        self._rewrite = Rewriter(self._rule)

    def __call__(self, node: Node) -> Node:
        return self._rewrite(node)

    def condition(self, rvars: Iterable[RVarRef], others: Iterable[Node] = ()) -> Node:
        """The condition under which a step of these RVars is taken, and `others` hold too."""
        parts = [
            make(Op.LT, bool_, (rvar.counter, trip_count(Expr(self(rvar.extent))).node))
            for rvar in rvars
            if rvar.counter is not None
        ]
        parts += [each for each in others if each is not TRUE]
        return reduce(lambda a, b: make(Op.AND, bool_, (a, b)), parts) if parts else TRUE

    def inside(self, indices: Iterable[Node], extents: Iterable[Node]) -> list[Node]:
        """The conditions under which those of these indices that step raggedly are inside a shape."""
        found = []
        for index, extent in zip(indices, extents):
            if steps_raggedly(index):
                at = Expr(self(index))
                found.append(((at >= 0) & (at < Expr(extent))).node)
        return found

    def _rule(self, node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, RVarRef) and node.counter is not None:
            return _from_start(self(node.start), node.counter)
        if isinstance(node, Call):
            return with_indices_clamped(node, args, map(steps_raggedly, node.args))
        if isinstance(node, Reduce) and any(rvar.counter for rvar in node.rvars):
            result = node.over(counters(node.rvars), args, self.condition(node.rvars))
            is_position = node.kind.startswith("arg") and node.component
            if is_position and (rvar := node.rvars[node.component - 1]).counter is not None:
                # The start may depend on earlier RVars, which are now at their own best steps.
                best = {
                    each: Reduce(result.kind, result.args, result.rvars, i32, n)
                    for n, each in enumerate(result.rvars, 1)
                }
                return _from_start(substitution_as_written(dict[Node, Node](best.items()))(self(rvar.start)), result)
            return result
        return node.with_args(args)


def trip_count(extent: ExprLike) -> Expr:
    """`extent` itself. In an update's condition, `k < trip_count(extent)` lets the loop over `k` end there."""
    return Expr(make(Op.TRIP_COUNT, i32, (cast(i32, extent).node,)))


def counters(rvars: Iterable[RVarRef]) -> tuple[RVarRef, ...]:
    return tuple(rvar.counter or rvar for rvar in rvars)


def ragged_rvars(roots: Iterable[Node]) -> set[RVarRef]:
    """Those that these expressions use, also through the bounds of others."""
    found: set[RVarRef] = set()
    pending = list(roots)
    while pending:
        used = {rvar for node in walk(pending) for rvar in (node.rvars if isinstance(node, Reduce) else (node,))}
        new = [rvar for rvar in used - found if isinstance(rvar, RVarRef) and rvar.counter is not None]
        found.update(new)
        pending = [bound for rvar in new for bound in (rvar.start, rvar.extent)]
    return found


def steps_raggedly(index: Node) -> bool:
    """Whether the index is arithmetic on a ragged RVar. One that is read from an array is the user's to bound."""
    return any(map(_is_ragged, walk((index,), lambda node: not isinstance(node, Call | Reduce))))


def with_indices_clamped(call: Call[Source], indices: tuple[Node, ...], wanted: Iterable[bool]) -> Node:
    """The call at these indices, with the `wanted` ones kept inside its callee's shape, if that has one."""
    if (extents := call.callee.extents) is not None:
        indices = tuple(
            clamp(Expr(index), 0, Expr(extent) - 1).node if is_wanted else index
            for index, extent, is_wanted in zip(indices, extents, wanted)
        )
    return call.with_args(indices)


def _is_ragged(node: Node) -> bool:
    return isinstance(node, RVarRef) and node.counter is not None


def _from_start(start: Node, steps: Node) -> Node:
    return steps if start is const(i32, 0) else make(Op.ADD, i32, (start, steps))
