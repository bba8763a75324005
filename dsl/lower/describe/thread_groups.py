"""Thread groups, and how the thread loops of a stage are laid over the threads of one.

All the stages of a kernel share one workgroup, though their thread loops may have any extents. A stage with fewer
threads than its group leaves the others to repeat its work harmlessly. One with more goes round several times:

    gpu_threads y < 10: gpu_threads x < 18    on 128 threads becomes    unroll round < 2: gpu_threads y.x < 128
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from pumice.runtime.target import Target

from ...ir import index as ix
from ...ir.expressions import Builtin, IntConst
from ...ir.node import Node
from ..plan.loops import THREAD_ROLES, Loop, LoopNest, Role

# More rounds than this stay a loop.
_MOST_UNROLLED_ROUNDS = 16


@dataclass(frozen=True)
class ThreadGroup:
    """Threads that compute a stage together: a whole workgroup, or one of `count` equal parts of it."""

    size: int
    rank: Node  # this thread's number within its group
    count: int = 1
    number: Node = ix.ZERO  # which of the parts this thread is in

    def partition(self, size: int) -> ThreadGroup:
        return ThreadGroup(size, ix.mod(self.rank, size), self.size // size, ix.floordiv(self.rank, size))


@dataclass(frozen=True)
class Workgroup:
    shape: tuple[int, int, int]
    group: ThreadGroup
    subgroup_size: int = 0  # nonzero if threads are numbered by subgroup and lane


def subgroup_obstacle(threads: int, target: Target) -> str | None:
    """Why a workgroup of this many threads can't rely on whole subgroups of a known size, if it can't."""
    lanes = target.subgroup_size
    if "subgroups" not in target.features:
        return f"subgroups aren't usable on {target.name}"
    if threads % lanes:
        return f"a workgroup of {threads} threads is not a whole number of subgroups of {lanes}"
    if threads // lanes > target.max_subgroups:
        return f"a workgroup of {threads} threads has over {target.max_subgroups} subgroups, the limit on {target.name}"
    return None


def workgroup_for(extents: Sequence[int], uses_subgroups: bool, target: Target) -> Workgroup:
    """The workgroup for thread loops of these extents, hardware x last."""
    total, lanes = prod(extents), target.subgroup_size
    if uses_subgroups and subgroup_obstacle(total, target) is None:
        ids = ix.hardware_id(Builtin.SUBGROUP, 0, total // lanes), ix.hardware_id(Builtin.LANE, 0, lanes)
        return Workgroup((total, 1, 1), ThreadGroup(total, ix.linearised(ids, (1, lanes))), lanes)
    x, y, *rest = *extents[::-1], 1, 1
    shape = (x, y, prod(rest))
    if any(size > limit for size, limit in zip(shape, target.max_workgroup_size)):
        shape = (total, 1, 1)
    axes = [ix.hardware_id(Builtin.INVOCATION, axis, shape[axis]) for axis in (2, 1, 0)]
    return Workgroup(shape, ThreadGroup(total, ix.linearised(axes, shape[::-1])))


def add_idle_lanes(nest: LoopNest, lanes: int) -> None:
    """Under gpu_subgroups alone, every lane of a subgroup does the same."""
    if nest.having(Role.SUBGROUP) and not nest.having(Role.THREAD, Role.LANE):
        after = nest.loops.index(nest.having(Role.SUBGROUP)[-1]) + 1
        nest.bind([nest.add_replicas(lanes, after)], Role.LANE)


def thread_count(extent: Node) -> Node:
    """The threads for a loop of this extent. An empty one still gets one, to store what an empty reduction leaves."""
    return ix.ONE if extent.hi < 1 else extent


def fit_thread_loops(nest: LoopNest, extents: Mapping[Loop, Node], size: int, always_fuse: bool = False) -> None:
    """Makes the thread loops fit a group of `size`, by going round several times if they don't."""
    threads = nest.hardware_order(*THREAD_ROLES)
    counts = {loop: thread_count(extents[loop]) for loop in threads}
    total = ix.product(counts.values())
    if not threads or (_is_at_most(total, size) and not always_fuse):
        return
    if not any(loop.reduction for loop in threads):
        _split_into_rounds(nest, nest.fuse(threads), total, size, _MOST_UNROLLED_ROUNDS)
        return
    # A reduction loop can't be fused with a pure one, so each loop takes a whole digit of the thread's rank.
    # The rounds of several such loops multiply, so only those of the innermost are unrolled.
    most_unrolled = _MOST_UNROLLED_ROUNDS
    for loop in reversed(threads):
        if _is_at_most(counts[loop], size):
            size //= int(counts[loop])
        else:
            _split_into_rounds(nest, loop, counts[loop], size, most_unrolled)
            size, most_unrolled = 1, 0


def _is_at_most(extent: Node, limit: int) -> bool:
    return isinstance(extent, IntConst) and extent.value <= limit


def _split_into_rounds(nest: LoopNest, loop: Loop, extent: Node, size: int, most_unrolled: int) -> None:
    role = nest.role(loop) if nest.role(loop) in THREAD_ROLES else Role.THREAD
    rounds, threads = nest.split(loop, f"{loop.name}.round", loop.name, size)
    nest.bind([threads], role)
    nest.bound_together = tuple(tuple(threads if each is loop else each for each in g) for g in nest.bound_together)
    if _is_at_most(extent, size * most_unrolled):
        nest.bind([rounds], Role.UNROLLED)
