"""Facts about a kernel that a Program doesn't state, read from its SPIR-V."""

from __future__ import annotations

from collections.abc import Iterator

_HEADER_WORDS = 5
_OP_FUNCTION, _OP_DECORATE, _OP_LOOP_MERGE = 54, 71, 246
_BUILT_IN, _NUM_WORKGROUPS = 11, 24


def _instructions(spirv: bytes) -> Iterator[tuple[int, memoryview]]:
    """Yields each instruction's opcode and operands."""
    words, position = memoryview(spirv).cast("I"), _HEADER_WORDS
    while position < len(words):
        end = position + max(words[position] >> 16, 1)
        yield words[position] & 0xFFFF, words[position + 1 : end]
        position = end


def has_loop(spirv: bytes) -> bool:
    return any(opcode == _OP_LOOP_MERGE for opcode, _ in _instructions(spirv))


def reads_workgroup_count(spirv: bytes) -> bool:
    for opcode, operands in _instructions(spirv):
        if opcode == _OP_FUNCTION:  # All decorations come before the first function.
            break
        if opcode == _OP_DECORATE and operands[1:].tolist() == [_BUILT_IN, _NUM_WORKGROUPS]:
            return True
    return False
