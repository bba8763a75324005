"""Translates expressions into SPIR-V ids, with common subexpression elimination.

A node is emitted once. Its id is reused for as long as its block dominates the current one, and no store or barrier may
have changed a buffer that it read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pumice.runtime.dtypes import u32

from ..ir.buffers import Buffer, Increment, Lane, Load, Space, Texel
from ..ir.expressions import Builtin, HardwareId, Shuffle
from ..ir.index import TRUE
from ..ir.node import Node, Op
from ..ir.statements import KernelIR
from . import hidden_values
from .arithmetic import RULES, extremum_beside_negations
from .cells import Cell, Packed, unpack
from .function import FunctionBuilder
from .launch import LaunchValues
from .memory import BufferAccess
from .module import Id
from .spirv import Capability, ExecutionScope, Opcode
from .storage import Storage
from .survey import Survey
from .textures import ImageAccess


class Values:
    def __init__(self, code: FunctionBuilder, kernel: KernelIR, survey: Survey, storage: Storage) -> None:
        self._code = code
        self.memory = BufferAccess(code, storage, self.scalar)
        self.textures = {
            buffer: ImageAccess(code, buffer, binding, survey.usage[buffer].written)
            for buffer, binding in storage.bindings.items()
            if buffer.space is Space.TEXTURE
        }
        self._launch = LaunchValues(code, kernel)
        self._rules: dict[Op, Callable[..., Any]] = {**RULES, **hidden_values.IN_ANY_KERNEL}
        self._rules[Op.BUILTIN] = lambda code, node: self._launch.builtin(node)
        self._rules[Op.UNIFORM] = lambda code, node: self._launch.uniform(node.position)
        self._rules[Op.LOAD], self._rules[Op.TEXEL] = self._load, self._texel
        self._rules[Op.INCREMENT] = self._increment
        self._rules[Op.LANE], self._rules[Op.SHUFFLE] = _lane, self._shuffle
        if survey.negates_words:  # A negation can reach a minimum through a variable, where only the driver sees it.
            self._rules[Op.MIN] = self._rules[Op.MAX] = extremum_beside_negations
        if survey.has_wide_integers:
            self._rules |= hidden_values.BESIDE_WIDE_INTEGERS
        self._known: dict[Node, Any] = {}
        self._in_scope: list[Node] = []
        self._changeable = frozenset([*(b for b, usage in survey.usage.items() if usage.written), *survey.rebound])
        self._dependents: defaultdict[Buffer | Node, list[Node]] = defaultdict(list)

    def scalar(self, node: Node) -> Id:
        result: Id = self._known.get(node) or self._emit(node)
        return result

    def packed(self, node: Node) -> Packed:
        result: Packed = self._known.get(node) or self._emit(node)
        return result

    def _emit(self, root: Node) -> Any:
        known, rules, code, changeable = self._known, self._rules, self._code, self._changeable
        load, sum_ = Op.LOAD, Op.SUM
        stack = [root]
        while stack:
            node = stack[-1]
            if node in known:
                stack.pop()
                continue
            args = node.args
            # An address is recomputed in cells from the terms of its index, so the sum itself isn't needed.
            if node.op is load and args[0].op is sum_:
                args = (*args[0].args, args[1])
            operands = [known.get(arg) for arg in args]
            if None in operands:
                stack += [arg for arg in reversed(args) if arg not in known]
                continue
            stack.pop()
            known[node] = rules[node.op](code, node, *operands)
            self._in_scope.append(node)
            for source in node.free & changeable:
                self._dependents[source].append(node)
        return known[root]

    def bind(self, variable: Node, value: Id | Packed) -> None:
        self.forget((variable,))
        self._known[variable] = value
        self._in_scope.append(variable)

    def forget(self, changed: Iterable[Buffer | Node]) -> None:
        for source in changed:
            for node in self._dependents.pop(source, ()):
                self._known.pop(node, None)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self._in_scope = self._in_scope, []
        yield
        for node in self._in_scope:
            self._known.pop(node, None)
        self._in_scope = outer

    def _load(self, code: FunctionBuilder, node: Load, *operands: Id) -> Id | Packed:
        return self.memory.load(node)

    def _increment(self, code: FunctionBuilder, node: Increment, *operands: Id) -> Id:
        location = self.memory.atomic_location(node.buffer, Cell(node.dtype, 1), node.args[0])
        return code.fresh(Opcode.AtomicIAdd, code.module.scalar(node.dtype), *location, code.module.word(1))

    def _shuffle(self, code: FunctionBuilder, node: Shuffle, x: Id, lane: Id | None = None) -> Id:
        module, word = code.module, code.module.scalar(u32)
        module.require("subgroups", Capability.GroupNonUniform, Capability.GroupNonUniformShuffle)
        scope, mask = module.word(ExecutionScope.Subgroup), module.word(node.mask)
        if lane is None:
            return code.fresh(Opcode.GroupNonUniformShuffleXor, module.scalar(node.dtype), scope, x, mask)
        own = self._launch.builtin(HardwareId(Builtin.LANE, 0, node.mask))
        first = code.pure(Opcode.BitwiseAnd, word, own, module.word(u32.max ^ node.mask))
        source = code.pure(Opcode.BitwiseOr, word, first, code.pure(Opcode.BitwiseAnd, word, lane, mask))
        return code.fresh(Opcode.GroupNonUniformShuffle, module.scalar(node.dtype), scope, x, source)

    def _texel(self, code: FunctionBuilder, node: Texel, *operands: Id) -> Packed:
        return self.textures[node.buffer].fetch(list(operands[:-1]), None if node.guard is TRUE else operands[-1])


def _lane(code: FunctionBuilder, node: Lane, vector: Packed) -> Id:
    return unpack(code, vector, node.dtype, node.position)
