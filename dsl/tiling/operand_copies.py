"""Copies an operand once, in a kernel of its own, into a layout that a large product reads faster.

A copy costs one pass over the operand, while a product reads it again for every tile. Two layouts repay that:

- **Contiguous along K**, for 8 bits. Matrix units take each lane's elements from neighbouring steps of the sum. GPUs
  can transpose 16-bit elements as they load a fragment, but must gather 8-bit ones a byte at a time.
- **Rows that start on whole vectors.** Otherwise a tile must load single elements.
"""

from __future__ import annotations

from math import gcd

from pumice.runtime.dtypes import f16
from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.sources import Input, Source
from ..frontend.variables import Var
from ..ir.expressions import IntConst, SizeRef
from ..lower.describe.tile_shapes import matrix_unit
from .streaming import can_stream

# A thread reads a word from each of 16 rows, and writes four vectors. A workgroup has this many threads each way.
_WORD_BYTES = 4
_THREADS = (8, 16)
# The copy pays for its dispatch and its traffic only if the product is this large, and uses each element this often.
_MIN_MULTIPLIES_PER_UNIT = 1 << 22
_MIN_USES = 128
# The same limits for padding rows, which gains less.
_MIN_MULTIPLIES_PER_UNIT_TO_ALIGN, _MIN_USES_TO_ALIGN = 1 << 23, 256
_ALIGNING_THREADS = 128


def stage_k_major(
    schedule: Schedule, target: Target, product: Func, operand: Source, k_axis: int, *, elements: int, multiplies: int
) -> bool:
    """Has `product` read a copy of `operand` that is contiguous along `k_axis` instead of its last axis, if that pays.

    `elements` is the operand's likely size, and `multiplies` the product's. It returns whether there is now a copy.
    """
    dtype = operand.dtypes[0]
    is_large = multiplies >= max(_MIN_USES * elements, _MIN_MULTIPLIES_PER_UNIT * target.compute_units)
    if not is_large or dtype.itemsize > 1 or matrix_unit(dtype, dtype, target) is None:
        return False
    axes = [Var(f"d{d}") for d in range(operand.ndim)]
    k, last, others = axes[k_axis], axes[-1], axes[:k_axis] + axes[k_axis + 1 : -1]
    blocks, threads, own = ([Var(f"{side}_{role}") for side in ("k", "line")] for role in ("block", "thread", "own"))
    staged = schedule.stage(operand, product, axes, f"{product.name}_{operand.name}")
    copy = schedule[staged].compute_root().reorder_storage(*others, last, k)
    copy.tile((k, last), (k, last), own, (CHUNK_BYTES, _WORD_BYTES), tail="round")
    copy.tile((k, last), blocks, threads, _THREADS).reorder(*others, *blocks, *threads, *own[::-1])
    copy.gpu_blocks(*others, *blocks).gpu_threads(*threads).unroll(own[1]).vectorize(own[0])
    return True


def stage_aligned(
    schedule: Schedule, target: Target, product: Func, operand: Source, *, elements: int, multiplies: int
) -> bool:
    """Has `product` read a copy of an argument in which each row starts on a whole vector, if that pays.

    `elements` is the operand's likely size, and `multiplies` the product's. It returns whether there is now a copy.
    """
    dtype = operand.dtypes[0]
    if not isinstance(operand, Input) or operand.ndim < 2 or matrix_unit(dtype, dtype, target) is None:
        return False
    lanes = CHUNK_BYTES // dtype.itemsize
    alignment = _row_alignment(operand, lanes, target)
    # The wider the loads that the rows allow already, the less each use gains.
    is_reused = multiplies >= _MIN_USES_TO_ALIGN * alignment * elements
    is_large = multiplies >= _MIN_MULTIPLIES_PER_UNIT_TO_ALIGN * target.compute_units
    has_room = 2 * elements * dtype.itemsize <= target.max_buffer_bytes  # Padding never doubles a long row.
    if alignment == lanes or not (is_reused and is_large and has_room):
        return False
    axes, (lane, thread) = [Var(f"d{d}") for d in range(operand.ndim)], map(Var, ("lane", "thread"))
    copy = schedule[schedule.stage(operand, product, axes, f"{product.name}_{operand.name}")].compute_root()
    # The rows of a Func that is computed in vectors are padded to whole ones.
    copy.split(axes[-1], axes[-1], lane, lanes, tail="round").fuse(axes[-2], axes[-1], axes[-1])
    copy.split(axes[-1], axes[-1], thread, _ALIGNING_THREADS)
    copy.gpu_blocks(*axes[:-2], axes[-1]).gpu_threads(thread).vectorize(lane)
    return True


def _row_alignment(operand: Input, lanes: int, target: Target) -> int:
    """How many elements every row's start is a multiple of. It gives `lanes` for rows that should be left alone."""
    if operand.stride_nodes is not None or operand.extents is None:
        return lanes  # With strides, each kernel has a variant for the calls that align them.
    if isinstance(length := operand.extents[-1], IntConst):
        return gcd(length.value, lanes) if length.value > lanes else lanes
    # A call may well align a named size. The copy is known to pay even then only on the GPUs that stream operands.
    if not can_stream(target, f16):
        return lanes
    return gcd(length.dimension.multiple_of, lanes) if isinstance(length, SizeRef) else 1
