"""Math expansion: replaces each math function with arithmetic whose error bound is the same on every driver.

    exp(x)    becomes    exp2((x - n*ln 2) * log2(e)) * 2**n,  where n = round(x * log2(e))

Afterwards the kernel has no MathCall. The formulas are in `lower/math`.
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
