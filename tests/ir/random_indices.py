"""Random index expressions as plain trees, which Python's own integers evaluate, and their simplified nodes."""

import math
import operator
import random

from pumice.ir import build
from pumice.ir import index as ix
from pumice.ir.expressions import Local
from pumice.ir.node import Op, fits_index, index_type, make, walk

LIMIT = 2**31 - 1
# Real shapes share factors, and that is what makes the rules fire.
FACTORS = (2, 2, 3, 4, 5, 7, 8, 16, 32, 224, 1024, 50176)
EXACT = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max,
    "//": lambda a, b: a // b if b else 0, "%": lambda a, b: a % b if b else 0,
    "select<": lambda a, b, c, d: c if a < b else d,
}  # fmt: skip
SIMPLIFYING = {
    "+": ix.add, "-": ix.sub, "*": ix.mul, "min": ix.minimum, "max": ix.maximum, "//": ix.floordiv, "%": ix.mod,
    "select<": lambda a, b, c, d: build.select(ix.less(a, b), c, d),
}  # fmt: skip
_ORDERING = {"min": Op.MIN, "max": Op.MAX, "//": Op.FLOOR_DIV, "%": Op.MOD}


class Indices:
    """A tree is a number, a variable, or a tuple of an operation and its operands."""

    def __init__(self, seed, with_selects=True):
        self.random, self.with_selects = random.Random(seed), with_selects
        self.variables = [self._variable(depth) for depth in range(1, self.random.randint(1, 3) + 1)]

    def _variable(self, depth):
        hi = self.number() - 1
        lo = self.random.choice([0, 0, 0, 0, -self.number(), hi // 2])
        return Local(f"v{depth}", index_type, lo, hi, depth)

    def number(self):
        draw = self.random
        if draw.random() < 0.2:
            return draw.choice([LIMIT, 2**30, 2**16, draw.randint(1, LIMIT), draw.randint(1, 2 ** draw.randint(1, 30))])
        value = 1
        for _ in range(draw.randint(1, 4)):
            factor = draw.choice(FACTORS)
            value *= factor if value * factor <= LIMIT else 1
        return value

    def signed(self):
        return self.number() * (-1 if self.random.random() < 0.15 else 1)

    def tree(self, depth=4):
        draw = self.random
        if depth == 0 or draw.random() < 0.08:
            return draw.choice(self.variables)
        a = self.tree(depth - 1)
        match draw.choice(["+", "+", "-", "shift", "*", "*", "//", "%", "transpose", "transpose", "min", "max", "any"]):
            case "+" | "-" as op:
                return op, a, self.tree(depth - 1)
            case "shift":
                return "+", a, self.signed()
            case "transpose":
                rows, columns = self.number(), self.number()
                return "+", ("*", ("%", a, rows), columns), ("//", a, rows)
            case "any" if self.with_selects and draw.random() < 0.5:
                return "select<", a, self.signed(), self.tree(depth - 1), self.tree(depth - 1)
            case "any":
                return draw.choice(["*", "//", "%", "min", "max"]), a, self.tree(depth - 1)
            case op:
                return op, a, self.signed()

    def points(self, count=12):
        """Overflow shows first at the ends of a range."""

        def value(var):
            anywhere = self.random.randint(var.lo, var.hi)
            return self.random.choice([var.lo, var.hi, max(var.hi - 1, var.lo), anywhere, anywhere])

        return [{var: value(var) for var in self.variables} for _ in range(count)]


def _fold(tree, leaf, operations):
    if isinstance(tree, tuple):
        return operations[tree[0]](*[_fold(operand, leaf, operations) for operand in tree[1:]])
    return leaf(tree)


def exact_value(tree, point):
    return _fold(tree, lambda leaf: point.get(leaf, leaf), EXACT)


def simplified(tree):
    return _fold(tree, ix.const, SIMPLIFYING)


def as_written(tree):
    """The node with every division, minimum and maximum left in place."""
    plain = {name: lambda a, b, op=op: make(op, index_type, (a, b)) for name, op in _ORDERING.items()}
    return _fold(tree, ix.const, SIMPLIFYING | plain)


def is_safe(node):
    return fits_index(node) and not node.may_overflow


def wrapped(value):
    return (value + 2**31) % 2**32 - 2**31


def node_value(root, point, after_each=int):
    """With `after_each=wrapped`, this is what 32-bit code computes."""
    values = {}
    for node in walk((root,)):
        args = [values[arg] for arg in node.args]
        values[node] = after_each(_apply(node, args, point))
    return values[root]


def _apply(node, args, point):
    match node.op:
        case Op.CONST:
            return node.value
        case Op.LOCAL:
            return point[node]
        case Op.SUM:
            return node.constant + sum(map(operator.mul, node.coefficients, args))
        case Op.PRODUCT:
            return math.prod(args)
        case Op.NONNEGATIVE:
            return args[0] >= 0
        case Op.SELECT:
            return args[1] if args[0] else args[2]
        case Op.AND | Op.OR:
            return all(args) if node.op is Op.AND else any(args)
    return EXACT[next(name for name, op in _ORDERING.items() if op is node.op)](*args)
