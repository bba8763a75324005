"""Expands each math function into arithmetic with a known error bound, so that results don't rest on the driver's.

exp(x)    becomes    a reduction of x to a small range, a polynomial there, and a scaling by a power of two
"""

from __future__ import annotations

from ...ir import build
from ...ir.expressions import MathCall
from ...ir.node import Node, Op
from ...ir.statements import KernelIR, map_expressions
from ..math import expand_math
from ..math.bits import high_word_of_product
from .context import KernelContext


def expand_math_calls(kernel: KernelIR, context: KernelContext) -> KernelIR:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.SHR:
            return high_word_of_product(*args)
        return expand_math(node, args) if isinstance(node, MathCall) else None

    return kernel.with_body(map_expressions(kernel.body, build.Rewriter(rule)))
