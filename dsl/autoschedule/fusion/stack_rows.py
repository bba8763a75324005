"""Computes the new row of a fold's stack in the kernel that stores it, which saves a dispatch and a barrier each step.

    stack_next[i, x] = select(i == t, h_next[x], stack[i, x])        stack_next.compute_at(stack.update(0), thread)

A next value is normally stored, because the others must still see the old states. This one is safe to compute late if
the only state that it reads is its own, at the point that it replaces.
"""

from __future__ import annotations

from ...lower.analysis.stacks import changed_row
from ..analysis.loop_nests import Dataflow, FusedNest
from ..templates.context import SchedulingContext


def match_stack_row(row: FusedNest, flow: Dataflow) -> FusedNest | None:
    """If `row` computes the next value of a stack, this gives the nest that copies it into the state."""
    func = row.output
    if func.fold is None or flow.fusable.get(func) is not row or func is not row.stage.function:
        return None
    match flow.readers.get(func):
        case [copy] if copy.stage.number and func.fold.next_values.get(copy.output) is func:
            states_read = {(call.callee, call.args) for call in row.reads if call.callee.is_state}
            if changed_row(copy.output) and states_read == {(copy.output, row.indices)}:
                row.fused_into = copy
                return copy
    return None


def schedule_stack_row(context: SchedulingContext, copy: FusedNest, row: FusedNest) -> None:
    loops = context.loops(copy)
    points = loops.over(context.layouts.output_axes(copy))
    blocks, threads = loops.spread_over_threads(points, context.machine.workgroup_threads)
    loops.bind(blocks, threads)
    context.schedule[row.output.source].compute_at(loops.stage, threads[-1].var).store_in("register")
