"""What things cost on a device. Time is counted in operations: one is what an addition at one point takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pumice.runtime.target import Target

from ..ir.node import Node, Op, index_type, walk

LOAD = 4  # a read that a cache serves
SHARED_ACCESS = 2
_GATHER = 6  # what a read at a computed index adds
_CHEAP_MATH = frozenset({"abs", "floor", "ceil", "trunc", "round", "rint", "sign", "isnan", "isinf", "fma", "lerp"})
_FREE = frozenset({Op.CONST, Op.SIZE, Op.PARAM, Op.LOCAL, Op.BITCAST, Op.NEG})


@dataclass(frozen=True)
class Machine:
    target: Target
    dispatch: float
    byte: float  # of traffic to device memory
    busy_threads: int  # enough to hide the latency of memory
    most_threads: int  # in a workgroup
    row_threads: int  # the most that share a reduction. On a processor, only as many as need no barrier
    most_unrolled: int  # operations in one thread's straight-line code

    @staticmethod
    def of(target: Target) -> Machine:
        units, threads = target.compute_units, floor_power(min(target.max_invocations, target.max_workgroup_size[0]))
        if target.is_cpu:
            subgroup = min(target.subgroup_size, threads) if "subgroups" in target.features else 1
            return Machine(target, 5e5, 4, 64 * units, min(threads, 128), subgroup, 600)
        return Machine(target, 4e5 * units, 6, 512 * units, threads, threads, 2400)

    @property
    def threads(self) -> int:
        """The size of an ordinary workgroup."""
        return min(64 if self.target.is_cpu else 128, self.most_threads)


def operations(roots: Iterable[Node]) -> int:
    """The arithmetic in these expressions, without their reads. Indices count little, since neighbours share them."""
    return sum(map(own_operations, walk(roots, lambda node: node.is_opaque)))


def own_operations(node: Node) -> int:
    if node.op is Op.CALL:
        return _GATHER * any(index.is_opaque for index in node.args)
    if node.op in _FREE or node.dtype is index_type:
        return 0
    if node.op is Op.MATH and node.value == "power" and node.args[1].op is Op.CONST and node.args[1].value in (2, 3):
        return 1
    if node.op is Op.MATH:
        return 1 if node.value in _CHEAP_MATH else 4 if node.value.startswith("fast") else 16
    if node.op in (Op.DIV, Op.FLOOR_DIV, Op.MOD):
        return 3 if node.args[1].op is Op.CONST else 8
    return 1


def floor_power(value: float) -> int:
    """The largest power of two that is at most `value`, or 1."""
    return 1 << max(int(value), 1).bit_length() - 1


def ceil_power(value: float) -> int:
    return floor_power(2 * value - 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
