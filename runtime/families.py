"""The default device model of each family of devices, and the rules that tell which family a device is in.

NVIDIA's model was fitted to an H200. For the other GPUs, the limits on registers and code were set by compiling with
Mesa's drivers until nothing spilled. Their speeds are rough figures for a typical member, and were not measured.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .device_model import DeviceModel, MatmulRates, StreamedRates

NVIDIA = DeviceModel(
    family="nvidia",
    registers_per_thread=255,
    registers_per_subgroup=255 * 32,
    reserved_registers=0,
    tolerated_spills=1024,  # The search's own bounds were set on this GPU, so no estimate need rule out a tile.
    accumulator_copies=1,
    integer_accumulator_copies=1,
    fragment_copies=1,
    fragment_steps_in_flight=1,
    max_loads_per_thread=512,
    registers_per_unit=65536,
    # An H200 has 100 KiB on its compute queue. The staged tiles' rates were fitted with one workgroup's limit, of 48.
    shared_bytes_per_unit=0,
    workgroups_per_unit=16,
    busy_threads_per_unit=512,
    workgroup_threads=128,
    max_workgroup_threads=1024,
    dispatch_cost_per_unit=4e5,
    byte_cost=6.0,
    max_unrolled_operations=2400,
    max_unrolled_depth=256,
    min_tiled_iterations=0,
    has_fast_shared_memory=True,
    has_cheap_barriers=True,
    unrolls_reductions=True,
    unrolls_shared_loops_safely=True,
    delays_prefetches=True,
    prefetches_without_branch=True,
    streams_fragments=True,
    reassembles_fragments=True,
    double_buffers_attention=True,
    matrix_unit_rates=MatmulRates(
        multiply=8.8e-06, shared_byte=0.0049, global_byte=0.00037, global_line=0.71, subgroup_step=4.7, result=0.07,
        step_latency=360.0, multiply_latency=0.00017, shared_byte_latency=0.028, global_byte_latency=0.031,
        result_latency=0.54, start_latency=350.0, dispatch=3000.0, memory_byte=0.066, split_k_byte=0.032,
        spare_registers=24.0, double_buffering=1.0, straddling=3.0, overlap=2.4,
    ),
    scalar_rates=MatmulRates(
        multiply=0.0045, shared_byte=0.0061, global_byte=0.012, global_line=0.023, subgroup_step=5.9, result=0.16,
        step_latency=200.0, multiply_latency=0.00089, shared_byte_latency=0.17, global_byte_latency=0.0023,
        result_latency=2.4, start_latency=44.0, dispatch=3200.0, memory_byte=0.12, split_k_byte=0.0016,
        spare_registers=23.0, double_buffering=0.62, straddling=1.5, overlap=3.0,
    ),
    streamed_rates=StreamedRates(
        multiply=9.2, fragment_load=14.0, step=49.0, result=3.8, start_latency=450.0, result_latency=46.0,
        step_latency=310.0, memory_latency=440.0, crowding_latency=170.0, dispatch=3400.0, memory_byte=0.039,
        split_k_byte=0.092, exposed_issue=1.1, lone_workgroup=1.11, cache_bytes=290000.0,
        base_registers=8.2, step_registers=2.6, register_margin=14.0,
    ),
)  # fmt: skip

CPU = replace(
    NVIDIA,
    family="cpu",
    busy_threads_per_unit=64,
    workgroup_threads=64,
    max_workgroup_threads=128,
    dispatch_cost_per_unit=31250.0,
    byte_cost=4.0,
    max_unrolled_operations=600,
    min_tiled_iterations=1 << 18,
    has_fast_shared_memory=False,
    has_cheap_barriers=False,
    unrolls_reductions=False,
    delays_prefetches=False,
    prefetches_without_branch=False,
    streams_fragments=False,
    reassembles_fragments=False,
    double_buffers_attention=False,
)


def textbook_rates(multiplies: float, operations: float, memory_bytes: float, dispatch: float) -> MatmulRates:
    """Rates that follow from a compute unit's peaks alone, with round numbers for what any GPU waits for.

    The first three are what a unit does in a nanosecond: multiplications in a product, plain operations, and bytes of
    device memory. `dispatch` is in nanoseconds. Shared memory is taken to supply a byte for each operation.
    """
    operation = 1 / operations
    return MatmulRates(
        multiply=1 / multiplies, shared_byte=operation, global_byte=2 * operation, global_line=32 * operation,
        subgroup_step=1000 * operation, result=32 * operation,
        step_latency=300.0, multiply_latency=1 / multiplies, shared_byte_latency=8 * operation,
        global_byte_latency=4 * operation, result_latency=256 * operation, start_latency=200.0,
        dispatch=float(dispatch), memory_byte=2 / memory_bytes, split_k_byte=1 / memory_bytes,
        spare_registers=24.0, double_buffering=0.8, straddling=2.0, overlap=2.5,
    )  # fmt: skip


def with_speeds(
    model: DeviceModel, operations: float, memory_bytes: float, dispatch: float, matrix_multiplies: float | None = None
) -> DeviceModel:
    """`model`, with every cost derived from these peaks. They are in the units of `textbook_rates`."""
    return replace(
        model,
        dispatch_cost_per_unit=float(round(dispatch * operations)),
        byte_cost=round(operations / memory_bytes, 2),
        scalar_rates=textbook_rates(operations, operations, memory_bytes, dispatch),
        matrix_unit_rates=textbook_rates(matrix_multiplies or 4 * operations, operations, memory_bytes, dispatch),
    )


# What an unknown GPU gets, and where calibration starts. It asks little enough of registers and of the driver's
# compiler to suit the smallest of the families below.
PORTABLE = with_speeds(
    replace(
        NVIDIA,
        family="portable",
        registers_per_thread=64,
        registers_per_subgroup=64 * 128,
        reserved_registers=24,
        tolerated_spills=0,
        max_loads_per_thread=32,
        registers_per_unit=32768,
        max_workgroup_threads=256,
        max_unrolled_operations=600,
        max_unrolled_depth=16,
        unrolls_shared_loops_safely=False,
        delays_prefetches=False,
        prefetches_without_branch=False,
        streams_fragments=False,
        reassembles_fragments=False,
        double_buffers_attention=False,
    ),
    operations=100,
    memory_bytes=10,
    dispatch=5000,
)


def _gpu(family: str, speeds: tuple[float, ...], base: DeviceModel = PORTABLE, **limits: Any) -> DeviceModel:
    return with_speeds(replace(base, family=family, **limits), *speeds)


_GCN = _gpu(
    "amd-gcn", (80, 7, 3000), registers_per_thread=256, registers_per_subgroup=256 * 64, reserved_registers=32,
    integer_accumulator_copies=3, unrolls_shared_loops_safely=True,
    max_loads_per_thread=256, registers_per_unit=65536, shared_bytes_per_unit=65536, workgroup_threads=256,
    max_workgroup_threads=1024, max_unrolled_operations=2400,
)  # fmt: skip
_XE_LP = _gpu(
    "intel-xe-lp", (160, 11, 5000), registers_per_thread=128, registers_per_subgroup=1024,
    accumulator_copies=2, integer_accumulator_copies=2, fragment_steps_in_flight=2,
    max_loads_per_thread=96, registers_per_unit=112 * 1024, shared_bytes_per_unit=65536, max_workgroup_threads=512,
    max_unrolled_operations=1200,
)  # fmt: skip

FAMILIES = {
    model.family: model
    for model in (
        PORTABLE,
        CPU,
        NVIDIA,
        _GCN,
        _gpu("amd-rdna2", (135, 9, 2000), _GCN),
        _gpu("amd-rdna3", (200, 10, 2000, 600), _GCN, registers_per_unit=98304, fragment_copies=4),
        _gpu("amd-rdna4", (250, 10, 2000, 1400), _GCN, registers_per_unit=98304),
        _XE_LP,
        _gpu("intel-xe-hpg", (270, 17, 5000, 2000), _XE_LP, registers_per_unit=131072, shared_bytes_per_unit=131072),
        _gpu(
            "intel-xe2", (250, 17, 4000, 2000), _XE_LP, registers_per_subgroup=2048, reserved_registers=28,
            registers_per_unit=131072, shared_bytes_per_unit=131072,
        ),
        _gpu(
            "adreno", (170, 11, 8000), registers_per_thread=192, registers_per_subgroup=192 * 64, reserved_registers=80,
            max_loads_per_thread=96, registers_per_unit=49152, busy_threads_per_unit=1024, max_unrolled_operations=1200,
        ),
        _gpu(
            "apple", (160, 8, 5000), registers_per_thread=128, registers_per_subgroup=128 * 32, max_loads_per_thread=96,
            registers_per_unit=53248, shared_bytes_per_unit=61440, max_unrolled_operations=1200,
        ),
        # Mali's shared memory is ordinary cached memory.
        _gpu("mali", (55, 7, 10000), workgroup_threads=64, has_fast_shared_memory=False),
        _gpu("powervr", (20, 8, 10000), workgroup_threads=64),
    )
}  # fmt: skip

# Each maker's PCI vendor ID, and the words that its devices have in their names.
_MAKERS = {
    "nvidia": (0x10DE, r"nvidia|geforce|quadro|tesla"),
    "amd": (0x1002, r"\bamd\b|radeon"),
    "intel": (0x8086, r"intel"),
    "adreno": (0x5143, r"adreno"),
    "mali": (0x13B5, r"\bmali\b|immortalis"),
    "apple": (0x106B, r"apple"),
    "powervr": (0x1010, r"powervr"),
}


def identify_family(
    name: str,
    features: Collection[str],
    matrix_columns: Collection[int],
    vendor_id: int | None = None,
    min_subgroup_size: int | None = None,
) -> str:
    """The family of a GPU, or "portable" if its maker is unknown.

    The name stands in for the vendor ID in a Target that lacks its family, and under Mesa's driver for Apple, which
    reports Mesa's own ID. Generations are told apart by what they can do, so that a new one gets the latest model.
    """
    by_id = (maker for maker, (known_id, _) in _MAKERS.items() if known_id == vendor_id)
    by_name = (maker for maker, (_, words) in _MAKERS.items() if re.search(words, name, re.IGNORECASE))
    match next(by_id, None) or next(by_name, "portable"):
        case "amd" if matrix_columns:
            return "amd-rdna4" if "bfloat16_matrix" in features else "amd-rdna3"
        case "amd":  # RDNA added subgroups of 32 to GCN's 64, and with them the means to choose.
            has_wave32 = "subgroups" in features if min_subgroup_size is None else min_subgroup_size == 32
            return "amd-rdna2" if has_wave32 else "amd-gcn"
        case "intel" if min_subgroup_size == 16 or 16 in matrix_columns:
            return "intel-xe2"
        case "intel":
            return "intel-xe-hpg" if matrix_columns or re.search(r"\barc\b", name, re.IGNORECASE) else "intel-xe-lp"
        case maker:
            return maker


# Vulkan has no general way to count compute units. Where the driver doesn't say, these counts are assumed.
TYPICAL_COMPUTE_UNITS = {
    "intel-xe-lp": 6, "intel-xe-hpg": 32, "intel-xe2": 8, "adreno": 6, "apple": 8, "mali": 4, "powervr": 1
}  # fmt: skip
# Where these drivers' default subgroups are widest, each thread has the fewest registers. So kernels ask for these.
PREFERRED_SUBGROUP_SIZES = {"intel-xe-lp": 16, "intel-xe-hpg": 16, "intel-xe2": 16, "adreno": 64}


def has_counted_units(family: str) -> bool:
    """Whether this family's drivers say how many compute units a device has. Calibration counts those of the others."""
    return family == "nvidia" or family.startswith("amd-")
