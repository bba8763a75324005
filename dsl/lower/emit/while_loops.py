"""Loop expansion: turns each `while_loop` expression into statements, just before the statement that uses it.

                                       n[0] = 0
    out[x] = while_loop(...)    ->     for step in max_steps:
                                           break unless a[x] > n[0]
                                           n[0] = n[0] + 2
                                       out[x] = n[0]

Until here a loop is an expression like any other, so it is inlined, bounded and scheduled as they are.
"""

from __future__ import annotations

from collections.abc import Hashable

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.expressions import While
from ...ir.node import Node, Op, walk
from ..describe.description import KernelDescription
from .loops import INNERMOST, assignment

# Counting the steps of a body of so few nodes is a large part of its cost, so it is counted once for several copies.
_SMALL_BODY, _COPIES = 40, 8


def has_while_loops(kernel: KernelDescription) -> bool:
    nests = [each.nest for each in kernel.stages]
    return _has_loop(
        [n for nest in nests for n in (*nest.stage.expressions, *(nest.initial or ()), *(nest.epilogue or ()))]
    )


def expand_while_loops(body: st.Body) -> st.Body:
    return _Expander().body(body)


def _has_loop(roots: list[Node]) -> bool:
    return any(node.op is Op.WHILE_LOOP for node in walk(roots, lambda node: node.is_opaque))


class _Expander:
    """Serves one body. A loop that several of its statements use runs once, unless what it reads changes meanwhile."""

    def __init__(self) -> None:
        self._statements: list[st.Statement] = []
        self._finished: dict[Hashable, tuple[While, list[Buffer]]] = {}

    def body(self, body: st.Body) -> st.Body:
        for each in body:
            guard = ix.TRUE if _has_loop([st.guard_of(each)]) else st.guard_of(each)
            self._statements.append(st.map_bodies(st.map_operands(each, self._rewriter(guard)), expand_while_loops))
            written = {st.written_buffer(inner) for inner in st.walk_statements((each,))}
            is_barrier = any(isinstance(inner, st.Barrier) for inner in st.walk_statements((each,)))
            self._finished = {
                key: found
                for key, found in self._finished.items()
                if not is_barrier and written.isdisjoint(found[0].free)
            }
        return tuple(self._statements)

    def _rewriter(self, guard: Node) -> build.Rewriter:
        def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
            if not isinstance(node, While):
                return None
            key = node.carried, node.args, guard
            if key not in self._finished:
                self._finished[key] = node, self._run(node, tuple(map(rewrite, node.initial)), guard)
            return build.load(self._finished[key][1][node.component], ix.ZERO)

        rewrite = build.Rewriter(rule, opaque=Op.WHILE_LOOP)
        return rewrite

    def _run(self, loop: While, initial: tuple[Node, ...], guard: Node) -> list[Buffer]:
        registers = [Buffer(each.name, each.dtype, Space.REGISTER, ix.ONE) for each in loop.carried]
        current = build.substitution({old: build.load(new, ix.ZERO) for old, new in zip(loop.carried, registers)})
        following = tuple(map(current, loop.following))
        step = st.Break(build.invert(current(loop.condition))), *assignment(registers, ix.ZERO, following)
        is_small = sum(1 for _ in walk((loop.condition, *loop.following))) <= _SMALL_BODY
        if is_small and not _has_loop([loop.condition, *loop.following]) and loop.max_steps.hi >= 4 * _COPIES:
            # After a break in the first loop the condition still fails, so the second ends at once.
            whole, left_over = ix.floordiv(loop.max_steps, _COPIES), ix.mod(loop.max_steps, _COPIES)
            loops = _repeated(whole, _repeated(ix.const(_COPIES), step, st.LoopKind.UNROLLED)) + _repeated(
                left_over, step
            )
        else:
            loops = _repeated(loop.max_steps, expand_while_loops(step))
        self._statements += [
            *assignment(registers, ix.ZERO, initial),
            *(loops if guard is ix.TRUE else [st.If(guard, loops)]),
        ]
        return registers


def _repeated(count: Node, body: st.Body, kind: st.LoopKind = st.LoopKind.SERIAL) -> st.Body:
    return () if count is ix.ZERO else (st.For(ix.variable("step", count, INNERMOST), count, body, kind),)
