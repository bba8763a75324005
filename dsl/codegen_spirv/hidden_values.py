"""Rules that hide integers from a driver's optimiser, where NVIDIA's driver 580 would silently get them wrong.

Each wraps a rule of `arithmetic.py`. As a saved program may run on any device, no target is exempt. They cost an
instruction or two. `tests/fuzz/test_integer_expressions.py` looks for more faults of this kind.
"""

from __future__ import annotations

from collections.abc import Callable

from pumice.runtime.dtypes import bool_, i64, u64

from ..ir.buffers import Buffer
from ..ir.expressions import Const
from ..ir.node import Node, Op
from .arithmetic import MAY_NEGATE, RULES, is_negation
from .function import FunctionBuilder
from .module import Id
from .spirv import Opcode


def _narrow_negation(code: FunctionBuilder, node: Node, *operands: Id) -> Id:
    """The driver negates 8- and 16-bit integers in a wider register, where -(-128) is 128 and doesn't wrap.

    It does wrap their sums, so this adds a zero. Each has its own decoy, or two of them could cancel.
    """
    result = RULES[node.op](code, node, *operands)
    if not node.dtype.is_integer or node.dtype.bits >= 32:
        return result
    # The driver also finds negations in `a - (a + b)` and `a * (b >> 15)`.
    is_general = node.op in (Op.SUB, Op.MUL) and not any(isinstance(each, Const) for each in node.args)
    if not is_negation(node) and not (is_general and node.dtype.is_signed):
        return result
    zero = code.opaque_zero(node.dtype, decoy=(2 * result + 1) % 128)
    return code.pure(Opcode.IAdd, code.module.scalar(node.dtype), result, zero)


def _mask(code: FunctionBuilder, node: Node, a: Id, b: Id) -> Id:
    """The driver does `(wide + flag) & 1` in one bit, and then always takes the low bit of `wide` to be set.

    It sees through casts, so a mask of any width is hidden if it may be the constant 1.
    """
    if node.dtype is bool_ or not any(map(_may_fold_to_one, node.args)):
        return RULES[Op.AND](code, node, a, b)
    if not _may_fold_to_one(node.args[1]):
        a, b = b, a
    return code.pure(Opcode.BitwiseAnd, code.module.scalar(node.dtype), a, code.opaque(node.dtype, b))


def _may_fold_to_one(node: Node) -> bool:
    """It may be the constant itself, or become that when the driver unrolls a loop."""
    return node.lo <= 1 <= node.hi and not any(isinstance(item, Buffer) for item in node.free)


def _division(code: FunctionBuilder, node: Node, a: Id, b: Id) -> Id:
    """The driver makes a mask of a 64-bit divisor that it finds to be 1 or 2, and can get the high word wrong.

    A remainder by the constant 2 is the mask of `_mask`.
    """
    dtype, divisor = node.dtype, node.args[1]
    if node.op is Op.MOD and node.is_opaque and divisor.lo == divisor.hi == 2:
        one = code.opaque(dtype, code.module.constant(dtype, 1))
        return code.pure(Opcode.BitwiseAnd, code.module.scalar(dtype), a, one)
    is_at_risk = dtype in (i64, u64) and divisor.lo != divisor.hi
    return RULES[node.op](code, node, a, code.opaque(dtype, b) if is_at_risk else b)


def _flag(code: FunctionBuilder, node: Node, x: Id) -> Id:
    """Both of those faults were found with a bool that had been cast to 64 bits, so its 1 is hidden too."""
    dtype, constant = node.dtype, code.module.constant
    if node.args[0].dtype is not bool_ or dtype not in (i64, u64):
        return RULES[Op.CAST](code, node, x)
    return code.select(dtype, x, code.opaque(dtype, constant(dtype, 1)), constant(dtype, 0))


IN_ANY_KERNEL: dict[Op, Callable[..., Id]] = dict.fromkeys(MAY_NEGATE, _narrow_negation)
BESIDE_WIDE_INTEGERS: dict[Op, Callable[..., Id]] = {
    Op.AND: _mask,
    Op.MOD: _division,
    Op.FLOOR_DIV: _division,
    Op.CAST: _flag,
}
