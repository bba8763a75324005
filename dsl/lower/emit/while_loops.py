"""Loop expansion: turns each `while_loop` expression into statements, just before the statement that uses it.

                                       n[0] = 0
    out[x] = while_loop(...)    ->     for step in max_steps:
                                           break unless a[x] > n[0]
                                           n[0] = n[0] + 2
                                       out[x] = n[0]

Until here a loop is an expression like any other, so it is inlined, bounded and scheduled as they are.

In a small loop, the branches and the counter cost as much as the arithmetic. So it takes several steps at a time, on
trial: if the condition failed at any of them, it goes back, and takes those steps again one by one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from pumice.runtime.dtypes import bool_

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.expressions import MathCall, While
from ...ir.node import Node, Op, walk
from ..analysis.recurrences import is_speculable
from ..describe.description import KernelDescription
from .loops import INNERMOST, assignment

_SMALL_BODY = 40  # nodes
_TRIAL_STEPS = 8


def needs_expansion(kernel: KernelDescription) -> bool:
    nests = [each.nest for each in kernel.stages]
    return has_while_loop([n for nest in nests for n in nest.expressions])


def expand_while_loops(body: st.Body) -> st.Body:
    return _Expander().body(body)


def has_while_loop(roots: Sequence[Node]) -> bool:
    return any(node.op is Op.WHILE_LOOP for node in walk(roots, lambda node: node.is_opaque))


class _Expander:
    """Serves one body. A loop that several of its statements use runs once, unless what it reads changes meanwhile."""

    def __init__(self) -> None:
        self._statements: list[st.Statement] = []
        self._finished: dict[Hashable, tuple[While, list[Buffer]]] = {}

    def body(self, body: st.Body) -> st.Body:
        for each in body:
            guard = ix.TRUE if has_while_loop([st.guard_of(each)]) else st.guard_of(each)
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
        if _gains_from_trials(loop):
            loops = _in_trials(loop, registers)
        else:
            loops = _repeated(loop.max_steps, expand_while_loops(_step(loop, registers)))
        self._statements += [
            *assignment(registers, ix.ZERO, initial),
            *(loops if guard is ix.TRUE else [st.If(guard, loops)]),
        ]
        return registers


def _step(loop: While, registers: list[Buffer]) -> st.Body:
    current = build.substitution({old: build.load(new, ix.ZERO) for old, new in zip(loop.carried, registers)})
    following = tuple(map(current, loop.following))
    return st.Break(build.invert(current(loop.condition))), *assignment(registers, ix.ZERO, following)


def _gains_from_trials(loop: While) -> bool:
    """Steps that are thrown away must be cheap, so they may call no math function and read no memory."""
    roots = loop.condition, *loop.following
    step = list(walk(roots, lambda node: not node.free.isdisjoint(loop.carried)))
    is_cheap = all(node.op not in (Op.LOAD, Op.MATH, Op.DIV, Op.FLOOR_DIV, Op.MOD) or _is_quick(node) for node in step)
    return is_cheap and len(step) <= _SMALL_BODY and is_speculable(roots) and loop.max_steps.hi >= 4 * _TRIAL_STEPS


def _is_quick(node: Node) -> bool:
    return (
        node.name in ("abs", "fma")
        if isinstance(node, MathCall)
        else node.op is not Op.LOAD and node.args[1].op is Op.CONST
    )


def _in_trials(loop: While, registers: list[Buffer]) -> st.Body:
    values, conditions = tuple(build.load(each, ix.ZERO) for each in registers), []
    for _ in range(_TRIAL_STEPS):
        current = build.substitution(dict(zip(loop.carried, values)))
        conditions.append(current(loop.condition))
        values = tuple(map(current, loop.following))
    flag = Buffer("has_failed", bool_, Space.REGISTER, ix.ONE)
    has_failed = build.load(flag, ix.ZERO)
    trial = (
        st.Store(flag, ix.ZERO, (build.invert(build.all_of(conditions)),)),
        st.Break(has_failed),
        *assignment(registers, ix.ZERO, values),
    )
    left = build.select(has_failed, ix.const(_TRIAL_STEPS), ix.mod(loop.max_steps, _TRIAL_STEPS))
    trials = _repeated(ix.floordiv(loop.max_steps, _TRIAL_STEPS), trial)
    return st.Store(flag, ix.ZERO, (ix.FALSE,)), *trials, *_repeated(left, _step(loop, registers))


def _repeated(count: Node, body: st.Body) -> st.Body:
    return () if count is ix.ZERO else (st.For(ix.variable("step", count, INNERMOST), count, body),)
