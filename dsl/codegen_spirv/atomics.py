"""Atomic updates: one instruction where the device has it, and otherwise a compare-and-exchange loop."""

from __future__ import annotations

from pumice.runtime.dtypes import u32

from ..ir import build
from ..ir import index as ix
from ..ir.node import Node, Op
from ..ir.statements import Atomic
from .cells import Cell, Packed, pack, signless, unpack
from .function import FunctionBuilder
from .module import Id
from .spirv import Capability, Opcode
from .values import Values

# The instruction for unsigned and for signed integers.
_INTEGER = {
    Op.ADD: (Opcode.AtomicIAdd, Opcode.AtomicIAdd),
    Op.MIN: (Opcode.AtomicUMin, Opcode.AtomicSMin),
    Op.MAX: (Opcode.AtomicUMax, Opcode.AtomicSMax),
    Op.AND: (Opcode.AtomicAnd, Opcode.AtomicAnd),
    Op.OR: (Opcode.AtomicOr, Opcode.AtomicOr),
    Op.XOR: (Opcode.AtomicXor, Opcode.AtomicXor),
}
_WORD = Cell(u32, 1)


def emit_atomic(code: FunctionBuilder, values: Values, statement: Atomic) -> None:
    module, memory, buffer, dtype = code.module, values.memory, statement.buffer, statement.buffer.dtype
    loops = memory.storage.needs_exchange_loop(buffer, statement.op)
    unit = _WORD if loops else Cell(signless(dtype), 1)
    operand = values.scalar(statement.value)
    pointer, scope, relaxed = memory.atomic_location(buffer, unit, statement.index)
    if loops:
        _exchange_until_unchanged(code, values, statement, (pointer, scope, relaxed), operand)
        return
    if dtype.is_float:
        module.require("atomic_float_add", Capability.AtomicFloat32AddEXT)
        module.extend("SPV_EXT_shader_atomic_float_add")
    if dtype.bits == 64:
        module.require("atomic_int64", Capability.Int64Atomics)
    opcode = Opcode.AtomicFAddEXT if dtype.is_float else _INTEGER[statement.op][dtype.is_signed]
    previous = code.fresh(opcode, module.scalar(dtype), pointer, scope, relaxed, operand)
    if statement.high is not None:
        _add_to_high_word(code, values, statement, statement.high, previous, (scope, relaxed))


def _add_to_high_word(
    code: FunctionBuilder, values: Values, statement: Atomic, high: Node, previous: Id, semantics: tuple[Id, Id]
) -> None:
    """Each wrap of the low word is seen by exactly one addition, so the pair is right once they have all finished."""
    memory, buffer, before = values.memory, statement.buffer, build.local("before", u32)
    carries = build.binary(Op.LT, build.binary(Op.ADD, before, statement.value), before)
    change = build.binary(Op.ADD, high, build.cast(u32, carries))

    def add() -> None:
        with values.scope():
            pointer = memory.pointer(buffer, memory.storage.view(buffer, _WORD), _WORD, ix.add(statement.index, 1))
            code.fresh(Opcode.AtomicIAdd, code.module.scalar(u32), pointer, *semantics, values.scalar(change))

    with values.scope():
        values.bind(before, previous)
        code.branch(values.scalar(build.binary(Op.NE, change, build.const(u32, 0))), add)


def _exchange_until_unchanged(
    code: FunctionBuilder, values: Values, statement: Atomic, location: tuple[Id, Id, Id], operand: Id
) -> None:
    dtype, word, relaxed = statement.buffer.dtype, code.module.scalar(u32), location[-1]
    current, change = build.local("current", dtype), build.local("change", dtype)

    def attempt(_: Id) -> Id:
        expected = code.fresh(Opcode.AtomicLoad, word, *location)
        with values.scope():
            values.bind(current, unpack(code, Packed(_WORD, [expected]), dtype, 0))
            values.bind(change, operand)
            (desired,) = pack(code, _WORD, dtype, [values.scalar(build.binary(statement.op, current, change))]).ids
        found = code.fresh(Opcode.AtomicCompareExchange, word, *location, relaxed, desired, expected)
        return code.pure(Opcode.INotEqual, code.bool, found, expected)

    code.loop(code.bool, values.scalar(ix.TRUE), lambda failed: failed, attempt, 0)
