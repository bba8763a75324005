"""Products whose right operand is stored as fragments: their tiles, and the copy that puts an argument in that order.

Such an operand is streamed from device memory into registers, so subgroups that share its columns each load them again.
The best tiles therefore have their subgroups side by side, each with a strip of 32 columns from top to bottom.
`lower/emit/tile_streaming.py` has the main loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from pumice.runtime.dtypes import DType, f16
from pumice.runtime.errors import ScheduleError
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.sources import Source
from ..frontend.variables import Var
from ..lower.describe.fragment_order import FragmentOrder, knows_fragment_layout
from ..lower.describe.tile_shapes import matrix_unit
from .cost_model import ranked_configs
from .matmul import MatmulTile
from .resources import MatmulOperands, MatmulProblem

# The copy pays for its dispatch and its traffic only if the product is this large, and uses each element this often.
_MULTIPLIES_PER_UNIT_TO_COPY = 1 << 25
_MIN_USES = 1024
_BLOCKS_IN_A_WORKGROUP = 4, 2  # along the argument's rows, and across them


def can_stream(target: Target, dtype: DType) -> bool:
    return knows_fragment_layout(target) and dtype is f16 and matrix_unit(dtype, dtype, target) is not None


def pays_to_copy(target: Target, elements: int, multiplies: int) -> bool:
    return multiplies >= max(_MIN_USES * elements, _MULTIPLIES_PER_UNIT_TO_COPY * target.compute_units)


def stream_right_operand(
    schedule: Schedule, target: Target, product: Func, operand: Source, k_axis: int, *, sizes: Sequence[int]
) -> MatmulTile | None:
    """Has `product` read its right operand from a copy that is stored as fragments, if that pays.

    `k_axis` is one of the operand's last two, and `sizes` are the likely batch, rows, columns and depth. If there is
    now a copy, it returns the tile that suits it.
    """
    batch, rows, columns, depth = sizes
    k_axis += operand.ndim if k_axis < 0 else 0
    if operand.ndim < 2 or k_axis not in (operand.ndim - 2, operand.ndim - 1):
        raise ScheduleError(f"k_axis must be one of the last two axes of {operand.name}, which has {operand.ndim}")
    if not can_stream(target, operand.dtypes[0]) or not pays_to_copy(target, batch * columns * depth, prod(sizes)):
        return None
    operands = replace(MatmulOperands.of(target, f16, f16), is_k_major=(True, True), is_streamed=True)
    problem = MatmulProblem(
        batch, rows, columns, depth, depth, operands, is_plain=isinstance(operand.shape[k_axis], int)
    )
    best = ranked_configs(problem, target, 1, may_split=False)
    if best:
        stage_as_fragments(schedule, target, product, operand, 2 * operand.ndim - 3 - k_axis, k_axis)
    return MatmulTile(*best[0][:5]) if best else None


def stage_as_fragments(
    schedule: Schedule, target: Target, product: Func, operand: Source, column_axis: int, k_axis: int
) -> None:
    """Has `product` read a copy of `operand` that is stored as fragments, which a kernel of its own makes.

    Both axes are split into the digits of that order. A thread takes those that make up a vector of either array.
    """
    unit, axes = matrix_unit(f16, f16, target), [Var(f"d{d}") for d in range(operand.ndim)]
    assert unit is not None
    order, vector = FragmentOrder(unit, target.subgroup_size, column_axis, k_axis), CHUNK_BYTES // f16.itemsize
    copy = schedule[schedule.stage(operand, product, axes, f"{product.name}_{operand.name}")].compute_root()
    others, outer = [axis for d, axis in enumerate(axes) if d not in (column_axis, k_axis)], list[Var]()
    copy.reorder_storage(*others, axes[column_axis], axes[k_axis]).store_as_fragments(axes[column_axis], axes[k_axis])
    own: dict[int, Var] = {}
    threads: dict[int, Var] = {}
    for d, count in zip(sorted((column_axis, k_axis), reverse=True), _BLOCKS_IN_A_WORKGROUP):
        inner, side = Var(f"d{d}_0"), order.columns if d == column_axis else unit.depth
        copy.split(axes[d], axes[d], inner, side, tail="round").split(axes[d], axes[d], Var(f"d{d}_block"), count)
        outer.insert(0, Var(f"d{d}_block"))
        for n, (radix, stride) in enumerate(order.digits[d], 1):
            side //= radix
            is_own = stride < vector or (d == operand.ndim - 1 and side < vector)
            (own if is_own else threads)[stride] = digit = inner
            if side > 1:
                copy.split(digit, digit, inner := Var(f"d{d}_{n}"), side)
    blocks = [*others, *[axes[d] for d in sorted((column_axis, k_axis))]]
    inside, unrolled = ([each[stride] for stride in sorted(each, reverse=True)] for each in (threads, own))
    copy.reorder(*blocks, *outer, *inside, *unrolled).gpu_blocks(*blocks).gpu_threads(*outer, *inside)
    for loop in unrolled:
        copy.unroll(loop)
