"""Loads and stores of bools, and of types that the target lacks.

Device and shared memory keep their real layout, and are accessed as integers from which the elements are unpacked.
Registers have no layout to keep, so they usually store each value as `values.py` holds it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import or_

from pumice.runtime.dtypes import DType, bool_, integer_type, u32

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.buffers import Buffer, Space
from ...ir.node import Node, Op, index_type
from .values import Held, Representation, single
from .words import Word


class EmulatedMemory:
    def __init__(self, held: Representation) -> None:
        self._held = held
        self._replacements: dict[Buffer, Buffer] = {}

    def stored_type(self, buffer: Buffer) -> DType:
        dtype, held = buffer.dtype, self._held
        if buffer.space in (Space.TEXTURE, Space.FRAGMENT) or not (dtype in held.missing or dtype is bool_):
            return dtype
        bits = integer_type(dtype.bits, False)
        if buffer.space is Space.REGISTER and (not buffer.packed or bits in held.missing):
            return held.holder(dtype)
        return u32 if bits in held.missing else bits

    def _keeps_values(self, buffer: Buffer) -> bool:
        """Whether each element is stored as the node that holds it, and so needs no packing or unpacking."""
        stored = self.stored_type(buffer)
        widened = buffer.space is Space.REGISTER and stored.bits > buffer.dtype.bits
        return stored is buffer.dtype or widened

    def retyped(self, buffer: Buffer) -> Buffer:
        stored = self.stored_type(buffer)
        if stored is buffer.dtype:
            return buffer
        if buffer not in self._replacements:
            size, packed = buffer.size, False
            if not self._keeps_values(buffer):
                size, packed = ix.ceildiv(ix.mul(size, buffer.dtype.itemsize), stored.itemsize), buffer.packed
            # In device memory, the new buffer is another view of the same bytes.
            within = (buffer.within or buffer) if buffer.space is Space.GLOBAL else None
            self._replacements[buffer] = replace(buffer, dtype=stored, size=size, packed=packed, within=within)
        return self._replacements[buffer]

    def load(self, buffer: Buffer, index: Node, guard: Node, lanes: int) -> list[Held]:
        new, dtype, held = self.retyped(buffer), buffer.dtype, self._held
        if self._keeps_values(buffer):
            return [*_load_lanes(new, index, guard, lanes)]
        if dtype.bits == 64:
            words = [Word(x) for x in _load_lanes(new, ix.mul(index, 2), guard, 2 * lanes)]
            return [held.from_words(dtype, words[i : i + 2]) for i in range(0, len(words), 2)]
        per_unit = new.dtype.bits // dtype.bits
        units = [Word(x) for x in _load_lanes(new, ix.floordiv(index, per_unit), guard, max(lanes // per_unit, 1))]
        if lanes < per_unit:
            units = [units[0] >> _first_bit(index, dtype)]
        return [held.from_words(dtype, [units[i // per_unit] >> i % per_unit * dtype.bits]) for i in range(lanes)]

    def store(self, buffer: Buffer, index: Node, values: list[Held], guard: Node) -> st.Statement:
        new, dtype = self.retyped(buffer), buffer.dtype
        if self._keeps_values(buffer):
            return st.Store(new, index, tuple(map(single, values)), guard)
        words = [word for value in values for word in self._held.to_words(dtype, value)]
        if dtype.bits == 64:
            return st.Store(new, ix.mul(index, 2), tuple(word.node for word in words), guard)
        per_unit = new.dtype.bits // dtype.bits
        shifted = [word << i % per_unit * dtype.bits for i, word in enumerate(words)]
        units = [reduce(or_, shifted[i : i + per_unit]) for i in range(0, len(words), per_unit)]
        if len(values) >= per_unit:
            return st.Store(new, ix.floordiv(index, per_unit), tuple(unit.to(new.dtype) for unit in units), guard)
        return st.If(guard, _store_part_of_word(new, index, dtype, units[0], len(values)))

    def atomic(self, buffer: Buffer, index: Node, op: Op, value: Held, guard: Node) -> st.Body:
        """An atomic on a 64-bit integer. Its words change one after the other, so nothing may read it meanwhile."""
        new, first = self.retyped(buffer), ix.mul(index, 2)
        low, high = (word.node for word in self._held.to_words(buffer.dtype, value))
        if op is Op.ADD:
            return (st.Atomic(new, first, op, low, guard, high),)
        return st.Atomic(new, first, op, low, guard), st.Atomic(new, ix.add(first, 1), op, high, guard)


def _load_lanes(buffer: Buffer, index: Node, guard: Node, lanes: int) -> list[Node]:
    loaded = build.load(buffer, index, guard, lanes)
    return [loaded] if lanes == 1 else [build.lane(loaded, i) for i in range(lanes)]


def _first_bit(index: Node, dtype: DType) -> Word:
    return Word(ix.mul(ix.mod(index, 32 // dtype.bits), dtype.bits))


def _store_part_of_word(buffer: Buffer, index: Node, dtype: DType, bits: Word, lanes: int) -> st.Body:
    """Clears and then sets the bits atomically, as other invocations may be writing the rest of the word."""
    field = build.local("field", u32)
    # The value and the index may read the bits that are about to be cleared, so both are computed first.
    lets = [st.Let(field, bits.node)]
    if buffer in index.free:
        lets.append(st.Let(build.local("position", index_type), index))
        index = lets[-1].var
    word, first = ix.floordiv(index, 32 // dtype.bits), _first_bit(index, dtype)
    mask = Word((1 << lanes * dtype.bits) - 1) << first
    return (
        *lets,
        st.Atomic(buffer, word, Op.AND, (~mask).node),
        st.Atomic(buffer, word, Op.OR, (Word(field) << first).node),
    )
