"""Type emulation: rewrites a kernel to use only the types that its target has.

    a[i] + 1,  on u8    becomes    ((words[i // 4] >> 8 * (i % 4) & 255) + 1) & 255,  on u32

Afterwards three more things hold on every target: bools in memory are bytes, each shuffle moves 32 bits, and a cast to
f16 or bf16 rounds exactly once. `values.py` emulates the arithmetic, and `memory.py` the loads and stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pumice.runtime.dtypes import bool_, f16, f64
from pumice.runtime.errors import UnsupportedError

from ...ir import build
from ...ir import statements as st
from ...ir.buffers import Lane, Load, Space
from ...ir.expressions import Const, Local, Shuffle
from ...ir.index import TRUE
from ...ir.node import Node, Op, walk
from ..kernel.context import KernelContext
from .memory import EmulatedMemory
from .pairs import Pair
from .values import Held, Representation, single
from .words import Word


def emulate_types(kernel: st.KernelIR, context: KernelContext) -> st.KernelIR:
    target = context.target
    nodes = list(walk(st.expressions(kernel.body)))
    dtypes = {node.dtype for node in nodes}
    if f64 in dtypes and "float64" not in target.features:
        raise UnsupportedError(
            f"{kernel.name} computes in f64, which the target {target.name!r} lacks. "
            "Cast to f32, or use a device with shaderFloat64."
        )
    atomics = [each.buffer for each in st.walk_statements(kernel.body) if isinstance(each, st.Atomic)]
    has_wide_atomics = "atomic_int64" in target.features
    if any(each.dtype.bits == 64 and not (has_wide_atomics and each.space is Space.GLOBAL) for each in atomics):
        target = replace(target, features=target.features - {"int64"})  # Such atomics work on pairs of words.
    held = Representation(target)
    emulator = _Emulator(held)
    needed = (
        not dtypes.isdisjoint(held.missing)
        or (f16 in dtypes and (f64 in dtypes or not held.rounds_f16))
        or any(_is_unusual_shuffle(node) or (isinstance(node, Load) and node.dtype is bool_) for node in nodes)
        or any(emulator.retypes(statement) for statement in st.walk_statements(kernel.body))
    )
    return kernel.with_body(emulator.body(kernel.body)) if needed else kernel


def _is_unusual_shuffle(node: Node) -> bool:
    return node.op is Op.SHUFFLE and node.dtype.bits != 32


class _Emulator:
    def __init__(self, held: Representation) -> None:
        self._held = held
        self.memory = EmulatedMemory(held)
        self._done: dict[Node, Any] = {}  # a held value, or a list of them for a wide load
        self._parts: dict[Node, list[Local]] = {}  # the variables that replace each one; a pair needs two

    def retypes(self, statement: st.Statement) -> bool:
        if not isinstance(statement, st.Store | st.FragmentMove):
            return False
        return self.memory.stored_type(statement.buffer) is not statement.buffer.dtype

    def _value(self, root: Node) -> Held:
        done = self._done
        if root not in done:
            for node in walk((root,), lambda node: node not in done):
                done[node] = self._rewrite(node, [done[arg] for arg in node.args])
        result: Held = done[root]
        return result

    def _node(self, root: Node) -> Node:
        return single(self._value(root))

    def _rewrite(self, node: Node, args: list[Any]) -> Held | list[Held]:
        if isinstance(node, Const):
            return self._held.constant(node.dtype, node.value) if node.dtype in self._held.missing else node
        if isinstance(node, Load):
            lanes = self.memory.load(node.buffer, args[0], args[1], node.lanes)
            return lanes if len(lanes) > 1 else lanes[0]
        if isinstance(node, Lane) and node.args[0].op is Op.LOAD:
            lane: Held = args[0][node.position]
            return lane
        return self._held.operate(node, args) if args else node

    def body(self, body: st.Body) -> st.Body:
        return tuple(new for statement in body for new in self._statement(statement))

    def _statement(self, s: st.Statement) -> Iterator[st.Statement]:
        if isinstance(s, st.Store):
            new = self.memory.store(s.buffer, self._node(s.index), [*map(self._value, s.values)], self._node(s.guard))
            yield from new.body if isinstance(new, st.If) and new.condition is TRUE else (new,)
        elif isinstance(s, st.Atomic) and s.buffer.dtype.bits == 64 and s.buffer.dtype in self._held.missing:
            yield from self.memory.atomic(
                s.buffer, self._node(s.index), s.op, self._value(s.value), self._node(s.guard)
            )
        elif isinstance(s, st.Let) and isinstance(s.value, Shuffle) and _is_unusual_shuffle(s.value):
            yield from self._shuffle(s.var, s.value)
        elif isinstance(s, st.Let) and s.var.dtype in self._held.missing:
            yield from self._let(s.var, self._value(s.value))
        elif isinstance(s, st.FragmentMove) and self.retypes(s):
            if self.memory.stored_type(s.buffer).bits != s.buffer.dtype.bits or s.fragments.dtype is not s.buffer.dtype:
                raise UnsupportedError(
                    f"The target can't move {s.fragments.dtype} matrices to or from {s.buffer}, which holds "
                    f"{s.buffer.dtype}. Remove `tensorize`, or use another type."
                )
            yield st.map_operands(replace(s, buffer=self.memory.retyped(s.buffer)), self._node)
        else:
            yield st.map_bodies(st.map_operands(s, self._node), self.body)

    def _bind_parts(self, variable: Local, values: list[Node]) -> list[st.Let]:
        if variable not in self._parts:
            self._parts[variable] = [build.local(variable.name, value.dtype) for value in values]
        return list(map(st.Let, self._parts[variable], values))

    def _let(self, variable: Local, value: Held) -> list[st.Let]:
        lets = self._bind_parts(variable, [value.low.node, value.high.node] if isinstance(value, Pair) else [value])
        self._done[variable] = Pair(Word(lets[0].var), Word(lets[1].var)) if isinstance(value, Pair) else lets[0].var
        return lets

    def _shuffle(self, variable: Local, shuffle: Shuffle) -> list[st.Let]:
        words = self._held.to_words(variable.dtype, self._value(shuffle.args[0]))
        lane = [self._node(index) for index in shuffle.args[1:]]
        lets = self._bind_parts(variable, [Shuffle(word.node, shuffle.mask, *lane) for word in words])
        self._done[variable] = self._held.from_words(variable.dtype, [Word(let.var) for let in lets])
        return lets
