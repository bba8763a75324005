"""Workgroups, and how the thread loops of each stage are laid over their invocations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from pumice.runtime.target import Target

from ...ir import index as ix
from ...ir.node import Builtin, HardwareId, Node, Op, index_type, make
from ..plan.loops import THREAD_ROLES, Loop, Nest, Role

# More rounds than this stay a loop.
_MOST_UNROLLED_ROUNDS = 16


@dataclass(frozen=True)
class Team:
    """Invocations that compute a stage together: a workgroup, or one of `count` equal parts of it."""

    size: int
    member: Node  # this invocation's place in its team
    count: int = 1
    number: Node = ix.ZERO

    def part(self, size: int) -> Team:
        return Team(size, ix.mod(self.member, size), self.size // size, ix.floordiv(self.member, size))


@dataclass(frozen=True)
class Workgroup:
    shape: tuple[int, int, int]
    team: Team
    subgroup_size: int = 0  # nonzero if invocations are numbered by subgroup and lane


def hardware_id(kind: Builtin, axis: int, extent: int) -> Node:
    return make(Op.BUILTIN, index_type, (), HardwareId(kind, axis, extent - 1)) if extent > 1 else ix.ZERO


def digits(number: Node, extents: Sequence[ix.Index]) -> list[Node]:
    """`number` in a mixed radix, most significant first. The first digit is not wrapped."""
    found = []
    for extent in extents[:0:-1]:
        found.append(ix.mod(number, extent))
        number = ix.floordiv(number, extent)
    return [number, *found[::-1]] if extents else []


def linearised(counters: Sequence[Node], extents: Sequence[ix.Index]) -> Node:
    number = ix.ZERO
    for counter, extent in zip(counters, extents):
        number = ix.add(ix.mul(number, extent), counter)
    return number


def workgroup_for(extents: Sequence[int], uses_subgroups: bool, target: Target) -> Workgroup:
    """The workgroup for thread loops of these extents, hardware x last."""
    total, lanes = prod(extents), target.subgroup_size
    if (
        uses_subgroups
        and "subgroups" in target.features
        and total % lanes == 0
        and total // lanes <= target.max_subgroups
    ):
        ids = hardware_id(Builtin.SUBGROUP, 0, total // lanes), hardware_id(Builtin.LANE, 0, lanes)
        return Workgroup((total, 1, 1), Team(total, linearised(ids, (1, lanes))), lanes)
    x, y, *rest = *extents[::-1], 1, 1
    shape = (x, y, prod(rest))
    if any(size > limit for size, limit in zip(shape, target.max_workgroup_size)):
        shape = (total, 1, 1)
    axes = [hardware_id(Builtin.INVOCATION, axis, shape[axis]) for axis in (2, 1, 0)]
    return Workgroup(shape, Team(total, linearised(axes, shape[::-1])))


def add_idle_lanes(nest: Nest, lanes: int) -> None:
    """Under gpu_subgroups alone, every lane of a subgroup does the same."""
    if not nest.having(Role.SUBGROUP) or nest.having(Role.THREAD, Role.LANE):
        return
    after = nest.loops.index(nest.having(Role.SUBGROUP)[-1]) + 1
    nest.roles[nest.add_replicas(lanes, after)] = Role.LANE


def thread_count(extent: Node) -> Node:
    """Of a thread loop. An empty one still gets a thread, to store what an empty reduction leaves."""
    return ix.ONE if extent.hi < 1 else extent


def spread(nest: Nest, extents: Mapping[Loop, Node], size: int, always_flatten: bool = False) -> None:
    """Makes the thread loops fit a team of `size`, by going round several times if they don't."""
    threads = nest.hardware_order(*THREAD_ROLES)
    counts = {loop: thread_count(extents[loop]) for loop in threads}
    total = ix.product(counts.values())
    if not threads or (total.op is Op.CONST and total.value <= size and not always_flatten):
        return
    if not any(loop.reduction for loop in threads):
        _take_turns(nest, nest.fuse(threads), total, size)
        return
    # Threads that reduce together must stay whole digits of an invocation's number.
    for loop in reversed(threads):
        if counts[loop].op is Op.CONST and counts[loop].value <= size:
            size //= counts[loop].value
        else:
            _take_turns(nest, loop, counts[loop], size)
            size = 1


def _take_turns(nest: Nest, loop: Loop, extent: Node, size: int) -> None:
    role = nest.role(loop) if nest.role(loop) in THREAD_ROLES else Role.THREAD
    rounds, threads = nest.split(loop, f"{loop.name}.round", loop.name, size)
    nest.roles[threads] = role
    nest.bound_together = [tuple(threads if each is loop else each for each in group) for group in nest.bound_together]
    if extent.op is Op.CONST and extent.value <= size * _MOST_UNROLLED_ROUNDS:
        nest.roles[rounds] = Role.UNROLLED
