"""Bounds inference on the device: skips the workgroups that compute only what lies past a ragged RVar's real extent.

The host's bounds follow `max`, so a Func that has a kernel of its own would cost `max` however little is read of it.

    score[t] = dot(query, keys[t]) for t < max          if 32 * block <= used - 1:
    top = max_over(score[k]) for k < used         ->        score[32 * block + thread] = ...

It applies if every reader stops at an index that is the same for all its points. A reader that works point by point
along that axis stops where its own readers do. What is skipped holds garbage, on which no result depends.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from types import MappingProxyType
from typing import TypeAlias

from ...ir import build
from ...ir import index as ix
from ...ir.bounds import Bounds, Interval
from ...ir.effects import notices_in
from ...ir.expressions import Local, calls_in
from ...ir.node import Node, Op, index_type
from ..analysis.algorithm import Function, ragged_bounds
from ..describe.description import KernelDescription
from ..describe.kernel_plan import KernelPlan, functions_in
from ..plan.loops import LoopNest, Role
from ..plan.placements import Plan

# For some Functions and some of their dimensions, the last index that is read. Only the device can evaluate it.
LastIndices: TypeAlias = Mapping[Function, Mapping[int, Node]]
_MONOTONIC = Op.ADD, Op.MIN, Op.MAX, Op.CAST


def last_indices(plan: Plan) -> LastIndices:
    found: dict[Function, dict[int, Node]] = {}
    if not any(ragged_bounds(nest.stage) for each in plan.placements.values() for nest in each.nests):
        return found
    for function, placement in reversed(plan.placements.items()):
        is_private = function.stages and not (function.is_output or function.updated_input or function.fold)
        if not is_private or any(map(_has_effects, placement.nests)):
            continue
        for dimension in range(len(function.region)):
            lasts = [*_last_reads(function, dimension, plan.readers[function], found)]
            if lasts and None not in lasts:
                found.setdefault(function, {})[dimension] = reduce(ix.maximum, dict.fromkeys(filter(None, lasts)))
    return found


def _has_effects(nest: LoopNest) -> bool:
    return bool(notices_in(nest.expressions))


def _last_reads(
    function: Function, dimension: int, readers: list[LoopNest], known: LastIndices
) -> Iterator[Node | None]:
    """For each read, the last index that matters, or None if any may."""
    for nest in readers:
        for index in [call.args[dimension] for call in calls_in(nest.expressions) if call.callee is function]:
            if nest.destination is function and index is nest.destination_indices[dimension]:
                continue  # An update reads the row that it writes.
            own = {nest.destination_indices[d]: last for d, last in known.get(nest.destination, {}).items()}
            if nest.stage.function.fold or _has_effects(nest):
                yield None
            else:
                yield own[index] if index in own and isinstance(index, Local) else _last_step(nest, index)


def _last_step(nest: LoopNest, index: Node) -> Node | None:
    for counter, count in ragged_bounds(nest.stage):
        if counter in index.free and _grows_with(index, counter):
            steps = ix.clamp(build.cast(index_type, count), 1, max(counter.hi + 1, 1))
            last = build.substitute(index, {counter: ix.sub(steps, 1)})
            if not any(isinstance(each, Local) for each in last.free):
                return last
    return None


def _grows_with(index: Node, counter: Node) -> bool:
    if index is counter or counter not in index.free:
        return True
    if index.dtype is index_type and (terms := ix.split_terms(index)[0]).keys() != {index}:
        return all(counter not in atom.free or (n > 0 and _grows_with(atom, counter)) for atom, n in terms.items())
    return index.op in _MONOTONIC and index.dtype.bits >= 32 and all(_grows_with(each, counter) for each in index.args)


def _least(index: Node, bounds: Bounds) -> Node:
    """An axis that is fused with an outer one is a remainder, which starts again from 0 only in some workgroups."""
    if index.op is not Op.MOD:
        return bounds(index).lo
    (lo, hi), extent = bounds(index.args[0]), index.args[1]
    wraps = ix.less(ix.floordiv(lo, extent), ix.floordiv(hi, extent))
    return build.select(wraps, ix.ZERO, ix.mod(lo, extent)) if extent.is_host else ix.ZERO


def skipping_unused(kernel: KernelDescription, plan: KernelPlan) -> KernelDescription:
    root, own = kernel.root, plan.last_indices
    if not own:
        return kernel
    inside = Bounds(
        {
            loop.var: Interval.sized(0, loop.extent)
            for loop in root.loops
            if loop.role is not Role.BLOCK and loop.var is not ix.ZERO
        }
    )
    blocks, tests = {loop.var for loop in root.loops if loop.role is Role.BLOCK}, []
    for dimension, last in own.items():
        first = _least(build.substitute(root.nest.destination_indices[dimension], root.coordinates), inside)
        variables = {each for each in first.free if isinstance(each, Local)}
        if variables and variables <= blocks and not calls_in((first,)):
            tests.append((first, last))
    if not tests:
        return kernel
    storage = {each: plan.device_storage[each] for each in functions_in(own)} | dict(kernel.device_storage)
    return replace(kernel, used_rows=tuple(tests), device_storage=MappingProxyType(storage))
