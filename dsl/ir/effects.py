"""The nodes of `pu.print` and `pu.require`: the only expressions that do something besides giving a value.

Any node may be evaluated speculatively, so an effect carries the condition under which it really happens. Until
`lower/launch/effects.py` turns it into statements, it is inlined, bounded and scheduled like any other operation.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pumice.runtime.dtypes import DType

from . import build
from .expressions import While
from .index import TRUE
from .node import OPAQUE_DEPTH, Node, Op, interned, walk


@dataclass(frozen=True)
class Notice:
    """What an effect says: texts, and the type of each value that stands between them."""

    kind: Literal["print", "require"]
    parts: tuple[str | DType, ...]


class Effect(Node):
    """Gives `value`. Where `happens` holds, it also reports its notice, with the values `shown`."""

    __slots__ = FIELDS = ("notice",)
    notice: Notice

    def __new__(cls, notice: Notice, value: Node, happens: Node, shown: Sequence[Node] = ()) -> Effect:
        return interned(cls, Op.EFFECT, value.dtype, (value, happens, *shown), (notice,))

    @property
    def payload(self) -> tuple[object, ...]:
        return (self.notice,)

    @property
    def value(self) -> Node:
        return self.args[0]

    @property
    def happens(self) -> Node:
        return self.args[1]

    @property
    def shown(self) -> tuple[Node, ...]:
        return self.args[2:]

    def analyse(self) -> None:
        """The notice counts among `free`, so that finding the effects in an expression needs no walk."""
        super().analyse()
        self.free, self.order = self.free | {self.notice}, (OPAQUE_DEPTH, self.order[1])

    def exact_range(self) -> tuple[int, int]:
        return self.value.lo, self.value.hi

    def format(self, operands: list[str]) -> str:
        return f"{self.notice.kind}({', '.join(operands)})"

    def only_if(self, condition: Node) -> Effect:
        return Effect(self.notice, self.value, build.all_of((condition, self.happens)), self.shown)


def notices_in(roots: Iterable[Node]) -> frozenset[Notice]:
    return frozenset(item for root in roots for item in root.free if type(item) is Notice)


def effects_in(roots: Sequence[Node]) -> list[Effect]:
    """Inner ones first."""
    notices = notices_in(roots)
    return [node for node in walk(roots, lambda node: not notices.isdisjoint(node.free)) if isinstance(node, Effect)]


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
            return Effect(node.notice, args[0], args[1], args[2:]).only_if(build.any_of(paths[node]))
        return None

    return build.Rewriter(rule, notices, opaque=Op.WHILE_LOOP)
