"""One kernel's share of a plan, which is all that describing the kernel may read.

Two kernels whose shares are equivalent therefore come out the same, and only one of them need be lowered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.runtime.target import Target

from ...ir.bounds import Box
from ...ir.expressions import calls_in
from ...ir.node import Node
from ..analysis.algorithm import Function, Stage
from ..analysis.stacks import changed_row
from ..plan.loops import LoopNest
from ..plan.placements import Placement, Plan
from .layouts import DenseStorage


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """The kernel of `nest`, which is one of the root's. Its `members` are the Functions that are computed inside it."""

    name: str = field(compare=False)
    target: Target = field(compare=False)  # which all the kernels of a program share
    root: Placement
    nest: LoopNest
    members: Sequence[Placement]
    readers: Mapping[Function, Sequence[LoopNest]]  # of each member
    # Each member's stages before inlining. They are read through its Function, whose own comparison leaves them out.
    member_stages: Sequence[Sequence[Stage]]
    boxes: Mapping[Placement, Box]  # what the root and each of its siblings compute
    device_storage: Mapping[Function, DenseStorage]  # for all else that it may read or write
    skipped_if: tuple[Function, ...]  # the states that say whether the host's folds around it have stopped
    last_indices: Mapping[int, Node]  # for some of the result's dimensions, the last index that a later kernel reads
    runs: Node  # the host condition under which it is dispatched
    assumptions: Mapping[Node, Node]  # replacements that are right in those calls

    @property
    def nests(self) -> list[LoopNest]:
        return _nests_in_kernel(self.root, self.nest, self.members)


def plan_kernel(
    plan: Plan, root: Placement, nest: LoopNest, storage: Callable[[Function], DenseStorage],
    last_indices: Mapping[int, Node], runs: Node, assumptions: Mapping[Node, Node],
) -> KernelPlan:  # fmt: skip
    """`storage` gives the device memory of what is not computed inside the kernel."""
    members = plan.members.get(nest, [])
    starts_fold = root.function.is_state and nest.stage.number == 0
    around = root.function.folds[:-1] if starts_fold else root.function.folds
    stopped = tuple(fold.stopped for fold in around if fold.stopped and fold.stopped is not root.function)
    readers = {member.function: plan.readers[member.function] for member in members}
    used = [*functions_used(_nests_in_kernel(root, nest, members)), *stopped, *functions_in(last_indices)]
    boxes = {each: _root_box(plan, each, each.nests[0]) for each in root.siblings}
    return KernelPlan(
        name=nest.destination.name if nest.initial is not None else nest.stage.name,
        target=plan.target,
        root=root,
        nest=nest,
        members=members,
        readers=readers,
        member_stages=[member.function.stages for member in members],
        boxes={root: _root_box(plan, root, nest)} | boxes,
        device_storage={function: storage(function) for function in used if function not in readers},
        skipped_if=stopped,
        last_indices=last_indices,
        runs=runs,
        assumptions=assumptions,
    )


def functions_used(nests: Iterable[LoopNest]) -> list[Function]:
    return [function for nest in nests for function in (nest.destination, *nest.producers())]


def functions_in(last_indices: Mapping[int, Node]) -> list[Function]:
    return [call.callee for call in calls_in(tuple(last_indices.values()))]


def _nests_in_kernel(root: Placement, nest: LoopNest, members: Sequence[Placement]) -> list[LoopNest]:
    return [nest, *[each for placement in (*root.siblings, *members) for each in placement.nests]]


def _root_box(plan: Plan, placement: Placement, nest: LoopNest) -> Box:
    """All of its region, or of a stack and its next value, only the row that a step changes."""
    function, readers = placement.function, plan.readers[placement.function]
    if function.fold is None or nest.stage.function is not function:
        return function.region
    if function.is_state:
        row = changed_row(function) if nest.stage.number else None
    else:
        state = readers[0].stage.function if len(readers) == 1 else None
        row = changed_row(state) if state and function.fold.next_values.get(state) is function else None
    return row.within(function.region) if row else function.region
