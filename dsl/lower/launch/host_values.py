"""Host values: translates index expressions of sizes and Params into the table that a runtime evaluates at each call.

    (W + 15) // 16    becomes    0: size W;  1: const 15;  2: add 0 1;  3: const 16;  4: div 2 3

Each entry refers only to earlier ones, and equal entries are stored once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
from pumice.runtime.dtypes import f32
from pumice.runtime.format.program import HostValue, Ref, ValueOp

from ...frontend.derived import formula_of
from ...ir import build
from ...ir.expressions import Const, IntConst, MathCall, Parameter, ParamRef, SizeRef, Sum
from ...ir.node import Node, Op, walk

_OPS: dict[Op, ValueOp] = {
    Op.FLOOR_DIV: "div", Op.MOD: "mod", Op.MIN: "min", Op.MAX: "max", Op.AND: "min", Op.OR: "max", Op.SELECT: "select",
    Op.ADD: "add", Op.MUL: "mul",
}  # fmt: skip
_FLOAT_OPS: dict[Op, ValueOp] = {
    Op.ADD: "fadd", Op.MUL: "fmul", Op.DIV: "fdiv", Op.MIN: "fmin", Op.MAX: "fmax", Op.CAST: "float",
}  # fmt: skip


class HostValues:
    def __init__(self, sizes: Sequence[str], positions: Mapping[Parameter, int]) -> None:
        self._sizes, self._positions = list(sizes), positions
        self.table: dict[HostValue, Ref] = {}
        self._refs: dict[Node, Ref] = {}

    def __call__(self, root: Node) -> Ref:
        for node in walk((root,), lambda node: node not in self._refs):
            self._refs[node] = self._translate(node, [self._refs[arg] for arg in node.args])
        return self._refs[root]

    def adopt(self, values: Sequence[HostValue]) -> list[Ref]:
        """Adds another table's values, and returns where each is in this one."""
        refs: list[Ref] = []
        for value in values:
            is_leaf = value.op in ("const", "size", "param")
            refs.append(self._add(value.op, *(value.operands if is_leaf else [refs[n] for n in value.operands])))
        return refs

    def _add(self, op: ValueOp, *operands: int) -> Ref:
        return self.table.setdefault(HostValue(op, operands), Ref(len(self.table)))

    def _translate(self, node: Node, args: list[Ref]) -> Ref:
        op = node.op
        if isinstance(node, IntConst):
            return self._add("const", int(node))
        if isinstance(node, SizeRef):
            return self._add("size", self._sizes.index(node.name))
        if formula := formula_of(node):
            return self(formula)
        if node.dtype is f32 and op is not Op.PARAM:
            return self._float(node, args)
        if op is Op.CAST:
            return self._add("int", *args)
        if op is Op.NEG or op is Op.SUB:
            negated = self._add("mul", args[-1], self._add("const", -1))
            return self._add("add", args[0], negated) if op is Op.SUB else negated
        if isinstance(node, ParamRef):
            return self._add("param", self._positions[node.parameter])
        if isinstance(node, Sum):
            pairs = zip(args, node.coefficients)
            terms = [arg if weight == 1 else self._add("mul", arg, self._add("const", weight)) for arg, weight in pairs]
            if node.constant:
                terms.append(self._add("const", node.constant))
            return reduce(lambda a, b: self._add("add", a, b), terms)
        if op is Op.PRODUCT:
            return reduce(lambda a, b: self._add("mul", a, b), args)
        if op is Op.NONNEGATIVE:
            return self._add("lt", self._add("const", -1), args[0])
        if op is Op.XOR or op is Op.NE:
            return self._add("eq", self._add("eq", *args), self._add("const", 0))
        if op is Op.NOT:
            return self._add("eq", args[0], self._add("const", 0))
        if op is Op.EQ:
            return self._add("eq", *args)
        if op is Op.LT or op is Op.LE:  # of bools
            return self._add(
                "lt", args[0], args[1] if op is Op.LT else self._add("add", args[1], self._add("const", 1))
            )
        return self._add(_OPS[op], *args)

    def _float(self, node: Node, args: list[Ref]) -> Ref:
        """A part of a derived Param's formula. The table holds an f32 as its bits."""

        def negated(ref: Ref) -> Ref:
            return self._add("fmul", ref, self(build.const(f32, -1)))

        match node.name if isinstance(node, MathCall) else node.op:
            case Op.CONST if isinstance(node, Const):
                return self._add("const", int(np.float32(node.value).view(np.uint32)))
            case Op.NEG:
                return negated(args[0])
            case Op.SUB:
                return self._add("fadd", args[0], negated(args[1]))
            case "abs":
                return self._add("fmax", args[0], negated(args[0]))
            case "floor":
                return self._add("ffloor", args[0])
            case "ceil":
                return negated(self._add("ffloor", negated(args[0])))
            case "rint":
                return self._add("frint", args[0])
        return self._add(_FLOAT_OPS[node.op], *args)
