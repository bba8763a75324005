"""A whole pipeline in the middle of lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...frontend.directives import Directive
from ..analysis.algorithm import Requirement
from ..describe.kernel_plan import KernelPlan
from ..kernel.context import KernelContext
from ..plan.placements import Plan
from .program_memory import ProgramMemory
from .tasks import Task


@dataclass
class ProgramIR:
    """The passes on a program replace its `tasks`, and may add to its `requirements`."""

    plan: Plan  # with none of the schedule's specializations taken
    directives: Sequence[Directive]  # all of the schedule's
    replan: Callable[[Sequence[Directive]], Plan]  # makes the plan of another variant
    memory: ProgramMemory
    context: KernelContext
    requirements: list[Requirement]
    tasks: list[Task] = field(default_factory=list)
    kernel_plans: list[KernelPlan] = field(default_factory=list)  # of every launch, duplicates included
    warnings: list[str] = field(default_factory=list)
