"""Conversions between the types that a device has."""

from __future__ import annotations

from pumice.runtime.dtypes import DType, bool_, f16, f32, integer_type, u32

from ..ir.node import Node
from .function import FunctionBuilder
from .module import Id
from .spirv import Opcode


def cast(code: FunctionBuilder, node: Node, x: Id) -> Id:
    dtype, source, module = node.dtype, node.args[0].dtype, code.module
    if source is bool_:
        return code.select(dtype, x, module.constant(dtype, 1), module.constant(dtype, 0))
    if dtype is bool_:
        differs = Opcode.FUnordNotEqual if source.is_float else Opcode.INotEqual
        return code.pure(differs, code.bool, x, module.constant(source, 0))
    if not source.is_float:
        if not dtype.is_float:
            return _resize(code, dtype, source, x, node.args[0].lo < 0)
        # Converting through f32 is safe: any integer that f32 has to round overflows f16 anyway.
        wide = f32 if dtype is f16 else dtype
        x, source = _to_float(code, wide, node.args[0], x), wide
    if not dtype.is_float:
        return _saturate(code, dtype, *((f32, convert_float(code, f32, x)) if source is f16 else (source, x)))
    if dtype.bits < source.bits:
        return _narrow_in_a_pair(code, x) if (source, dtype) == (f32, f16) else narrow(code, dtype, x)
    return x if dtype is source else convert_float(code, dtype, x)


def bitcast(code: FunctionBuilder, node: Node, x: Id) -> Id:
    source = node.args[0].dtype
    if bool_ in (node.dtype, source):
        return cast(code, node, x)
    return x if node.dtype.is_float == source.is_float else code.pure(Opcode.Bitcast, code.module.scalar(node.dtype), x)


def convert_float(code: FunctionBuilder, dtype: DType, x: Id) -> Id:
    return code.pure(Opcode.FConvert, code.module.scalar(dtype), x)


def _resize(code: FunctionBuilder, dtype: DType, source: DType, x: Id, signed: bool) -> Id:
    if dtype.bits == source.bits:
        return x
    return code.pure(Opcode.SConvert if signed else Opcode.UConvert, code.module.scalar(dtype), x)


def _to_float(code: FunctionBuilder, dtype: DType, integer: Node, x: Id) -> Id:
    module, source, type_ = code.module, integer.dtype, code.module.scalar(dtype)
    if integer.lo < 0:  # spirv-opt, which some drivers run, folds this by the sign of the operand's type
        x = code.pure(Opcode.Bitcast, module.declared_sign(source), x)
    if source.is_signed or (source.bits >= 32 and integer.hi < 1 << source.bits - 1):
        return code.pure(Opcode.ConvertSToF, type_, x)
    if source is not u32 or dtype is not f32:
        return code.pure(Opcode.ConvertUToF, type_, x)
    # Some drivers round twice when the top bit is set. Each half converts exactly, and their sum rounds once.
    halves = [code.pure(Opcode.BitwiseAnd, module.scalar(u32), x, module.word(mask)) for mask in (0xFFFF0000, 0xFFFF)]
    return code.pure(Opcode.FAdd, type_, *[code.pure(Opcode.ConvertUToF, type_, half) for half in halves])


def narrow(code: FunctionBuilder, dtype: DType, x: Id) -> Id:
    """Rounds a float to a narrower type, in a way that the driver can't optimise away.

    Drivers drop a narrowing whose result is widened again. So its bits are XORed with a zero that they can't see.
    """
    bits = integer_type(dtype.bits, False)
    type_ = code.module.scalar(bits)
    rounded = code.pure(Opcode.Bitcast, type_, convert_float(code, dtype, x))
    hidden = code.pure(Opcode.BitwiseXor, type_, rounded, code.opaque_zero(bits))
    return code.pure(Opcode.Bitcast, code.module.scalar(dtype), hidden)


def _narrow_in_a_pair(code: FunctionBuilder, x: Id) -> Id:
    """`narrow`, from f32 to f16. NVIDIA converts a lone f32 in its slowest unit, but a pair at full speed."""
    module = code.module
    halves, word = module.vector(f16, 2), module.scalar(u32)
    pair = code.pure(Opcode.CompositeConstruct, module.vector(f32, 2), x, module.constant(f32, 1))
    rounded = code.pure(Opcode.Bitcast, word, code.pure(Opcode.FConvert, halves, pair))
    hidden = code.pure(Opcode.BitwiseXor, word, rounded, code.opaque_zero(u32))
    return code.pure(Opcode.CompositeExtract, module.scalar(f16), code.pure(Opcode.Bitcast, halves, hidden), 0)


def _saturate(code: FunctionBuilder, dtype: DType, source: DType, x: Id) -> Id:
    module = code.module
    precision = 24 if source is f32 else 53
    dropped = max(dtype.max.bit_length() - precision, 0)
    largest = dtype.max >> dropped << dropped  # the largest float that fits the integer type
    lowest = module.constant(source, dtype.min)
    # A comparison, unlike a clamp, treats NaN alike on every device.
    clamped = code.select(source, code.pure(Opcode.FOrdLessThan, code.bool, lowest, x), x, lowest)
    clamped = code.glsl("FMin", source, clamped, module.constant(source, largest))
    wide = dtype if dtype.bits >= 32 else integer_type(32, True)
    result = code.pure(Opcode.ConvertFToS if wide.is_signed else Opcode.ConvertFToU, module.scalar(wide), clamped)
    if dropped:
        beyond = code.pure(Opcode.FOrdLessThan, code.bool, module.constant(source, largest), x)
        result = code.select(wide, beyond, module.constant(wide, dtype.max), result)
    if dtype.is_signed:
        result = code.select(wide, code.pure(Opcode.IsNan, code.bool, x), module.constant(wide, 0), result)
    return _resize(code, dtype, wide, result, dtype.is_signed)
