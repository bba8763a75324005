"""The nodes of `pu.print` and `pu.require`: the only expressions that do something besides giving a value.

Any node may be evaluated speculatively, so an effect carries the condition under which it really happens. Until
`lower/launch/effects.py` turns it into statements, it is inlined, bounded and scheduled like any other operation.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pumice.runtime.dtypes import DType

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


def notices_in(roots: Iterable[Node]) -> frozenset[Notice]:
    return frozenset(item for root in roots for item in root.free if type(item) is Notice)


def effects_in(roots: Sequence[Node]) -> list[Effect]:
    """Inner ones first."""
    notices = notices_in(roots)
    return [node for node in walk(roots, lambda node: not notices.isdisjoint(node.free)) if isinstance(node, Effect)]
