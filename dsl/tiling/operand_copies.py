"""Transposes an 8-bit operand once, in a kernel of its own, so that a product can read it along K.

Matrix units take each lane's elements from neighbouring steps of the sum. GPUs can transpose 16-bit elements as they
load a fragment, but must gather 8-bit ones a byte at a time, in every tile that uses them. That halves the rate of a
product, while a transposed copy costs one pass over the operand.
"""

from __future__ import annotations

from pumice.runtime.format.program import CHUNK_BYTES
from pumice.runtime.target import Target

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.sources import Source
from ..frontend.variables import Var
from ..lower.describe.tile_shapes import matrix_unit

# A thread reads a word from each of 16 rows, and writes four vectors. A workgroup has this many threads each way.
_WORD_BYTES = 4
_THREADS = (8, 16)
# The copy pays for its dispatch and its traffic only if the product is this large, and uses each element this often.
_MIN_MULTIPLIES_PER_UNIT = 1 << 22
_MIN_USES = 128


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
