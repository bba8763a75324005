"""Each kernel's stages and loops, found by lowering a schedule again as far as its loop nests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pumice.runtime.target import Target

from ..frontend.func import Func
from ..frontend.pipeline import Pipeline
from ..frontend.schedule import Schedule
from ..frontend.sources import Source
from ..ir.node import Node
from ..ir.statements import KernelIR
from ..lower import make_plan
from ..lower.analysis.fields import Field
from ..lower.analysis.regions import infer_regions
from ..lower.launch.builder import TaskBuilder
from ..lower.nests.instance import Instance
from ..lower.nests.realize import Realization
from ..lower.plan.loops import THREAD_ROLES, Role
from ..lower.plan.model import producers


@dataclass(frozen=True)
class Outline:
    """One kernel. It runs in the calls that meet `condition`."""

    kernel: KernelIR
    realization: Realization
    condition: Node

    @cached_property
    def instances(self) -> list[Instance]:
        """Its stages, producers first."""
        members = {placement: position for position, placement in enumerate(self.realization.members)}

        def rank(instance: Instance) -> tuple[int, bool, int]:
            field = instance.placement.field
            number = instance.nest.stage.number
            if field.is_state and number:  # a fold's states change at the end of its step
                return max([n for each, n in members.items() if each.field.fold is field.fold], default=0), True, 0
            return members.get(instance.placement, len(members)), instance is self.realization.root, number

        return sorted(self.realization.instances.values(), key=rank)

    @cached_property
    def reads(self) -> dict[Field, list[Field]]:
        """For each Field that it stores, the stored Fields that go into it."""
        found: dict[Field, list[Field]] = {}
        for instance in self.instances:
            field = instance.nest.target
            found[field] = list(dict.fromkeys([*found.get(field, ()), *producers(instance.nest)]))
        return found

    def storage(self, field: Field) -> str:
        local = next((local for each, local in self.realization.locals.items() if each.field is field), None)
        return local.space.value if local else "output" if field.is_output else "device memory"

    def fallbacks(self) -> Iterator[str]:
        """What the schedule asked for and the target doesn't offer."""
        target = self.realization.target.name
        for instance in self.instances:
            nest, name = instance.nest, instance.nest.stage.name
            if nest.tile and nest.tile.matrix_units and instance.tile and instance.tile.unit is None:
                yield f"{name}: tensorize runs as scalar code, as {target} has no matrix units for these operands"
            wants_subgroups = nest.having(Role.SUBGROUP, Role.LANE) or any(
                loop.reduction and not nest.atomic for loop in nest.having(*THREAD_ROLES)
            )
            if wants_subgroups and not self.realization.workgroup.subgroup_size:
                yield f"{name}: threads share values through shared memory, as subgroups aren't usable on {target}"


def outlines(pipeline: Pipeline, schedule: Schedule, target: Target) -> list[Outline]:
    algorithm, found = infer_regions(pipeline), list[Outline]()
    builder = TaskBuilder(schedule.directives, lambda directives: make_plan(algorithm, directives, target), target)
    builder.on_kernel = lambda *parts: found.append(Outline(*parts))
    builder.tasks()
    return found


def inlined_into(field: Field, stored: set[Source], pipeline: Pipeline) -> list[str]:
    """The names of the Funcs that `field` recomputes wherever it uses them."""
    if field.source not in pipeline.names:  # a schedule derived it
        return []
    seen: dict[Source, None] = {}
    waiting = [field.source]
    while waiting:
        for used in pipeline.uses(waiting.pop()):
            if isinstance(used, Func) and used not in stored and used not in seen:
                seen[used] = None
                waiting.append(used)
    return [pipeline.names[source] for source in seen]
