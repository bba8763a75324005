"""Index expressions of sizes and Params, as the table of values that a runtime evaluates at each call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from pumice.runtime.format.program import HostValue, Ref, ValueOp

from ...ir.node import Node, Op, Parameter, walk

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
        if op is Op.CONST:
            return self._add("const", int(node.value))
        if op is Op.SIZE:
            return self._add("size", self._sizes.index(node.value.name))
        if op is Op.PARAM:
            return self._add("param", self._positions[node.value])
        if op is Op.SUM:
            weights, constant = node.value
            terms = [arg if w == 1 else self._add("mul", arg, self._add("const", w)) for arg, w in zip(args, weights)]
            return reduce(lambda a, b: self._add("add", a, b), terms + [self._add("const", constant)] * bool(constant))
        if op is Op.PRODUCT:
            return reduce(lambda a, b: self._add("mul", a, b), args)
        if op is Op.NONNEGATIVE:
            return self._add("lt", self._add("const", -1), args[0])
        if op is Op.XOR or op is Op.NE:
            return self._add("eq", self._add("eq", *args), self._add("const", 0))
        if op is Op.NOT or op is Op.EQ:
            return self._add("eq", *args, *[self._add("const", 0)] * (op is Op.NOT))
        if op is Op.LT or op is Op.LE:  # of bools
            return self._add(
                "lt", args[0], args[1] if op is Op.LT else self._add("add", args[1], self._add("const", 1))
            )
        return self._add(_OPS[op], *args)
