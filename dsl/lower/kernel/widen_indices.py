"""Index widening: computes in 64 bits whatever a kernel would otherwise divide or compare after it has overflowed.

    (1000000*x) % 7,  for x up to a million    becomes    index(i64(x) * 1000000 % 7)

A call is refused if an index that the user wrote would overflow, and simplification never adds an overflow. But that
check covers only the points that are needed. A kernel also evaluates indices at others: where a select discards an
inlined Func, and where the last tile of a loop overhangs its end.

Afterwards no index can overflow in a kernel of fixed sizes, and the verifier checks that. If indices depend on a call's
sizes, their ranges are too wide to tell, so this pass does nothing, and `emit/access.py` guards those accesses instead.
"""

from __future__ import annotations

from functools import partial, reduce

from pumice.runtime.dtypes import bool_, i64

from ...ir import build
from ...ir.expressions import Const, Sum
from ...ir.node import ORDERING_OPS, Node, Op, fits_index, index_type
from ...ir.statements import KernelIR, expressions, has_call_time_indices, map_expressions
from .context import KernelContext


def widen_indices(kernel: KernelIR, context: KernelContext) -> KernelIR:
    if not any(root.may_overflow for root in expressions(kernel.body)) or has_call_time_indices(kernel):
        return kernel
    exact: dict[Node, Node] = {}  # each index that may be beyond 32 bits, or is made from one that may, as an i64

    def widened(node: Node, narrow: Node) -> Node:
        return exact.get(node) or build.cast(i64, narrow)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_index = node.dtype is index_type and node.op is not Op.CAST
        if not (is_index or node.op is Op.NONNEGATIVE):
            return None
        if isinstance(node, Const) and not fits_index(node):
            exact[node] = build.const(i64, node.value)
        if not args or (fits_index(node) and exact.keys().isdisjoint(node.args)):
            return None
        wide = _in_64_bits(
            node, [new if new.dtype is bool_ else widened(old, new) for old, new in zip(node.args, args)]
        )
        if node.op is Op.NONNEGATIVE:
            return wide
        if node.op not in ORDERING_OPS or not fits_index(node):
            exact[node] = wide
        return build.cast(index_type, wide) if node.op in ORDERING_OPS else None

    return kernel.with_body(map_expressions(kernel.body, build.Rewriter(rule)))


def _in_64_bits(node: Node, operands: list[Node]) -> Node:
    if isinstance(node, Sum):
        terms = [build.binary(Op.MUL, x, build.const(i64, c)) for x, c in zip(operands, node.coefficients)]
        return reduce(partial(build.binary, Op.ADD), [*terms, build.const(i64, node.constant)])
    if node.op is Op.PRODUCT:
        return reduce(partial(build.binary, Op.MUL), operands)
    if node.op is Op.NONNEGATIVE:
        return build.binary(Op.LE, build.const(i64, 0), operands[0])
    return build.select(*operands) if node.op is Op.SELECT else build.binary(node.op, *operands)
