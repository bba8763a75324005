"""Cells: the SPIR-V scalar or vector type that one load or store moves.

    four f32 are one vec4;    eight f16 are one uvec4;    one u8 is itself

A buffer is declared as an array of cells, so that a wide access is a single machine instruction.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from pumice.runtime.dtypes import DType, integer_type, u32

from .function import FunctionBuilder
from .module import Id
from .spirv import Opcode


class Cell(NamedTuple):
    scalar: DType
    components: int

    @property
    def nbytes(self) -> int:
        return self.scalar.itemsize * self.components


class Packed(NamedTuple):
    """Consecutive elements, held in one or more cells."""

    cell: Cell
    ids: list[Id]


def signless(dtype: DType) -> DType:
    return integer_type(dtype.bits, False) if dtype.is_integer else dtype


@cache
def natural_cell(dtype: DType, lanes: int) -> Cell:
    """The cell for this many elements. A vector has at most four components, so narrow types are packed in u32s."""
    nbytes = dtype.itemsize * lanes
    return Cell(u32, nbytes // 4) if dtype.itemsize < 4 <= nbytes else Cell(signless(dtype), lanes)


def unpack(code: FunctionBuilder, packed: Packed, dtype: DType, lane: int) -> Id:
    module, (scalar, components) = code.module, packed.cell
    per_scalar = scalar.itemsize // dtype.itemsize
    position, component = divmod(lane // per_scalar, components)
    result = packed.ids[position]
    if components > 1:
        result = code.pure(Opcode.CompositeExtract, module.scalar(scalar), result, component)
    if per_scalar > 1 or scalar.is_float != dtype.is_float:
        result = code.pure(Opcode.Bitcast, module.vector(dtype, per_scalar), result)
    if per_scalar > 1:
        result = code.pure(Opcode.CompositeExtract, module.scalar(dtype), result, lane % per_scalar)
    return result


def pack(code: FunctionBuilder, cell: Cell, dtype: DType, elements: list[Id]) -> Packed:
    per_scalar = cell.scalar.itemsize // dtype.itemsize
    scalars = _vectors(code, dtype, per_scalar, elements)
    if per_scalar > 1 or cell.scalar.is_float != dtype.is_float:
        scalars = [code.pure(Opcode.Bitcast, code.module.scalar(cell.scalar), group) for group in scalars]
    return Packed(cell, _vectors(code, cell.scalar, cell.components, scalars))


def _vectors(code: FunctionBuilder, dtype: DType, count: int, scalars: list[Id]) -> list[Id]:
    if count == 1:
        return scalars
    type_ = code.module.vector(dtype, count)
    return [code.pure(Opcode.CompositeConstruct, type_, *scalars[i : i + count]) for i in range(0, len(scalars), count)]
