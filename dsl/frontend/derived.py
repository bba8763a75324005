"""Derived Params: lets a shape or an RVar's bounds come from f32 arithmetic, as in `pu.cast(pu.i32, 3 * sigma)`.

Such a cast becomes an integer Param that the caller doesn't pass, and that the host works out from its formula. All the
analyses then treat it as any other Param.
"""

from __future__ import annotations

from pumice.runtime.dtypes import f32, i32

from ..ir.build import Rewriter
from ..ir.expressions import DerivedParameter, MathCall, ParamRef
from ..ir.node import Node, Op, walk

_INTEGER_OPS = frozenset({Op.CONST, Op.SIZE, Op.PARAM, Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX})
_FLOAT_OPS = _INTEGER_OPS | {Op.DIV}
_FUNCTIONS = ("floor", "ceil", "rint", "abs")


def with_derived_params(root: Node) -> Node:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        is_derived = node.op is Op.CAST and node.dtype is i32 and args[0].dtype is f32
        if is_derived and all(map(_is_known_to_the_host, walk(node.args))):
            return ParamRef(i32, DerivedParameter(repr(node), i32, "", 0, node))
        return node.with_args(args)

    return Rewriter(rule)(root) if root.args else root


def formula_of(node: object) -> Node | None:
    parameter = node.parameter if isinstance(node, ParamRef) else None
    return parameter.formula if isinstance(parameter, DerivedParameter) else None


def _is_known_to_the_host(node: Node) -> bool:
    if node.dtype is not f32:
        return node.dtype is i32 and node.op in _INTEGER_OPS | {Op.FLOOR_DIV} and formula_of(node) is None
    return node.op in _FLOAT_OPS or node.op is Op.CAST or (isinstance(node, MathCall) and node.name in _FUNCTIONS)
