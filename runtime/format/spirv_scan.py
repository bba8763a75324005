"""Facts about a kernel that a Program doesn't state, read from its SPIR-V."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from ..dtypes import DType, bf16, f16, f32, integer_type

_HEADER_WORDS = 5
_BUILT_IN, _NUM_WORKGROUPS = 11, 24


class _Code(IntEnum):
    """The opcodes that are looked for."""

    TYPE_INT, TYPE_FLOAT, CONSTANT, FUNCTION, DECORATE, LOOP_MERGE, TYPE_MATRIX = 21, 22, 43, 54, 71, 246, 4456


def _instructions(spirv: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yields each instruction's opcode and operands."""
    words, position = memoryview(spirv).cast("I"), _HEADER_WORDS
    while position < len(words):
        end = position + max(words[position] >> 16, 1)
        yield words[position] & 0xFFFF, words[position + 1 : end]
        position = end


def has_loop(spirv: bytes) -> bool:
    return any(opcode == _Code.LOOP_MERGE for opcode, _ in _instructions(spirv))


def reads_workgroup_count(spirv: bytes) -> bool:
    for opcode, operands in _instructions(spirv):
        if opcode == _Code.FUNCTION:  # All decorations come before the first function.
            break
        if opcode == _Code.DECORATE and operands[1:].tolist() == [_BUILT_IN, _NUM_WORKGROUPS]:
            return True
    return False


def fragment_types(spirv: bytes) -> set[tuple[int, int, int, DType | None]]:
    """The use (0 for A, 1 for B and 2 for the accumulator), rows, columns and element of each cooperative matrix."""
    scalars: dict[int, DType] = {}
    constants: dict[int, int] = {}
    found = set()
    for opcode, operands in _instructions(spirv):
        match opcode, operands.tolist():
            case _Code.TYPE_INT, [result, 8 | 16 | 32 as bits, is_signed]:
                scalars[result] = integer_type(bits, bool(is_signed))
            case _Code.TYPE_FLOAT, [result, 16 | 32 as bits, *encoding]:
                scalars[result] = bf16 if encoding else f16 if bits == 16 else f32
            case _Code.CONSTANT, [_, result, value]:
                constants[result] = value
            case _Code.TYPE_MATRIX, [_, element, _, *sizes] if len(sizes) == 3:
                rows, columns, use = (constants.get(each, 0) for each in sizes)
                found.add((use, rows, columns, scalars.get(element)))
            case _Code.FUNCTION, _:  # All types come before the first function.
                break
    return found
