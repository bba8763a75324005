"""Host values: translates index expressions of sizes and Params into the table that a runtime evaluates at each call.

    (W + 15) // 16    becomes    0: size W;  1: const 15;  2: add 0 1;  3: const 16;  4: div 2 3

Each entry refers only to earlier ones, and equal entries are stored once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from pumice.runtime.format.program import HostValue, Ref, ValueOp

from ...ir.expressions import IntConst, Parameter, ParamRef, SizeRef, Sum
from ...ir.node import Node, Op, walk

_OPS: dict[Op, ValueOp] = {
    Op.FLOOR_DIV: "div", Op.MOD: "mod", Op.MIN: "min", Op.MAX: "max", Op.AND: "min", Op.OR: "max", Op.SELECT: "select",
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
