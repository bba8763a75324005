"""Computes the new row of a fold's stack in the kernel that stores it, which saves a dispatch and a barrier each step.

    stack_next[i, x] = select(i == t, h_next[x], stack[i, x])        stack_next.compute_at(stack.update(0), thread)

A next value is normally stored, because the others must still see the old states. It can be computed during the copy
if it reads no state but the element that it replaces.
"""

from __future__ import annotations

from ...lower.analysis.stacks import changed_row
from ..analysis.loop_nests import Dataflow, FusedNest
from ..templates.context import SchedulingContext


def match_stack_row(next_value: FusedNest, flow: Dataflow) -> FusedNest | None:
    """If `next_value` computes the next value of a stack, this gives the nest that copies it into the state."""
    func = next_value.output
    if func.fold is None or flow.fusable.get(func) is not next_value or func is not next_value.stage.function:
        return None
    match flow.readers.get(func):
        case [copy] if copy.stage.number and func.fold.next_values.get(copy.output) is func:
            states_read = {(call.callee, call.args) for call in next_value.reads if call.callee.is_state}
            if changed_row(copy.output) and states_read == {(copy.output, next_value.indices)}:
                next_value.fused_into = copy
                return copy
    return None


def schedule_stack_row(context: SchedulingContext, copy: FusedNest, next_value: FusedNest) -> None:
    loops = context.loops(copy)
    points = loops.over(context.layouts.output_axes(copy))
    blocks, threads = loops.spread_over_threads(points, context.machine.workgroup_threads)
    loops.bind(blocks, threads)
    context.schedule[next_value.output.source].compute_at(loops.stage, threads[-1].var).store_in("register")
