"""Evaluates expanded math functions as the least accurate driver that Vulkan allows might."""

import numpy as np
import pumice as pu
from pumice.ir.build import Rewriter
from pumice.ir.expressions import Intrinsic
from pumice.ir.node import Op, walk
from pumice.lower.math import expand_math

PLAIN = {
    Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.NEG: np.negative, Op.MIN: np.minimum,
    Op.MAX: np.maximum, Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor, Op.NOT: np.invert,
    Op.SHL: np.left_shift, Op.SHR: np.right_shift, Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal,
    Op.NE: np.not_equal, Op.SELECT: np.where, "StrictAdd": np.add, "StrictSub": np.subtract, "StrictMul": np.multiply,
    "FAbs": np.abs, "Floor": np.floor, "Ceil": np.ceil, "Trunc": np.trunc, "RoundEven": np.rint, "FMin": np.fmin,
    "FMax": np.fmax, "FClamp": lambda x, lo, hi: np.fmin(np.fmax(x, lo), hi),
}  # fmt: skip


class SloppyDriver:
    def __init__(self, fuses, flushes):
        self.fuses, self.flushes, self.random = fuses, flushes, np.random.default_rng(0)

    def run(self, function, *arrays):
        params = [pu.Param(f"p{i}", pu.constant(array[:1]).dtype) for i, array in enumerate(arrays)]
        expand = Rewriter(lambda node, args: expand_math(node, args) if node.op is Op.MATH else None)
        root = expand(function(*params).node)
        values = {param.node: array for param, array in zip(params, arrays)}
        with np.errstate(all="ignore"):
            for node in walk([root]):
                if node not in values:
                    values[node] = self.evaluate(node, [values[arg] for arg in node.args])
        return np.broadcast_to(values[root], arrays[0].shape)

    def evaluate(self, node, args):
        dtype = node.dtype.numpy
        if node.op is Op.CONST:
            return np.array([node.value], dtype)
        if node.op is Op.BITCAST:
            return args[0].view(dtype)
        if node.op is Op.CAST:
            return args[0].astype(dtype)
        if node.op is Op.SELECT:
            return np.where(*args)
        return self.flushed(
            self.arithmetic(node.name if isinstance(node, Intrinsic) else node.op, dtype, *map(self.flushed, args))
        )

    def arithmetic(self, name, dtype, *args):
        if name in ("Floor", "Ceil", "Trunc", "RoundEven") and dtype.itemsize == 8:  # as lavapipe without AVX-512
            return np.where(np.abs(args[0]) > 2**24, args[0], PLAIN[name](*args))
        if name in PLAIN:
            return PLAIN[name](*args)
        a, *others = (arg.astype(np.longdouble if dtype.itemsize == 8 else np.float64) for arg in args)
        if name in ("Fma", "StrictFma"):
            return (a * others[0] + others[1]).astype(dtype) if self.fuses else args[0] * args[1] + args[2]
        if name is Op.DIV:
            too_large = np.abs(others[0]) > 1 / np.finfo(dtype).tiny
            return self.off_by(2.5, a / np.where(too_large, others[0] * np.inf, others[0]), dtype)
        if name == "Exp2":
            return self.off_by(3 + 2 * np.minimum(np.abs(a), 200), np.exp2(a), dtype)
        inverse_root = self.off_by(2, 1 / np.sqrt(a), dtype)
        return {"InverseSqrt": inverse_root, "Sqrt": self.off_by(2.5, 1 / inverse_root.astype(a.dtype), dtype)}[name]

    def off_by(self, ulps, exact, dtype):
        """The float furthest from `exact`, on a random side, that is still within `ulps` of it."""
        rounded = exact.astype(dtype)
        unit = np.ldexp(exact.dtype.type(1), np.frexp(exact)[1] - np.finfo(dtype).nmant - 1)
        worst = (exact + self.random.choice([-1, 1], exact.shape) * ulps * unit).astype(dtype)
        worst = np.where(np.abs(worst - exact) > ulps * unit, np.nextafter(worst, rounded), worst)
        return np.where(np.isfinite(rounded) & np.isfinite(worst) & (rounded != 0), worst, rounded)

    def flushed(self, x):
        if not self.flushes or x.dtype.kind != "f":
            return x
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)
