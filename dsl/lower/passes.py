"""The passes of lowering, in order. Each one's own module says what it does, with an example.

PUMICE_DUMP=DIR writes the IR after each pass to a file in DIR. PUMICE_VALIDATE=1 verifies the kernels after each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir.statements import KernelIR
from .emulate import emulate_types
from .kernel.bit_fields import convert_bit_fields
from .kernel.bounds_checks import insert_bounds_checks
from .kernel.combine_atomics import combine_atomics
from .kernel.context import KernelContext
from .kernel.early_loads import issue_loads_early
from .kernel.expand_math import expand_math_calls
from .kernel.fragment_layout import guard_fragment_layout
from .kernel.pair_halves import pair_halves
from .kernel.partition_loops import partition_loops
from .kernel.product_overlap import overlap_products
from .kernel.register_pressure import reduce_register_pressure
from .kernel.resident_fragments import keep_fragments_resident
from .kernel.subgroup_size import choose_subgroup_size
from .kernel.textures import fetch_texels
from .kernel.uniforms import hoist_uniforms
from .kernel.unroll import unroll_loops
from .kernel.vectorize import vectorize_accesses
from .kernel.widen_indices import widen_indices
from .launch.bindings import limit_bindings
from .launch.deduplicate import deduplicate_kernels
from .launch.double_buffering import swap_fold_buffers
from .launch.effects import expand_effects, make_trap_buffer
from .launch.emit_launch import describe_kernels, emit_kernels, store_textures
from .launch.make_tasks import make_tasks
from .launch.program_ir import ProgramIR
from .launch.tasks import Launch, Transfer
from .plan.directives import apply_directives
from .plan.effects import guard_effects
from .plan.epilogues import fuse_epilogues
from .plan.gpu_mapping import map_to_gpu
from .plan.inline import inline_functions
from .plan.kernels import assign_kernels
from .plan.lazy_rescaling import rescale_lazily
from .plan.levels import resolve_levels
from .plan.placements import Plan
from .plan.scatters import expand_scatters
from .plan.unobserved_nans import drop_unobserved_nan_tests


class PlanPass(NamedTuple):
    run: Callable[[Plan], None]


class ProgramPass(NamedTuple):
    run: Callable[[ProgramIR], None]


class LaunchPass(NamedTuple):
    run: Callable[[Launch, ProgramIR], Sequence[Launch | Transfer]]


class KernelPass(NamedTuple):
    run: Callable[[KernelIR, KernelContext], KernelIR]


PASSES = (
    # From the algorithm and the schedule to a Plan: each stage's loops, and where it is computed.
    PlanPass(apply_directives),
    PlanPass(expand_scatters),
    PlanPass(drop_unobserved_nan_tests),
    PlanPass(rescale_lazily),
    PlanPass(inline_functions),
    PlanPass(guard_effects),
    PlanPass(resolve_levels),
    PlanPass(fuse_epilogues),
    PlanPass(map_to_gpu),
    PlanPass(assign_kernels),
    # From the Plan to the tasks of a call, among which is a launch for each distinct kernel.
    ProgramPass(make_tasks),
    ProgramPass(deduplicate_kernels),
    ProgramPass(swap_fold_buffers),
    ProgramPass(make_trap_buffer),
    # From one launch's plans to a description of each of its kernels, and from that to statements.
    LaunchPass(describe_kernels),
    LaunchPass(emit_kernels),
    LaunchPass(store_textures),
    LaunchPass(expand_effects),
    LaunchPass(limit_bindings),
    # From one kernel's statements to those that the SPIR-V writer accepts.
    KernelPass(choose_subgroup_size),
    KernelPass(expand_math_calls),
    KernelPass(partition_loops),
    KernelPass(fetch_texels),
    KernelPass(hoist_uniforms),
    KernelPass(overlap_products),
    KernelPass(unroll_loops),
    KernelPass(convert_bit_fields),
    KernelPass(keep_fragments_resident),
    KernelPass(guard_fragment_layout),
    KernelPass(vectorize_accesses),
    KernelPass(insert_bounds_checks),
    KernelPass(widen_indices),
    KernelPass(combine_atomics),
    KernelPass(emulate_types),
    KernelPass(pair_halves),
    KernelPass(issue_loads_early),
    KernelPass(reduce_register_pressure),
)
