"""Checks on a call's sizes, which refuse it if a loop would overflow its counter or be cut short by the driver."""

from __future__ import annotations

from collections.abc import Iterator

from pumice.runtime.format.program import MAX_EXTENT

from ...ir import build
from ...ir import index as ix
from ...ir import statements as st
from ...ir.bounds import Bounds, Interval
from ...ir.node import Node, Op
from ..analysis.algorithm import Requirement, escaped
from ..describe.description import KernelDescription
from ..plan.loops import Fuse

# A driver with the quirk "short_loops" ends every loop once a thread has made this many iterations in all.
MOST_ITERATIONS_IF_SHORT = 65_535
# An atomic may be a loop of exchanges, which repeats until no other thread interferes. This much is allowed for one.
_ITERATIONS_PER_EXCHANGE = 32


def loop_limits(kernel: KernelDescription, lowered: st.KernelIR) -> Iterator[Requirement]:
    def limited(count: Node, limit: int, problem: str, fix: str) -> Requirement:
        condition = build.any_of((build.invert(kernel.runs), ix.less_equal(count, limit)))
        return Requirement(condition, f"{escaped(problem)} {{0}} times, and the limit is {limit}{fix}", (count,))

    for instance in kernel.stages:
        stage = instance.nest.stage
        for fused in [change.fused for change in instance.nest.splits if isinstance(change, Fuse)]:
            if (extent := instance.extents[fused]).hi > MAX_EXTENT:
                problem = f"{stage.where}: the loop {fused.name} of {stage.name} would run"
                yield limited(extent, MAX_EXTENT, problem, "; keep its parts as separate loops, or pass less data")
    if "short_loops" in kernel.target.quirks:
        problem = f"{kernel.root.nest.stage.where}: one invocation of {lowered.name} would loop"
        fix = ", past which this driver cuts loops short; spread the work over threads, or run `pumice driver install`"
        yield limited(_iterations(lowered.body, {}), MOST_ITERATIONS_IF_SHORT, problem, fix)


def _iterations(body: st.Body, ranges: dict[Node, Interval]) -> Node:
    """The most iterations of loops that one invocation takes. The test that ends a loop counts as one."""
    iterations = ix.ZERO
    for each in body:
        if isinstance(each, st.If):
            iterations = ix.add(iterations, _iterations(each.body, ranges), _iterations(each.otherwise, ranges))
        elif isinstance(each, st.For):
            most = Bounds(ranges)(each.extent).hi
            most = ix.maximum(most if most.is_host else most.hi, 0)
            inner = _iterations(each.body, {**ranges, each.var: Interval.sized(0, most)})
            if each.kind is st.LoopKind.SERIAL:
                most, inner = ix.add(most, 1), ix.add(inner, 1)
            iterations = ix.add(iterations, ix.mul(most, inner))
        elif isinstance(each, st.Atomic) and (each.buffer.dtype.is_float or each.op is Op.MUL):
            iterations = ix.add(iterations, _ITERATIONS_PER_EXCHANGE)
    return iterations
