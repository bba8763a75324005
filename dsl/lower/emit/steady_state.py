"""Index-set splitting of a tile's main loop, whose length only the call knows, into a steady state and a tail.

Only the last K-tiles can overhang the sum, but every iteration would test each element that it stages:

    for t in ceil(K / 64):                               for t in K // 64:
        stage(a[64*t + k] if 64*t + k < K)       ->          stage(a[64*t + k])
                                                         for the other t:
                                                             stage(a[64*t + k] if 64*t + k < K)

The steady state ends where the first of these tests could fail. The host computes that, so all threads agree on it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op, index_type
from ...ir.statements import Body, For, LoopKind, Statement, map_bodies, map_expressions


def with_steady_state(body: Body) -> Body:
    """Splits the outermost serial loops."""
    result: list[Statement] = []
    for each in body:
        if isinstance(each, For) and each.kind is LoopKind.SERIAL:
            result += _split(each)
        else:
            result.append(map_bodies(each, with_steady_state))
    return tuple(result)


def _split(loop: For) -> Body:
    if not loop.extent.is_host or loop.extent.op is Op.CONST:
        return (loop,)
    tightest: dict[tuple[Node, int], int] = {}  # The least constant among the margins that differ in nothing else.

    def assume(margin: Node) -> bool:
        """Ends the steady state before `margin` can become negative, if the host can tell when that is."""
        if (bound := _lower_bound(margin, loop.var)) is not None:
            (varying, constant), fall = ix.split_constant(bound[0]), bound[1]
            tightest[varying, fall] = min(constant, tightest.get((varying, fall), constant))
        return bound is not None

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.NONNEGATIVE and assume(args[0]):
            return ix.TRUE
        if node.op is Op.MIN and node.dtype is index_type and args[0].is_host != args[1].is_host:
            limit, moving = args if args[0].is_host else args[::-1]
            return moving if assume(ix.sub(limit, moving)) else None
        return None

    steady_body = map_expressions(loop.body, build.Rewriter(rule, frozenset((loop.var,))))
    if not tightest:
        return (loop,)
    counts = [ix.floordiv(ix.add(varying, constant + fall), fall) for (varying, fall), constant in tightest.items()]
    steady = ix.maximum(reduce(ix.minimum, counts, loop.extent), 0)
    rest = ix.sub(loop.extent, steady)
    late = ix.variable(loop.var.name, rest, loop.var.depth)
    # The minimum changes no value, but keeps the step's known range as narrow as it was.
    step = ix.minimum(ix.add(steady, late), loop.var.hi)
    tail = For(late, rest, map_expressions(loop.body, build.substitution({loop.var: step})), stays_rolled=True)
    return replace(loop, extent=steady, body=steady_body), tail


def _lower_bound(margin: Node, var: Node) -> tuple[Node, int] | None:
    """A host expression `start` and a positive `fall`, such that `margin >= start - fall * var` in every thread."""
    terms, constant = ix.split_terms(margin)
    fall = -terms.pop(var, 0)
    if fall <= 0 or margin.is_opaque or any(var in atom.free for atom in terms):
        return None
    on_host = ix.join_terms({atom: weight for atom, weight in terms.items() if atom.is_host}, constant)
    in_tile = ix.join_terms({atom: weight for atom, weight in terms.items() if not atom.is_host})
    if in_tile.hi - in_tile.lo >= fall:  # It depends on the workgroup too, and the worst would leave no steady state.
        return None
    return ix.add(on_host, in_tile.lo), fall
