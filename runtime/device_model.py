"""The device model: how fast a device is, as data. Every choice of schedule reads it, and nothing else does.

A Target says what is legal on a device, and its `model` says what is wise. A wrong model makes a program slow, but
never wrong. Costs are counted in operations: one is the time that the whole device spends on an addition at one point.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MatmulRates:
    """The constants of the matrix products' cost model, which `tiling/cost_model.py` explains.

    Each is the nanoseconds that one of the named things takes, except for the last four.
    """

    # Throughput: these occupy a compute unit, whichever of its workgroups they belong to.
    multiply: float
    shared_byte: float
    global_byte: float
    global_line: float
    subgroup_step: float
    result: float
    # Latency: one subgroup waits for these, and other workgroups can run meanwhile.
    step_latency: float
    multiply_latency: float
    shared_byte_latency: float
    global_byte_latency: float
    result_latency: float
    start_latency: float
    # The whole device. The two times for a byte are divided by the number of compute units.
    dispatch: float
    memory_byte: float
    split_k_byte: float
    # The registers that a thread needs besides its accumulators and operands.
    spare_registers: float
    # What double buffering leaves of `step_latency`.
    double_buffering: float
    # The factor on latency when a K-tile spans several runs of the innermost axis, as it can in a convolution.
    straddling: float
    # The exponent p with which two times overlap, as (a^p + b^p)^(1/p). 1 adds them, and infinity takes the longer.
    overlap: float


@dataclass(frozen=True)
class DeviceModel:
    family: str
    # The 32-bit registers that one thread can use without spilling.
    registers_per_thread: int
    registers_per_unit: int
    # How many workgroups one compute unit can hold at once.
    workgroups_per_unit: int
    # How many threads a compute unit needs in order to hide the latency of memory.
    busy_threads_per_unit: int
    # The size of an ordinary workgroup, and the largest that is worth using.
    workgroup_threads: int
    max_workgroup_threads: int
    # The operations that one compute unit could do in the time that a dispatch takes.
    dispatch_cost_per_unit: float
    # The operations that the device could do in the time that it moves one byte to or from its memory.
    byte_cost: float
    # The most operations in one thread's straight-line code. More would take the driver too long to compile.
    max_unrolled_operations: int
    # A kernel with fewer loop iterations than this is not unrolled, since compiling that would cost more than it saves.
    min_tiled_iterations: int
    # Whether shared memory is faster than the caches, so that staging a stencil or a histogram in it pays.
    has_fast_shared_memory: bool
    # Whether a barrier costs less than a dispatch, so that a whole workgroup can share a reduction or a product.
    has_cheap_barriers: bool
    # Whether unrolling a reduction helps, by having several of its loads in flight.
    unrolls_reductions: bool
    matrix_unit_rates: MatmulRates
    scalar_rates: MatmulRates


# Fitted to products of many shapes and tiles on an H200.
_MATRIX_UNIT_RATES = MatmulRates(
    multiply=8.8e-06, shared_byte=0.0049, global_byte=0.00037, global_line=0.71, subgroup_step=4.7, result=0.07,
    step_latency=360, multiply_latency=0.00017, shared_byte_latency=0.028, global_byte_latency=0.031,
    result_latency=0.54, start_latency=350,
    dispatch=3000, memory_byte=0.066, split_k_byte=0.032,
    spare_registers=24, double_buffering=1, straddling=3, overlap=2.4,
)  # fmt: skip
_SCALAR_RATES = MatmulRates(
    multiply=0.0045, shared_byte=0.0061, global_byte=0.012, global_line=0.023, subgroup_step=5.9, result=0.16,
    step_latency=200, multiply_latency=0.00089, shared_byte_latency=0.17, global_byte_latency=0.0023,
    result_latency=2.4, start_latency=44,
    dispatch=3200, memory_byte=0.12, split_k_byte=0.0016,
    spare_registers=23, double_buffering=0.62, straddling=1.5, overlap=3,
)  # fmt: skip

GPU = DeviceModel(
    "nvidia", 255, 65536, 16, 512, 128, 1024, 4e5, 6, 2400, 0, True, True, True, _MATRIX_UNIT_RATES, _SCALAR_RATES
)
CPU = DeviceModel(
    "cpu", 255, 65536, 16, 64, 64, 128, 31250, 4, 600, 1 << 18, False, False, False, _MATRIX_UNIT_RATES, _SCALAR_RATES
)
