"""Builds the entry point's body, as instructions in structured blocks.

It does value numbering as it goes: a pure instruction is emitted once, and reused in the blocks that it dominates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pumice.runtime.dtypes import DType, bool_, u32

from .module import Id, ModuleBuilder, instruction
from .spirv import GLSL, BuiltIn, Decoration, Opcode, StorageClass


class FunctionBuilder:
    def __init__(self, module: ModuleBuilder) -> None:
        self.module = module
        self.bool = module.scalar(bool_)
        self._entry = self.block = module.new_id()
        self._variables: list[int] = []
        self._loop_exits: list[Id] = []  # the merge block of each loop that is being emitted
        self._prologue: list[int] = []
        self._words: list[int] = []
        self._builtins: dict[int, list[Id]] = {}
        # The pure instructions of the blocks that dominate the current one, oldest first.
        self._known: dict[tuple[int, ...], Id] = {}
        self._uncontracted: set[Id] = set()

    def pure(self, *key: int) -> Id:
        """The result of (opcode, type, *operands), which depends on nothing else and so is emitted only once."""
        result = self._known.get(key)
        if result is None:
            module = self.module
            result = module.last_id = self._known[key] = module.last_id + 1
            self._words += (len(key) + 1 << 16 | key[0], key[1], result, *key[2:])
        return result

    def fresh(self, opcode: int, type_: Id, *operands: int) -> Id:
        """The result of an instruction that reads memory, or may otherwise differ each time."""
        result = self.module.new_id()
        self._words += (len(operands) + 3 << 16 | opcode, type_, result, *operands)
        return result

    def forbid_contraction(self, result: Id) -> None:
        """Has the driver round this result as written, and neither fuse nor reassociate it with its neighbours."""
        if result not in self._uncontracted:
            self._uncontracted.add(result)
            self.module.decorate(result, Decoration.NoContraction)

    def effect(self, opcode: int, *operands: int) -> None:
        self._words += (len(operands) + 1 << 16 | opcode, *operands)

    def at_entry(self, opcode: int, type_: Id, *operands: int) -> Id:
        """The result of an instruction placed before all others, and so usable everywhere."""
        result = self.module.new_id()
        self._prologue += instruction(opcode, type_, result, *operands)
        return result

    def builtin(self, name: int, count: int) -> list[Id]:
        """The components of a builtin variable."""
        if name not in self._builtins:
            module = self.module
            type_, word = module.vector(u32, count), module.scalar(u32)
            variable = module.variable(StorageClass.Input, type_)
            module.decorate(variable, Decoration.BuiltIn, name)
            components = [self.at_entry(Opcode.Load, type_, variable)]
            if count > 1:
                components = [self.at_entry(Opcode.CompositeExtract, word, components[0], i) for i in range(count)]
            self._builtins[name] = components
        return self._builtins[name]

    def opaque(self, dtype: DType, value: Id) -> Id:
        """`value`, as an integer of which the driver can tell nothing: for all it knows, most bits may be set."""
        decoy = int.from_bytes(b"\x7f" * dtype.itemsize)
        return self.select(dtype, self._opaque_true(), value, self.module.constant(dtype, decoy))

    def opaque_zero(self, dtype: DType, decoy: int = 1) -> Id:
        """A zero that, for all the driver knows, may be `decoy`."""
        always, constant = self._opaque_true(), self.module.constant
        return self.select(dtype, always, constant(dtype, 0), constant(dtype, decoy))

    def _opaque_true(self) -> Id:
        """A condition that always holds, though the driver can't see that."""
        group, groups = self.builtin(BuiltIn.WorkgroupId, 3)[0], self.builtin(BuiltIn.NumWorkgroups, 3)[0]
        return self.pure(Opcode.ULessThan, self.bool, group, groups)

    def glsl(self, name: str, dtype: DType, *operands: Id) -> Id:
        return self.pure(Opcode.ExtInst, self.module.scalar(dtype), self.module.glsl, GLSL[name], *operands)

    def select(self, dtype: DType, condition: Id, a: Id, b: Id) -> Id:
        return self.pure(Opcode.Select, self.module.scalar(dtype), condition, a, b)

    def variable(self, pointee: Id) -> Id:
        pointer, result = self.module.pointer(StorageClass.Function, pointee), self.module.new_id()
        self._variables += instruction(Opcode.Variable, pointer, result, StorageClass.Function)
        return result

    def _start(self, label: Id) -> None:
        self.block = label
        self.effect(Opcode.Label, label)

    @contextmanager
    def _nested(self, label: Id) -> Iterator[None]:
        """Starts a block that doesn't dominate the code after it, so its values are forgotten when it ends."""
        self._start(label)
        outer = len(self._known)
        yield
        for _ in range(len(self._known) - outer):
            self._known.popitem()

    def branch(self, condition: Id, body: Callable[[], None], otherwise: Callable[[], None] | None = None) -> Id:
        """Emits an if, and returns the block in which its last arm ended."""
        arms = [(self.module.new_id(), arm) for arm in (body, otherwise) if arm]
        merge = self.module.new_id()
        self.effect(Opcode.SelectionMerge, merge, 0)
        self.effect(Opcode.BranchConditional, condition, arms[0][0], arms[1][0] if otherwise else merge)
        for label, arm in arms:
            with self._nested(label):
                arm()
                self.effect(Opcode.Branch, merge)
        last = self.block
        self._start(merge)
        return last

    def zero_unless(self, condition: Id, type_: Id, compute: Callable[[], list[Id]]) -> list[Id]:
        """The values that `compute` emits, in a branch that only runs under the condition."""
        results: list[Id] = []
        before = self.block
        last = self.branch(condition, lambda: results.extend(compute()))
        return [self.fresh(Opcode.Phi, type_, result, last, self.module.zero(type_), before) for result in results]

    def loop(self, type_: Id, initial: Id, test: Callable[[Id], Id], step: Callable[[Id], Id], control: int) -> None:
        """Emits `state = initial; while test(state): state = step(state)`. `test` may not branch."""
        before = self.block
        header, body, latch, merge = (self.module.new_id() for _ in range(4))
        self.effect(Opcode.Branch, header)
        self._start(header)
        state = self.fresh(Opcode.Phi, type_, initial, before, 0, latch)
        next_state_position = len(self._words) - 2
        condition = test(state)
        self.effect(Opcode.LoopMerge, merge, latch, control)
        self.effect(Opcode.BranchConditional, condition, body, merge)
        with self._nested(body):
            self._loop_exits.append(merge)
            self._words[next_state_position] = step(state)
            self._loop_exits.pop()
            self.effect(Opcode.Branch, latch)
        self._start(latch)
        self.effect(Opcode.Branch, header)
        self._start(merge)

    def leave_loop_if(self, condition: Id) -> None:
        stay = self.module.new_id()
        self.effect(Opcode.BranchConditional, condition, self._loop_exits[-1], stay)
        self._start(stay)

    def finish(self) -> list[int]:
        void = self.module.declare_type(Opcode.TypeVoid)
        signature = self.module.declare_type(Opcode.TypeFunction, void)
        return [
            *instruction(Opcode.Function, void, self.module.entry_point, 0, signature),
            *instruction(Opcode.Label, self._entry),
            *self._variables,
            *self._prologue,
            *self._words,
            *instruction(Opcode.Return),
            *instruction(Opcode.FunctionEnd),
        ]
