"""What each call must meet so that no loop of a kernel miscounts."""

from __future__ import annotations

from collections.abc import Iterator

from pumice.runtime.format.program import MAX_EXTENT

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.bounds import Bounds, Interval
from ...ir.node import Node, Op
from ..analysis.fields import Requirement, literal
from ..nests.realize import Realization
from ..plan.loops import Fuse

# A driver with the quirk "short_loops" ends every loop once an invocation has taken this many turns of any.
MOST_TURNS_IF_SHORT = 65_535
# Allowed for an atomic that may be a loop of exchanges, which turns until no other invocation interferes.
_TURNS_PER_EXCHANGE = 32


def counter_limits(kernel: Realization, lowered: st.KernelIR, runs: Node) -> Iterator[Requirement]:
    def at_most(count: Node, limit: int, problem: str, fix: str) -> Requirement:
        condition = build.any_of((build.invert(runs), ix.less_equal(count, limit)))
        return Requirement(condition, f"{literal(problem)} {{0}} times, and the limit is {limit}{fix}", (count,))

    for instance in kernel.instances.values():
        stage = instance.nest.stage
        for fused in [step.fused for step in instance.nest.steps if isinstance(step, Fuse)]:
            if (extent := instance.extents[fused]).hi > MAX_EXTENT:
                problem = f"{stage.where}: the loop {fused.name} of {stage.name} would run"
                yield at_most(extent, MAX_EXTENT, problem, "; keep its parts as separate loops, or pass less data")
    if "short_loops" in kernel.target.quirks:
        problem = f"{kernel.root.nest.stage.where}: one invocation of {lowered.name} would loop"
        fix = ", past which this driver cuts loops short; spread the work over threads, or run `pumice driver install`"
        yield at_most(_turns(lowered.body, {}), MOST_TURNS_IF_SHORT, problem, fix)


def _turns(body: st.Body, ranges: dict[Node, Interval]) -> Node:
    """The most turns of loops that one invocation takes. The test that ends a loop counts as one."""
    turns = ix.ZERO
    for each in body:
        if isinstance(each, st.If):
            turns = ix.add(turns, _turns(each.body, ranges), _turns(each.otherwise, ranges))
        elif isinstance(each, st.For):
            most = Bounds(ranges)(each.extent).hi
            most = ix.maximum(most if most.is_host else most.hi, 0)
            inner = _turns(each.body, {**ranges, each.var: Interval.sized(0, most)})
            if each.kind is st.LoopKind.SERIAL:
                most, inner = ix.add(most, 1), ix.add(inner, 1)
            turns = ix.add(turns, ix.mul(most, inner))
        elif isinstance(each, st.Atomic) and (each.buffer.dtype.is_float or each.op is Op.MUL):
            turns = ix.add(turns, _TURNS_PER_EXCHANGE)
    return turns
