"""The device model: how fast a device is, as data. It guides the choice of schedules, and of unrolling.

A Target says what is legal on a device, and its `model` says what is wise. A wrong model makes a program slow, but
never wrong. `families.py` has a model for each family of GPUs, and `pumice calibrate` measures one for a given device.

Costs are counted in operations: one is the time that the device spends on an addition at one point.
"""

from __future__ import annotations

from dataclasses import dataclass

# It goes up when a field changes its meaning. A field that is merely added takes its family's value in older files.
MODEL_VERSION = 1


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
    # The registers that a thread is expected to use besides its accumulators and operands, which limits occupancy.
    spare_registers: float
    # What double buffering leaves of `step_latency`.
    double_buffering: float
    # The factor on latency when a K-tile spans several runs of the innermost axis, as it can in a convolution.
    straddling: float
    # The exponent p with which two times overlap, as (a^p + b^p)^(1/p). 1 adds them, and infinity takes the longer.
    overlap: float


@dataclass(frozen=True)
class StreamedRates:
    """The constants of the model in `tiling/streamed_cost_model.py`. Times are in nanoseconds."""

    # A subgroup occupies its scheduler for this long with one multiplication of fragments, with loading a right one,
    # with the rest of a step, and with each of a lane's results.
    multiply: float
    fragment_load: float
    step: float
    result: float
    # It waits this long at its start, for each of a lane's results, and in each step.
    start_latency: float
    result_latency: float
    step_latency: float
    # A step whose left operand misses the cache waits this much longer, and more for each register that it lacks.
    memory_latency: float
    crowding_latency: float
    # The whole device, as in MatmulRates.
    dispatch: float
    memory_byte: float
    split_k_byte: float
    # How many times as long as their issue a step's instructions take, for a subgroup that runs alone.
    exposed_issue: float
    # The factor on a large workgroup that has a compute unit to itself, and so leaves it idle at each barrier.
    lone_workgroup: float
    # For each compute unit, the size of a left operand of which half the reads miss the cache.
    cache_bytes: float
    # A thread's registers besides its sums and operands: in all, for each fragment of a K-tile's depth, and how many
    # more it may turn out to have.
    base_registers: float
    step_registers: float
    register_margin: float


@dataclass(frozen=True)
class DeviceModel:
    family: str

    # The 32-bit registers that one thread can use without spilling, and that a whole subgroup can. On Intel the second
    # is the real limit, so a kernel that is pinned to wide subgroups has fewer registers in each thread.
    registers_per_thread: int
    registers_per_subgroup: int
    # How many of a thread's registers a tiled product must leave free, for addresses and the driver's own needs.
    reserved_registers: int
    # By how many registers a tile's estimate may exceed the limit, where spilling costs less than a smaller tile would.
    tolerated_spills: int
    # The registers that the driver's compiler spends on each sum in a product's loop: in general, and for an integer
    # sum without matrix units.
    accumulator_copies: int
    integer_accumulator_copies: int
    # How many lanes hold each element of a matrix unit's operand, and how many steps' operands are loaded at once.
    fragment_copies: int
    fragment_steps_in_flight: int
    # The most distinct loads in one thread's unrolled code. Drivers issue loads early, so more would spill.
    max_loads_per_thread: int

    # What one compute unit can hold at once. The shared memory is at least the Target's limit for one workgroup.
    registers_per_unit: int
    shared_bytes_per_unit: int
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
    # The deepest K-tile of a product without matrix units. It is unrolled, and some drivers issue all its loads early.
    max_unrolled_depth: int
    # A kernel with fewer loop iterations than this is not unrolled, since compiling that would cost more than it saves.
    min_tiled_iterations: int

    # Whether shared memory is faster than the caches, so that staging a stencil or a histogram in it pays.
    has_fast_shared_memory: bool
    # Whether a barrier costs less than a dispatch, so that a whole workgroup can share a reduction or a product.
    has_cheap_barriers: bool
    # Whether unrolling a reduction helps, by having several of its loads in flight.
    unrolls_reductions: bool
    # Whether the driver may be left to unroll a short loop over shared memory. Intel's, for one, then does the loads of
    # all the iterations before any of their arithmetic, and spills. If not, loops of many loads stay rolled too.
    unrolls_shared_loops_safely: bool
    # Whether the driver, to save registers, may move a product's prefetch down to where it is used. If so, a large tile
    # fetches two K-tiles ahead, and has the driver leave those loads in place.
    delays_prefetches: bool
    # Whether a branch around a prefetch keeps the driver from overlapping it with arithmetic. If so, a loop's last step
    # fetches its own tile again. Other drivers are better off with the branch: without it, Intel's spills.
    prefetches_without_branch: bool
    # Whether a fragment's elements are known to be in the lanes that `store_as_fragments` expects. If so, a product
    # loads its weights straight into fragments, and `streamed_rates` ranks its tiles.
    streams_fragments: bool
    # Whether the driver copies registers in each iteration of a loop that assembles fragments from separate values.
    reassembles_fragments: bool
    # Whether attention gains more from a second buffer of keys and values, which saves a barrier, than that costs.
    double_buffers_attention: bool

    matrix_unit_rates: MatmulRates
    scalar_rates: MatmulRates
    streamed_rates: StreamedRates

    def matmul_rates(self, on_matrix_units: bool) -> MatmulRates:
        return self.matrix_unit_rates if on_matrix_units else self.scalar_rates

    def registers(self, subgroup_size: int = 0) -> int:
        """One thread's registers, in a kernel that is pinned to this subgroup size, or with 0 in one that isn't."""
        return min(self.registers_per_thread, self.registers_per_subgroup // max(subgroup_size, 1))
