"""Splits a kernel in two where only a call's sizes can tell whether its sums are long.

A long f32 sum needs a second accumulator to stay accurate; see `emit/long_sums.py`. In a thread with several sums,
that would take registers or device memory from the usual, short ones too. So those get a variant of their own:

    kernel product    becomes    kernel product if K <= 8192;  kernel product, with second accumulators, if K > 8192
"""

from __future__ import annotations

from dataclasses import replace

from pumice.runtime.dtypes import f32

from ...ir import build
from ...ir import index as ix
from ...ir.node import Node, Op
from ..analysis.algorithm import Stage
from ..plan.loops import SEQUENTIAL_ROLES
from .description import KernelDescription, StageInstance

# The most additions that go into one accumulator without a second.
LONGEST_CHAIN = 1 << 13
# Matrix units truncate, so one of their steps can lose as much as this many additions.
ADDITIONS_PER_MATRIX_STEP = 8


def split_by_sum_length(kernel: KernelDescription) -> list[KernelDescription]:
    wide = [each for each in kernel.stages if summed_components(each.nest.stage) and has_several_accumulators(each)]
    is_long = build.any_of(ix.less(LONGEST_CHAIN, _chain_length(each)) for each in wide)
    is_long = build.substitute(is_long, kernel.assumptions)
    if is_long is ix.TRUE:
        return [kernel]
    short = replace(kernel, runs=build.all_of((kernel.runs, build.invert(is_long))), wide_sums_are_short=True)
    return [short] if is_long is ix.FALSE else [short, replace(kernel, runs=build.all_of((kernel.runs, is_long)))]


def summed_components(stage: Stage) -> list[int]:
    """Which of a stage's values it only adds f32 terms to."""
    ops = stage.reducer.ops if stage.reducer else None
    return [n for n, op in enumerate(ops or ()) if op is Op.ADD and stage.function.dtypes[n] is f32]


def host_bound(extent: Node) -> Node:
    """The most iterations that a loop of this extent has, in terms that the host can evaluate."""
    return ix.maximum(extent if extent.is_host else extent.hi, 0)


def has_several_accumulators(instance: StageInstance) -> bool:
    inner = [loop for loop in instance.loops[instance.reduction_start :] if loop.role in SEQUENTIAL_ROLES]
    count = ix.product(loop.extent for loop in inner if not loop.reduction)
    return instance.tile is not None or count.hi > 1


def _chain_length(instance: StageInstance) -> Node:
    """How often one thread adds to an accumulator."""
    steps = ix.product(host_bound(loop.extent) for loop in instance.loops if loop.reduction and loop.repeats)
    if (tile := instance.tile) is None:
        return steps
    if tile.unit is None:
        return ix.mul(steps, tile.depth)
    return ix.mul(steps, tile.depth // (tile.unit.depth * tile.layout.depth_parts) * ADDITIONS_PER_MATRIX_STEP)
