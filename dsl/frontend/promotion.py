"""The type that mixed operands are brought to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pumice.runtime.dtypes import DType, bool_, f32, i32

from ..ir.build import const
from ..ir.node import Node, Op, make
from .location import definition_error

# A typed node, or a weak Python number that takes the type of what it meets.
Operand = Node | int | float


def promote_types(a: DType, b: DType) -> DType:
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float and a.bits == b.bits:
        return f32
    wider = a if a.bits > b.bits else b
    if a.is_signed != b.is_signed and (a.bits == b.bits or not wider.is_signed):
        raise definition_error(
            f"{a} and {b} differ in sign, and neither holds all values of the other; pu.cast one of them"
        )
    return wider


def common_type(operands: Sequence[Operand]) -> DType:
    typed = [operand.dtype for operand in operands if isinstance(operand, Node)]
    if len(typed) == len(operands) and len(set(typed)) == 1:
        return typed[0]
    # A float settles the matter before two integers can disagree about sign.
    dtype = next((each for each in typed if each.is_float), bool_)
    if not dtype.is_float and any(isinstance(operand, float) for operand in operands):
        return f32
    for each in typed:
        dtype = promote_types(dtype, each)
    return i32 if dtype is bool_ and len(typed) < len(operands) else dtype


def fits(number: int | float, dtype: DType) -> bool:
    if dtype.is_float:
        return math.isfinite(const(dtype, number).value) or (isinstance(number, float) and not math.isfinite(number))
    return isinstance(number, int) and dtype.min <= number <= dtype.max


def converted(operand: Operand, dtype: DType) -> Node:
    if isinstance(operand, Node):
        return operand if operand.dtype is dtype else make(Op.CAST, dtype, (operand,))
    if not fits(operand, dtype):
        raise definition_error(
            f"the literal {operand} doesn't fit {dtype}; pu.cast it or the other operand to a type that holds it"
        )
    return const(dtype, operand)


def promoted(operands: Sequence[Operand]) -> tuple[Node, ...]:
    dtype = common_type(operands)
    return tuple(converted(operand, dtype) for operand in operands)
