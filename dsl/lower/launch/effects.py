"""Effect expansion: turns each print and check into writes to the trap buffer, before the statement that uses it.

                                                 trap[0] = the number of the message if not a[x] > 0
    out[x] = require(a[x] > 0, a[x])    ->       out[x] = a[x]

A print takes the next line of the log with an atomic increment, and writes its number and its values there. The runtime
reads both back after the call. Afterwards every expression is pure.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from pumice.runtime.dtypes import u32, u64
from pumice.runtime.format import log

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Increment, Space
from ...ir.effects import Effect, Notice, effects_in, notices_in
from ...ir.node import Node, Op, index_type
from ...ir.path_conditions import only_if, without_effects
from ..kernel.context import KernelContext
from .program_ir import ProgramIR
from .tasks import Launch, launches_in


def make_trap_buffer(program: ProgramIR) -> None:
    """Numbers the messages of the whole program. A checked build gets the buffer too, for `insert_bounds_checks`."""
    notices = frozenset().union(*map(_notices, launches_in(program.tasks)))
    if not notices and not program.context.checked:
        return
    prints = sorted({log.template(notice.parts) for notice in notices if notice.kind == "print"})
    trap = Buffer("trap", u32, Space.GLOBAL, ix.const(log.trap_words(prints)))
    program.context = replace(program.context, trap=trap, prints=tuple(prints))
    for message in sorted(str(notice.parts[0]) for notice in notices if notice.kind == "require"):
        program.context.trap_code(message)


def expand_effects(launch: Launch, program: ProgramIR) -> list[Launch]:
    context, notices = program.context, _notices(launch)
    if context.trap is None or not (notices or context.checked):
        return [launch]
    expander = _EffectExpander(context, context.trap, notices)
    kernels = tuple(kernel.with_body(expander.body(kernel.body)) for kernel in launch.kernels)
    return [replace(launch, kernels=kernels, also_writes=(context.trap,))]


def _notices(launch: Launch) -> frozenset[Notice]:
    return notices_in(root for plan in launch.plans for nest in plan.nests for root in nest.expressions)


class _EffectExpander:
    def __init__(self, context: KernelContext, trap: Buffer, notices: frozenset[Notice]) -> None:
        self._context, self._trap, self._plain = context, trap, without_effects(notices)

    def body(self, body: st.Body) -> st.Body:
        """The statements that store a tuple may share an effect, which then happens once."""
        result: list[st.Statement] = []
        done: set[Hashable] = set()
        for each in body:
            guard = st.guard_of(each)
            in_guard = effects_in((guard,))
            for effect in effects_in(st.operands(each)):
                if (key := (effect.notice, effect.args[1:])) not in done:
                    done.add(key)
                    result += self._report(effect if effect in in_guard else only_if(guard, effect.notice, effect.args))
            result.append(st.map_bodies(st.map_operands(each, self._plain), self.body))
            if isinstance(each, st.Break):  # It ends one step of a loop, and the next one has its own effects.
                done.clear()
        return tuple(result)

    def _report(self, effect: Effect) -> st.Body:
        happens, prints = self._plain(effect.happens), self._context.prints
        if effect.notice.kind == "require":
            code = build.const(u32, self._context.trap_code(str(effect.notice.parts[0])))
            return (st.Store(self._trap, ix.const(log.ERROR_WORD), (code,), happens),)
        words = [word for value in effect.shown for word in _words(self._plain(value))]
        words.insert(0, build.const(u32, prints.index(log.template(effect.notice.parts))))
        line = build.local("line", u32)
        position = build.cast(index_type, build.binary(Op.MIN, line, build.const(u32, log.MOST_LINES)))
        start = ix.add(ix.mul(position, log.line_words(prints)), log.HEADER_WORDS)
        stores = tuple(st.Store(self._trap, ix.add(start, n), (word,)) for n, word in enumerate(words))
        take_line = st.Let(line, Increment(self._trap, ix.const(log.COUNT_WORD)))
        return (st.If(happens, (take_line, st.If(ix.less(position, log.MOST_LINES), stores))),)


def _words(value: Node) -> list[Node]:
    """The bits of `value` in the type that the log has for it, the low word first."""
    wide = build.cast(log.logged_type(value.dtype), value) if value.dtype.kind != "bool" else build.cast(u32, value)
    if wide.dtype.bits == 32:
        return [build.bitcast(u32, wide)]
    bits = build.bitcast(u64, wide)
    return [build.cast(u32, bits), build.cast(u32, build.binary(Op.SHR, bits, build.const(u64, 32)))]
