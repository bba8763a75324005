"""Machine parameters: the device model's figures for a whole target, and what expressions cost on it.

Every cost in the autoscheduler is counted in operations, and one operation is an addition at one point. For example,
`exp(a[x]) + b[x]` costs 16 + 1 operations for its arithmetic, and `LOAD_COST` for each of its two reads.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pumice.runtime.device_model import DeviceModel
from pumice.runtime.target import Target

from ..ir.expressions import BIT_COUNTS, Call, Const, MathCall, While
from ..ir.node import Node, Op, index_type, walk
from ..tiling.integers import floor_power

LOAD_COST = 4  # A read that a cache serves.
SHARED_LOAD_COST = 2
SECTOR_BYTES, CACHE_LINE_BYTES = 32, 128  # A sector is the least that one memory transaction moves.
_GATHER_COST = 6  # What a read costs in addition, if its index is computed from data.
_TYPICAL_STEPS = 64
_MATH_COST, _MATH_INSTRUCTIONS = 16, 56  # Special cases make such a function's code longer than it is slow.
_CHEAP_MATH = frozenset({
    "abs", "floor", "ceil", "trunc", "round", "rint", "sign", "isnan", "isinf", "fma", "lerp",
    "strict_add", "strict_mul",
})  # fmt: skip
_FREE = frozenset({Op.CONST, Op.SIZE, Op.PARAM, Op.LOCAL, Op.BITCAST, Op.NEG})


@dataclass(frozen=True)
class MachineParams:
    model: DeviceModel
    compute_units: int
    dispatch_cost: float
    # How many threads it takes to keep the whole device busy.
    busy_threads: int
    # The size of an ordinary workgroup, and of the largest.
    workgroup_threads: int
    max_threads: int
    # How many threads run in lockstep, or a usual number if the target doesn't say.
    subgroup_threads: int
    # The most threads that may share one reduction. Where barriers are dear, that is one subgroup, which needs none.
    max_reduction_threads: int

    @staticmethod
    def of(target: Target) -> MachineParams:
        model, units = target.model, target.compute_units
        threads = floor_power(min(target.max_invocations, target.max_workgroup_size[0], model.max_workgroup_threads))
        subgroup = min(target.subgroup_size, threads) if "subgroups" in target.features else 1
        return MachineParams(
            model=model,
            compute_units=units,
            dispatch_cost=model.dispatch_cost_per_unit * units,
            busy_threads=model.busy_threads_per_unit * units,
            workgroup_threads=min(model.workgroup_threads, threads),
            max_threads=threads,
            subgroup_threads=target.subgroup_size or 32,
            max_reduction_threads=threads if model.has_cheap_barriers else subgroup,
        )

    @property
    def min_workgroup_threads(self) -> int:
        """A smaller workgroup would leave a part of a subgroup idle, or cost too much to launch for what it does."""
        return max(self.subgroup_threads, 32)


def count_operations(roots: Iterable[Node]) -> int:
    """The arithmetic in these expressions. Index arithmetic is left out, because neighbouring points share it."""
    return sum(map(node_operations, walk(roots, lambda node: node.is_opaque)))


def node_operations(node: Node) -> int:
    """What one node costs, without its operands."""
    if isinstance(node, Call):
        return _GATHER_COST if any(index.is_opaque for index in node.args) else 0
    if isinstance(node, While):  # Its operands are counted once anyway. A loop is taken to run a part of its steps.
        return count_operations(node.following) * min(node.max_steps.hi, _TYPICAL_STEPS) // len(node.carried)
    if node.op in _FREE or node.dtype is index_type:
        return 0
    if isinstance(node, MathCall):
        is_small_power = node.name == "power" and isinstance(node.args[1], Const) and node.args[1].value in (2, 3)
        is_cheap = is_small_power or node.name in _CHEAP_MATH or node.name in BIT_COUNTS
        return 1 if is_cheap else 4 if node.name.startswith("fast") else _MATH_COST
    if node.op in (Op.DIV, Op.FLOOR_DIV, Op.MOD):
        return 3 if node.args[1].op is Op.CONST else 8
    return 1


def count_instructions(roots: Iterable[Node]) -> int:
    """About how many SPIR-V instructions these expressions become. Unlike their cost, it includes their indices."""
    return sum(map(node_instructions, walk(roots, lambda node: bool(node.args))))


def node_instructions(node: Node) -> int:
    if isinstance(node, Call):
        return LOAD_COST
    if isinstance(node, While) or node.dtype is index_type:
        return len(node.args)
    operations = node_operations(node)
    return _MATH_INSTRUCTIONS if operations == _MATH_COST else operations
