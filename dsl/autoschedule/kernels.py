"""Kernel formation: groups the loop nests into kernels, picks a template for each, and writes the Schedule.

Nests are visited from consumers to producers. Each template in turn is asked whether it matches, and one that does may
take some of the nest's producers into its kernel. A softmax has three nests, and becomes one kernel:

    out          matches the normalization template, which takes in both reductions
    row_sum      is fused already
    row_max      is fused already
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..frontend.func import Func
from ..frontend.schedule import Schedule
from ..frontend.variables import Var
from ..lower.analysis.algorithm import Function
from .analysis.graph import FuncGraph, is_external
from .analysis.loop_nests import Dataflow, FusedNest
from .fusion.ragged_producers import match_ragged_producers, schedule_ragged_producers
from .fusion.reduction_chains import match_reduction_chain, schedule_reduction_chain
from .fusion.short_attention import match_short_attention, schedule_short_attention
from .fusion.sibling_writes import match_sibling_writes, schedule_sibling_write
from .fusion.stack_rows import match_stack_row, schedule_stack_row
from .fusion.two_pass_scans import match_two_pass_scans, schedule_scan_pass
from .layouts import StorageLayouts
from .templates.attention import AttentionFold, schedule_attention
from .templates.context import SchedulingContext
from .templates.folds import match_fold, schedule_fold
from .templates.local_scatters import match_local_scatter, schedule_local_scatter
from .templates.loops import partial_results_name
from .templates.normalizations import (
    match_normalization,
    match_short_normalization,
    match_strided_normalization,
    schedule_normalization,
    schedule_short_normalization,
)
from .templates.pointwise import schedule_pointwise
from .templates.products.convolution import match_convolution, schedule_convolution
from .templates.products.matmul import schedule_matmul
from .templates.products.matvec import MatvecKernel, match_matvec, private_products, schedule_matvec, settle_prologue
from .templates.products.normalizing import match_normalizing_product, schedule_normalizing_product
from .templates.ragged import schedule_ragged
from .templates.recurrences import match_recurrence, schedule_recurrence
from .templates.reductions import schedule_reduction
from .templates.row_chains import match_row_chain, schedule_row_chain
from .templates.scans import match_scan, schedule_scan
from .templates.scatters import schedule_scatter
from .templates.sequences import schedule_in_order
from .templates.stencils import match_stencils, schedule_stencils

KernelWriter = Callable[[], None]  # Writes the directives of one kernel.
_HEAVY_OPERATIONS = 32


def write_schedule(
    graph: FuncGraph, nests: list[FusedNest], stored: set[Function], attention_folds: list[AttentionFold]
) -> Schedule:
    heavy = {nest.structure for nest in nests if not nest.contraction and nest.operations >= _HEAVY_OPERATIONS}
    context = SchedulingContext(graph, StorageLayouts(graph, nests), len(heavy))
    schedule, (kernels, recomputed) = context.schedule, _form_kernels(context, nests, attention_folds)
    # A Func that kernels recompute through clones is never stored, and what follows its reduction is inlined.
    stored = stored - {nest.output for nest in recomputed if nest.output is not nest.stage.function}
    nests = [nest for nest in nests if nest not in recomputed]
    for func in graph.funcs:
        source = func.source
        if func not in stored and isinstance(source, Func) and source.definitions != source.written:
            schedule[source].compute_inline()  # A Func with a reduction written inside it isn't inlined by default.
    placed = {nest.output for nest in nests if nest.fused_into is not None}
    for func, order in context.layouts.reordered().items():
        if func not in placed and all(func is not nest.output for nest in recomputed):
            schedule[func.source].reorder_storage(*[Var(func.axis_names[d]) for d in order])
    for nest in nests:
        if nest.output not in placed and not is_external(nest.output):
            placed.add(nest.output)
            stored_at_root = schedule[nest.output.source].compute_root()
            if padding := context.layouts.row_padding(nest.output):
                stored_at_root.pad_storage(Var(nest.output.axis_names[context.layouts.order(nest.output)[-1]]), padding)
        if nest.output is not nest.stage.function:
            _declare_epilogue(schedule, nest)
        if nest in kernels:
            kernels[nest]()
            graph.choices.subjects |= dict.fromkeys(_profile_names(nest), context.tuning_key(nest))
    return schedule


def _declare_epilogue(schedule: Schedule, nest: FusedNest) -> None:
    reduction = nest.stage.function.source
    assert isinstance(reduction, Func)
    schedule[nest.output.source].epilogue_of(reduction)


def _profile_names(nest: FusedNest) -> tuple[str, ...]:
    """The names that the kernels of this nest can have in a profile, by which the tuner finds their times."""
    partial_results = partial_results_name(nest)
    own = nest.output.name if nest.init_and_epilogue else nest.stage.name
    return own, nest.stage.name, partial_results, f"{partial_results}.update(0)"


def _form_kernels(
    context: SchedulingContext, nests: list[FusedNest], attention_folds: list[AttentionFold]
) -> tuple[dict[FusedNest, KernelWriter], set[FusedNest]]:
    """The nests that head a kernel, and those that their readers recompute. All others get `fused_into` set."""
    flow = Dataflow(nest for nest in nests if nest.fused_into is None)
    kernels: dict[FusedNest, KernelWriter] = {}
    for fold in attention_folds:
        flow.fusable.pop(fold.output, None)
        for consumer in flow.writers.get(fold.output, ()):
            kernels[consumer] = partial(schedule_attention, context, fold, context.tuning_key(consumer))
            for producer in (nest for func in fold.producers for nest in flow.writers.get(func, ())):
                producer.fused_into = consumer
    for group in match_sibling_writes(context, nests, flow):
        if all(private_products(context, nest, flow) for nest in group):
            continue  # Each does better to join its product's kernel, which saves a barrier.
        kernels |= {nest: partial(schedule_sibling_write, context, nest, group[0]) for nest in group}
    for scan_pass in match_two_pass_scans(context, flow, set(kernels)):
        kernels[scan_pass.reader] = partial(schedule_scan_pass, context, scan_pass)
    flow.heads.update(kernels)
    matvecs, recomputed = list[MatvecKernel](), set[FusedNest]()
    for nest in reversed(nests):
        recomputed.update(settle_prologue(context, matvecs, nest, flow))
        if nest.fused_into is not None or nest in kernels or nest in recomputed:
            continue
        if copy := match_stack_row(nest, flow):
            kernels[copy] = partial(schedule_stack_row, context, copy, nest)
        elif matvec := match_matvec(context, nest, flow):
            matvecs.append(matvec)
            kernels[nest] = partial(schedule_matvec, context, matvec)
        else:
            kernels[nest] = _match_template(context, nest, flow)
    return kernels, recomputed


def _match_template(context: SchedulingContext, nest: FusedNest, flow: Dataflow) -> KernelWriter:
    """The templates that fuse several nests are tried first. Only two templates can place nested reductions."""
    if nest.is_ragged:
        if ragged := match_ragged_producers(context, nest, flow):
            return partial(schedule_ragged_producers, context, nest, ragged)
        return partial(schedule_ragged, context, nest)
    if nest.may_regroup and not nest.is_reduction:
        return partial(schedule_in_order, context, nest)
    if not nest.nested:
        if local_scatter := match_local_scatter(context, nest, flow):
            return partial(schedule_local_scatter, context, local_scatter)
        if scan := match_scan(context, nest, flow):
            return partial(schedule_scan, context, scan)
        if fold := match_fold(context, nest, flow):
            return partial(schedule_fold, context, nest, fold)
        if short := match_short_attention(context, nest, flow):
            return partial(schedule_short_attention, context, nest, short)
        if normalization := match_normalization(context, nest, flow):
            return partial(schedule_normalization, context, nest, normalization)
        if normalization := match_short_normalization(context, nest, flow):
            return partial(schedule_short_normalization, context, nest, normalization)
        if normalization := match_strided_normalization(context, nest, flow):
            return partial(schedule_normalization, context, nest, normalization)
    if recurrence := match_recurrence(context, nest):
        return partial(schedule_recurrence, context, nest, recurrence)
    if chain := match_row_chain(context, nest, flow):
        return partial(schedule_row_chain, context, chain)
    if stencils := match_stencils(context, nest, flow):
        return partial(schedule_stencils, context, nest, stencils)
    if nest.nested or not nest.reduction_axes:
        return partial(schedule_pointwise, context, nest)
    if nest.contraction:
        if convolution := match_convolution(context, nest):
            return partial(schedule_convolution, context, nest, convolution)
        if normalizing := match_normalizing_product(context, nest, flow):
            return partial(schedule_normalizing_product, context, nest, normalizing)
        return partial(schedule_matmul, context, nest)
    if producers := match_reduction_chain(context, nest, flow):
        return partial(schedule_reduction_chain, context, nest, producers)
    return partial(schedule_reduction if nest.is_reduction else schedule_scatter, context, nest)
