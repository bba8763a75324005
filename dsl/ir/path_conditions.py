"""Path conditions: the tests that must hold for a part of an expression to be used, and for its effects to happen."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from . import build
from .effects import Effect, Notice, notices_in
from .expressions import While
from .index import TRUE
from .node import Node, Op, walk


def only_if(condition: Node, notice: Notice, args: Sequence[Node]) -> Effect:
    """The effect with these operands, which now happens only where `condition` holds too."""
    return Effect(notice, args[0], build.all_of((condition, args[1])), args[2:])


def without_effects(notices: frozenset[Notice]) -> build.Rewriter:
    return build.Rewriter(lambda node, args: args[0] if node.op is Op.EFFECT else None, notices)


def with_path_conditions(uses: Sequence[tuple[Node, Node]]) -> Callable[[Node], Node]:
    """A rewrite after which an effect happens only where its value is used.

        select(x < n, require(a[x] > 0, a[x]), 0)    makes the check only where    x < n

    `uses` has each root, with the condition under which it is used.
    """
    notices = notices_in(root for root, _ in uses)
    plain, loops = without_effects(notices), dict[Hashable, list[Node]]()
    paths: dict[Node, list[Node]] = {}  # for each node, the conditions under which it is reached
    for root, condition in uses:
        paths.setdefault(root, []).append(plain(condition))
    nodes = walk(list(paths), lambda node: node.op is not Op.WHILE_LOOP and not notices.isdisjoint(node.free))
    for node in reversed(list(nodes)):
        reached = build.any_of(paths[node])
        taken = [TRUE] * len(node.args)
        if node.op is Op.SELECT:
            taken[1:] = plain(node.args[0]), build.invert(plain(node.args[0]))
        for arg, condition in zip(node.args, taken):
            paths.setdefault(arg, []).append(build.all_of((reached, condition)))
    for node, conditions in paths.items():
        if isinstance(node, While):
            loops.setdefault(node.carried, []).extend(conditions)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node, While):
            # A loop's parts are evaluated at different times, so conditions that one tests mean nothing to another.
            reached = build.any_of(loops[node.carried])
            parts = (node.args[:2], node.initial, node.following)
            rewrites = [with_path_conditions([(arg, reached) for arg in part]) for part in parts]
            return node.with_args(tuple(rewrite(arg) for rewrite, part in zip(rewrites, parts) for arg in part))
        if isinstance(node, Effect):
            return only_if(build.any_of(paths[node]), node.notice, args)
        return None

    return build.Rewriter(rule, notices, opaque=Op.WHILE_LOOP)
