"""Translates a kernel's statements into a SPIR-V module. `values.py` translates the expressions in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pumice.runtime.dtypes import f16, f32, u32
from pumice.runtime.format.program import BindingKind, Kernel
from pumice.runtime.target import Target

from ..ir import build
from ..ir import statements as st
from ..ir.buffers import Buffer, BufferRead, Lane, Space
from ..ir.expressions import IntConst
from ..ir.index import TRUE
from ..ir.node import Node, Op
from .atomics import emit_atomic
from .casts import convert_float
from .cells import pack
from .fragments import Fragments
from .function import FunctionBuilder
from .module import Id, ModuleBuilder
from .spirv import ExecutionMode, ExecutionScope, LoopControl, MemorySemantics, Opcode
from .storage import Storage
from .survey import Survey
from .values import Values

_SHORT_LOOP = 8
_UNROLLED_LOADS = 4


def emit_kernel(kernel: st.KernelIR, target: Target) -> tuple[Kernel, tuple[Buffer, ...]]:
    """The compiled kernel, and the buffers and textures that it binds from binding 1 on.

    The bytes depend on no name, so kernels that do the same work are equal.
    """
    module, survey = ModuleBuilder(target), Survey(kernel.body)
    module.execution_mode(ExecutionMode.LocalSize, *kernel.workgroup_size)
    if survey.has_fragments:
        module.use_vulkan_memory_model()
    if kernel.subgroup_size:
        module.require("subgroups")
    code = FunctionBuilder(module)
    storage = Storage(code, survey)
    _Writer(code, Values(code, kernel, survey, storage), survey).body(kernel.body)
    storage.finish()
    compiled = Kernel(
        name=kernel.name,
        spirv=module.assemble(code.finish()),
        workgroup_size=kernel.workgroup_size,
        bindings=tuple(_binding_kind(buffer, survey) for buffer in storage.bound),
        uniform_words=len(kernel.uniforms),
        offset_grid=kernel.offset_grid,
        subgroup_size=kernel.subgroup_size,
        shared_bytes=storage.shared_bytes,
        features=frozenset(module.features),
    )
    return compiled, tuple(storage.bound)


def _binding_kind(buffer: Buffer, survey: Survey) -> BindingKind:
    if buffer.space is Space.GLOBAL:
        return "buffer"
    return "storage_image" if survey.usage[buffer].written else "sampled_image"


def _runs_by_guard(body: st.Body) -> Iterator[tuple[Node, list[st.Statement]]]:
    """Consecutive statements that can share one test of their guard."""
    run: list[st.Statement] = []
    guard = TRUE
    for statement in body:
        next_guard = st.guard_of(statement)
        if run and (next_guard is not guard or (guard is not TRUE and st.written_buffer(run[-1]) in guard.free)):
            yield guard, run
            run = []
        guard = next_guard
        run.append(statement)
    yield guard, run


class _Writer:
    def __init__(self, code: FunctionBuilder, values: Values, survey: Survey) -> None:
        self._code, self._module, self._values, self._survey = code, code.module, values, survey
        self._fragments = Fragments(code, values)
        # Other invocations may write these buffers, so values loaded from them can't be reused after a barrier.
        self._communicating = [
            buffer for buffer, usage in survey.usage.items() if usage.written and buffer.space is not Space.REGISTER
        ]

    def body(self, body: st.Body) -> None:
        with self._values.scope():
            for guard, run in _runs_by_guard(body):
                if guard is TRUE:
                    for statement in run:
                        self._statement(statement)
                else:
                    self._guarded(guard, run)

    def _guarded(self, guard: Node, run: Sequence[st.Statement]) -> None:
        def emit_run() -> None:
            with self._values.scope():
                for statement in run:
                    self._statement(statement)

        self._code.branch(self._values.scalar(guard), emit_run)

    def _statement(self, statement: st.Statement) -> None:
        values = self._values
        match statement:
            case st.Store():
                self._store(statement)
            case st.Let():
                values.bind(statement.var, values.scalar(statement.value))
            case st.For():
                self._loop(statement)
            case st.If():
                otherwise = (lambda: self.body(statement.otherwise)) if statement.otherwise else None
                self._code.branch(values.scalar(statement.condition), lambda: self.body(statement.body), otherwise)
            case st.Break():
                self._code.leave_loop_if(values.scalar(statement.condition))
            case st.Barrier():
                self._barrier(statement)
            case st.Atomic(buffer=buffer, index=index) if buffer.space is Space.REGISTER:
                updated = build.binary(statement.op, build.load(buffer, index), statement.value)
                self._store(st.Store(buffer, index, (updated,)))
            case st.Atomic():
                emit_atomic(self._code, values, statement)
            case st.StoreTexel():
                coordinates = [values.scalar(node) for node in statement.coordinates]
                values.textures[statement.buffer].write(coordinates, [values.scalar(v) for v in statement.values])
            case st.FragmentFill():
                self._fragments.fill(statement)
            case st.FragmentMove():
                self._fragments.move(statement)
            case st.FragmentMultiply():
                self._fragments.multiply(statement)
            case st.FragmentAdd():
                self._fragments.add(statement)
        if written := st.written_buffer(statement):
            values.forget((written,))

    def _store(self, store: st.Store) -> None:
        buffer, values = store.buffer, self._values
        if len(store.values) == 1 and (register := values.memory.registers.get((buffer, store.index))):
            self._code.effect(Opcode.Store, register, values.scalar(store.values[0]))
            return
        view, unit = values.memory.route(buffer, len(store.values))
        copied = _copied_load(store.values)
        packed = values.packed(copied) if copied else None
        if packed is None or packed.cell != unit:
            elements = [*map(self._value_for_others if self._is_for_others(buffer) else values.scalar, store.values)]
            packed = pack(self._code, unit, buffer.dtype, elements)
        values.memory.store(buffer, view, store.index, packed)

    def _is_for_others(self, buffer: Buffer) -> bool:
        """Whether a value stored here is read only after a barrier, by a later kernel, or as part of a fragment."""
        if buffer.space is Space.GLOBAL:
            return not self._survey.usage[buffer].loads
        feeds_fragments = self._survey.usage[buffer].fragment_alignment is not None
        return buffer.packed or buffer.space is Space.SHARED or feeds_fragments

    def _value_for_others(self, node: Node) -> Id:
        """The driver can't see such a value being widened again, so a cast to f16 doesn't need `casts.narrow`."""
        if node.op is Op.CAST and node.dtype is f16 and node.args[0].dtype is f32:
            return convert_float(self._code, f16, self._values.scalar(node.args[0]))
        return self._values.scalar(node)

    def _loop(self, loop: st.For) -> None:
        code, values, word = self._code, self._values, self._module.scalar(u32)
        extent = values.scalar(loop.extent)
        inner = list(st.walk_statements(loop.body))
        has_barrier = any(isinstance(statement, st.Barrier) for statement in inner)
        values.forget(filter(None, map(st.written_buffer, inner)))
        if has_barrier:
            values.forget(self._communicating)

        def iteration(counter: Id) -> Id:
            with values.scope():
                values.bind(loop.var, counter)
                self.body(loop.body)
            return code.pure(Opcode.IAdd, word, counter, self._module.word(1))

        def continues(counter: Id) -> Id:
            return code.pure(Opcode.SLessThan, code.bool, counter, extent)

        if loop.kind is not st.LoopKind.SERIAL:
            # Only a tile's rarely run edge copy is still a loop. CPU drivers take seconds to compile it unrolled.
            control = LoopControl.DontUnroll if self._module.target.is_cpu else LoopControl.Unroll
        elif loop.stays_rolled:
            control = LoopControl.DontUnroll
        elif self._module.target.model.unrolls_shared_loops_safely:
            is_short = isinstance(loop.extent, IntConst) and loop.extent.value <= _SHORT_LOOP
            control = LoopControl.DontUnroll if has_barrier and not is_short else 0
        else:
            reads_shared = any(buffer.space is Space.SHARED for each in inner for buffer in st.read_buffers(each))
            # Such a driver also hoists every load of a loop that it unrolls, even if the schedule has unrolled enough.
            is_unrolled = sum(1 for each in inner if st.read_buffers(each)) >= _UNROLLED_LOADS
            control = LoopControl.DontUnroll if has_barrier or reads_shared or is_unrolled else 0
        code.loop(word, self._module.word(0), continues, iteration, control)

    def _barrier(self, barrier: st.Barrier) -> None:
        semantics = MemorySemantics.AcquireRelease | MemorySemantics.WorkgroupMemory
        if barrier.global_memory:
            semantics |= MemorySemantics.UniformMemory
        if self._module.uses_vulkan_memory_model:
            semantics |= MemorySemantics.MakeAvailable | MemorySemantics.MakeVisible
        scope = self._module.word(ExecutionScope.Subgroup if barrier.subgroup else ExecutionScope.Workgroup)
        self._code.effect(Opcode.ControlBarrier, scope, scope, self._module.word(semantics))
        self._values.forget(self._communicating)


def _copied_load(values: tuple[Node, ...]) -> Node | None:
    """The wide load whose lanes these are, all of them and in order."""
    if values[0].op is not Op.LANE:
        return None
    load = values[0].args[0]
    in_order = all(
        isinstance(node, Lane) and node.args[0] is load and node.position == i for i, node in enumerate(values)
    )
    return load if in_order and isinstance(load, BufferRead) and load.lanes == len(values) else None
